"""Reading any pickle of `torch.save` without importing or calling what it names.

Only the makers of tensors and of plain values in the table below are ever called. Every other class
or function is exchanged for a stand-in.
"""

import pickle
import struct
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any, Self

import torch

from trainprep._compat.torch import TENSOR_MAKERS

#: The `struct` letter of each NumPy type that Python has a number for.
_NUMBERS = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_NUMBERS |= {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q"}
#: A training script may save millions of these, as its history.
_SCALARS = {int, float, str, bool, type(None)}
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)


class StandIn(dict[Any, Any]):
    """Takes the place of an object. That of a mapping keeps the items, which may be weights."""

    #: The dotted name of the object's class, or of the function that would have made it.
    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.arguments = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, item: Any) -> None:
        """A pickle fills lists and sets through these."""

    extend = add = append


def stand_ins(value: Any) -> Iterator[tuple[str, str]]:
    """The dotted place and the class name of each stand-in in `value`."""
    pending, seen = deque([("", value)]), set()
    while pending:
        place, value = pending.popleft()
        if issubclass(value if isinstance(value, type) else type(value), StandIn):
            yield place, value.name
        elif isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(key) not in _SCALARS:
                    pending.append((place, key))
                if type(item) not in _SCALARS:
                    pending.append((f"{place}.{key}" if place else str(key), item))


def with_arrays(value: Any, done: dict[int, tuple[Any, Any]]) -> Any:
    """`value` with NumPy arrays of numbers in place of their stand-ins. `done` starts empty."""
    if type(value) in _SCALARS or id(value) in done:
        return done[id(value)][1] if id(value) in done else value
    result = value
    done[id(value)] = value, result  # a container may hold itself
    if isinstance(value, StandIn) and value.name.startswith("numpy."):
        result = _numpy_array(value)
    elif isinstance(value, (dict, list, deque)):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = with_arrays(item, done)
    elif type(value) is tuple:
        result = tuple(with_arrays(item, done) for item in value)
    done[id(value)] = value, result
    return result


def _numpy_array(stand_in: StandIn) -> Any:
    """NumPy's own unpickling takes a type's inner flags from the file, so it is not used."""
    if stand_in.name.endswith("multiarray._reconstruct"):
        _, shape, dtype, is_fortran, data = stand_in.state
        order = "F" if is_fortran else "C"
    elif stand_in.name.endswith("numeric._frombuffer") and len(stand_in.arguments) == 4:
        data, dtype, shape, order = stand_in.arguments
    else:
        return stand_in
    code = dtype.arguments[0]
    if code not in (*_NUMBERS, "c8", "c16") or not isinstance(data, (bytes, bytearray)):
        return stand_in
    # torch has imported NumPy.
    flat = sys.modules["numpy"].frombuffer(bytearray(data), _byte_order(dtype) + code)
    return flat.reshape(shape, order=order)


def _byte_order(dtype: StandIn) -> str:
    return ">" if dtype.state[1] == ">" else "<"


def _stand_in_class(name: str) -> type[StandIn]:
    return type("Unknown", (StandIn,), {"name": name})


def _numpy_scalar(dtype: StandIn, data: Any = None) -> Any:
    letter = _NUMBERS.get(dtype.arguments[0])
    if letter is None or not isinstance(data, bytes):
        return _stand_in_class("numpy.generic")()
    return struct.unpack(_byte_order(dtype) + letter, data)[0]


def _first(value: Any, *rest: Any) -> Any:
    return value


_MAKERS: dict[str, Callable[..., Any]] = {
    **TENSOR_MAKERS,
    # Parameters and subclasses come as plain tensors, without their attributes.
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._tensor._rebuild_from_type_v2": lambda make, cls, args, state: make(*args),
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "builtins.getattr": lambda owner, name: _stand_in_class(str(name)),  # a nested class
    "collections.Counter": Counter,
    "collections.defaultdict": lambda *factory: {},
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "pathlib.Path": Path,
    "pathlib.PosixPath": Path,
    "pathlib.WindowsPath": Path,
    "pathlib.PurePosixPath": PurePosixPath,
    "pathlib.PureWindowsPath": PureWindowsPath,
}
#: Classes that are written in C, to which a pickle cannot assign attributes.
_CLASSES: dict[str, type] = {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (OrderedDict, deque, set, frozenset, bytes, bytearray, complex, slice, range)
} | {"torch.Size": torch.Size, "torch.device": torch.device}
_CLASSES["torch.torch_version.TorchVersion"] = str
_MODULES = {"__builtin__": "builtins", "pathlib._local": "pathlib"}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> Any:
        dotted = f"{_MODULES.get(module, module)}.{name}"
        if dotted in _MAKERS:
            return partial(_MAKERS[dotted])  # a pickle can assign to what it is given
        if dotted == "torch.storage.UntypedStorage":
            return SimpleNamespace(dtype=torch.uint8)
        constant = vars(torch).get(name) if module == "torch" else None
        if isinstance(constant, (torch.dtype, torch.qscheme)):
            return constant
        return _CLASSES.get(dotted) or _stand_in_class(dotted)


def load(file: IO[bytes], **options: Any) -> Any:
    """With `Unpickler`, this makes the module a `pickle_module` for `torch.load`."""
    return Unpickler(file, **options).load()
