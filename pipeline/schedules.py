"""Learning-rate schedules with a warm-up, for the recipe's `scheduler`. They count steps."""

import math
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

__all__ = ["cosine", "linear"]


def cosine(
    optimizer: Optimizer, total_steps: int, warmup: float = 0.05, floor: float = 0.0
) -> LambdaLR:
    """Rise for `warmup` steps (below 1, a share of all), then fall on half a cosine.

    The rate ends at `floor` times its peak.
    """
    return _schedule(optimizer, True, total_steps, warmup, floor)


def linear(
    optimizer: Optimizer, total_steps: int, warmup: float = 0.05, floor: float = 0.0
) -> LambdaLR:
    """As `cosine`, but fall on a straight line."""
    return _schedule(optimizer, False, total_steps, warmup, floor)


@dataclass(frozen=True)
class _Factor:
    curved: bool
    total: int
    warmup: int
    floor: float

    def at(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        done = min(1.0, (step - self.warmup) / max(1, self.total - self.warmup))
        left = (1 + math.cos(math.pi * done)) / 2 if self.curved else 1 - done
        return self.floor + (1 - self.floor) * left


def _schedule(
    optimizer: Optimizer, curved: bool, total: int, warmup: float, floor: float
) -> LambdaLR:
    if warmup < 0 or not 0 <= floor <= 1:
        raise ValueError("warmup must be at least 0, and floor between 0 and 1")
    factor = _Factor(curved, total, round(warmup * total if warmup < 1 else warmup), floor)
    # A function stays out of the checkpoint, so a resume for more epochs stretches the schedule.
    return LambdaLR(optimizer, lambda step: factor.at(step))
