"""A user's script for two CPU processes. Its arguments are the scenarios to run."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy

import trainprep
from tests.pipeline.lightning_parts import (
    FULL,
    INIT,
    Lit,
    Net,
    RankDump,
    Sharded,
    assert_same,
    fit,
    loader,
    recipe,
    trainer,
    weights,
    whole,
)
from trainprep._run import ranks as _ranks

X = torch.ones(4, 4)
UNSEEDED = {**FULL, "seed": None}


class ByRank(trainprep.Stage):
    def plan(self, model, context):
        return {"value": dist.get_rank() + 0.5}

    def apply(self, model, plan):
        torch.nn.init.constant_(model.fc.bias, plan["value"])


class SecondRankObjects(trainprep.Stage):
    effect = "check"

    def plan(self, model, context):
        dist.barrier()  # as a forward with a collective would
        return {"findings": [trainprep.finding("data", "error", "fc", "bad")] * dist.get_rank()}


def note(name, value):
    torch.save(value, f"{name}{dist.get_rank()}.pt")


def two(*args, **options):
    return fit(*args, **{"devices": 2, "strategy": "ddp", **options})


def replicas():
    rank = int(os.environ.get("LOCAL_RANK", 0))
    torch.manual_seed(10 + rank)
    # All BatchNorms are frozen or dropped, which is the only way to sync them on a CPU.
    module, used = two(UNSEEDED, sync_batchnorm=True, max_epochs=2)
    norm = module.net.norm
    note("ddp", (module.start, weights(module.net), used.callbacks[0].manifest["seed"]))
    assert not norm.training and norm.num_batches_tracked == 0

    for options in ({"static_graph": True}, {"gradient_as_bucket_view": True}):
        ends = []
        for checks in ({}, {"verify": {}}):
            torch.manual_seed(rank)
            module, _ = two(recipe(init=INIT, **checks), strategy=DDPStrategy(**options))
            ends.append(dict(module.named_parameters()))
        assert_same(*ends)

    module, _ = two(recipe(own={"_target_": "__main__.ByRank"}), limit_train_batches=0)
    assert (module.net.fc.bias == 0.5).all()
    trouble = {"_target_": "tests.pipeline.lightning_parts.Trouble", "how": "raise"}
    with pytest.raises(OSError, match="rank 1 has no disk"):
        two(recipe(trouble=trouble))
    with pytest.raises(trainprep.RecipeError, match="nowhere"):
        two(recipe(prune={"fetch": "nowhere"}))
    with pytest.raises(trainprep.CheckFailed, match="bad"):
        two(recipe(look={"_target_": "__main__.SecondRankObjects"}))

    torch.manual_seed(20 + rank)
    assert trainprep.prepare(UNSEEDED, Net(), X).manifest["seed"] == 20
    _ranks.SEED_WAIT_SECONDS = 0.2
    alone = trainprep.prepare(recipe(None, **{f"rank{rank}": {"kind": "init", **INIT}}), Net())
    assert alone.manifest["seed"] == 20 + rank
    assert [found["check"] for found in alone.manifest["stages"][0]["findings"]] == ["seed"] * rank


class BuiltSharded(Sharded):
    prepares = False

    def construct(self):
        pass

    def configure_model(self):
        self.net = trainprep.prepare(FULL, Net(), X).model if self.prepares else Net()
        super().configure_model()


class Growing(Sharded):
    def configure_model(self):
        self.net.extra = torch.nn.Linear(2, 2)
        super().configure_model()


def shards():
    def sharded(*args, **options):
        return two(*args, strategy=ModelParallelStrategy(2, 1), **options)

    only_head = {"rules": {"fc": {"path": "fc", "scheme": "normal"}}}
    stages = recipe(**{**FULL["stages"], "init": only_head})
    torch.manual_seed(30 + dist.get_rank())
    module, used = sharded(stages, Sharded())
    assert type(module.net.fc.weight).__name__ == "DTensor"
    torch.manual_seed(30)
    assert_same(module.start, weights(trainprep.prepare(stages, Net(), X).model))
    assert used.callbacks[0].manifest["stages"][-1]["status"] == "passed"
    used.save_checkpoint("sharded")
    trained = whole(module.net)
    assert not torch.equal(trained["fc.weight"], module.start["fc.weight"])

    assert used.validate(module, loader(), verbose=False) == [{"width": 3}]
    sharded(stages, module, limit_train_batches=0)
    assert torch.equal(whole(module.net)["fc.weight"], trained["fc.weight"])

    resumed, used = sharded(stages, Sharded(), ckpt_path="sharded", max_epochs=2)
    assert_same(resumed.start, trained)
    assert used.callbacks[0].manifest["stages"][-1]["status"] == "passed"
    with pytest.raises(trainprep.RecipeError, match="another structure"):
        sharded(recipe(init=INIT), Sharded(), ckpt_path="sharded")

    with pytest.raises(trainprep.RecipeError, match="already sharded"):
        trainprep.prepare(FULL, module.net, X)
    with pytest.raises(trainprep.RecipeError, match="configure_model added layers"):
        sharded(FULL, Growing())
    BuiltSharded.prepares = True
    module, _ = sharded(FULL, BuiltSharded())
    note("shards", module.start)


def spawned():
    torch.manual_seed(10)
    module = Lit()
    callbacks = trainprep.callbacks(UNSEEDED, root="net")
    used = trainer([*callbacks, RankDump()], devices=2, strategy="ddp_spawn")
    used.fit(module, loader())
    assert callbacks[0].manifest["seed"] == 10
    trained = weights(module.net)
    torch.save(trained, "parent.pt")
    assert module.net(X).shape == (4, 3) and not module.net.norm.training
    assert_same(fit(UNSEEDED, module)[0].start, trained)


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        globals()[scenario]()
