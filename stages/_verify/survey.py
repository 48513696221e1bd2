"""Taking the measurements that all checks read."""

import bisect
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trainprep._compat.torch import has_values, hidden_from_ddp, lacked_a_graph
from trainprep._protocol import Context
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError
from trainprep.core._layers.fans import is_certain
from trainprep.core._layers.products import Use, Uses
from trainprep.core._layers.ranges import output_range
from trainprep.core._lockstep import one_pass
from trainprep.core._random import derive_seed, reseed
from trainprep.core._trace.probe import probe
from trainprep.core._trace.sharded import holds_shards, uses_fsdp
from trainprep.core._trace.tracer import Listener, trace
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.backward import Backward, run_backward
from trainprep.stages._verify.calls import CallStats, Key, count_units
from trainprep.stages._verify.flow import Flow, Value
from trainprep.stages._verify.layers import Layers
from trainprep.stages._verify.losses import Losses
from trainprep.stages._verify.options import VerifyOptions
from trainprep.stages._verify.origins import Origin, Origins
from trainprep.stages._verify.shards import held, joined, on_any_rank
from trainprep.stages._verify.splits import Splits
from trainprep.stages._verify.statistics import Moments, measure, numbers
from trainprep.stages._verify.watch import Watch


@dataclass
class Survey:
    """All that was measured of a model. It judges nothing."""

    tree: Tree
    layers: Layers
    #: Every registered float tensor, as training will hold it.
    weights: dict[Node, Moments]
    #: The first batch's graph.
    flow: Flow
    #: In the order in which they returned, with the statistics of all batches.
    calls: list[CallStats] = field(default_factory=list)
    batches: int = 0
    #: The calls that the first batch made.
    first_calls: set[Key] = field(default_factory=set)
    #: Whether every input held one value throughout, as a batch of zeros does.
    constant_input: bool = True
    #: Where the first non-finite output came from, and the call that first returned one.
    origin: Origin | None = None
    first_invalid: CallStats | None = None
    backward: Backward | None = None
    #: By path, how the first batch applied each tensor. Empty if all layers tell that themselves.
    uses: dict[str, Use] = field(default_factory=dict)
    #: The first batch, for the checks that run it again.
    batch: Batch = field(default_factory=Batch)
    #: What the model gave for it, and what the loss made of that. Both need the backward pass.
    prediction: Tensor | None = None
    losses: Losses = field(default_factory=Losses)
    #: The first batch with padding.
    padded: Batch | None = None
    #: Whether the forward takes gradients itself.
    needs_grad: bool = False

    @cached_property
    def is_sharded(self) -> bool:
        return holds_shards(self.tree)

    def anywhere(self, flag: object) -> bool:
        """A reason for a further pass. On a sharded model, one rank's reason counts for all."""
        return on_any_rank(flag) if self.is_sharded else bool(flag)

    @cached_property
    def main_paths(self) -> list[list[CallStats]]:
        """For each input, the calls that all of its signal passes, from the first layer on."""
        return [[c for c in self.calls if c.value in path] for path in self.flow.main_paths]

    @cached_property
    def main(self) -> set[Value]:
        return set().union(*self.flow.main_paths)

    @cached_property
    def judged_calls(self) -> list[CallStats]:
        """The calls before an output that is non-finite or dropped. What follows says nothing."""
        ends = [self.first_invalid, *(call for call in self.dropped_whole if call.output.peak == 0)]
        return self.calls[: min((call.place for call in ends if call), default=None)]

    @cached_property
    def dropped_whole(self) -> list[CallStats]:
        """Stochastic depth on the main path, where it happened to drop all of a small batch."""
        return [
            call
            for call in self.calls
            if call.all_zero and call.input.rms > 0 and call.value in self.main
            if "dropout" in call.layer.families and getattr(call.layer.node.value, "p", 0) != 1
        ]

    @cached_property
    def calls_of(self) -> dict[Node, list[CallStats]]:
        calls: dict[Node, list[CallStats]] = {}
        for call in self.calls:
            if call.function is None:
                calls.setdefault(call.layer.node, []).append(call)
        return calls

    def place(self, node: Node) -> int:
        """When a module, or the nearest observed one around a module or tensor, first returned."""
        holders = [holder for holder, _ in node.links] if node.kind != "module" else [node]
        for around in (holders, *([each] for each in node.ancestors())):
            if seen := [self.calls_of[each][0] for each in around if each in self.calls_of]:
                return min(call.place for call in seen)
        return len(self.calls)

    def place_after(self, value: Value) -> int:
        """The place of the first call that returned once `value` was computed."""
        return bisect.bisect_left(self._newest_values, value.index)

    @cached_property
    def _newest_values(self) -> list[int]:
        indices = (call.value.index if call.value else -1 for call in self.calls)
        return list(accumulate(indices, max))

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


class Surveyor:
    """Runs a model on batches under verify's listeners, and leaves it as it was."""

    def __init__(self, tree: Tree, context: Context) -> None:
        self._tree, self._context, self._probing = tree, context, ExitStack()
        self._calls: dict[Key, CallStats] = {}
        self._exact: set[Key] = set()

    def run(self, options: VerifyOptions, key: str, batches: Iterable[Batch] = ()) -> Survey:
        """Without `batches`, it takes the context's."""
        tree, context = self._tree, self._context
        with self._probing:
            self._start_over()
            layers = Layers(tree)
            survey = self._survey = Survey(tree, layers, weights_of(tree), Flow(layers))
            batches = batches or context.batches(tree.root.value, options.batches, key)
            for batch in context.progress(batches, "verify", options.batches):
                self._add(batch, backward=options.backward and not survey.batches)
                if survey.first_invalid is not None:
                    break
            survey.calls = sorted(self._calls.values(), key=lambda call: call.place)
            for place, call in enumerate(survey.calls):
                call.place = place
            count_units(survey.calls)
        return survey

    def _start_over(self) -> None:
        self._probing.close()
        self._probing.enter_context(probing(self._tree, self._context))

    def _add(self, batch: Batch, backward: bool) -> None:
        survey = self._survey
        watch, output = self._forward(batch, self._exact, backward)
        if survey.anywhere(watch.needs_exact_pass):
            del output
            quick, self._exact = watch, self._exact | watch.needs_exact_pass
            self._start_over()  # the first try may have spoiled running statistics
            watch, output = self._forward(batch, None, backward)
            if survey.origin is None and quick.first_invalid:  # it did not happen again
                watch = quick
        self._merge(watch)
        if survey.batches == 1:
            survey.flow, survey.first_calls, survey.batch = watch.flow, set(self._calls), batch
        survey.constant_input = survey.constant_input and _is_constant(batch)
        if survey.padded is None and _is_padded(batch):
            survey.padded = batch
        invalid = watch.first_invalid
        if survey.origin is not None:
            negative = survey.origin.what == "-inf"
            shown = (c for c in watch.calls if c.invalid or (negative and c.all_outputs.non_finite))
            invalid = next(shown, invalid or watch.calls[-1])
        if invalid is not None:
            survey.first_invalid = self._calls[invalid.key]
        elif backward:
            half = any(call.dtype == torch.float16 for call in watch.calls)
            survey.prediction, losses = prediction_of(output), survey.losses
            survey.backward = run_backward(survey.tree, output, batch, self._context, half, losses)
            if survey.is_sharded and survey.backward and survey.backward.failure:
                self._start_over()  # FSDP is still amid that backward

    def _forward(self, batch: Batch, exact: set[Key] | None, grad: bool) -> tuple[Watch, object]:
        """Watch one forward. With None for `exact`, also look for the origin of any NaN or inf."""
        survey, model = self._survey, self._survey.tree.root.value
        reseed(derive_seed(self._context.seed, "verify", survey.batches))
        flow, copy = Flow(survey.layers), batch.to()
        origins = Origins(survey.tree, survey.layers, flow)
        watch = Watch(survey.layers, flow, exact)
        listeners: list[Listener] = [flow, origins, watch] if exact is None else [flow, watch]
        if not survey.batches and any(map(_has_unknown_fans, survey.weights)):
            listeners.append(Uses(survey.tree, survey.uses))
        if grad and not survey.batches:
            survey.losses = Losses()
            listeners.append(survey.losses)
        splits = Splits(survey.tree, watch, origins)
        listeners += [splits] if survey.is_sharded else []
        grad = grad or survey.needs_grad
        try:
            with one_pass(), _grad_mode(grad), self._context.autocast(), trace(model, *listeners):
                output = copy.run(model)
        except RecipeError as error:
            # A forward may take gradients itself, as a physics-informed network's does.
            if grad or not lacked_a_graph(error.__cause__):
                traced = origins if exact is None else None
                watch.finish()
                splits.join()
                return self._up_to_failure(error, batch, watch, traced), None
            survey.needs_grad = True
            if survey.is_sharded:  # FSDP is still amid that forward
                self._start_over()
            return self._forward(batch, exact, grad)
        watch.finish()
        splits.join()
        survey.origin = origins.fault
        return watch, output

    def _up_to_failure(
        self, error: RecipeError, batch: Batch, watch: Watch, origins: Origins | None
    ) -> Watch:
        """A forward may assert that no value is NaN. Then the NaN is to blame, not the batch."""
        if origins is None:
            self._start_over()
            watch, _ = self._forward(batch, None, False)
        else:
            self._survey.origin = origins.fault or origins.at_failure
        if (origin := self._survey.origin) is None:
            raise error
        if not watch.calls:  # no layer has returned, so the forward that raised stands in
            call = CallStats(self._survey.layers[id(origin.node.value)], 0, "forward", None, None)
            call.sample = torch.tensor([math.nan], device="cpu")
            watch.calls.append(call)
        return watch

    def _merge(self, watch: Watch) -> None:
        self._survey.batches += 1
        for place, call in enumerate(watch.calls):
            call.place = place
            if (kept := self._calls.setdefault(call.key, call)) is not call:
                kept.merge(call)
            # A range may follow the data, as an observer's does: it is read after each batch.
            if call.function is None and (now := output_range(call.layer.node.value)):
                before = kept.range or now
                kept.range = min(before[0], now[0]), max(before[1], now[1])


@contextmanager
def probing(tree: Tree, context: Context) -> Iterator[None]:
    """A probe on training's device and dtype, which DDP does not notice."""
    # A parameter that changes its dtype or device, even for a moment, loses DDP's hook.
    is_placed = context.placed or holds_shards(tree)
    device, dtype = (None, None) if is_placed else (context.device, context.dtype)
    with (
        torch.inference_mode(False),
        probe(tree.root.value, device=device, dtype=dtype, stay_lazy=True),
        unseen_by_ddp(tree),
    ):
        yield


def unseen_by_ddp(tree: Tree) -> AbstractContextManager[None]:
    """FSDP reduces gradients during the backward, and so needs torch's own."""
    return nullcontext() if uses_fsdp(tree) else hidden_from_ddp(n.value for n in tree.parameters)


def prediction_of(output: Any) -> Tensor | None:
    """An output's `logits`, or else its first float tensor that is no scalar."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    for each in tensors_in((named, output)):
        if each.ndim and each.is_floating_point():
            whole = held(joined(each.detach()))
            is_plain = has_values(whole) and not whole.is_nested and whole.layout == torch.strided
            return whole if is_plain and whole.numel() else None
    return None


def _is_padded(batch: Batch) -> bool:
    mask = batch.kwargs.get("attention_mask")
    return isinstance(mask, Tensor) and mask.ndim == 2 and has_values(mask) and not mask.all()


def is_matrix_name(name: str) -> bool:
    """A Linear's or an RNN's weight, or a module's own: fused projections, stacked experts."""
    named = name.startswith("weight") or name.endswith(("weight", "proj"))
    return named and not name.endswith(("_g", "_v", "_orig")) and "bias" not in name


def _has_unknown_fans(tensor: Node) -> bool:
    shape = tuple(tensor.value.shape)
    links = [(layer.value, name) for layer, name in tensor.links if is_matrix_name(name)]
    return tensor.kind == "parameter" and not all(is_certain(*link, shape) for link in links)


def weights_of(tree: Tree) -> dict[Node, Moments]:
    shaped = (node for node in tree.tensors if node.registered and not is_lazy(node.value))
    floats = [node for node in shaped if node.value.is_floating_point()]
    measured = zip(floats, measure(node.value for node in floats), strict=True)
    return {node: seen for node, seen in measured if seen.count or seen.non_finite}


@contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    with torch.set_grad_enabled(enabled), warnings.catch_warnings():
        if not enabled:  # reentrant checkpointing would complain of what we chose
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        yield


def _is_constant(batch: Batch) -> bool:
    tensors = [each for each in batch.tensors() if has_values(each) and each.numel() > 1]
    plain = [each for each in tensors if each.layout == torch.strided and not each.is_nested]
    varies = [(each != each[(0,) * each.ndim]).any() for each in plain]
    return len(plain) == len(tensors) > 0 and not any(numbers(varies))
