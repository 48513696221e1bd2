"""Following a loader without reading, so that each rank can later read just its own parts.

Views, copies, casts and concatenations of a file's tensors become pending fills that can write any
part. Other operators get pending operands, which `holding` reads one at a time.
"""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from trainprep._compat.torch import (
    can_share_data,
    patched,
    read_number,
    to_copy,
    unsafe_view,
    written_tensors,
)
from trainprep.core._construct.deferred import Deferred
from trainprep.core._construct.programs import Place, Program
from trainprep.core._construct.watcher import (
    FACTORIES,
    Args,
    Kwargs,
    Sharing,
    Watcher,
    aten,
    covers,
    on_meta,
    storage_of,
    unwatched,
)
from trainprep.core._shard_folder import StoredTensor
from trainprep.core._values import map_tensors, tensors_in
from trainprep.stages._build.stored import Chunked, Copied, Joined, Mapping, Stored, Values, Viewed

_UNFOLLOWED = (aten.set_, aten.is_pinned, can_share_data.overloadpacket)
_COPIES = (to_copy, aten.clone.default)
_JOINS = (aten.cat.default, aten.stack.default)


class _File(NamedTuple):
    #: The loader's mapping. While it lives, nothing else has its addresses.
    theirs: UntypedStorage
    ours: Mapping


class Files:
    """The files that safetensors and `torch.load` have mapped."""

    def __init__(self) -> None:
        self._files: list[_File] = []
        #: Mapped memory that may have been written to, so that it differs from its file.
        self.changed: WeakSet[UntypedStorage] = WeakSet()

    @contextmanager
    def watched(self) -> Iterator[None]:
        with patched(UntypedStorage, "from_file", self._map), patched(torch, "load", load_mapped):
            yield

    def _map(self, open_: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
        storage = open_(filename, *args, **kwargs)
        if storage.nbytes() and storage.filename is None:  # a shared mapping is there to be written
            self._files.append(_File(storage, Mapping(filename)))
        return storage

    def stored(self, tensor: Tensor) -> Stored | None:
        """The tensor's place in a file, if it has one."""
        storage = storage_of(tensor)
        if storage is None or storage.resizable() or storage in self.changed or not tensor.numel():
            return None
        for theirs, ours in self._files:
            if 0 <= (offset := storage.data_ptr() - theirs.data_ptr()) < theirs.nbytes():
                return Stored(on_meta(tensor), ours, offset, storage.nbytes(), Place.of(tensor))
        return None


def load_mapped(load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.load`, which maps the file if its format allows that."""
    if isinstance(f, (str, os.PathLike)) and zipfile.is_zipfile(f):
        kwargs["mmap"] = True
    return load(f, *args, **kwargs)


@contextmanager
def loading_on_one_thread() -> Iterator[None]:
    """transformers 5 would convert tensors on other threads, where that reads their data."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    with ExitStack() as stack:
        if name not in os.environ:
            os.environ[name] = "1"
            stack.callback(os.environ.pop, name, None)
        yield


class _Note(NamedTuple):
    program: Program
    #: Of a tensor that covers the storage.
    values: Values


class Reads(Watcher):
    """Notes what is made from the tensors of `files`. Use it inside a block of `holding`."""

    def __init__(self, files: Files, deferred: Deferred) -> None:
        super().__init__()
        self._files, self._deferred = files, deferred
        self._notes: WeakKeyDictionary[UntypedStorage, _Note] = WeakKeyDictionary()

    @contextmanager
    def following(self) -> Iterator[None]:
        with self._files.watched(), loading_on_one_thread(), self, Sharing(self._files.changed.add):
            yield

    def unread(self, tensor: Tensor) -> Values | None:
        """The tensor's values, if any part of them can be read from files."""
        with unwatched():
            storage = storage_of(tensor)
            note = None if storage is None else self._notes.get(storage)
            if storage is not None and (tensor.is_conj() or tensor.is_neg()):
                return None
            if note is None or note.program is not self._deferred.program_of(storage):
                return self._files.stored(tensor)
            place = Place.of(tensor)
            if place == Place.of(note.values.like):
                return note.values
            is_view = place.dtype == note.values.like.dtype
            return Viewed(on_meta(tensor), note.values, place) if is_view else None

    def ordinary(self, tensor: Tensor) -> Tensor:
        """A pending tensor in the place of a distributed checkpoint's."""
        if not isinstance(tensor, StoredTensor):
            return tensor
        with unwatched():
            return self._pending(Chunked(on_meta(tensor), tensor))

    def separate(self, tensor: Tensor) -> None:
        """Give a tensor that is a file's, or a view of more, a pending fill of its own."""
        values = self.unread(tensor)
        if isinstance(values, Viewed) or self._files.stored(tensor) is not None:
            tensor.data = self._pending_copy(tensor)

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func in FACTORIES or func.overloadpacket in _UNFOLLOWED:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if any(isinstance(each, StoredTensor) for each in tensors):
            return self.handle(func, *map_tensors(self.ordinary, (args, kwargs)))
        if all(self.unread(tensor) is None for tensor in tensors):
            return func(*args, **kwargs)
        if func.is_view and torch.is_inference_mode_enabled():
            with self:  # there `to` and `reshape` arrive as views, though they may copy
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        with unwatched():
            if (result := self._noted(func, args, kwargs)) is not None:
                return result
            for tensor in written_tensors(func, args, kwargs):
                self._leave_the_file(tensor)
            mapped = {id(each) for each in tensors if self._files.stored(each) is not None}
            args, kwargs = map_tensors(
                lambda each: self._pending_copy(each) if id(each) in mapped else each,
                (args, kwargs),
            )
        return func(*args, **kwargs)

    def _noted(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """The result of an operator that only moves values, or None."""
        if func.is_view or func is unsafe_view:
            return func(*args, **kwargs)
        if func is aten.copy_.default:
            target, source = args[0], self.unread(args[1])
            fits = source is not None and target.shape == source.like.shape
            if source is None or not (fits and covers(target) and self._can_wait(target)):
                return None
            self._note(target, Copied(on_meta(target), source))
            return target
        operands = args[0] if func in _JOINS else args[:1]
        if func not in (read_number, *_COPIES, *_JOINS):
            return None
        sources = [values for each in operands if (values := self.unread(each)) is not None]
        if len(sources) < len(operands):
            return None
        if func is read_number:  # safetensors takes one from each tensor
            return sources[0].read().item()
        if func in _JOINS:
            like = func([each.like for each in sources], *args[1:])
            parts = [Copied(each.like.to(like.dtype), each) for each in sources]
            return self._pending(Joined(like, parts, (*args[1:], 0)[0] % like.ndim))
        device = kwargs.get("device") or torch.device("cpu")
        if device.type not in ("cpu", "meta") or kwargs.get("layout") not in (None, torch.strided):
            return None
        options = {name: kwargs[name] for name in ("dtype", "memory_format") if name in kwargs}
        like = torch.empty_like(sources[0].like, **options)
        return like if device.type == "meta" else self._pending(Copied(like, sources[0]))

    def _can_wait(self, target: Tensor) -> bool:
        """NumPy would not see a pending write. What it shares cannot be resized."""
        is_ours = target.untyped_storage().resizable() or self._files.stored(target) is not None
        return is_ours and target.is_cpu

    def _pending_copy(self, tensor: Tensor) -> Tensor:
        values = self.unread(tensor)
        assert values is not None
        return self._pending(Copied(torch.empty_like(values.like), values))

    def _pending(self, values: Values) -> Tensor:
        tensor = torch.empty_like(values.like, device="cpu")
        self._note(tensor, values)
        return tensor

    def _leave_the_file(self, tensor: Tensor) -> None:
        """Before a write to mapped memory, make all of it pending."""
        if self._files.stored(tensor) is not None:
            storage = tensor.untyped_storage()
            flat = Place(tensor.dtype, 0, (storage.nbytes() // tensor.itemsize,), (1,)).on(storage)
            if (values := self._files.stored(flat)) is not None:
                self._note(flat, values)

    def _note(self, tensor: Tensor, values: Values) -> None:
        storage = tensor.untyped_storage()
        self._files.changed.add(storage)
        self._deferred.fill(tensor, values.part)
        if (program := self._deferred.program_of(storage)) is not None:
            self._notes[storage] = _Note(program, values)
