"""A loss that does not fit the model's output, or the target."""

import math
from collections.abc import Collection, Iterator

import torch

from trainprep.core._errors import listing, number
from trainprep.core._layers.activations import traits_of
from trainprep.core._walk import Node
from trainprep.stages._verify.calls import CallStats
from trainprep.stages._verify.changes import next_token_sequence, per_token_inputs
from trainprep.stages._verify.findings import Fault, Tier, at_call
from trainprep.stages._verify.survey import Survey

# A cross-entropy may start at twice that of guessing, and so much more.
_SLACK = 4.0
# How many times the size of its targets a prediction may be, unless both are small.
_OVERSHOOT = 20.0


def check(survey: Survey) -> Iterator[Fault]:
    yield from _target_shape(survey)
    yield from _probabilities(survey)
    yield from _first_loss(survey)


def unchecked(survey: Survey, wanted: Collection[str]) -> str | None:
    """A line for the summary, if checks had no loss to read."""
    backward, losses = survey.backward, survey.losses
    if backward is None or backward.kind is None or losses.of_classes or losses.distances:
        return None
    names = ["first_loss", "probabilities_as_logits", "target_shape"]
    if per_token_inputs(survey) and next_token_sequence(survey) is None:
        names.append("future_leak")
    if not (names := [name for name in names if name in wanted]):
        return None
    why = "there is no loss" if backward.loss is None else "the loss is of no known kind"
    return f"did not check {listing(names, 4)}: {why}"


def _target_shape(survey: Survey) -> Iterator[Fault]:
    for loss in survey.losses.distances:
        output, target = loss.shapes
        if len(output) == len(target) and not loss.is_reduced:
            continue  # a column less a row, written out, is a pairwise loss
        both = list(torch.broadcast_shapes(output, target))
        if math.prod(output) == math.prod(target) < math.prod(both):
            text = f"the loss compares an output of {output} with a target of {target}, which "
            text += (
                f"broadcast to {both}: each prediction is trained towards the mean of all targets"
            )
            cause = "a spare axis of size 1. Give both one shape, as with `output.squeeze(-1)`"
            tier = Tier.ERROR if loss.is_reduced else Tier.CAUSE
            node, more = survey.tree[loss.path], {"shapes": [output, target]}
            yield Fault("target_shape", tier, node, len(survey.calls), text, cause, more=more)


def _probabilities(survey: Survey) -> Iterator[Fault]:
    check, squash = "probabilities_as_logits", _final_squash(survey)
    for loss in survey.losses.of_classes:
        wanted = "their logarithms" if loss.name == "nll_loss" else "logits"
        text = f"holds probabilities, which {loss.name} takes for {wanted}: "
        text += "the loss has a floor, and the gradients fade"
        cause = f"an activation that the loss applies again. Remove it, or give the loss {wanted}"
        if squash is not None and loss.in_unit_range:
            yield at_call(survey, squash, check, Tier.CAUSE, text, cause, None, None)
        elif loss.sums_to_one and not survey.constant_input:
            root, place = survey.tree.root, len(survey.calls)
            yield Fault(check, Tier.CAUSE, root, place, f"the output {text}", cause)


def _final_squash(survey: Survey) -> CallStats | None:
    """The softmax or sigmoid, if any, that all of the signal passes after the last layer."""
    for call in reversed(survey.calls):
        squashes = call.activation is not None and traits_of(call.activation).range == (0, 1)
        if squashes and call.value in survey.main and survey.is_last(call.value):
            return call
    return None


def _first_loss(survey: Survey) -> Iterator[Fault]:
    cause = "outputs that are too large: from the last layer's weights, or from unscaled inputs"
    for loss in survey.losses.of_classes:
        guess = math.log(loss.classes)
        if math.inf > loss.mean > (bound := 2 * guess + _SLACK):
            text = f"the first loss is {number(loss.mean)}, where a guess among {loss.classes:,} "
            text += f"classes gives {number(guess)} (bound {number(bound)})"
            yield _at_the_end(survey, text, cause, loss.mean, bound)
        elif loss.is_unbounded and not loss.in_unit_range:
            text = f"the first loss is {number(loss.mean)} and can fall without end: nll_loss "
            text += "takes log-probabilities, and was given values above 0"
            missing = "a missing log_softmax. Add it, or use cross_entropy"
            yield _at_the_end(survey, text, missing, loss.mean, guess)
    for distance in survey.losses.distances:
        output, target = distance.sizes
        bound = _OVERSHOOT * max(target, 1.0)
        if distance.name.endswith("_loss") and math.inf > output > bound:
            text = f"the first loss compares predictions of about {number(output)} with targets "
            text += f"of about {number(target)} (bound {number(bound)})"
            yield _at_the_end(survey, text, cause, output, bound)


def _at_the_end(survey: Survey, text: str, cause: str, value: float, bound: float) -> Fault:
    last: Node = (survey.flow.end and survey.flow.end.layer) or survey.tree.root
    return Fault("first_loss", Tier.SYMPTOM, last, len(survey.calls), text, cause, value, bound)
