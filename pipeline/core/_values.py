"""Finding and replacing the tensors inside a value, such as a batch or a module's output."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

#: The types that hold nothing. Testing for them first saves most of the time of a search.
ATOMS = frozenset({int, float, bool, str, type(None)})
ATOMS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}

_CODE = (type, ModuleType, FunctionType, MethodType, functools.partial)
_NEVER_OPENED = (nn.Module, torch.SymInt, torch.SymFloat, torch.SymBool, *_CODE)
_MAX_OBJECT_DEPTH = 3
_MAX_COMPILED_DEPTH = 16


def members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The entries of a sequence or a dict, or the attributes of an object, each with its key."""
    if isinstance(value, (list, tuple, deque)):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, _NEVER_OPENED):
        return ()
    if isinstance(value, Mapping) and not hasattr(value, "__dict__"):
        return value.items()
    cls: type = type(value)
    slots = [(name, getattr(value, name, None)) for name in _slots(cls)]
    return [*slots, *_attributes(value).items()]


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    declared = (base for base in reversed(cls.__mro__) if "__slots__" in vars(base))
    members = (member for base in declared for member in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _is_among(value: Any, ids: tuple[int, ...]) -> bool:
    """A cut model's forward runs this. torch.compile cannot compare ids, so depth ends a cycle."""
    return len(ids) > _MAX_COMPILED_DEPTH if is_compiling() else id(value) in ids


def _opens(value: Any, objects: tuple[int, ...], caches: bool) -> bool:
    """Whether to search an object that is no container. `objects` are the ids of those around it.

    A key-value cache passes through every block of a model, and is the value of none of them.
    """
    if len(objects) >= _MAX_OBJECT_DEPTH or _is_among(value, objects):
        return False
    return caches or not type(value).__name__.endswith("Cache")


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested sequences, mappings, dataclasses and other objects, in order.

    Modules and key-value caches are not searched, nor are objects nested more than three deep.
    """
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    _collect(value, found, (), ())
    return found


def _collect(
    value: Any, found: list[Tensor], containers: tuple[int, ...], objects: tuple[int, ...]
) -> None:
    members: Iterable[Any]
    if isinstance(value, (list, tuple, deque, dict)):
        if _is_among(value, containers):
            return
        members = value.values() if isinstance(value, dict) else value
        containers = (*containers, id(value))
    elif _opens(value, objects, caches=False):
        members, objects = (member for _, member in members_of(value)), (*objects, id(value))
    else:
        return
    for member in members:
        if isinstance(member, Tensor):
            found.append(member)
        elif type(member) not in ATOMS:
            _collect(member, found, containers, objects)


def map_tensors(fn: Callable[[Tensor], Any], value: Any, *, whole: bool = False) -> Any:
    """`value` with `fn` applied to each of `tensors_in(value)`. The original stays as it is.

    Containers and objects keep their types, and those without tensors are shared. With `whole`,
    the result is safe to write to: caches are mapped too, and the lists, dicts and dataclasses
    in it are new, also those that a dataclass or an object with a tensor of its own holds.
    """

    def mapped(value: Any, containers: tuple[int, ...], objects: tuple[int, ...], new: bool) -> Any:
        if isinstance(value, Tensor):
            return fn(value)
        if type(value) in ATOMS or _is_among(value, containers):
            return value
        if isinstance(value, (list, tuple, deque, dict)):
            containers, unshared = (*containers, id(value)), new and type(value) in (list, dict)
        elif _opens(value, objects, caches=whole):
            objects = (*objects, id(value))
            unshared = new = new and _is_record(value)
        else:
            return value
        members = members_of(value)
        pairs = ((key, old, mapped(old, containers, objects, new)) for key, old in members)
        changed = {key: made for key, old, made in pairs if made is not old}
        return _with_members(value, changed) if changed or unshared else value

    return mapped(value, (), (), whole)


def _is_record(value: Any) -> bool:
    """Whether an object is data, and no tool that came along, such as a tokenizer."""
    holds_tensor = any(isinstance(member, Tensor) for _, member in members_of(value))
    return holds_tensor or is_dataclass(type(value))


def _with_members(value: Any, changed: dict[Any, Any]) -> Any:
    """A copy of a container or an object, with other members at the keys of `changed`."""
    if isinstance(value, tuple):
        return _tuple_like(value, [changed.get(index, item) for index, item in enumerate(value)])
    if isinstance(value, (list, deque, dict)):
        return _with_entries(value, changed)
    if isinstance(value, Mapping) and not hasattr(value, "__dict__"):
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    try:
        result = copy.copy(value)
    except RecursionError:  # its `__getattr__` reads an attribute that the empty copy lacks
        result = object.__new__(type(value))
        vars(result).update(vars(value))
    for key, new in changed.items():
        if key in _attributes(result):
            vars(result)[key] = new
        else:
            object.__setattr__(result, key, new)  # a slot, perhaps of a frozen dataclass
    return result


def _tuple_like(value: Any, items: list[Any]) -> Any:
    cls: Any = type(value)
    if hasattr(value, "_fields"):
        return cls(*items)
    if cls is tuple or not hasattr(value, "__dict__"):  # such as the result of `torch.max`
        return cls(items)
    result = tuple.__new__(cls, items)  # its own constructor may take other arguments
    vars(result).update(vars(value))
    return result


def _with_entries(container: Any, changed: dict[Any, Any]) -> Any:
    # torch.compile cannot follow `copy.copy` into a list or a dict.
    is_builtin = type(container) in (list, dict)
    try:
        result = container.copy() if is_builtin else copy.copy(container)
        for key, new in changed.items():
            result[key] = new
    except TypeError:  # it is frozen
        entries = {**dict(members_of(container)), **changed}
        return type(container)(entries if isinstance(container, dict) else entries.values())
    if not is_builtin and _attributes(container) is container:  # its entries are its attributes
        result.__dict__ = result
    return result


def with_first(value: Any, first: Tensor) -> Any:
    """`value` with `first` in place of its first tensor."""
    waiting = [first]
    return map_tensors(lambda tensor: waiting.pop() if waiting else tensor, value)


def copied(value: Any) -> Any:
    """A copy that later in-place operations cannot reach. Gradients flow through it."""
    return map_tensors(lambda tensor: tensor.clone(), value)
