"""Stacked experts, each of which keeps its own units.

Unit 7 of one expert has nothing to do with unit 7 of the next. So each expert's units are put in
the order of their importance, which changes no output, and the stack is then narrowed as any group.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from trainprep._compat.torch import ConvBase
from trainprep.core import Listener, ModuleCall, Node, tensors_in
from trainprep.stages._narrow.forwards import Forwards
from trainprep.stages._narrow.groups import Coupling, Group
from trainprep.stages._narrow.labels import Axis, Orders
from trainprep.stages._narrow.reference import differs
from trainprep.stages._narrow.step import UNFORESEEN, is_dense


class Stack(NamedTuple):
    """A group all of whose tensors have one entry for each expert, along their first axis."""

    experts: int
    #: For each of the group's axes, a row for each unit with its indices.
    places: dict[Axis, Tensor]

    def by_unit(self, axis: Axis, values: Tensor) -> Tensor:
        """From a value for each expert and index, the sum for each expert and unit."""
        return values[:, self.places[axis]].sum(-1)


def stack_of(group: Group, coupling: Coupling) -> Stack | None:
    lengths = {len(axis.node.value) if axis.axis else 0 for axis in group.axes}
    are_matrices = all(
        axis.node.value.ndim == 3 and not isinstance(axis.node.parent, ConvBase)
        for axis in group.made | group.read
    )
    if len(group.units) > 1 or not are_matrices or len(lengths) > 1 or min(lengths) < 2:
        return None
    places = {}
    for axis in group.axes:
        roots = coupling.root[axis.span]
        own = torch.isin(roots, group.units).nonzero()[:, 0]
        places[axis] = own[roots[own].argsort(stable=True)].view(group.size, -1)
    return Stack(min(lengths), places)


def orders_of(ranked: Iterable[tuple[Stack, Tensor]]) -> Orders:
    """What puts each expert's units in the order of these scores, the highest first."""
    orders: Orders = {}
    for stack, scores in ranked:
        units = scores.argsort(descending=True, stable=True)
        for axis, places in stack.places.items():
            same = torch.arange(axis.size, device="cpu").repeat(stack.experts, 1)
            orders.setdefault(axis, same)[:, places] = places[units]
    return orders


class _Outputs(Listener):
    def __init__(self, modules: set[Node]) -> None:
        self._paths = {module.path for module in modules}
        self.tensors: list[Tensor] = []

    def leave_module(self, call: ModuleCall) -> None:
        if call.returned and call.path in self._paths:
            self.tensors += [t.clone() for t in tensors_in(call.output) if is_dense(t)]


def changes_outputs(
    forwards: Forwards, groups: Iterable[Group], orders: Orders, modes: Iterable[bool]
) -> bool:
    """As where experts add up their hidden units. Their readers' outputs count, behind any gain."""

    def outputs(orders: Orders, training: bool) -> list[Tensor]:
        seen = _Outputs(readers)
        return [*forwards.run(seen, training=training, orders=orders), *seen.tensors]

    readers = {owner for group in groups for axis in group.read for owner, _ in axis.node.links}
    try:
        return any(differs(outputs(orders, mode), outputs({}, mode)) for mode in modes)
    except UNFORESEEN:
        return True
