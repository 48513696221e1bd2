"""Seeing that all ranks call the same blocks.

FSDP does not know which block a collective is for. Ranks that skip different ones, as with
LayerDrop, would join the shards of two blocks without an error, or wait for ever.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from trainprep._compat.shards import called_units
from trainprep.core import Listener, ModuleCall, trace
from trainprep.core._errors import RecipeError, problem
from trainprep.core._trace.sharded import fsdp_units
from trainprep.core._walk import Tree

#: Each comparison waits for the device, so only the first training batches have one at each block.
BATCHES = 4


class SameBlocks(Listener):
    def __init__(self, trainer: Any) -> None:
        self._module, self._device = trainer.lightning_module, trainer.strategy.root_device
        tree = Tree(self._module, tensors=False)
        units = fsdp_units(tree)
        self._units, self._paths = [node.value for node in units], [node.path for node in units]
        self._left = BATCHES

    def step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._left:
            return training_step(*args, **kwargs)
        self._left -= 1
        with trace(self._module, self):
            output = training_step(*args, **kwargs)
        self._compare(len(self._paths))
        return output

    def backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(self._extremes(zlib.crc32(repr(called_units(self._units)).encode()))) > 1:
            raise _refusal("the ranks went through different blocks in this step")
        return backward(*args, **kwargs)

    def enter_module(self, call: ModuleCall) -> None:
        if call.path in self._paths:
            self._compare(self._paths.index(call.path))

    def _extremes(self, number: int) -> set[int]:
        ends = torch.tensor([-number, number], device=self._device)
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        return {abs(end) for end in ends.tolist()}

    def _compare(self, place: int) -> None:
        if len(places := self._extremes(place)) > 1:
            one, other = ([*self._paths, "the step's end"][at] for at in sorted(places))
            raise _refusal(f"one rank came to {one} and another to {other}")


def _refusal(seen: str) -> RecipeError:
    hint = (
        "Turn off what skips blocks by chance or by the batch, such as LayerDrop, or name "
        "modules here that every step calls."
    )
    return RecipeError(problem("shard.blocks", f"{seen}, but all must call the same.", hint))
