"""Reading a sharded model's tensors: each rank reads its part, and one collective joins many.

Every rank must make the same calls. On tensors that are whole, none of them waits for another rank.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainprep._compat.shards import waited_for
from trainprep._compat.torch import has_values
from trainprep.core._finite import share_of, without_partial_sums
from trainprep.core._lockstep import exchange_device
from trainprep.core._random import reseed
from trainprep.core._shards import is_dtensor, local, region_of


def held(tensor: Tensor) -> Tensor:
    """The values that this rank has of a tensor."""
    if has_values(tensor):
        return tensor
    return waited_for(local(tensor) if is_dtensor(tensor) else tensor)


def joined(tensor: Any) -> Tensor:
    """All of one tensor, with its graph."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def on_any_rank(flag: object) -> bool:
    flags = torch.tensor([int(bool(flag))], device=exchange_device())
    dist.all_reduce(flags, dist.ReduceOp.MAX)
    return bool(flags)


def parts_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [held(without_partial_sums(tensor)) for tensor in tensors]


def summed(tensors: Sequence[Tensor], rows: Sequence[Sequence[float]]) -> list[list[float]]:
    """Sums over whole tensors, from those over their `parts_of`. Copies of a part count once."""
    table = torch.tensor(rows, dtype=torch.float64, device=exchange_device())
    table *= table.new_tensor([share_of(tensor) for tensor in tensors])[:, None]
    dist.all_reduce(table)
    return table.tolist()


def values_at(places: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """For each tensor, its values at these indices into its flattened form, on the CPU."""
    if not places:
        return []
    found = torch.cat([_held_at(tensor, indices) for tensor, indices in places])
    found = found.to(exchange_device())
    dist.all_reduce(found, dist.ReduceOp.MAX)
    parts = found.cpu().split([len(indices) for _, indices in places])
    return [part.to(tensor.dtype) for part, (tensor, _) in zip(parts, places, strict=True)]


def _held_at(tensor: Tensor, indices: Tensor) -> Tensor:
    values = torch.full(indices.shape, -math.inf, dtype=torch.float64, device="cpu")
    if not (part := held(tensor).detach()).numel():
        return values
    inside, position = torch.ones_like(values, dtype=torch.bool), list[Tensor]()
    for size, span in zip(reversed(tensor.shape), reversed(region_of(tensor)), strict=True):
        indices, at = indices // size, indices % size
        inside &= (span.start <= at) & (at < span.stop)
        position.insert(0, at - span.start)
    values[inside] = part[tuple(at[inside] for at in position)].cpu().double()
    return values


@contextmanager
def drawn_at_random(stds: Mapping[Tensor, float]) -> Iterator[None]:
    """Inside a probe, give these tensors random values. FSDP reads the memory that a shard has."""
    with ExitStack() as undo:
        for seed, (tensor, std) in enumerate(stds.items()):
            if is_dtensor(tensor):
                part = local(tensor).data
                undo.callback(part.copy_, part.clone())
                reseed(seed)  # so that copies of a shard stay equal
                part.normal_(std=std)
            else:
                tensor.data = torch.randn_like(tensor.data) * std
        yield
