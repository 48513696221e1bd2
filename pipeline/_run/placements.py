"""Finding the place in which a model's forward runs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from trainprep.core._errors import RecipeError, TrainprepError

#: Puts the model on some device for a block, and then back.
Placement = Callable[[], AbstractContextManager[Any]]


def first_that_works(placements: Sequence[Placement], work: Callable[[], Any]) -> tuple[Any, int]:
    """What `work` gives in the first placement where it does not fail, and that one's index."""
    *earlier, last = placements
    for index, placement in enumerate(earlier):
        try:
            with placement():
                return work(), index
        except Exception as error:
            if not _may_depend_on_device(error):
                raise
    with last():
        return work(), len(earlier)


def tried_in_each(placements: Sequence[Placement], trial: Callable[[], Any]) -> Any:
    """As `first_that_works`, for a trial that returns the forward's error instead of raising it."""
    outcome = trial()
    for placement in placements[1:]:
        if not (isinstance(outcome, RecipeError) and _may_depend_on_device(outcome)):
            break
        with suppress(torch.OutOfMemoryError), placement():  # a trial must not end the run
            outcome = trial()
    return outcome


def _may_depend_on_device(error: BaseException) -> bool:
    while error.__cause__ is not None:
        error = error.__cause__
    # On CUDA, an index out of range would end in a device-side assert that names nothing.
    return not isinstance(error, (TrainprepError, IndexError, MemoryError, torch.OutOfMemoryError))
