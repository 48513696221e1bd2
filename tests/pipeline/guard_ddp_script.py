"""Two CPU ranks train under a guard in a user's Trainer. Only rank 1 gets a bad batch."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import trainprep
from tests.helpers import findings
from tests.pipeline.guard_parts import Batches, Manual, Module, is_finite, plain, rooted, scaled
from tests.pipeline.lightning_parts import assert_same, trainer


class Gathers(Module):
    """Its step has a collective, so a rank that replayed alone would hang."""

    def training_step(self, batch, batch_idx):
        self.all_gather(batch[1])
        return super().training_step(batch, batch_idx)


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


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
    module, data = Sharded(plain), Batches([8], rank=1)
    found = fit(module, data, {"on_fail": "skip"}, ModelParallelStrategy(2, 1))
    assert [(each["check"], each["step"], each["rank"]) for each in found] == [("finite", 8, 1)]
    assert all(each.full_tensor().isfinite().all() for each in module.parameters())


def rank(number):
    os.environ.update(LOCAL_RANK=str(number), RANK=str(number), WORLD_SIZE="2", NODE_RANK="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=number, world_size=2)
    healthy()
    faulty()
    sharded()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
