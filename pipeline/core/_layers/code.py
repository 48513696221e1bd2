"""What a layer's Python code refers to, read from its bytecode so that no source is needed."""

import dis
import functools
import inspect
import re
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

_DROPOUTS = [getattr(nn.functional, name) for name in dir(nn.functional) if "dropout" in name]
# Pythons differ in the instructions that read an attribute: 3.12 added one for `super().name`.
_ATTRIBUTE_LOADS = {name for name in dis.opmap if re.fullmatch(r"LOAD_.*(ATTR|METHOD)", name)}
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF")


class Reads(NamedTuple):
    #: How often each attribute name is read, of any object; a config's as `config.NAME`.
    attributes: Counter[str]
    #: How often one of torch's dropout functions is named.
    dropouts: int
    #: The names of torch's functions among what it names, with `matmul` for the operator `@`.
    functions: frozenset[str]


def reads_of(layer: nn.Module) -> Reads:
    """What a layer's `forward` reads, with the methods that it names."""
    cls: type = type(layer)
    return _reads(cls)


@functools.lru_cache(maxsize=1024)
def _reads(cls: type) -> Reads:
    attributes: Counter[str] = Counter()
    dropouts, pending, seen = 0, ["forward"], {"forward"}
    functions = set()
    while pending:
        for function in _definitions(cls, pending.pop()):
            for step in _steps(function.__code__):
                if step.opname == "BINARY_OP" and step.argrepr.startswith("@"):
                    functions.add("matmul")
            for name, value in _loads(function.__code__, function.__globals__):
                if inspect.isroutine(value) and str(value.__module__).startswith("torch"):
                    functions.add(value.__name__)
                if any(value is dropout for dropout in _DROPOUTS):
                    dropouts += 1
                elif name is not None:
                    attributes[name] += 1
        pending += attributes.keys() - seen
        seen.update(pending)
    return Reads(attributes, dropouts, frozenset(functions))


def only_computes(layer: nn.Module) -> bool:
    """Whether the forward stores nothing, prints nothing and uses only torch and math.

    The functions that it names, and those that the layer holds, count as part of it.
    """
    cls = type(layer)
    methods = ["forward", *reads_of(layer).attributes]
    pending: list[Any] = [function for name in methods for function in _definitions(cls, name)]
    pending += filter(callable, vars(layer).values())
    seen = set()
    while pending:
        value = pending.pop()
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if id(value) in seen or str(home).partition(".")[0] in ("torch", "math"):
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            if any(map(_has_effect, _steps(value.__code__))):
                return False
            pending += [held for _, held in _loads(value.__code__, value.__globals__)]
        elif isinstance(value, functools.partial):
            pending.append(value.func)
        elif inspect.ismodule(value) or (callable(value) and not isinstance(value, type)):
            return False
    return True


def _has_effect(step: dis.Instruction) -> bool:
    return step.opname in _STORES or step.argval in ("print", "append")


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _steps(constant)


def _definitions(cls: type, name: str) -> Iterator[types.FunctionType]:
    """A method, and those that it reaches through `super()`."""
    for base in cls.__mro__:
        if base is nn.Module or name not in vars(base):
            continue
        method = vars(base)[name]
        method = method.fget if isinstance(method, property) else method
        if not isinstance(method, types.FunctionType):
            return
        method = inspect.unwrap(method)
        if isinstance(method, types.FunctionType):
            yield method
            if "super" not in method.__code__.co_names:
                return


def _loads(code: types.CodeType, scope: dict[str, Any]) -> Iterator[tuple[str | None, Any]]:
    """Each attribute's name, or None for a global, with its value where imports decide it."""
    value = previous = None
    # A compiler may repeat instructions, as after a branch. Each place in the source counts once.
    found: dict[object, tuple[str | None, Any]] = {}
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            value = scope.get(step.argval)
            found[step.positions, step.argval] = None, value
        elif step.opname in _ATTRIBUTE_LOADS:
            value = vars(value).get(step.argval) if inspect.ismodule(value) else None
            name = f"config.{step.argval}" if previous == "config" else step.argval
            found[step.positions, step.argval] = name, value
        elif step.opname == "EXTENDED_ARG":
            continue
        else:
            value = None
        # From Python 3.13 on, one instruction can name two local variables.
        paired = step.opcode in dis.haslocal and isinstance(step.argval, tuple)
        previous = step.argval[-1] if paired else step.argval
    yield from found.values()
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _loads(constant, scope)
