"""Lazy layers, which have no shapes until their first forward."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from trainprep._compat.torch import LAZY_HOOKS, ConvBase
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError
from trainprep.core._trace.fake import fake_forward
from trainprep.core._trace.probe import kept_lazy, probe
from trainprep.core._trace.snapshot import kept_attributes
from trainprep.core._walk import Node, Tree


def lazy_layers(tree: Tree) -> list[Node]:
    """The modules that hold a tensor without a shape."""
    owners = (node.owner for node in tree.tensors if is_lazy(node.value))
    return list(dict.fromkeys(owner for owner in owners if owner is not None))


def materialise(model: nn.Module, batch: Batch, seed: int = 0) -> None:
    """Construct the lazy layers that `batch` reaches, from `seed`. Nothing else changes."""
    for training in (False, True):  # an auxiliary head runs only in train mode
        if not (layers := lazy_layers(Tree(model))):
            return
        with probe(model, seed=seed, training=training), torch.no_grad():
            _try_forward(model, batch, layers, required=not training)


def lazy_shapes(model: nn.Module, batch: Batch) -> dict[str, list[int]]:
    """By path, the shapes that `materialise` would give, found on fake tensors."""
    paths = [node.path for node in Tree(model).tensors if is_lazy(node.value)]
    with fake_forward(model) as fake, torch.no_grad():
        for training in (False, True):
            if layers := lazy_layers(Tree(model)):
                model.train(training)
                _try_forward(model, batch.map(fake), layers, required=not training)
        tree = Tree(model)
        return {p: list(tree[p].value.shape) for p in paths if not is_lazy(tree[p].value)}


def _try_forward(model: nn.Module, batch: Batch, layers: list[Node], required: bool) -> None:
    for layer in layers:  # a probe cannot take back the statistics of a norm born inside it
        layer.value.training = False
    try:
        batch.to().run(model)
    except RecipeError:
        if required:
            raise


def materialise_shapes(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give lazy tensors these shapes, by path, without a forward. The caller sets their values."""
    tree = Tree(model)
    layers = lazy_layers(tree)
    for node in tree.tensors:
        path = next((alias for alias in node.aliases if alias in shapes), None)
        if path is not None and is_lazy(node.value):
            node.value.materialize(tuple(shapes[path]))
    for module in (layer.value for layer in layers):
        # Other classes finish at their first forward, as they do after load_state_dict.
        if type(module).__module__.startswith("torch.nn") and not module.has_uninitialized_params():
            _become_ordinary(module)


def _become_ordinary(module: Any) -> None:
    """Turn one of torch's lazy layers into its ordinary class."""
    if isinstance(module, nn.Linear):
        module.in_features = module.weight.shape[1]
    elif isinstance(module, ConvBase):
        shape = module.weight.shape
        module.in_channels = shape[0] if module.transposed else shape[1] * module.groups
    elif (sized := module.weight if module.affine else module.running_mean) is not None:
        module.num_features = len(sized)
    for hook in LAZY_HOOKS:
        module.__dict__.pop(hook).remove()
    module.__class__ = module.cls_to_become


@contextmanager
def rehearsal(model: nn.Module) -> Iterator[None]:
    """Whatever the block materialises is lazy again afterwards."""
    with ExitStack() as undo:
        for node in Tree(model).nodes:
            if issubclass(type(node.value), LazyModuleMixin):
                undo.enter_context(kept_attributes([node.value]))
            elif is_lazy(node.value):
                undo.enter_context(kept_lazy(node.value))
        yield
