"""The gain that each activation asks of the layer before it."""

import math

#: torch's values where it has one. For the smooth ones, 1 / sqrt(E[f(z)²]) with z ~ N(0, 1): the
#: rule that gives ReLU its sqrt(2). Gates and squashing functions take 1, as torch's sigmoid does.
GAINS = {
    **dict.fromkeys(("linear", "sigmoid", "hardsigmoid", "logsigmoid", "softsign", "glu"), 1.0),
    **dict.fromkeys(("softmax", "softmin", "log_softmax"), 1.0),
    **dict.fromkeys(("hardtanh", "hardshrink", "softshrink", "tanhshrink"), 1.0),
    **dict.fromkeys(("relu", "relu6", "threshold"), math.sqrt(2)),
    "tanh": 5 / 3,
    "selu": 3 / 4,
    "gelu": 1.5335,
    "quick_gelu": 1.5395,
    "silu": 1.6765,
    "mish": 1.4868,
    "hardswish": 1.7367,
    "hardmish": 1.3312,
    "elu": 1.2452,
    "celu": 1.2452,
    "softplus": 1.0419,
    "relu2": 0.8165,
}
#: The activations whose gain follows from a slope, with its default.
SLOPES = {"leaky_relu": 0.01, "prelu": 0.25, "rrelu": (1 / 8 + 1 / 3) / 2}


def gain_of(activation: str, slope: float | None) -> float:
    if activation in SLOPES:
        return math.sqrt(2 / (1 + (SLOPES[activation] if slope is None else slope) ** 2))
    return GAINS[activation]
