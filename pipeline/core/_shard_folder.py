"""Opening a folder that `torch.distributed.checkpoint` wrote, without running a pickle's code.

torch's own reader unpickles the folder's index, and each value that is no tensor, unrestricted.
This one needs no process group, and reads only the chunks that a requested part overlaps.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from trainprep._compat.torch import hollow_tensor
from trainprep.core import _unpickler
from trainprep.core._errors import RecipeError, problem
from trainprep.core._shard_names import INDEX
from trainprep.core._shards import Region, overlap, shape_of, whole
from trainprep.core._torch_file import PLAIN_PART, Unreadable, read_torch_file, why_unreadable
from trainprep.core._values import map_tensors

#: An attribute that trainprep adds to the index, with the result of `lost_keys`.
KEYS = "trainprep_keys"
_Path = tuple[str | int, ...]


@dataclass(frozen=True)
class _Place:
    """Where a value is, in the format of `torch.save`."""

    file: Path
    start: int
    length: int

    def read(self, trust: bool = False) -> Any:
        with self.file.open("rb") as file:
            file.seek(self.start)
            return read_torch_file(file.read(self.length), trust=trust)


class _Chunks:
    """Keeps the chunk that was read last, as a tensor is often read some rows at a time."""

    def __init__(self) -> None:
        self._last: dict[_Place, Tensor] = {}

    def get(self, place: _Place, shape: tuple[int, ...]) -> Tensor:
        if place not in self._last:
            self._last.clear()
            try:
                if getattr(chunk := place.read(), "shape", None) != shape:
                    raise Unreadable("a chunk is not the one that the index describes")
                self._last[place] = chunk
            except (Unreadable, OSError) as error:
                reason = why_unreadable(place.file, error)
                raise RecipeError(problem(str(place.file), *reason)) from error
        return self._last[place]


class StoredTensor(Tensor):
    """A tensor that stays on disk. Slicing reads nothing, and any other use reads what is left."""

    _region: Region
    _places: list[tuple[Region, _Place]]
    _chunks: _Chunks

    def __new__(
        cls,
        region: Region,
        dtype: torch.dtype,
        places: list[tuple[Region, _Place]],
        chunks: _Chunks,
    ) -> Self:
        self: Self = hollow_tensor(cls, shape_of(region), dtype)
        self._region, self._places, self._chunks = region, places, chunks
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor({list(self.shape)}, {self.dtype})"

    def read(self) -> Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.write(values, [0] * self.ndim)
        return values

    def write(self, part: Tensor, start: Sequence[int]) -> None:
        """Fill `part` with the block whose first element is at `start`."""
        axes = zip(self._region, start, part.shape, strict=True)
        wanted = tuple(slice(own.start + at, own.start + at + size) for own, at, size in axes)
        for region, place in self._places:
            if (both := overlap(wanted, region)) is not None:
                part[both[0]] = self._chunks.get(place, shape_of(region))[both[1]]

    def _sliced(self, dim: int = 0, start: int | None = None, end: int | None = None) -> Self:
        region = list(self._region)
        if region:
            kept = range(region[dim].start, region[dim].stop)[start:end]
            region[dim] = slice(kept.start, kept.start + len(kept))
        return type(self)(tuple(region), self.dtype, self._places, self._chunks)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        if func in (aten.detach.default, aten.alias.default):
            return args[0]._sliced()
        if func is aten.slice.Tensor and tuple(args[4:]) in ((), (1,)):
            return args[0]._sliced(*args[1:4])
        if func is aten.split.Tensor:
            tensor, size, dim = args[0], args[1], args[2] if args[2:] else 0
            starts = range(0, max(tensor.shape[dim], 1), max(size, 1))
            return [tensor._sliced(dim, start, start + size) for start in starts]
        if isinstance(args[0], cls) and func.overloadpacket.__name__.endswith("_"):
            raise RuntimeError("a sharded checkpoint's tensor stays on disk: edit its `clone()`")
        return func(*in_memory(args), **in_memory(kwargs or {}))


def in_memory(value: Any) -> Any:
    """`value` with its stored tensors read."""
    return map_tensors(lambda each: each.read() if isinstance(each, StoredTensor) else each, value)


def read_shard_folder(folder: Path, *, trust: bool = False) -> dict[str, Any]:
    """What was saved, with StoredTensors and with stand-ins for objects. Raises Unreadable.

    Args:
        trust: make the objects themselves if that is possible, which runs their code.
    """
    try:
        content = _content(folder, trust)
    except FileNotFoundError as error:
        raise Unreadable(f"it lacks {Path(error.filename).name}") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise Unreadable(str(error)) from error
    if not (folder / PLAIN_PART).exists():
        return content
    if "model" in content:  # as FSDPStrategy names it
        content["state_dict"] = content.pop("model")
    return {**read_torch_file(folder / PLAIN_PART, trust=trust, mapped=False), **content}


def _content(folder: Path, trust: bool) -> dict[str, Any]:
    with (folder / INDEX).open("rb") as file:
        index = _unpickler.load(file).state
    places, chunks, content = _places_in(folder, index["storage_data"]), _Chunks(), dict[str, Any]()
    for key, entry in index["state_dict_metadata"].items():
        if entry.name.endswith("BytesStorageMetadata"):
            value = places[key, ()].read(trust)
        else:
            value = _tensor(key, entry.state, places, chunks)
        _insert(content, (index.get("planner_data") or {}).get(key, (key,)), value)
    for path, keys in index.get(KEYS, ()):
        stored = reduce(getitem, path, content) if keys else {}
        _insert(content, path, {key: stored[str(key)] for key in keys})
    return content


def lost_keys(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, list[Any]]]:
    """torch turns keys into text, and drops an empty dict. Gives such dicts, the inner first."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from lost_keys(member, (*path, str(key)))
        if not value or any(type(key) is not str for key in value):
            yield path, list(value)
    elif isinstance(value, list):
        for at, member in enumerate(value):
            yield from lost_keys(member, (*path, at))


def _places_in(folder: Path, stored: dict[Any, Any]) -> dict[tuple[str, tuple[int, ...]], _Place]:
    """By key and offsets. Each lies inside a file of the folder."""
    places, sizes = {}, dict[Path, int]()
    for item, info in stored.items():
        file = folder / Path(info.state["relative_path"]).name
        place = _Place(file, info.state["offset"], info.state["length"])
        if transforms := info.state.get("transform_descriptors"):
            raise ValueError(f"{file.name} is encoded with {transforms[0]}, which is not supported")
        if file not in sizes:
            sizes[file] = file.stat().st_size
        if place.start + place.length > sizes[file]:
            raise ValueError(f"{file.name} is too short")
        places[item.state["fqn"], tuple(item.state.get("offset") or ())] = place
    return places


def _tensor(key: str, entry: dict[str, Any], places: Any, chunks: _Chunks) -> StoredTensor:
    own = []
    for chunk in (each.state for each in entry["chunks"] if each.state["sizes"].numel()):
        pairs = zip(chunk["offsets"], chunk["sizes"], strict=True)
        region = tuple(slice(start, start + size) for start, size in pairs)
        own.append((region, places[key, tuple(chunk["offsets"])]))
    if sum(each.state["sizes"].numel() for each in entry["chunks"]) != entry["size"].numel():
        raise ValueError(f"its chunks do not add up to {key}")
    return StoredTensor(whole(entry["size"]), entry["properties"].state[0], own, chunks)


def _insert(container: Any, path: Sequence[str | int], value: Any) -> None:
    """A number in the path is a place in a list."""
    step, *rest = path
    if isinstance(step, int):
        container.extend([None] * (step + 1 - len(container)))
    if not rest:
        container[step] = value
        return
    if (container[step] if isinstance(step, int) else container.get(step)) is None:
        container[step] = [] if isinstance(rest[0], int) else {}
    _insert(container[step], rest, value)
