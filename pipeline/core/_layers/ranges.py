"""The range that a layer's output cannot leave, read from the layer itself."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import nn

from trainprep.core._errors import TrainprepError
from trainprep.core._families import qualified_name
from trainprep.core._walk import unwrap

Range = tuple[float, float]

# The minima of the smooth activations are rounded down.
_GELU, _SILU, _MISH = (-0.1701, inf), (-0.2785, inf), (-0.3089, inf)
_RANGES: dict[type | str, Range | Callable[[Any], Range]] = {
    nn.ReLU: (0.0, inf),
    nn.Hardtanh: lambda layer: (layer.min_val, layer.max_val),  # ReLU6 is one
    nn.Sigmoid: (0.0, 1.0),
    nn.Hardsigmoid: (0.0, 1.0),
    nn.Softmax: (0.0, 1.0),
    nn.Softmax2d: (0.0, 1.0),
    nn.Softmin: (0.0, 1.0),
    nn.Tanh: (-1.0, 1.0),
    nn.Softsign: (-1.0, 1.0),
    nn.Softplus: lambda layer: (0.0, inf) if layer.beta > 0 else (-inf, 0.0),
    nn.LogSigmoid: (-inf, 0.0),
    nn.LogSoftmax: (-inf, 0.0),
    nn.ELU: lambda layer: (min(0.0, -layer.alpha), inf),
    nn.CELU: lambda layer: (-layer.alpha if layer.alpha > 0 else -inf, inf),
    nn.SELU: (-1.7581, inf),
    nn.Threshold: lambda layer: (min(layer.threshold, layer.value), inf),
    nn.Hardswish: (-0.375, inf),
    nn.GELU: _GELU,
    nn.SiLU: _SILU,
    nn.Mish: _MISH,
    "timm.layers.activations.Sigmoid": (0.0, 1.0),
    "timm.layers.activations.HardSigmoid": (0.0, 1.0),
    "timm.layers.activations.Tanh": (-1.0, 1.0),
    "transformers.activations.ClippedGELUActivation": lambda layer: (layer.min, layer.max),
}


def output_range(module: nn.Module) -> Range | None:
    """The `(low, high)` that holds every output of `module`, or None where it is unknown.

    A layer states its own range with an `output_range` attribute, property or method that gives
    `(low, high)`. Each end is a number, None for an open end, or a tensor such as a learned clip;
    of a per-channel tensor the widest value counts. It is read anew on every call.
    """
    module = unwrap(module)
    stated = getattr(module, "output_range", None)
    if stated is not None:
        return _read_stated(module, stated() if callable(stated) else stated)
    for cls in type(module).__mro__:
        known = _RANGES.get(cls) or _RANGES.get(qualified_name(cls))
        if known is not None:
            low, high = known(module) if callable(known) else known
            return _end(low, torch.min, -inf), _end(high, torch.max, inf)
        if "forward" in vars(cls):  # a subclass that computes something else
            break
    return None


def _read_stated(module: nn.Module, stated: Any) -> Range | None:
    if stated is None:
        return None
    try:
        low, high = stated
        return _end(low, torch.min, -inf), _end(high, torch.max, inf)
    except (TypeError, ValueError) as error:
        name = type(module).__name__
        raise TrainprepError(
            f"{name}.output_range must give (low, high), got {stated!r}."
        ) from error


def _end(value: Any, widest: Callable[[torch.Tensor], torch.Tensor], open_end: float) -> float:
    if value is None:
        return open_end
    return float(widest(value.detach()) if isinstance(value, torch.Tensor) else value)
