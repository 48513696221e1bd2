"""How to know an activation in a model, as a function or as a module."""

from collections.abc import Callable, Mapping, Sequence
from math import inf, sqrt
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainprep._compat.torch import child_table
from trainprep.core._layers.traits import ACTIVATIONS as ACTIVATIONS
from trainprep.core._layers.traits import LIBRARIES, Traits
from trainprep.core._layers.traits import SPELLINGS as SPELLINGS
from trainprep.core._layers.traits import Range as Range
from trainprep.core._layers.traits import traits_of as traits_of

#: By the class's dotted name, as in `Traits.range`.
LAYER_RANGES = {cls: row.range for row in ACTIVATIONS.values() for cls in row.layers}
LAYER_RANGES["transformers.activations.ClippedGELUActivation"] = lambda f: (f.min, f.max)

_FUNCTIONS: dict[Any, str] = {
    function: name
    for name in ACTIVATIONS
    for home in (F, torch, Tensor, torch.special)
    for function in (getattr(home, name, None), getattr(home, f"{name}_", None))
    if function is not None
} | {torch.special.expit: "sigmoid"}

#: What each activation of single values computes, to know one by its curve. A slope is fitted.
FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    name: getattr(F, name)
    for name, row in ACTIVATIONS.items()
    if hasattr(F, name) and name not in ("glu", "threshold")
    if row.slope is None and not row.normalises
} | {
    "relu2": lambda x: x.relu().square(),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "hardmish": lambda x: x * (x + 2).clamp(0, 2) / 2,
}

# Keyed by a class's name in lower case, without the suffixes that libraries add.
_CLASSES = {name.replace("_", ""): name for name in ACTIVATIONS} | {
    "swish": "silu",
    "softmax2d": "softmax",
    **dict.fromkeys(("relusquared", "squaredrelu"), "relu2"),
    **dict.fromkeys(("gelutanh", "newgelu", "fastgelu", "accurategelu", "clippedgelu"), "gelu"),
}
_HOMES = (*LIBRARIES, "transformers.activations")


class Activation(NamedTuple):
    """An activation as one model applies it."""

    name: str
    #: Its negative slope, if it has one and that is known.
    slope: float | None = None
    #: 1 / sqrt(E[f(z)²]) for z ~ N(0, 1), of a function that the table does not have.
    measured_gain: float | None = None

    @property
    def traits(self) -> Traits:
        return traits_of(self.name)

    @property
    def gain(self) -> float:
        if (default := self.traits.slope) is None:
            return self.measured_gain or self.traits.gain
        return sqrt(2 / (1 + (default if self.slope is None else self.slope) ** 2))


def function_name(func: Callable[..., Any]) -> str | None:
    """The activation that a traced function computes, in place or not."""
    return _FUNCTIONS.get(func)


def function_activation(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Activation | None:
    """`function_name`, with the slope of this call. It reads no tensor."""
    name = _FUNCTIONS.get(func)
    if name == "leaky_relu":
        return Activation(name, float(_options(args, kwargs, negative_slope=0.01).negative_slope))
    if name == "rrelu":
        ends = _options(args, kwargs, lower=1 / 8, upper=1 / 3)
        return Activation("leaky_relu", (ends.lower + ends.upper) / 2)
    return None if name is None else Activation(name)


def function_range(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Range | None:
    """The `(low, high)` of a call that is bounded on both sides, such as a sigmoid's."""
    name = _FUNCTIONS.get(func)
    if name == "hardtanh":
        ends = _options(args, kwargs, min_val=-1.0, max_val=1.0)
        return float(ends.min_val), float(ends.max_val)
    known = traits_of(name).range
    return known if isinstance(known, tuple) and known[1] - known[0] < inf else None


def _options(args: Sequence[Any], kwargs: Mapping[str, Any], **defaults: float) -> Any:
    """The arguments that follow a call's input. `defaults` names them, in their order."""
    return SimpleNamespace(**{**defaults, **kwargs, **dict(zip(defaults, args[1:], strict=False))})


def named_activation(module: nn.Module) -> Activation | None:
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


def has_library_forward(module: nn.Module) -> bool:
    """Whether torch, timm or transformers wrote the module's `forward`."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return owner.__module__.startswith(_HOMES)


def is_library_activation(module: nn.Module) -> bool:
    """Whether the module is one of the activation layers of torch, timm or transformers."""
    if isinstance(module, nn.MultiheadAttention):
        return False
    return any(cls.__module__.startswith(_HOMES) for cls in type(module).__mro__)
