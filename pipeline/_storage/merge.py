"""Merging PEFT's adapters into a copy of the model."""

import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainprep._compat.transformers import forget_adapters
from trainprep._run.reload import eval_outputs
from trainprep._run.zeros import is_sparse
from trainprep._storage.copies import sharing_copy
from trainprep._storage.exporting import KEY, Export
from trainprep.core._configs import configs_in, first_line, pretrained_parts
from trainprep.core._errors import RecipeError, counted, listing, problem
from trainprep.core._sparse import has_filled_in, held_weights
from trainprep.core._trace.compare import difference
from trainprep.core._walk import Node, Tree

_UNMERGED = "Write save.format=adapter, which keeps the adapters apart."
#: A warning is given if rounding changes the update by more than this share of its norm.
_ROUNDED = 0.5


def inside_wrapper(model: nn.Module) -> Any:
    """The model that a PeftModel wraps, which holds the adapters. Any other model is itself."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def wrapped_layers(tree: Tree) -> list[Node]:
    """The outermost layers that PEFT has put in the place of others."""
    if "peft" not in sys.modules:
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    kinds = BaseTunerLayer, AuxiliaryTrainingWrapper
    found = {node: None for node in tree.modules if isinstance(node.value, kinds)}
    return [node for node in found if found.keys().isdisjoint(node.ancestors())]


def has_adapters(model: nn.Module) -> bool:
    return inside_wrapper(model) is not model or bool(wrapped_layers(Tree(model, tensors=False)))


def merged(job: Export) -> nn.Module:
    """A copy without adapters that gives the same outputs. Only adapted weights take new memory."""
    if not wrapped_layers(Tree(job.model, tensors=False)):
        text = "the adapter is a learnt prompt, which no weight can hold."
        raise RecipeError(problem(KEY, text, _UNMERGED))
    model: nn.Module = sharing_copy(inside_wrapper(job.model))
    tree, merge = Tree(model), _Merge()
    layers = wrapped_layers(tree)
    merge.sparse = {id(node.value) for node in held_weights(tree)}
    for node in layers:
        plain = merge.of_layer(node)
        for owner, name in node.links:
            setattr(owner.value, name, plain)
    merge.tie_again(model)
    for node in Tree(model, tensors=False).modules:
        forget_adapters(node.value)
    _compare(job, model)
    job.record["merged"] = len(layers)
    job.warnings |= merge.warnings()
    return model


def _compare(job: Export, model: nn.Module) -> None:
    """A merge rounds each weight anew, so half of the coarsest dtype's digits must agree."""
    weights = (node.value for node in Tree(model).parameters)
    step = max(torch.finfo(each.dtype).eps for each in weights if each.is_floating_point())
    batch = job.batch(model)
    got, expected = eval_outputs(model, batch), eval_outputs(job.model, batch)
    if found := difference(got, expected, tolerance=2 * max(step, 1e-7) ** 0.5):
        text = f"the merged model computes other outputs, of which one {found}."
        raise RecipeError(problem(KEY, text, _UNMERGED))


@dataclass
class _Merge:
    #: The ids of the weights whose zeros are held.
    sparse: set[int] = field(default_factory=set)
    #: By the path of their layer, the sparse weights that are dense now.
    filled: list[str] = field(default_factory=list)
    #: The squared norms of the updates, and of what rounding made of them.
    update: float = 0.0
    error: float = 0.0
    #: For each weight from before the merge, those that have taken its place.
    heirs: dict[Tensor, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    @torch.no_grad()
    def of_layer(self, node: Node) -> nn.Module:
        """Merge in full precision, into weights of the layer's own, and round once."""
        layer, before = node.value, dict[Tensor, Tensor]()
        for weight in Tree(layer).parameters:
            if type(old := weight.value) is nn.Parameter and old.is_floating_point():
                wide = old.to(torch.promote_types(old.dtype, torch.float32), copy=True)
                before[own := nn.Parameter(wide, requires_grad=False)] = old
                for owner, name in weight.links:
                    setattr(owner.value, name, own)
        try:
            plain = _unloaded(layer)
        except Exception as error:
            text = f"PEFT cannot merge the adapter of {node.path}."
            raise RecipeError(problem(KEY, text, first_line(error), _UNMERGED)) from error
        tree = Tree(plain)
        # Some of PEFT's layers register the merged weight anew.
        dtype = next(iter(before.values()), torch.empty(0)).dtype
        for own in (each.value for each in tree.parameters if each.value.is_floating_point()):
            if (old := before.get(own)) is None:
                own.data = own.to(dtype)
            else:
                self._round(own, old, node.path)
        return plain

    def _round(self, own: Tensor, old: Tensor, path: str) -> None:
        rounded = own.to(old.dtype)
        self.update += float(torch.dist(own, old.to(own.dtype))) ** 2
        self.error += float(torch.dist(own, rounded.to(own.dtype))) ** 2
        if id(old) in self.sparse or is_sparse(old):
            zeros = 1 - int(old.count_nonzero()) / old.numel()
            self.filled += [path] if has_filled_in(rounded, zeros) else []
        own.data = rounded
        self.heirs[old].append(own)

    def tie_again(self, model: nn.Module) -> None:
        """Weights that were tied stay so if they are still equal. Otherwise the config says so."""
        tree, is_untied = Tree(model), False
        for old, heirs in self.heirs.items():
            first, *others = [old, *heirs] if tree.find(old) else heirs
            for other in others:
                if not torch.equal(first, other):
                    is_untied = True
                    continue
                for owner, name in tree.node_of(other).links:
                    setattr(owner.value, name, first)
        for part in pretrained_parts(tree) if is_untied else []:
            _untie(part.value)

    def warnings(self) -> dict[str, str]:
        found = {}
        if self.filled:
            found["zeros_lost"] = (
                f"the merge fills in the zeros of {counted(len(self.filled), 'sparse weight')}: "
                f"{listing(self.filled, 3)}. They hold with save.format=adapter, or if you "
                "sparsify `pretrained/` in a run of its own."
            )
        if self.error > _ROUNDED**2 * self.update:
            share = (self.error / self.update) ** 0.5
            found["merge_rounding"] = (
                "the adapters' updates are small beside the steps of the weights' dtype, and the "
                f"merge rounds them by {share:.0%} of their size. {_UNMERGED}"
            )
        return found


def _unloaded(layer: Any) -> nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if hasattr(type(layer), "unload_and_optionally_merge_module"):
            options = {"merge": True, "safe_merge": False, "adapter_names": None}
            plain = layer.unload_and_optionally_merge_module(**options)
        else:
            layer.merge()
            plain = layer.get_base_layer()
    return cast("nn.Module", plain)


def _untie(model: Any) -> None:
    """transformers has one switch for all of a model's ties, so each name needs its own tensor."""
    for _, config in configs_in(model.config):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
    for node in Tree(model).parameters:
        for owner, name in node.links[1:]:
            setattr(owner.value, name, nn.Parameter(node.value.detach().clone()))
