"""Running a constructor on real memory, but leaving its fills for later."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from trainprep._compat.torch import (
    TRUNCATED_NORMAL,
    can_share_data,
    dispatches,
    no_torch_function,
    patched,
    to_copy,
)
from trainprep.core._construct.deferred import MIN_BYTES, Deferred
from trainprep.core._construct.programs import Elementwise, InParts, Place, Program, Write
from trainprep.core._construct.streams import OwnSeeds, PlainStream
from trainprep.core._construct.watcher import (
    FACTORIES,
    FILLS,
    RANDOM_FILLS,
    Args,
    Factory,
    Kwargs,
    Watcher,
    aten,
    covers,
    factory_of,
    storage_of,
    unwatched,
)
from trainprep.core._shards import Region
from trainprep.core._values import tensors_in

# Arithmetic with plain numbers, and its in-place form.
_ARITHMETIC = {
    getattr(aten, name).Tensor: getattr(aten, f"{name}_").Tensor
    for name in ("add", "sub", "mul", "div")
}
_EDITS = frozenset({*_ARITHMETIC.values(), aten.erfinv_.default, aten.clamp_.default})
_CONVERSIONS = frozenset({aten.clone.default, to_copy})
# These reach a tensor's memory without an op that a dispatch mode would see.
ESCAPES = frozenset(
    {
        *("__array__", "numpy", "tolist", "__dlpack__", "data_ptr", "const_data_ptr"),
        *("storage", "untyped_storage", "share_memory_", "__deepcopy__", "__reduce_ex__"),
        *("__repr__", "__format__", "apply_", "map_", "map2_"),
        *("tensor", "as_tensor", "asarray", "new_tensor", "new"),
        *("item", "__bool__", "__complex__", "__float__", "__index__", "__int__"),
    }
)
# The ways to hand work to another thread, which no mode follows. Queues and events use `notify`.
_HANDOVERS = (
    (threading.Thread, "start"),
    (threading.Condition, "notify"),
    (ThreadPoolExecutor, "submit"),
)


@contextmanager
def postponing(*, plain_bits: bool = False) -> Iterator[Deferred]:
    """Postpone the block's fills. Nothing stays active after it, and an error runs them all.

    Args:
        plain_bits: whether they get the values that they have without postponing. One fill then
            costs all the draws before it, and the block must have a random state of its own.
    """
    mode = Postponer(PlainStream() if plain_bits else OwnSeeds(), Deferred())
    try:
        with intercepting(mode, ESCAPES):
            yield mode.deferred
    except BaseException:
        mode.deferred.flush()
        raise


@contextmanager
def intercepting(mode: "Postponer", escapes: frozenset[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name in _HANDOVERS:
            stack.enter_context(patched(owner, name, mode.hand_over))
        # This one reads its own draw to reject outliers, so it is postponed as one step.
        stack.enter_context(patched(torch.nn.init, TRUNCATED_NORMAL, mode.truncated_normal))
        stack.enter_context(mode)
        stack.enter_context(Escapes(mode.release, escapes))
        yield


class Postponer(Watcher):
    """Records the writes to memory that only the constructor has, and runs them before a read."""

    METADATA = frozenset({can_share_data, aten.is_pinned.default})

    def __init__(self, stream: OwnSeeds, deferred: Deferred) -> None:
        super().__init__()
        self._stream = stream
        self.deferred = deferred
        #: Storages that were allocated in sight, and that nothing has read or reached since.
        self._private: WeakSet[UntypedStorage] = WeakSet()
        self._stopped = False

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if factory := factory_of(func, args, kwargs):
            return self._make(func, factory, args, kwargs)
        tensors = tensors_in((args, kwargs))
        if func in FACTORIES or func in self.METADATA:
            return func(*args, **kwargs)
        is_plain = not any(map(dispatches, tensors))
        if is_plain and (result := self._postponed(func, tensors, args, kwargs)) is not None:
            return result
        return self._run(func, tensors, args, kwargs)

    def _run(self, func: Any, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
        """Run an op that cannot wait."""
        if any(map(dispatches, tensors)):
            self.lose_sight()
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._stream.catch_up()
        for value in (*map(storage_of, tensors), *args):
            if isinstance(value, UntypedStorage):
                self.release(value)
        return func(*args, **kwargs)

    def lose_sight(self) -> None:
        self.deferred.flush()
        self._stream.catch_up()
        self._private.clear()
        self.deferred.unwritten.clear()

    def release(self, storage: UntypedStorage | None) -> None:
        """Give a storage its values, and run its later fills at once."""
        if storage is not None:
            self.deferred.run(storage)
            self._private.discard(storage)
            self.deferred.unwritten.discard(storage)

    def hand_over(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stop postponing for good, and then let `function` give work to another thread."""
        if not self._stopped:
            self._stopped = True
            self.lose_sight()
        return function(*args, **kwargs)

    def truncated_normal(
        self, draw: Callable[..., Tensor], tensor: Tensor, *args: Any, generator: Any = None
    ) -> Tensor:
        if generator is not None or not tensor.is_cpu:
            return draw(tensor, *args, generator=generator)
        write = self._random(draw, tensor, args, {})
        with torch.no_grad():
            tensor.zero_()  # so that autograd and the other modes see a write
        if self.deferred.is_pending(tensor):
            self._record(tensor, write, overwrites=True, random=True)
        else:
            write(tensor)
        return tensor

    def _random(self, draw: Callable[..., object], like: Tensor, args: Args, kw: Kwargs) -> Write:
        def fill(tensor: Tensor, generator: torch.Generator | None) -> object:
            return draw(tensor, *args, **{**kw, "generator": generator})

        if self._stopped and isinstance(self._stream, PlainStream):  # other threads draw too
            return partial(fill, generator=None)
        with unwatched():
            # Trying the fill on one element raises its errors here, where they belong.
            fill(like.new_zeros(min(like.numel(), 1)), torch.Generator())
            return self._stream.reserve(fill, like)

    def _postponed(
        self, func: Any, tensors: list[Tensor], args: Args, kwargs: Kwargs
    ) -> Any | None:
        """The result of an op that needs no values yet, or None."""
        if func is aten.copy_.default and len(tensors) == 2:
            return self._copy(*tensors)
        if len(tensors) != 1 or not args or tensors[0] is not args[0] or not args[0].is_cpu:
            return None
        tensor, storage = args[0], storage_of(args[0])
        if func in FILLS and storage is not None and kwargs.get("generator") is None:
            return self._edit(func, tensor, args[1:], kwargs)
        if storage is None or storage not in self._private:
            return None
        if func.is_view:
            # Under inference mode `reshape` and `to` arrive as views, and may copy.
            result = func(*args, **kwargs)
            return result if all(storage_of(t) is storage for t in tensors_in(result)) else None
        if not self.deferred.is_pending(tensor) or not tensor.is_floating_point():
            return None
        if func in _EDITS:
            return self._edit(func, tensor, args[1:], kwargs)
        if func in _CONVERSIONS:
            return self._converted(tensor, kwargs)
        if func in _ARITHMETIC and isinstance(args[1], (int, float)):
            if (result := self._converted(tensor, {})) is not None:
                self._edit(_ARITHMETIC[func], result, args[1:], kwargs)
            return result
        return None

    def _make(self, func: Any, factory: Factory, args: Args, kwargs: Kwargs) -> Any:
        tensor = factory.allocate(*args[: factory.taken], **kwargs)
        storage = storage_of(tensor)
        if storage is None or not tensor.is_cpu or tensor.is_quantized:
            return tensor if factory.fill is None else func(*args, **kwargs)
        if not self._stopped and storage.nbytes() >= MIN_BYTES and not tensor.is_complex():
            self._private.add(storage)
            self.deferred.unwritten.add(storage)
        if factory.fill is not None:
            self._edit(factory.fill, tensor, (*factory.values, *args[factory.taken :]), {})
        return tensor

    def _edit(self, func: Any, tensor: Tensor, args: Args, kwargs: Kwargs) -> Tensor:
        def write(target: Tensor) -> object:
            return func(target, *args, **kwargs)

        random = func in RANDOM_FILLS
        step = self._random(func, tensor, args, kwargs) if random else Elementwise(write)
        self._record(tensor, step, overwrites=func in FILLS, random=random)
        return tensor

    def _record(self, tensor: Tensor, write: Write, *, overwrites: bool, random: bool) -> None:
        storage = storage_of(tensor)
        with no_torch_function():
            whole, place = covers(tensor), Place.of(tensor)
        earlier = Program(()) if whole and overwrites else self._earlier(storage)
        if storage is None or storage not in self._private or earlier is None:
            self.deferred.unwritten -= {storage}
            write(tensor)
            return
        constant = None
        if not random:
            with unwatched():
                known = earlier.constant_as(place.dtype)
                zero = torch.zeros(1, dtype=place.dtype, device="cpu")
                sample = zero if known is None else known.clone()
                write(sample)  # which also raises its errors
            constant = sample if whole and (overwrites or known is not None) else None
        steps = (*earlier.steps, (place, write))
        self.deferred.postpone(storage, Program(steps, constant, cost=earlier.cost))

    def _earlier(self, storage: UntypedStorage | None) -> Program | None:
        """The fill to which a write of a part can be added."""
        return self.deferred.program_of(storage)

    def _converted(self, tensor: Tensor, kwargs: Kwargs) -> Tensor | None:
        options = {name: value for name, value in kwargs.items() if name != "non_blocking"}
        factory = FACTORIES[aten.empty_like.default]
        return self._copy(self._make(factory.allocate, factory, (tensor,), options), tensor)

    def _copy(self, target: Tensor, source: Tensor) -> Tensor | None:
        """Copy a pending fill, which then gives both tensors the same values."""
        storage, origin = storage_of(target), storage_of(source)
        if storage is None or origin is None or storage is origin:
            return None
        if storage not in self._private or target.shape != source.shape or not covers(target):
            return None
        program = self.deferred.program_of(origin)
        if program is None or not covers(source):
            return self._copy_now(target, source)
        place, size = Place.of(source), origin.nbytes()
        part = program.in_parts(place)

        def write_whole(tensor: Tensor) -> None:
            tensor.copy_(place.on(program.on_scratch(size)))

        def write_part(out: Tensor, region: Region) -> None:
            assert part is not None
            is_same = out.dtype == place.dtype
            values = out if is_same else torch.empty_like(out, dtype=place.dtype)
            part.part(values, region)
            if not is_same:
                out.copy_(values)

        write = write_whole if part is None else InParts(write_part, part.thread_safe)
        known = program.constant_as(source.dtype)
        constant = None if known is None else known.to(target.dtype)
        steps = ((Place.of(target), write),)
        copy = Program(steps, constant, program.original or program, program.cost)
        self.deferred.postpone(storage, copy)
        return target

    def _copy_now(self, target: Tensor, source: Tensor) -> Tensor | None:
        self.release(storage_of(source))
        target.copy_(source)
        self.deferred.discard(target.untyped_storage())
        return target


class Escapes(TorchFunctionMode):
    """Calls `reach` with a storage before a function of one of these names reads its memory."""

    def __init__(
        self, reach: Callable[[UntypedStorage | None], object], names: frozenset[str]
    ) -> None:
        super().__init__()
        self._reach, self._names = reach, names

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in self._names:
            # `new` and `new_tensor` take only the dtype and device of their first argument.
            reached = args[1:] if func.__name__.startswith("new") else args
            if func.__name__ == "__deepcopy__":  # its memo holds all that was copied before
                reached = args[:1]
            for tensor in tensors_in((reached, kwargs)):
                self._reach(storage_of(tensor))
        return func(*args, **(kwargs or {}))
