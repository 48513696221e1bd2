"""Ordinary tensors in the place of others, such as those that were made in inference mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainprep._compat.torch import has_values
from trainprep.core._trace.fake import copy_attributes, substitute
from trainprep.core._trace.snapshot import kept_attributes
from trainprep.core._walk import Tree


def in_place_of(old: Tensor, data: Tensor) -> Tensor:
    """A tensor of the old one's kind, with this data."""
    new = data.detach()
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    elif old.is_leaf:
        new.requires_grad_(old.requires_grad)
    copy_attributes(old, new)
    return new


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or not has_values(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


@contextmanager
def with_ordinary_tensors(model: nn.Module) -> Iterator[Tree]:
    """Leave inference mode, in which operators come whole and no listener sees their products.

    Tensors made in it take no writes and no gradients, so others stand in, on the same memory.
    """
    with torch.inference_mode(False):
        tree, stand_ins = Tree(model), {}
        for old in (node.value for node in tree.tensors if not node.dropped):
            if _is_plain(old) and old.is_inference():
                place = old.untyped_storage(), old.storage_offset(), old.shape, old.stride()
                stand_ins[id(old)] = in_place_of(old, old.new_empty(0).set_(*place))
        if not stand_ins:
            yield tree
            return
        with kept_attributes(node.value for node in tree.modules):
            substitute(tree, stand_ins)
            yield Tree(model)
