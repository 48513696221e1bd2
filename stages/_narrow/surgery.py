"""Slicing tensors and setting sizes. What is left is an ordinary model."""

import copy
from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core import Node, TrainprepError, Tree
from trainprep.core._configs import is_config
from trainprep.core._errors import problem
from trainprep.core._trace.fake import copy_attributes, substitute
from trainprep.stages._narrow.labels import memory_key
from trainprep.stages._narrow.plan import SizeEdit, Slice


def slice_tensors(model: nn.Module, slices: list[Slice], key: str) -> None:
    """New tensors take the old ones' places, as a live graph would hold on to the old shapes."""
    tree = Tree(model)
    by_node: dict[Node, list[Slice]] = defaultdict(list)
    for each in slices:
        node = tree[each.path]
        if list(node.value.shape[each.axis :][:1]) != [each.old]:
            text = f"its plan is for a model whose {each.path} has {each.old} on axis {each.axis}."
            raise TrainprepError(problem(key, text, f"Here its shape is {list(node.value.shape)}."))
        by_node[node].append(each)
    stand_ins: dict[int, Tensor] = {}
    sliced: dict[object, Tensor] = {}
    for node, own in by_node.items():
        old = node.value
        if (memory := memory_key(old)) not in sliced:
            sliced[memory] = _sliced(old, own)
        new = sliced[memory].detach()
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        elif old.is_leaf:
            new.requires_grad_(old.requires_grad)
        copy_attributes(old, new)
        stand_ins[id(old)] = new
    substitute(tree, stand_ins)
    for node in tree.modules:
        if isinstance(node.value, nn.RNNBase):
            node.value.flatten_parameters()


def _sliced(old: Tensor, slices: list[Slice]) -> Tensor:
    data = old.detach()
    for each in sorted(slices, key=lambda each: each.axis):
        kept = torch.tensor(each.kept, device=old.device)
        data = data.index_select(each.axis, kept)
    if old.ndim == 4 and old.stride(1) == 1 and old.stride(3) > 1:
        return data.contiguous(memory_format=torch.channels_last)
    return data.contiguous()


def set_sizes(model: nn.Module, edits: list[SizeEdit]) -> None:
    tree = Tree(model, tensors=False)
    if any("." in edit.attribute for edit in edits):
        _own_configs(tree)
    for edit in edits:
        set_dotted(tree[edit.module].value, edit.attribute, edit.new)
    for encoder in (node.value for node in tree.modules):
        if isinstance(encoder, nn.TransformerEncoder):
            heads = (getattr(getattr(b, "self_attn", None), "num_heads", 0) for b in encoder.layers)
            if any(count % 2 for count in heads):  # as its constructor decides
                encoder.use_nested_tensor = False


def _own_configs(tree: Tree) -> None:
    """Another model may have been built from the same configs."""
    copies: dict[int, Any] = {}
    for node in tree.modules:
        if holds_settings(config := vars(node.value).get("config")):
            copy.deepcopy(config, copies)
    for own in (vars(node.value) for node in tree.modules):
        own.update(
            {k: copies[id(v)] for k, v in own.items() if id(v) in copies and holds_settings(v)}
        )


def holds_settings(value: Any) -> bool:
    """A transformers config, or the dataclass or namespace that a model of one's own has."""
    is_record = hasattr(value, "__dataclass_fields__") or "Namespace" in type(value).__name__
    is_data = hasattr(value, "__dict__") and not isinstance(value, (nn.Module, type))
    return is_data and (is_record or is_config(value))


def set_dotted(start: Any, attribute: str, value: Any) -> None:
    """A tuple stays one, though a plan stores it as a list. A frozen dataclass is set too."""
    *steps, name = attribute.split(".")
    own = vars(reduce(getattr, steps, start))
    if isinstance(old := own.get(name), tuple):
        value = torch.Size(value) if isinstance(old, torch.Size) else tuple(value)
    own[name] = value
