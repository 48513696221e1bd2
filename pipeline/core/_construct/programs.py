"""The writes that give a storage its values, and running them for only a part of a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from trainprep.core._construct.watcher import unwatched
from trainprep.core._shards import Region, overlap, whole

Write = Callable[[Tensor], object]
#: Writes one region of a tensor's values into a CPU tensor of the region's shape.
WritePart = Callable[[Tensor, Region], object]


class Place(NamedTuple):
    """Where a tensor lies in its storage. Unlike the tensor, it keeps no memory alive."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)

    def region_in(self, outer: "Place") -> Region | None:
        """The region of `outer` that has this place's elements, if it was made by slicing."""
        sizes = {
            step: size for size, step in zip(self.shape, self.stride, strict=True) if size != 1
        }
        rest, region = self.offset - outer.offset, list(whole(outer.shape))
        if self.dtype != outer.dtype or rest < 0 or len(sizes) != sum(n != 1 for n in self.shape):
            return None
        for axis in sorted(range(len(region)), key=lambda axis: -outer.stride[axis]):
            if outer.shape[axis] > 1 and (step := outer.stride[axis]):
                start, rest = divmod(rest, step)
                region[axis] = slice(start, start + sizes.pop(step, 1))
                if region[axis].stop > outer.shape[axis]:
                    return None
        return None if rest or sizes else tuple(region)


@dataclass(frozen=True)
class InParts:
    """A write that can give any region of its tensor alone."""

    part: WritePart
    #: Whether several threads may each write a tensor at once.
    thread_safe: bool = False

    def __call__(self, tensor: Tensor, /) -> None:
        self.part(tensor, whole(tensor.shape))


@dataclass(frozen=True)
class Elementwise:
    """A write that does the same to each element, wherever that lies."""

    write: Write

    def __call__(self, tensor: Tensor, /) -> None:
        self.write(tensor)


class Program(NamedTuple):
    """The writes that give one storage its values. The first writes all of it."""

    steps: tuple[tuple[Place, Write], ...]
    #: The one element that the whole storage will hold, if it is constant.
    constant: Tensor | None = None
    #: The program whose values this one copies.
    original: "Program | None" = None
    #: How many operators on other pending tensors it takes to run it.
    cost: int = 0

    def constant_as(self, dtype: torch.dtype) -> Tensor | None:
        """The constant, unless a view reads its bytes as another type."""
        return self.constant if self.constant is not None and self.constant.dtype == dtype else None

    def run(self, storage: UntypedStorage) -> None:
        with unwatched():
            for place, write in self.steps:
                write(place.on(storage))

    def on_scratch(self, size: int) -> UntypedStorage:
        """New memory of `size` bytes, with the values."""
        scratch = UntypedStorage(size, device="cpu")
        self.run(scratch)
        return scratch

    def in_parts(self, place: Place) -> InParts | None:
        """What writes any region of the tensor at `place`. None if a step needs all of it."""
        if (constant := self.constant_as(place.dtype)) is not None:
            return InParts(lambda out, region: out.copy_(constant.view(())), thread_safe=True)
        steps: list[tuple[Region, Write]] = []
        for own, write in self.steps:
            if own == place and isinstance(write, InParts):
                steps.append((whole(place.shape), write))
            elif isinstance(write, Elementwise) and (inner := own.region_in(place)) is not None:
                steps.append((inner, write))
            else:
                return None

        def part(out: Tensor, region: Region) -> None:
            for inner, write in steps:
                if isinstance(write, InParts):
                    write.part(out, region)
                elif shared := overlap(region, inner):
                    write(out[shared[0]])

        return InParts(part, all(getattr(write, "thread_safe", True) for _, write in steps))
