"""The tensors inside what a module takes or returns."""

import copy
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_CLOSED = (nn.Module, type, ModuleType, FunctionType)
_MAX_OBJECT_DEPTH = 3


def _members(value: Any, depth: int) -> tuple[Iterable[tuple[Any, Any]], int]:
    if isinstance(value, (list, tuple)):
        return enumerate(value), depth
    if isinstance(value, dict):
        return value.items(), depth
    # A key-value cache passes through every block. It is state, not a value of any one of them.
    closed = isinstance(value, _CLOSED) or type(value).__name__.endswith("Cache")
    if closed or depth >= _MAX_OBJECT_DEPTH or not hasattr(value, "__dict__"):
        return (), depth
    return vars(value).items(), depth + 1


def tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    """The tensors in sequences, dicts, dataclasses and other plain objects, in order."""
    if isinstance(value, Tensor):
        return [value]
    members, depth = _members(value, depth)
    return [tensor for _, member in members for tensor in tensors_in(member, depth)]


def map_tensors(fn: Callable[[Tensor], Any], value: Any, depth: int = 0) -> Any:
    """`value` with `fn` applied to its tensors. Containers keep their types."""
    if isinstance(value, Tensor):
        return fn(value)
    members, depth = _members(value, depth)
    changed = {}
    for key, old in members:
        if (new := map_tensors(fn, old, depth)) is not old:
            changed[key] = new
    if not changed:
        return value
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    for key, new in changed.items():
        (result if isinstance(value, (list, dict)) else vars(result))[key] = new
    return result


def with_first(value: Any, first: Tensor) -> Any:
    """`value` with `first` in place of its first tensor."""
    waiting = [first]
    return map_tensors(lambda tensor: waiting.pop() if waiting else tensor, value)


def copied(value: Any) -> Any:
    """A copy that later in-place operations cannot reach. Gradients flow through it."""
    return map_tensors(lambda tensor: tensor.clone(), value)
