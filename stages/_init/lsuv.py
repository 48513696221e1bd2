"""Layer-sequential unit variance: the factors that give each layer's output a wanted spread."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainprep.core._batch import Batch
from trainprep.core._trace.probe import probe
from trainprep.core._trace.tracer import Listener, ModuleCall, trace
from trainprep.core._values import tensors_in

_TOLERANCE = 0.01
_MAX_STEPS = 20


class Goal(NamedTuple):
    """Multiply `tensor` until the output of `layer` has this standard deviation."""

    layer: nn.Module
    tensor: Tensor
    std: float


def fitted_factors(
    model: nn.Module, batch: Batch, goals: Sequence[Goal], seed: int
) -> list[float | None]:
    """A factor for each goal, or None where the layer did not run or no factor reaches the goal.

    One forward fits them all: each layer is fitted just before its first call, on the input that
    the fitted layers before it give. The model is left as it was.
    """
    fitter = _Fitter(goals, batch.key)
    with probe(model, seed=seed), torch.no_grad():
        for goal in goals:
            # A probe shares large mapped tensors with the model.
            goal.tensor.data = goal.tensor.data.clone()
        with trace(model, fitter):
            batch.run(model)
    return [fitter.factors.get(index) for index in range(len(goals))]


class _Fitter(Listener):
    def __init__(self, goals: Sequence[Goal], key: str) -> None:
        self.factors: dict[int, float | None] = {}
        self._key = key
        self._waiting: dict[nn.Module, dict[int, Goal]] = {}
        for index, goal in enumerate(goals):
            self._waiting.setdefault(goal.layer, {})[index] = goal

    def enter_module(self, call: ModuleCall) -> None:
        # Changing this order, a layer's last weight first, changes users' weights.
        for index, goal in reversed(self._waiting.pop(call.module, {}).items()):
            # The layers inside this one are fitted during its first trial.
            with trace(goal.layer, self):
                self.factors[index] = _fitted(goal, Batch(call.args, call.kwargs, key=self._key))


def _fitted(goal: Goal, arguments: Batch) -> float | None:
    start, factor = goal.tensor.clone(), 1.0
    for step in range(_MAX_STEPS):
        outputs = tensors_in(arguments.to().run(goal.layer))
        std = _spread(outputs[0]) if outputs and outputs[0].numel() > 1 else 0.0
        if not 0 < std < math.inf:
            break
        if step and abs(std / goal.std - 1) <= _TOLERANCE:
            return factor
        factor *= goal.std / std
        goal.tensor.copy_(start * factor)
    goal.tensor.copy_(start)
    return None


def _spread(output: Tensor) -> float:
    return float((output if output.is_complex() else output.float()).std())
