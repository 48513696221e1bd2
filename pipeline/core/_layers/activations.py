"""Activations by name, whether a model calls them as functions or as modules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainprep._compat.torch import child_table


class Activation(NamedTuple):
    """`name` is one of `NAMES`. `slope` is the negative slope of `leaky_relu`, else None."""

    name: str
    slope: float | None = None


#: As torch.nn.functional spells them.
_FUNCTIONAL = (
    *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "celu", "selu", "threshold"),
    *("gelu", "silu", "mish", "hardswish", "softplus", "glu", "logsigmoid"),
    *("sigmoid", "hardsigmoid", "tanh", "hardtanh", "softsign"),
    *("hardshrink", "softshrink", "tanhshrink", "softmax", "softmin", "log_softmax"),
)
NAMES = (*_FUNCTIONAL, "quick_gelu", "hardmish", "relu2")

_FUNCTIONS: dict[Any, str] = {
    function: name
    for name in _FUNCTIONAL
    for home in (F, torch, Tensor, torch.special)
    for function in (getattr(home, name, None), getattr(home, f"{name}_", None))
    if function is not None
} | {torch.special.expit: "sigmoid"}

# Keyed by a class's name in lower case, without the suffixes that libraries add.
_CLASSES = {name.replace("_", ""): name for name in NAMES} | {
    "swish": "silu",
    "softmax2d": "softmax",
    "relusquared": "relu2",
    "squaredrelu": "relu2",
    **dict.fromkeys(("gelutanh", "newgelu", "fastgelu", "accurategelu", "clippedgelu"), "gelu"),
}


def function_name(func: Callable[..., Any]) -> str | None:
    """The activation that a function seen by a TorchFunctionMode computes, in place or not."""
    return _FUNCTIONS.get(func)


def function_activation(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Activation | None:
    """`function_name`, with the slope of this call. It reads no tensor."""
    name = _FUNCTIONS.get(func)
    if name == "leaky_relu":
        return Activation(name, float(_argument(args, kwargs, 1, "negative_slope", 0.01)))
    if name == "rrelu":
        ends = (
            _argument(args, kwargs, 1, "lower", 1 / 8),
            _argument(args, kwargs, 2, "upper", 1 / 3),
        )
        return Activation("leaky_relu", sum(ends) / 2)
    return None if name is None else Activation(name)


def function_range(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[float, float] | None:
    """The `(low, high)` of a call that is bounded on both sides, such as a sigmoid's."""
    name = _FUNCTIONS.get(func)
    if name == "hardtanh":
        low = _argument(args, kwargs, 1, "min_val", -1.0)
        return float(low), float(_argument(args, kwargs, 2, "max_val", 1.0))
    if name in ("sigmoid", "hardsigmoid", "softmax", "softmin"):
        return 0.0, 1.0
    return {"tanh": (-1.0, 1.0), "softsign": (-1.0, 1.0), "relu6": (0.0, 6.0)}.get(name or "")


def _argument(
    args: Sequence[Any], kwargs: Mapping[str, Any], position: int, name: str, default: float
) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def module_activation(module: nn.Module) -> Activation | None:
    """The activation that a module is, by its class's name, so that no library is imported.

    A PReLU comes without a slope: that is a weight, which the caller may read.
    """
    if any(child is not None for child in child_table(module).values()):
        return None
    for cls in type(module).__mro__:
        word = cls.__name__.lower().removesuffix("activation").removesuffix("me")
        name = _CLASSES.get(word)
        if name == "leaky_relu":
            return Activation(name, float(getattr(module, "negative_slope", 0.01)))
        if isinstance(module, nn.RReLU):
            return Activation("leaky_relu", (module.lower + module.upper) / 2)
        if name is not None:
            return Activation(name)
    return None
