"""DTensors: whether a tensor is one, the part that this rank holds, and where that lies."""

import functools
import math
import sys
from typing import Any

import torch
from torch import Tensor

#: A rectangular part of a tensor: for each axis, a slice with a start and a stop, and no step.
Region = tuple[slice, ...]


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds, detached and on the same memory."""
    held: Any = tensor
    with torch.no_grad():
        part: Tensor = held.to_local() if is_dtensor(held) else held
        return part.detach()


def gathered(tensor: Any) -> Tensor:
    """The whole of a DTensor, whose shard may be offloaded to the CPU. All ranks must call it."""
    mesh = tensor.device_mesh
    tensor = tensor.detach().to(mesh.device_type)
    cuts = {axis: each for axis, each in enumerate(tensor.placements) if hasattr(each, "dim")}
    strided = (each.dim for each in cuts.values() if hasattr(each, "split_factor"))
    if not any(tensor.shape[dim] % math.prod(map(mesh.size, cuts)) for dim in strided):
        values: Tensor = tensor.full_tensor()
        return values
    # torch 2.8 gathers uneven strided shards out of order. Among zeros, a sum of bytes is exact.
    values = local(tensor).new_zeros(tensor.shape)
    values[region_of(tensor)] = local(tensor)
    for axis in cuts:
        torch.distributed.all_reduce(values.view(torch.uint8), group=mesh.get_group(axis))
    return values


def region_of(tensor: Tensor) -> Region:
    """Where `local(tensor)` lies in the whole. Raises ValueError if that is no rectangle."""
    region = list(whole(tensor.shape))
    if not is_dtensor(tensor):
        return tuple(region)
    sharded: Any = tensor
    mesh, placements = sharded.device_mesh, sharded.placements
    cuts = [(axis, each) for axis, each in enumerate(placements) if hasattr(each, "dim")]
    # A strided shard, as FSDP lays over tensor parallelism, cuts what the later axes have left.
    plain = [cut for cut in cuts if not hasattr(cut[1], "split_factor")]
    strided = [cut for cut in reversed(cuts) if hasattr(cut[1], "split_factor")]
    pieces, coordinate = [1] * tensor.ndim, _coordinate(mesh, mesh.get_rank())
    fits = bool(coordinate) and not any(each.is_partial() for each in placements)
    for axis, placement in (*plain, *strided) if fits else ():
        dim, count = placement.dim, mesh.size(axis)
        fits &= getattr(placement, "split_factor", pieces[dim]) == pieces[dim]
        pieces[dim] *= count
        start, stop = region[dim].start, region[dim].stop
        size = -(-(stop - start) // count)
        start = min(start + size * coordinate[axis], stop)
        region[dim] = slice(start, min(start + size, stop))
    held = local(tensor)
    if not held.numel():
        return tuple(slice(0, size) for size in held.shape)
    if not fits or shape_of(tuple(region)) != tuple(held.shape):
        raise ValueError(f"the placements {placements} give this rank no rectangle of the tensor")
    return tuple(region)


@functools.lru_cache(maxsize=64)
def _coordinate(mesh: Any, rank: int) -> list[int]:
    """A mesh's own may be stale: torch caches meshes, and a process can play ranks in turn."""
    found: list[list[int]] = (mesh.mesh == rank).nonzero().tolist()
    return found[0] if found else []


def whole(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in region)


def overlap(one: Region, other: Region) -> tuple[Region, Region] | None:
    """What two regions have in common, counted from the corner of each. None if it is nothing."""
    ends = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True)]
    if any(start >= stop for start, stop in ends):
        return None

    def inside(region: Region) -> Region:
        pairs = zip(ends, region, strict=True)
        return tuple(slice(start - own.start, stop - own.start) for (start, stop), own in pairs)

    return inside(one), inside(other)
