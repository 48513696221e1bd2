"""The table of weight layouts: what each axis means, and the fans that follow from that."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainprep._compat.torch import ConvBase

#: The linear layer of GPT-2 and its like, whose weight has its inputs first.
TRANSPOSED_LINEAR = "transformers.pytorch_utils.Conv1D"
_GATES = {nn.LSTM: 4, nn.LSTMCell: 4, nn.GRU: 3, nn.GRUCell: 3}


@dataclass(frozen=True)
class Layout:
    """The axes of one weight. By default torch's: outputs, then inputs, then the kernel."""

    shape: tuple[int, ...]
    #: Whether the inputs, which the forward sums over, come before the outputs.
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

    @property
    def unit_axis(self) -> int | None:
        """The axis that runs over the outputs; None if groups of them read different inputs."""
        return self.stacked + self.transposed if self.groups == 1 else None

    def fans(self, outputs: int | None = None) -> tuple[float, float]:
        """Fan-in and fan-out of the weight, or of a block of it with this many `outputs`."""
        outputs = self.outputs if outputs is None else outputs
        kernel = math.prod(self.single[2:])
        if self.transposed:
            return _ratio(self.single[0] // self.groups * kernel, self.stride), outputs * kernel
        return self.single[1] * kernel, max(_ratio(outputs, self.groups), 1) * kernel


def _ratio(count: int, parts: int) -> float:
    return count / parts if count % parts else count // parts


def is_transposed_linear(layer: nn.Module) -> bool:
    """Whether the layer is transformers' Conv1D, or the copy of it in a model's own code."""
    return any(cls.__name__ == "Conv1D" for cls in type(layer).__mro__) and hasattr(layer, "nf")


def stacks_experts(layer: nn.Module) -> bool:
    """Whether the layer's tensors may have a leading axis with an entry for each expert."""
    return hasattr(layer, "num_experts")


def layout_of(layer: Any, name: str, shape: tuple[int, ...]) -> Layout:
    """The layout of the tensor that `layer` holds under `name`."""
    if isinstance(layer, ConvBase) and name == "weight":
        stride = math.prod(layer.stride) if layer.transposed else 1
        return Layout(shape, layer.transposed, layer.groups, stride)
    if name.startswith(("weight_ih", "weight_hh")):
        return Layout(shape, splits=next((n for c, n in _GATES.items() if isinstance(layer, c)), 1))
    if name == "in_proj_weight" and len(shape) == 2 and shape[0] == 3 * shape[1]:
        return Layout(shape, splits=3)
    if len(shape) == 3 and stacks_experts(layer) and layer.num_experts == shape[0]:
        return Layout(shape, bool(getattr(layer, "is_transposed", False)), stacked=True)
    if len(shape) == 2 and is_transposed_linear(layer) and layer.nf == shape[1]:
        return Layout(shape, transposed=True)
    if name == "weight" and len(shape) > 2 and isinstance(getattr(layer, "groups", None), int):
        return Layout(shape, groups=layer.groups)
    return Layout(shape)
