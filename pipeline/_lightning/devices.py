"""What the Trainer's device, precision and strategy mean for the stages."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainprep._compat.lightning import overrides
from trainprep._compat.torch import BatchNormBase
from trainprep._protocol import Context
from trainprep._run.ranks import is_distributed
from trainprep.core._modes import is_pinned
from trainprep.core._walk import Tree

_WEIGHT_DTYPES = {"64-true": torch.float64, "16-true": torch.float16, "bf16-true": torch.bfloat16}


def describe_training(context: Context, trainer: Any) -> None:
    context.device = trainer.strategy.root_device
    context.dtype = _WEIGHT_DTYPES.get(str(trainer.precision))
    context.autocast = trainer.precision_plugin.forward_context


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


def copy_from_first_rank(network: nn.Module, device: torch.device) -> None:
    """Sharding takes each piece from another rank's network, and broadcasts nothing."""
    for node in Tree(network).tensors:
        tensor = node.value
        if node.registered and not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
            sent = tensor.detach().to(device).contiguous()
            dist.broadcast(sent.reshape(-1).view(torch.uint8), 0)
            tensor.detach().copy_(sent)


class SyncInPlace:
    """Converts layers in place for `sync_batchnorm=True`.

    Lightning would swap in new layers, which have neither the old ones' pins nor their hooks.
    Frozen and dropped layers gather no statistics, so they are left as they are.
    """

    def __init__(self) -> None:
        self._converted: list[tuple[nn.Module, type[nn.Module]]] = []

    def apply(self, model: nn.Module) -> nn.Module:
        tree = Tree(model)
        for node in tree.modules:
            layer = node.value
            if not isinstance(layer, BatchNormBase) or not node.registered:
                continue
            idle = is_pinned(layer) or any(each.dropped for each in (node, *tree.children(node)))
            if not idle and not isinstance(layer, nn.SyncBatchNorm):
                self._converted.append((layer, type(layer)))
                layer.__class__ = nn.SyncBatchNorm
                vars(layer)["process_group"] = None
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        while self._converted:
            layer, cls = self._converted.pop()
            layer.__class__ = cls
            del layer.process_group
        return model
