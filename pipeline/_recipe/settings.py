"""The recipe's top-level keys."""

from typing import Annotated, Any

from pydantic import Field

from trainprep._protocol import Selection, Target, one_of
from trainprep._recipe.shard import Shard
from trainprep._recipe.training import TrainingKeys


class Settings(TrainingKeys):
    """A trainprep recipe."""

    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    """Decides every random value. 0 on the command line; in Python, `torch.initial_seed()`."""
    mode: Annotated[str, one_of("prep", "fit", "test", "plan", "inspect")] = "prep"
    """What the command does."""
    model: Target | None = None
    """The `_target_` that constructs the model, and its arguments."""
    inputs: dict[str, Any] = {}  # noqa: RUF012
    """An example batch, by the name of forward's argument."""
    data: Target | None = None
    """The `_target_` of a LightningDataModule, DataLoader or Dataset."""
    stages: dict[str | int, Any] = {}  # noqa: RUF012
    """The stages by name, in the order in which they run."""
    trainer: dict[str, Any] = {}  # noqa: RUF012
    """Arguments of Lightning's Trainer."""
    shard: Shard = Shard()
    """How `trainer=fsdp` divides the model among the ranks."""
    inspect: Selection | None = None
    """The selector that filters `mode=inspect`."""
    vars: dict[str, Any] = {}  # noqa: RUF012
    """Values of your own, for `${vars.name}`."""
