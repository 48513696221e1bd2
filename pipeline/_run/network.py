"""The network inside a LightningModule."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trainprep._compat.lightning import is_default_hook, replaced_hook
from trainprep.core._errors import RecipeError, did_you_mean, problem
from trainprep.core._walk import Node, Tree


def find_network(module: nn.Module, root: str) -> nn.Module | None:
    if not root:
        return module
    node = Tree(module, tensors=False).get(root)
    return None if node is None else node.value


def network_at(module: nn.Module, root: str, key: str = "root", hint: str = "") -> nn.Module:
    if (network := find_network(module, root)) is None:
        paths = [node.path for node in Tree(module, tensors=False).modules if node.path]
        near = did_you_mean(root, [path for path in paths if path.count(".") <= root.count(".")])
        hint = hint or "It must exist by the end of the module's `setup` and `configure_model`."
        text = f"{type(module).__name__} has no module at {root!r}."
        raise RecipeError(problem(key, text, near, hint))
    return network


@contextmanager
def network_as_forward(model: nn.Module) -> Iterator[list[str]]:
    """For the block, a LightningModule without a `forward` calls its only network.

    Yields a list, which holds a note of that once it has happened.
    """
    notes: list[str] = []
    if (network := _only_network(model)) is None:
        yield notes
        return

    @functools.wraps(network.value.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        notes[:] = [f"ran {network.path}, as {type(model).__name__} has no forward"]
        return network.value(*args, **kwargs)

    with replaced_hook(model, "forward", forward):
        yield notes


def _only_network(model: nn.Module) -> Node | None:
    if not is_default_hook(model, "forward"):
        return None
    tree = Tree(model)
    owners = {node.path.partition(".")[0] for node in tree.parameters}
    node = tree[owners.pop()] if len(owners) == 1 else None
    return node if node is not None and isinstance(node.value, nn.Module) else None
