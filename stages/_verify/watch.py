"""One forward, watched: statistics of every module call and every functional activation."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainprep._compat.torch import unobserved, write_count
from trainprep.core._batch import Batch
from trainprep.core._layers.activations import function_name, function_range
from trainprep.core._walk import Tree
from trainprep.stages._verify.calls import Call, Key, Layer, saturation_limits
from trainprep.stages._verify.flow import Flow, Tags, Value, operands_of, tensors_in, unit_axis
from trainprep.stages._verify.origins import Operands, Origin, Tracer
from trainprep.stages._verify.statistics import (
    Reading,
    count_outside,
    dense,
    numbers,
    read,
    to_host,
)


@dataclass
class _Frame:
    """A module's call that has not returned yet."""

    layer: Layer
    call: int
    inputs: list[Value] = field(default_factory=list)
    given: Reading | None = None
    operands: Operands | None = None
    output: Any = None


@dataclass
class _Taken:
    """A call's readings, until they are read."""

    call: Call
    outputs: list[Reading]
    given: Reading | None
    saturated: Tensor | None


class Watch(TorchFunctionMode):
    """Watches one forward. It keeps no activation, and waits for the device only at the end.

    Args:
        exact: the calls to read exactly. None means all, and traces non-finite values too.
    """

    def __init__(self, tree: Tree, layers: list[Layer], exact: Container[Key] | None) -> None:
        super().__init__()
        self._tree, self._layers, self._exact = tree, layers, exact
        self._stack = [_Frame(layers[0], 0)]
        self._counts: Counter[Any] = Counter()
        self._known = Tags[tuple[int, Reading]]()
        self._taken: list[_Taken] = []
        self.flow = Flow(())
        self.tracer: Tracer | None = None
        #: The calls, in the order in which they returned.
        self.calls: list[Call] = []
        #: The calls that need an exact reading, or hold values that only a trace can judge.
        self.doubtful: set[Key] = set()

    def run(self, batch: Batch) -> Any:
        model = self._tree.root.value
        # A cut draws its own example feeds, so they are in no batch.
        self.flow = Flow(tensors_in((batch.args, batch.kwargs)), "feed" in batch.kwargs)
        if self._exact is None:
            self.tracer = Tracer(self._tree, _by_name(model, batch))
        with self._hooks(), self:
            output = batch.run(model)
        with unobserved():
            self._unwind(1)
            if self.tracer is not None:
                nothing = self.tracer.before([], (), self._tree.root, 0)
                self.tracer.returned(nothing, tensors_in(output), self._tree.root, 0)
            self._read()
        return output

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        # Through the class, since a scripted module refuses what its Python call does support.
        before, after = nn.Module.register_forward_pre_hook, nn.Module.register_forward_hook
        with ExitStack() as hooks:
            for layer in self._layers:
                module = layer.node.value
                hooks.enter_context(before(module, partial(self._enter, layer), with_kwargs=True))
                hooks.enter_context(after(module, partial(self._hold, layer), prepend=True))
                hooks.enter_context(after(module, partial(self._leave, layer)))
            yield

    def _enter(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> None:
        frame = _Frame(layer, self._next(layer.node))
        with unobserved():
            tensors = tensors_in((args, kwargs))
            if tensors:
                self.flow.enter(tensors[0])
            frame.inputs = [value for value in map(self.flow.of, tensors) if value is not None]
            if layer.reads_input and tensors:
                frame.given = self._reading(tensors[0], None)
            if self.tracer is not None:
                frame.operands = self.tracer.before(tensors, (), layer.node, frame.call)
        self._stack.append(frame)

    def _hold(self, layer: Layer, module: nn.Module, args: Any, output: Any) -> None:
        """Keep the output, in case a later hook ends the forward, as a cut does at its fetch."""
        if self._stack[-1].layer is layer:
            self._stack[-1].output = output

    def _leave(self, layer: Layer, module: nn.Module, args: Any, output: Any) -> None:
        for height in range(len(self._stack) - 1, 0, -1):
            if self._stack[height].layer is layer:
                self._stack[height].output = output
                with unobserved():
                    self._unwind(height)
                return

    def _unwind(self, height: int) -> None:
        while len(self._stack) > height:
            frame = self._stack.pop()
            layer, tensors = frame.layer, tensors_in(frame.output)
            if self.tracer is not None and frame.operands is not None:
                self.tracer.returned(frame.operands, tensors, layer.node, frame.call)
            if layer.opaque and frame.inputs:
                for tensor in tensors:
                    self.flow.bridge(frame.inputs, tensor, layer.node)
            call = Call(layer, frame.call, None, layer.activation, layer.range)
            self._take(call, tensors, frame.given)

    def _next(self, counted: Any) -> int:
        self._counts[counted] += 1
        return self._counts[counted] - 1

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, frame = kwargs or {}, self._stack[-1]
        activation = None if frame.layer.silent else function_name(func)
        if activation is None and self.tracer is None:
            output = func(*args, **kwargs)
            self._follow(func, args, kwargs, output)
            return output
        name, given, before = getattr(func, "__name__", ""), None, None
        with unobserved():
            operands = operands_of(name, args, kwargs)
            if activation is not None and "max" not in activation and operands:
                given = self._reading(operands[0], None)
            if self.tracer is not None and name != "__get__":
                others = (*args, *kwargs.values())
                before = self.tracer.before(operands, others, frame.layer.node, frame.call)
            value = next(filter(None, map(self.flow.of, operands)), None)
        output = func(*args, **kwargs)
        results = self._follow(func, args, kwargs, output)
        with unobserved():
            if self.tracer is not None and before is not None and results:
                made = Origin(
                    *("operation", name.strip("_"), frame.layer.node, frame.call),
                    *(torch.float32, ""),
                    after=value.layer if value else None,
                )
                self.tracer.after(before, results, made)
            if activation is not None:
                index = self._next((frame.layer.node, activation))
                limits = function_range(func, args, kwargs)
                self._take(Call(frame.layer, index, activation, activation, limits), results, given)
        return output

    def _follow(self, func: Any, args: Any, kwargs: Any, output: Any) -> list[Tensor]:
        """Add an operation to the graph, and return the tensors that it wrote."""
        name = getattr(func, "__name__", "")
        if name == "__setitem__":
            output = args[0]
        if not isinstance(output, (Tensor, tuple, list)) or isinstance(output, torch.Size):
            return []
        if results := tensors_in(output):
            with unobserved():
                operands = operands_of(name, args, kwargs)
                self.flow.record(name, operands, results, self._stack[-1].layer.node)
        return results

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

    def _take(self, call: Call, tensors: list[Tensor], given: Reading | None) -> None:
        exact = self._exact is None or call.key in self._exact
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
                call.value, limits = value if floats else None, saturation_limits(call)
                if limits is not None and (values := dense(tensor)) is not None:
                    saturated = count_outside(values, *limits)
            outputs.append(reading)
        if outputs:
            self._taken.append(_Taken(call, outputs, given, saturated))

    def _read(self) -> None:
        taken, self._taken = self._taken, []
        read(each for one in taken for each in (*one.outputs, one.given) if each is not None)
        counts = iter(numbers([one.saturated for one in taken if one.saturated is not None]))
        samples = to_host([s for one in taken if (s := one.outputs[0].sample) is not None])
        first_with: dict[Reading, Call] = {}
        for one, sample in zip(taken, samples, strict=True):
            call, first = one.call, one.outputs[0]
            call.fill(first, one.outputs, one.given, sample)
            call.saturated_count = math.nan if one.saturated is None else next(counts)
            call.repeats = first_with.setdefault(first, call) is not call
            self.calls.append(call)
            if any(each.doubtful or (each.faulty and not call.function) for each in one.outputs):
                self.doubtful.add(call.key)


def _by_name(model: nn.Module, batch: Batch) -> dict[str, Any]:
    try:
        names = list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):  # a scripted forward
        names = []
    names += [str(index) for index in range(len(names), len(batch.args))]
    return dict(zip(names, batch.args, strict=False)) | batch.kwargs
