"""Keeping a caller's optimizer in step with a model whose parameters come and go."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from trainprep.core._walk import Node, Tree

Group = dict[str, Any]


class OptimizerBooks:
    """An optimizer, and the model's parameters as they are before a stage.

    Parameters that leave the model leave the optimizer, with their state. Those that are new and
    trainable, or were made trainable, join the group of their source or else of their nearest
    neighbour. Groups stay, also when empty, as schedulers count them. Parameters of other models
    are left alone.
    """

    def __init__(self, optimizer: Optimizer, before: Tree) -> None:
        self._optimizer, self._before = optimizer, before
        self._trainable = {id(node.value) for node in before.parameters if node.value.requires_grad}
        self._forms = {id(held): _form(held) for held, state in optimizer.state.items() if state}

    def update(self, after: Tree, paths: dict[Node, str], sources: dict[Node, Node | None]) -> None:
        """`paths` says where each old node went, and `sources` what each new tensor came from."""
        optimizer = self._optimizer
        groups = {id(held): group for group in optimizer.param_groups for held in group["params"]}
        held = {n: groups[id(n.value)] for n in self._before.parameters if id(n.value) in groups}
        # By the start of a path, the group of the last matrix there and of the last vector.
        neighbours: dict[str, dict[bool, Group]] = {}
        for node, group in held.items():
            for stem in _stems(paths[node]):
                neighbours.setdefault(stem, {})[_is_matrix(node.value)] = group
            if (form := self._forms.get(id(node.value))) and form != _form(node.value):
                self._reset_state(node.value, group)
        self._remove({id(node.value) for node in held if after.find(node.value) is None})
        self._rename({id(node.value): (node.path, paths[node]) for node in held})
        for node in after.parameters:
            key = id(node.value)
            if node.value.requires_grad and key not in self._trainable and key not in groups:
                source = sources.get(node)
                own = held.get(source) if source else None
                self._add(node, own or _nearest(node, neighbours) or optimizer.param_groups[-1])

    def _remove(self, gone: set[int]) -> None:
        for group in self._optimizer.param_groups:
            kept = [index for index, held in enumerate(group["params"]) if id(held) not in gone]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [group[key][index] for index in kept]  # LBFGS holds this very list
        for held in [held for held in self._optimizer.state if id(held) in gone]:
            del self._optimizer.state[held]

    def _rename(self, moves: dict[int, tuple[str, str]]) -> None:
        for group in self._optimizer.param_groups:
            for index, name in enumerate(group.get("param_names", ())):
                old, new = moves.get(id(group["params"][index]), (name, name))
                if name.endswith(old):  # names may start above the model
                    group["param_names"][index] = name.removesuffix(old) + new

    def _add(self, node: Node, group: Group) -> None:
        group["params"].append(node.value)
        if "param_names" in group:
            group["param_names"].append(node.path)
        self._reset_state(node.value, group)

    def _reset_state(self, parameter: Tensor, group: Group) -> None:
        state = self._optimizer.state
        state.pop(parameter, None)
        if isinstance(self._optimizer, Adagrad):  # torch 2.11 makes it in the constructor only
            start = group["initial_accumulator_value"]
            state.update(Adagrad([parameter], initial_accumulator_value=start).state)


def _form(tensor: Tensor) -> object:
    """What an optimizer's state must share with its parameter. Assigning to `.data` changes it."""
    return tensor.shape, tensor.dtype, tensor.device


def _is_matrix(tensor: Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or tensor.ndim > 1


def _stems(path: str) -> list[str]:
    """`a.b`, `a` and the root's path."""
    steps = path.split(".")
    return [".".join(steps[:count]) for count in range(len(steps), -1, -1)]


def _nearest(node: Node, neighbours: dict[str, dict[bool, Group]]) -> Group | None:
    """By shared path, then by sort (biases often have a group of their own), then the last."""
    nearest = next((neighbours[stem] for stem in _stems(node.path) if stem in neighbours), {})
    is_matrix = _is_matrix(node.value)
    return nearest.get(is_matrix) or nearest.get(not is_matrix)
