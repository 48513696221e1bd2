"""The recipe's `shard`, and the strategy that it is for."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from trainprep._protocol import Options, Rule, Selection
from trainprep.core._errors import RecipeError, counted, problem

#: The value of `trainer.strategy` under which no rank constructs whole weights.
STRATEGY = "fsdp2"


def _unless_blank(value: Any) -> Any:
    is_blank = isinstance(value, Mapping) and all(item is None for item in value.values())
    return None if is_blank else value


class Shard(Options):
    """How `trainer=fsdp` divides the model among the ranks."""

    blocks: Annotated[
        Selection | None, BeforeValidator(_unless_blank, json_schema_input_type=Rule | str | None)
    ] = None
    """The modules whose weights are gathered together. The default is the repeated blocks."""
    replicas: PositiveInt = 1
    """The number of copies of the model, each sharded over its own part of the ranks."""
    tensor_parallel: PositiveInt = 1
    """The size of the mesh's `tensor_parallel` axis, for a LightningModule's `configure_model`."""


def shards(trainer: Mapping[str, Any]) -> bool:
    """Whether these arguments of a Trainer are those of `trainer=fsdp`."""
    return str(trainer.get("strategy")).lower() == STRATEGY


def check_precision(precision: Any) -> None:
    if str(precision) in ("16", "16-mixed", "64", "64-true"):
        text = f"is {precision}, which Lightning does not offer for a model that FSDP2 shards."
        hint = "Write bf16-mixed, bf16-true, 16-true or 32-true."
        raise RecipeError(problem("trainer.precision", text, hint))


def check_divides(keys: Shard, name: str, ranks: int) -> None:
    if ranks % (size := getattr(keys, name)):
        text = f"is {size}, which does not divide the {counted(ranks, 'rank')}."
        raise RecipeError(problem(f"shard.{name}", text))
