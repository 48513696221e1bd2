"""The listener that finds where a non-finite value came from. It reads every tensor: it is slow."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainprep._compat.torch import unobserved
from trainprep.core._trace.sharded import stands_for
from trainprep.core._trace.tracer import FunctionCall, Listener, ModuleCall
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.flow import Flow, Tags, operands_of, results_of
from trainprep.stages._verify.layers import Layers
from trainprep.stages._verify.statistics import dense

_LOGS = frozenset({"log", "log2", "log10", "log1p", "logit", "xlogy"})


@dataclass(frozen=True)
class Origin:
    """The first non-finite tensor on the way to some value."""

    kind: Literal["input", "tensor", "operation"]
    #: The input's name, the tensor's path, or the operation's name.
    name: str
    #: The module in whose forward it was made or first read, and which call of it that was.
    node: Node
    call: int
    dtype: torch.dtype
    #: "NaN", "inf" or "-inf".
    what: str
    #: A -inf that may be meant: it is a fault only once it turns into something else.
    mask: bool = False
    #: The last layer with weights before the operation, and its operands' greatest magnitude.
    after: Node | None = None
    peak: float = 0.0
    #: Whether the operation made it out of a mask.
    from_mask: bool = False
    #: How many values the forward had computed by then.
    step: int = 0


def _non_finite(tensor: Tensor) -> str | None:
    values = dense(tensor) if tensor.is_floating_point() or tensor.is_complex() else None
    if values is None:
        return None
    low, high = (float(end) for end in values.aminmax())
    if math.isnan(high):
        return "NaN"
    return "inf" if high == math.inf else "-inf" if low == -math.inf else None


@dataclass(frozen=True)
class _Operands:
    """What an operation was given, read before it could overwrite any of it."""

    origins: list[Origin]
    #: Whether a -inf in the result would be a mask.
    masking: bool
    weighted: bool
    peak: float
    #: The last layer with weights before them.
    after: Node | None


class Origins(Listener):
    """Follows non-finite values through a forward. `fault` is the first that a module returned."""

    def __init__(self, tree: Tree, layers: Layers, flow: Flow) -> None:
        self.fault: Origin | None = None
        #: What the forward that raised had been reading, as an assertion against NaN does.
        self.at_failure: Origin | None = None
        self._last_read: tuple[ModuleCall | None, Origin] | None = None
        self._tree, self._layers, self._flow = tree, layers, flow
        self._origins = Tags[Origin]()
        self._open: dict[ModuleCall | FunctionCall, _Operands] = {}

    def enter_forward(self, call: ModuleCall) -> None:
        if (layer := self._layers.of(call)) is not None:
            tensors = tensors_in((call.args, call.kwargs))
            self._open[call] = self._operands(tensors, (), layer.node, call.number)

    def enter_function(self, call: FunctionCall) -> None:
        if call.name != "__get__" and "empty" not in call.name:
            layer, number = self._layers.around(call)
            others = (*call.args, *call.kwargs.values())
            given = self._open[call] = self._operands(operands_of(call), others, layer.node, number)
            if faulty := next((each for each in given.origins if not each.mask), None):
                self._last_read = call.parent, faulty

    @unobserved()
    def leave_function(self, call: FunctionCall) -> None:
        """Give each non-finite result its origin: an operand's, or else this function."""
        if (given := self._open.pop(call, None)) is None:
            return
        (layer, number), name = self._layers.around(call), call.name.strip("_")
        for tensor in results_of(call):
            if (what := _non_finite(tensor)) is not None:
                new = Origin("operation", name, layer.node, number, tensor.dtype, what)
                new = replace(new, after=given.after, peak=given.peak, step=len(self._flow.values))
                self._origins.set(tensor, _inherited(given, new))

    @unobserved()
    def leave_module(self, call: ModuleCall) -> None:
        if (given := self._open.pop(call, None)) is None:
            return
        node = self._tree.node_of(call.module)
        if not call.returned and self._last_read and self._last_read[0] is call:
            self.at_failure = self._last_read[1]
        for tensor in tensors_in(call.output):
            if self.fault or (origin := self._origin(tensor, node, call.number)) is None:
                continue
            if origin.kind == "operation" and not origin.name:  # made where no listener can see
                origin = _inherited(given, origin)
                self._origins.set(tensor, origin)
            logarithm = node is self._tree.root and origin.name in _LOGS
            if not origin.mask or logarithm or (tensor.ndim and bool((tensor == -math.inf).all())):
                self.fault = origin

    @unobserved()
    def of(self, tensor: Tensor) -> Origin | None:
        """Where a tensor that was made outside any layer, such as a loss, became non-finite."""
        return self._origin(tensor, self._tree.root, 0)

    def _origin(self, tensor: Tensor, node: Node, call: int) -> Origin | None:
        if (what := _non_finite(tensor)) is None:
            return None
        if (known := self._origins.get(tensor)) is not None:
            return known
        found = Origin("operation", "", node, call, tensor.dtype, what, mask=what == "-inf")
        found = replace(found, step=len(self._flow.values))
        if (name := self._flow.input_names.get(self._flow.of(tensor))) is not None:
            return replace(found, kind="input", name=name)
        held = self._tree.find(stands_for(tensor))
        return found if held is None else replace(found, kind="tensor", name=held.path)

    @unobserved()
    def _operands(self, tensors: list[Tensor], others: Any, node: Node, call: int) -> _Operands:
        floats = [v for t in tensors if t.is_floating_point() and (v := dense(t)) is not None]
        infinite = any(isinstance(each, float) and math.isinf(each) for each in others)
        lowest = any(float(each.amin()) == torch.finfo(each.dtype).min for each in floats)
        return _Operands(
            origins=[found for each in tensors if (found := self._origin(each, node, call))],
            masking=infinite or lowest or not tensors,
            weighted=any(isinstance(each, nn.Parameter) for each in tensors),
            peak=max((float(v.nan_to_num(0, 0, 0).abs().amax()) for v in floats), default=0.0),
            after=next((value.layer for value in map(self._flow.of, tensors) if value), None),
        )


def _inherited(given: _Operands, new: Origin) -> Origin:
    if faulty := [origin for origin in given.origins if not origin.mask]:
        return faulty[0]
    if new.what == "-inf":
        mask = given.masking or new.name in _LOGS or "log_softmax" in new.name
        return given.origins[0] if given.origins else replace(new, mask=mask)
    if not given.origins:
        return new
    first = given.origins[0]
    attends = "attention" in new.name or "softmax" in new.name
    if not attends and (given.weighted or first.name in _LOGS):  # that -inf was no mask
        return replace(first, mask=False)
    return replace(new, from_mask=True)
