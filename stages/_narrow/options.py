"""The keys of the narrow stage."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from trainprep._protocol import Options, Rule, Rules, listed, one_of

_Units = Annotated[str, one_of("inner", "heads", "stream")]


def _share_or_count(value: Any) -> int | float:
    forms = "Write a share, such as 0.75, or a whole number of channels or heads."
    if isinstance(value, str):
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            raise ValueError(f"expected a number, got {value!r}.\n{forms}") from None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or value != value:
        raise ValueError(f"expected a number, got {value!r}.\n{forms}")
    if value <= 0:
        raise ValueError(
            f"{value} would leave nothing.\n"
            "The least is `keep: 1`, for one unit. To take whole blocks out, use `prune.remove`."
        )
    if value > 1 and value % 1 != 0:
        raise ValueError(f"{value} is neither a share nor a whole number.\n{forms}")
    return int(value) if value > 1 else value


class NarrowRule(Rule):
    keep: Annotated[int | float, BeforeValidator(_share_or_count)]
    """How much of each group stays: a share, or a whole number of channels or heads."""
    units: Annotated[list[_Units], listed(_Units), Field(min_length=1)] = Field(default=["inner"])
    """`inner` for hidden units and channels, `heads`, `stream` for the residual width."""
    by: Annotated[str, one_of("activation", "gradient", "magnitude", "random")] = "activation"
    """What decides which units stay."""
    round_to: Annotated[int, Field(ge=1, strict=True)] = 1
    """The channels that stay are a multiple of this."""
    per_expert: bool = False
    """Whether each of several experts stacked in one tensor keeps its own best units."""


class NarrowOptions(Options):
    rules: Rules[NarrowRule]
    """Rules by name. Where two take the same group, the later one counts."""
    batches: Annotated[int, Field(ge=1, strict=True)] = 8
    """The most batches over which `by: activation` and `by: gradient` are summed."""

    @model_validator(mode="after")
    def _has_a_rule(self) -> "NarrowOptions":
        if not self.rules:
            raise ValueError("has no rule.\nWrite `rules: {all: {keep: 0.75}}`.")
        return self
