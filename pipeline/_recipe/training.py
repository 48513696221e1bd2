"""The recipe's keys for data, training and saving."""

from typing import Any, Literal

from pydantic import PositiveInt

from trainprep._protocol import Options


class BatchLayout(Options):
    """How a batch of `data` reaches the model."""

    inputs: dict[str, str | int] | None = None
    """For each argument of forward, the batch's key or index."""
    target: str | int | None = None
    """The batch's key or index that holds the target."""
    size: PositiveInt = 32
    """The batch size, where `data` is a Dataset."""


class Save(Options):
    """What a run writes."""

    weights: bool = True
    """Whether to write `model.safetensors`."""
    format: Literal["safetensors", "pretrained"] = "safetensors"
    """`pretrained` also writes a folder that transformers opens alone."""


class TrainingKeys(Options):
    batch: BatchLayout = BatchLayout()
    save: Save = Save()
    task: Any = None
    optimizer: Any = None
    scheduler: Any = None
    ckpt_path: str | None = None
