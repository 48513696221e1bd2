"""What the lora stage stores."""

from pydantic import Field

from trainprep._protocol import Change, Plan


class Adapter(Change):
    r: int
    alpha: int | float
    dropout: float


class LoraPlan(Plan):
    changes: list[Adapter]  # type: ignore[assignment]
    seed: int
    rslora: bool
    dora: bool
    init: str
    #: The path of the module that PEFT is given, and which gets the `peft_config`.
    root: str = ""
    #: The parameters that train in full, by their paths before the stage.
    trained: list[str] = Field(default_factory=list)
    #: By the path of a table over the vocabulary, its rows that train.
    tokens: dict[str, list[int]] = Field(default_factory=dict)
