"""What the axes of a weight mean, which only its layer knows."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainprep._compat.torch import ConvBase
from trainprep.core._families import has_class

_GATES = {nn.LSTM: 4, nn.LSTMCell: 4, nn.GRU: 3, nn.GRUCell: 3}


@dataclass(frozen=True)
class Layout:
    """By default torch's convention: outputs, then inputs, then the kernel."""

    shape: tuple[int, ...]
    #: Whether inputs come first.
    transposed: bool = False
    groups: int = 1
    #: How many outputs of a transposed convolution one input position is spread over.
    stride: int = 1
    #: The blocks that the layer is known to fuse along its outputs.
    splits: int = 1
    #: Whether a leading axis stacks separate weights, one for each expert.
    stacked: bool = False

    @property
    def single(self) -> tuple[int, ...]:
        """The shape of one weight of a stack."""
        return self.shape[self.stacked :]

    @property
    def outputs(self) -> int:
        return self.single[self.transposed]

    def fans(self, outputs: int) -> tuple[float, float]:
        """Fan-in and fan-out of a block that spans `outputs` entries of the output axis."""
        kernel = math.prod(self.single[2:])
        if self.transposed:
            return _ratio(self.single[0] // self.groups * kernel, self.stride), outputs * kernel
        return self.single[1] * kernel, max(_ratio(outputs, self.groups), 1) * kernel


def _ratio(count: int, parts: int) -> float:
    return count / parts if count % parts else count // parts


def layout_of(layer: Any, name: str, shape: tuple[int, ...]) -> Layout:
    """The layout of the tensor that `layer` holds under `name`."""
    if isinstance(layer, ConvBase) and name == "weight":
        stride = math.prod(layer.stride) if layer.transposed else 1
        return Layout(shape, layer.transposed, layer.groups, stride)
    if name.startswith(("weight_ih", "weight_hh")):
        return Layout(shape, splits=next((n for c, n in _GATES.items() if isinstance(layer, c)), 1))
    if name == "in_proj_weight" and len(shape) == 2 and shape[0] == 3 * shape[1]:
        return Layout(shape, splits=3)
    if len(shape) == 3 and getattr(layer, "num_experts", None) == shape[0]:
        return Layout(shape, bool(getattr(layer, "is_transposed", False)), stacked=True)
    if len(shape) == 2 and has_class(layer, "Conv1D") and getattr(layer, "nf", None) == shape[1]:
        return Layout(shape, transposed=True)
    if name == "weight" and len(shape) > 2 and isinstance(getattr(layer, "groups", None), int):
        return Layout(shape, groups=layer.groups)
    return Layout(shape)
