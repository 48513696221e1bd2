"""Activations that a forward spells out, such as `0.5 * x * (1 + tanh(...))`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainprep.core._layers.activations import Activation, function_name, traits_of
from trainprep.core._layers.curves import activation_of, aside, grid, is_line
from trainprep.core._trace.tracer import FunctionCall, Listener
from trainprep.core._values import map_tensors, tensors_in

_CASTS = ("to", "type_as", "float", "double", "half", "bfloat16", "contiguous")


class _Curve(NamedTuple):
    """Marks a tensor as a function of each value of one tensor, its root."""

    root: object
    #: What `values` are a function of: the root, or a line of it such as `beta * x`.
    source: object
    #: The weights whose output the root carries, with no activation since.
    weights: frozenset[str]
    #: The function on the grid. None where it depends on another tensor, such as a learned slope.
    values: Tensor | None
    #: Whether the function is no line.
    bent: bool = False
    #: Whether it is more than an activation of the table between two lines.
    spelled: bool = False
    #: Whether the formula is complete: the tensor has since been masked, gated or reshaped.
    closed: bool = False


class Formulas(Listener):
    """Repeats pointwise calls on a grid, and notes each formula whose result reaches a layer.

    That last condition leaves out the squares of a norm and the exponentials of a softmax.
    """

    def __init__(
        self,
        weights_of: Callable[[Tensor], frozenset[str]],
        is_layer: Callable[[str], bool],
        found: dict[str, Activation | None],
    ) -> None:
        self._weights_of, self._is_layer, self._found = weights_of, is_layer, found
        self._curves = WeakIdKeyDictionary()

    def leave_function(self, call: FunctionCall) -> None:
        name = call.name.partition(".")[0].strip("_")
        given = tensors_in(call.args[:1] if name in _CASTS else (call.args, call.kwargs))
        curves: list[_Curve | None] = [self._curves.get(tensor) for tensor in given]
        if self._is_layer(name):
            for curve in filter(None, curves):
                self._note(curve)
        elif isinstance(call.output, Tensor) and given:
            if name in _CASTS:
                after = curves[0]
            elif _is_pointwise(name, call):
                after = _continued(name, call, given, [self._started(tensor) for tensor in given])
            else:
                keeps = "pool" in name or _same_size(call.output, given[0])
                after = _closed(curves[0]) if keeps and "norm" not in name else None
            self._curves[call.output] = after

    def _started(self, tensor: Tensor) -> _Curve | None:
        if self._curves.get(tensor) is None and (weights := self._weights_of(tensor)):
            with aside():
                self._curves[tensor] = _Curve(object(), object(), weights, grid())
        curve: _Curve | None = self._curves.get(tensor)
        return curve

    def _note(self, curve: _Curve) -> None:
        if curve.spelled:
            with aside():
                activation = None if curve.values is None else activation_of(curve.values)
            for path in curve.weights:
                self._found.setdefault(path, activation)


def _same_size(first: Tensor, second: Tensor) -> bool:
    sizes = first.numel(), second.numel()
    return all(type(size) is int for size in sizes) and sizes[0] == sizes[1]


def _closed(curve: _Curve | None) -> _Curve | None:
    return curve._replace(closed=True) if curve and curve.spelled else None


def _continued(
    name: str, call: FunctionCall, given: list[Tensor], curves: list[_Curve | None]
) -> _Curve | None:
    """The curve of a pointwise call's result."""
    known = [curve for curve in curves if curve]
    if not known:
        return None
    first = max(known, key=lambda curve: curve.spelled)
    own = [curve for curve in known if curve.root is first.root]
    bent = any(curve.bent for curve in own)
    spelled = first.spelled or (bent and len(own) > 1)
    if len(own) < len(curves):  # another tensor takes part
        if bent:
            is_share = "div" in name and not isinstance(given[-1], torch.nn.Parameter)
            return None if is_share else _closed(first)
        with aside():
            return (
                first._replace(source=object(), values=grid()) if len(own) == len(known) else None
            )
    if first.closed:
        return first if len(own) == 1 else first._replace(values=None)
    on_grid = {id(tensor): curve.values for tensor, curve in zip(given, own, strict=True)}
    with aside():
        is_known = all(c.values is not None and c.source is first.source for c in own)
        values = _repeated(call, on_grid) if is_known else None
        alone = _repeated(call, dict.fromkeys(on_grid, grid()))
        bends = alone is None or not is_line(alone)
    in_table = function_name(call.function) is not None or name.startswith(("clamp", "clip"))
    spelled = spelled or (bends and not in_table)
    return first._replace(values=values, bent=bent or bends, spelled=spelled)


def _repeated(call: FunctionCall, on_grid: dict[int, Any]) -> Tensor | None:
    args, kwargs = map_tensors(lambda tensor: on_grid[id(tensor)].clone(), (call.args, call.kwargs))
    try:
        values: Tensor = call.function(*args, **kwargs)
    except RuntimeError:  # it takes no floats
        return None
    return values


def _is_pointwise(name: str, call: FunctionCall) -> bool:
    if activation := function_name(call.function):
        return not traits_of(activation).normalises and activation not in ("glu", "rrelu")
    return _has_pointwise_tag(name) or (name[:1] in "ri" and _has_pointwise_tag(name[1:]))


@functools.cache
def _has_pointwise_tag(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name.replace("truediv", "div"), None)
    if not hasattr(packet, "overloads") or name in ("max", "min"):  # these also reduce
        return False
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
