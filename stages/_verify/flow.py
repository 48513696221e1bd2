"""Which values of one forward come from which: the main path, and what can cut it."""

import dataclasses
import weakref
from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.distributions import Distribution

from trainprep._compat.torch import base_of
from trainprep.core._walk import Node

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
_ATOMS = frozenset({int, float, bool, str, type(None)})


def tensors_in(data: Any, depth: int = 8) -> list[Tensor]:
    """The tensors in nested tuples, lists, mappings, dataclasses and distributions, in order."""
    if isinstance(data, Tensor):
        return [data]
    items: Iterable[Any]
    if isinstance(data, (tuple, list)):
        items = data
    elif isinstance(data, Mapping):
        items = data.values()
    elif isinstance(data, (SimpleNamespace, Distribution)):
        items = vars(data).values()
    elif dataclasses.is_dataclass(type(data)):
        items = [getattr(data, field.name, None) for field in dataclasses.fields(data)]
    else:
        return []
    inner = (item for item in items if depth and type(item) not in _ATOMS)
    return [tensor for item in inner for tensor in tensors_in(item, depth - 1)]


def operands_of(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors whose values an operation reads. `zeros_like` and `type_as` read a shape."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    return tensors_in(args[:1] if name == "to" or name.endswith("_as") else (args, kwargs))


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

    __slots__ = ("axis", "depth", "index", "layer", "parents", "product", "source", "units")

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


def unit_axis(tensor: Tensor, value: Value | None) -> int:
    """The axis of channels or features: 1 or -1, as the last layer before `value` laid them out."""
    guess = 1 if tensor.ndim > 3 else -1
    if value is None or tensor.ndim < 3:
        return guess
    axis = value.axis or guess
    moved = tensor.shape[axis] != value.units and tensor.shape[-axis] == value.units
    return -axis if moved else axis


class Flow:
    """The graph of one forward. It holds no tensor."""

    def __init__(self, inputs: Iterable[Tensor], hidden_inputs: bool = False) -> None:
        self.values: list[Value] = []
        #: By a parameter's id, the values that it, or something made of it, went into.
        self.uses: dict[int, list[Value]] = {}
        self._signal, self._learned = Tags[Value](), Tags[frozenset[int]]()
        self._sources: dict[Value, None] = {}
        for tensor in inputs:
            self._signal.set(tensor, self._new([]))
        self._blind, self._hidden_inputs = not self.values, hidden_inputs

    def enter(self, tensor: Tensor) -> None:
        """Note a module's first argument. It may be an input that came in some other object."""
        if self._blind or (self._hidden_inputs and tensor.is_floating_point()):
            learned = isinstance(tensor, nn.Parameter) or self._learned.get(tensor)
            if not learned and self.of(tensor) is None:
                self._signal.set(tensor, self._new([]))

    def of(self, tensor: Tensor) -> Value | None:
        return self._signal.get(tensor)

    def _new(self, parents: list[Value], product: bool = False) -> Value:
        self.values.append(Value(len(self.values), parents, product))
        return self.values[-1]

    def record(self, name: str, operands: list[Tensor], results: list[Tensor], at: Node) -> None:
        """Note that the operation `name`, in the forward of `at`, made `results`."""
        kind, parents, signal = name.strip("_"), [], False
        learned: frozenset[int] = frozenset()
        for tensor in operands:
            if (parent := self._signal.get(tensor)) is not None:
                signal = True
                # Indices and masks steer the signal but do not carry it.
                if tensor.is_floating_point() or tensor.is_complex():
                    parents.append(parent)
            elif isinstance(tensor, nn.Parameter):
                learned |= {id(tensor)}
            else:
                learned |= self._learned.get(tensor) or frozenset()
        if not signal:
            for tensor in results if learned else ():
                self._learned.set(tensor, learned)
            return
        value = self._new(parents, kind in _PRODUCTS)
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

    def bridge(self, inputs: list[Value], result: Tensor, at: Node) -> Value:
        """Link a module's output to its inputs, where no operation was seen (TorchScript)."""
        value = self._new(inputs)
        self._through_layer(value, "", result, at)
        self._signal.set(result, value)
        return value

    def _through_layer(self, value: Value, kind: str, result: Tensor, at: Node) -> None:
        value.depth, value.layer = value.depth + 1, at
        self._sources[value.source] = None
        axis = 1 if kind in _CHANNELS_FIRST else -1 if kind in _LAYERS or kind in _MATMULS else 0
        if axis and result.ndim > 1 and not result.is_nested:
            value.axis, value.units = axis, result.shape[axis]

    def _write_through(self, view: Tensor, value: Value) -> None:
        if (base := base_of(view)) is not None:
            before = self._signal.get(base)
            self._signal.set(base, self._new([value] if before is None else [before, value]))

    def end(self, output: Any) -> Value | None:
        """The deepest of the model's outputs, which is the one that the main path leads to."""
        ends = [value for value in map(self.of, tensors_in(output)) if value and value.parents]
        return max(ends or reversed(self.values), key=lambda value: value.depth, default=None)

    def main_paths(self, end: Value) -> list[set[Value]]:
        """For each input that feeds layers, the values that all of its signal to `end` passes."""
        needed = {end}
        for value in reversed(self.values):
            if value in needed:
                needed.update(value.parents)
        paths = []
        for source in needed.intersection(self._sources):
            reached, path, leap = self._reached(source, ()), set(), end.index
            for value in reversed(self.values):
                if value in needed and value in reached:
                    if value.index <= leap:  # no edge leaps over it
                        path.add(value)
                    leap = min([leap, *(p.index for p in value.parents if p in reached)])
            paths.append((source.index, path))
        return [path for _, path in sorted(paths, key=lambda entry: entry[0])]

    def cuts_off(self, value: Value, zeros: Collection[Value], end: Value) -> bool:
        """Whether the signal that runs through `value` no longer gets to `end`, given `zeros`."""
        return end in self._reached(value, ()) and end not in self._reached(value.source, zeros)

    def _reached(self, source: Value, zeros: Collection[Value]) -> set[Value]:
        reached, zero = {source}, set(zeros)
        for value in self.values[source.index + 1 :]:
            vanished = [parent in zero for parent in value.parents]
            if value.product and any(vanished):
                zero.add(value)
            elif value not in zero and not reached.isdisjoint(value.parents):
                reached.add(value)
        return reached
