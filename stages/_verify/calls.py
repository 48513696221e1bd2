"""The statistics of one call of a layer, over all batches."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from trainprep.core._layers.activations import Range, traits_of
from trainprep.stages._verify.flow import Value
from trainprep.stages._verify.layers import Layer
from trainprep.stages._verify.statistics import FADED, Moments, Reading, numbers

#: The module's path, the function (None for the module's own output), and the call's number.
Key = tuple[str, str | None, int]

# How near to an end of its range a value is saturated, as a share of the range.
_MARGIN = 0.005
# An activation that only nears zero counts as zero below `FADED` at a mean input below `TAIL`.
TAIL = -3.0


@dataclass(eq=False)
class CallStats:
    """One call of a module, or of a functional activation in that module's forward."""

    layer: Layer
    index: int
    function: str | None
    activation: str | None
    range: Range | None
    #: The output's first tensor that is no scalar; all of its tensors; the first input.
    output: Moments = field(default_factory=Moments)
    all_outputs: Moments = field(default_factory=Moments)
    input: Moments = field(default_factory=Moments)
    dtype: torch.dtype = torch.float32
    #: A range holds only for real outputs: a complex tanh has none.
    is_complex: bool = False
    #: The output in the graph of the first batch that made this call; None if no input reaches it.
    value: Value | None = None
    #: Whether an earlier call returned this very tensor.
    repeats: bool = False
    #: Each unit's greatest magnitude, as a `Reading` has it; None if the number of units varies.
    peaks: Tensor | None = None
    #: After `count_units`: the channels or features, and the share that was zero in every batch.
    units: int = 0
    dead: float | None = None
    sample: Tensor = field(init=False)
    saturated_count: float = math.nan
    #: The number of NaN and +inf, which no mask holds.
    invalid: int = 0
    #: Whether the output was all zero in some batch.
    all_zero: bool = False
    batches: int = 1
    #: Its position among the calls, in the order in which they returned.
    place: int = 0

    @property
    def key(self) -> Key:
        return self.layer.node.path, self.function, self.index

    @property
    def saturated(self) -> float | None:
        """The share of values at a flat end; for a softmax, the share of one-hot rows."""
        whole = self.output.total if traits_of(self.activation).shares else self.output.count
        known = whole > 0 and not math.isnan(self.saturated_count)
        return min(self.saturated_count / whole, 1.0) if known else None

    def fill(self, outputs: list[Reading], input: Reading | None, sample: Tensor) -> None:
        first = outputs[0]
        self.output = replace(first.moments)
        for reading in outputs:
            self.all_outputs.merge(reading.moments)
            self.invalid += reading.invalid
        if input is not None:
            self.input = replace(input.moments)
        self.dtype, self.peaks, self.sample = first.dtype, first.peaks, sample.clone()
        self.all_zero = first.moments.peak == 0

    def merge(self, later: "CallStats") -> None:
        """Add the same call of another batch."""
        self.batches += 1
        self.output.merge(later.output)
        self.all_outputs.merge(later.all_outputs)
        self.input.merge(later.input)
        self.saturated_count += later.saturated_count
        self.invalid += later.invalid
        self.all_zero |= later.all_zero
        if self.peaks is None or later.peaks is None or self.peaks.shape != later.peaks.shape:
            self.peaks = None
        else:
            self.peaks = torch.maximum(self.peaks, later.peaks)
        # Each batch gets an equal share of the sample.
        turn = slice(self.batches - 1, min(len(self.sample), len(later.sample)), self.batches)
        self.sample[turn] = later.sample[turn]


def count_units(calls: list[CallStats]) -> None:
    """After the last batch: turn each call's `peaks` into its `units` and `dead`."""
    counts = {}
    for call in calls:
        if call.peaks is not None:
            fades = call.activation == "custom" or traits_of(call.activation).fades
            counts[call] = (call.peaks <= (FADED if fades and call.input.mean < TAIL else 0)).sum()
            call.units, call.peaks = call.peaks.numel(), None
    for call, count in zip(counts, numbers(list(counts.values())), strict=True):
        call.dead = count / call.units


def saturation_limits(call: CallStats) -> Range | None:
    """Values at or beyond these are saturated. A rectifier's zeros are not: they may be dead."""
    low, high = call.range or (-math.inf, math.inf)
    module = call.layer.node.value
    if call.function is None and "rnn" in call.layer.families:
        unbounded = getattr(module, "nonlinearity", "") == "relu" or getattr(module, "proj_size", 0)
        low, high = (low, high) if unbounded else (-1.0, 1.0)
    if call.is_complex or not (math.isfinite(low) and math.isfinite(high)):
        return None
    margin = _MARGIN * (high - low)
    flat_below = low < -0.5 or low > 0 or traits_of(call.activation).self_gated
    stated = call.activation is None and not isinstance(module, nn.RNNBase)
    return (low + margin if flat_below or stated else -math.inf), high - margin
