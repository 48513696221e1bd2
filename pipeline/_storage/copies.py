"""Copies of a model that cost no memory until a tensor of theirs is replaced."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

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


@torch.no_grad()
def as_if_trained(model: nn.Module) -> nn.Module:
    """A copy whose trainable tensors have moved. A new adapter does nothing, and hides faults."""
    moved: nn.Module = sharing_copy(model)
    for weight in (node.value for node in Tree(moved).parameters):
        if weight.requires_grad and not nn.parameter.is_lazy(weight):
            weight.data = torch.randn_like(weight).mul_(0.003).add_(weight)
    return moved
