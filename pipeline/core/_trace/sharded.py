"""What a probe does on a sharded model, so that a trace sees what it would see on a whole one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.shards import (
    fsdp_parts,
    is_under_fsdp,
    kept_local_tensors,
    start_fsdp_afresh,
    traceable_dtensors,
)
from trainprep.core._shards import is_dtensor
from trainprep.core._trace.snapshot import Snapshot, kept_attributes
from trainprep.core._walk import OWN_PREFIX, Node, Tree

_SHARD = f"{OWN_PREFIX}_shard"


def holds_shards(tree: Tree) -> bool:
    """Whether FSDP2 or tensor parallelism has divided the model among the ranks."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return any(is_dtensor(node.value) for node in tree.parameters) or uses_fsdp(tree)


def uses_fsdp(tree: Tree) -> bool:
    return bool(fsdp_parts(node.value for node in tree.modules))


def fsdp_units(tree: Tree) -> list[Node]:
    """The modules that `fully_shard` was called on."""
    return [node for node in tree.modules if hasattr(node.value, "reshard")]


def is_gathered_from_outside(tree: Tree) -> bool:
    """Whether some weights are gathered only by the call of a module around the model."""
    shards = (node for node in tree.parameters if is_dtensor(node.value))
    under = (node for node in shards if node.parent is not None and is_under_fsdp(node.parent))
    return any(not fsdp_parts(each.value for each in node.ancestors()) for node in under)


def own_class(module: nn.Module) -> type:
    """A module's class, without the subclass that `fully_shard` gives it."""
    first, *others = type(module).__bases__
    return others[-1] if first.__name__ == "FSDPModule" and others else type(module)


def stands_for(tensor: Tensor) -> Tensor:
    """The model's own parameter, for one that FSDP has gathered in a probe; else the tensor."""
    own: Tensor = vars(tensor).get(_SHARD, tensor) if isinstance(tensor, nn.Parameter) else tensor
    return own


@contextmanager
def resharded(tree: Tree) -> Iterator[Tree]:
    """In the block, FSDP is between two steps. After it, FSDP is as it was, also after an error.

    That includes weights that it had gathered, gradients that it has yet to reduce, and not having
    run at all, as its first forward fixes the dtypes. No rank waits for another here.
    """
    if not holds_shards(tree):
        yield tree
        return
    modules = [node.value for node in tree.modules]
    parts = fsdp_parts(modules)
    tables = [vars(part) for part in parts]
    with ExitStack() as undo:
        undo.enter_context(kept_attributes(modules))
        undo.enter_context(Snapshot([*tables, *(v for table in tables for v in table.values())]))
        undo.enter_context(traceable_dtensors())
        start_fsdp_afresh(parts, _link)
        tree = Tree(tree.root.value)
        shards: list[Any] = [node.value for node in tree.parameters if is_dtensor(node.value)]
        undo.enter_context(kept_local_tensors(shards))
        if torch.accelerator.is_available() and any(map(_is_on_accelerator, shards)):
            undo.callback(torch.accelerator.synchronize)  # FSDP's streams, whose events are dropped
        yield tree


def _is_on_accelerator(shard: Any) -> bool:
    return bool(shard.device_mesh.device_type != "cpu")


def _link(gathered: Tensor, shard: Tensor) -> None:
    vars(gathered)[_SHARD] = shard
