"""Outputs that depend on what they must not: on later tokens, or on other samples.

One more forward, with both changed at once, clears a healthy model. Only a difference is pursued.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from trainprep.core._errors import number
from trainprep.core._families import in_family
from trainprep.core._trace.compare import difference
from trainprep.core._walk import Node
from trainprep.stages._verify import changes
from trainprep.stages._verify.changes import Change, Sequence
from trainprep.stages._verify.findings import Fault, Tier, named
from trainprep.stages._verify.rerun import Rerun
from trainprep.stages._verify.spread import Spread
from trainprep.stages._verify.survey import Survey

#: Of the change in the rest of the output. Less is rounding, as that of a convolution by FFT.
LEAK = 1e-4


def check(survey: Survey, rerun: Rerun, wanted: Collection[str]) -> Iterator[Fault]:
    if survey.prediction is None or survey.first_invalid is not None:
        return
    trials, sequence = _Trials(survey, rerun), changes.next_token_sequence(survey)
    future = mixing = None
    if sequence is not None and "future_leak" in wanted:
        future = changes.later_tokens(survey, sequence)
    if "batch_mixing" in wanted:
        mixing = _other_samples(survey, sequence)
    if future and mixing and not trials.shows(_both(mixing, future), norms=False):
        return
    if future and sequence and trials.shows(future, norms=False):
        yield from _future_leak(survey, trials, future, sequence)
    if mixing and trials.shows(mixing, norms=True):
        is_known = sequence is not None or _loader_says_first(survey, mixing)
        if is_known or not trials.has_samples_second(mixing):
            yield from _batch_mixing(survey, trials, mixing, is_known)


def _both(first: Change, second: Change) -> Change:
    return replace(second, write=lambda tensor: (first.write(tensor), second.write(tensor)))


def _other_samples(survey: Survey, sequence: Sequence | None) -> Change | None:
    """None unless the first axis may hold samples: a graph's nodes, or time, do not look so."""
    batch, output = survey.batch, survey.prediction
    at, inputs = sequence.at if sequence else changes.main_input(batch), changes.inputs_of(batch)
    if at is None or output is None or (sequence and sequence.time_axis == 0):
        return None
    size = len(inputs[at])
    if size < 2 or len(output) != size:
        return None
    if batch.samples != size and batch.samples in inputs[at].shape[1:2]:
        return None
    if sequence is None and batch.samples != size:
        others = [each for place, each in inputs.items() if place != at]
        is_pairwise = [each.shape == (size, size) != inputs[at].shape[:2] for each in others]
        if any(is_pairwise) or any(len(each) != size for each in others):
            return None
    return changes.other_samples(at, size, sequence.row if sequence else size // 2)


def _loader_says_first(survey: Survey, mixing: Change) -> bool:
    shape = survey.batch.tensors()[mixing.at].shape
    return survey.batch.samples == shape[0] and shape[0] not in shape[1:2]


class _Trials:
    def __init__(self, survey: Survey, rerun: Rerun) -> None:
        self._survey, self._rerun, self._batch = survey, rerun, survey.batch
        self._has_batch_norm = any(_is_batch_norm(n) and n.value.training for n in survey.calls_of)

    def shows(self, change: Change, norms: bool) -> bool:
        """With `norms`, what BatchNorm passes from one sample to another does not count."""
        changed, first = change.applied(self._batch), self._survey.prediction
        if first is not None and not self._has_batch_norm:
            second = self._rerun.prediction(changed)
            moved = second is not None and _leaked(change, first.float(), second.float())
            if not self._survey.anywhere(moved):
                return False
        pair = self._rerun.pair(self._batch, changed, norms=norms)
        return self._survey.anywhere(pair is not None and _leaked(change, *pair))

    def search(self, change: Change, norms: bool) -> tuple[Spread, float] | None:
        """Where the change spreads, and how much. None if the model differs without any change."""
        twice = self._rerun.pair(self._batch, self._batch, norms=norms)
        if twice is None or self._survey.anywhere(difference(*twice)):
            return None
        spread = Spread(self._survey.layers, change.size, change.indices)
        pair = self._rerun.pair(self._batch, change.applied(self._batch), spread, norms=norms)
        return None if pair is None else (spread, _leaked(change, *pair))

    def has_samples_second(self, mixing: Change) -> bool:
        """Whether the second axis behaves as a batch's does, so that the first may be time."""
        given, output = self._batch.tensors()[mixing.at], self._survey.prediction
        if output is None or given.ndim < (3 if given.is_floating_point() else 2):
            return False
        size = given.shape[1]
        for axis in (axis for axis in (1, 0) if output.shape[axis : axis + 1] == (size,)):
            change = changes.other_samples(mixing.at, size, size // 2, 1, axis)
            if not self.shows(change, norms=True) and self._treats_alike(change, axis):
                return True
        return False

    def _treats_alike(self, change: Change, axis: int) -> bool:
        """Equal samples give equal outputs. Equal tokens do not, where they have positions."""
        if len(self._batch.tensors()) > 1:  # another input may tell them apart
            return True
        equal = change.applied(self._batch)
        output = self._rerun.in_eval_mode(equal, seed=0)
        anywhere = self._survey.anywhere
        if output is None:
            return True
        if not anywhere(difference(output, output.narrow(axis, 0, 1).expand_as(output))):
            return True
        return anywhere(difference(self._rerun.in_eval_mode(equal, seed=1), output))


def _leaked(change: Change, before: Tensor, after: Tensor) -> float:
    """How far the kept part moved, as a share of the greatest move. 0 if that is rounding."""
    if before.shape != after.shape or not difference(change.kept(after), change.kept(before)):
        return 0.0
    moved = (after - before).abs().nan_to_num(0, 0)
    share = float(change.kept(moved).max() / moved.max())
    return share if share > LEAK else 0.0


def _is_batch_norm(node: Node) -> bool:
    return any("batchnorm" in cls.__name__.lower() for cls in type(node.value).__mro__)


def _follows_the_data(node: Node, spread: Spread) -> bool:
    """As a quantiser's observer does. TorchScript does not show which of its layers that is."""
    if isinstance(node.value, torch.jit.ScriptModule):
        return any(path.startswith(node.path) for path in spread.keep_statistics)
    return node.path in spread.keep_statistics


def _future_leak(
    survey: Survey, trials: _Trials, change: Change, sequence: Sequence
) -> Iterator[Fault]:
    if (found := trials.search(change, norms=False)) is None:
        return
    spread, share = found
    node = survey.tree[spread.culprit or ""]
    is_norm = _is_batch_norm(node) or in_family(node.value, "norm")
    if _follows_the_data(node, spread) and not is_norm:
        return
    text = f"predictions up to position {change.indices[-1]} change with later tokens, first in "
    text += f"{named(node)}, so the model can read what it is to predict"
    cause = "attention without a causal mask, as with `is_decoder: false`; a bidirectional RNN; "
    cause += "or a convolution that is padded on both sides"
    cause = "a norm whose statistics are taken over time" if is_norm else cause
    tier = Tier.ERROR if sequence.is_certain and not is_norm else Tier.CAUSE
    yield Fault("future_leak", tier, node, survey.place(node), text, cause, share, LEAK)


def _batch_mixing(
    survey: Survey, trials: _Trials, change: Change, is_known: bool
) -> Iterator[Fault]:
    if (found := trials.search(change, norms=True)) is None:
        return
    spread, share = found
    node = survey.tree[spread.culprit or ""]
    is_contrastive = spread.pairs_rows and not spread.reaches_weights
    if is_contrastive or _is_batch_norm(node) or _follows_the_data(node, spread):
        return
    # The rows of a matrix may be the tokens of one sequence, if attention or an RNN takes them so.
    is_unbatched = hasattr(node.value, "batch_first") and spread.ranks.get(node.path) == 2
    is_matrix = survey.batch.tensors()[change.at].ndim <= 2
    if not is_known and is_matrix and (is_unbatched or spread.pairs_rows):
        return
    text = f"the output for one sample changes with the other samples, first in {named(node)}, "
    text += f"by {number(share)} of what theirs do"
    cause = "a softmax, a mean or a reshape across the first axis"
    if getattr(node.value, "batch_first", True) is False:
        cause = "`batch_first=False`, where the batch has its samples first. Set it to true"
    yield Fault("batch_mixing", Tier.CAUSE, node, survey.place(node), text, cause, share, LEAK)
