"""Having all ranks reduce the same gradients, also where each uses other weights, as with experts.

FSDP packs the gradients that a rank happens to have into one buffer. Ranks with different ones
would add those of two weights without an error, or wait for ever.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from trainprep._compat.shards import zeros_for_missing_gradients
from trainprep.core._shards import is_dtensor
from trainprep.core._trace.sharded import fsdp_units
from trainprep.core._walk import Tree


class SameGradients:
    def __init__(self, trainer: Any, group: Any) -> None:
        self._group, self._device = group, trainer.strategy.root_device
        tree = Tree(trainer.lightning_module)
        self._units = [node.value for node in fsdp_units(tree)]
        self._parameters = [node.value for node in tree.parameters if node.registered]

    def backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        real = {id(each) for each in self._parameters if each.grad is not None}
        zeros: set[int] = set()

        def note(shard: torch.Tensor, is_real: bool) -> None:
            (real if is_real else zeros).add(id(shard))

        with zeros_for_missing_gradients(self._units, note):
            result = backward(*args, **kwargs)
        self._settle(zeros - real)
        return result

    def before_step(self, *_: Any) -> None:
        """For a module that optimizes by hand, and may call a loss's `backward` itself."""
        self._settle(set())

    @torch.no_grad()
    def _settle(self, unused: set[int]) -> None:
        """Average the whole gradients. As in one process, what no rank used has none."""
        flags = [each.grad is not None and id(each) not in unused for each in self._parameters]
        told = torch.tensor(flags, dtype=torch.int32, device=self._device)
        dist.all_reduce(told, dist.ReduceOp.MAX, group=self._group)
        for each, is_used in zip(self._parameters, told.tolist(), strict=True):
            if not is_used:
                each.grad = None
            elif not is_dtensor(each):
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad
                dist.all_reduce(each.grad.div_(self._group.size()), group=self._group)
