"""Units that pass nothing on: dead ones and saturated ones."""

import math
from collections.abc import Iterator
from dataclasses import replace

from trainprep.core._errors import number
from trainprep.core._layers.activations import traits_of
from trainprep.stages._verify.calls import TAIL, CallStats
from trainprep.stages._verify.findings import USELESS, Fault, Tier, at_call, named
from trainprep.stages._verify.flow import Value
from trainprep.stages._verify.survey import Survey

MOSTLY_DEAD, MOSTLY_SATURATED = 0.75, 0.5
# Fewer values than this can all be negative by chance.
_EVIDENCE = 32
_NEARLY_ALL = 0.95
_NOTHING = 1e-8


def check(survey: Survey) -> Iterator[Fault]:
    calls = [call for call in survey.judged_calls if call.value is not None]
    dead = dict.fromkeys(call for call in calls if _is_wholly_dead(call, survey))
    zeros = {call.value for call in dead if call.value and call.output.peak < _NOTHING}
    for call in dead:
        if _cuts_off(call, zeros, survey):
            yield _wholly_dead(survey, call, cuts_off=True)
            calls = calls[: calls.index(call)]  # all that follows sees a constant
            break
    for call in calls:
        if call in dead:
            if _dies_here(call, survey):
                yield _wholly_dead(survey, call, cuts_off=False)
        elif call.input.rms != 0 and (fault := _saturated(survey, call) or _dying(survey, call)):
            yield fault


def _is_wholly_dead(call: CallStats, survey: Survey) -> bool:
    if call.activation is not None:
        traits = traits_of(call.activation)
        wakes_up = call.input.rms == 0 and not traits.stuck_at_zero
        return not wakes_up and not traits.shares and call.dead == 1
    # An activation that nothing identifies, such as a user's own clamp.
    silences = call.layer.leaf and call.input.rms > 0 and call.output.peak == 0
    return silences and not call.layer.has_parameters and call.value in survey.main


def _cuts_off(call: CallStats, zeros: set[Value], survey: Survey) -> bool:
    by_chance = call.output.count < _EVIDENCE and call.input.rms != 0 and call.input.mean > TAIL
    if by_chance or survey.constant_input or call.value is None or call.value not in zeros:
        return False
    return call.key in survey.first_calls and survey.flow.cuts_off(call.value, zeros)


def _dies_here(call: CallStats, survey: Survey) -> bool:
    """Zeros that come from elsewhere, as from a zero-initialised scale, are not this layer's."""
    if call.input.rms != 0:
        return True
    feeder = call.value.layer if call.value else None
    fed = survey.calls_of.get(feeder, []) if feeder else []
    return any(each.layer.multiplies and each.input.rms > 0 for each in fed)


def _feeder(call: CallStats) -> str:
    layer = call.value.layer if call.value else None
    return named(layer) if layer is not None else "the model's input"


def _cause_of_death(call: CallStats, survey: Survey) -> str:
    if survey.constant_input:
        return "an example batch that holds only one value; give random or real inputs"
    if "dropout" in call.layer.families:
        return "a dropout rate of 1"
    if call.input.rms == 0:
        return f"its input is all zero: weights of zero in {_feeder(call)} or before it"
    what = "a negative bias" if _has_bias(call, survey) else "the weights"
    return f"{what} in {_feeder(call)}; its input has a mean of {number(call.input.mean)}"


def _has_bias(call: CallStats, survey: Survey) -> bool:
    """Whether the layer that feeds it holds one, under whatever name."""
    layer = call.value.layer if call.value else None
    return layer is None or any("bias" in each.name for each in survey.tree.children(layer))


def _wholly_dead(survey: Survey, call: CallStats, cuts_off: bool) -> Fault:
    text = "is zero for every input: all units are dead, "
    text += "which cuts the signal off" if cuts_off else "so what feeds it gets no gradient"
    tier, cause = Tier.ERROR if cuts_off else Tier.CAUSE, _cause_of_death(call, survey)
    fault = at_call(survey, call, "dead", tier, text, cause, 1.0, MOSTLY_DEAD)
    return replace(fault, harm=USELESS)


def _dying(survey: Survey, call: CallStats) -> Fault | None:
    if call.activation is None or traits_of(call.activation).shares or not call.units:
        return None
    # Where the samples look alike, each unit is dead with a chance of one half.
    units, share = call.units, call.dead or 0
    bound = max(MOSTLY_DEAD, 0.5 + 1.6 / math.sqrt(units))
    # A trained unit fires for few inputs, so a few say little, unless a bias holds them down.
    is_held_down = call.input.mean < TAIL / 2 and _has_bias(call, survey)
    if call.output.count / units < _EVIDENCE and not is_held_down:
        bound = max(bound, _NEARLY_ALL)
    if share <= bound:
        return None
    text = f"has {share:.0%} dead units of {units:,}, above {bound:.0%}"
    cause = _cause_of_death(call, survey)
    return at_call(survey, call, "dead", Tier.SYMPTOM, text, cause, share, bound)


def _saturated(survey: Survey, call: CallStats) -> Fault | None:
    share = call.saturated
    if share is None or share <= MOSTLY_SATURATED or (call.repeats and not call.function):
        return None
    if call.value is not None and call.value.selected:  # a router has masked the rest on purpose
        return None
    cause = f"weights or a bias that are too large in {_feeder(call)}"
    text = f"is saturated: {share:.0%} of its values are at an end of its range"
    if traits_of(call.activation).shares:
        # A confident prediction is no fault, nor is a softmax over a single entry.
        if survey.is_last(call.value) or call.output.mean > 0.4:
            return None
        text = f"is saturated: {share:.0%} of its rows are one-hot"
    text += f", above {MOSTLY_SATURATED:.0%}"
    tier = Tier.CAUSE if share > 0.9 else Tier.SYMPTOM
    fault = at_call(survey, call, "saturated", tier, text, cause, share, MOSTLY_SATURATED)
    return replace(fault, harm=1)  # the weights that saturate it come first
