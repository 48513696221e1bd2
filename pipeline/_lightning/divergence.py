"""Telling that a fit has diverged: its weights or buffers are not finite, or its loss stays so."""

import math
from typing import Any

from torch import Tensor, nn

from trainprep._protocol import Finding, finding
from trainprep._run.ranks import Ranks
from trainprep.core._errors import counted
from trainprep.core._finite import Soundness, fetched, registered
from trainprep.core._walk import Tree

#: Batches between two checks, each of which reads the weights once and waits for the device.
_INTERVAL = 50
#: So many non-finite losses in a row stay so. Fewer are enough if the fit ends with them.
_STREAK, _LAST_STREAK = 20, 5


class Divergence:
    """Keeps a fit's losses on the device, and reads them and the weights only when asked."""

    def __init__(self, trainer: Any, network: nn.Module, ranks: Ranks) -> None:
        self._trainer, self._network, self._ranks = trainer, network, ranks
        self._soundness = Soundness(trainer.lightning_module)
        #: The losses of each batch since the last check. The last entry is the running batch's.
        self._losses: list[list[Tensor]] = [[]]
        self._batches = self._streak = 0
        self._sound_at = trainer.global_step

    def see_loss(self, loss: Tensor) -> None:
        self._losses[-1].append(loss.detach().mean())

    def end_batch(self) -> bool:
        """Whether a check is due. All ranks give the same answer."""
        losses = self._losses[-1]
        self._losses.append([])
        self._batches += 1
        if self._batches % _INTERVAL == 0:
            return True
        is_free = self._trainer.world_size == 1 and all(loss.is_cpu for loss in losses)
        return is_free and not all(map(math.isfinite, losses))

    def check(self, at_end: bool = False) -> Finding | None:
        """The first fault that any rank sees. All ranks must call it together."""
        own = self.in_tensors() or self._in_losses(at_end)
        found = next(filter(None, self._ranks.exchange(own)), None)
        if found is None:
            self._sound_at = self._trainer.global_step
        return found

    def in_tensors(self) -> Finding | None:
        """This rank's weights and buffers that are not finite."""
        spoiled = self._soundness.spoiled(registered(self._trainer.lightning_module))
        if not spoiled:
            return None
        tree, step = Tree(self._network), self._trainer.global_step
        paths = [(tree.find(node.value) or node).path for node, _ in spoiled]
        (first, what), others = spoiled[0], len(spoiled) - 1
        text = f"the {first.kind} holds {what} after {counted(step, 'step')}"
        text += f", and {counted(others, 'other tensor')} went non-finite too" if others else ""
        if 0 < self._sound_at < step:
            text += f"; all were finite after {self._sound_at:,}"
        cause = "a rate that is too high, or a batch that gives NaN"
        return _finding(paths[0], text, cause, step=max(step - 1, 0), paths=paths[:20])

    def _in_losses(self, at_end: bool) -> Finding | None:
        *ended, running = self._losses
        self._losses = [running]
        values = iter(fetched([loss for batch in ended for loss in batch]))
        for batch in filter(None, ended):
            is_finite = [math.isfinite(next(values)) for _ in batch]
            self._streak = 0 if all(is_finite) else self._streak + 1
        limit = min(_STREAK, self._trainer.num_training_batches)
        if at_end:
            limit = min(limit, _LAST_STREAK, self._batches)
        if self._streak < max(limit, 1):
            return None
        text = f"the loss has been NaN or infinite in the last {self._streak:,} batches"
        cause = "an overflow in the forward, or data whose targets are all missing"
        return _finding("", text, cause, step=max(self._trainer.global_step - 1, 0))


def _finding(path: str, text: str, cause: str, **more: Any) -> Finding:
    return finding("finite", "error", path, f"{text}. Likely cause: {cause}.", cause=cause, **more)
