"""The range that a layer's output cannot leave, read from the layer itself."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import nn

from trainprep.core._errors import TrainprepError
from trainprep.core._families import qualified_name
from trainprep.core._layers.activations import LAYER_RANGES
from trainprep.core._layers.traits import Range as Range
from trainprep.core._shards import is_dtensor
from trainprep.core._walk import unwrap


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
        known = LAYER_RANGES.get(qualified_name(cls))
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
    if is_dtensor(value):
        value = value.detach().full_tensor()
    return float(widest(value.detach()) if isinstance(value, torch.Tensor) else value)
