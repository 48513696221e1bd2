"""Which activation consumes each weight's output, found by watching one forward."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainprep.core._layers.activations import Activation, function_activation, traits_of
from trainprep.core._layers.curves import module_activation
from trainprep.core._trace.tracer import FunctionCall, Listener, ModuleCall, trace
from trainprep.core._values import tensors_in
from trainprep.core._walk import Tree
from trainprep.stages._init.formulas import Formulas

#: Functions that apply a weight, and its position among their arguments; None is any position.
_LAYERS: dict[str, int | None] = {
    "linear": 1,
    **{f"conv{kind}{n}d": 1 for kind in ("", "_transpose") for n in (1, 2, 3)},
    **dict.fromkeys(("convolution", "embedding", "embedding_bag"), 1),
    **dict.fromkeys(("matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "baddbmm", "addbmm")),
    **dict.fromkeys(("einsum", "tensordot", "bilinear", "deform_conv2d")),
    **dict.fromkeys(("grouped_mm", "grouped_mm_fallback")),
    "multi_head_attention_forward": 11,
}
#: Functions, besides the softmaxes, whose result is neither a layer's output nor an activation's.
_ENDS = frozenset(
    {"scaled_dot_product_attention", "cross_entropy"}
    | {"lstm", "gru", "rnn_tanh", "rnn_relu"}
    | {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}
    | {"exp", "log", "sin", "cos", "erf", "abs", "pow", "square", "sqrt", "rsqrt"}
    | {"var", "std", "norm", "linalg_norm", "linalg_vector_norm"}
)
#: Functions that take only a shape or a dtype from their other tensors.
_FIRST_ONLY = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as", "getitem"})


class Consumer(NamedTuple):
    activation: Activation
    #: The path of the tensor that holds a PReLU's slope.
    slope_path: str | None = None


class Consumers:
    """What forwards have shown so far, by the path of the weight."""

    def __init__(self) -> None:
        #: The first activation that each weight's output reached.
        self.found: dict[str, Consumer] = {}
        #: What a formula in a forward makes of a weight's output; None if that cannot be known.
        self.formulas: dict[str, Activation | None] = {}
        #: The weights that took part in a forward which ran to its end.
        self.used: set[str] = set()

    @contextmanager
    def watching(self, model: nn.Module, weights: Collection[str]) -> Iterator[None]:
        """Follow the outputs of the weights at these paths through the block's forward.

        Enter it inside `probe` or `fake_forward`. It reads no tensor's values.
        """
        marker = _Marker(Tree(model), weights, self.found)
        formulas = Formulas(marker.unconsumed, _LAYERS.__contains__, self.formulas)
        with trace(model, formulas, marker), torch.no_grad():
            yield
        self.used |= marker.used


class _Gate(NamedTuple):
    """Marks an activation's result, to know a SiLU that is written as `x * sigmoid(x)`."""

    #: The id of the tensor that an activation's result was computed from.
    source: int
    #: The id of the tensor that the source is a multiple of.
    base: int | None
    #: The weights for which it was the first activation.
    consumed: frozenset[str]


class _Marks(NamedTuple):
    #: The weights that the tensor is, or is a slice, cast or rescaling of.
    weights: frozenset[str] = frozenset()
    #: The weights whose output it carries, with no activation since.
    outputs: frozenset[str] = frozenset()
    gate: _Gate | None = None
    #: The id of the tensor that this one is a multiple of.
    multiple_of: int | None = None


_UNMARKED = _Marks()


class _Marker(Listener):
    """Passes marks from arguments to results. Any function not listed above lets them through."""

    def __init__(self, tree: Tree, weights: Collection[str], found: dict[str, Consumer]) -> None:
        self.tree, self.found = tree, found
        self.used: set[str] = set()
        self.marks = WeakIdKeyDictionary()
        for path in weights:
            self.marks[tree[path].value] = _Marks(weights=frozenset([path]))

    def leave_function(self, call: FunctionCall) -> None:
        name = call.name.partition(".")[0].strip("_")
        if results := _floats(call.args[0] if name == "setitem" else call.output):
            marks = self._marks_after(name, call)
            for tensor in results[:1] if name in _LAYERS else results:
                self.marks[tensor] = marks

    def enter_forward(self, call: ModuleCall) -> None:
        """An activation module counts as a whole, whatever functions it is written with."""
        activation = module_activation(call.module)
        if activation and not (activation.traits.normalises or activation.traits.self_gated):
            self._consume(_floats(call.args[:1]), activation, getattr(call.module, "weight", None))

    def leave_module(self, call: ModuleCall) -> None:
        if module_activation(call.module):
            for tensor in _floats(call.output):
                self.marks[tensor] = _Marks(gate=self._of(tensor).gate)

    def unconsumed(self, tensor: Tensor) -> frozenset[str]:
        """The weights whose output the tensor carries, and which have no activation yet."""
        return frozenset(path for path in self._of(tensor).outputs if path not in self.found)

    def _of(self, tensor: Tensor) -> _Marks:
        marks: _Marks = self.marks.get(tensor, _UNMARKED)
        return marks

    def _marks_after(self, name: str, call: FunctionCall) -> _Marks:
        args, kwargs = call.args, call.kwargs
        given = _floats(args[:1] if name in _FIRST_ONLY else (args, kwargs))
        if name.endswith("_like") or name.startswith("new_"):
            return _UNMARKED
        if name == "detach":  # what follows, such as matching boxes, is no part of the network
            return _Marks(self._of(args[0]).weights)
        if name in _LAYERS or name in _ENDS or traits_of(name).normalises:
            self.used.update(*(self._of(tensor).weights for tensor in given))
            return self._applied(name, args, kwargs, given) if name in _LAYERS else _UNMARKED
        activation = function_activation(call.function, args, kwargs)
        activation = activation or _clamp_at_zero(name, args, kwargs)
        if activation is not None and given:
            consumed = self._consume(given[:1], activation, given[-1])
            return _Marks(gate=_Gate(id(given[0]), self._of(given[0]).multiple_of, consumed))
        if name in ("mul", "rmul", "imul", "multiply"):
            if len(given) == 1 and given[0] is not call.output:
                marks = self._of(given[0])
                return _Marks(marks.weights, marks.outputs, multiple_of=id(given[0]))
            if self._is_self_gated(given):
                return _UNMARKED
        return self._merged(given)

    def _merged(self, given: list[Tensor]) -> _Marks:
        marks = [self._of(tensor) for tensor in given]
        outputs = frozenset().union(*(each.outputs for each in marks))
        weights = frozenset().union(*(each.weights for each in marks))
        if outputs and weights:  # such as a table of positions, added to the signal
            self.used |= weights
            return _Marks(outputs=outputs | weights)
        return _Marks(weights, outputs)

    def _applied(self, name: str, args: Any, kwargs: Any, given: list[Tensor]) -> _Marks:
        if (position := _LAYERS[name]) is not None:
            given = _floats(args[position] if position < len(args) else kwargs.get("weight"))
        return _Marks(outputs=frozenset().union(*(self._of(tensor).weights for tensor in given)))

    def _consume(self, given: list[Tensor], activation: Activation, slope: Any) -> frozenset[str]:
        """Give the activation to the weights that have none yet, and return those."""
        fresh = frozenset[str]().union(*map(self.unconsumed, given))
        holder = self.tree.find(slope) if activation.name == "prelu" else None
        consumer = Consumer(activation, holder.path if holder else None)
        self.found.update(dict.fromkeys(fresh, consumer))
        return fresh

    def _is_self_gated(self, given: list[Tensor]) -> bool:
        for signal, other in zip(given, reversed(given), strict=True):
            gate = self._of(other).gate
            if gate is not None and id(signal) in (gate.source, gate.base) and signal is not other:
                for path in gate.consumed:
                    if names := self.found[path].activation.traits.self_gated:
                        self.found[path] = Consumer(Activation(names[id(signal) != gate.source]))
                return True
        return False


def _clamp_at_zero(name: str, args: Any, kwargs: Any) -> Activation | None:
    if name not in ("clamp", "clip", "clamp_min"):
        return None
    low = args[1] if len(args) > 1 else kwargs.get("min")
    high = args[2] if len(args) > 2 else kwargs.get("max")
    is_relu = isinstance(low, (int, float)) and low == 0 and high is None
    return Activation("relu") if is_relu else None


def _floats(value: Any) -> list[Tensor]:
    return [t for t in tensors_in(value) if t.is_floating_point() or t.is_complex()]
