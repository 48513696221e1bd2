"""Keeping every fill pending until the model is sharded, where `postponing` would run them.

An operator that reads a pending tensor gets its values on scratch memory, and a large result is
pending in turn. What cannot be handled so is refused.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from trainprep._compat.torch import dispatches, lazy_clone, was_denied_memory, written_tensors
from trainprep._compat.transformers import is_downloading
from trainprep.core._construct.deferred import Deferred
from trainprep.core._construct.postpone import ESCAPES, Escapes, Postponer, intercepting, postponing
from trainprep.core._construct.programs import Elementwise, Place, Program, Write
from trainprep.core._construct.streams import OwnSeeds, PlainStream
from trainprep.core._construct.watcher import (
    FACTORIES,
    OVERWRITES,
    Args,
    Kwargs,
    Watcher,
    aten,
    covers,
    storage_of,
    tensors_read,
    unwatched,
)
from trainprep.core._errors import RecipeError, problem
from trainprep.core._random import isolated_rng
from trainprep.core._values import map_tensors, tensors_in

#: Up to this many bytes, a computed tensor keeps its values.
SMALL = 1 << 18
#: A result that takes more operators than this to compute again is kept as well.
_MAX_COST = 32
#: The larger tensors that are kept may add up to this, or to a few times the largest.
_MAX_WHOLE = 1 << 30
#: Stages, and torch's fake tensors, tell tensors apart by their storage.
_STAGE_ESCAPES = ESCAPES - {"untyped_storage"}
#: The libraries whose threads only draw progress bars.
_DISPLAYS = ("tqdm.", "rich.")
_active: "ContextVar[_Holder | None]" = ContextVar("holder", default=None)


@contextmanager
def constructing(deferred: Deferred, *, plain_bits: bool) -> Iterator[None]:
    """`postponing`, for a model that is going to be sharded."""
    with _holding(_Holder(PlainStream() if plain_bits else OwnSeeds(), deferred), ESCAPES):
        yield


@contextmanager
def computing(deferred: Deferred) -> Iterator[None]:
    """Let the block make tensors, and compute with pending ones, as if they had their values."""
    if deferred.is_watched:
        yield
        return
    # A progress bar signals its thread as it ends.
    holder = _Holder(PlainStream(), deferred, free=(threading.Condition,))
    with isolated_rng(), _holding(holder, _STAGE_ESCAPES):
        yield


@contextmanager
def _holding(holder: "_Holder", escapes: frozenset[str]) -> Iterator[None]:
    holder.deferred.is_watched, token = True, _active.set(holder)
    try:
        with _in_address_space(holder.deferred), intercepting(holder, escapes):
            yield
    finally:
        holder.deferred.is_watched = False
        _active.reset(token)


@contextmanager
def _in_address_space(deferred: Deferred) -> Iterator[None]:
    """Explain a refused allocation, whatever error the code in the block has made of it."""
    try:
        yield
    except Exception as error:
        if error is deferred.refusal or not was_denied_memory(error):
            raise
        text = (
            "the system refused address space. Until the model is sharded, each rank reserves "
            "some for all of its weights and for their files, without using that memory."
        )
        hint = (
            "Lift a limit on virtual memory (`ulimit -v unlimited`, or that of the job), and allow "
            "overcommitting: vm.overcommit_memory must not be 2, and must be 1 if a single tensor "
            "or file is larger than the machine's memory."
        )
        cause = str(error).partition("\n")[0]
        deferred.refusal = RecipeError(problem(deferred.key, text, hint, f"The error was: {cause}"))
        raise deferred.refusal from error


@contextmanager
def postponing_or_held(*, plain_bits: bool) -> Iterator[Deferred | None]:
    """`postponing`, unless the fills are held already, as for `load` in a sharded run's `model`."""
    holder = _active.get()
    if holder is None:
        with postponing(plain_bits=plain_bits) as deferred:
            yield deferred
        return
    with holder.drawing_from(PlainStream() if plain_bits else OwnSeeds()):
        yield None


@contextmanager
def unread(deferred: Deferred) -> Iterator[None]:
    """Refuse if the block reads a pending tensor outside `computing`, even if it catches that."""
    guard = _Guard(deferred)
    try:
        with (
            _in_address_space(deferred),
            guard,
            Escapes(guard.reach, _STAGE_ESCAPES - {"data_ptr"}),
        ):
            yield
    except Exception as error:
        if deferred.refusal is None or deferred.refusal is error:
            raise
    if deferred.refusal is not None:
        raise deferred.refusal


class _Guard(Watcher):
    def __init__(self, deferred: Deferred) -> None:
        super().__init__()
        self._deferred = deferred

    def reach(self, storage: UntypedStorage | None) -> None:
        if self._deferred.program_of(storage):
            self._deferred.refuse()

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        for tensor in () if _reads_no_values(func) else tensors_read(func, args, kwargs):
            self.reach(storage_of(tensor))
        result = func(*args, **kwargs)
        # Under inference mode `reshape` and `to` arrive as views, and may copy.
        if func.is_view and isinstance(result, Tensor) and not result.is_meta:
            storage = storage_of(args[0])
            self.reach(None if storage_of(result) in (storage, None) else storage)
        return result


def _reads_no_values(func: Any) -> bool:
    if torch.Tag.inplace_view in func.tags:
        return func.overloadpacket not in (aten.resize_, aten.resize_as_)
    return bool(func.is_view or func in Postponer.METADATA)


class _Recalled(NamedTuple):
    """An operand as it was when an operator took it."""

    values: Program | Tensor
    place: Place
    size: int


class _Call:
    """An operator's arguments, with which it can run again once its operands have changed."""

    def __init__(self, args: Args, kwargs: Kwargs, deferred: Deferred) -> None:
        self._operands: list[_Recalled] = []
        self.cost = 1
        #: Integers times a float have this type, and constructors often set it for a while.
        self._default_dtype = torch.get_default_dtype()

        def noted(tensor: Tensor) -> Tensor:
            storage = storage_of(tensor)
            program = deferred.program_of(storage)
            self.cost += 0 if program is None else program.cost
            values = tensor.clone() if program is None else program
            size = 0 if storage is None else storage.nbytes()
            self._operands.append(_Recalled(values, Place.of(tensor), size))
            return torch.tensor(len(self._operands) - 1, device="cpu")

        with unwatched():
            self._arguments = map_tensors(noted, (args, kwargs))

    def repeat(self, func: Any, *first: Tensor) -> Any:
        def recalled(number: Tensor) -> Tensor:
            values, place, size = self._operands[int(number)]
            return values if isinstance(values, Tensor) else place.on(values.on_scratch(size))

        args, kwargs = map_tensors(recalled, self._arguments)
        outer = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype)
        try:
            return func(*first, *args, **kwargs)
        finally:
            torch.set_default_dtype(outer)


class _Holder(Postponer):
    def __init__(self, stream: OwnSeeds, deferred: Deferred, free: tuple[type, ...] = ()) -> None:
        super().__init__(stream, deferred)
        #: The kinds of handover that are let through.
        self._free = free
        self._thread = threading.current_thread()
        #: The values that were last read, as a power iteration reads one weight many times.
        self._last: tuple[Program, UntypedStorage] | None = None

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        for storage in map(storage_of, tensors_in((args, kwargs))):
            if storage is not None and self.deferred.awaits_values(storage):
                self._private.add(storage)
        if func is lazy_clone and self.deferred.is_pending(args[0]) and covers(args[0]):
            return self._converted(args[0], {})
        result = super().handle(func, args, kwargs)
        if func in FACTORIES and not result.is_cpu:
            self._keep(storage_of(result))
        return result

    @contextmanager
    def drawing_from(self, stream: OwnSeeds) -> Iterator[None]:
        self._stream, outer = stream, self._stream
        try:
            yield
        finally:
            self._stream = outer

    def lose_sight(self) -> None:
        self.deferred.refuse("runs an operator that hides what it reads, such as `torch.cond`")

    def hand_over(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.current_thread() is self._thread
        is_harmless = type(args[0]).__module__.startswith(_DISPLAYS) or isinstance(
            args[0], self._free
        )
        if is_ours and not (is_harmless or is_downloading()) and self.deferred.pending():
            self.deferred.refuse("hands work to another thread, which may read the weights")
        return function(*args, **kwargs)

    def release(self, storage: UntypedStorage | None) -> None:
        if storage is None:
            return
        if storage in self._private or self.deferred.program_of(storage):
            self._keep(storage)
        super().release(storage)

    def _earlier(self, storage: UntypedStorage | None) -> Program | None:
        if storage is not None and storage in self.deferred.unwritten:
            everything = Place(torch.uint8, 0, (storage.nbytes(),), (1,))
            return Program(((everything, Elementwise(Tensor.zero_)),))
        return super()._earlier(storage)

    def _copy_now(self, target: Tensor, source: Tensor) -> None:
        return None

    def _run(self, func: Any, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random:
            self._stream.catch_up()
        for wrapper in filter(dispatches, tensors):
            for inner in tensors_in(list(vars(wrapper).values())):
                self.release(storage_of(inner))
        if _reads_no_values(func) and not func.is_view:
            return func(*args, **kwargs)
        written = written_tensors(func, args, kwargs)
        is_in_place = len(written) == 1 and written[0] is args[0]
        operands = tensors_in((args[1:], kwargs)) if is_in_place else tensors
        can_repeat = not is_random and all(map(self._is_cheap_to_recall, operands))
        if can_repeat and is_in_place and self._record_op(func, args, kwargs):
            return args[0]
        for tensor in tensors if func.is_view else written:
            if func in OVERWRITES and covers(tensor) and not self._is_read_too(tensor, args):
                self.deferred.discard(tensor.untyped_storage())
            self.release(storage_of(tensor))
        is_derived = can_repeat and not written and any(map(self.deferred.is_pending, tensors))
        call = _Call(args, kwargs, self.deferred) if is_derived else None
        args, kwargs = map_tensors(self._values, (args, kwargs))
        result = func(*args, **kwargs)
        if self._last and any(storage_of(each) is self._last[1] for each in tensors_in(result)):
            self._last = None  # the result may be written to
        if call is not None and call.cost <= _MAX_COST:
            return self._pending_results(func, call, result)
        for tensor in () if func.is_view else tensors_in(result):
            self._keep(storage_of(tensor))
        return result

    def _is_read_too(self, target: Tensor, args: Args) -> bool:
        return any(storage_of(each) is storage_of(target) for each in tensors_in(args[1:]))

    def _is_cheap_to_recall(self, tensor: Tensor) -> bool:
        if storage_of(tensor) is None or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            return False
        return tensor.nbytes <= SMALL or self.deferred.is_pending(tensor)

    def _values(self, tensor: Tensor) -> Tensor:
        storage = storage_of(tensor)
        program = self.deferred.program_of(storage)
        if storage is None or program is None:
            return tensor
        if tensor.is_conj() or tensor.is_neg():
            self.release(storage)
            return tensor
        if self._last is None or self._last[0] is not program:
            self._last = None
            self._last = program, program.on_scratch(storage.nbytes())
        with unwatched():
            return Place.of(tensor).on(self._last[1])

    def _record_op(self, func: Any, args: Args, kwargs: Kwargs) -> bool:
        """Make an operator that writes to its first argument a step of that tensor's fill."""
        storage, place = storage_of(args[0]), Place.of(args[0])
        if storage is None or storage not in self._private or storage.nbytes() <= SMALL:
            return False
        if torch.Tag.inplace_view in func.tags:
            return False
        overwrites = func in OVERWRITES and covers(args[0])
        earlier = Program(()) if overwrites else self._earlier(storage)
        call = _Call(args[1:], kwargs, self.deferred)
        if earlier is None or earlier.cost + call.cost > _MAX_COST:
            return False
        write: Write = partial(call.repeat, func)
        steps = (*earlier.steps, (place, write))
        self.deferred.postpone(storage, Program(steps, cost=earlier.cost + call.cost))
        return True

    def _pending_results(self, func: Any, call: _Call, result: Any) -> Any:
        numbers = {id(tensor): number for number, tensor in enumerate(tensors_in(result))}

        def pending(tensor: Tensor) -> Tensor:
            storage, number = storage_of(tensor), numbers[id(tensor)]
            if (
                storage is None
                or storage.nbytes() <= SMALL
                or not (tensor.is_cpu and covers(tensor))
            ):
                self._keep(storage)
                return tensor

            def write(target: Tensor) -> None:
                target.copy_(tensors_in(call.repeat(func))[number])

            place, blank = Place.of(tensor), UntypedStorage(storage.nbytes(), device="cpu")
            self.deferred.postpone(blank, Program(((place, write),), cost=call.cost))
            with unwatched():
                return place.on(blank)

        return map_tensors(pending, result)

    def _keep(self, storage: UntypedStorage | None) -> None:
        """Count memory that is about to hold real values."""
        if storage is None or storage.nbytes() <= SMALL or storage.device.type == "meta":
            return
        self.deferred.whole.add(storage)
        sizes = [each.nbytes() for each in self.deferred.whole]
        if sum(sizes) > max(_MAX_WHOLE, 4 * max(sizes)):
            self.deferred.refuse(
                f"has computed {sum(sizes) / 2**30:.1f} GiB of values in ways that cannot wait, as "
                "through NumPy or a generator of its own"
            )
