"""Writing draws into tensors, on all of torch's threads."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from trainprep.stages._init.draws import (
    BLOCK,
    WHOLE,
    Draw,
    draw_block,
    draw_whole,
    floats,
    in_reals,
    stream,
)
from trainprep.stages._init.schemes import Part

Job = Callable[[], object]

# It does not affect the values.
_JOB_SIZE = 8 * BLOCK
_MADV_POPULATE_WRITE = 23


def jobs_for(tensor: Tensor, parts: Sequence[Part], seed: int, name: str) -> list[Job]:
    """Jobs that together fill `tensor`, in any order and on any threads."""
    tensor = tensor.detach()
    if type(tensor) is Tensor:
        tensor.data_ptr()  # ends a copy-on-write, which two threads must not do at once
    jobs: list[Job] = []
    for number, part in enumerate(parts):
        draw, target = in_reals(part.draw, part.of(tensor))
        key = seed, name, number
        size = max(target.numel(), 1) if draw.kind in WHOLE else _JOB_SIZE
        for start in range(0, target.numel(), size):
            stop = min(start + size, target.numel())
            jobs.append(functools.partial(_write, target, draw, key, start, stop))
    return jobs


@torch.inference_mode()  # the only mode in which any tensor may be written
def _write(target: Tensor, draw: Draw, key: tuple[object, ...], start: int, stop: int) -> None:
    if draw.kind in WHOLE:
        target.copy_(draw_whole(draw, target.shape, stream(*key, 0)))
        return
    if draw.kind == "constant":
        for piece in _pieces(target, start, stop):
            piece.fill_(draw.mean)
        return
    direct = _is_plain(target) and target.dtype == torch.float32 and target.is_contiguous()
    for first in range(start, stop, BLOCK):
        pieces = list(_pieces(target, first, min(first + BLOCK, stop)))
        sizes = [piece.numel() for piece in pieces]
        block = pieces[0] if direct else floats(sum(sizes))
        if direct:
            map_pages(block)
        draw_block(draw, block, stream(*key, first // BLOCK))
        if not direct:
            for piece, values in zip(pieces, block.split(sizes), strict=True):
                piece.copy_(values.view(piece.shape))


def _pieces(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that cover the entries from `start` to `stop` in row-major order, for any strides."""
    if start >= stop:
        return
    if tensor.ndim == 1 or tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    row = tensor.numel() // len(tensor)
    first, last = -(-start // row), stop // row
    if start % row:
        yield from _pieces(tensor[first - 1], start % row, min(row, stop - (first - 1) * row))
    if first < last:
        yield tensor[first:last]
    if first <= last and stop % row:
        yield from _pieces(tensor[last], 0, stop % row)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu


def map_pages(values: Tensor) -> None:
    """Have Linux map fresh memory in one call, at half the cost of a fault for each page.

    Huge pages are cheaper still on bare metal, but several times dearer in a virtual machine
    that hands free memory back to its host.
    """
    start = -(-values.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (values.data_ptr() + values.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and size > 0:  # only advice: a refusal changes nothing
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
