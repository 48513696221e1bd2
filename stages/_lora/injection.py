"""Having PEFT add the adapters of a plan."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core import RecipeError, Tree
from trainprep.core._adapters import ADAPTER, adapted_layers, lora_targets
from trainprep.core._errors import listing, problem
from trainprep.core._extras import optional
from trainprep.core._forwards import leave_fast_path
from trainprep.core._modes import is_pinned, pin
from trainprep.core._random import isolated_rng
from trainprep.core._trace.fake import faker_of, is_fake, substitute
from trainprep.core._trace.snapshot import kept_attributes
from trainprep.stages._lora.plan import LoraPlan


def inject(model: nn.Module, plan: LoraPlan, key: str) -> None:
    """Add the adapters, and freeze all else but `plan.trained`."""
    peft, before = optional("peft", "peft", key), Tree(model)
    root = before[plan.root].value
    config = _config(peft, root, plan)
    with isolated_rng(plan.seed), warnings.catch_warnings(), _fakes_on_meta(before):
        warnings.simplefilter("ignore")  # the plan's findings say what matters
        peft.inject_adapter_in_model(config, root, ADAPTER)
        # As `get_peft_model` does: half precision would round small updates away.
        peft.tuners.tuners_utils.cast_adapter_dtype(root, ADAPTER)
    after = Tree(model)
    _check_targets(after, plan, key)
    trained = {before[path] for path in plan.trained}
    for node in before.parameters:
        node.value.requires_grad_(node in trained)
    for change in plan.changes:
        dropout = after[f"{change.path}.lora_dropout.{ADAPTER}"].value
        if isinstance(dropout, nn.Dropout):
            dropout.p = change.dropout
    _match_modes(before, after)


@contextmanager
def _fakes_on_meta(tree: Tree) -> Iterator[None]:
    """PEFT calls `.to`, which fails on fake parameters. What the block adds turns fake after it."""
    fakes = [node.value for node in tree.parameters if is_fake(node.value)]
    if not fakes:
        yield
        return
    mode, metas = faker_of(tree), {id(fake): _blank(fake, "meta") for fake in fakes}
    substitute(tree, metas)
    try:
        yield
    finally:
        after, old = Tree(tree.root.value), {id(metas[id(fake)]): fake for fake in fakes}
        new = (n.value for n in after.parameters if not (id(n.value) in old or tree.find(n.value)))
        substitute(after, old | {id(each): mode.fake(_blank(each, "cpu")) for each in new})


def _blank(like: Tensor, device: str) -> Tensor:
    values = torch.empty(like.shape, dtype=like.dtype, device=device)
    return nn.Parameter(values, like.requires_grad)


def _config(peft: Any, root: nn.Module, plan: LoraPlan) -> Any:
    def inside(path: str) -> str:
        return path.removeprefix(f"{plan.root}.") if plan.root else path

    sizes = {inside(change.path): (change.r, change.alpha) for change in plan.changes}
    return peft.LoraConfig(
        **lora_targets(sizes, [node.path for node in Tree(root, tensors=False).modules]),
        lora_dropout=max(change.dropout for change in plan.changes),
        use_rslora=plan.rslora,
        use_dora=plan.dora,
        init_lora_weights=plan.init == "kaiming" or plan.init,
        trainable_token_indices={inside(path): ids for path, ids in plan.tokens.items()} or None,
        base_model_name_or_path=getattr(root, "name_or_path", None) or None,
    )


def _check_targets(after: Tree, plan: LoraPlan, key: str) -> None:
    """PEFT reads some names in its own way, such as those of experts that transformers fused."""
    adapted = {node.path for node in adapted_layers(after) if hasattr(node.value, "lora_A")}
    if odd := sorted(adapted ^ {change.path for change in plan.changes}):
        text = f"PEFT does not adapt the selected layers alone: it differs at {listing(odd, 3)}."
        raise RecipeError(problem(key, text, "Leave those layers out with `exclude`."))


def _match_modes(before: Tree, after: Tree) -> None:
    """An adapter is in the mode of its layer, and is pinned with it."""
    for node in after.modules:
        is_new = before.find(node.value) is None
        if is_new and node.owner is not None and before.find(node.owner.value) is not None:
            old = before[node.path].value
            for part in Tree(node.value, tensors=False).modules:
                if before.find(part.value) is None:
                    part.value.training = old.training
                    if is_pinned(old):
                        pin(part.value)
            leave_fast_path(node.owner)


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Take out, after the block, the adapters that it adds."""
    tree = Tree(model)
    flags = [(node.value, node.value.requires_grad) for node in tree.parameters]
    try:
        with kept_attributes(node.value for node in tree.modules):
            yield
    finally:
        for parameter, flag in flags:
            parameter.requires_grad = flag
