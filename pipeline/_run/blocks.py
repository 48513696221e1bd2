"""The repeated blocks of a network: a depth each for `layer_decay`, and a unit each for FSDP."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

from torch import nn

from trainprep.core._walk import Node, Tree

_LISTS = (nn.ModuleList, nn.ModuleDict)
_CONTAINERS = (*_LISTS, nn.Sequential)


def is_layer(tree: Tree, node: Node) -> bool:
    """Whether a module has no parts that count on their own. An adapter belongs to its layer."""
    parts = {child.name for child in tree.children(node) if child.kind == "module"}
    return not parts - {"parametrizations"} or "base_layer" in parts


def blocks_of(tree: Tree) -> list[Node]:
    """The outermost repeated modules that are no mere groups of such, as a Swin stage is.

    It is empty for a network that repeats nothing but single layers.
    """

    @cache
    def parts(node: Node) -> list[Node]:
        below = [] if is_layer(tree, node) else tree.children(node)
        return [child for child in below if child.kind == "module" and matrices(child)]

    @cache
    def matrices(node: Node) -> list[int]:
        """The sizes of the weights with two axes or more. An adapted layer has one."""
        sizes = [
            size
            for child in tree.children(node)
            for size in (matrices(child) if child.kind == "module" else _size(child))
        ]
        return [sum(sizes)] if sizes and is_layer(tree, node) else sizes

    def listed(node: Node) -> Iterator[Node]:
        """The outermost members of containers below the node. Experts run side by side."""
        for part in parts(node):
            if isinstance(node.value, _CONTAINERS) and parts(part) and not is_group(part):
                yield part
            elif "expert" not in part.name:
                yield from listed(part)

    def is_group(node: Node) -> bool:
        """A container of blocks, unlike one that holds layers, or an attention and an MLP."""
        inner = [type(part.value) for part in parts(node) if parts(part)]
        if type(node.value) not in _CONTAINERS or not inner:
            return False
        siblings = (each for each in parts(node.owner or node) if each is not node)
        has_twin = any(
            [type(p.value) for p in parts(each) if parts(p)] == inner for each in siblings
        )
        return not (has_twin and len(set(inner)) == len(inner) > 1)

    def is_stage(node: Node) -> bool:
        """Whether most of the module is a run of equal parts with several matrices each."""
        inner = [each for each in listed(node) if len(matrices(each)) > 1]
        counts = Counter((each.owner, type(each.value)) for each in inner)
        repeated = [each for each in inner if counts[each.owner, type(each.value)] > 1]
        return 2 * sum(sum(matrices(each)) for each in repeated) > sum(matrices(node))

    stages = {type(node.value) for node in tree.modules if parts(node) and is_stage(node)}
    counts = Counter(type(node.value) for node in tree.modules)

    def find(node: Node) -> Iterator[Node]:
        for part in filter(parts, parts(node)):
            kind = type(part.value)
            if kind in _CONTAINERS:
                is_block = isinstance(node.value, _CONTAINERS) and not is_group(part)
            elif kind in stages or (counts[kind] == 1 and any(listed(part))):
                is_block = isinstance(node.value, _LISTS) and kind not in stages
            else:
                has_twin = sum(type(each.value) is kind for each in parts(node)) > 1
                is_block = isinstance(node.value, _CONTAINERS) or has_twin
            yield from [part] if is_block else find(part)

    return list(find(tree.root))


def _size(tensor: Node) -> list[int]:
    if tensor.kind != "parameter":
        return []
    if nn.parameter.is_lazy(tensor.value):
        return [1]
    return [tensor.value.numel()] if tensor.value.ndim > 1 else []
