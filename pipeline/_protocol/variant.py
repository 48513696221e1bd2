"""The model that a run with further overrides would have at the running stage."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import nn
from torch.optim import Optimizer

from trainprep.core._batch import Batch
from trainprep.core._construct.deferred import Deferred

#: No values; values that wait in `deferred`; or values in memory.
Values = Literal["none", "pending", "drawn"]


class Variant(NamedTuple):
    model: nn.Module
    deferred: Deferred | None
    #: Whether the overrides gave any key another value than the run has.
    differs: bool
    #: Gives a batch for the model, from real data if there is any.
    batch: Callable[[], Batch]
    #: Makes the recipe's optimizer over these groups, without the recipe's own.
    optimizer: Callable[[list[dict[str, Any]]], Optimizer]


class Variants(Protocol):
    def __call__(self, overrides: Sequence[str], key: str, values: Values, seed: int) -> Variant:
        """Build it, without `build.weights`. A failure is a RecipeError that starts with `key`."""
