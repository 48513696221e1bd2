"""Layer-sequential unit variance: the factors that give each layer's output a wanted spread."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainprep._compat.torch import tree_leaves
from trainprep.core._batch import Batch
from trainprep.core._trace.probe import probe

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
    factors: dict[int, float | None] = {}
    busy: set[nn.Module] = set()

    def fit(index: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if index not in factors and layer not in busy:
            busy.add(layer)
            factors[index] = _fitted(goals[index], Batch(args, kwargs))
            busy.remove(layer)

    with probe(model, seed=seed), torch.no_grad(), ExitStack() as undo:
        for index, goal in enumerate(goals):
            # A probe shares large mapped tensors with the model.
            goal.tensor.data = goal.tensor.data.clone()
            hook = partial(fit, index)
            handle = goal.layer.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
            undo.callback(handle.remove)
        batch.run(model)
    return [factors.get(index) for index in range(len(goals))]


def _fitted(goal: Goal, call: Batch) -> float | None:
    start, factor = goal.tensor.clone(), 1.0
    for step in range(_MAX_STEPS):
        own = call.to()
        output = goal.layer(*own.args, **own.kwargs)
        first = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), None)
        std = float(first.float().std()) if first is not None and first.numel() > 1 else 0.0
        if not 0 < std < math.inf:
            break
        if step and abs(std / goal.std - 1) <= _TOLERANCE:
            return factor
        factor *= goal.std / std
        goal.tensor.copy_(start * factor)
    goal.tensor.copy_(start)
    return None
