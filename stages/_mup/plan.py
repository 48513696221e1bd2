"""What the mup stage's plan holds."""

from pydantic import Field

from trainprep._protocol import Change, Plan, PlanPart


class Scaled(Change):
    """One parameter. Its `rule` is its class, and its factors are on the base model's settings."""

    rule: str
    std: float
    adam: float
    eps: float
    sgd: float
    #: What `apply` multiplies the values by. None if they are loaded, or not known.
    multiplied: float | None = None
    #: What the forward adds to the tensor, as a norm with `1 + weight` does.
    offset: float = 0.0


class LayerChange(PlanPart):
    path: str
    #: At each width, the root mean square of the change in the layer's output.
    changes: list[float]
    slope: float


class Coordinates(PlanPart):
    key: str
    values: list[int]
    steps: int
    max_slope: float
    layers: list[LayerChange]


class MupPlan(Plan):
    changes: list[Scaled] = Field(default_factory=list)  # type: ignore[assignment]
    treat_as: str | None = None
    coordinate_check: Coordinates | None = None
