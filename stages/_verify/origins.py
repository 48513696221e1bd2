"""Where a non-finite value came from. It reads every tensor, so it runs only once one is seen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.flow import Tags, tensors_in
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


def _non_finite(tensor: Tensor) -> str | None:
    values = dense(tensor) if tensor.is_floating_point() or tensor.is_complex() else None
    if values is None:
        return None
    low, high = (float(end) for end in values.aminmax())
    if math.isnan(high):
        return "NaN"
    return "inf" if high == math.inf else "-inf" if low == -math.inf else None


def _holds_minimum(tensor: Tensor) -> bool:
    values = dense(tensor) if tensor.is_floating_point() else None
    return values is not None and float(values.amin()) == torch.finfo(values.dtype).min


def _peak(tensor: Tensor) -> float:
    values = dense(tensor) if tensor.is_floating_point() else None
    return 0.0 if values is None else float(values.nan_to_num(0, 0, 0).abs().amax())


@dataclass(frozen=True)
class Operands:
    """What an operation was given, read before it could overwrite any of it."""

    origins: list[Origin]
    #: Whether a -inf in the result would be a mask.
    masking: bool
    weighted: bool
    peak: float


class Tracer:
    """Follows non-finite values through a forward. `fault` is the first that a module returned."""

    def __init__(self, tree: Tree, inputs: Mapping[str, Any]) -> None:
        self.fault: Origin | None = None
        self._tree, self._origins = tree, Tags[Origin]()
        self._inputs = Tags[str]()
        for name, value in inputs.items():
            for tensor in tensors_in(value):
                self._inputs.set(tensor, name)

    def _origin(self, tensor: Tensor, node: Node, call: int) -> Origin | None:
        if (what := _non_finite(tensor)) is None:
            return None
        if (known := self._origins.get(tensor)) is not None:
            return known
        found = Origin("operation", "", node, call, tensor.dtype, what, mask=what == "-inf")
        if (name := self._inputs.get(tensor)) is not None:
            return replace(found, kind="input", name=name)
        held = self._tree.find(tensor)
        return found if held is None else replace(found, kind="tensor", name=held.path)

    def before(self, tensors: list[Tensor], others: Any, node: Node, call: int) -> Operands:
        origins = [found for each in tensors if (found := self._origin(each, node, call))]
        infinite = any(isinstance(each, float) and math.isinf(each) for each in others)
        return Operands(
            origins,
            masking=infinite or not tensors or any(map(_holds_minimum, tensors)),
            weighted=any(isinstance(each, nn.Parameter) for each in tensors),
            peak=max(map(_peak, tensors), default=0.0),
        )

    def after(self, given: Operands, results: list[Tensor], made: Origin) -> None:
        """Give each non-finite result its origin: an operand's, or else the operation `made`."""
        if "empty" in made.name:
            return
        for tensor in results:
            if (what := _non_finite(tensor)) is not None:
                new = replace(made, what=what, dtype=tensor.dtype, peak=given.peak)
                self._origins.set(tensor, _inherited(given, new))

    def returned(self, given: Operands, results: list[Tensor], node: Node, call: int) -> None:
        """A module has returned `results`."""
        for tensor in results:
            if self.fault is not None or (origin := self._origin(tensor, node, call)) is None:
                continue
            if origin.kind == "operation" and not origin.name:  # made where no mode can see
                origin = _inherited(given, origin)
                self._origins.set(tensor, origin)
            logarithm = node is self._tree.root and origin.name in _LOGS
            if not origin.mask or logarithm or (tensor.ndim and bool((tensor == -math.inf).all())):
                self.fault = origin


def _inherited(given: Operands, new: Origin) -> Origin:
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
