"""One operator of a forward, with the labels of its operands."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainprep.core import FunctionCall, Node, tensors_in
from trainprep.core._trace.fake import is_fake
from trainprep.stages._narrow.labels import Links, Maps, Pin, aligned, varying

#: What a rule raises for an operator in a form that it does not foresee.
UNFORESEEN = (RuntimeError, ValueError, TypeError, LookupError, AttributeError)


class Labelled(NamedTuple):
    maps: Maps
    #: The tensor's shape when it got them. An operator may change that in place.
    shape: torch.Size
    #: Whether it was computed from the model's own tensors alone.
    is_weight: bool


def operator_name(call: FunctionCall) -> str:
    """`add` for `add_.Tensor`, and `softmax` for `_softmax.default`."""
    return call.name.partition(".")[0].strip("_")


class Step:
    """What a rule works with. It keeps the arguments that a later listener may replace."""

    def __init__(self, call: FunctionCall, links: Links, find: Callable[[Any], Labelled | None]):
        self.call, self.links, self.find = call, links, find
        self.name, self.args, self.kwargs = operator_name(call), call.args, call.kwargs
        self.tensors = tensors_in((call.args, call.kwargs) if call.kwargs else call.args)

    @property
    def layer(self) -> Node | None:
        return None if self.call.parent is None else self.links.tree.find(self.call.parent.module)

    @property
    def output(self) -> Tensor:
        return tensors_in(self.call.output)[0]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def maps(self, tensor: Any) -> Maps:
        found = self.find(tensor)
        return () if found is None else found.maps

    def is_weight(self, tensor: Tensor) -> bool:
        found = self.find(tensor)
        return found is not None and found.is_weight

    def pin(self, maps: Iterable[Tensor], why: str = "", expected: bool = False) -> None:
        place = f" in {self.layer.path}" if self.layer is not None and self.layer.path else ""
        why = why or "whose effect on channels is not known"
        self.links.pin(maps, Pin(f"go into `{self.name}`{place}, {why}", self.name, expected))

    def without(self, maps: Iterable[Tensor], dims: Iterable[int]) -> Maps:
        """Pin the maps that vary along `dims`, and return the others."""
        dims, kept = list(dims), []
        for labels in maps:
            if any(labels.shape[dim] > 1 for dim in dims):
                self.pin([labels], "which depends on their positions", expected=True)
            else:
                kept.append(labels)
        return tuple(kept)

    def folded(self, maps: Iterable[Tensor], dims: Sequence[int]) -> Maps:
        return self.alive(self.links.fold(labels, dims) for labels in maps)

    def alive(self, maps: Iterable[Tensor]) -> Maps:
        """A label that covers a whole tensor cannot go."""
        maps = tuple(maps)
        if single := [labels for labels in maps if labels.numel() == 1]:
            self.pin(single, "which needs all of them", expected=True)
        return tuple(labels for labels in maps if labels.numel() > 1)

    def outermost(self, maps: Iterable[Tensor], dim: int) -> tuple[Tensor | None, Maps]:
        """The one map that goes on varying along `dim`, and those that do not vary along it."""
        maps = tuple(maps)
        rivals = [labels for labels in maps if labels.shape[dim] > 1]
        if len(rivals) > 1:  # heads and their width in one dimension: the heads change less often
            rivals.sort(key=lambda labels: float(labels.diff(dim=dim).ne(0).float().mean()))
            self.pin(rivals[1:], "which shares them among heads", expected=True)
        return next(iter(rivals), None), tuple(m for m in maps if m.shape[dim] == 1)

    def merged(self, maps: Iterable[Tensor], ndim: int) -> Maps:
        """The maps of a result whose values each come from one position of every operand."""
        result: list[Tensor] = []
        for labels in maps:
            labels = aligned(labels, ndim)
            for other in [m for m in result if not set(varying(m)).isdisjoint(varying(labels))]:
                result = [kept for kept in result if kept is not other]
                labels = self._met(other, labels)
            result.append(labels)
        return self.alive(result)

    def _met(self, one: Tensor, other: Tensor) -> Tensor:
        small, large = sorted((one, other), key=lambda labels: len(varying(labels)))
        few, many = varying(small), varying(large)
        if len(few) < len(many) and few == many[len(many) - len(few) :]:
            # All heads share the smaller one, as they do a rotary table or the gain of a norm.
            self.pin([small], "which shares them among heads", expected=True)
            return self.links.fold(large, few)
        return self.links.join(one, other)

    def elementwise(self, operands: Sequence[Tensor], ndim: int) -> Maps:
        """`merged`, where channels are pinned if they meet values that cannot shrink with them."""
        maps = self.merged((labels for t in operands for labels in self.maps(t)), ndim)
        fixed = [labels for labels in maps if any(self._is_fixed(t, labels) for t in operands)]
        self.pin(fixed, "with an input or a constant of their size", expected=True)
        if any(map(self.is_weight, operands)):  # such as a table's positions, which are no channels
            return tuple(labels for labels in maps if all(labels is not each for each in fixed))
        return maps

    def _is_fixed(self, tensor: Tensor, labels: Tensor) -> bool:
        dims = varying(labels)
        dim = dims[0] - labels.ndim
        if len(dims) > 1 or tensor.ndim < -dim or tensor.shape[dim] == 1:
            return False
        if any(own.shape[dim] > 1 for own in self.maps(tensor)):
            return False
        # Where labels repeat, heads share a dimension with the batch, along which a mask varies.
        return differs_along(tensor, dim) and len(labels.unique()) == labels.numel()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def differs_along(tensor: Tensor, dim: int) -> bool:
    """False for zeros and the like, which a forward makes in whatever size it needs."""
    if is_fake(tensor) or not tensor.numel():
        return False
    if not is_dense(tensor):
        return True
    return not torch.equal(tensor.narrow(dim, 0, 1).expand_as(tensor), tensor)
