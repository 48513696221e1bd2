"""The listener that takes statistics of every module call and every functional activation."""

import math
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from torch import Tensor

from trainprep._compat.torch import unobserved, write_count
from trainprep.core._layers.activations import function_name, function_range, traits_of
from trainprep.core._trace.tracer import FunctionCall, Listener, ModuleCall
from trainprep.core._values import tensors_in
from trainprep.stages._verify.calls import CallStats, Key, saturation_limits
from trainprep.stages._verify.flow import Flow, Tags, operands_of, results_of, unit_axis
from trainprep.stages._verify.layers import Layer, Layers
from trainprep.stages._verify.statistics import Reading, count_outside, dense, numbers, read, to_cpu


class _Unread(NamedTuple):
    """A call's readings, while they are still on the device."""

    stats: CallStats
    outputs: list[Reading]
    input: Reading | None
    saturated: Tensor | None


class Watch(Listener):
    """Measures one forward. It keeps no activation, and waits for the device only in `finish`.

    Args:
        flow: the graph of the same forward. It must come before this listener in the trace.
        exact: the calls to read exactly. None means all.
    """

    def __init__(self, layers: Layers, flow: Flow, exact: Container[Key] | None) -> None:
        self._layers, self.flow, self._exact = layers, flow, exact
        self._counts: Counter[tuple[Layer, str]] = Counter()
        self._known = Tags[tuple[int, Reading]]()
        #: The first input of each open call, read before the call could overwrite it.
        self._inputs: dict[ModuleCall | FunctionCall, Reading | None] = {}
        self._unread: list[_Unread] = []
        #: The calls, in the order in which they returned.
        self.calls: list[CallStats] = []
        self.first_invalid: CallStats | None = None
        #: The calls that a quick reading gets wrong, or whose non-finite values need an origin.
        self.needs_exact_pass: set[Key] = set()

    def enter_forward(self, call: ModuleCall) -> None:
        layer = self._layers.of(call)
        if layer is not None and (layer.leaf or layer.multiplies):
            self._read_input(call, tensors_in((call.args, call.kwargs)))

    def leave_module(self, call: ModuleCall) -> None:
        # A call that raised has an output if a hook ended the forward, as a cut does at its fetch.
        if (layer := self._layers.of(call)) is not None:
            stats = CallStats(layer, call.number, None, layer.activation, layer.range)
            self._read_outputs(stats, tensors_in(call.output), self._inputs.pop(call, None))

    def enter_function(self, call: FunctionCall) -> None:
        # No check asks for the input of a softmax, which may be as large as attention's scores.
        if (activation := self._activation(call)) and not traits_of(activation).normalises:
            self._read_input(call, operands_of(call))

    def leave_function(self, call: FunctionCall) -> None:
        if (activation := self._activation(call)) is not None:
            layer, _ = self._layers.around(call)
            limits = function_range(call.function, call.args, call.kwargs)
            index = self._counts[layer, activation]
            stats = CallStats(layer, index, activation, activation, limits)
            self._counts[layer, activation] += 1
            self._read_outputs(stats, results_of(call), self._inputs.pop(call, None))

    def _activation(self, call: FunctionCall) -> str | None:
        name = function_name(call.function)
        return None if name is None or self._layers.around(call)[0].is_activation_module else name

    def _reading(self, tensor: Tensor, axis: int | None, exact: bool = False) -> Reading | None:
        """Nested modules often return one tensor, and the next layer takes it: read it once."""
        writes, known = self._known.get(tensor) or (-1, None)
        if known is not None and writes == write_count(tensor):
            complete = known.peaks is not None and (known.exact or not exact)
            if axis is None or complete:
                return known
        if (values := dense(tensor)) is None:
            return None
        reading = Reading(values, axis, exact)
        self._known.set(tensor, (write_count(tensor), reading))
        return reading

    def _read_input(self, call: ModuleCall | FunctionCall, tensors: list[Tensor]) -> None:
        if tensors:
            with unobserved():
                self._inputs[call] = self._reading(tensors[0], None)

    @unobserved()
    def _read_outputs(self, stats: CallStats, tensors: list[Tensor], input: Reading | None) -> None:
        exact = self._exact is None or stats.key in self._exact
        floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
        outputs: list[Reading] = []
        saturated = None
        # The first that is no scalar stands for the output, so a loss does not hide the logits.
        for tensor in sorted(floats or tensors, key=lambda tensor: tensor.ndim == 0):
            value = self.flow.of(tensor)
            axis = -1 if tensor.is_nested else unit_axis(tensor, value)
            if (reading := self._reading(tensor, axis, exact)) is None:
                continue
            if not outputs:
                stats.is_complex = tensor.is_complex()
                stats.value, limits = value if floats else None, saturation_limits(stats)
                if limits is not None and (values := dense(tensor)) is not None:
                    saturated = count_outside(values, *limits)
            outputs.append(reading)
        if outputs:
            self._unread.append(_Unread(stats, outputs, input, saturated))

    @unobserved()
    def finish(self) -> None:
        """After the forward: fetch all readings from the device, and fill `calls` with them."""
        unread, self._unread = self._unread, []
        read(each for one in unread for each in (*one.outputs, one.input) if each is not None)
        counts = iter(numbers([one.saturated for one in unread if one.saturated is not None]))
        samples = to_cpu([s for one in unread if (s := one.outputs[0].sample) is not None])
        first_with: dict[Reading, CallStats] = {}
        for (stats, outputs, input, saturated), sample in zip(unread, samples, strict=True):
            stats.fill(outputs, input, sample)
            stats.saturated_count = math.nan if saturated is None else next(counts)
            stats.repeats = first_with.setdefault(outputs[0], stats) is not stats
            self.calls.append(stats)
            # Only what a module returns counts: inside it, a NaN may yet be replaced on purpose.
            invalid = stats.invalid and stats.function is None
            if invalid and self.first_invalid is None:
                self.first_invalid = stats
            if invalid or any(each.is_unreliable for each in outputs):
                self.needs_exact_pass.add(stats.key)
