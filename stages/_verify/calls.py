"""What a watched forward knows of each layer, and what it learns about each call."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trainprep.core._families import family_names, family_test
from trainprep.core._layers.activations import module_activation
from trainprep.core._layers.ranges import Range, output_range
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.flow import Value
from trainprep.stages._verify.statistics import Moments, Reading, numbers

#: The module's path, the function (None for the module's own output), and the call's number.
Key = tuple[str, str | None, int]

#: Activations whose outputs compete, so that one near 1 makes the others near 0.
SHARES = ("softmax", "softmin")
_SQUASHING = ("sigmoid", "hardsigmoid")
# How near to an end of its range a value is saturated, as a share of the range.
_MARGIN = 0.005


@dataclass(eq=False)
class Layer:
    node: Node
    families: list[str]
    #: Its name as an activation; "custom" for one that is known only by its family or its range.
    activation: str | None
    range: Range | None
    leaf: bool
    #: Whether functional activations in its forward are only part of how it computes.
    silent: bool

    @property
    def opaque(self) -> bool:
        return isinstance(self.node.value, torch.jit.ScriptModule)

    @property
    def multiplies(self) -> bool:
        """Whether its output is its input times a matrix or a kernel."""
        return not {"conv", "deconv", "linear"}.isdisjoint(self.families)

    @property
    def reads_input(self) -> bool:
        return self.leaf or self.multiplies


def layers_of(tree: Tree) -> list[Layer]:
    """The modules whose calls say something about the signal, the root first."""
    layers, tests = [], {family: family_test(family) for family in family_names()}
    for node in tree.modules:
        above = (node, *node.ancestors()) if "parametrizations" in node.path else ()
        makes_weights = any(each.name == "parametrizations" for each in above)
        if node is tree.root or not (node.dropped or makes_weights):
            families = [family for family, test in tests.items() if test(node.value)]
            layers.append(_layer(tree, node, families))
    return layers


def _layer(tree: Tree, node: Node, families: list[str]) -> Layer:
    below = (child for child in tree.children(node) if child.kind == "module")
    leaf = all(child.name == "parametrizations" for child in below)
    limits = output_range(node.value)
    named = module_activation(node.value)
    custom = "activation" in families or (leaf and limits is not None)
    activation = named.name if named else "custom" if custom else None
    return Layer(node, families, activation, limits, leaf, silent=activation is not None)


@dataclass(eq=False)
class Call:
    """One call of a module, or of a functional activation in that module's forward."""

    layer: Layer
    index: int
    function: str | None
    activation: str | None
    range: Range | None
    #: The output's first tensor that is no scalar; all of its tensors; the first input.
    output: Moments = field(default_factory=Moments)
    everything: Moments = field(default_factory=Moments)
    given: Moments = field(default_factory=Moments)
    dtype: torch.dtype = torch.float32
    #: The output in the graph of the first batch that made this call; None if no input reaches it.
    value: Value | None = None
    #: Whether an earlier call returned this very tensor.
    repeats: bool = False
    #: Each unit's greatest magnitude; None if the number of units varies.
    peaks: Tensor | None = None
    #: What `count_units` makes of the peaks: all units, those that stayed zero, and nearly so.
    units: int = 0
    zero_units: int = 0
    faded_units: int = 0
    sample: Tensor | None = None
    saturated_count: float = math.nan
    #: The number of NaN and +inf, which no mask holds.
    faulty: int = 0
    #: Whether the output was all zero in some batch.
    blank: bool = False
    batches: int = 1

    @property
    def key(self) -> Key:
        return self.layer.node.path, self.function, self.index

    @property
    def path(self) -> str:
        return self.layer.node.path

    @property
    def saturated(self) -> float | None:
        """The share of values at a flat end; for a softmax, the share of one-hot rows."""
        whole = self.output.total if self.activation in SHARES else self.output.count
        known = whole > 0 and not math.isnan(self.saturated_count)
        return min(self.saturated_count / whole, 1.0) if known else None

    def fill(
        self, first: Reading, outputs: list[Reading], given: Reading | None, sample: Tensor
    ) -> None:
        self.output.merge(first.moments)
        for reading in outputs:
            self.everything.merge(reading.moments)
            self.faulty += reading.faulty
        if given is not None:
            self.given.merge(given.moments)
        self.dtype, self.peaks, self.sample = first.dtype, first.peaks, sample.clone()
        self.blank = first.moments.peak == 0

    def merge(self, later: "Call") -> None:
        """Add the same call of another batch."""
        self.batches += 1
        self.output.merge(later.output)
        self.everything.merge(later.everything)
        self.given.merge(later.given)
        self.saturated_count += later.saturated_count
        self.faulty += later.faulty
        self.blank |= later.blank
        if self.peaks is None or later.peaks is None or self.peaks.shape != later.peaks.shape:
            self.peaks = None
        else:
            self.peaks = torch.maximum(self.peaks, later.peaks)
        if self.sample is not None and later.sample is not None:  # each batch gets an equal share
            turn = slice(self.batches - 1, min(len(self.sample), len(later.sample)), self.batches)
            self.sample[turn] = later.sample[turn]


def count_units(calls: list[Call], faded: float) -> None:
    """After the last batch: count the units whose peak is zero, and those at most `faded`."""
    peaks = [(call, call.peaks) for call in calls if call.peaks is not None]
    counts = iter(numbers([(each <= limit).sum() for _, each in peaks for limit in (0, faded)]))
    for call, each in peaks:
        call.units, call.peaks = each.numel(), None
        call.zero_units, call.faded_units = int(next(counts)), int(next(counts))


def saturation_limits(call: Call) -> Range | None:
    """Values at or beyond these are saturated. A rectifier's zeros are not: they may be dead."""
    low, high = call.range or (-math.inf, math.inf)
    module = call.layer.node.value
    if call.function is None and "rnn" in call.layer.families:
        unbounded = getattr(module, "nonlinearity", "") == "relu" or getattr(module, "proj_size", 0)
        low, high = (low, high) if unbounded else (-1.0, 1.0)
    if not (math.isfinite(low) and math.isfinite(high)):
        return None
    margin = _MARGIN * (high - low)
    flat_below = low < -0.5 or low > 0 or call.activation in _SQUASHING
    stated = call.activation is None and not isinstance(module, nn.RNNBase)
    return (low + margin if flat_below or stated else -math.inf), high - margin
