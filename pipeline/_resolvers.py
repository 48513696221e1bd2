"""trainprep's OmegaConf resolvers."""

import ast
import math
import operator
import secrets
from collections.abc import Callable
from typing import Any

from omegaconf.resolvers import oc

from trainprep._compat.hydra import register_resolver

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(math.sqrt, math.exp, math.log, math.log2, math.log10, math.floor, math.ceil),
        *(abs, min, max, int, float),
    )
} | {"round": lambda value, digits=None: round(float(value), digits)}
_CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf}
_MAX_BITS = 1024


def calc(*parts: Any) -> int | float:
    """Arithmetic on numbers. OmegaConf splits an unquoted expression at its commas."""
    expression = ",".join(map(str, parts))
    try:
        return _evaluate(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ArithmeticError, TypeError, ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ValueError(f"cannot calculate {expression!r}: {reason}") from None


def _evaluate(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value=int() | float() as number):
            result = number
        case ast.Name(id=name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            first, second = _evaluate(left), _evaluate(right)
            if isinstance(op, ast.Pow):
                math.pow(first, second)  # raises on overflow, where integers would run for ever
            result = _OPERATORS[type(op)](first, second)
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*map(_evaluate, args))
        case _:
            known = ", ".join([*_FUNCTIONS, *_CONSTANTS])
            raise ValueError(f"{ast.unparse(node)!r} is not a number, + - * / // % **, or {known}")
    if isinstance(result, int) and result.bit_length() > _MAX_BITS:
        raise OverflowError("the result is too large")
    return result


#: The resolvers that run none of a host's code, by name. An untrusted recipe may call them.
HARMLESS: dict[str, Callable[..., Any]] = {
    "trainprep.calc": calc,
    "oc.env": oc.env,
    "oc.decode": oc.decode,
    "oc.select": oc.select,
}


def register() -> None:
    register_resolver("trainprep.calc", calc)
    # Cached, so that all jobs of one launch agree; it keeps launches of the same second apart.
    register_resolver("trainprep.launch_id", lambda: secrets.token_hex(3), use_cache=True)
