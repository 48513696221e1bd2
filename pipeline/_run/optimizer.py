"""Keeping a caller's optimizer in step with a model whose parameters come and go."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from trainprep.core._walk import Node, Tree

Group = dict[str, Any]
#: By the start of a path, the group of the last matrix there (True) and of the last vector (False).
Seats = dict[str, dict[bool, Group]]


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
    seats: Seats = {}
    for node in before:
        for stem in _stems(node.path) if id(node.value) in groups else ():
            seats.setdefault(stem, {})[_is_matrix(node.value)] = groups[id(node.value)]
    yield
    after = Tree(model)
    _remove(optimizer, {id(node.value) for node in before if after.find(node.value) is None})
    for node in after.parameters:
        key = id(node.value)
        if node.value.requires_grad and key not in trainable and key not in groups:
            _add(optimizer, _nearest_group(node, seats) or optimizer.param_groups[-1], node)


def _is_matrix(tensor: Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or tensor.ndim > 1


def _remove(optimizer: Optimizer, gone: set[int]) -> None:
    for group in optimizer.param_groups:
        kept = [index for index, held in enumerate(group["params"]) if id(held) not in gone]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][index] for index in kept]  # LBFGS holds this very list
    for held in [held for held in optimizer.state if id(held) in gone]:
        del optimizer.state[held]


def _add(optimizer: Optimizer, group: Group, node: Node) -> None:
    group["params"].append(node.value)
    if "param_names" in group:
        group["param_names"].append(node.path)
    if isinstance(optimizer, Adagrad):  # torch 2.11 makes its state in the constructor only
        start = group["initial_accumulator_value"]
        optimizer.state.update(Adagrad([node.value], initial_accumulator_value=start).state)


def _stems(path: str) -> list[str]:
    """`a.b`, `a` and the root's path."""
    steps = path.split(".")
    return [".".join(steps[:count]) for count in range(len(steps), -1, -1)]


def _nearest_group(node: Node, seats: Seats) -> Group | None:
    """By shared path, then by sort (biases often have a group of their own), then the last."""
    nearest = next((seats[stem] for stem in _stems(node.path) if stem in seats), {})
    is_matrix = _is_matrix(node.value)
    return nearest.get(is_matrix) or nearest.get(not is_matrix)
