"""Running the example batch to see what the model does, on fake tensors where that is enough."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from torch import nn

from trainprep._protocol import Context
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError
from trainprep.core._trace.fake import fake_forward, needs_values
from trainprep.core._trace.probe import probe


class Outcome(NamedTuple):
    #: Whether a forward that would have told more needs the weights' values.
    incomplete: bool = False
    #: Why the batch ran in neither mode.
    error: RecipeError | None = None


def observe(
    model: nn.Module,
    batch: Batch,
    context: Context,
    watching: Callable[[], AbstractContextManager[object]],
    has_seen_all: Callable[[], bool],
) -> Outcome:
    """Train mode comes first, as it also runs auxiliary heads. One mode that runs is enough."""

    def attempts(modes: tuple[bool, ...], fake: bool) -> dict[bool, RecipeError]:
        failed = {}
        for training in modes:
            if has_seen_all():
                break
            try:
                with _running(model, batch, fake) as ready:
                    model.train(training)
                    with watching():
                        ready.run(model)
            except RecipeError as error:
                failed[training] = error
        return failed

    failed = attempts((True, False), fake=True)
    if context.dry and any(map(needs_values, failed.values())):
        return Outcome(incomplete=True)
    if failed and not context.dry and not has_seen_all():
        context.settle()
        failed = attempts(tuple(failed), fake=False)
    return Outcome(error=failed[True] if len(failed) == 2 else None)


@contextmanager
def _running(model: nn.Module, batch: Batch, fake: bool) -> Iterator[Batch]:
    if fake:
        with fake_forward(model) as faked:
            yield batch.map(faked)
    else:
        with probe(model):
            yield batch.to()
