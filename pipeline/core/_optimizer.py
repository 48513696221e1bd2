"""Keeping a caller's optimizer in step with a model whose parameters come and go."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from trainprep.core._walk import Node, Tree


class _Seat(NamedTuple):
    """Where a parameter was in the model, and the group that held it."""

    steps: list[str]
    is_matrix: bool
    group: dict[str, Any]


@contextmanager
def optimizer_in_step(optimizer: Optimizer | None, model: nn.Module) -> Iterator[None]:
    """Follow the block's edits of `model` in `optimizer`, unless the block raises.

    Parameters that left the model leave the optimizer, with their state. Those that are new and
    trainable, or were made trainable, join the group of their nearest neighbour. Groups stay, also
    when empty, as schedulers count them. Parameters of other models are left alone.
    """
    if optimizer is None:
        yield
        return
    before = Tree(model).parameters
    trainable = {id(node.value) for node in before if node.value.requires_grad}
    groups = {id(held): group for group in optimizer.param_groups for held in group["params"]}
    seats = [
        _Seat(node.path.split("."), _is_matrix(node.value), groups[id(node.value)])
        for node in before
        if id(node.value) in groups
    ]
    yield
    after = Tree(model)
    _remove(optimizer, {id(node.value) for node in before if after.find(node.value) is None})
    for node in after.parameters:
        key = id(node.value)
        if node.value.requires_grad and key not in trainable and key not in groups:
            _add(_nearest_group(node, seats) or optimizer.param_groups[-1], node)


def _is_matrix(tensor: Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or tensor.ndim > 1


def _remove(optimizer: Optimizer, gone: set[int]) -> None:
    for group in optimizer.param_groups:
        kept = [index for index, held in enumerate(group["params"]) if id(held) not in gone]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][index] for index in kept]  # LBFGS holds this very list
    for held in [held for held in optimizer.state if id(held) in gone]:
        del optimizer.state[held]


def _add(group: dict[str, Any], node: Node) -> None:
    group["params"].append(node.value)
    if "param_names" in group:
        group["param_names"].append(node.path)


def _nearest_group(node: Node, seats: list[_Seat]) -> dict[str, Any] | None:
    """By shared path, then by sort (biases often have a group of their own), then the last."""
    steps, is_matrix = node.path.split("."), _is_matrix(node.value)

    def nearness(seat: _Seat) -> tuple[int, bool]:
        pairs = zip(steps, seat.steps, strict=False)
        return len(list(takewhile(lambda p: p[0] == p[1], pairs))), seat.is_matrix == is_matrix

    return max(reversed(seats), key=nearness).group if seats else None
