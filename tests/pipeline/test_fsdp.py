"""`trainer=fsdp` trains as one process does."""

import json
from contextlib import ExitStack
from pathlib import Path

import peft  # noqa: F401 (once, and not in each rank)
import pytest
import torch
import torch.distributed as dist
import transformers.models.llama.modeling_llama  # noqa: F401
import yaml
from safetensors.torch import load_file
from torch import nn

from benchmarks import shard_training
from tests.helpers import PYTHONPATH, command, started
from tests.pipeline.fsdp_parts import Odd
from tests.ranks import job, on_ranks
from trainprep import RecipeError
from trainprep._cli import main
from trainprep._cli.ranks import _rendezvous
from trainprep._protocol import Rule
from trainprep._run.units import units_of
from trainprep.core import Tree

PARTS = "tests.pipeline.fsdp_parts"
LLAMA = {
    "defaults": [{"model": "llama_tiny"}, {"data": "tokens"}, {"task": "causal_lm"}, "_self_"],
    "model": {"config": {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}},
    "data": {"samples": 20, "length": 8},
    "stages": {"init": {"rules": {"all": {"type": "linear", "scheme": "normal", "std": 0.2}}}},
    "optimizer": {"name": "sgd", "lr": 0.1},
}
ODD = {
    "model": {"_target_": f"{PARTS}.Odd"},
    "data": {"_target_": f"{PARTS}.splits"},
    "task": "classification",
    "optimizer": {"name": "sgd", "lr": 0.1, "foreach": True},  # as on a GPU
}
#: Each is run on several ranks and in one process, with the same global batch.
FITS = {
    "norm": "odd.yaml trainer.gradient_clip_val=0.1 optimizer.layer_decay=0.5 "
    "trainer.accumulate_grad_batches=2 +optimizer.groups.gates={param:gate,lr:1}",
    "value": "odd.yaml trainer.gradient_clip_val=0.01 +trainer.gradient_clip_algorithm=value "
    "+stages.prune.fetch=blocks.0",
    "tied": "llama.yaml +model.config.tie_word_embeddings=true "
    "shard.blocks.path=[model.embed_tokens,model.layers]",
    "lora": "llama.yaml +stages.build.dtype=bfloat16 "
    "+stages.lora={r:2,rules:{q:{path:'**.q_proj'}},train:[{type:norm}]}",
    "module": f"odd.yaml model._target_={PARTS}.Lit task=null",
    "experts": f"odd.yaml model._target_={PARTS}.routed shard.blocks.type=Experts "
    "+optimizer.momentum=0.9 optimizer.weight_decay=0.1",
    "hybrid": "odd.yaml shard.replicas=2",
}


LOSSES = ["losses.yaml", "trainer.max_steps=4", "model.config.num_hidden_layers=1"]
SPLIT = ["odd.yaml", "mode=fit", f"model._target_={PARTS}.Split", "task=null"]


def write_recipes(folder):
    for name, recipe in (("llama", LLAMA), ("odd", ODD), ("losses", shard_training.RECIPE)):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))


def fit(name):
    recipe, _, overrides = FITS[name].partition(" ")
    size = f"batch.size={8 // dist.get_world_size()}"
    return job(recipe, "trainer=fsdp", "mode=fit", size, *overrides.split(), out=name)


def on_two():
    runs = {name: fit(name) for name in ("norm", "value", "tied", "lora", "module", "experts")}
    runs["batchnorm"] = job(
        "odd.yaml", "trainer=fsdp", "mode=fit", "+model.norm=true", "batch.size=4", out="batchnorm"
    )
    tested = ("odd.yaml", "trainer=fsdp", "mode=test", "+model.norm=true", "batch.size=4")
    runs["tested"] = job(*tested, "ckpt_path=batchnorm", out="tested_on_two")
    skipping = ("odd.yaml", "trainer=fsdp", "mode=fit", f"model._target_={PARTS}.Skipping")
    runs["skipping"] = job(*skipping, out="skipping", status=2)
    later = (*skipping[:-1], f"model._target_={PARTS}.SkippingLater", "batch.size=2")
    runs["later"] = job(*later, out="later", status=2)
    job(*LOSSES, "trainer=fsdp", "batch.size=4", out="losses")
    job(*SPLIT, "trainer=fsdp", "shard.tensor_parallel=2", "batch.size=8", out="split")
    return runs


def on_four():
    return {name: fit(name) for name in ("norm", "hybrid")}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    write_recipes(folder := tmp_path_factory.mktemp("two"))
    return folder, on_ranks(on_two, folder)[0]


def alone(*arguments, out):
    assert main([*arguments, "batch.size=8", f"hydra.run.dir={out}"]) == 0
    return json.loads(Path(out, "manifest.json").read_text())


def assert_as_one_process(name, manifest):
    one = alone(*FITS[name].split(), "mode=fit", out=f"{name}_alone")
    wanted, weights = (load_file(f"{out}/model.safetensors") for out in (f"{name}_alone", name))
    torch.testing.assert_close({key: weights[key] for key in wanted}, wanted)
    for key in one["metrics"].keys() - {"step_loss"}:  # that one is rank 0's
        assert manifest["metrics"][key] == pytest.approx(one["metrics"][key], abs=1e-5)
    assert manifest["training"]["groups"] == one["training"]["groups"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["norm", "value", "tied", "lora", "module", "experts"])
def test_two_ranks_train_as_one_process(two, monkeypatch, name):
    monkeypatch.chdir(two[0])
    assert_as_one_process(name, two[1][name])


@pytest.mark.slow
def test_each_step_has_the_loss_of_one_process(two, monkeypatch):
    monkeypatch.chdir(two[0])
    alone(*LOSSES, out="losses_alone")
    one, sharded = (
        json.loads(Path(out, "losses.json").read_text()) for out in ("losses_alone", "losses")
    )
    assert len(one) == 4 and sharded == pytest.approx(one, abs=shard_training.TOLERANCE)


@pytest.mark.slow
def test_a_modules_own_tensor_parallelism_trains_as_one_process(two, monkeypatch):
    monkeypatch.chdir(two[0])
    alone(*SPLIT, out="split_alone")
    torch.testing.assert_close(
        *(load_file(f"{out}/model.safetensors") for out in ("split", "split_alone"))
    )


@pytest.mark.slow
def test_units_follow_ties_dtypes_and_the_forward(two):
    units = {name: list(run["sharding"]["units"]) for name, run in two[1].items()}
    assert units["tied"] == ["", "model.layers.0", "model.layers.1"]
    assert "model.layers.1.input_layernorm" in units["lora"]
    assert units["norm"] == ["", "blocks.0", "blocks.1.up", "blocks.1.down", "blocks.2", "blocks.3"]
    assert two[1]["norm"]["sharding"]["whole"] == ["scale"]


@pytest.mark.slow
def test_validation_uses_the_statistics_that_are_saved(two, monkeypatch):
    monkeypatch.chdir(two[0])
    weights = "+stages.build.weights=batchnorm/model.safetensors"
    tested = alone("odd.yaml", "mode=test", "+model.norm=true", weights, out="tested")
    wanted = two[1]["batchnorm"]["metrics"]["val_loss"]
    assert tested["metrics"]["test_loss"] == pytest.approx(wanted, abs=1e-6)
    assert two[1]["tested"]["metrics"]["test_loss"] == pytest.approx(wanted, abs=1e-6)


@pytest.mark.slow
def test_ranks_that_call_different_blocks_are_refused(two):
    message = two[1]["skipping"]["error"]["message"]
    assert "one rank came to net.blocks.0 and another to net.blocks.1" in message
    assert "different blocks in this step" in two[1]["later"]["error"]["message"]


@pytest.mark.slow
def test_four_ranks_with_an_empty_shard_and_on_a_hybrid_mesh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recipes(tmp_path)
    runs = on_ranks(on_four, tmp_path, world=4)[0]
    assert [run["sharding"]["mesh"] for run in runs.values()] == [[4], [2, 2]]
    for name, manifest in runs.items():
        assert_as_one_process(name, manifest)


def paths(model, **selector):
    return [unit.path for unit in units_of(Tree(model), Rule(**selector)).held]


def test_the_selector_names_the_units():
    assert paths(Odd(), path="blocks") == paths(Odd(), type="Block")
    assert paths(Odd(), exclude=["blocks.1", "blocks.2"]) == ["blocks.3", "blocks.0", ""]
    with pytest.raises(RecipeError, match=r"shard\.blocks\.type: 'Blok'"):
        paths(Odd(), type="Blok")
    with pytest.raises(RecipeError, match=r"shard\.blocks\.param"):
        paths(Odd(), param="weight")


def test_a_layer_that_two_blocks_share_goes_to_the_unit_around_both():
    model = Odd()
    model.blocks[3].up = model.blocks[0].up
    assert paths(model, type="Block") == ["blocks.2", "blocks.1", ""]


def test_a_layer_that_trains_two_dtypes_is_refused():
    model = Odd()
    model.head.bias = nn.Parameter(model.head.bias.bfloat16())
    with pytest.raises(RecipeError, match=r"head\.bias is torch\.bfloat16"):
        paths(model)


def srun(rank):
    names = ("SLURM_PROCID", "SLURM_LOCALID")
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "job"}
    return {**job, "SLURM_NODEID": "0", "SLURM_JOB_ID": "1", **dict.fromkeys(names, str(rank))}


def torchrun(rank):
    job = {"TORCHELASTIC_RUN_ID": "job", "GROUP_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    return {**job, "RANK": str(rank), "LOCAL_RANK": str(rank)}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [srun, torchrun])
def test_a_failing_rank_ends_the_others_with_its_message(tmp_path, launcher):
    write_recipes(tmp_path)
    code = "from trainprep._cli import alarm, main; alarm.GRACE_SECONDS = 1; exit(main())"
    words = "odd.yaml trainer=fsdp trainer.accelerator=cpu mode=fit batch.size=4 "
    words += f"hydra.run.dir=out model._target_={PARTS}.Failing"
    with _rendezvous(2, 1) as shared, ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(
                    "-c",
                    code,
                    *words.split(),
                    cwd=tmp_path,
                    env={
                        **shared,
                        "PYTHONPATH": PYTHONPATH,
                        "OMP_NUM_THREADS": "1",
                        **launcher(rank),
                    },
                )
            )
            for rank in (0, 1)
        ]
        assert [rank.wait(300) for rank in ranks] == [3, 3]
    message = "the disk has gone\nRaised on rank 1."
    assert all(message in rank.stderr for rank in ranks)
    assert json.loads((tmp_path / "out/manifest.json").read_text())["error"]["message"] == message


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_one_gpu_trains_over_nccl_as_without_sharding(tmp_path, precision):
    write_recipes(tmp_path)
    words = ["odd.yaml", "mode=fit", "batch.size=8", "trainer.gradient_clip_val=0.1"]
    words += [f"trainer.precision={precision}", "trainer.devices=1", "+stages.verify={}"]
    for trainer in ("gpu", "fsdp"):
        done = command(*words, f"trainer={trainer}", f"hydra.run.dir={trainer}", cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-4000:]
    one, sharded = (load_file(tmp_path / out / "model.safetensors") for out in ("gpu", "fsdp"))
    torch.testing.assert_close(sharded, one, rtol=0, atol=1e-4 if precision == "32-true" else 2e-2)


@pytest.mark.gpu
@pytest.mark.slow
def test_one_gpu_trains_a_sharded_cudnn_rnn_and_tests_it(tmp_path):
    write_recipes(tmp_path)
    words = ["odd.yaml", f"model._target_={PARTS}.routed", "batch.size=8", "trainer.devices=1"]
    for out, *more in (
        ("gpu", "trainer=gpu", "mode=fit"),
        ("fsdp", "trainer=fsdp", "mode=fit"),
        ("tested", "trainer=fsdp", "mode=test", "+stages.verify={}"),
    ):
        done = command(*words, *more, f"hydra.run.dir={out}", cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-4000:]
    one, sharded = (load_file(tmp_path / out / "model.safetensors") for out in ("gpu", "fsdp"))
    torch.testing.assert_close(sharded, one, rtol=0, atol=1e-4)


def test_a_precision_that_lightning_lacks_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_recipes(tmp_path)
    assert main(["odd.yaml", "trainer=fsdp", "mode=plan", "trainer.precision=16-mixed"]) == 2
    assert "trainer.precision: is 16-mixed" in capsys.readouterr().err
