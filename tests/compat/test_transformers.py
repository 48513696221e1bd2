"""What trainprep patches in transformers. `make test-oldest` runs these on version 4."""

import copy

import pytest

import trainprep
from tests.zoo import ZOO
from trainprep.core._construct.provenance import loaded_layers


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_plan_traces_a_model_that_looks_for_padding(name, masked):
    batch = {key: value for key, value in ZOO[name].batch().items() if masked or "mask" not in key}
    recipe = {
        "model": {"_target_": "tests.zoo.build", "name": name},
        "stages": {"prune": {"fetch": ZOO[name].fetches[0]}},
    }
    planned, real = (
        trainprep.prepare(recipe | {"mode": mode}, inputs=batch).manifest["stages"][-1]
        for mode in ("plan", "prep")
    )
    assert "unknown" not in planned and planned["changes"] == real["changes"]


def test_a_copy_still_shows_which_layers_were_loaded(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    fresh = ZOO["llama"].make()
    fresh.save_pretrained(tmp_path)
    model = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert model.model.embed_tokens in loaded_layers(model)
    assert model.lm_head not in loaded_layers(model)
    assert loaded_layers(fresh) == []
