"""Ways to shard a model, and verify's record with and without them."""

import math
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trainprep

COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
ROWS = ("o_proj", "down_proj")


@cache
def mesh(*names):
    world = dist.get_world_size()
    shape = (world,) if len(names) == 1 else (world // 2, 2)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def fsdp(model, on=None, **options):
    """Each member of a ModuleList is a unit, and so is the model."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    blocks = [block for each in lists for block in each if type(block).__name__ != "ModuleList"]
    for unit in (*reversed(blocks), model):
        fully_shard(unit, mesh=mesh("all") if on is None else on, **options)


def hybrid(model):
    fsdp(model, mesh("copies", "shards"))


def tensor_parallel(model, **options):
    styles = dict.fromkeys(COLUMNS, partial(ColwiseParallel, **options))
    styles |= dict.fromkeys(ROWS, RowwiseParallel)
    ends = {path: path.rpartition(".")[2] for path, _ in model.named_modules()}
    plan = {path: styles[end]() for path, end in ends.items() if end in styles}
    parallelize_module(model, mesh("data", "tensor")["tensor"], plan)


def both(model):
    tensor_parallel(model)
    fsdp(model, mesh("data", "tensor")["data"])


def verified(make, inputs, shard=None, recipe=None, **options):
    """The record of a verify stage, whether it passed or failed."""
    torch.manual_seed(0)
    recipe = {"seed": 0, **(recipe or {}), "stages": {"verify": {"fixes": False, **options}}}
    try:
        manifest = trainprep.prepare(recipe, make(), inputs, shard=shard).manifest
    except trainprep.CheckFailed as failure:
        manifest = failure.manifest
    return manifest["stages"][-1]


def differences(got, expected, place=""):
    """Where two records differ by more than rounding."""
    if isinstance(expected, dict) and isinstance(got, dict) and got.keys() == expected.keys():
        pairs = [(key, got[key], expected[key]) for key in expected if key != "seconds"]
    elif isinstance(expected, list) and isinstance(got, list) and len(got) == len(expected):
        pairs = list(zip(range(len(got)), got, expected, strict=True))
    elif isinstance(expected, float) and isinstance(got, float):
        is_close = math.isclose(got, expected, rel_tol=1e-3, abs_tol=1e-6)
        return [] if is_close else [(place, got, expected)]
    else:
        return [] if got == expected else [(place, got, expected)]
    return [each for key, *pair in pairs for each in differences(*pair, f"{place}.{key}")]
