"""Putting another module in a module's place, wherever the model holds it."""

from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import child_table
from trainprep.core._families import in_family
from trainprep.core._forwards import leave_fast_path
from trainprep.core._layers.fans import is_transposed_linear
from trainprep.core._modes import is_pinned, pin, set_mode
from trainprep.core._resize import Misfit, Resize, resizes
from trainprep.core._walk import Node, Tree, join, unwrap


def swap(place: Node, old: nn.Module, new: nn.Module) -> None:
    """Replace `old` under each of the parents of `place`, also in plain lists, tuples and dicts."""
    for owner, name in place.links:
        parent = owner.value
        if name in child_table(parent):
            child_table(parent)[name] = new
        else:
            attribute = name if name in vars(parent) else name.partition(".")[0]
            vars(parent)[attribute] = _swapped(vars(parent)[attribute], old, new, set())
        leave_fast_path(owner)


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


class Placer:
    """Gives a new layer the device, dtype and mode of the one whose place it takes."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        #: For each module, the device of the first tensor below it, and the first float's dtype.
        self._devices: dict[Node, torch.device] = {}
        self._dtypes: dict[Node, torch.dtype] = {}
        for node in reversed([node for node in tree.tensors if node.registered]):
            self._devices |= dict.fromkeys(node.ancestors(), node.value.device)
            if node.value.is_floating_point():
                self._dtypes |= dict.fromkeys(node.ancestors(), node.value.dtype)

    def match(self, old: Node, new: nn.Module) -> None:
        """Without parameters in `old`, the nearest tensors decide."""
        own, around = [n.value for n in Tree(old.value).parameters], (old, *old.ancestors())
        devices = [tensor.device for tensor in own] or map(self._devices.get, around)
        dtypes = [t.dtype for t in own if t.is_floating_point()] or map(self._dtypes.get, around)
        device, dtype = next(filter(None, devices), None), next(filter(None, dtypes), None)
        fresh = [node for node in Tree(new).nodes if self._tree.find(node.value) is None]
        if any(_misplaced(node.value, device, dtype) for node in fresh if node.kind != "module"):
            new.to(device=device, dtype=dtype)
        for layer in (node.value for node in fresh if node.kind == "module"):
            if is_pinned(old.value):
                pin(layer)
            else:
                set_mode(layer, old.value.training)


def _misplaced(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> bool:
    wrong_dtype = tensor.is_floating_point() and dtype not in (None, tensor.dtype)
    return wrong_dtype or device not in (None, tensor.device)


def carry(old: nn.Module, new: nn.Module) -> list[str]:
    """Hand over the tensors themselves, so that ties and optimizer state go with them."""
    source, carried = Tree(old), []
    transposed = is_transposed_linear(old) != is_transposed_linear(new)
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


def carry_resized(pairs: list[tuple[Node, nn.Module]]) -> list[dict[str, Resize]]:
    """Adapt old tensors to the new layers' shapes. For each pair, says how, by the tensor's name.

    All pairs come at once, as a head is known by its vocabulary. Tied tensors are tied again.
    """
    found: list[tuple[int, Misfit, Tensor]] = []
    for index, (old, new) in enumerate(pairs):
        source, around = Tree(old.value), [each.value for each in old.ancestors()]
        for node in Tree(new).tensors:
            given = source.get(node.path)
            if given is None or given.kind == "module" or not node.registered:
                continue
            is_lazy = any(map(nn.parameter.is_lazy, (given.value, node.value)))
            if not is_lazy and given.value.shape != node.value.shape:
                above = [*(each.value for each in node.ancestors()), *around]
                misfit = Misfit(node, tuple(given.value.shape), above, join(old.path, node.path))
                found.append((index, misfit, given.value))
    methods = resizes([misfit for _, misfit, _ in found])
    done: list[dict[str, Resize]] = [{} for _ in pairs]
    heirs: dict[tuple[int, tuple[int, ...]], Tensor] = {}
    for index, misfit, trained in found:
        method, node = methods.get(misfit.path), misfit.node
        if method is None or method.write is None:
            continue
        heir = heirs.setdefault((id(trained), misfit.new), node.value)
        if heir is node.value:
            method.write(heir.detach(), trained.detach())
            heir.requires_grad_(trained.requires_grad and node.kind == "parameter")
        else:
            for layer, name in node.links:
                setattr(layer.value, name, heir)
        done[index][node.path] = method
    return done
