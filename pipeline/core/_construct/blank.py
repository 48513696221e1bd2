"""Telling the memory that `torch.empty` gave, and that nothing has written since.

It gets a mark at both ends. Unlike a record of writes, that follows the tensor through copies,
casts and files, and goes when anything writes to it, NumPy included.
"""

from typing import Any

import torch
from torch import Tensor

from trainprep.core._construct.watcher import FACTORIES, storage_of, unwatched

# Exact in every float type of 16 bits or more, and so small that they do what zeros would.
_FIRST, _LAST = 3 * 2.0**-24, -5 * 2.0**-24


def mark_if_blank(func: Any, result: Any) -> None:
    """Call it with each operator of a constructor."""
    if func not in FACTORIES or FACTORIES[func].fill is not None or storage_of(result) is None:
        return
    with unwatched():
        if _can_be_marked(result) and not result.is_meta:
            result[(-1,) * result.ndim].fill_(_LAST)
            result[(0,) * result.ndim].fill_(_FIRST)


def _can_be_marked(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def is_blank(tensor: Tensor) -> Tensor:
    """Whether the mark is still there, as a scalar on the tensor's device."""
    if storage_of(tensor) is None or not _can_be_marked(tensor):
        return torch.tensor(False)
    first, last = (tensor.detach()[(end,) * tensor.ndim] for end in (0, -1))
    return (first == _FIRST) & (last == (_LAST if tensor.numel() > 1 else _FIRST))
