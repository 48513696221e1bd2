"""The table of activations, and how to know one in a model, as a function or as a module."""

from collections.abc import Callable, Mapping, Sequence
from math import inf, sqrt
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainprep._compat.torch import child_table

Range = tuple[float, float]


class Traits(NamedTuple):
    """One row of the table: what holds for every activation of one name."""

    #: What it asks of the layer before it. This is torch's value where there is one. Otherwise it
    #: is 1 / sqrt(E[f(z)²]) for z ~ N(0, 1), or 1 for gates and functions that squash or shrink.
    gain: float = 1.0
    #: Its outputs' bounds, rounded outwards, or the function that reads them off a layer.
    range: Range | Callable[[Any], Range] | None = None
    #: The classes, or their dotted names, that are known to keep that range.
    layers: tuple[type | str, ...] = ()
    #: The default negative slope, if the gain follows from a slope.
    slope: float | None = None
    #: Whether its outputs only near zero as the inputs fall, so that a dead unit is not quite zero.
    fades: bool = False
    #: Whether it passes no gradient at an input of exactly zero.
    stuck_at_zero: bool = False
    #: Whether it normalises along an axis, and so is not a function of each value alone.
    normalises: bool = False
    #: Whether its outputs are shares of 1, so that one near 1 makes the others near 0.
    shares: bool = False
    #: For a gate, which saturates at both 0 and 1: the names of `x * f(x)` and `x * f(c * x)`.
    self_gated: tuple[str, str] | None = None


_TIMM, _UNIT = "timm.layers.activations", (0.0, 1.0)

#: By name, as torch.nn.functional spells it. Changing a gain changes users' weights.
ACTIVATIONS = {
    "relu": Traits(sqrt(2), (0.0, inf), (nn.ReLU,), stuck_at_zero=True),
    "relu6": Traits(sqrt(2), (0.0, 6.0), stuck_at_zero=True),  # its layer is a Hardtanh
    "relu2": Traits(0.8165, stuck_at_zero=True),
    "leaky_relu": Traits(slope=0.01),
    "prelu": Traits(slope=0.25),
    "rrelu": Traits(slope=(1 / 8 + 1 / 3) / 2),
    "gelu": Traits(1.5335, (-0.1701, inf), (nn.GELU,), fades=True),
    "quick_gelu": Traits(1.5395, fades=True),
    "silu": Traits(1.6765, (-0.2785, inf), (nn.SiLU,), fades=True),
    "mish": Traits(1.4868, (-0.3089, inf), (nn.Mish,), fades=True),
    "hardswish": Traits(1.7367, (-0.375, inf), (nn.Hardswish,)),
    "hardmish": Traits(1.3312),
    "elu": Traits(1.2452, lambda f: (min(0.0, -f.alpha), inf), (nn.ELU,)),
    "celu": Traits(1.2452, lambda f: (-f.alpha if f.alpha > 0 else -inf, inf), (nn.CELU,)),
    "selu": Traits(3 / 4, (-1.7581, inf), (nn.SELU,)),
    "tanh": Traits(5 / 3, (-1.0, 1.0), (nn.Tanh, f"{_TIMM}.Tanh")),
    "sigmoid": Traits(
        1.0, _UNIT, (nn.Sigmoid, f"{_TIMM}.Sigmoid"), self_gated=("silu", "quick_gelu")
    ),
    "hardsigmoid": Traits(
        1.0, _UNIT, (nn.Hardsigmoid, f"{_TIMM}.HardSigmoid"), self_gated=("hardswish", "hardswish")
    ),
    "softplus": Traits(
        1.0419, lambda f: (0.0, inf) if f.beta > 0 else (-inf, 0.0), (nn.Softplus,), fades=True
    ),
    "threshold": Traits(
        sqrt(2), lambda f: (min(f.threshold, f.value), inf), (nn.Threshold,), stuck_at_zero=True
    ),
    "hardtanh": Traits(1.0, lambda f: (f.min_val, f.max_val), (nn.Hardtanh,)),
    "softsign": Traits(1.0, (-1.0, 1.0), (nn.Softsign,)),
    "logsigmoid": Traits(1.0, (-inf, 0.0), (nn.LogSigmoid,)),
    "glu": Traits(),
    "hardshrink": Traits(stuck_at_zero=True),
    "softshrink": Traits(stuck_at_zero=True),
    "tanhshrink": Traits(),
    "softmax": Traits(1.0, _UNIT, (nn.Softmax, nn.Softmax2d), normalises=True, shares=True),
    "softmin": Traits(1.0, _UNIT, (nn.Softmin,), normalises=True, shares=True),
    "log_softmax": Traits(1.0, (-inf, 0.0), (nn.LogSoftmax,), normalises=True),
}
#: Other names that recipes and libraries' configs use. `linear` is no activation at all.
SPELLINGS = {
    **{f"conv{kind}{n}d": "linear" for kind in ("", "_transpose") for n in (1, 2, 3)},
    **dict.fromkeys(("identity", "none"), "linear"),
    **dict.fromkeys(("gelu_new", "gelu_tanh", "gelu_pytorch_tanh"), "gelu"),
    "swish": "silu",
}
#: By class or dotted name, as in `Traits.range`.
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
_HOMES = ("torch.nn.modules.activation", _TIMM, "transformers.activations")
_NO_TRAITS = Traits()


def traits_of(name: str | None) -> Traits:
    """The table's row. Any other name, such as `linear`, has a gain of 1 and no other trait."""
    return ACTIVATIONS.get(name or "", _NO_TRAITS)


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
