"""Further passes of a batch, for the checks that change one thing and compare."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from trainprep._protocol import Context
from trainprep.core._batch import Batch
from trainprep.core._errors import TrainprepError
from trainprep.core._lockstep import one_pass
from trainprep.core._random import derive_seed, reseed
from trainprep.core._trace.tracer import Listener, trace
from trainprep.core._walk import Node
from trainprep.stages._verify.backward import run_backward
from trainprep.stages._verify.held import Held
from trainprep.stages._verify.shards import drawn_at_random
from trainprep.stages._verify.survey import Survey, prediction_of, probing


class Rerun:
    """Each pass starts from the weights, buffers and random state that the first batch found.

    A model may refuse what a check has changed. Such a pass gives nothing, and shows nothing.
    """

    def __init__(self, survey: Survey, context: Context) -> None:
        self._survey, self._context, self._model = survey, context, survey.tree.root.value
        self._needs_eval = False

    @contextmanager
    def _fresh(self) -> Iterator[None]:
        with (
            probing(self._survey.tree, self._context),
            warnings.catch_warnings(action="ignore"),  # the first pass has given them
            suppress(TrainprepError),
            one_pass(),
        ):
            yield

    def _reseed(self) -> None:
        reseed(derive_seed(self._context.seed, "verify", 0))

    def prediction(self, batch: Batch) -> Tensor | None:
        """From a pass just like the first."""
        with self._fresh(), self._context.autocast():
            self._reseed()
            return self._predict(batch)
        return None

    def in_eval_mode(self, batch: Batch, seed: int) -> Tensor | None:
        with self._fresh(), self._precisely():
            self._model.eval()
            reseed(seed)
            return self._predict(batch)
        return None

    def pair(
        self, first: Batch, second: Batch, *listeners: Listener, norms: bool = False
    ) -> tuple[Tensor, Tensor] | None:
        """The predictions for two batches, of which the second takes the first's decisions.

        Where the data decides how many random numbers are drawn, as for dropout on unpadded
        tokens, one sample shifts the next one's noise. Pairs then run in eval mode.
        """
        held, found, next_draws = Held(norms), [], set()
        for batch in (first, second):
            with self._fresh(), self._precisely(), trace(self._model, held, *listeners):
                if self._needs_eval:
                    self._model.eval()
                held.rewind()
                self._reseed()
                if (prediction := self._predict(batch)) is not None:
                    found.append(prediction)
                    next_draws.add(float(torch.rand((), device=prediction.device)))
        is_shifted = self._survey.anywhere(len(next_draws) > 1)
        if is_shifted and not self._needs_eval:
            self._needs_eval = True
            return None if listeners else self.pair(first, second, norms=norms)
        return (found[0], found[1]) if len(found) == 2 and not is_shifted else None

    def _precisely(self) -> AbstractContextManager[Any]:
        """Autocast would round a small difference away. Only narrow weights may need it."""
        is_narrow = any(node.value.element_size() < 4 for node in self._survey.weights)
        return self._context.autocast() if is_narrow else nullcontext()

    def _predict(self, batch: Batch) -> Tensor | None:
        with torch.set_grad_enabled(self._survey.needs_grad):
            return prediction_of(batch.to().run(self._model))

    def gradients(self, drawn: Mapping[Node, float]) -> dict[Node, float | None]:
        """The gradients' norms, with the tensors of `drawn` at random values of that std."""
        survey, batch = self._survey, self._survey.batch
        half = survey.backward is not None and survey.backward.half
        stds = {node.value: std for node, std in drawn.items()}
        with self._fresh(), torch.enable_grad(), drawn_at_random(stds):
            self._reseed()
            with self._context.autocast():
                output = batch.to().run(self._model)
            backward = run_backward(survey.tree, output, batch, self._context, half)
            return backward.sizes if backward else {}
        return {}
