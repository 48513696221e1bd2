"""Verify on a sharded model finds what one process finds, and no rank waits for one that failed."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional as F

import trainprep
from tests.ranks import on_ranks
from tests.stages.sharded_parts import both, differences, fsdp, hybrid, tensor_parallel, verified
from trainprep.core._shards import local

X = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
RECIPE = {"seed": 0, "stages": {"verify": {}}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(6, 12), nn.Linear(12, 6)

    def forward(self, x):
        return x + self.down_proj(F.relu(self.up_proj(x)))


class Net(nn.Module):
    """On four ranks, the last has nothing of the head."""

    def __init__(self, plant=None):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(6, 3)
        self.between = nn.Identity()
        if plant:
            with torch.no_grad():
                plant(self)

    def forward(self, x):
        return self.head(self.blocks[1](self.between(self.blocks[0](x))))


def after_the_first_block(function):
    return lambda net: net.between.register_forward_hook(lambda layer, args, x: function(x))


def two_zeros(net):
    for tensor in net.blocks[0].parameters():
        tensor.zero_()


def blank(net):
    net.head.weight[0, 0], net.head.weight[-1, -1] = 3 * 2.0**-24, -5 * 2.0**-24


def frozen_nan(net):
    net.spare = nn.Parameter(torch.tensor([0, 0, 0, math.nan]), requires_grad=False)


def infinite(net):
    net.blocks[1].up_proj.bias[-1] = math.inf


#: By name: the check that finds it, how to plant it, and the sharding.
FAULTS = {
    "one axis": (None, None, fsdp),
    "both": (None, None, both),
    "nan": ("finite", lambda net: net.head.weight[2, :1].fill_(math.nan), fsdp),
    "frozen": ("finite", frozen_nan, hybrid),
    "inf": ("finite", infinite, tensor_parallel),
    "gain": ("gain", lambda net: net.blocks[0].down_proj.weight.mul_(100), hybrid),
    "identical": ("identical", lambda net: net.blocks[1].up_proj.weight.fill_(0.1), both),
    "dead": ("dead", lambda net: net.blocks[0].up_proj.bias.fill_(-9), both),
    "zeros": ("never_trains", two_zeros, fsdp),
    "blank": ("uninitialised", blank, fsdp),
    "mixing": ("batch_mixing", after_the_first_block(lambda x: x - x.mean(0)), both),
}


def refusing(x):
    if len(x) == 7:
        raise ValueError("seven samples")
    return x


class Underivable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if dist.get_rank() == 1:
            raise ValueError("no way back")
        return grad


class Routed(nn.Module):
    """A batch's first value picks one of two experts, whose sizes differ."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(6, 4), nn.Linear(6, 40)])

    def forward(self, x):
        return self.experts[int(x[0, 0] > 0)](x)[:, :4]


class Reader(Net):
    """Its batch has no tensor."""

    def forward(self, texts, read=float):
        return super().forward(X * read(texts[0]))


def trained(recipe):
    """The dtype of the weights changes after the checks, which FSDP's first forward would fix."""
    torch.manual_seed(0)
    shard = partial(fsdp, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    model = trainprep.prepare(recipe, Net(two_zeros), X + dist.get_rank(), shard=shard).model
    assert all(hasattr(p, "placements") and p.grad is None for p in model.parameters())
    optimizer = torch.optim.AdamW(model.double().parameters())
    for _ in range(2):
        model(X).float().square().mean().backward()
        optimizer.step()
    return [local(each).tolist() for each in model.parameters()]


def raised(plant, inputs):
    try:
        trainprep.prepare(RECIPE, Net(plant), inputs, shard=fsdp)
    except trainprep.TrainprepError as error:
        return str(error)


def scenario():
    rank = dist.get_rank()
    seen = {name: verified(partial(Net, plant), X, how) for name, (_, plant, how) in FAULTS.items()}
    seen["own batch"] = verified(Net, X * math.nan if rank == 2 else X + rank, fsdp)
    seen["bad batch"] = raised(after_the_first_block(refusing), X[: 7 if rank == 1 else 8])
    seen["bad rank"] = raised(after_the_first_block(lambda x: x[9] if rank == 3 else x), X)
    seen["bad backward"] = verified(partial(Net, after_the_first_block(Underivable.apply)), X, fsdp)
    seen["routed"] = verified(Routed, X * (-1) ** rank, fsdp)["findings"]
    seen["text"] = verified(Reader, {"texts": ["nan" if rank == 2 else "1"]}, fsdp)["findings"]
    seen["closure"] = verified(Reader, {"texts": ["1"], "read": lambda _: 1 + rank / 9}, fsdp)
    seen["trained"] = trained(RECIPE), trained({"seed": 0})
    seen["fixes"] = verified(partial(Net, two_zeros), X, fsdp, fixes=True)["summary"]
    return seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(scenario, tmp_path_factory.mktemp("shards"), world=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_every_rank_has_the_record_of_one_process(ranks, name):
    check, plant, shard = FAULTS[name]
    expected = verified(partial(Net, plant), X)
    checks = [found["check"] for found in expected["findings"]]
    assert check in checks if check else not checks
    # Under tensor parallelism, each rank samples its own part of an output.
    sampled = ("histogram", "percentiles") if shard in (both, tensor_parallel) else ()
    for seen in ranks:
        found = differences(seen[name], expected)
        assert [each for each in found if not any(word in each[0] for word in sampled)] == []


@pytest.mark.slow
def test_a_fault_in_the_batch_of_one_rank_is_found_by_all(ranks):
    for seen in ranks:
        (found,) = seen["own batch"]["findings"]
        assert (found["check"], found["input"], found["rank"]) == ("finite", "x", 2)


@pytest.mark.slow
def test_a_rank_that_raises_between_collectives_ends_all_with_its_message(ranks):
    for seen in ranks:
        assert "seven samples" in seen["bad batch"] and "of rank 1" in seen["bad batch"]
        assert "index 9 is out of bounds" in seen["bad rank"]
        assert "no way back" in seen["bad backward"]["findings"][0]["message"]


@pytest.mark.slow
def test_ranks_whose_batches_call_different_blocks_are_told_so(ranks):
    for seen in ranks:
        (message,) = [each["message"] for each in seen["routed"] if each["check"] == "sharded"]
        assert "experts.0.weight" in message and "experts.1.weight" in message


@pytest.mark.slow
def test_batches_may_hold_other_things_than_tensors(ranks):
    for seen in ranks:
        assert (seen["text"][0]["check"], seen["text"][0]["rank"]) == ("finite", 2)
        assert seen["closure"] == ranks[0]["closure"] | {"seconds": seen["closure"]["seconds"]}
        assert seen["closure"]["status"] == "passed"


@pytest.mark.slow
def test_training_is_the_same_after_it(ranks):
    assert all(seen["trained"][0] == seen["trained"][1] for seen in ranks)


@pytest.mark.slow
def test_the_summary_says_that_no_fix_was_tried(ranks):
    assert ranks[0]["fixes"][-1].startswith("tried no fixes")


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for unit in (*model.blocks, model):
            fully_shard(unit)

    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        got = verified(partial(Net, two_zeros), X, shard)
    finally:
        dist.destroy_process_group()
    expected = verified(partial(Net, two_zeros), X)
    assert differences(got["findings"], expected["findings"]) == []
    assert got["metrics"]["max_abs"] == pytest.approx(expected["metrics"]["max_abs"], rel=1e-2)
