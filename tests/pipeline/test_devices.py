"""Several processes, over gloo on loopback, in a user's Trainer and from the command."""

import copy
import json
import os
import pickle
import socket
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from safetensors.torch import load_file
from torch import nn

import trainprep
from tests.helpers import command, findings, python
from tests.pipeline.lightning_parts import (
    FREEZE,
    FULL,
    INIT,
    Lit,
    Net,
    assert_same,
    fit,
    recipe,
    weights,
)
from trainprep._cli import ranks, topology
from trainprep._compat.lightning import replace_batchnorm_sync
from trainprep._lightning.sync_batchnorm import SyncInPlace
from trainprep._recipe import load_recipe
from trainprep._run.runner import Run
from trainprep._storage.claim import Claim
from trainprep._training.fit import run_with_trainer

PARTS = "tests.pipeline.lightning_parts"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
JOB = {
    "model": {"_target_": f"{PARTS}.Net"},
    "data": {"_target_": f"{PARTS}.dataset"},
    "task": {"_target_": "trainprep.tasks.Classification"},
    "batch": {"size": 2},
    "stages": {"trouble": {"_target_": f"{PARTS}.Trouble", "how": "none", "busy": 3600}}
    | FULL["stages"],
    "trainer": {"callbacks": [{"_target_": f"{PARTS}.RankDump"}]},
}


def prepared(seed=0):
    return weights(trainprep.prepare({**FULL, "seed": seed}, Net(), torch.ones(4, 4)).model)


def script(tmp_path, *scenarios, launcher=()):
    module = ("-m", "tests.pipeline.distributed_script")
    done = python(*launcher, *module, *scenarios, cwd=tmp_path, env=LOOPBACK)
    assert done.returncode == 0, done.stderr[-4000:]


def job(tmp_path, *arguments, **keys):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({**JOB, **keys}, sort_keys=False))
    return command("job.yaml", *arguments, cwd=tmp_path)


def manifest_in(directory):
    return json.loads((directory / "manifest.json").read_text())


@pytest.mark.slow
def test_ddp_and_fsdp2_in_a_users_trainer(tmp_path):
    script(tmp_path, "replicas", "shards")
    first, second = (torch.load(tmp_path / f"ddp{rank}.pt") for rank in (0, 1))
    assert first[2] == second[2] == 10
    assert_same(first[0], prepared(10))
    assert_same(second[0], first[0])
    assert_same(second[1], first[1])
    assert_same(torch.load(tmp_path / "shards1.pt"), prepared())


@pytest.mark.slow
def test_ddp_spawn_gives_the_caller_the_prepared_and_trained_network(tmp_path):
    script(tmp_path, "spawned")
    for rank in (0, 1):
        assert_same(torch.load(tmp_path / f"rank{rank}.pt"), torch.load(tmp_path / "parent.pt"))


@pytest.mark.slow
def test_a_ddp_sweep_goes_on_after_a_rank_fails(tmp_path):
    swept = "stages.trouble.how=raise,none"
    done = job(
        tmp_path,
        "-m",
        "mode=fit",
        "trainer=ddp",
        swept,
        "hydra.sweep.dir=out",
        "trainer.accelerator=cpu",
        "trainer.max_epochs=1",
    )
    assert done.returncode == 1, done.stderr[-4000:]
    raised, passed = jobs = sorted(p for p in (tmp_path / "out").iterdir() if p.is_dir())
    assert [path.parent for path in sorted(tmp_path.rglob("manifest.json"))] == jobs
    assert manifest_in(raised)["error"]["message"].startswith("rank 1 has no disk")
    assert [path.parent for path in tmp_path.rglob("model.safetensors")] == [passed]
    assert manifest_in(passed)["training"]["steps"] == 4
    for rank in (0, 1):
        assert_same(torch.load(passed / f"start{rank}.pt"), prepared())
        assert_same(torch.load(passed / f"rank{rank}.pt"), load_file(passed / "model.safetensors"))


@pytest.mark.slow
def test_a_rank_that_dies_ends_a_ddp_spawn_run(tmp_path):
    done = job(tmp_path, "trainer=ddp_spawn", "trainer.accelerator=cpu", "stages.trouble.how=die")
    assert done.returncode == 3 and "Rank 1 exited with status 7" in done.stderr
    (directory,) = tmp_path.glob("outputs/*/*")
    assert manifest_in(directory)["status"] == "error"
    saved = yaml.safe_load((directory / "recipe.yaml").read_text())
    assert saved["trainer"]["strategy"] == "ddp_spawn"


@pytest.mark.slow
def test_the_command_saves_whole_weights_after_fsdp2(tmp_path):
    strategy = {
        "_target_": "pytorch_lightning.strategies.ModelParallelStrategy",
        "data_parallel_size": 2,
        "tensor_parallel_size": 1,
    }
    keys = {"model": {"_target_": f"{PARTS}.Sharded"}, "data": None, "task": None, "batch": {}}
    trainer = {**JOB["trainer"], "devices": 2, "strategy": strategy}
    done = job(
        tmp_path, "mode=fit", "hydra.run.dir=out", **keys, stages={"init": INIT}, trainer=trainer
    )
    assert done.returncode == 0, done.stderr[-4000:]
    loaded = trainprep.load(tmp_path / "out", model=Lit())
    assert_same(weights(loaded.net), torch.load(tmp_path / "out" / "rank0.pt"))


@pytest.mark.parametrize(
    ("trainer", "environment", "started", "rank"),
    [
        ({"devices": 1}, {}, 0, None),
        ({"devices": "auto", "accelerator": "auto"}, {}, 0, None),
        ({"devices": "3"}, {}, 3, None),
        ({"devices": 1, "strategy": "ddp_spawn"}, {}, 1, None),
        ({"devices": 2, "accelerator": "gpu"}, {}, 0, None),
        ({"devices": [0, 1]}, {}, 0, None),
        ({"devices": 2}, {"LOCAL_RANK": "1", "RANK": "3"}, 0, 3),
        ({"devices": 2}, {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}, 0, 1),
        ({"devices": 2}, {"SLURM_NTASKS": "1", "SLURM_PROCID": "0"}, 2, None),
        ({"devices": 1}, {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}, 0, None),
    ],
)
def test_who_starts_the_ranks(monkeypatch, trainer, environment, started, rank):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(os, "environ", environment)
    assert (topology.processes_to_start(trainer), topology.own_rank(trainer)) == (started, rank)


@pytest.mark.parametrize(
    ("devices", "started"), [("auto", 4), (-1, 4), ("1,3", 2), ([2], 0), (5, 0)]
)
def test_gpus_are_counted_as_lightning_counts_them(monkeypatch, devices, started):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "environ", {})
    assert topology.processes_to_start({"accelerator": "gpu", "devices": devices}) == started


def test_sync_batchnorm_converts_in_place_all_but_frozen_layers():
    from pytorch_lightning.plugins import TorchSyncBatchNorm

    net = trainprep.prepare(recipe(freeze=FREEZE), Net()).model
    layer, strategy = net.aux[1], DDPStrategy()
    strategy._layer_sync = TorchSyncBatchNorm()
    replace_batchnorm_sync(strategy, SyncInPlace())
    strategy._layer_sync.apply(net).train()(torch.randn(4, 4))
    assert net.aux[1] is layer and type(layer) is nn.SyncBatchNorm
    assert (net.norm.num_batches_tracked, layer.num_batches_tracked) == (0, 1)
    assert type(strategy._layer_sync.revert(net).aux[1]) is nn.BatchNorm1d


def test_sync_batchnorm_keeps_timms_activation_and_names_what_it_leaves():
    from timm.layers import BatchNormAct2d

    class Doubling(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    class Syncing(SingleDeviceStrategy):
        _layer_sync = None

        def setup(self, trainer):
            self._layer_sync.apply(self.model)
            super().setup(trainer)

    module, x = Lit(), torch.randn(4, 2, 3, 3)
    module.extra = nn.Sequential(BatchNormAct2d(2), Doubling(2))
    expected = module.extra(x)
    _, trainer = fit(recipe(init=INIT), module, strategy=Syncing(), sync_batchnorm=True)
    assert [isinstance(layer, nn.SyncBatchNorm) for layer in module.extra] == [True, False]
    torch.testing.assert_close(module.extra(x), expected)
    (found,) = findings(trainer.callbacks[0].manifest)
    assert found["check"] == "sync_batchnorm" and ": extra.1." in found["message"]


@pytest.mark.parametrize(
    "copied", [lambda net: net, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))]
)
def test_a_pin_holds_through_convert_sync_batchnorm(copied):
    from timm.layers import convert_sync_batchnorm

    for convert in (nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm):
        net = convert(copied(trainprep.prepare(recipe(freeze=FREEZE), Net()).model))
        net.train()(torch.randn(4, 4))
        assert type(net.norm) is type(net.aux[1]) is nn.SyncBatchNorm
        assert (net.norm.num_batches_tracked, net.aux[1].num_batches_tracked) == (0, 1)


def test_ranks_on_a_mac_take_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    trainer = topology.with_started_processes({"accelerator": "auto", "strategy": "ddp"})
    assert trainer == {"accelerator": "cpu", "strategy": "ddp"}


def sharding(name, **options):
    return {"strategy": {"_target_": f"{PARTS}.{name}", **options}}


@pytest.mark.parametrize(
    ("trainer", "save", "key"),
    [
        (sharding("FSDPOnCPU"), {}, "trainer.strategy"),
        (sharding("Zero", stage=3), {}, "trainer.strategy"),
        (sharding("FSDPOnCPU"), {"format": "pretrained"}, "save.format"),
    ],
)
def test_shards_that_cannot_be_saved_whole_are_refused_before_any_stage(
    tmp_path, trainer, save, key
):
    recipe = load_recipe({**JOB, "stages": {"init": INIT}, "trainer": trainer, "save": save})
    with pytest.raises(trainprep.RecipeError, match=key):
        run_with_trainer(run := Run(recipe), Claim(tmp_path))
    assert run.model is None and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_fsdp1_leaves_a_whole_checkpoint_and_whole_counts(tmp_path):
    keys = {"stages": FULL["stages"], "trainer": {**sharding("FSDPOnCPU"), "devices": 2}}
    done = job(tmp_path, "mode=fit", "hydra.run.dir=out", "save.weights=false", **keys)
    assert done.returncode == 0, done.stderr[-4000:]
    loaded = trainprep.load(tmp_path / "out/checkpoints/last.ckpt", trust=True)
    count = sum(parameter.numel() for parameter in loaded.parameters())
    assert manifest_in(tmp_path / "out")["parameters"]["after"] == count == 83


def test_a_model_on_meta_is_refused():
    with torch.device("meta"):
        module = Lit()
    for call in (lambda: fit(module=module), lambda: trainprep.prepare(FULL, module.net)):
        with pytest.raises(trainprep.RecipeError, match=r"on the meta device.*stem\.weight"):
            call()


@pytest.mark.gpu
@pytest.mark.slow
def test_the_command_on_two_gpus_with_sync_batchnorm(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    settings = ("trainer=ddp", "+trainer.sync_batchnorm=true", "stages.prune=null")
    done = job(tmp_path, "mode=fit", "hydra.run.dir=out", *settings)
    assert done.returncode == 0, done.stderr[-4000:]
    first, second = (torch.load(tmp_path / f"out/rank{rank}.pt", "cpu") for rank in (0, 1))
    assert_same(first, second)
    assert first["norm.num_batches_tracked"] == 0 < first["aux.1.num_batches_tracked"]


def test_on_windows_rank_0_holds_a_store_without_libuv(monkeypatch):
    monkeypatch.setattr(ranks, "sys", SimpleNamespace(platform="win32"))
    with ranks._rendezvous(2, nodes=1) as shared:
        assert shared["USE_LIBUV"] == "0" and "TORCHELASTIC_USE_AGENT_STORE" not in shared
        assert shared["MASTER_ADDR"] == "127.0.0.1"
        socket.create_server(("127.0.0.1", int(shared["MASTER_PORT"]))).close()  # it is free


def test_sync_batchnorm_keeps_what_a_subclass_adds():
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    positive = nn.utils.parametrize.register_parametrization(
        nn.BatchNorm1d(2), "weight", nn.Softplus()
    )
    model, x, sync = nn.Sequential(Frozen(2), positive), torch.randn(4, 2), SyncInPlace()
    expected, classes = model.train()(x), [type(layer) for layer in model]
    assert torch.equal(sync.apply(model).train()(x), expected)
    assert model[0].num_batches_tracked == 0
    assert all(type(layer).forward is nn.SyncBatchNorm.forward for layer in model)
    assert [type(layer) for layer in sync.revert(model)] == classes
