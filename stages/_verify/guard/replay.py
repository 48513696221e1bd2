"""Running a batch again under the tracer, without a trace on the model or on training."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainprep._compat.torch import unobserved
from trainprep._protocol.monitor import REFUSALS, Loop
from trainprep.core._finite import fetched, non_finite, squared_norms
from trainprep.core._lockstep import one_pass
from trainprep.core._random import set_random_state
from trainprep.core._shards import is_dtensor
from trainprep.core._trace.probe import probe
from trainprep.core._trace.tracer import FunctionCall, Listener, ModuleCall, trace
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.calls import Key, count_units
from trainprep.stages._verify.flow import Flow, results_of
from trainprep.stages._verify.guard.holdings import kept_holdings
from trainprep.stages._verify.guard.samples import Sample, copy_of
from trainprep.stages._verify.layers import Layers
from trainprep.stages._verify.origins import Origin, Origins
from trainprep.stages._verify.splits import Splits
from trainprep.stages._verify.statistics import measure
from trainprep.stages._verify.survey import Survey, unseen_by_ddp, weights_of
from trainprep.stages._verify.watch import Watch


class _BackwardOrigins(Listener):
    """Finds the first operation whose backward turns finite gradients into non-finite ones."""

    def __init__(self, layers: Layers) -> None:
        #: The layer, the operation's name, and what it gave.
        self.fault: tuple[Node, str, str] | None = None
        self._layers = layers
        self._seen: set[Any] = set()
        self.hooks: list[Any] = []

    def leave_function(self, call: FunctionCall) -> None:
        self._claim(results_of(call), self._layers.around(call)[0].node, call.name.strip("_"))

    def leave_module(self, call: ModuleCall) -> None:
        self._claim(tensors_in(call.output), call.node, None)

    @unobserved()
    def _claim(self, results: list[Tensor], layer: Node, name: str | None) -> None:
        """Watch the parts of the graph behind `results` that no earlier operation has made."""
        pending = [each.grad_fn for each in results]
        while pending:
            step: Any = pending.pop()
            if step is None or step in self._seen or hasattr(step, "variable"):  # a leaf's
                continue
            self._seen.add(step)
            is_custom = isinstance(step, torch.autograd.function.FunctionCtx)
            label = step.name() if name is None or is_custom else name
            self.hooks.append(step.register_hook(partial(self._after, layer, label)))
            pending += [before for before, _ in step.next_functions]

    def _after(self, layer: Node, name: str, made: Any, given: Any) -> None:
        if self.fault is None and (broken := non_finite(made)) and not non_finite(given):
            self.fault = layer, name, next(iter(broken.values()))

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self._seen.clear()


@dataclass
class Replayed:
    """What one more run of a batch showed."""

    survey: Survey
    losses: list[float] = field(default_factory=list)
    #: Where the first non-finite loss came from.
    loss_origin: Origin | None = None
    backward_fault: tuple[Node, str, str] | None = None
    #: The greatest norm that each parameter's gradient had; inf for one that was not finite.
    gradients: dict[Node, float] = field(default_factory=dict)
    needs_exact_pass: set[Key] = field(default_factory=set)
    #: Whether the step raised an error, after a value had become non-finite.
    has_raised: bool = False

    @property
    def has_origin(self) -> bool:
        """Whether it saw a value become non-finite. FSDP gives all ranks the gradients of one."""
        return bool(self.survey.origin or self.loss_origin or self.backward_fault)

    @property
    def ranges(self) -> dict[str, list[float]]:
        """Each layer's least and greatest output, over all of its calls."""
        ranges: dict[str, list[float]] = {}
        for node, calls in self.survey.calls_of.items():
            if seen := [call.all_outputs for call in calls if call.all_outputs.count]:
                ranges[node.path] = [min(m.low for m in seen), max(m.high for m in seen)]
        return ranges


@contextmanager
def rewound(loop: Loop, rewind: Callable[[], None]) -> Iterator[None]:
    """A block in which `rewind` has put the module back, and after which all is as before."""
    with (
        probe(loop.module, stay_lazy=True) as tree,
        kept_holdings(tree),
        unseen_by_ddp(tree),
    ):
        rewind()
        yield


def replay(loop: Loop, sample: Sample, exact: set[Key] | None) -> Replayed:
    """Call it inside `rewound`. With None for `exact`, also run the backward and find origins."""
    assert sample.arguments is not None
    tree = Tree(loop.network)
    layers = Layers(tree)
    flow = Flow(layers)
    watch, origins, behind = (
        Watch(layers, flow, exact),
        Origins(tree, layers, flow),
        _BackwardOrigins(layers),
    )
    result = Replayed(Survey(tree, layers, {}, flow, batches=1))

    parameters = [tree.find(node.value) or node for node in Tree(loop.module).parameters]

    @unobserved()
    def backward(loss: Tensor) -> None:
        if loss.requires_grad:
            loss.backward(torch.ones_like(loss), retain_graph=True)
        if exact is None:
            result.losses.append(float(loss.detach().mean()))
            result.loss_origin = result.loss_origin or origins.of(loss)
            _read_gradients(parameters, result.gradients)

    listeners = [flow, origins, watch, behind] if exact is None else [flow, watch]
    splits = Splits(tree, watch, origins)
    if result.survey.is_sharded:
        listeners.append(splits)
        result.survey.weights = weights_of(tree) if exact is None else {}
    arguments = copy_of(sample.arguments)
    set_random_state(sample.random)
    try:
        with (
            one_pass(),
            torch.enable_grad(),
            warnings.catch_warnings(),
            trace(loop.network, *listeners),
        ):
            warnings.simplefilter("ignore")  # the step itself has given them
            if (loss := loop.rehearse(arguments, backward)) is not None and exact is None:
                backward(loss)
    except REFUSALS:
        if origins.fault is None:
            raise
        result.has_raised = True
    finally:
        behind.close()
    if exact is None and not result.losses:  # the step may have called `backward` itself
        _read_gradients(parameters, result.gradients)
    watch.finish()
    splits.join()
    survey = result.survey
    survey.calls, survey.first_invalid, survey.origin = (
        watch.calls,
        watch.first_invalid,
        origins.fault,
    )
    for place, call in enumerate(survey.calls):
        call.place = place
    if survey.origin is not None and survey.first_invalid is None:  # a -inf that is no mask
        spoiled = (call for call in survey.calls if call.all_outputs.non_finite)
        survey.first_invalid = next(spoiled, survey.calls[-1])
    count_units(survey.calls)
    result.backward_fault, result.needs_exact_pass = behind.fault, watch.needs_exact_pass
    return result


def _read_gradients(parameters: list[Node], norms: dict[Node, float]) -> None:
    grads = {node: node.value.grad for node in parameters if node.value.grad is not None}
    if any(map(is_dtensor, grads.values())):
        whole = zip(grads, measure(grads.values()), strict=True)
        totals = {node: math.inf if seen.non_finite else seen.squares for node, seen in whole}
    else:
        squares = ((node, squared_norms([grad])) for node, grad in grads.items())
        totals = {node: sum(fetched(each)) for node, each in squares if each}
    for node, total in totals.items():
        norms[node] = max(norms.get(node, 0.0), math.inf if math.isnan(total) else math.sqrt(total))
