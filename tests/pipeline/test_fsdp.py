"""`trainer=fsdp` trains as one process does."""

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.ranks import job, on_ranks
from trainprep._cli import main

LLAMA = {
    "defaults": [{"model": "llama_tiny"}, {"data": "tokens"}, {"task": "causal_lm"}, "_self_"],
    "model": {"config": {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}},
    "data": {"samples": 40, "length": 8},
    "stages": {"init": {"rules": {"all": {"type": "linear", "scheme": "normal", "std": 0.2}}}},
    "optimizer": {"name": "sgd", "lr": 0.1},
}


def fits():
    return job("llama.yaml", "trainer=fsdp", "mode=fit", "batch.size=4", out="two")


@pytest.mark.slow
def test_two_ranks_train_as_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama.yaml").write_text(yaml.safe_dump(LLAMA))
    two, _ = on_ranks(fits, tmp_path)
    assert list(two["sharding"]["units"]) == ["", "model.layers.0", "model.layers.1"]
    assert main(["llama.yaml", "mode=fit", "batch.size=8", "hydra.run.dir=one"]) == 0
    torch.testing.assert_close(*(load_file(f"{out}/model.safetensors") for out in ("one", "two")))
