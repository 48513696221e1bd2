"""How a forward applies each weight: which of its axes are summed over, and which are outputs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainprep.core._layers.curves import aside
from trainprep.core._layers.fans import Layout, contracted_layout
from trainprep.core._trace.sharded import stands_for
from trainprep.core._trace.tracer import FunctionCall, Listener
from trainprep.core._walk import Tree

#: The operators that all matrix products come down to, and the position of their left factor.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "grouped_mm", "grouped_mm_fallback"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 1),
}
_COPIES = ("clone", "to_copy")
#: What a weight is normalised or standardised with.
_STATISTICS = ("linalg_vector_norm", "norm", "sum", "mean", "var", "std")


class Use(NamedTuple):
    """The first product, convolution or look-up that a tensor took part in."""

    #: The family of the layers that do the same.
    family: str
    #: None for a table, and where no layout describes the product.
    layout: Layout | None


class _Span(NamedTuple):
    """One axis of a block of memory, and the axes of the weight that run along it."""

    stride: int
    size: int
    axes: frozenset[int]


class _Origin(NamedTuple):
    """Marks a weight, its views and its copies. A view's strides tell which spans it follows."""

    path: str
    spans: tuple[_Span, ...]

    def axes(self, tensor: Tensor, dim: int) -> frozenset[int]:
        step = tensor.stride(dim)
        if type(step) is not int or type(tensor.shape[dim]) is not int:  # it depends on values
            return frozenset()
        reach = step * (tensor.shape[dim] - 1)
        met = (s for s in self.spans if s.axes and s.size > 1 and s.stride <= reach)
        return frozenset().union(*(s.axes for s in met if step < s.stride * s.size))


def _origin(path: str, tensor: Tensor, axes: list[frozenset[int]]) -> _Origin:
    return _Origin(path, tuple(map(_Span, tensor.stride(), tensor.shape, axes)))


class Uses(Listener):
    """Fills `found`, by the path of the tensor. It reads no values, so fake tensors will do."""

    def __init__(self, tree: Tree, found: dict[str, Use]) -> None:
        self._tree, self._found = tree, found
        self._origins = WeakIdKeyDictionary()
        for node in tree.tensors:
            if _is_dense(node.value):
                axes = [frozenset([axis]) for axis in range(node.value.ndim)]
                self._origins[node.value] = _origin(node.path, node.value, axes)

    def leave_operator(self, call: FunctionCall) -> None:
        name, args = call.name.partition(".")[0].strip("_"), call.args
        if name in PRODUCTS:
            self._product(*args[PRODUCTS[name] :][:2])
        elif name == "convolution":
            self._convolution(args[1], stride=args[3], transposed=args[6], groups=args[8])
        elif name == "embedding":
            if origin := self._of(args[0]):
                self._found.setdefault(origin.path, Use("embedding", None))
        elif args and (origin := self._of(args[0])):
            self._follow(name, call, origin)

    def _of(self, value: Any) -> _Origin | None:
        return self._origins.get(stands_for(value)) if isinstance(value, Tensor) else None

    def _follow(self, name: str, call: FunctionCall, origin: _Origin) -> None:
        source, result = call.args[0], call.output
        if getattr(call.function, "is_view", False) or name == "unsafe_view":
            for view in result if isinstance(result, (list, tuple)) else [result]:
                self._origins[view] = origin
        elif name in _STATISTICS and _is_dense(result):  # it is no signal, and has none of the axes
            self._origins[result] = _Origin(origin.path, ())
        elif _is_dense(result) and (kept := self._kept_axes(name, call)):
            axes = [origin.axes(source, dim) for dim in range(-kept, 0)]
            picked = [frozenset[int]()] * (result.ndim - kept)
            self._origins[result] = _origin(origin.path, result, picked + axes)
        elif result is source:  # the signal has been written into it
            del self._origins[stands_for(source)]

    def _kept_axes(self, name: str, call: FunctionCall) -> int:
        """How many of its last axes the first argument hands on to a result in new memory."""
        source, *others = call.args
        picks_experts = name == "index" and len(others[0]) == 1
        if picks_experts or (name == "index_select" and others[0] == 0):
            return int(source.ndim - 1)
        if name in _COPIES or torch.Tag.pointwise in getattr(call.function, "tags", ()):
            tensors = (other for other in others if isinstance(other, Tensor))
            has_signal = any(other.ndim and not self._of(other) for other in tensors)
            return 0 if has_signal or call.output.ndim != source.ndim else int(source.ndim)
        return 0

    def _product(self, left: Tensor, right: Tensor) -> None:
        on_left, on_right = self._of(left), self._of(right)
        if on_left and on_right:  # such as the factors of one weight, which has yet to be applied
            return
        origin, factor = (on_right, right) if on_right else (on_left, left)
        if origin is None or factor.ndim < 2:
            return
        summed, free = (-2, -1) if on_right else (-1, -2)
        inputs, outputs = origin.axes(factor, summed), origin.axes(factor, free)
        if inputs and (outputs or factor.shape[free] == 1):
            weight = self._tree[origin.path].value
            size = factor.shape[summed]
            with aside():
                layout = contracted_layout(weight, inputs, outputs, size)
            self._found.setdefault(origin.path, Use("linear", layout))

    def _convolution(self, kernel: Tensor, stride: Any, transposed: bool, groups: int) -> None:
        if origin := self._of(kernel):
            layout = Layout(
                tuple(kernel.shape), transposed, groups, math.prod(stride) if transposed else 1
            )
            weight = self._tree[origin.path].value
            as_stored = (kernel.shape, kernel.stride()) == (weight.shape, weight.stride())
            use = Use("deconv" if transposed else "conv", layout if as_stored else None)
            self._found.setdefault(origin.path, use)


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not value.is_nested
