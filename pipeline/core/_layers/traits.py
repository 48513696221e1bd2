"""The table of activations. A recipe's check reads it, so it imports no torch."""

from collections.abc import Callable
from math import inf, sqrt
from typing import Any, NamedTuple

Range = tuple[float, float]


class Traits(NamedTuple):
    """One row of the table: what holds for every activation of one name."""

    #: What it asks of the layer before it. This is torch's value where there is one. Otherwise it
    #: is 1 / sqrt(E[f(z)²]) for z ~ N(0, 1), or 1 for gates and functions that squash or shrink.
    gain: float = 1.0
    #: Its outputs' bounds, rounded outwards, or the function that reads them off a layer.
    range: Range | Callable[[Any], Range] | None = None
    #: The dotted names of the classes that are known to keep that range.
    layers: tuple[str, ...] = ()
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


_NN, _TIMM = LIBRARIES = "torch.nn.modules.activation", "timm.layers.activations"
_UNIT = (0.0, 1.0)

#: By name, as torch.nn.functional spells it. Changing a gain changes users' weights.
ACTIVATIONS = {
    "relu": Traits(sqrt(2), (0.0, inf), (f"{_NN}.ReLU",), stuck_at_zero=True),
    "relu6": Traits(sqrt(2), (0.0, 6.0), stuck_at_zero=True),  # its layer is a Hardtanh
    "relu2": Traits(0.8165, stuck_at_zero=True),
    "leaky_relu": Traits(slope=0.01),
    "prelu": Traits(slope=0.25),
    "rrelu": Traits(slope=(1 / 8 + 1 / 3) / 2),
    "gelu": Traits(1.5335, (-0.1701, inf), (f"{_NN}.GELU",), fades=True),
    "quick_gelu": Traits(1.5395, fades=True),
    "silu": Traits(1.6765, (-0.2785, inf), (f"{_NN}.SiLU",), fades=True),
    "mish": Traits(1.4868, (-0.3089, inf), (f"{_NN}.Mish",), fades=True),
    "hardswish": Traits(1.7367, (-0.375, inf), (f"{_NN}.Hardswish",)),
    "hardmish": Traits(1.3312),
    "elu": Traits(1.2452, lambda f: (min(0.0, -f.alpha), inf), (f"{_NN}.ELU",)),
    "celu": Traits(1.2452, lambda f: (-f.alpha if f.alpha > 0 else -inf, inf), (f"{_NN}.CELU",)),
    "selu": Traits(3 / 4, (-1.7581, inf), (f"{_NN}.SELU",)),
    "tanh": Traits(5 / 3, (-1.0, 1.0), (f"{_NN}.Tanh", f"{_TIMM}.Tanh")),
    "sigmoid": Traits(
        1.0, _UNIT, (f"{_NN}.Sigmoid", f"{_TIMM}.Sigmoid"), self_gated=("silu", "quick_gelu")
    ),
    "hardsigmoid": Traits(
        1.0,
        _UNIT,
        (f"{_NN}.Hardsigmoid", f"{_TIMM}.HardSigmoid"),
        self_gated=("hardswish", "hardswish"),
    ),
    "softplus": Traits(
        1.0419,
        lambda f: (0.0, inf) if f.beta > 0 else (-inf, 0.0),
        (f"{_NN}.Softplus",),
        fades=True,
    ),
    "threshold": Traits(
        sqrt(2),
        lambda f: (min(f.threshold, f.value), inf),
        (f"{_NN}.Threshold",),
        stuck_at_zero=True,
    ),
    "hardtanh": Traits(1.0, lambda f: (f.min_val, f.max_val), (f"{_NN}.Hardtanh",)),
    "softsign": Traits(1.0, (-1.0, 1.0), (f"{_NN}.Softsign",)),
    "logsigmoid": Traits(1.0, (-inf, 0.0), (f"{_NN}.LogSigmoid",)),
    "glu": Traits(),
    "hardshrink": Traits(stuck_at_zero=True),
    "softshrink": Traits(stuck_at_zero=True),
    "tanhshrink": Traits(),
    "softmax": Traits(
        1.0, _UNIT, (f"{_NN}.Softmax", f"{_NN}.Softmax2d"), normalises=True, shares=True
    ),
    "softmin": Traits(1.0, _UNIT, (f"{_NN}.Softmin",), normalises=True, shares=True),
    "log_softmax": Traits(1.0, (-inf, 0.0), (f"{_NN}.LogSoftmax",), normalises=True),
}
#: Other names that recipes and libraries' configs use. `linear` is no activation at all.
SPELLINGS = {
    **{f"conv{kind}{n}d": "linear" for kind in ("", "_transpose") for n in (1, 2, 3)},
    **dict.fromkeys(("identity", "none"), "linear"),
    **dict.fromkeys(("gelu_new", "gelu_tanh", "gelu_pytorch_tanh"), "gelu"),
    "swish": "silu",
}
_NO_TRAITS = Traits()


def traits_of(name: str | None) -> Traits:
    """The table's row. Any other name, such as `linear`, has a gain of 1 and no other trait."""
    return ACTIVATIONS.get(name or "", _NO_TRAITS)
