"""The coordinate check: how far a few steps move each layer's output, at several widths."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainprep._protocol import Context, Finding, finding
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError, counted, listing, number, problem
from trainprep.core._random import isolated_rng
from trainprep.core._trace.tracer import Listener, ModuleCall, trace
from trainprep.core._values import tensors_in
from trainprep.core._walk import Tree
from trainprep.stages._mup.options import CoordinateCheck
from trainprep.stages._mup.plan import Coordinates, LayerChange

#: Of each layer's output, about this many values are kept.
_KEPT = 1 << 16
#: A change below this many roundings of the output is noise.
_ROUNDINGS = 8
#: Layers whose slope is this near the steepest one's count as steep.
_NEAR = 0.1


class _Outputs(Listener):
    """The first output of each layer that has parameters, and the model's."""

    def __init__(self, tree: Tree) -> None:
        self._layers = {layer for node in tree.parameters for layer, _ in node.links}
        self._paths = {"", *(layer.path for layer in self._layers)}
        self.found: dict[str, Tensor] = {}

    def leave_module(self, call: ModuleCall) -> None:
        is_first = call.path in self._paths and call.path not in self.found
        if is_first and (output := _prediction(call.output)) is not None:
            step = output.numel() // _KEPT | 1
            self.found[call.path] = output.detach().flatten()[::step].to("cpu", copy=True)


def _prediction(output: Any) -> Tensor | None:
    floats = (each for each in tensors_in(output) if each.is_floating_point())
    return next((each for each in floats if each.ndim and each.numel()), None)


class Training:
    """A few steps on one batch. Every forward has the same dropout, which so adds no change."""

    def __init__(self, context: Context, steps: int, key: str) -> None:
        self._context, self._steps, self._key = context, steps, key
        #: The first model's number of outputs, by which the loss is weighted at all widths.
        self._outputs: int | None = None
        self.has_own_loss = True

    def changes(
        self, tree: Tree, batch: Batch, optimizer: Optimizer, seed: int
    ) -> dict[str, float]:
        """By layer, the root mean square of the change in its output. 0 if it is only rounding."""
        model, before, after = tree.root.value, _Outputs(tree), _Outputs(tree)
        model.train()
        for step in range(self._steps):
            with isolated_rng(seed), trace(model, *([] if step else [before])):
                output = batch.to().run(model)
            with isolated_rng(seed):
                self._loss(output, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        with isolated_rng(seed), trace(model, after):
            batch.to().run(model)
        changes = {}
        for path, old in before.found.items():
            if (new := after.found.get(path)) is not None and new.shape == old.shape:
                change = _rms(new.double() - old.double())
                changes[path] = change * (not change < _ROUNDINGS * _rounding(old))
        return changes

    def _loss(self, output: Any, batch: Batch) -> Tensor:
        loss = self._context.loss(output, batch) if self._context.loss else None
        if loss is None and isinstance(output, Mapping):
            loss = output.get("loss")
        if loss is None and (prediction := _prediction(output)) is not None:
            self.has_own_loss, self._outputs = False, self._outputs or prediction.shape[-1]
            errors = prediction.float() - torch.randn(prediction.shape).to(prediction.device)
            loss = errors.square().mean() * math.sqrt(self._outputs) / 2
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            text = "has no loss that reaches a trainable parameter."
            raise RecipeError(problem(self._key, text, "Give the recipe a `task` and `data`."))
        return loss


def _rms(values: Tensor) -> float:
    return math.sqrt(values.double().square().mean().item())


def _rounding(values: Tensor) -> float:
    return torch.finfo(values.dtype).eps * _rms(values)


def fitted(check: CoordinateCheck, runs: list[list[dict[str, float]]]) -> Coordinates:
    """`runs` has each seed's changes at each width. Only layers that always moved are listed."""
    widths, layers = [math.log(value) for value in check.values], []
    for path in runs[0][0]:
        if all(0 < run.get(path, 0) < math.inf for seeds in runs for run in seeds):
            logs = [statistics.fmean(math.log(run[path]) for run in seeds) for seeds in runs]
            slope = statistics.linear_regression(widths, logs).slope
            changes = [float(f"{math.exp(each):.4g}") for each in logs]
            layers.append(LayerChange(path=path, changes=changes, slope=round(slope, 3)))
    return Coordinates(**check.model_dump(exclude={"seeds"}), layers=layers)


def faults(result: Coordinates, runs: list[list[dict[str, float]]], advice: str) -> list[Finding]:
    name = "coordinate_check"
    for value, seeds in zip(result.values, runs, strict=True):
        if broken := [p for run in seeds for p, change in run.items() if not math.isfinite(change)]:
            message = (
                f"its output is not finite after {counted(result.steps, 'step')} with "
                f"{result.key}={value}. Lower `optimizer.lr`. {advice}"
            )
            return [finding(name, "error", broken[0], message)]
    if not result.layers:
        message = "no layer moved by more than rounding, so nothing was checked. Raise the rate."
        return [finding(name, "warning", "", message)]
    if not (growing := [layer for layer in result.layers if layer.slope > result.max_slope]):
        return []
    # What follows a layer that grows also grows, so the first of the steepest is named.
    steepest = max(layer.slope for layer in growing)
    worst = next(layer for layer in growing if layer.slope > steepest - _NEAR)
    others = [layer.path for layer in growing if layer is not worst and layer.path]
    message = (
        f"the change of its output in {counted(result.steps, 'step')} grows with the width, from "
        f"{number(worst.changes[0])} at {result.values[0]} to {number(worst.changes[-1])} at "
        f"{result.values[-1]}: a slope of {worst.slope:.2f} (bound {number(result.max_slope)}). "
        + (f"Also growing: {listing(others, 3)}. " if others else "")
        + advice
    )
    paths = [layer.path for layer in growing]
    return [finding(name, "error", worst.path, message, value=worst.slope, paths=paths)]
