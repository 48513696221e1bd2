"""How far each parameter lies below the head, for `optimizer.layer_decay`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainprep._protocol import Context
from trainprep._run.blocks import blocks_of, is_layer
from trainprep._run.network import network_as_forward
from trainprep.core import FunctionCall, Listener, ModuleCall, probe, tensors_in, trace
from trainprep.core._construct.watcher import memory_of
from trainprep.core._errors import RecipeError
from trainprep.core._trace.fake import fake_forward
from trainprep.core._walk import Node, Tree

#: For each unit (a block, a layer outside the blocks, or a lone parameter) in the order of first
#: use, the later ones that its output goes into.
Graph = dict[Node, set[Node]]
_StandIn = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Depths:
    #: By the parameter's path, the number of depths above it: 0 for the head.
    below_head: dict[str, int]
    #: The paths of the units, by that number.
    units: dict[int, list[str]]
    #: Why the order is that of registration. Empty if it is the forward's.
    untraced: str


def depths_of(network: nn.Module, context: Context) -> Depths:
    tree = Tree(network)
    blocks = set(blocks_of(tree))
    units = {node: _unit_of(tree, node, blocks) for node in tree.parameters}
    registered = list(dict.fromkeys(units.values()))
    try:
        graph, untraced = _traced(network, units, context), ""
    except RecipeError as error:
        graph = {unit: set(registered[at + 1 : at + 2]) for at, unit in enumerate(registered)}
        untraced = str(error).splitlines()[0] if context.has_batches else "there is no batch"
    if blocks & graph.keys():
        heights = _heights(graph, blocks, joins_next=True)
    else:  # each layer with a matrix is a depth, with the norm that follows it
        deep = (unit for node, unit in units.items() if _is_matrix(node) and unit is not node)
        heights = _heights(graph, set(deep), joins_next=False)
    last = max(heights.values(), default=0)
    for unit in registered:  # what did not run goes with the unit before it
        last = heights.setdefault(unit, last)
    paths: dict[int, list[str]] = {}
    for unit, height in heights.items():
        paths.setdefault(height, []).append(unit.path)
    return Depths({node.path: heights[unit] for node, unit in units.items()}, paths, untraced)


def _is_matrix(node: Node) -> bool:
    return nn.parameter.is_lazy(node.value) or node.value.ndim > 1


def _unit_of(tree: Tree, parameter: Node, blocks: set[Node]) -> Node:
    above = [node for node in parameter.ancestors() if node in blocks or is_layer(tree, node)]
    return above[-1] if above else parameter


def _heights(graph: Graph, blocks: set[Node], joins_next: bool) -> dict[Node, int]:
    """The number of blocks on the longest way to an output, and one more for the head.

    What follows the last block is the head, and what precedes the first is one depth below it.
    """
    follows_block: set[Node] = set()
    for unit, later in graph.items():
        if unit in blocks or unit in follows_block:
            follows_block |= later
    heights: dict[Node, int] = {}
    next_block: dict[Node, int] = {}  # the height of the lowest block that the unit goes into
    for unit in reversed(graph):
        ahead = (heights[each] if each in blocks else next_block[each] for each in graph[unit])
        next_block[unit] = nearest = max(ahead, default=-1)
        if unit in blocks:
            has_head = joins_next and bool(graph[unit])
            heights[unit] = max(nearest + 1, int(has_head))
        else:
            heights[unit] = max(nearest, 0) if joins_next and unit in follows_block else nearest + 1
    return {unit: heights[unit] for unit in graph}


def _traced(network: nn.Module, units: dict[Node, Node], context: Context) -> Graph:
    """Eval mode comes first: train mode may skip blocks at random."""
    batch, errors = context.example(network, "optimizer.layer_decay"), []
    for training in (False, True):
        try:
            with network_as_forward(network), _undone(network, context, training) as stand_in:
                flow = _Flow(units, stand_in)
                with torch.no_grad(), context.autocast(), trace(network, flow):
                    batch.map(stand_in).run(network)
        except RecipeError as error:
            errors.append(error)
        else:
            return flow.graph
    raise errors[0]


@contextmanager
def _undone(network: nn.Module, context: Context, training: bool) -> Iterator[_StandIn]:
    if not context.weightless:
        with probe(network, training=training, stay_lazy=True):
            yield lambda tensor: tensor
        return
    with fake_forward(network) as fake:
        network.train(training)
        yield fake


class _Flow(Listener):
    """Marks each tensor with the units that it came through."""

    def __init__(self, units: dict[Node, Node], stand_in: _StandIn) -> None:
        self.graph: Graph = {}
        self._places: dict[Node, int] = {}
        self._of_parameter = {id(stand_in(node.value)): unit for node, unit in units.items()}
        self._of_module = {id(unit.value): unit for unit in units.values() if unit.kind == "module"}
        self._marks: Any = WeakIdKeyDictionary()

    def _marks_of(self, value: Any) -> set[Node]:
        found = (self._marks.get(memory_of(tensor), ()) for tensor in tensors_in(value))
        return set[Node]().union(*found)

    def _link(self, sources: set[Node], unit: Node) -> None:
        """A shared unit, such as a tied embedding, counts where it is first used."""
        place = self._places.setdefault(unit, len(self._places))
        self.graph.setdefault(unit, set())
        for source in sources:
            if self._places[source] < place:
                self.graph[source].add(unit)

    def enter_module(self, call: ModuleCall) -> None:
        if (unit := self._of_module.get(id(call.module))) is not None:
            self._link(self._marks_of((call.args, call.kwargs)), unit)

    def leave_operator(self, call: FunctionCall) -> None:
        inputs = tensors_in((call.args, call.kwargs))
        marks = self._marks_of(inputs)
        own = [self._of_parameter[id(each)] for each in inputs if id(each) in self._of_parameter]
        for unit in own:
            self._link(marks, unit)
        for tensor in tensors_in(call.output) if marks or own else ():
            self._marks[memory_of(tensor)] = marks | set(own)
