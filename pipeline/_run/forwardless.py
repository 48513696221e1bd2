"""Probing a LightningModule that has no `forward`, since its steps call its network."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trainprep._compat.lightning import is_default_hook
from trainprep.core._walk import Node, Tree


@contextmanager
def network_as_forward(model: nn.Module) -> Iterator[list[str]]:
    """For the block, such a module calls its only network. Yields a note of that, once it has."""
    notes: list[str] = []
    if (network := _only_network(model)) is None:
        yield notes
        return

    @functools.wraps(network.value.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        notes[:] = [f"ran {network.path}, as {type(model).__name__} has no forward"]
        return network.value(*args, **kwargs)

    vars(model)["forward"] = forward
    try:
        yield notes
    finally:
        del vars(model)["forward"]


def _only_network(model: nn.Module) -> Node | None:
    if not is_default_hook(model, "forward"):
        return None
    tree = Tree(model)
    owners = {node.path.partition(".")[0] for node in tree.parameters}
    node = tree[owners.pop()] if len(owners) == 1 else None
    return node if node is not None and isinstance(node.value, nn.Module) else None
