"""Units that pass nothing on: dead ones and saturated ones."""

import math
from collections.abc import Iterator

from trainprep.stages._verify.calls import SHARES, Call
from trainprep.stages._verify.findings import Fault, Rank, at_call, named, number
from trainprep.stages._verify.flow import Value
from trainprep.stages._verify.survey import Survey

MOSTLY_DEAD, MOSTLY_SATURATED = 0.75, 0.5
# Fewer values than this can all be negative by chance.
_EVIDENCE = 32
_NEARLY_ALL = 0.95
# These only near zero. With a mean input in the tail, a faded unit counts as dead.
_SMOOTH = ("gelu", "quick_gelu", "silu", "mish", "softplus", "custom")
_TAIL, _NOTHING = -3.0, 1e-8
# At an input of exactly zero these pass no gradient, where the others wake up after one step.
_STUCK_AT_ZERO = ("relu", "relu6", "relu2", "threshold", "hardshrink", "softshrink")


def dead_share(call: Call) -> float | None:
    """The share of channels or features that were zero in every batch."""
    if not call.units:
        return None
    faded = call.activation in _SMOOTH and call.given.mean < _TAIL
    return (call.faded_units if faded else call.zero_units) / call.units


def check(survey: Survey) -> Iterator[Fault]:
    calls = [call for call in survey.sound_calls if call.value is not None]
    dead = [call for call in calls if _is_wholly_dead(call, survey)]
    zeros = {call.value for call in dead if call.value and call.output.peak < _NOTHING}
    for call in dead:
        if _cuts_off(call, zeros, survey):
            yield _wholly_dead(survey, call, cuts_off=True)
            calls = calls[: calls.index(call)]  # all that follows sees a constant
            break
    for call in calls:
        if call in dead:
            if _is_news(call, survey):
                yield _wholly_dead(survey, call, cuts_off=False)
        elif call.given.rms != 0 and (fault := _saturated(survey, call) or _thin(survey, call)):
            yield fault


def _is_wholly_dead(call: Call, survey: Survey) -> bool:
    if call.activation is not None:
        waiting = call.given.rms == 0 and call.activation not in _STUCK_AT_ZERO
        return not waiting and call.activation not in SHARES and dead_share(call) == 1
    # An activation that nothing identifies, such as a user's own clamp.
    silences = call.layer.leaf and call.given.rms > 0 and call.output.peak == 0
    weighted = any(each.kind == "parameter" for each in survey.tree.children(call.layer.node))
    return silences and not weighted and call.value in survey.main


def _cuts_off(call: Call, zeros: set[Value], survey: Survey) -> bool:
    by_chance = call.output.count < _EVIDENCE and call.given.rms != 0 and call.given.mean > _TAIL
    if by_chance or survey.constant_input or survey.end is None or call.value not in zeros:
        return False
    assert call.value is not None
    return call.key in survey.first_calls and survey.flow.cuts_off(call.value, zeros, survey.end)


def _is_news(call: Call, survey: Survey) -> bool:
    """Zeros that come from elsewhere, as from a zero-initialised scale, are not this layer's."""
    if call.given.rms != 0:
        return True
    feeder = call.value.layer if call.value else None
    fed = survey.calls_of.get(feeder, []) if feeder else []
    return any(each.layer.multiplies and each.given.rms > 0 for each in fed)


def _feeder(call: Call) -> str:
    layer = call.value.layer if call.value else None
    return named(layer) if layer is not None else "the model's input"


def _cause_of_death(call: Call, survey: Survey) -> str:
    if survey.constant_input:
        return "an example batch that holds only one value; give random or real inputs"
    if "dropout" in call.layer.families:
        return "a dropout rate of 1"
    if call.given.rms == 0:
        return f"its input is all zero: weights of zero in {_feeder(call)} or before it"
    return f"a negative bias in {_feeder(call)}; its input has a mean of {number(call.given.mean)}"


def _wholly_dead(survey: Survey, call: Call, cuts_off: bool) -> Fault:
    text = "is zero for every input: all units are dead, "
    text += "which cuts the signal off" if cuts_off else "so what feeds it gets no gradient"
    rank, cause = Rank.ERROR if cuts_off else Rank.CAUSE, _cause_of_death(call, survey)
    return at_call(survey, call, "dead", rank, text, cause, value=1.0, bound=MOSTLY_DEAD)


def _thin(survey: Survey, call: Call) -> Fault | None:
    if call.activation in (None, *SHARES) or not call.units:
        return None
    # Where the samples look alike, each unit is dead with a chance of one half.
    units, share = call.units, dead_share(call) or 0
    bound = max(MOSTLY_DEAD, 0.5 + 1.6 / math.sqrt(units))
    # A trained unit fires for few inputs, so a few say little, unless they are far below zero.
    if call.output.count / units < _EVIDENCE and not call.given.mean < _TAIL / 2:
        bound = max(bound, _NEARLY_ALL)
    if share <= bound:
        return None
    text = f"has {share:.0%} dead units of {units:,}, above {bound:.0%}"
    cause = _cause_of_death(call, survey)
    return at_call(survey, call, "dead", Rank.SYMPTOM, text, cause, value=share, bound=bound)


def _saturated(survey: Survey, call: Call) -> Fault | None:
    share = call.saturated
    if share is None or share <= MOSTLY_SATURATED or (call.repeats and not call.function):
        return None
    cause = f"weights or a bias that are too large in {_feeder(call)}"
    text = f"is saturated: {share:.0%} of its values are at an end of its range"
    if call.activation in SHARES:
        # A confident prediction is no fault, nor is a softmax over a single entry.
        if survey.is_last(call.value) or call.output.mean > 0.4:
            return None
        text = f"is saturated: {share:.0%} of its rows are one-hot"
    text += f", above {MOSTLY_SATURATED:.0%}"
    rank = Rank.CAUSE if share > 0.9 else Rank.SYMPTOM
    return at_call(
        survey, call, "saturated", rank, text, cause, value=share, bound=MOSTLY_SATURATED
    )
