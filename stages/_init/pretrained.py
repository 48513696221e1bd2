"""Telling which tensors of a handed-in model are pretrained, where nobody saw them being loaded."""

from torch import nn

from trainprep.core._construct.provenance import has_loaders_mark, loaded_layers
from trainprep.core._construct.watcher import storage_of
from trainprep.core._walk import Node
from trainprep.stages._init.slots import Slot, Slots


def looks_trained(slots: Slots) -> set[Node]:
    """What transformers marked as loaded, and the networks whose norm layers have learned.

    timm and torchvision leave no mark. Their networks count up to the last norm layer, since a
    head after it may be new, and so may adapters.
    """
    found = {node for node in slots.tree.tensors if _is_from_pretrained(node)}
    for model in slots.tree.modules:
        if not (layers := set(map(id, loaded_layers(model.value)))):
            continue
        inside = {node for node in slots.tree.parameters if _is_in(node, layers)}
        if found.isdisjoint(inside):  # a copy, whose tensors have lost their marks
            found |= inside
    norms = [
        layer
        for layer, own in slots.by_layer.items()
        if own[0].in_norm and own[0].node not in found
        if _has_learned(own, slots) or any(map(_was_given_a_file, layer.ancestors()))
    ]
    if norms:
        network = next(
            above
            for above in (*norms[0].ancestors(), slots.tree.root)
            if above is slots.tree.root or above in norms[-1].ancestors()
        )
        end = max(map(slots.order.__getitem__, norms))
        for layer, own in slots.by_layer.items():
            is_inside = layer is network or network in layer.ancestors()
            is_adapter = "lora" in layer.path or "adapter" in layer.path
            if is_inside and slots.order[layer] <= end and not is_adapter:
                found.update(slot.node for slot in own)
    return found


def _is_in(node: Node, layers: set[int]) -> bool:
    return node.owner is not None and id(node.owner.value) in layers


def _is_from_pretrained(node: Node) -> bool:
    """transformers 4 marks nothing, but keeps the file's memory, which torch cannot resize."""
    if has_loaders_mark(node.value):
        return True
    is_named = any(vars(layer.value).get("name_or_path") for layer in node.ancestors())
    storage = storage_of(node.value) if is_named and not nn.parameter.is_lazy(node.value) else None
    return storage is not None and not storage.resizable()


def _has_learned(norm: list[Slot], slots: Slots) -> bool:
    """Some constructors draw a norm's scales, but they leave its shifts at one value."""
    shifts = [slot.tensor for slot in norm if slots.is_bias(slot)]
    shifts = [s for s in shifts if not nn.parameter.is_lazy(s) and storage_of(s) is not None]
    return any(len(set(shift.flatten().tolist())) > 1 for shift in shifts)


def _was_given_a_file(layer: Node) -> bool:
    """timm notes where a model's weights are, if that is not the place that it knows."""
    source = vars(layer.value).get("pretrained_cfg")
    return isinstance(source, dict) and bool(source.get("file") or source.get("state_dict"))
