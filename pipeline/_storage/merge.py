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
from trainprep._storage.scratch import Scratch
from trainprep.core._batch import Batch
from trainprep.core._configs import configs_in, first_line, pretrained_parts
from trainprep.core._errors import RecipeError, counted, listing, problem
from trainprep.core._sparse import has_filled_in, held_weights
from trainprep.core._trace.compare import difference
from trainprep.core._trace.probe import placement, probe
from trainprep.core._trace.tracer import Listener, ModuleCall, trace
from trainprep.core._walk import Node, Tree

_UNMERGED = "Write save.format=adapter, which keeps the adapters apart."
#: A warning is given if rounding changes the update by more than this share of its norm.
_ROUNDED = 0.5
#: Half of float32's digits, as a share of the largest output.
_TOLERANCE = 7e-4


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
    trained = inside_wrapper(job.model)
    model: nn.Module = sharing_copy(trained)
    tree, merge = Tree(model), _Merge(job.scratch)
    layers = wrapped_layers(tree)
    merge.sparse = {id(node.value) for node in held_weights(tree)}
    batch = job.batch(model)
    with trace(trained, _InPlaceOfAdapters(layers, merge)):
        expected = eval_outputs(job.model, batch)
    for node in layers:
        plain = merge.of_layer(node)
        for owner, name in node.links:
            setattr(owner.value, name, plain)
    merge.tie_again(model)
    for node in Tree(model, tensors=False).modules:
        forget_adapters(node.value)
    _compare("the merged model", eval_outputs(model, batch), expected)
    job.record["merged"] = len(layers)
    job.warnings |= merge.warnings()
    return model


def _compare(what: str, got: Any, expected: Any) -> None:
    if found := difference(got, expected, tolerance=_TOLERANCE):
        text = f"{what} computes other outputs, of which one {found}."
        raise RecipeError(problem(KEY, text, _UNMERGED))


def _wide_outputs(layer: nn.Module, batch: Batch) -> Any:
    dtype = torch.promote_types(placement(layer)[1] or torch.float32, torch.float32)
    with probe(layer, dtype=dtype):
        return eval_outputs(layer, batch.to(dtype=dtype))


class _InPlaceOfAdapters(Listener):
    """Merges each layer as the trained model calls it, and goes on with the merged one's output.

    In half precision, rounding moves a deep model's outputs as far as a wrong merge would. So each
    layer is compared before it is rounded, and the whole models with the same rounded layers.
    """

    def __init__(self, layers: list[Node], merge: "_Merge") -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer

        self._layers = {n.path: n for n in layers if isinstance(n.value, BaseTunerLayer)}
        self._merge = merge

    def leave_module(self, call: ModuleCall) -> None:
        if call.returned and (node := self._layers.get(call.path)) is not None:
            batch = Batch(call.args, call.kwargs, key=KEY)
            call.output = eval_outputs(self._merge.of_layer(node, batch), batch)


@dataclass
class _Merge:
    scratch: Scratch
    #: The ids of the weights whose zeros are held.
    sparse: set[int] = field(default_factory=set)
    #: By the path of their layer, the sparse weights that are dense now.
    filled: list[str] = field(default_factory=list)
    #: The squared norms of the updates, and of what rounding made of them.
    update: float = 0.0
    error: float = 0.0
    #: For each weight from before the merge, those that have taken its place.
    heirs: dict[Tensor, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    done: dict[Node, nn.Module] = field(default_factory=dict)

    @torch.no_grad()
    def of_layer(self, node: Node, batch: Batch | None = None) -> nn.Module:
        """Merge in full precision, into weights of the layer's own, compare, and round once."""
        if node in self.done:
            return self.done[node]
        layer, before = node.value, dict[Tensor, Tensor]()
        for weight in Tree(layer).parameters:
            if type(old := weight.value) is nn.Parameter and old.is_floating_point():
                wide = old.to(torch.promote_types(old.dtype, torch.float32), copy=True)
                before[own := nn.Parameter(wide, requires_grad=False)] = old
                for owner, name in weight.links:
                    setattr(owner.value, name, own)
        expected = None if batch is None else _wide_outputs(layer, batch)
        try:
            self.done[node] = plain = _unloaded(layer)
        except Exception as error:
            text = f"PEFT cannot merge the adapter of {node.path}."
            raise RecipeError(problem(KEY, text, first_line(error), _UNMERGED)) from error
        if batch is not None:
            _compare(f"once merged, {node.path}", _wide_outputs(plain, batch), expected)
        tree = Tree(plain)
        # Some of PEFT's layers register the merged weight anew.
        dtype = next(iter(before.values()), torch.empty(0)).dtype
        for own in (each.value for each in tree.parameters if each.value.is_floating_point()):
            if (old := before.get(own)) is None:
                own.data = self.scratch.kept(own.data.to(dtype))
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
        own.data = self.scratch.kept(rounded.data)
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
