"""The mup stage's keys."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from trainprep._protocol import Number, Options, listed


def _several(values: list[int]) -> list[int]:
    if len(set(values)) < 2:
        raise ValueError("needs two widths or more.\nWrite, for example, [64, 128, 256].")
    return sorted(set(values))


class CoordinateCheck(Options):
    """Trains a few steps at several widths, to see that no layer's change grows with the width."""

    key: str
    """The recipe's key that sets the width, such as `vars.width`."""
    values: Annotated[list[PositiveInt], AfterValidator(_several)]
    """The widths."""
    steps: PositiveInt = 4
    """The optimizer's steps at each width."""
    seeds: PositiveInt = 3
    """The number of models at each width, over which the changes are averaged."""
    max_slope: Annotated[Number, Field(gt=0)] = 0.35
    """A layer fails if its change grows faster than this power of the width."""


class MupOptions(Options):
    base: Annotated[list[str], listed(str)] = Field(default=[])
    """The overrides that give the base model, on which the rate was tuned: `[vars.width=64]`."""
    scale: bool = True
    """False leaves the model and the optimizer as they are, and only runs the check."""
    coordinate_check: CoordinateCheck | None = None
    """Trains a few steps at several widths, and fails if a layer's change grows."""
    treat_as: Literal["adam", "sgd"] | None = None
    """Whose rules an optimizer gets that is neither of torch's Adam, AdamW and SGD."""
    links: dict[str, str] = Field(default={})
    """A saved recipe's interpolations, through which the overrides act. trainprep writes these."""

    @model_validator(mode="after")
    def _has_base(self) -> Self:
        if self.scale and not self.base:
            raise ValueError(
                "needs `base`.\nName the narrow model by overrides, as in `base: [vars.width=64]`."
            )
        return self
