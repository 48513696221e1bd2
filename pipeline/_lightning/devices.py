"""What the Trainer's device, precision and strategy mean for the stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainprep._compat.lightning import materialise, overrides
from trainprep._protocol import Context
from trainprep._run.ranks import is_distributed
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._walk import Tree

_WEIGHT_DTYPES = {"64-true": torch.float64, "16-true": torch.float16, "bf16-true": torch.bfloat16}


def describe_training(context: Context, trainer: Any) -> None:
    context.device = trainer.strategy.root_device
    context.dtype = _WEIGHT_DTYPES.get(str(trainer.precision))
    context.autocast = trainer.precision_plugin.forward_context


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[torch.dtype]:
    """Yields the default that comes back after the block."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield before
    finally:
        torch.set_default_dtype(before)


def widen_for_restore(trainer: Any) -> None:
    """Lightning restores a module before it casts it, which would round `64-true` weights."""
    if str(trainer.precision) == "64-true":
        trainer.lightning_module.double()


def may_shard(trainer: Any) -> bool:
    """Whether the network may be in pieces by the time of `on_fit_start`."""
    if trainer.strategy.restore_checkpoint_after_setup:
        return True
    replicates = type(trainer.strategy).__name__ == "DDPStrategy"
    configures = overrides(trainer.lightning_module, "configure_model")
    return configures and is_distributed() and not replicates


def materialise_others(trainer: Any, networks: list[nn.Module]) -> None:
    """For one meta tensor beside the networks, Lightning would wipe and redraw them too."""
    tree = Tree(trainer.lightning_module)
    ours = [tree.node_of(each) for each in networks]
    around = {above for node in ours for above in node.ancestors()}
    for node in (child for above in around for child in tree.children(above)):
        if node.kind == "module" and node not in around and node not in ours:
            materialise(node.value, trainer.strategy.root_device)
    left = (node for node in Tree(trainer.lightning_module).tensors if node.registered)
    if empty := [node.path for node in left if node.value.is_meta]:
        text = f"for {listing(empty)} on the meta device, Lightning would redraw all weights."
        raise RecipeError(problem("model", text, "Construct these on the CPU."))


def copy_from_first_rank(network: nn.Module, device: torch.device) -> None:
    """Sharding takes each piece from another rank's network, and broadcasts nothing."""
    for node in Tree(network).tensors:
        tensor = node.value
        if node.registered and not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
            sent = tensor.detach().to(device).contiguous()
            dist.broadcast(sent.reshape(-1).view(torch.uint8), 0)
            tensor.detach().copy_(sent)
