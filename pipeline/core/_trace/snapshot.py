"""Putting Python objects back as they were: containers, random generators, modules' attributes."""

import itertools
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core._values import ATOMS

_EMPTY_TABLES = frozenset({dict, OrderedDict, set})


class Snapshot:
    """The present content of those `values` that are plain containers or random generators.

    It does not look inside them: the caller lists all that matters. A block `with` a snapshot ends
    by restoring it.
    """

    def __init__(self, values: Iterable[object]) -> None:
        self._steps = list(filter(None, map(_restorer, values)))

    def restore(self) -> None:
        for step in self._steps:
            step()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()


def _restorer(value: Any) -> Callable[[], object] | None:
    if type(value) in _EMPTY_TABLES and not value:  # most are a module's tables of hooks
        return value.clear  # type: ignore[no-any-return]
    home = type(value).__module__
    if isinstance(value, (dict, list, set, deque)) and home in ("builtins", "collections"):
        return partial(_refill, value, dict(value) if isinstance(value, dict) else list(value))
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if home.startswith("numpy.random") and hasattr(value, "bit_generator"):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, torch.Generator) or home == "numpy.random.mtrand":
        return partial(value.set_state, value.get_state())
    if type(value).__name__ == "ndarray" and _is_order(value):
        return partial(operator.setitem, value, ..., value.copy())
    return None


def _is_order(array: Any) -> bool:
    """Whether a NumPy array may be a sampler's order, which is shuffled in place."""
    is_indices = array.ndim == 1 and array.dtype == "int64"
    return bool(is_indices and array.flags.writeable and array.size <= 1 << 24)


def _refill(held: Any, content: Any) -> None:
    if len(held) == len(content) and all(map(operator.is_, _flat(held), _flat(content))):
        return  # it is as it was, and an iterator over it may be open
    held.clear()
    (held.extend if isinstance(held, (list, deque)) else held.update)(content)


def _flat(held: Any) -> Iterable[Any]:
    return itertools.chain(held, held.values()) if isinstance(held, dict) else held


def _attribute_snapshot(modules: Iterable[nn.Module]) -> Snapshot:
    """A snapshot of the modules' attributes, and of the containers in them at any depth."""
    pending: list[Any] = [vars(module) for module in modules]
    found: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) not in found and not isinstance(value, (Tensor, nn.Module)):
            found[id(value)] = value
            if isinstance(value, (dict, list, set, deque, tuple)) and value:
                members = value.values() if isinstance(value, dict) else value
                pending += [member for member in members if type(member) not in ATOMS]
    return Snapshot(found.values())


@contextmanager
def kept_attributes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """After the block, give the modules back their classes, attributes, children and hooks."""
    classes = [(module, type(module)) for module in modules]
    try:
        with _attribute_snapshot(module for module, _ in classes):
            yield
    finally:
        for module, cls in classes:
            if type(module) is not cls:
                module.__class__ = cls
