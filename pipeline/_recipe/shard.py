"""The recipe's `shard`, and the strategy that it is for."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from trainprep._protocol import Options, Rule, Selection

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
