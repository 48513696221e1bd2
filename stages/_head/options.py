"""The head stage's keys."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from trainprep._protocol import Options, PathName, one_of

TOKEN_POOLS = ("token_mean", "first_token", "last_token")
_POOLS = one_of(
    *("auto", "spatial_mean", *TOKEN_POOLS, "flatten", "none"),
    **dict.fromkeys(("mean", "avg"), "auto"),
    **dict.fromkeys(("first", "cls"), "first_token"),
    spatial="spatial_mean",
    token="token_mean",
    last="last_token",
)
_LAYOUTS = one_of("auto", "channels_first", "channels_last", "sequence_first")


class HeadOptions(Options):
    out_features: Annotated[int, Field(gt=0)]
    """The number of outputs, such as classes."""
    pool: Annotated[str, _POOLS] = "auto"
    """How positions become one vector. `auto` is the mean over a map's positions or over tokens."""
    layout: Annotated[str, _LAYOUTS] = "auto"
    """Which axes hold the batch and the features. `auto` asks the layers that computed them."""
    output: PathName | None = None
    """The key or index of the part to read, of an output with several. Default: the first."""
    mask: str | Literal[False] | None = None
    """The argument of forward that marks real tokens. Default: the usual names. False: none."""
    bias: bool = True
    """Whether the linear layer has a bias."""

    @model_validator(mode="before")
    @classmethod
    def _none_is_a_pool(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("pool", "") in (None, "None"):
            return {**data, "pool": "none"}
        return data
