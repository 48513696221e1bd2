"""What trainprep patches in transformers. `make test-oldest` runs these on version 4."""

import pytest

import trainprep
from tests.zoo import ZOO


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
