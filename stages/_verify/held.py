"""The listener under which two passes differ only by what flows through their values."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from trainprep._compat.torch import unobserved
from trainprep.core._trace.tracer import FunctionCall, Listener
from trainprep.core._values import map_tensors, tensors_in
from trainprep.stages._verify.flow import operands_of

_RANKINGS = frozenset({"topk", "sort"})
_NORM_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training")


class Held(Listener):
    """Records a pass's decisions, and makes the next pass take the same.

    A decision is an index or a mask made from floats. With the same routing, experts have the same
    capacity left, draw the same dropout masks and round alike.

    Args:
        norms: also hold the batch's statistics in BatchNorm.
    """

    def __init__(self, norms: bool) -> None:
        self._norms = norms
        self._kept: dict[tuple[Any, ...], list[Tensor]] = {}
        self._counts: Counter[tuple[Any, ...]] = Counter()

    def rewind(self) -> None:
        self._counts.clear()

    def _key(self, call: FunctionCall, operands: list[Tensor]) -> tuple[Any, ...]:
        place = call.parent and call.parent.path, call.name
        self._counts[place] += 1
        return place, self._counts[place], *(each.is_nested or each.shape for each in operands)

    def enter_function(self, call: FunctionCall) -> None:
        if call.name != "batch_norm" or not self._norms or call.function is torch.batch_norm:
            return
        given = dict(zip(_NORM_ARGUMENTS, call.args, strict=False)) | call.kwargs
        if not given.get("training"):
            return
        with unobserved():
            input, weight = given["input"], given.get("weight")
            if (key := self._key(call, [input])) not in self._kept:
                values = input.detach().to(input.dtype if weight is None else weight.dtype)
                mean = values.mean(axes := [0, *range(2, input.ndim)], keepdim=True)
                self._kept[key] = [mean.flatten(), (values - mean).square_().mean(axes)]
        mean, variance = self._kept[key]
        call.args = ()
        call.kwargs = given | {"running_mean": mean, "running_var": variance, "training": False}

    def leave_function(self, call: FunctionCall) -> None:
        def decides(result: Tensor) -> bool:
            return call.name in _RANKINGS or not (result.is_floating_point() or result.is_complex())

        with unobserved():
            if not (results := list(filter(decides, tensors_in(call.output)))):
                return
            if not any(each.is_floating_point() for each in operands_of(call)):
                return
            key = self._key(call, operands_of(call))
            if key not in self._kept:
                self._kept[key] = [each.detach().clone() for each in results]
            else:
                kept = iter(self._kept[key])
                call.output = map_tensors(
                    lambda each: next(kept).clone() if decides(each) else each, call.output
                )
