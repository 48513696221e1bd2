"""Reading a loader's first batches without changing what it gives afterwards."""

import functools
import inspect
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainprep._compat.torch import with_own_worker
from trainprep.core._trace.snapshot import Snapshot

_MAX_DEPTH = 8
# A longer container is data. Its order is kept, as samplers shuffle in place, but it is not opened.
_MAX_OPENED = 64
_END = object()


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
    if isinstance(loader, DataLoader) and loader.num_workers:
        loader = with_own_worker(loader)  # persistent ones would carry our seed into training
    ours, batches = _fork_iterators(loader), None
    while True:
        with Snapshot(_reachable(loader)):
            ours.restore()
            batches = iter(loader) if batches is None else batches
            batch = next(batches, _END)
            ours = Snapshot(_reachable(loader))
        if batch is _END:
            return
        yield batch


def _holds_loaders(value: Any) -> bool:
    if not isinstance(value, (Mapping, list, tuple)) or not value:
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return all(isinstance(item, DataLoader) or _holds_loaders(item) for item in items)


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


def _fork_iterators(root: Any) -> Snapshot:
    """Split each iterator that cannot be rewound. The snapshot puts our branches in place."""
    tables = [each for each in _reachable(root) if type(each) is dict and len(each) <= _MAX_OPENED]
    branches = []
    for table in tables:
        for name, value in table.items():
            if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
                table[name], branch = itertools.tee(value)
                branches.append((table, name, branch))
    with Snapshot(tables):
        for table, name, branch in branches:
            table[name] = branch
        return Snapshot(tables)
