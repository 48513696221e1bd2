"""The keys of a verify stage."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trainprep._protocol import Number, Options, Rule, Rules, one_of

_Spread = Annotated[Number, Field(ge=0)]
_Share = Annotated[Number, Field(ge=0, le=1)]

BOUNDS = ("min", "max", "min_std", "max_std", "max_dead", "max_saturated")


class VerifyRule(Rule):
    """Bounds on the outputs of the selected layers."""

    min: Number | None = None
    """No value may be below this."""
    max: Number | None = None
    """No value may be above this."""
    min_std: _Spread | None = None
    """The least standard deviation."""
    max_std: _Spread | None = None
    """The greatest standard deviation."""
    max_dead: _Share | None = None
    """The greatest share, from 0 to 1, of channels or features that are zero in every batch."""
    max_saturated: _Share | None = None
    """The greatest share, from 0 to 1, of values at a flat end of the layer's own range."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.param:
            raise ValueError(
                "`param` names tensors, but bounds are on the outputs of layers.\n"
                "Select the layers by `type` or `path`."
            )
        for low, high in (("min", "max"), ("min_std", "max_std")):
            if {low, high} <= self.bounds.keys() and self.bounds[low] > self.bounds[high]:
                raise ValueError(f"`{low}` is above `{high}`, so no output can meet both.")
        return self

    @property
    def bounds(self) -> dict[str, float]:
        return {name: bound for name in BOUNDS if (bound := getattr(self, name)) is not None}


class VerifyOptions(Options):
    batches: Annotated[int, Field(ge=1)] = 2
    """How many batches to measure, if the data has as many."""
    on_fail: Annotated[str, one_of("error", "warn", warning="warn")] = "error"
    """`error` ends the run at a failed check; `warn` reports it and goes on."""
    backward: bool = True
    """Whether to check gradients, with one backward pass on the first batch."""
    rules: Rules[VerifyRule] = Field(default_factory=dict)
    """Bounds by name. Where rules overlap, the later one wins for each bound."""
