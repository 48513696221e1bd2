"""Saying so where a model's zeros are lost, or will be."""

import torch
from torch import Tensor, nn

from trainprep._compat.torch import buffer_table, has_values
from trainprep._protocol import Finding, finding
from trainprep.core._errors import counted, listing
from trainprep.core._sparse import (
    Sparsity,
    has_filled_in,
    has_pattern,
    held_weights,
    hold_zeros,
    release_zeros,
)
from trainprep.core._timed import ever_trainable
from trainprep.core._walk import Node, Tree

#: A matrix is sparse from this share of zeros on, in a sample of about so many values.
_SPARSE, _SAMPLE = 0.2, 1 << 14
#: Fewer values than this may be zero by design, as those of a hand-made filter are.
_SMALLEST = 64


def lost_zeros(model: nn.Module) -> list[Finding]:
    """Warnings, given once, for the zeros and the patterns that a stage has just undone."""
    filled, broken = [], []
    for node, (share, block) in held_weights(Tree(model)).items():
        if not has_values(node.value):
            continue
        if has_filled_in(node.value, share) or _has_emptied(node.value, share):
            filled.append(node.path)
            release_zeros(node)
        elif block and not has_pattern(node.value, block):
            broken.append(node.path)
            hold_zeros(node, Sparsity(share))
    found = []
    if filled:
        message = (
            f"the stage wrote over the zeros of {listing(filled, 3)}, which will train as dense "
            "weights. Put `sparsify` after this stage."
        )
        found.append(finding("zeros_lost", "warning", filled[0], message, paths=filled))
    if broken:
        message = (
            f"the zeros of {listing(broken, 3)} are held, but have lost their N:M pattern. Put "
            "`sparsify` after the stage that changes these weights."
        )
        found.append(finding("pattern_lost", "warning", broken[0], message, paths=broken))
    return found


def _has_emptied(weight: Tensor, share: float) -> bool:
    """Whether most of the kept values are gone, as after an init to zeros or to the identity."""
    return int(weight.count_nonzero()) < (1 - share) * weight.numel() / 4


def unheld_zeros(model: nn.Module, loaded: set[str]) -> list[Finding]:
    """A warning for the loaded sparse weights that training is about to fill in."""
    if not loaded:
        return []
    tree = Tree(model)
    held = held_weights(tree)
    paths = [
        node.path
        for node in ever_trainable(tree)
        if node.path in loaded and node not in held
        if not _has_own_mask(node) and is_sparse(node.value)
    ]
    if not paths:
        return []
    message = (
        f"training will fill in the zeros of {counted(len(paths), 'sparse weight')}: "
        f"{listing(paths, 3)}. To hold them, add the stage "
        "`sparsify: {rules: {held: {amount: 0}}}`."
    )
    return [finding("fills_in", "warning", paths[0], message, paths=paths)]


def _has_own_mask(node: Node) -> bool:
    buffers = () if node.parent is None else buffer_table(node.parent).values()
    return any(each is not None and each.shape == node.value.shape for each in buffers)


def is_sparse(weight: Tensor) -> bool:
    """Rows and columns of zeros are padding or unused inputs, and a diagonal is an init."""
    if nn.parameter.is_lazy(weight) or not has_values(weight) or weight.layout != torch.strided:
        return False
    if weight.ndim < 2 or weight.numel() < _SMALLEST:
        return False
    rows = weight.detach()[:: max(weight.numel() // _SAMPLE, 1)]
    filled = (rows.flatten(1) if len(rows) > 1 else weight.detach()[0].flatten()[None]).ne(0).cpu()
    if filled.count_nonzero() <= len(filled) or filled.all():
        return False
    filled = filled[filled.any(1)]
    if len(filled) > 3:  # of fewer rows, a column is all zeros by chance
        filled = filled[:, filled.any(0)]
    return 1 - float(filled.float().mean()) >= _SPARSE
