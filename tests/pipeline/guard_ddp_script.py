"""Two CPU ranks train under a guard in a user's Trainer. Only rank 1 gets a bad batch."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trainprep
from tests.helpers import findings
from tests.pipeline.guard_parts import Batches, Manual, Module, is_finite, plain, rooted, scaled
from tests.pipeline.lightning_parts import assert_same, trainer
from trainprep.core._shards import local


class Gathers(Module):
    """Its step has a collective, so a rank that replayed alone would hang."""

    def training_step(self, batch, batch_idx):
        self.all_gather(batch[1])
        return super().training_step(batch, batch_idx)


class Sharded(Module):
    def configure_model(self):
        for unit in (self.net[0], self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])


class Replicated(Module):
    """Each rank has a copy of the one shard."""

    def configure_model(self):
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
        fully_shard(self.net, mesh=mesh)


class Split(Module):
    def configure_model(self):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


class Sums(torch.nn.Module):
    """Rank 1 raises between its two collectives."""

    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        if dist.get_rank():
            raise ValueError("between two sums")
        dist.all_reduce(torch.ones(3))
        return x


class RaisesInReplay(Sharded):
    def configure_model(self):
        super().configure_model()
        self.net[0].register_forward_pre_hook(self.refuse, prepend=True)

    def refuse(self, layer, args):
        if self.global_rank and len(layer._forward_hooks) > 1:
            raise ValueError("no hooks here")


def fit(module, data, guard, strategy=None, **options):
    """The findings, which all ranks must agree on."""
    recipe = {"seed": 0, "stages": {"guard": guard}}
    callbacks = [] if guard is None else trainprep.callbacks(recipe, root="net")
    options = {"max_epochs": 1, "limit_train_batches": 12, **options}
    used = trainer(callbacks, devices=2, strategy=strategy or DDPStrategy(), **options)
    try:
        used.fit(module, data)
    except trainprep.CheckFailed:
        assert callbacks[0].manifest["status"] == "failed"
    found = findings(callbacks[0].manifest) if callbacks else []
    both = [None, None]
    dist.all_gather_object(both, ([each["message"] for each in found], used.global_step))
    assert both[0] == both[1]
    return found


def healthy():
    for make, options in [
        (Gathers, {"static_graph": True}),
        (Module, {"gradient_as_bucket_view": True}),
        (Manual, {"find_unused_parameters": True}),
    ]:
        trained = []
        for guard in (None, {"every": 2}):
            module = make()
            assert fit(module, Batches(), guard, DDPStrategy(**options)) == []
            trained.append(module.state_dict())
        assert_same(*trained)


def faulty():
    skip, error = {"on_fail": "skip"}, {}
    unused, views = {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}
    rule = {"every": 4, "ignore": "spike", "rules": {"small": {"path": "0", "max": 30}}}
    for module, by, guard, ddp, options, expected in [
        (Gathers(), "nan", skip, views, {}, ("finite", "stem", 8)),
        (Module(), "nan", error, {}, {"plugins": [scaled(256.0)]}, ("finite", "stem", 8)),
        (Manual(), "nan", skip, unused, {}, ("finite", "stem", 16)),
        (Gathers(rooted), 0, skip, {}, {"accumulate_grad_batches": 3}, ("finite", "1", 2)),
        (Module(), 1e25, skip, {}, {}, ("finite", "stem", 8)),
        (Module(plain), 1000, error, {}, {}, ("spike", "0", 8)),
        (Module(plain), 100, rule, {}, {}, ("max", "0", 8)),
    ]:
        (found,) = fit(module, Batches([8], by, rank=1), guard, DDPStrategy(**ddp), **options)
        assert (found["check"], found["path"], found["step"]) == expected, found
        assert found["rank"] == 1 and "rank_1" in found["batch"]
        assert is_finite(module.state_dict())
        weights = module.all_gather(torch.cat([p.detach().flatten() for p in module.parameters()]))
        assert torch.equal(*weights)


def sharded():
    def in_shards(module, data, guard, **options):
        options = {"limit_train_batches": 9, **options}
        return fit(module, data, guard, ModelParallelStrategy(2, 1), **options)

    trained = []
    for guard in (None, {"every": 2}):
        module = Sharded()
        assert in_shards(module, Batches(), guard, accumulate_grad_batches=2) == []
        trained.append({k: local(v) for k, v in module.state_dict().items()})
    assert_same(*trained)

    for module, by, guard, expected in [
        (Sharded(plain), "nan", {"on_fail": "skip"}, ("finite", "0", None)),
        (Sharded(rooted), 0, {}, ("finite", "1", "sqrt")),
        (Sharded(plain), 1000, {}, ("spike", "0", "Linear")),
    ]:
        (found,) = in_shards(module, Batches([8], by, rank=1), guard)
        assert (found["check"], found["path"], found["operation"]) == expected, found
        assert (found["step"], found["rank"]) == (8, 1) and "override" not in found
        assert "weights" not in torch.load(found["batch"])
        assert all(each.full_tensor().isfinite().all() for each in module.parameters())

    seen = []
    for module, mesh in [
        (Sharded(plain), (2, 1)),
        (Replicated(plain), (2, 1)),
        (Split(plain), (1, 2)),
    ]:
        assert fit(module, Batches(count=1), {}, ModelParallelStrategy(*mesh)) == []
        curves = module.trainer.callbacks[0].manifest["stages"][-1]["details"]["curves"]
        seen.append((curves["gradient_norm"]["mean"], curves["ranges"]["layers"]))
    for other in seen[1:]:
        torch.testing.assert_close(other, seen[0], rtol=1e-3, atol=0)

    (found,) = in_shards(RaisesInReplay(plain), Batches(), {}, limit_train_batches=2)
    assert found["check"] == "unwatched" and "no hooks here" in found["message"]


def parted():
    callbacks = trainprep.callbacks({"stages": {"verify": {}}}, root="net")
    module = Module(lambda: torch.nn.Sequential(plain(), Sums()))
    with pytest.raises(trainprep.RecipeError, match="between two sums"):
        trainer(callbacks, devices=2, strategy=DDPStrategy()).fit(module, Batches())


def resumed():
    """Verify reads the shards that a resume has restored."""
    x, _ = next(iter(Batches(count=1)))
    recipe = {"seed": 0, "stages": {"verify": {"backward": False}}}
    peaks = []
    for path in (None, "resumed"):
        callbacks = trainprep.callbacks(recipe, root="net")
        options = {"devices": 2, "max_epochs": 2 if path else 1}
        used = trainer(callbacks, strategy=ModelParallelStrategy(2, 1), **options)
        used.fit(module := Sharded(plain, lr=1.0), Batches(count=1), ckpt_path=path)
        if path is None:
            used.save_checkpoint("resumed")
            peaks.append(float(module.net(x).detach().max()))
    peaks.append(callbacks[0].manifest["stages"][-1]["details"]["layers"][-1]["max"])
    torch.testing.assert_close(*peaks)


def rank(number):
    os.environ.update(LOCAL_RANK=str(number), RANK=str(number), WORLD_SIZE="2", NODE_RANK="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=number, world_size=2)
    healthy()
    faulty()
    sharded()
    resumed()
    parted()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
