"""The fills that a constructor asked for, and that have not run yet."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage

from trainprep.core._construct.paging import LET_GO, advise
from trainprep.core._construct.programs import (
    Elementwise,
    InParts,
    Place,
    Program,
    Write,
    WritePart,
)
from trainprep.core._construct.watcher import covers, storage_of, unwatched
from trainprep.core._errors import RecipeError, problem

# Written at both ends of pending memory. It is a NaN in float32 and in both 16-bit types, so no
# initialiser writes it, and once it is gone from both ends someone has given the tensor values.
_MARK = b"\xa5\x7f\xe5\x7f"
MIN_BYTES = len(_MARK)


def _ends(storage: UntypedStorage) -> tuple[int, int]:
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes() - len(_MARK)


def _is_marked(storage: UntypedStorage) -> bool:
    if storage.nbytes() < MIN_BYTES:
        return False
    return any(ctypes.string_at(end, len(_MARK)) == _MARK for end in _ends(storage))


def no_values_yet(key: str, reason: str) -> RecipeError:
    """The refusal of what takes real values, in a run that is going to shard its model."""
    text = f"{reason}. In a sharded run the weights get their values last, and no rank has all."
    hint = (
        "Do this in an earlier run without sharding. Start this one from the weights that it "
        "saves: with `stages.build.weights` or, after `save.format=pretrained`, `from_pretrained`."
    )
    if key == "model":
        hint = (
            "Take that out of the constructor. Or, if each rank has room for the whole model, "
            "construct it yourself and hand it in."
        )
    return RecipeError(problem(key, text, hint, code="no_values_yet"))


class Deferred:
    """Pending fills, by storage, so that views and `.data` share them.

    It is passive: while a fill is pending, whoever reads the tensor or writes a part of it must
    call `resolve` first. A tensor that was overwritten as a whole is never filled afterwards.

    Args:
        held: whether the fills wait until the model is sharded, and must never all run.
    """

    def __init__(self, held: bool = False) -> None:
        self.held = held
        #: While they are held: the key of the running stage, and the error that it has earned.
        self.key = "model"
        self.refusal: RecipeError | None = None
        #: Whether a mode sees to it that operators get the values of pending tensors.
        self.is_watched = False
        #: The large memory that got its values although they are held.
        self.whole: WeakSet[UntypedStorage] = WeakSet()
        self._programs: WeakKeyDictionary[UntypedStorage, Program] = WeakKeyDictionary()
        #: The memory that the constructor allocated and never used. What it holds means nothing.
        self.unwritten: WeakSet[UntypedStorage] = WeakSet()

    def is_pending(self, tensor: Tensor) -> bool:
        return self.program_of(storage_of(tensor)) is not None

    def constant_of(self, tensor: Tensor) -> float | None:
        """The value of a pending fill that makes the whole tensor constant."""
        program = self.program_of(storage_of(tensor))
        with unwatched():
            constant = None if program is None else program.constant_as(tensor.dtype)
            return None if constant is None else constant.item()

    def origin_of(self, tensor: Tensor) -> int:
        """A number that a pending tensor shares with its pending copies alone."""
        program = self.program_of(storage_of(tensor))
        return id(program and (program.original or program))

    def edited_values(self, tensor: Tensor) -> Tensor | None:
        """A small tensor's values, while it stays pending. None if they are one pending draw."""
        storage = storage_of(tensor)
        program = self.program_of(storage)
        if storage is None or program is None:
            return tensor
        if program.constant is None and len((program.original or program).steps) == 1:
            return None
        return Place.of(tensor).on(program.on_scratch(storage.nbytes()))

    def fill(self, tensor: Tensor, part: WritePart, *, thread_safe: bool = False) -> None:
        """Give `tensor` new values, later: `part(out, region)` writes any region of them.

        `out` has the tensor's dtype and the region's shape, is on the CPU, and may have any
        strides. `part` must not keep `tensor` alive, and may be called many times or never.
        """
        self.fill_whole(tensor, InParts(part, thread_safe))

    def fill_whole(self, tensor: Tensor, write: Write) -> None:
        """`fill`, for values that can only be written all at once."""
        with unwatched():
            earlier = Program(()) if covers(tensor) else self.program_of(storage_of(tensor))
            self._add(tensor, earlier, write)

    def edit(self, tensor: Tensor, write: Write) -> None:
        """Change each element in place, as `lambda t: t.mul_(2)` does; later if it is pending."""
        with unwatched():
            self._add(tensor, self.program_of(storage_of(tensor)), Elementwise(write))

    def _add(self, tensor: Tensor, earlier: Program | None, write: Write) -> None:
        storage = storage_of(tensor)
        if not tensor.numel():
            return
        if not tensor.is_cpu and isinstance(write, InParts):
            write(values := tensor.new_empty(tensor.shape, device="cpu"))
            tensor.copy_(values)
        elif (
            earlier is None or storage is None or not tensor.is_cpu or storage.nbytes() < MIN_BYTES
        ):
            write(tensor.detach())
        else:
            constant = earlier.constant_as(tensor.dtype) if covers(tensor) else None
            if constant is not None:
                write(constant := constant.clone())
            steps = (*earlier.steps, (Place.of(tensor), write))
            self.postpone(storage, Program(steps, constant, cost=earlier.cost))

    def resolve(self, tensor: Tensor) -> None:
        """Give `tensor` its constructor's values now."""
        self.run(storage_of(tensor))

    def cancel(self, tensor: Tensor) -> None:
        """Say that all of `tensor` is about to be overwritten. If it is not, the fill stays."""
        if not covers(tensor):
            self.resolve(tensor)

    @contextmanager
    def overwriting(self, tensor: Tensor) -> Iterator[None]:
        """`cancel` for a block that writes all of `tensor`. If it fails, the fill comes back."""
        self.cancel(tensor)
        storage = storage_of(tensor)
        program = self.program_of(storage)
        try:
            yield
        except BaseException:
            if storage is not None and program is not None:
                self.postpone(storage, program)
            raise

    def flush(self) -> None:
        """Run every fill that is still pending."""
        if self.held:
            self.refuse()
        for storage in list(self._programs):
            self.run(storage)

    def refuse(self, reason: str = "needs the weights' values") -> NoReturn:
        self.refusal = self.refusal or no_values_yet(self.key, reason)
        raise self.refusal

    def awaits_values(self, storage: UntypedStorage) -> bool:
        return storage in self.unwritten or self.program_of(storage) is not None

    def pending(self) -> list[UntypedStorage]:
        return [storage for storage in list(self._programs) if self.program_of(storage)]

    def program_of(self, storage: UntypedStorage | None) -> Program | None:
        program = None if storage is None else self._programs.get(storage)
        if storage is not None and program is not None and not _is_marked(storage):
            del self._programs[storage]
            return None
        return program

    def postpone(self, storage: UntypedStorage, program: Program) -> None:
        """Make `program` the storage's pending fill, in place of any other."""
        self._programs[storage] = program
        self.unwritten.discard(storage)
        if self.held:  # the allocator may have given it memory that was used before
            advise(storage.data_ptr(), storage.nbytes(), LET_GO)
        for end in _ends(storage):
            ctypes.memmove(end, _MARK, len(_MARK))

    def discard(self, storage: UntypedStorage) -> None:
        self._programs.pop(storage, None)
        self.unwritten.discard(storage)

    def run(self, storage: UntypedStorage | None) -> None:
        program = self.program_of(storage)
        if storage is None or program is None:
            return
        try:
            program.run(storage)
        except BaseException:  # such as Ctrl-C: the next flush starts over
            self.postpone(storage, program)
            raise
        self.discard(storage)
