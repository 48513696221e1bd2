"""How much a block, or a run of blocks, turns the vectors that pass through it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainprep.core import Listener, ModuleCall, Tree, in_family
from trainprep.core._values import copied
from trainprep.stages._prune.runs import Runs, Survey, stream_of

#: The first and the last block of a run, which may be one and the same.
Span = tuple[nn.Module, nn.Module]


def influence(runs: Runs, survey: Survey, spans: Sequence[Span], count: int) -> dict[Span, float]:
    """1 minus the cosine of each span's input and output, as a mean over all real positions."""
    sums = _Sums(survey, spans)
    drawn = runs.context.batches(runs.model, count, runs.key)
    for batch in runs.context.progress(drawn, "influence", count):
        for part in batch.unpadded(runs.model):
            runs.run(part, sums)
    return {span: float(total) / sums.counts[span] for span, total in sums.totals.items()}


class _Sums(Listener):
    """It holds a block's input only until the last span that starts there has ended."""

    def __init__(self, survey: Survey, spans: Sequence[Span]) -> None:
        self._survey, self._spans = survey, list(dict.fromkeys(spans))
        self._inputs: dict[Span, Tensor] = {}
        self._convolves = {last: _convolves(last) for _, last in spans}
        self.totals: dict[Span, Tensor] = {}
        self.counts: dict[Span, int] = {}

    def enter_module(self, call: ModuleCall) -> None:
        if call.module in self._survey.containers:
            given = copied(stream_of((call.args, call.kwargs)))
            if given is not None:
                self._inputs |= {span: given for span in self._spans if span[0] is call.module}

    def leave_module(self, call: ModuleCall) -> None:
        block = call.module
        if block not in self._convolves or (made := stream_of(call.output)) is None:
            return
        if self._survey.adds(block):
            made = made + self._inputs[block, block]
        for span in (span for span in self._spans if span[1] is block):
            given = self._inputs.pop(span, None)
            if given is not None and given.shape == made.shape and made.numel():
                turned = _turned(given, made, self._channel_axis(block, made))
                self.totals[span] = self.totals.get(span, 0) + turned.sum().cpu().double()
                self.counts[span] = self.counts.get(span, 0) + turned.numel()

    def _channel_axis(self, block: nn.Module, made: Tensor) -> int:
        widths = self._convolves[block]
        if made.ndim < 3 or made.shape[1] not in widths:
            return -1
        return -1 if made.ndim == 3 and made.shape[-1] in widths else 1


def _convolves(block: nn.Module) -> set[int]:
    """The widths that the block's convolutions take."""
    layers = (node.value for node in Tree(block, tensors=False).modules)
    return {getattr(layer, "in_channels", 0) for layer in layers if in_family(layer, "conv")}


def _turned(given: Tensor, made: Tensor, axis: int) -> Tensor:
    """1 minus the cosine, from the distance of unit vectors: that keeps small angles apart."""
    wide = torch.promote_types(made.dtype, torch.float32)
    one, other = (nn.functional.normalize(t.to(wide), dim=axis, eps=1e-30) for t in (given, made))
    return (one - other).square().sum(axis) / 2
