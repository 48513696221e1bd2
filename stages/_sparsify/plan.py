"""What sparsify has decided."""

from pydantic import Field

from trainprep._protocol import Change, Plan, PlanPart
from trainprep._protocol.plan import UNSTORED
from trainprep.core._layers.fans import Layout


class Zeros(Change):
    """One weight, of whose `size` values `zeros` are zero after the stage."""

    by: str
    size: int
    zeros: int
    #: The N and M of its pattern.
    block: tuple[int, int] | None = None
    #: The mean of its values' scores. None in `mode=plan`.
    importance: float | None = None


class Region(PlanPart):
    """A view of a weight, and the mean squares of the inputs that the forward multiplied it by."""

    shape: list[int]
    stride: list[int]
    offset: int
    #: They broadcast to `shape` from `squares_shape`.
    squares: list[float]
    squares_shape: list[int]


class Ranking(PlanPart):
    """How to find one weight's zeros: the `count` lowest scores of each group."""

    layout: Layout
    #: `tensor`, `matrix` for each of a stack, `row` for each output, or the M of a pattern.
    groups: str | int
    count: int
    #: For Wanda. The regions are views of a weight with these strides.
    regions: list[Region] = Field(default_factory=list)
    stride: list[int] = Field(default_factory=list)

    def stored(self) -> dict[str, object]:
        return {**super().stored(), "layout": vars(self.layout)}


class SparsifyPlan(Plan):
    changes: list[Zeros] = Field(default_factory=list)  # type: ignore[assignment]
    #: By path. A stored plan has none, as the saved weights have their zeros.
    rankings: dict[str, Ranking] = Field(default_factory=dict, alias=UNSTORED)  # type: ignore[literal-required]
