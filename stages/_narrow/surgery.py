"""Slicing tensors and setting sizes. What is left is an ordinary model."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from trainprep.core import Node, TrainprepError, Tree
from trainprep.core._errors import problem
from trainprep.core._settings import own_configs, set_dotted
from trainprep.core._trace.fake import substitute
from trainprep.core._trace.ordinary import in_place_of
from trainprep.stages._narrow.labels import memory_key, picked
from trainprep.stages._narrow.plan import SizeEdit, Slice


def slice_tensors(
    model: nn.Module, slices: list[Slice], key: str, sliced: dict[object, Tensor] | None = None
) -> None:
    """New tensors take the old ones' places, as a live graph would hold on to the old shapes.

    Args:
        sliced: is filled with their data, for another call with the same tensors and slices.
    """
    tree = Tree(model)
    by_node: dict[Node, list[Slice]] = defaultdict(list)
    for each in slices:
        node = tree[each.path]
        if list(node.value.shape[each.axis :][:1]) != [each.old]:
            text = f"its plan is for a model whose {each.path} has {each.old} on axis {each.axis}."
            raise TrainprepError(problem(key, text, f"Here its shape is {list(node.value.shape)}."))
        by_node[node].append(each)
    stand_ins: dict[int, Tensor] = {}
    sliced = {} if sliced is None else sliced
    for node, own in by_node.items():
        old = node.value
        if (memory := memory_key(old)) not in sliced:
            sliced[memory] = _sliced(old, own)
        stand_ins[id(old)] = in_place_of(old, sliced[memory])
    substitute(tree, stand_ins)
    for node in tree.modules:
        if isinstance(node.value, nn.RNNBase):
            node.value.flatten_parameters()


def _sliced(old: Tensor, slices: list[Slice]) -> Tensor:
    data = old.detach()
    indices = [(torch.tensor(each.kept, device=old.device), each.axis) for each in slices]
    # Rows of indices come first, while the first axis is whole.
    for kept, axis in sorted(indices, key=lambda each: (-each[0].ndim, each[1])):
        data = picked(data, axis, kept) if kept.ndim > 1 else data.index_select(axis, kept)
    if old.ndim == 4 and old.stride(1) == 1 and old.stride(3) > 1:
        return data.contiguous(memory_format=torch.channels_last)
    return data.contiguous()


def set_sizes(model: nn.Module, edits: list[SizeEdit]) -> None:
    tree = Tree(model, tensors=False)
    own_configs(tree, ((edit.module, edit.attribute) for edit in edits))
    for edit in edits:
        set_dotted(tree[edit.module].value, edit.attribute, edit.new)
    for encoder in (node.value for node in tree.modules):
        if isinstance(encoder, nn.TransformerEncoder):
            heads = (getattr(getattr(b, "self_attn", None), "num_heads", 0) for b in encoder.layers)
            if any(count % 2 for count in heads):  # as its constructor decides
                encoder.use_nested_tensor = False
