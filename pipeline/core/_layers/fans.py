"""The table of weight layouts: what each axis means, and the fans that follow from that."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import ConvBase
from trainprep.core._layers.code import reads_of

#: The linear layer of GPT-2 and its like, whose weight has its inputs first.
TRANSPOSED_LINEAR = "transformers.pytorch_utils.Conv1D"
_GATES = {nn.LSTM: 4, nn.LSTMCell: 4, nn.GRU: 3, nn.GRUCell: 3}
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "grouped_mm"}
#: The family whose work each of torch's functions does.
_APPLIES = {
    **dict.fromkeys(("linear", *_PRODUCTS), "linear"),
    **{f"conv{n}d": "conv" for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": "deconv" for n in (1, 2, 3)},
    "embedding": "embedding",
}
_NORMALISING = {"rsqrt", "layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm"}
_TURNS = {"t", "T", "mT", "transpose", "permute", "swapaxes", "movedim"}
_TORCH_LAYERS = (nn.Linear, nn.Bilinear, ConvBase, nn.Embedding, nn.EmbeddingBag)
_TORCH_LAYERS += (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)  # type: ignore[assignment]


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
    #: Where `shape` is not the tensor's own: the order of its axes of which `shape` is a view.
    order: tuple[int, ...] | None = None

    def arranged(self, tensor: Tensor) -> Tensor:
        """The view of the weight that has this layout's shape."""
        return tensor if self.order is None else tensor.permute(self.order).view(self.shape)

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


def _applications(layer: nn.Module) -> Set[str]:
    """The functions in the layer's code that can apply a weight."""
    reads = reads_of(layer)
    return (reads.functions & _APPLIES.keys()) | (reads.attributes.keys() & _PRODUCTS)


def applied_as(layer: nn.Module) -> str | None:
    """The family whose work the layer's own code does, if that is just one."""
    families = {_APPLIES[name] for name in _applications(layer)}
    return families.pop() if len(families) == 1 else None


def normalises(layer: nn.Module) -> bool:
    """Whether the layer's own code normalises and scales, and applies no matrix."""
    reads = reads_of(layer)
    if _applications(layer) or reads.attributes.keys().isdisjoint(("weight", "gamma")):
        return False
    return not _NORMALISING.isdisjoint((*reads.functions, *reads.attributes))


def is_certain(layer: nn.Module, name: str, shape: tuple[int, ...]) -> bool:
    """Whether `layout_of` rests on more than the habit of putting the outputs first."""
    if len(shape) < 2 or is_transposed_linear(layer):
        return True
    if isinstance(layer, _TORCH_LAYERS) and "weight" in name:
        return True
    stacked = layout_of(layer, name, shape).stacked
    if stacked and hasattr(layer, "is_transposed"):
        return True
    if not _TURNS.isdisjoint(reads_of(layer).attributes):
        return False
    if applied_as(layer) == "conv":
        return len(shape) > 2 and name == "weight"
    return _applications(layer) in ({"linear"}, {"embedding"}) and len(shape) == 2 + stacked


def contracted_layout(
    weight: Tensor, inputs: Set[int], outputs: Set[int], summed: int
) -> Layout | None:
    """The layout of a weight whose product sums `summed` values along the axes `inputs`.

    Axes that are neither inputs nor outputs stack separate weights. None if no view has that form.
    """
    if inputs & outputs:
        return None
    transposed = not outputs or max(outputs) > min(inputs)
    if transposed:
        outputs = {axis for axis in outputs if axis > min(inputs)}
    fan_in, fan_out = (math.prod(weight.shape[a] for a in axes) for axes in (inputs, outputs))
    if transposed and summed and fan_in % summed == 0:  # experts, one below the other
        fan_in = summed
    single = (fan_in, fan_out) if transposed else (fan_out, fan_in)
    first, second = (inputs, outputs) if transposed else (outputs, inputs)
    rest = [axis for axis in range(weight.ndim) if axis not in inputs | outputs]
    order = (*rest, *sorted(first), *sorted(second))
    count = weight.numel() // max(fan_in * fan_out, 1)
    shape = (count, *single) if count > 1 else single
    as_stored = shape == weight.shape and order == tuple(range(weight.ndim))
    layout = Layout(shape, transposed, stacked=count > 1, order=None if as_stored else order)
    try:
        layout.arranged(torch.empty_strided(weight.shape, weight.stride(), device="meta"))
    except (RuntimeError, ValueError):
        return None
    return layout


def corrected(assumed: Layout, measured: Layout) -> Layout:
    """`assumed` where a forward bears it out, as it also knows of fused blocks and of stacks."""
    same_inputs = assumed.fans()[0] == measured.fans()[0]
    if same_inputs and assumed.stacked and assumed.transposed == measured.transposed:
        return assumed
    same_form = (assumed.transposed, assumed.stacked) == (measured.transposed, measured.stacked)
    return assumed if same_form and assumed.fans() == measured.fans() else measured
