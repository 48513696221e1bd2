"""Further passes of a batch, for the checks that change one thing and compare."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch

from trainprep._protocol import Context
from trainprep.core._errors import TrainprepError
from trainprep.core._random import derive_seed, reseed
from trainprep.core._walk import Node
from trainprep.stages._verify.backward import run_backward
from trainprep.stages._verify.survey import Survey, probing


class Rerun:
    """Each pass starts from the weights, buffers and random state that the first batch found.

    A model may refuse what a check has changed. Such a pass gives nothing, and shows nothing.
    """

    def __init__(self, survey: Survey, context: Context) -> None:
        self._survey, self._context, self._model = survey, context, survey.tree.root.value

    @contextmanager
    def _fresh(self) -> Iterator[None]:
        with (
            probing(self._survey.tree, self._context),
            warnings.catch_warnings(action="ignore"),  # the first pass has given them
            suppress(TrainprepError),
        ):
            yield

    def _reseed(self) -> None:
        reseed(derive_seed(self._context.seed, "verify", 0))

    def gradients(self, drawn: Mapping[Node, float]) -> dict[Node, float | None]:
        """The gradients' norms, with the tensors of `drawn` at random values of that std."""
        survey, batch = self._survey, self._survey.batch
        half = survey.backward is not None and survey.backward.half
        with self._fresh(), torch.enable_grad():
            for node, std in drawn.items():
                node.value.data = torch.randn_like(node.value.data) * std
            self._reseed()
            with self._context.autocast():
                output = batch.to().run(self._model)
            backward = run_backward(survey.tree, output, batch, self._context, half)
            return backward.sizes if backward else {}
        return {}
