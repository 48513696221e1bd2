"""What the exports share: a job's inputs and findings, its batch and its processor."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from trainprep._data.tokenizers import from_hub
from trainprep._protocol import Context
from trainprep._run.processing import hub_options
from trainprep._storage.scratch import Scratch
from trainprep.core._batch import Batch
from trainprep.core._configs import dummy_batch, transformer_in
from trainprep.core._errors import RecipeError, problem

KEY = "save.format"
OTHERWISE = "Leave `save.format` out, and open the run with trainprep.load."


@dataclass
class Export:
    """One attempt to write a folder for another library. It never changes `model`."""

    model: nn.Module
    context: Context
    #: The packaged task's name, and the manifest's `data`.
    task: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
    #: The manifest's `export`.
    record: dict[str, Any] = field(default_factory=dict)
    #: By the name of the check.
    warnings: dict[str, str] = field(default_factory=dict)
    #: Where new weights go, if the model was sharded.
    scratch: Scratch = field(default_factory=Scratch)

    @property
    def classes(self) -> list[str]:
        return list(self.data.get("classes", []))

    def batch(self, network: nn.Module) -> Batch:
        """The batch on which outputs are compared. One of `data` is padded, as `inputs` are not."""
        if self.context.data is not None and self.context.processor is not None:
            return list(self.context.batches(network, 1, KEY))[0]  # noqa: RUF015
        if self.context.has_batches:
            return self.context.example(network, KEY)
        if batch := dummy_batch(network):
            return batch
        text = "needs an example batch, to compare the outputs of a reload."
        raise RecipeError(problem(KEY, text, "Add `inputs` or `data`."))

    def save_processor(self, folder: Path) -> None:
        """Save the run's processor. A run that used none gets the model's own, if it has one."""
        processor = self.context.processor
        if processor is None:
            name = getattr(transformer_in(self.model), "name_or_path", None)
            with suppress(RecipeError):
                options = hub_options(self.context.recipe.get("model"))
                processor = from_hub("AutoProcessor", "processor", name, options)
        # A language model's rows are cut to save memory, and its prompts may be longer.
        if self.task != "causal_lm" and (limit := self.data.get("max_length")):
            processor = copy.deepcopy(processor)
            processor.model_max_length = limit
        if processor is not None:
            processor.save_pretrained(folder)
        self.record["processor"] = None if processor is None else type(processor).__name__
        if processor is None and self.classes:
            self.warn_of_transform("no image processor", "the transform for ImageNet")
        elif processor is not None:
            self.warn_of_transform("the model's own image transform")

    def warn_of_transform(self, held: str, used: str | None = None) -> None:
        """Say so if the run has `used` another transform than the folder holds."""
        if (self.context.recipe.get("data") or {}).get("transform"):
            used = "`data.transform`"
        if used:
            self.warnings["export_transform"] = (
                f"the export holds {held}, and the run used {used}. "
                "Prepare the images yourself, as the run did."
            )


@contextmanager
def no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
