"""The listener that sees what the loss functions are given, in the model or after it."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trainprep._compat.torch import has_values, unobserved
from trainprep.core._trace.tracer import FunctionCall, Listener

_OF_CLASSES = frozenset({"cross_entropy", "nll_loss"})
_OF_BITS = "binary_cross_entropy_with_logits"
_DISTANCES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_DIFFERENCES = frozenset({"sub", "subtract", "__sub__"})
_NAMES = _OF_CLASSES | _DISTANCES | _DIFFERENCES | {_OF_BITS}
# So many rows tell probabilities from logits.
_ROWS = 64
# As much as log(p + eps) may exceed 0.
_ROUNDING = 0.01


@dataclass
class ClassLoss:
    """One cross-entropy. With a logit for each yes or no, there are two classes."""

    name: str
    classes: int
    #: For one label; NaN where weights hide that.
    mean: float
    #: Whether what it took for logits lay between 0 and 1, and whether each row summed to 1.
    in_unit_range: bool
    sums_to_one: bool
    #: Whether `nll_loss` was given values above 0, which no logarithm of a probability is.
    is_unbounded: bool


@dataclass
class Distance:
    """One loss that compares a prediction with a target, value by value."""

    name: str
    #: The layer in whose forward it ran, or else the model.
    path: str
    shapes: tuple[list[int], list[int]]
    #: The root mean squares of the prediction and of the target.
    sizes: tuple[float, float]
    #: Whether it is a whole loss. A difference, or one without a reduction, may be a step of one.
    is_reduced: bool


@dataclass
class Losses(Listener):
    of_classes: list[ClassLoss] = field(default_factory=list)
    distances: list[Distance] = field(default_factory=list)
    #: The class indices that a cross-entropy was given, with -1 for those that it ignored.
    labels: list[Tensor] = field(default_factory=list)

    def leave_function(self, call: FunctionCall) -> None:
        name = call.name
        # Inside the model, a difference is seldom a loss.
        if name not in _NAMES or (name in _DIFFERENCES and call.parent is not None):
            return
        given = dict(zip(("input", "target"), call.args, strict=False)) | call.kwargs
        pair = given.get("input"), given.get("target")
        with unobserved():
            if not all(map(_is_plain, pair)):
                return
            if name in _OF_CLASSES or name == _OF_BITS:
                self._add_classes(name, given, call.output.detach())
            else:
                self._add_distance(call, given["input"], given["target"])

    def _add_distance(self, call: FunctionCall, output: Tensor, target: Tensor) -> None:
        if call.name in _DIFFERENCES and output.requires_grad == target.requires_grad:
            return
        if target.requires_grad and not output.requires_grad:
            output, target = target, output
        path = "" if call.parent is None else call.parent.path
        shapes = (list(output.shape), list(target.shape))
        is_reduced = call.name in _DISTANCES and call.output.ndim == 0
        sizes = (_rms(output), _rms(target))
        self.distances.append(Distance(call.name, path, shapes, sizes, is_reduced))

    def _add_classes(self, name: str, given: dict[str, Any], loss: Tensor) -> None:
        logits, target = given["input"].detach(), given["target"].detach()
        if name == _OF_BITS:
            classes, count, rows = 2, logits.numel(), logits.reshape(-1, 1)[:_ROWS]
        else:
            logits = logits if logits.ndim > 1 else logits[None]
            classes, count = logits.shape[1], logits.numel() // logits.shape[1]
            rows = logits[:_ROWS].movedim(1, -1).flatten(0, -2)[:_ROWS]
            if not target.is_floating_point():
                is_ignored = target == given.get("ignore_index", -100)
                self.labels.append(target.long().masked_fill(is_ignored, -1))
                count = int((~is_ignored).sum())
        is_mean = given.get("reduction", "mean") == "mean"
        mean = float(loss.float().sum()) / (1 if is_mean else max(count, 1))
        if given.get("weight") is not None or given.get("pos_weight") is not None:
            mean = mean if is_mean and name != _OF_BITS else math.nan
        rows = rows.float()
        in_range = bool(((rows >= 0) & (rows <= 1)).all() & rows.any())
        is_whole = bool(((rows.sum(1) - 1).abs() < 0.02).all() & (rows != rows[:, :1]).any())
        # Without a reduction, it also serves to pick each label's score.
        is_unbounded = name == "nll_loss" and loss.ndim == 0 and bool((rows > _ROUNDING).any())
        seen = ClassLoss(name, classes, mean, in_range, in_range and is_whole, is_unbounded)
        self.of_classes.append(seen)


def _is_plain(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_nested or value.is_sparse:
        return False
    return has_values(value) and value.numel() > 0


def _rms(tensor: Tensor) -> float:
    return float(tensor.detach().abs().float().square().mean().sqrt())
