"""Reading a loader's first batches without changing what it gives afterwards."""

import copy
import functools
import inspect
import itertools
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

_MAX_DEPTH = 8
# A longer container is data. Its order is kept, as samplers shuffle in place, but it is not opened.
_MAX_OPENED = 64
_END = object()
Undo = Callable[[], object]


class _Stream:
    """Holds a one-shot iterator as an attribute, where `peek` can fork it."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = itertools.tee(iterator, 1)[0]

    def __iter__(self) -> Iterator[Any]:
        return self.iterator


def rewindable(loader: Iterable[Any]) -> Iterable[Any]:
    """`loader`; for a one-shot iterator, a stand-in that its owner must read from instead."""
    one_shot = isinstance(loader, Iterator) and not hasattr(loader, "flattened")
    return _Stream(loader) if one_shot else loader  # type: ignore[arg-type]


def peek(loader: Any) -> Iterator[Any]:
    """Iterate on a private copy of the loader's state: its generators, counters and positions.

    The owner's state is back in place between any two batches, so the iterator may be dropped at
    any time. The global random state is the caller's to protect.
    """
    if hasattr(loader, "flattened"):  # Lightning's CombinedLoader
        loader = loader.iterables
    if _holds_loaders(loader):
        names = list(loader) if isinstance(loader, Mapping) else range(len(loader))
        for parts in zip(*(peek(loader[name]) for name in names), strict=False):
            yield dict(zip(names, parts, strict=True)) if isinstance(loader, Mapping) else [*parts]
        return
    loader = _without_shared_workers(loader)
    ours, batches = _fork_iterators(loader), None
    while True:
        theirs = _snapshot(loader)
        try:
            _restore(ours)
            batches = iter(loader) if batches is None else batches
            batch = next(batches, _END)
            ours = _snapshot(loader)
        finally:
            _restore(theirs)
        if batch is _END:
            return
        yield batch


def _holds_loaders(value: Any) -> bool:
    if not isinstance(value, (Mapping, list, tuple)) or not value:
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return all(isinstance(item, DataLoader) or _holds_loaders(item) for item in items)


def _without_shared_workers(loader: Any) -> Any:
    """Persistent workers would carry our seed into training. One of our own is enough."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return loader
    twin = copy.copy(loader)
    vars(twin).update(num_workers=1, persistent_workers=False, _iterator=None)
    return twin


def _reachable(root: Any) -> Iterator[Any]:
    """`root`, and the objects and containers that it holds."""
    seen, pending = set(), deque([(root, 0)])
    while pending:
        value, depth = pending.popleft()
        if id(value) in seen or depth > _MAX_DEPTH or _is_foreign(value):
            continue
        seen.add(id(value))
        yield value
        pending.extend((member, depth + 1) for member in _members(value))


def _is_foreign(value: Any) -> bool:
    """What is no part of a loader's position, though a dataset may refer to it."""
    if isinstance(value, (str, int, float, type, torch.Tensor)) or inspect.ismodule(value):
        return True
    shared = ("logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio")
    return type(value).__module__.partition(".")[0] in shared or hasattr(type(value), "fit")


def _members(value: Any) -> list[Any]:
    if inspect.ismethod(value):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(value):
        return []
    if isinstance(value, (dict, list, tuple, deque)):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MAX_OPENED else []
    return [vars(value)] if hasattr(value, "__dict__") else []


def _fork_iterators(root: Any) -> list[Undo]:
    """Split each iterator that cannot be rewound. Returns what puts our branches in place."""
    ours: list[Undo] = []
    for held in [each for each in _reachable(root) if type(each) is dict]:
        for name, value in list(held.items()) if len(held) <= _MAX_OPENED else ():
            if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
                held[name], branch = itertools.tee(value)
                ours.append(functools.partial(held.__setitem__, name, branch))
    return ours


def _snapshot(root: Any) -> list[Undo]:
    undo: list[Undo] = []
    for value in _reachable(root):
        if isinstance(value, (torch.Generator, np.random.RandomState)):
            undo.append(functools.partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            undo.append(functools.partial(setattr, bits, "state", bits.state))
        elif type(value) is random.Random:
            undo.append(functools.partial(value.setstate, value.getstate()))
        elif type(value) in (dict, list, deque, set):
            undo.append(functools.partial(_refill, value, copy.copy(value)))
        elif type(value) is np.ndarray and _is_order(value):
            undo.append(functools.partial(np.copyto, value, value.copy()))
    return undo


def _is_order(array: Any) -> bool:
    return bool(array.ndim == 1 and array.dtype == np.int64 and array.flags.writeable) and (
        array.size <= 1 << 24
    )


def _refill(held: Any, content: Any) -> None:
    if len(held) == len(content) and all(map(operator.is_, _flat(held), _flat(content))):
        return  # an iterator over it may be open
    held.clear()
    (held.update if isinstance(held, (dict, set)) else held.extend)(content)


def _flat(held: Any) -> Iterable[Any]:
    return itertools.chain(held, held.values()) if isinstance(held, dict) else iter(held)


def _restore(snapshot: list[Undo]) -> None:
    for undo in snapshot:
        undo()
