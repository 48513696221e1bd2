"""The prune stage's plan."""

from typing import Any

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from trainprep._protocol import Change, Plan, PlanPart
from trainprep.core._cut.spec import Cut


class Total(TypedDict):
    before: int
    after: int


class CountEdit(PlanPart):
    """A new layer count, index or per-layer list, at a dotted attribute of a module."""

    module: str
    attribute: str
    old: Any
    new: Any


class Rows(PlanPart):
    """A tensor outside the blocks has a part for each along `axis`. These indices stay."""

    path: str
    axis: int
    kept: list[int]


class Removal(PlanPart):
    """The paths in `counts` are those after the renumbering, and all others those before."""

    #: By the path of a container, the names of the entries to take out.
    entries: dict[str, list[str]]
    counts: list[CountEdit]
    #: What a removed first block holds for all the others, and its path in the block after it.
    handed_on: dict[str, str] = Field(default_factory=dict)
    rows: list[Rows] = Field(default_factory=list)


class Block(PlanPart):
    """One entry of a container that `remove` chose from, under its path before the stage."""

    path: str
    #: 1 minus the mean cosine of its input and output. None if it was not measured.
    influence: float | None
    kept: bool


class PruneChange(Change):
    #: The kind of node that goes, and a tensor's shape. A count has `old` and `new` instead.
    dropped: str | None = None
    shape: list[int] | None = None
    aliases: list[str] | None = None
    old: Any = None
    new: Any = None


class PrunePlan(Plan):
    changes: list[PruneChange] = Field(default_factory=list)  # type: ignore[assignment]
    removal: Removal | None
    cut: Cut | None
    blocks: list[Block] | None = None
    flops: Total | None = None
    needed_inputs: list[str] | None = None
    no_gradient: list[str] | None = None
    unseen: list[str] | None = None
    parameters: Total | None = None
    bytes: Total | None = None
