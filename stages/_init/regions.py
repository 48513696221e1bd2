"""Drawing one region of a tensor, with the values that it has when all of it is drawn."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainprep.core._construct.deferred import Deferred
from trainprep.core._layers.fans import Layout
from trainprep.core._shards import Region, overlap, shape_of, whole
from trainprep.stages._init.draws import BLOCK, WHOLE, Draw, draw_block, floats, in_reals, stream
from trainprep.stages._init.pool import JOB_SIZE, Job, jobs_for, map_pages, workers
from trainprep.stages._init.schemes import Part


def draw_later(
    deferred: Deferred, tensor: Tensor, layout: Layout, parts: Sequence[Part], seed: int, name: str
) -> None:
    """Make the draws the tensor's pending fill."""
    shape = tuple(tensor.shape)

    def write(target: Tensor) -> None:
        _run(target, jobs_for(layout.arranged(target), parts, seed, name))

    def write_part(out: Tensor, region: Region) -> None:
        jobs: list[Job] = []
        for number, part in enumerate(parts):
            jobs += _jobs(out, region, part.draw, _place_of(part, shape), (seed, name, number))
        _run(out, jobs)

    if layout.order is not None or any(part.draw.kind in WHOLE for part in parts):
        deferred.fill_whole(tensor, write)
    else:
        deferred.fill(tensor, write_part)


def _run(target: Tensor, jobs: list[Job]) -> None:
    with workers([target], alone=len(jobs) < 2) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def _place_of(part: Part, shape: tuple[int, ...]) -> Region:
    """A stack's index stays as an axis of one, which does not change the order of the values."""
    region = list(whole(shape))
    for axis, index in enumerate(part.where):
        chosen = slice(index, index + 1) if isinstance(index, int) else index
        region[axis] = slice(*chosen.indices(shape[axis])[:2])
    return tuple(region)


def _jobs(
    out: Tensor, region: Region, draw: Draw, place: Region, key: tuple[object, ...]
) -> Iterator[Job]:
    """The jobs that write what `out`, at `region`, has of the part at `place`."""
    if (shared := overlap(region, place)) is None:
        return
    draw, target = in_reals(draw, out[shared[0]])
    pairs = whole(target.shape[out.ndim :])  # a complex number's two parts
    wanted, shape = (*shared[1], *pairs), shape_of((*place, *pairs))
    if draw.kind == "constant":
        yield functools.partial(_fill, target, draw.mean)
        return
    low = _position(shape, [each.start for each in wanted]) // BLOCK * BLOCK
    high = _position(shape, [each.stop - 1 for each in wanted]) + 1
    for start in range(low, high, JOB_SIZE):
        firsts = range(start, min(start + JOB_SIZE, high), BLOCK)
        yield functools.partial(_write, target, wanted, shape, draw, key, firsts)


@torch.inference_mode()
def _fill(target: Tensor, value: float) -> None:
    target.fill_(value)


@torch.inference_mode()
def _write(
    target: Tensor,
    wanted: Region,
    shape: tuple[int, ...],
    draw: Draw,
    key: tuple[object, ...],
    firsts: range,
) -> None:
    """Draw those of the blocks that reach into `wanted`, the region that `target` holds."""
    low = _position(shape, [each.start for each in wanted])
    is_run = _position(shape, [each.stop - 1 for each in wanted]) + 1 - low == target.numel()
    is_direct = is_run and target.dtype == torch.float32 and target.is_contiguous()
    for first in firsts:
        size = min(BLOCK, math.prod(shape) - first)
        if is_direct and low <= first and first + size <= low + target.numel():
            block = target.view(-1)[first - low : first - low + size]
            map_pages(block)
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
