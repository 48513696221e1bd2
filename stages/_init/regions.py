"""Drawing one region of a tensor, with the values that it has when all of it is drawn."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainprep.core._construct.deferred import Deferred
from trainprep.core._layers.fans import Layout
from trainprep.core._shards import Region, overlap, shape_of, whole
from trainprep.core._threads import single_threaded
from trainprep.stages._init.draws import BLOCK, WHOLE, Draw, draw_block, floats, in_reals, stream
from trainprep.stages._init.pool import jobs_for, map_pages
from trainprep.stages._init.schemes import Part


def draw_later(
    deferred: Deferred, tensor: Tensor, layout: Layout, parts: Sequence[Part], seed: int, name: str
) -> None:
    """Make the draws the tensor's pending fill."""
    shape = tuple(tensor.shape)

    def write(target: Tensor) -> None:
        with single_threaded():
            for job in jobs_for(layout.arranged(target), parts, seed, name):
                job()

    def write_part(out: Tensor, region: Region) -> None:
        with single_threaded(), torch.inference_mode():
            for number, part in enumerate(parts):
                _write_part(out, region, part.draw, _place_of(part, shape), (seed, name, number))

    if layout.order is not None or any(part.draw.kind in WHOLE for part in parts):
        deferred.fill_whole(tensor, write)
    else:
        deferred.fill(tensor, write_part, thread_safe=True)


def _place_of(part: Part, shape: tuple[int, ...]) -> Region:
    """A stack's index stays as an axis of one, which does not change the order of the values."""
    region = list(whole(shape))
    for axis, index in enumerate(part.where):
        chosen = slice(index, index + 1) if isinstance(index, int) else index
        region[axis] = slice(*chosen.indices(shape[axis])[:2])
    return tuple(region)


def _write_part(
    out: Tensor, region: Region, draw: Draw, place: Region, key: tuple[object, ...]
) -> None:
    """Write what `out`, at `region`, has of the part at `place`."""
    if (shared := overlap(region, place)) is None:
        return
    draw, target = in_reals(draw, out[shared[0]])
    pairs = whole(target.shape[out.ndim :])  # a complex number's two parts
    if draw.kind == "constant":
        target.fill_(draw.mean)
    else:
        _draw(target, (*shared[1], *pairs), shape_of((*place, *pairs)), draw, key)


def _draw(
    target: Tensor, wanted: Region, shape: tuple[int, ...], draw: Draw, key: tuple[object, ...]
) -> None:
    """Draw those of the blocks that reach into `wanted`, the region that `target` holds."""
    low = _position(shape, [each.start for each in wanted])
    high = _position(shape, [each.stop - 1 for each in wanted]) + 1
    is_run = high - low == target.numel() and target.is_contiguous()
    is_direct = is_run and target.dtype == torch.float32
    if is_run:
        map_pages(target)
    for first in range(low // BLOCK * BLOCK, high, BLOCK):
        size = min(BLOCK, math.prod(shape) - first)
        if is_direct and low <= first and first + size <= high:
            block = target.view(-1)[first - low : first - low + size]
            draw_block(draw, block, stream(*key, first // BLOCK))
            continue
        boxes = list(_boxes(shape, first, first + size))
        shares = [overlap(wanted, box) for box in boxes]
        if all(shared is None for shared in shares):
            continue
        block = draw_block(draw, floats(size), stream(*key, first // BLOCK))
        pieces = block.split([math.prod(shape_of(box)) for box in boxes])
        for box, shared, values in zip(boxes, shares, pieces, strict=True):
            if shared is not None:
                target[shared[0]].copy_(values.view(shape_of(box))[shared[1]])


def _position(shape: tuple[int, ...], index: list[int]) -> int:
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(index))


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Region]:
    """Regions that cover the entries from `start` to `stop`, in row-major order."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, rest = divmod(start, row)
        if rest or stop - start < row:
            end = min(stop, (index + 1) * row)
            for inner in _boxes(shape[1:], rest, end - index * row):
                yield (slice(index, index + 1), *inner)
        else:
            end = stop // row * row
            yield (slice(index, stop // row), *whole(shape[1:]))
        start = end
