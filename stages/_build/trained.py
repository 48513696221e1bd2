"""Build's `loaded: auto`: measuring which tensors hold trained values."""

import hashlib
import math
import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from trainprep.core._construct.provenance import has_loaders_mark
from trainprep.core._construct.watcher import storage_of
from trainprep.core._walk import Node, Tree
from trainprep.stages._build.adapters import Adapters

#: How many standard deviations the correlation of a matrix's rows must lie above a draw's.
_SIGMAS = 7.0
#: The part of a matrix that is measured, and the size below which training may not show in it.
_ROWS, _COLUMNS, _SMALL = 256, 4096, 1 << 14


def _readable(tree: Tree) -> list[Node]:
    nodes = (node for node in tree.tensors if node.kind != "tensor" and not node.dropped)
    nodes = (node for node in nodes if not nn.parameter.is_lazy(node.value))
    nodes = (node for node in nodes if node.value.is_floating_point() and node.value.numel())
    return [node for node in nodes if storage_of(node.value) is not None and not node.value.is_meta]


def _varies(tensor: Tensor) -> bool:
    values = tensor.detach().flatten()
    return bool((values != values[0]).any())


def digests(model: nn.Module) -> dict[str, bytes]:
    """By path, a hash of each tensor that is not one constant."""
    return {
        node.path: hashlib.sha1(_bytes(node.value), usedforsecurity=False).digest()
        for node in _readable(Tree(model))
        if _varies(node.value)
    }


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def whatever_the_seed(model: nn.Module, other: dict[str, bytes]) -> set[Node]:
    """The tensors that a construction under another seed, with these `digests`, gave as well.

    A constant tells nothing, and counts if the parameters beside it do.
    """
    tree, own = Tree(model), digests(model)
    same = {path for path, digest in own.items() if other.get(path) == digest}
    found: set[Node] = set()
    for nodes in _by_layer(_readable(tree)).values():
        varying = [node for node in nodes if node.path in own]
        if any(node.path in same and node.kind == "parameter" for node in varying):
            is_whole = all(node.path in same for node in varying)
            found.update(node for node in nodes if is_whole or node.path in same)
    return found


def _by_layer(nodes: Iterable[Node]) -> dict[Node | None, list[Node]]:
    layers: dict[Node | None, list[Node]] = {}
    for node in nodes:
        layers.setdefault(node.owner, []).append(node)
    return layers


def by_their_values(tree: Tree) -> set[Node]:
    """The trained tensors of a model whose construction nobody saw.

    transformers marks what it loads. Elsewhere a matrix is trained if its rows are more alike than
    those of any draw, and vectors and small matrices go by the layers around them.
    """
    nodes = _readable(tree)
    marked = {node for node in nodes if has_loaders_mark(node.value) and node.kind == "parameter"}
    models = {a for n in marked for a in n.ancestors() if vars(a.value).get("name_or_path")}
    adapters = Adapters(dict.fromkeys(node.path for node in nodes)).layers
    found: set[Node] = set()
    verdicts: dict[Node, bool] = {}
    layers = _by_layer(nodes)
    for node in (node for node in nodes if node.kind == "parameter"):
        if node in marked and not models.isdisjoint(node.ancestors()) and node.path not in adapters:
            verdicts[node] = True
        elif node.value.squeeze().ndim > 1:
            verdicts[node] = _correlation(node.value) > _SIGMAS
    order = [node for node in verdicts if node.path not in adapters]
    trained = [at for at, node in enumerate(order) if verdicts[node]]
    roles = {_role(order[at]) for at in trained}
    for node in order[trained[0] : trained[-1]] if trained else ():
        may_not_show = node.value.numel() < _SMALL or _role(node) in roles
        if may_not_show and models.isdisjoint(node.ancestors()):
            verdicts[node] = True
    for layer, own in layers.items():
        if decided := [verdicts[node] for node in own if node in verdicts]:
            is_trained = all(decided)
        else:
            has_moved = any(_varies(node.value) for node in own if node.kind == "parameter")
            is_trained = has_moved and _is_among_trained(layer, verdicts)
        found.update(node for node in own if verdicts.get(node, is_trained))
    return found


def _role(node: Node) -> tuple[str, torch.Size]:
    """What a tensor has in common with its like in the other blocks."""
    return re.sub(r"\d+", "", node.path), node.value.shape


def _is_among_trained(layer: Node | None, verdicts: dict[Node, bool]) -> bool:
    """Whether the nearest block around the layer that has matrices has a trained one."""
    for block in () if layer is None else (layer, *layer.ancestors()):
        start = block.path and f"{block.path}."
        if inside := [each for node, each in verdicts.items() if node.path.startswith(start)]:
            return any(inside)
    return False


def _correlation(weight: Tensor) -> float:
    """By how many standard deviations the rows are more correlated than independent draws.

    The sum of their squared correlations is close to chi-squared, whose cube root is normal.
    """
    matrix = weight.detach().squeeze().flatten(1)
    matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
    matrix = matrix[:_ROWS, :_COLUMNS].cpu().double()
    matrix = matrix[:, matrix.any(0)]  # such as the row of a pad token
    matrix = matrix - matrix.mean(1, keepdim=True)
    matrix = matrix[matrix.norm(dim=1) > 0]
    rows, columns = matrix.shape
    if rows < 2 or columns < 3:
        return 0.0
    unit = matrix / matrix.norm(dim=1, keepdim=True)
    pairs = rows * (rows - 1) / 2
    mean = float((unit @ unit.T).triu(1).square().sum()) * (columns - 1) / pairs
    variance = 2 / (9 * pairs)
    return float((mean ** (1 / 3) - 1 + variance) / math.sqrt(variance))
