"""Taking the measurements that all checks read."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch.nn.parameter import is_lazy

from trainprep._compat.torch import has_values
from trainprep._protocol import Context
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError
from trainprep.core._layers.ranges import output_range
from trainprep.core._random import derive_seed, reseed
from trainprep.core._trace.probe import probe
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.backward import Backward, run_backward
from trainprep.stages._verify.calls import Call, Key, Layer, count_units, layers_of
from trainprep.stages._verify.flow import Flow, Value
from trainprep.stages._verify.options import VerifyOptions
from trainprep.stages._verify.origins import Origin
from trainprep.stages._verify.statistics import Moments, measure, numbers
from trainprep.stages._verify.watch import Watch

#: Below this, the output of an activation that only nears zero counts as zero.
FADED = 0.02


@dataclass
class Survey:
    tree: Tree
    layers: list[Layer]
    #: Every registered float tensor, as training will hold it.
    weights: dict[Node, Moments]
    #: In the order in which they returned, with the statistics of all batches.
    calls: list[Call] = field(default_factory=list)
    batches: int = 0
    #: The first batch's graph, its deepest output, and the calls that it made.
    flow: Flow = field(default_factory=lambda: Flow(()))
    end: Value | None = None
    first_calls: set[Key] = field(default_factory=set)
    #: Whether every input held one value throughout, as a batch of zeros does.
    constant_input: bool = True
    #: Where the first non-finite output came from, and the call that first returned one.
    origin: Origin | None = None
    spoiled: Call | None = None
    backward: Backward | None = None

    @cached_property
    def main_paths(self) -> list[list[Call]]:
        """For each input, the calls that all of its signal passes, from the first layer on."""
        return [[call for call in self.calls if call.value in path] for path in self._paths]

    @cached_property
    def main(self) -> set[Value]:
        return set().union(*self._paths)

    @cached_property
    def _paths(self) -> list[set[Value]]:
        paths = self.flow.main_paths(self.end) if self.end else []
        return [{value for value in path if value.depth} for path in paths]

    @cached_property
    def sound_calls(self) -> list[Call]:
        """The calls before an output that is non-finite or dropped. What follows says nothing."""
        ends = [self.spoiled, *(call for call in self.dropped_whole if call.output.peak == 0)]
        return self.calls[: min((self.places[call] for call in ends if call), default=None)]

    @cached_property
    def dropped_whole(self) -> list[Call]:
        """Stochastic depth on the main path, where it happened to drop all of a small batch."""
        return [
            call
            for call in self.calls
            if call.blank and call.given.rms > 0 and call.value in self.main
            if "dropout" in call.layer.families and getattr(call.layer.node.value, "p", 0) != 1
        ]

    @cached_property
    def calls_of(self) -> dict[Node, list[Call]]:
        calls: dict[Node, list[Call]] = {}
        for call in self.calls:
            if call.function is None:
                calls.setdefault(call.layer.node, []).append(call)
        return calls

    @cached_property
    def places(self) -> dict[Call, int]:
        return {call: place for place, call in enumerate(self.calls)}

    def place(self, node: Node) -> int:
        """When a module, or the nearest observed one around a module or tensor, first returned."""
        holders = [holder for holder, _ in node.links] if node.kind != "module" else [node]
        for around in (holders, *([each] for each in node.ancestors())):
            if seen := [self.calls_of[each][0] for each in around if each in self.calls_of]:
                return min(self.places[call] for call in seen)
        return len(self.calls)

    def place_after(self, value: Value) -> int:
        """The place of the first call that returned once `value` was computed."""
        later = (call for call in self.calls if call.value and call.value.index >= value.index)
        return next((self.places[call] for call in later), len(self.calls))

    def use_of(self, tensor: Node, which: int = 0) -> Value | None:
        """The first value that a parameter went into; with -1, the last."""
        uses = self.flow.uses.get(id(tensor.value))
        return uses[which] if uses else None

    def depth_order(self, tensor: Node) -> tuple[float, int]:
        use = self.use_of(tensor)
        return use.index if use else math.inf, self.place(tensor)

    def is_last(self, value: Value | None) -> bool:
        """Whether no layer with weights comes after `value`."""
        return value is None or value not in self._before_layers

    @cached_property
    def _before_layers(self) -> set[Value]:
        before: set[Value] = set()
        for value in reversed(self.flow.values):
            if value in before or value.depth > max((p.depth for p in value.parents), default=0):
                before.update(value.parents)
        return before


def take_survey(tree: Tree, context: Context, options: VerifyOptions, key: str) -> Survey:
    with ExitStack() as probing:
        surveyor = _Surveyor(tree, context, probing)
        batches = context.batches(tree.root.value, options.batches, key)
        for batch in context.progress(batches, "verify", options.batches):
            surveyor.add(batch, backward=options.backward and not surveyor.survey.batches)
            if surveyor.survey.spoiled is not None:
                break
        return surveyor.finish()


class _Surveyor:
    def __init__(self, tree: Tree, context: Context, probing: ExitStack) -> None:
        self._context, self._probing = context, probing
        self._calls: dict[Key, tuple[int, Call]] = {}
        self._exact: set[Key] = set()
        self._needs_grad = False
        self._start_over(tree)
        tensors = [
            node
            for node in tree.tensors
            if node.registered and not is_lazy(node.value) and node.value.is_floating_point()
        ]
        weights = zip(tensors, measure(node.value for node in tensors), strict=True)
        self.survey = Survey(tree, layers_of(tree), {n: w for n, w in weights if _has_any(w)})

    def _start_over(self, tree: Tree) -> None:
        self._probing.close()
        device, dtype = self._context.device, self._context.dtype
        self._probing.enter_context(torch.inference_mode(False))
        self._probing.enter_context(
            probe(tree.root.value, device=device, dtype=dtype, stay_lazy=True)
        )

    def add(self, batch: Batch, backward: bool) -> None:
        survey = self.survey
        watch, output = self._forward(batch, self._exact, backward)
        if watch.doubtful:
            del output
            quick, self._exact = watch, self._exact | watch.doubtful
            self._start_over(survey.tree)  # the first try may have spoiled running statistics
            watch, output = self._forward(batch, None, backward)
            survey.origin = watch.tracer.fault if watch.tracer else None
            if survey.origin is None and _first_faulty(quick.calls):  # it did not happen again
                watch = quick
        self._merge(watch)
        if survey.batches == 1:
            survey.flow, survey.end = watch.flow, watch.flow.end(output)
            survey.first_calls = set(self._calls)
        survey.constant_input = survey.constant_input and _is_constant(batch)
        spoiled = _first_faulty(watch.calls)
        if survey.origin is not None:
            spoiled = next((c for c in watch.calls if _shows(c, survey.origin)), spoiled)
            spoiled = spoiled or watch.calls[-1]
        if spoiled is not None:
            survey.spoiled = self._calls[spoiled.key][1]
        elif backward:
            half = any(call.dtype == torch.float16 for call in watch.calls)
            survey.backward = run_backward(survey.tree, output, batch, self._context, half)

    def _forward(self, batch: Batch, exact: set[Key] | None, grad: bool) -> tuple[Watch, object]:
        survey = self.survey
        reseed(derive_seed(self._context.seed, "verify", survey.batches))
        watch = Watch(survey.tree, survey.layers, exact)
        try:
            with _grad_mode(grad or self._needs_grad), self._context.autocast():
                return watch, watch.run(batch.to())
        except RecipeError as error:
            # A forward may take gradients itself, as a physics-informed network's does.
            if grad or self._needs_grad or "require grad" not in str(error):
                raise
        self._needs_grad = True
        return self._forward(batch, exact, grad)

    def _merge(self, watch: Watch) -> None:
        self.survey.batches += 1
        for place, call in enumerate(watch.calls):
            if call.key in self._calls:
                self._calls[call.key][1].merge(call)
            else:
                self._calls[call.key] = place, call
            # A range may follow the data, as an observer's does: it is read after each batch.
            if call.function is None and (now := output_range(call.layer.node.value)):
                kept = self._calls[call.key][1]
                before = kept.range or now
                kept.range = min(before[0], now[0]), max(before[1], now[1])

    def finish(self) -> Survey:
        ordered = sorted(self._calls.values(), key=lambda entry: entry[0])
        self.survey.calls = [call for _, call in ordered]
        count_units(self.survey.calls, FADED)
        return self.survey


@contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    with torch.set_grad_enabled(enabled), warnings.catch_warnings():
        if not enabled:  # reentrant checkpointing would complain of what we chose
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        yield


def _has_any(weights: Moments) -> bool:
    return weights.count + weights.non_finite > 0


def _first_faulty(calls: list[Call]) -> Call | None:
    """Only what a module returns counts: inside it, a NaN may yet be replaced on purpose."""
    return next((call for call in calls if call.faulty and call.function is None), None)


def _shows(call: Call, origin: Origin) -> bool:
    return bool(call.faulty or (origin.what == "-inf" and call.everything.non_finite))


def _is_constant(batch: Batch) -> bool:
    tensors = [each for each in batch.tensors() if has_values(each) and each.numel() > 1]
    plain = [each for each in tensors if each.layout == torch.strided and not each.is_nested]
    varies = [(each != each[(0,) * each.ndim]).any() for each in plain]
    return len(plain) == len(tensors) > 0 and not any(numbers(varies))
