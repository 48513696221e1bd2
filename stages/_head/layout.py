"""Which axis of a model's output holds its features, judged by the layers that computed it."""

from typing import NamedTuple

from torch import Tensor, nn

from trainprep._compat.torch import POOL_BASES, ConvBase, NormBase
from trainprep.core import Listener, ModuleCall, in_family
from trainprep.core._pooling import features_of

#: How many of the last clues are asked.
_RECENT = 8
_CHANNELS_FIRST = (ConvBase, NormBase, nn.GroupNorm, *POOL_BASES)


class Clue(NamedTuple):
    """The output of a layer whose layout is known."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    layout: str

    @property
    def axis(self) -> int:
        return 1 if self.layout == "channels_first" else len(self.shape) - 1


def _layout_of(layer: nn.Module) -> str | None:
    if isinstance(layer, _CHANNELS_FIRST):
        return "channels_first"
    if isinstance(layer, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        layer = layer.self_attn
    if isinstance(layer, (nn.RNNBase, nn.MultiheadAttention)):
        return "channels_last" if layer.batch_first else "sequence_first"
    return "channels_last" if in_family(layer, "linear") or in_family(layer, "embedding") else None


class LayoutClues(Listener):
    """Gathers clues, in the order of execution."""

    def __init__(self) -> None:
        self.clues: list[Clue] = []

    def leave_module(self, call: ModuleCall) -> None:
        if not call.node.dropped and (layout := _layout_of(call.module)):
            tensor = features_of(call.output)
            if tensor is not None and not tensor.is_nested:
                self.clues.append(Clue(tuple(tensor.shape), tensor.stride(), layout))


def infer_layout(features: Tensor, clues: list[Clue], *, tokens: bool) -> str:
    """The layout of `features`. With `tokens`, the caller expects a sequence."""
    shape = tuple(features.shape)
    if len(shape) < 3:
        return "channels_last"
    recent = clues[: -_RECENT - 1 : -1]
    if len(shape) == 3 and _sequence_first(features, recent):
        return "sequence_first"
    for clue in recent:
        # A linear layer that mixes tokens would pass for a clue that they are the channels.
        if tokens and clue.layout != "channels_first" and len(shape) == 3:
            return "channels_last"
        first, last = _fit(shape, 1, clue), _fit(shape, len(shape) - 1, clue)
        if first != last:
            return "channels_first" if first > last else "channels_last"
        if first:
            return _by_strides(features, clue)
    return "channels_last" if len(shape) == 3 else "channels_first"


def _sequence_first(features: Tensor, recent: list[Clue]) -> bool:
    clue = next((clue for clue in recent if clue.layout == "sequence_first"), None)
    if clue is None or clue.shape[:2] != features.shape[:2]:
        return False
    return clue.shape[0] != clue.shape[1] or clue.strides[:2] == features.stride()[:2]


def _fit(shape: tuple[int, ...], axis: int, clue: Clue) -> int:
    """What agrees with the clue if `axis` holds the channels: their count, and the positions."""
    positions = shape[1:axis] + shape[axis + 1 :]
    known = clue.shape[1 : clue.axis] + clue.shape[clue.axis + 1 :]
    return (shape[axis] == clue.shape[clue.axis]) + (positions == known)


def _by_strides(features: Tensor, clue: Clue) -> str:
    """Where sizes cannot tell, as in 8 channels of 8 x 8: a permutation shows in the strides."""
    stride = clue.strides[clue.axis]
    first, last = features.stride(1) == stride, features.stride(-1) == stride
    if first == last or len(clue.shape) != features.ndim:
        first = clue.layout == "channels_first" and len(clue.shape) == features.ndim
    return "channels_first" if first else "channels_last"
