"""Trying the changes on the example batch, for effects that no attribute shows."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import tree_leaves
from trainprep._protocol import Context, finding
from trainprep.core._errors import RecipeError
from trainprep.core._trace.probe import probe
from trainprep.core._walk import Tree
from trainprep.stages._setattr.edits import Change, write


def _outputs(
    model: nn.Module, changes: list[Change], context: Context, key: str, seed: int = 0
) -> list[Tensor] | str:
    """The outputs in train mode with `changes` made, or why the model cannot run."""
    if any(nn.parameter.is_lazy(node.value) for node in Tree(model).tensors):
        return "it has lazy layers"
    batch = context.example(model, key)
    with probe(model, seed=seed), write(model, changes, context.instantiate, key), torch.no_grad():
        try:
            output = batch.run(model.train())
        except RecipeError as error:
            return str(error.__cause__ or error)
        return [leaf.clone() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _differ(these: list[Tensor], those: list[Tensor] | str) -> bool:
    if isinstance(those, str) or [each.shape for each in these] != [each.shape for each in those]:
        return True
    for this, that in zip(these, those, strict=True):
        if not this.is_floating_point():
            continue
        # Some GPU kernels do not repeat to the bit.
        slack = 1e-5 * float(this.nan_to_num(0, 0, 0).abs().max()) if this.numel() else 0.0
        if not torch.allclose(this, that, rtol=0, atol=slack, equal_nan=True):
            return True
    return False


def breaks_forward(
    model: nn.Module, changes: list[Change], context: Context, key: str
) -> Iterator[dict[str, Any]]:
    """Layers check their arguments in their constructors, which setting an attribute bypasses."""
    settings = [
        change
        for change in changes
        if change["attribute"] not in ("requires_grad", "training")
        if change["old"] != change["new"]
    ]

    def fails(count: int) -> bool:
        return isinstance(_outputs(model, settings[:count], context, key), str)

    if not settings or not isinstance(error := _outputs(model, settings, context, key), str):
        return
    if not fails(0):
        culprit = settings[bisect_left(range(1, len(settings)), True, key=fails)]
        message = (
            f"with `{culprit['attribute']}` set to {culprit['new']!r} by rule {culprit['rule']!r}, "
            f"the model no longer runs on the example batch: {error}"
        )
        yield finding("breaks_forward", "warning", culprit["path"], message, rule=culprit["rule"])


def inplace_changes_output(
    model: nn.Module, changes: list[Change], context: Context, key: str
) -> Iterator[dict[str, Any]]:
    toggles = [c for c in changes if c["attribute"].endswith("inplace") and c["old"] != c["new"]]
    if not toggles or isinstance(before := _outputs(model, [], context, key), str):
        return

    def changed_by(count: int) -> bool:
        return _differ(before, _outputs(model, toggles[:count], context, key))

    if changed_by(len(toggles)):
        culprit = toggles[bisect_left(range(1, len(toggles)), True, key=changed_by)]
        message = (
            f"`inplace: {str(culprit['new']).lower()}` here changes the model's outputs: something "
            "else, such as a skip connection, reads this layer's input afterwards. Unless that is "
            f"meant, exclude the layer from rule {culprit['rule']!r}."
        )
        yield finding("inplace", "warning", culprit["path"], message, rule=culprit["rule"])


def still_random(
    model: nn.Module, changes: list[Change], context: Context, key: str
) -> Iterator[dict[str, Any]]:
    first = _outputs(model, changes, context, key)
    if isinstance(first, list) and _differ(first, _outputs(model, changes, context, key, seed=1)):
        message = (
            "two train forwards on one batch still differ: the model draws random numbers that no "
            "dropout rate governs, as noise and sampling do."
        )
        yield finding("still_random", "warning", "", message)
