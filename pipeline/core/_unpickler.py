"""Reading any pickle of `torch.save` without importing or calling what it names.

Only the makers of tensors and of plain values in the table below are ever called. Every other class
or function is exchanged for a stand-in.
"""

import pickle
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import IO, Any, Self

import torch

from trainprep._compat.torch import TENSOR_MAKERS

#: The `struct` letter of each NumPy type that Python has a number for.
_NUMBERS = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_NUMBERS |= {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q"}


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


def stand_ins(value: Any, place: str = "", depth: int = 16) -> Iterator[tuple[str, str]]:
    """The dotted place and the class name of each stand-in in `value`."""
    if issubclass(value if isinstance(value, type) else type(value), StandIn):
        yield place, value.name
    elif depth and isinstance(value, (Mapping, list, tuple, set, frozenset, deque)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from stand_ins(key, place, 0)
            yield from stand_ins(item, f"{place}.{key}" if place else str(key), depth - 1)


def _stand_in_class(name: str) -> type[StandIn]:
    return type("Unknown", (StandIn,), {"name": name})


def _numpy_scalar(dtype: StandIn, data: Any = None) -> Any:
    letter = _NUMBERS.get(dtype.arguments[0])
    if letter is None or not isinstance(data, bytes):
        return _stand_in_class("numpy.generic")()
    order = ">" if dtype.state[1] == ">" else "<"
    return struct.unpack(order + letter, data)[0]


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
