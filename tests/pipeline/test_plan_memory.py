"""`mode=plan` says what each rank of a sharded run holds."""

import json
from pathlib import Path

import pytest
import pytorch_lightning as pl
import yaml

from tests.ranks import job, on_ranks
from trainprep._cli import main
from trainprep.core._shards import local

SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 25}
RECIPE = {
    "defaults": [{"model": "llama_tiny"}, {"data": "tokens"}, {"task": "causal_lm"}, "_self_"],
    "model": {"config": {**SIZES, "tie_word_embeddings": True}},
    "data": {"samples": 6, "length": 4},
    "batch": {"size": 2},
    "save": {"weights": False},
    "stages": {
        "setattr": {"rules": {"mlp": {"path": "**.up_proj", "set": {"requires_grad": False}}}}
    },
    "optimizer": {"name": "adamw", "groups": {"norms": {"type": "norm", "amsgrad": True}}},
}
CASES = {
    "adamw": [],
    "hybrid": ["shard.replicas=3", "trainer.precision=bf16-true"],
}
HELD = []


class Weigh(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        def size(tensors):
            return sum(local(each).untyped_storage().nbytes() for each in tensors)

        parameters, (optimizer,) = list(module.parameters()), trainer.optimizers
        # The gradients of a block are views of one buffer.
        gradients = [local(each.grad) for each in parameters if each.grad is not None]
        gradients = {each.untyped_storage(): each for each in gradients}.values()
        state = [value for each in optimizer.state.values() for value in each.values()]
        held = {"weights": parameters, "buffers": module.buffers(), "gradients": gradients}
        HELD.append({k: size(v) for k, v in {**held, "optimizer_state": state}.items()})


def takes_a_step():
    fit = ["mode=fit", "trainer.enable_checkpointing=false"]
    weigh = f"+trainer.callbacks=[{{_target_:{__name__}.Weigh}}]"
    for name, overrides in CASES.items():
        job("recipe.yaml", "trainer=fsdp", *fit, weigh, *overrides, out=name)
    return HELD


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE))

    def plan(*overrides, status=0):
        arguments = ["recipe.yaml", "mode=plan", "trainer=fsdp", "hydra.run.dir=plan"]
        assert main([*arguments, *overrides]) == status
        return json.loads(Path("plan/manifest.json").read_text())

    return plan


@pytest.mark.slow
def test_it_is_what_real_ranks_hold_after_a_step(plan, tmp_path):
    first, *others = on_ranks(takes_a_step, tmp_path, world=3)
    for at, overrides in enumerate(CASES.values()):
        memory = plan("trainer.devices=3", *overrides)["memory"]
        assert {name: memory[name] for name in first[at]} == first[at]
        assert memory["total"] == max(sum(held[at].values()) for held in (first, *others))


def test_it_plans_for_devices_that_are_elsewhere(plan, capsys):
    cluster = ["trainer.accelerator=gpu", "trainer.devices=8", "trainer.num_nodes=32"]
    manifest = plan(*cluster, "shard.replicas=64", "optimizer=null", "+optimizer.name=sgd")
    memory, units = manifest["memory"], manifest["sharding"]["units"]
    assert (memory["ranks"], memory["optimizer_state"]) == (256, 0)
    padding = 2 * 3 * 16  # `gate_proj` and `up_proj` have 25 rows, for 4 shards
    assert memory["gathered"]["path"] == "model.layers.0"
    assert memory["gathered"]["weights"] == 4 * (units[""] + units["model.layers.0"] + padding)
    for text in (capsys.readouterr().out, Path("plan/report.html").read_text()):
        assert "memory for each rank of 256, in 64 replicas of 4" in text
        assert "not included: activations" in text


def test_any_optimizer_is_measured_or_said_to_be_unknown(plan):
    def memory(name):
        return plan("optimizer=null", f"+optimizer._target_=torch.optim.{name}")["memory"]

    factored = memory("Adafactor")
    assert 0 < factored["optimizer_state"] < factored["gradients"] / 2
    unknown = memory("LBFGS")
    assert unknown["optimizer_state"] is None
    assert "closure" in unknown["unknown"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("shard.replicas=3", "does not divide the 2 ranks"),
        ("shard.tensor_parallel=2", "no `configure_model`"),
        ("shard.blocks=nothing", "shard.blocks"),
        ("trainer.precision=16-mixed", "trainer.precision"),
        ("+stages.verify.before=setattr", "after its last change"),
        ("trainer.devices=0", "no number of ranks"),
    ],
)
def test_it_refuses_what_the_run_would(plan, override, message):
    assert message in plan(override, status=2)["error"]["message"]
