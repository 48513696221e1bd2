"""Values that lie in files, and what a loader has made of them. Any part can be read alone."""

import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from trainprep.core._construct.programs import Place
from trainprep.core._construct.watcher import unwatched
from trainprep.core._shard_folder import StoredTensor
from trainprep.core._shards import Region, whole

#: The most elements, of a file or of scratch memory, that one copy spans.
_PIECE = 1 << 20
#: The most bytes that one page fault maps.
_AROUND = 1 << 21

Start = Sequence[int]


class Mapping:
    """A file in memory that nobody else has, so that its pages can be let go at any time."""

    def __init__(self, path: str | Path) -> None:
        with Path(path).open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def bytes_at(self, offset: int, size: int) -> Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)

    def release(self, first: int, size: int) -> None:
        """Let go of these bytes, and of the pages that the system mapped along with them."""
        if hasattr(mmap, "MADV_DONTNEED"):
            start = max(first // _AROUND - 1, 0) * _AROUND
            self._memory.madvise(mmap.MADV_DONTNEED, start, first - start + size + _AROUND)


@dataclass(frozen=True)
class Values:
    """What a tensor will hold."""

    #: A meta tensor of its shape, dtype and layout.
    like: Tensor

    def write(self, part: Tensor, start: Start) -> None:
        """Fill `part`, which has this dtype, with the block whose first element is at `start`."""
        raise NotImplementedError

    def part(self, out: Tensor, region: Region) -> None:
        """As a pending fill."""
        with unwatched():
            if out.numel():
                self.write(out, [each.start for each in region])

    def read(self) -> Tensor:
        with unwatched():
            tensor = torch.empty_like(self.like, device="cpu")
        self.part(tensor, whole(tensor.shape))
        return tensor

    def _pieces(self, part: Tensor, start: Start) -> Iterator[tuple[Tensor, Start]]:
        """Halve `part` until each piece spans few elements of this layout."""
        spans = [(n - 1) * step for n, step in zip(part.shape, self.like.stride(), strict=True)]
        if sum(spans) < _PIECE:
            yield part, start
            return
        axis = spans.index(max(spans))
        first, second = part.tensor_split(2, axis)
        yield from self._pieces(first, start)
        yield from self._pieces(second, _moved(start, axis, first.shape[axis]))


@dataclass(frozen=True)
class Stored(Values):
    file: Mapping
    #: The first byte of the storage and its size, and the tensor's place in it.
    offset: int
    size: int
    place: Place

    def write(self, part: Tensor, start: Start) -> None:
        tensor = self.place.on(self.file.bytes_at(self.offset, self.size).untyped_storage())
        for piece, at in self._pieces(part, start):
            piece.copy_(block(tensor, at, piece.shape))
            first = self.place.offset + _dot(at, self.place.stride)
            span = _dot([size - 1 for size in piece.shape], self.place.stride) + 1
            self.file.release(self.offset + first * tensor.itemsize, span * tensor.itemsize)


@dataclass(frozen=True)
class Chunked(Values):
    """A tensor of a distributed checkpoint. It is read a chunk at a time."""

    tensor: StoredTensor

    def write(self, part: Tensor, start: Start) -> None:
        self.tensor.write(part, start)


@dataclass(frozen=True)
class Copied(Values):
    """The source in another dtype or layout."""

    source: Values

    def write(self, part: Tensor, start: Start) -> None:
        dtype = self.source.like.dtype
        if dtype == part.dtype:
            self.source.write(part, start)
            return
        for piece, at in self._pieces(part, start):
            scratch = torch.empty(piece.shape, dtype=dtype, device="cpu")
            self.source.write(scratch, at)
            piece.copy_(scratch)


@dataclass(frozen=True)
class Viewed(Values):
    """A view of the source, which covers its storage and has the same dtype."""

    source: Values
    place: Place

    def write(self, part: Tensor, start: Start) -> None:
        for piece, at in self._pieces(part, start):
            self._write(piece, at)

    def _write(self, part: Tensor, start: Start) -> None:
        """An offset is a number whose digits are the source's indices. Read the block they span."""
        base, strides = self.source.like, self.place.stride
        inner_first = sorted((a for a in range(base.ndim) if base.shape[a] > 1), key=base.stride)

        def digits(offset: int) -> list[int]:
            found = [0] * base.ndim
            for axis in reversed(inner_first):
                found[axis], offset = divmod(offset, base.stride(axis))
            return found

        first = digits(self.place.offset + _dot(start, strides))
        steps = [digits(stride) for stride in strides]
        reach = [size - 1 for size in part.shape]
        low, shape, compact, carry, span = [0] * base.ndim, [1] * base.ndim, [0] * base.ndim, 0, 1
        for axis in inner_first:
            last = first[axis] + carry + _dot(reach, [step[axis] for step in steps])
            carry = last // base.shape[axis]
            low[axis] = 0 if carry else first[axis]
            shape[axis] = base.shape[axis] if carry else last - low[axis] + 1
            compact[axis], span = span, span * shape[axis]
        scratch = torch.empty_strided(shape, compact, dtype=base.dtype, device="cpu")
        self.source.write(scratch, low)
        offset = _dot(first, compact) - _dot(low, compact)
        part.copy_(scratch.as_strided(part.shape, [_dot(each, compact) for each in steps], offset))


@dataclass(frozen=True)
class Joined(Values):
    """The sources side by side along an axis, which they lack if they are stacked."""

    sources: Sequence[Values]
    axis: int

    def write(self, part: Tensor, start: Start) -> None:
        axis, begin = self.axis, 0
        for source in self.sources:
            is_stacked = source.like.ndim < part.ndim
            end = begin + (1 if is_stacked else source.like.shape[axis])
            low, high = max(begin, start[axis]), min(end, start[axis] + part.shape[axis])
            if low < high and is_stacked:
                rest = [*start[:axis], *start[axis + 1 :]]
                source.write(part.select(axis, low - start[axis]), rest)
            elif low < high:
                piece = part.narrow(axis, low - start[axis], high - low)
                source.write(piece, _moved(start, axis, low - start[axis] - begin))
            begin = end


def block(tensor: Tensor, start: Start, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))]


def _moved(start: Start, axis: int, by: int) -> Start:
    return [at + by * (index == axis) for index, at in enumerate(start)]


def _dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(first, second, strict=True))
