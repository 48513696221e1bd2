"""What the runner keeps true of a model while stages change it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from trainprep._protocol import Context
from trainprep._run.optimizer import optimizer_in_step
from trainprep.core._cut import rearm
from trainprep.core._walk import Tree


@contextmanager
def keeping_books(model: nn.Module, context: Context) -> Iterator[None]:
    """Follow the loaded tensors, the optimizer and the cuts through the block's edits."""
    marked = set(context.loaded)
    before = [node for node in Tree(model).tensors if not marked.isdisjoint(node.aliases)]
    with optimizer_in_step(context.optimizer, model):
        yield
    rearm(model)
    kept = {id(node.value) for node in before if not context.loaded.isdisjoint(node.aliases)}
    added = (context.loaded - marked) | context.carried
    tensors = Tree(model).tensors
    context.carried = set()
    context.loaded = {
        alias
        for node in tensors
        if id(node.value) in kept or not added.isdisjoint(node.aliases)
        for alias in node.aliases
    }
