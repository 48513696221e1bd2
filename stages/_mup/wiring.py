"""What a forward shows: which parameters are matrices, and which ones scale their inputs.

muP puts a constant factor on a tied readout's input, and on the logits of attention. The model's
code stays as it is, so such a factor goes into the parameters in which that value is linear.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainprep.core._batch import Batch
from trainprep.core._construct.watcher import storage_of, unwatched
from trainprep.core._errors import RecipeError
from trainprep.core._layers.products import PRODUCTS, Use, Uses
from trainprep.core._trace.fake import fake_forward, needs_values
from trainprep.core._trace.probe import probe
from trainprep.core._trace.tracer import FunctionCall, Listener, trace
from trainprep.core._values import tensors_in
from trainprep.core._walk import Tree

Paths = frozenset[str]

_LINEAR = {"clone", "to_copy", "unsafe_view", "unsafe_split", "cat", "stack", "neg", "add", "sub"}
_LINEAR |= {"index", "index_select", "gather", "repeat", "roll", "flip", "mean", "sum", "where"}
_LINEAR |= {"masked_fill", "constant_pad_nd", "native_dropout", "avg_pool2d"}


class Attention(NamedTuple):
    """The parameters that scale each input. A set is empty if none do."""

    query: Paths
    key: Paths
    value: Paths
    head_size: int
    #: The factor on the product of query and key.
    scale: float


@dataclass
class Wiring:
    uses: dict[str, Use] = field(default_factory=dict)
    #: For each weight in a matrix product, the parameters that scale its input.
    inputs: dict[str, Paths] = field(default_factory=dict)
    #: The plain number that this input is multiplied by.
    scales: dict[str, float] = field(default_factory=dict)
    #: For a table, the plain number that its rows are multiplied by once they are looked up.
    row_scales: dict[str, float] = field(default_factory=dict)
    attentions: list[Attention] = field(default_factory=list)
    #: What the forward adds to a gain before it applies it.
    offsets: dict[str, float] = field(default_factory=dict)


class _Mark(NamedTuple):
    """A tensor that depends on parameters. Scaling all of `paths` scales it, if there are any."""

    paths: Paths = frozenset()
    is_weight: bool = False
    #: The plain numbers that it was multiplied by since.
    scale: float = 1.0
    #: For the logits of attention, and for its probabilities.
    attention: Attention | None = None
    is_normalised: bool = False


def wiring_of(model: nn.Module, batch: Batch, settle: Callable[[], None] | None) -> Wiring | None:
    """On fake tensors if the forward allows, else after `settle` has given the model values."""
    scalars = (n.value for n in Tree(model).tensors if n.kind != "parameter" and not n.value.ndim)
    with unwatched():
        numbers = [(each, each.item()) for each in scalars if storage_of(each) is not None]
    try:
        with fake_forward(model) as fake:
            model.eval()
            known = {id(fake(tensor)): number for tensor, number in numbers}
            return _traced(model, batch.map(fake), known)
    except RecipeError as error:
        if error.has("no_forward"):
            return None
        if not needs_values(error):
            raise
    if settle is None:
        return None
    settle()
    with probe(model, training=False):
        return _traced(model, batch, {})


def _traced(model: nn.Module, batch: Batch, numbers: dict[int, float]) -> Wiring:
    tree, wiring = Tree(model), Wiring()
    with trace(model, Uses(tree, wiring.uses), _Follower(tree, wiring, numbers)):
        batch.run(model)
    return wiring


class _Follower(Listener):
    def __init__(self, tree: Tree, wiring: Wiring, numbers: dict[int, float]) -> None:
        """`numbers` are the values of fake scalars, by their ids."""
        self._wiring, self._numbers = wiring, numbers
        self._marks: Any = WeakIdKeyDictionary()
        for node in tree.parameters:
            self._marks[node.value] = _Mark(frozenset([node.path]), is_weight=True)

    def _of(self, value: Any) -> _Mark | None:
        return self._marks.get(value) if isinstance(value, Tensor) else None

    def leave_operator(self, call: FunctionCall) -> None:
        given = tensors_in((call.args, call.kwargs))
        if marks := [mark for mark in map(self._of, given) if mark is not None]:
            mark = self._after(call.name.partition(".")[0].strip("_"), call, marks)
            for tensor in tensors_in(call.output):
                self._marks[tensor] = mark

    def _after(self, name: str, call: FunctionCall, marks: list[_Mark]) -> _Mark:
        weights = Paths().union(*(mark.paths for mark in marks if mark.is_weight))
        signals = [mark for mark in marks if not mark.is_weight]
        if name.startswith("scaled_dot_product"):
            query, key, value = (self._of(each) or _Mark() for each in call.args[:3])
            size = call.args[0].shape[-1]
            scale = (call.kwargs.get("scale") or size**-0.5) * query.scale * key.scale
            self._wiring.attentions += [Attention(query.paths, key.paths, value.paths, size, scale)]
            return _Mark(value.paths)
        if name in PRODUCTS:
            return self._product(call, PRODUCTS[name], weights)
        if name in ("mul", "div") and len(marks) == 1:
            mark = self._multiplied(name, call, marks[0])
            if len(mark.paths) == 1 and mark.paths.isdisjoint(self._wiring.inputs):
                self._wiring.row_scales |= dict.fromkeys(mark.paths, mark.scale)
            return mark
        if logits := next((mark for mark in marks if mark.attention), None):
            return logits._replace(is_normalised=logits.is_normalised or "softmax" in name)
        is_linear = name in _LINEAR or getattr(call.function, "is_view", False)
        if not signals and name != "embedding":
            if name == "add" and isinstance(call.args[1], (int, float)) and call.args[1]:
                self._wiring.offsets |= dict.fromkeys(weights, float(call.args[1]))
            is_applied = name == "convolution" or name.endswith("norm")
            return _Mark(weights, not is_applied) if is_linear or is_applied else _Mark()
        if not is_linear:  # such as a gain, a norm or a convolution
            return _Mark(weights)
        if all(mark.paths for mark in marks):
            return _Mark(weights.union(*(mark.paths for mark in signals)), scale=signals[0].scale)
        return _Mark()

    def _multiplied(self, name: str, call: FunctionCall, mark: _Mark) -> _Mark:
        left, right = call.args[:2]
        if name == "div" and self._of(right):
            return _Mark()
        other = left if self._of(right) else right
        if isinstance(other, Tensor) and other.ndim:
            return mark._replace(is_weight=False)
        other = self._numbers.get(id(other), getattr(other, "constant", other))
        if other is None or not (factor := abs(float(other))):
            return mark._replace(scale=float("nan"))
        return mark._replace(scale=mark.scale * (factor if name == "mul" else 1 / factor))

    def _product(self, call: FunctionCall, first: int, weights: Paths) -> _Mark:
        left, right = (self._of(each) or _Mark() for each in call.args[first : first + 2])
        if left.is_weight or right.is_weight:
            weight, signal = (right, left) if right.is_weight else (left, right)
            for path in weight.paths:
                self._wiring.inputs.setdefault(path, signal.paths)
                self._wiring.scales.setdefault(path, signal.scale)
            return _Mark(weights)
        if left.attention and left.is_normalised:
            self._wiring.attentions += [
                left.attention._replace(value=right.paths, scale=left.scale)
            ]
            return _Mark(right.paths)
        logits = Attention(left.paths, right.paths, Paths(), call.args[first].shape[-1], 1.0)
        return _Mark(scale=left.scale * right.scale * call.kwargs.get("alpha", 1), attention=logits)
