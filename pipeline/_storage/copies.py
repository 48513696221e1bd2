"""Copies of a model that cost no memory until a tensor of theirs is replaced."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.shards import copy_without_sharding
from trainprep._storage.exporting import KEY, OTHERWISE
from trainprep._storage.weights import State, without_wrappers
from trainprep.core._errors import RecipeError, problem
from trainprep.core._shards import is_dtensor
from trainprep.core._walk import Tree


def sharing_copy(model: nn.Module) -> Any:
    """New layers and tensor objects over the same values. Write to none of them in place."""
    memo: dict[int, Any] = {}
    for node in Tree(model).tensors:
        old = node.value
        if type(old) in (Tensor, nn.Parameter):
            new = (
                nn.Parameter(old.detach(), old.requires_grad) if node.kind == "parameter" else None
            )
            memo[id(old)] = old.detach() if new is None else new
    return copy.deepcopy(model, memo)


def unsharded_copy(model: nn.Module, saved: State) -> nn.Module:
    """A sharded model as one process would have it, on the CPU, with the `saved` tensors."""
    own = without_wrappers(model.state_dict(keep_vars=True))
    whole, memo = {id(own[key]): value for key, value in saved.items() if key in own}, {}
    for node in Tree(model).tensors:
        old = node.value
        new = whole.get(id(old), saved.get(node.path, old)).detach()
        if is_dtensor(new):
            text = f"{node.path} is sharded and not in the state_dict, so it was not gathered."
            raise RecipeError(problem(KEY, text, OTHERWISE))
        if not node.dropped:
            is_parameter = node.kind == "parameter"
            memo[id(old)] = (
                nn.Parameter(new.cpu(), old.requires_grad) if is_parameter else new.cpu()
            )
    copied: nn.Module = copy_without_sharding(model, memo)
    return copied


@torch.no_grad()
def as_if_trained(model: nn.Module) -> nn.Module:
    """A copy whose trainable tensors have moved. A new adapter does nothing, and hides faults."""
    moved: nn.Module = sharing_copy(model)
    for weight in (node.value for node in Tree(moved).parameters):
        if weight.requires_grad and not nn.parameter.is_lazy(weight):
            weight.data = torch.randn_like(weight).mul_(0.003).add_(weight)
    return moved
