"""The listener that builds a forward's graph: the main path, and what can cut the signal off."""

import inspect
import weakref
from collections.abc import Collection
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from trainprep._compat.torch import base_of, in_autograd_function, unobserved
from trainprep.core._trace.sharded import stands_for
from trainprep.core._trace.tracer import FunctionCall, Listener, ModuleCall
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node
from trainprep.stages._verify.layers import Layers

T = TypeVar("T")

_CHANNELS_FIRST = frozenset(
    {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
    | {"batch_norm", "group_norm", "instance_norm"}
)
_FEATURES_LAST = frozenset(
    {"linear", "bilinear", "embedding", "embedding_bag", "layer_norm", "rms_norm"}
    | {"lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"}
)
_LAYERS = _CHANNELS_FIRST | _FEATURES_LAST
_MATMULS = frozenset({"matmul", "rmatmul", "mm", "bmm", "addmm"})
_PRODUCTS = frozenset({"mul", "rmul", "imul", "multiply", "einsum"}) | (_MATMULS - {"addmm"})
# A parameter that only joins the signal, such as a class token, makes no layer.
_JOINS = frozenset({"add", "radd", "iadd", "sub", "cat", "concat", "where", "masked_fill"})
_REORDERS = frozenset({"permute", "transpose", "movedim", "swapaxes"})
_MASKS = frozenset({"masked_fill", "where", "scatter"})
_LOTS = frozenset({"rand", "uniform", "bernoulli", "randint"})


def operands_of(call: FunctionCall) -> list[Tensor]:
    """The tensors whose values a function reads. `zeros_like` and `type_as` read a shape."""
    name = call.name
    if name.endswith("_like") or name.startswith("new_"):
        return []
    if name == "to" or name.endswith("_as"):
        return tensors_in(call.args[:1])
    return tensors_in((*call.args, *call.kwargs.values()))


def results_of(call: FunctionCall) -> list[Tensor]:
    """The tensors that a function wrote."""
    output = call.args[0] if call.name == "__setitem__" else call.output
    has_tensors = isinstance(output, (Tensor, tuple, list)) and not isinstance(output, torch.Size)
    return tensors_in(output) if has_tensors else []


def _named_arguments(call: ModuleCall) -> list[tuple[str, Any]]:
    try:
        names = list(inspect.signature(call.module.forward).parameters)
    except (TypeError, ValueError):  # a scripted forward
        names = []
    names += [str(index) for index in range(len(names), len(call.args))]
    return [*zip(names, call.args, strict=False), *call.kwargs.items()]


class Tags(Generic[T]):
    """Notes on tensors, which do not keep the tensors alive."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def get(self, tensor: Tensor) -> T | None:
        entry = self._by_id.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def set(self, tensor: Tensor, tag: T) -> None:
        self._by_id[id(tensor)] = (weakref.ref(tensor), tag)


class Value:
    """The result of one operation that depends on the model's input."""

    def __init__(self, index: int, parents: list["Value"], product: bool = False) -> None:
        self.index, self.parents = index, parents
        #: Whether it is zero where any one parent is.
        self.product = product
        deepest = max(parents, key=lambda parent: parent.depth, default=None)
        #: The most layers with weights on any way from the input to here.
        self.depth: int = deepest.depth if deepest else 0
        #: Where that way starts, and its last layer with weights.
        self.source: Value = deepest.source if deepest else self
        self.layer: Node | None = deepest.layer if deepest else None
        self.axis: int = deepest.axis if deepest else 0
        self.units: int = deepest.units if deepest else 0
        #: The operation's name, without underscores.
        self.kind = ""
        #: Whether its own values chose which of them are masked, as a router's top scores do.
        self.selected = False
        #: In a reentrant checkpoint, whether autograd will come back to it. None outside of one.
        self.tracked: bool | None = None
        #: Whether it was computed under `no_grad`, and whether of no rows at all.
        self.without_grad = self.empty = False

    @property
    def has_weights(self) -> bool:
        """Whether the operation is a layer with weights."""
        return self.depth > max((parent.depth for parent in self.parents), default=0)


def unit_axis(tensor: Tensor, value: Value | None) -> int:
    """The axis of channels or features: 1 or -1, as the last layer before `value` laid them out."""
    guess = 1 if tensor.ndim > 3 else -1
    if value is None or tensor.ndim < 3:
        return guess
    axis = value.axis or guess
    moved = tensor.shape[axis] != value.units and tensor.shape[-axis] == value.units
    return -axis if moved else axis


class Flow(Listener):
    """The graph of one forward. It holds no tensor."""

    def __init__(self, layers: Layers) -> None:
        self.values: list[Value] = []
        #: By a parameter's id, the values that it, or something made of it, went into.
        self.uses: dict[int, list[Value]] = {}
        #: The forward's argument that each input came in.
        self.input_names: dict[Value | None, str] = {}
        #: The deepest of the model's outputs, which is the one that the main path leads to.
        self.end: Value | None = None
        #: The layers whose forward uses indices or masks that weights decided, as a router's.
        self.routes: set[Node] = set()
        #: The layers whose forward draws a single random number, as for LayerDrop.
        self.draws_lots: set[Node] = set()
        self._layers = layers
        self._signal, self._learned = Tags[Value](), Tags[frozenset[int]]()
        self._sources: set[Value] = set()
        self._found_no_input = self._is_fed = False

    def enter_module(self, call: ModuleCall) -> None:
        if call.parent is None:
            for name, argument in _named_arguments(call):
                for tensor in tensors_in(argument):
                    self._signal.set(tensor, value := self._new([]))
                    self.input_names[value] = name
            self._found_no_input, self._is_fed = not self.values, "feed" in call.kwargs

    def enter_forward(self, call: ModuleCall) -> None:
        """Inputs that the model's arguments do not show, as a cut's drawn feeds, turn up here."""
        if not (self._found_no_input or self._is_fed) or self._layers.of(call) is None:
            return
        for tensor in tensors_in((call.args, call.kwargs))[:1]:
            known = isinstance(tensor, nn.Parameter) or self._learned.get(tensor) or self.of(tensor)
            if not known and (self._found_no_input or tensor.is_floating_point()):
                self._signal.set(tensor, self._new([]))

    def leave_module(self, call: ModuleCall) -> None:
        # TorchScript shows no operation, so each of its outputs is linked to all of its inputs.
        if isinstance(call.module, torch.jit.ScriptModule) and (layer := self._layers.of(call)):
            inputs = list(filter(None, map(self.of, tensors_in((call.args, call.kwargs)))))
            for result in tensors_in(call.output):
                if inputs:
                    self._signal.set(result, value := self._new(inputs))
                    self._through_layer(value, "", result, layer.node)
        if call.parent is None:
            ends = [end for end in map(self.of, tensors_in(call.output)) if end and end.parents]
            self.end = max(ends or reversed(self.values), key=lambda end: end.depth, default=None)

    def leave_function(self, call: FunctionCall) -> None:
        if results := results_of(call):
            layer, _ = self._layers.around(call)
            with unobserved():
                self._record(call.name, operands_of(call), results, layer.node)

    def of(self, tensor: Tensor) -> Value | None:
        return self._signal.get(tensor)

    def _new(self, parents: list[Value], product: bool = False) -> Value:
        self.values.append(Value(len(self.values), parents, product))
        return self.values[-1]

    def _record(self, name: str, operands: list[Tensor], results: list[Tensor], at: Node) -> None:
        """Note that the operation `name`, in the forward of `at`, made `results`."""
        kind, parents, signal, steered = name.strip("_"), [], False, False
        learned: frozenset[int] = frozenset()
        for tensor in operands:
            if (parent := self._signal.get(tensor)) is not None:
                signal = True
                # Indices and masks steer the signal but do not carry it.
                if tensor.is_floating_point() or tensor.is_complex():
                    parents.append(parent)
                else:
                    steered |= parent.depth > 0
            elif isinstance(tensor, nn.Parameter):
                learned |= {id(stands_for(tensor))}
            else:
                learned |= self._learned.get(tensor) or frozenset()
        if not signal:
            if kind in _LOTS and results[0].numel() == 1:
                self.draws_lots.add(at)
            if learned:
                for tensor in results:
                    self._learned.set(tensor, learned)
            return
        value = self._new(parents, kind in _PRODUCTS)
        value.kind = kind
        if in_autograd_function():
            self._note_in_checkpoint(value, operands)
        if steered:
            self.routes.add(at)
            value.selected = kind in _MASKS
        elif len(parents) == 1 and not learned:
            value.selected = parents[0].selected
        if learned:
            value.without_grad, value.empty = not torch.is_grad_enabled(), not results[0].numel()
        for parameter in learned:
            self.uses.setdefault(parameter, []).append(value)
        if kind in _LAYERS or (learned and kind not in _JOINS):
            self._through_layer(value, kind, results[0], at)
        elif kind in _REORDERS and results[0].shape != operands[0].shape:
            value.axis = -value.axis
        for tensor in results:
            self._signal.set(tensor, value)
        if name.endswith("_") and operands and results[0] is operands[0]:
            self._write_through(results[0], value)

    def _note_in_checkpoint(self, value: Value, operands: list[Tensor]) -> None:
        """Autograd enters a reentrant checkpoint only if an argument requires a gradient."""
        signals = [(each, given) for each in operands if (given := self._signal.get(each))]
        value.tracked = any(each.requires_grad or given.tracked for each, given in signals)

    def _through_layer(self, value: Value, kind: str, result: Tensor, at: Node) -> None:
        value.depth, value.layer = value.depth + 1, at
        self._sources.add(value.source)
        axis = 1 if kind in _CHANNELS_FIRST else -1 if kind in _LAYERS or kind in _MATMULS else 0
        if axis and result.ndim > 1 and not result.is_nested:
            value.axis, value.units = axis, result.shape[axis]

    def _write_through(self, view: Tensor, value: Value) -> None:
        if (base := base_of(view)) is not None:
            before = self._signal.get(base)
            self._signal.set(base, self._new([value] if before is None else [before, value]))

    @cached_property
    def main_paths(self) -> list[set[Value]]:
        """For each input, the values from its first layer on that all of its signal passes."""
        if (end := self.end) is None:
            return []
        needed = {end}
        for value in reversed(self.values):
            if value in needed:
                needed.update(value.parents)
        paths = []
        for source in sorted(needed & self._sources, key=lambda value: value.index):
            reached, path, leap = self.reached(source), set(), end.index
            for value in reversed(self.values):
                if value in needed and value in reached:
                    if value.index <= leap:  # no edge leaps over it
                        path.add(value)
                    leap = min([leap, *(p.index for p in value.parents if p in reached)])
            paths.append({value for value in path if value.depth})
        return paths

    def made_of(self, start: Value) -> set[Value]:
        """The values that are computed from `start` alone, without further weights."""
        made = {start}
        for value in self.values[start.index + 1 :]:
            if value.parents and made.issuperset(value.parents) and not value.has_weights:
                made.add(value)
        return made

    def cuts_off(self, value: Value, zeros: Collection[Value]) -> bool:
        """Whether the signal that runs through `value` no longer gets to `end`, given `zeros`."""
        before, after = self.reached(value), self.reached(value.source, zeros)
        return self.end in before and self.end not in after

    def reached(self, source: Value, zeros: Collection[Value] = ()) -> set[Value]:
        reached, zero = {source}, set(zeros)
        for value in self.values[source.index + 1 :]:
            vanished = [parent in zero for parent in value.parents]
            if value.product and any(vanished):
                zero.add(value)
            elif value not in zero and not reached.isdisjoint(value.parents):
                reached.add(value)
        return reached
