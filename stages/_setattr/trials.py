"""Trying the changes on the example batch, for effects that no attribute shows."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from trainprep._protocol import Context, Finding, finding
from trainprep.core import RecipeError, probe, tensors_in
from trainprep.core._trace.compare import difference
from trainprep.core._trace.reads import Read, attribute_reads
from trainprep.stages._setattr.edits import Setting, write
from trainprep.stages._setattr.options import FLAGS


class Trials:
    """Runs a model without lazy layers in train mode, with some of the changes made."""

    def __init__(self, model: nn.Module, context: Context, key: str) -> None:
        self.model, self.context, self.key = model, context, key
        self._read: Read = set()

    def _outputs(self, changes: list[Setting], seed: int = 0) -> list[Tensor] | str:
        """The outputs with `changes` made, or why the model cannot run."""
        outcome = self.context.try_forward(lambda: self._forward(changes, seed))
        return outcome if isinstance(outcome, list) else str(outcome.__cause__ or outcome)

    def _forward(self, changes: list[Setting], seed: int) -> list[Tensor] | RecipeError:
        model, batch = self.model, self.context.example(self.model, self.key)
        with probe(model, seed=seed), write(model, changes, self.context.instantiate, self.key):
            try:
                with torch.no_grad(), attribute_reads(model) as self._read:
                    return [tensor.clone() for tensor in tensors_in(batch.run(model.train()))]
            except RecipeError as error:
                return error

    def breaks_forward(self, changes: list[Setting]) -> Iterator[Finding]:
        """Layers check arguments in their constructors, which setting an attribute bypasses."""
        changed = [each for each in changes if each.attribute not in FLAGS and each.old != each.new]
        if not changed:
            return
        if not isinstance(error := self._outputs(changed), str):
            self.context.read = self._read  # which saves the runner a forward
            return
        if not isinstance(self._outputs([]), str):
            culprit = _first(changed, lambda made: isinstance(self._outputs(made), str))
            message = (
                f"with `{culprit.attribute}` set to {culprit.new!r} by rule {culprit.rule!r}, "
                f"the model no longer runs on the example batch: {error}"
            )
            yield finding("breaks_forward", "warning", culprit.path, message, rule=culprit.rule)

    def inplace_changes_output(self, changes: list[Setting]) -> Iterator[Finding]:
        toggles = [c for c in changes if c.attribute.endswith("inplace") and c.old != c.new]
        if not toggles or isinstance(before := self._outputs([]), str):
            return
        if _differ(self._outputs(toggles), before):
            culprit = _first(toggles, lambda made: _differ(self._outputs(made), before))
            message = (
                f"`inplace: {str(culprit.new).lower()}` here changes the model's outputs: "
                "something else, such as a skip connection, reads this layer's input afterwards. "
                f"Unless that is meant, exclude the layer from rule {culprit.rule!r}."
            )
            yield finding("inplace", "warning", culprit.path, message, rule=culprit.rule)

    def still_random(self, changes: list[Setting]) -> Iterator[Finding]:
        first = self._outputs(changes)
        if isinstance(first, list) and _differ(self._outputs(changes, seed=1), first):
            message = (
                "two train forwards on one batch still differ: the model draws random numbers that "
                "no dropout rate governs, as noise and sampling do."
            )
            yield finding("still_random", "warning", "", message)


def _differ(got: list[Tensor] | str, expected: list[Tensor]) -> bool:
    return isinstance(got, str) or difference(got, expected) is not None


def _first(changes: list[Setting], goes_wrong: Callable[[list[Setting]], bool]) -> Setting:
    """The change from which on it goes wrong, given that it does with all of them."""
    counts = range(1, len(changes))
    return changes[bisect_left(counts, True, key=lambda count: goes_wrong(changes[:count]))]
