"""Putting another module in a module's place, wherever the model holds it."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import child_table
from trainprep.core._construct.provenance import Provenance
from trainprep.core._construct.weightless import weightless
from trainprep.core._families import has_class, in_family
from trainprep.core._forwards import leave_fast_path
from trainprep.core._modes import is_pinned, pin, set_mode
from trainprep.core._walk import Node, Tree, unwrap


def swap(model: nn.Module, place: Node, old: nn.Module, new: nn.Module) -> None:
    """Replace `old` under each of the parents of `place`, also in plain lists, tuples and dicts."""
    for owner, name in place.links:
        parent = owner.value
        if name in child_table(parent):
            child_table(parent)[name] = new
        else:
            attribute = name if name in vars(parent) else name.partition(".")[0]
            vars(parent)[attribute] = _swapped(vars(parent)[attribute], old, new, set())
        leave_fast_path(model, parent)


def _swapped(held: Any, old: nn.Module, new: nn.Module, opened: set[int]) -> Any:
    if isinstance(held, nn.Module):
        return new if unwrap(held) is old else held
    if isinstance(held, tuple):
        items = [_swapped(item, old, new, opened) for item in held]
        if all(item is before for item, before in zip(items, held, strict=True)):
            return held
        return getattr(type(held), "_make", type(held))(items)
    if isinstance(held, (list, dict)) and id(held) not in opened:
        opened.add(id(held))
        for key in list(held) if isinstance(held, dict) else range(len(held)):
            held[key] = _swapped(held[key], old, new, opened)
    return held


def settle_in(tree: Tree, old: Node, new: nn.Module) -> None:
    """Give the new layer the old one's device, dtype and mode. What it borrowed has them."""
    around = (_tensors_below(tree, node) for node in old.ancestors())
    device = dtype = None
    for node in chain(Tree(old.value).parameters, _tensors_below(tree, old), *around):
        device = device or node.value.device
        if node.value.is_floating_point():
            dtype = node.value.dtype
            break
    own = [node for node in Tree(new).nodes if tree.find(node.value) is None]
    if any(_misplaced(node.value, device, dtype) for node in own if node.kind != "module"):
        new.to(device=device, dtype=dtype)
    for layer in (node.value for node in own if node.kind == "module"):
        if is_pinned(old.value):
            pin(layer)
        else:
            set_mode(layer, old.value.training)


def _tensors_below(tree: Tree, top: Node) -> Iterator[Node]:
    pending = [iter([top])]
    while pending:
        node = next(pending[-1], None)
        if node is None:
            pending.pop()
        elif node.kind == "module":
            pending.append(iter(tree.children(node)))
        elif node.registered:
            yield node


def _misplaced(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> bool:
    wrong_dtype = tensor.is_floating_point() and dtype not in (None, tensor.dtype)
    return wrong_dtype or device not in (None, tensor.device)


def carry(old: nn.Module, new: nn.Module) -> list[str]:
    """Hand over the tensors themselves, so that ties and optimizer state go with them."""
    source, carried = Tree(old), []
    transposed = has_class(old, "Conv1D") != has_class(new, "Conv1D")  # transformers' Linear
    flipped = in_family(old, "deconv") != in_family(new, "deconv")
    for node in Tree(new).tensors:
        found = source.get(node.path)
        if found is None or found.kind == "module" or not node.registered:
            continue
        if any(map(nn.parameter.is_lazy, (found.value, node.value))):
            continue
        is_weight = node.path == "weight"
        value = found.value.T if transposed and is_weight and found.value.ndim == 2 else found.value
        if value.shape != node.value.shape or (flipped and is_weight):
            continue
        if value is found.value and found.kind == node.kind and type(value) is type(node.value):
            for layer, name in node.links:
                setattr(layer.value, name, value)
        else:
            node.value.detach().copy_(value.detach())
            if found.kind == node.kind:
                node.value.requires_grad_(found.value.requires_grad)
        carried.append(node.path)
    return carried


def constructed(make: Callable[[], nn.Module], *, dry: bool) -> tuple[nn.Module, set[str]]:
    """A new layer, without weights for a `dry` model, and the paths of what it loaded itself."""
    if dry:
        return weightless(make)
    with Provenance() as provenance:
        layer = make()
    return layer, provenance.loaded_paths(layer)
