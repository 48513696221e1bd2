"""Dividing a network into FSDP's units: the modules whose weights are gathered together."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from trainprep._compat.lightning import is_default_hook
from trainprep._protocol import Rule
from trainprep._run.blocks import blocks_of
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._walk import Node, Tree

KEY = "shard.blocks"


@dataclass
class Units:
    #: Each unit with the parameters that it gathers. A unit comes after those inside it.
    held: dict[Node, list[Node]]
    #: The parameters that every rank keeps whole: scalars, and those that no unit's call covers.
    whole: list[Node]
    #: The blocks that were left to the unit around them, by the reason.
    merged: dict[str, list[str]] = field(default_factory=dict)


def units_of(tree: Tree, blocks: Rule | None, bypassed: Container[str] = ()) -> Units:
    """The units of a network. `bypassed` has the paths of modules that are used without a call."""
    roots = list(_called(tree, [tree.root], bypassed))
    chosen = {*roots, *_called(tree, _selected(tree, blocks), bypassed)}
    parameters = [node for node in tree.parameters if node.registered]
    scalars = [node for node in parameters if not node.value.ndim]
    parameters = [node for node in parameters if node.value.ndim]
    tied = _tied(parameters, chosen)
    chosen -= tied
    chosen |= _of_other_dtypes(parameters, chosen, bypassed)
    held = _by_unit(parameters, chosen)
    # Without a unit around them, the blocks would not know of each other, and never prefetch.
    outer = {above for unit in chosen if held[unit] for above in unit.ancestors()}
    units = [node for node in reversed(tree.modules) if node in chosen]
    return Units(
        {unit: held[unit] for unit in units if held[unit] or unit in outer},
        [*scalars, *held[None]],
        {"share a weight with a layer outside": sorted(n.path for n in tied)} if tied else {},
    )


def _selected(tree: Tree, blocks: Rule | None) -> list[Node]:
    if blocks is None:
        return blocks_of(tree)
    if blocks.param:
        text = "selects tensors, but FSDP gathers whole modules."
        raise RecipeError(problem(f"{KEY}.param", text, "Use `type` or `path`."))
    layers = set(blocks.layers(tree, KEY)) - {tree.root}
    if not (blocks.type or blocks.path):
        return [node for node in blocks_of(tree) if node in layers]
    return [node for node in layers if layers.isdisjoint(node.ancestors())]


def _called(tree: Tree, nodes: Iterable[Node], bypassed: Container[str]) -> Iterator[Node]:
    """The modules, with its parts in the place of one that is never called as a whole."""
    for node in nodes:
        has_steps = hasattr(node.value, "training_step") or is_default_hook(node.value, "forward")
        if has_steps or node.path in bypassed or type(node.value).forward is nn.Module.forward:
            parts = [child for child in tree.children(node) if child.kind == "module"]
            yield from _called(tree, parts, bypassed)
        elif node.registered and not node.dropped:
            yield node


def _units_around(node: Node, units: set[Node]) -> list[set[Node]]:
    """For each way from the root to a node, the units on it."""
    ways = [way for owner, _ in node.links for way in _units_around(owner, units)] or [set()]
    distinct = {frozenset(way | ({node} & units)) for way in ways}
    return [set(way) for way in distinct]


def _tied(parameters: list[Node], units: set[Node]) -> set[Node]:
    """The units that hold a parameter which is also reached from outside them."""
    found: set[Node] = set()
    for node in parameters:
        ways = _units_around(node, units)
        found |= set.union(*ways) - set.intersection(*ways)
    return found


def _by_unit(parameters: list[Node], units: set[Node]) -> dict[Node | None, list[Node]]:
    held: dict[Node | None, list[Node]] = defaultdict(list)
    for node in parameters:
        held[next((each for each in node.ancestors() if each in units), None)].append(node)
    return held


def _of_other_dtypes(
    parameters: list[Node], units: set[Node], bypassed: Container[str]
) -> set[Node]:
    """FSDP wants one dtype among what a unit trains, so the layers of other ones become units."""
    trained = [node for node in parameters if node.value.requires_grad]
    layers: set[Node] = set()
    for unit, nodes in _by_unit(trained, units).items():
        if unit is not None:
            own = [node.value.dtype for node in nodes if node.owner is unit]
            ((usual, _),) = Counter(own or [node.value.dtype for node in nodes]).most_common(1)
            layers |= {n.owner for n in nodes if n.owner and n.value.dtype != usual}
    layers = {node for node in layers if type(node.value).forward is not nn.Module.forward}
    layers = {node for node in layers if node.path not in bypassed}
    layers -= _tied(parameters, units | layers)
    for unit, nodes in _by_unit(trained, units | layers).items():
        if unit is not None and len(kinds := {n.value.dtype: n.path for n in nodes}) > 1:
            shown = listing(f"{path} is {dtype}" for dtype, path in kinds.items())
            text = f"FSDP needs one dtype among the weights that train together, but {shown}."
            hint = "Freeze one of them, or set `stages.build.dtype`."
            raise RecipeError(problem(KEY, text, hint))
    return layers
