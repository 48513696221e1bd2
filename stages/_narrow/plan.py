"""What narrow has decided."""

from typing import Any

from pydantic import Field

from trainprep._protocol import Change, Plan, PlanPart


class Slice(Change):
    """One axis of one tensor keeps these indices, and goes from `old` to `new` in size."""

    axis: int
    #: With `per_expert`, a list for each entry of the first axis.
    kept: list[int] | list[list[int]]
    old: int
    new: int


class SizeEdit(PlanPart):
    """A number that a module or its config has of a width, such as `num_heads`."""

    module: str
    #: Dotted, if it is the config's.
    attribute: str
    old: Any
    new: Any


class Narrowed(PlanPart):
    """One group that lost units."""

    path: str
    rule: str
    units: str
    by: str
    #: In channels, or in heads.
    before: int
    after: int
    #: One number for each unit, such as a key head with its query heads. None in `mode=plan`.
    importance: list[float] | None
    #: The indices into `importance` of the units that stay.
    kept: list[int]


class Whole(PlanPart):
    """One group that a rule selected, and that stays as it is."""

    path: str
    rule: str
    units: str
    reason: str
    operator: str | None = None


class NarrowPlan(Plan):
    changes: list[Slice] = Field(default_factory=list)  # type: ignore[assignment]
    sizes: list[SizeEdit] = Field(default_factory=list)
    groups: list[Narrowed] = Field(default_factory=list)
    whole: list[Whole] = Field(default_factory=list)
