"""The size of the signal: its trend through depth, and its distance from float16's limit."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from trainprep.core._errors import number
from trainprep.core._walk import Node
from trainprep.stages._verify.calls import CallStats
from trainprep.stages._verify.findings import (
    ALIKE,
    USELESS,
    Fault,
    Tier,
    at_call,
    named,
    worst_first,
)
from trainprep.stages._verify.matrices import at_tensor
from trainprep.stages._verify.survey import Survey
from trainprep.stages._verify.weights import FAINT, bias_of, scale_of, sees_equal_samples

VANISHES, EXPLODES, RUN = 1e-4, 1e4, 3
FP16_MAX, HEADROOM = 65504.0, 8
# So few samples can be equal by chance where a model reads only one token of each.
_FEW = 4
# A first layer whose gradient is this share of the largest still learns.
_ALIVE = 1e-3


def check(survey: Survey, earlier: list[Fault]) -> Iterator[Fault]:
    trends = (_trend(survey, steps(survey, path)) for path in survey.main_paths)
    if trend := None if survey.constant_input else next(filter(None, trends), None):
        yield _blamed(trend, earlier)
    scales = _scales_around_zero(survey)
    if trend is None or all(fault.node is not trend.node for fault in scales):
        yield from scales
    if crowded := next(filter(_lacks_headroom, survey.judged_calls), None):
        peak, bound = _peak(crowded), FP16_MAX / HEADROOM
        room = "beyond" if peak > FP16_MAX else f"within a factor of {HEADROOM} of"
        text = f"reaches {number(peak)}, {room} the limit of float16 (fp16), 65,504"
        cause = "weights or inputs that are too large; it matters if training uses float16"
        yield at_call(survey, crowded, "headroom", Tier.SYMPTOM, text, cause, peak, bound)


def _blamed(trend: Fault, earlier: list[Fault]) -> Fault:
    """Where wild gains drive the signal out of its bounds, name the one that stands out."""
    grows = trend.check == "exploding"
    gains = (fault for fault in earlier if fault.check == "gain" and fault.tier == Tier.CAUSE)
    wild = [fault for fault in gains if ((fault.value or 0) > 1) == grows]
    if all(fault.place > trend.place for fault in wild):
        return trend
    culprit, *others = worst_first(wild)
    if any(ALIKE * each.harm > culprit.harm for each in others):
        return trend
    if culprit.node is trend.node:
        return replace(trend, cause=culprit.cause)
    which = f"this layer, the worst of {len(wild):,}" if others else "this layer"
    text = f"at {named(trend.node)}, {trend.text}"
    cause = f"{which}, as {culprit.text}: {culprit.cause}"
    return replace(trend, node=culprit.node, weights=culprit.weights, text=text, cause=cause)


def steps(survey: Survey, path: list[CallStats]) -> list[CallStats]:
    """The calls of a main path that compute something: no dropout, reshape or pass-through."""
    kept: list[CallStats] = []
    for call in path:
        if call.place >= len(survey.judged_calls):
            break
        if call.repeats or call.output.count < 2 or "dropout" in call.layer.families:
            continue
        same_std = kept and math.isclose(call.output.std, kept[-1].output.std, rel_tol=1e-5)
        if not same_std or _depth(call) > _depth(kept[-1]):
            kept.append(call)
    return kept


def _depth(call: CallStats) -> int:
    return call.value.depth if call.value else 0


def _trend(survey: Survey, path: list[CallStats]) -> Fault | None:
    start: CallStats | None = None
    run: list[CallStats] = []
    for call in path:
        std = call.output.std
        has_few = call.output.count <= _FEW * call.units * call.batches
        if has_few and sees_equal_samples(survey, call):
            return None
        # A norm that brings the signal nearer to 1 does its job, however far that is.
        mends = "norm" in call.layer.families and start and _off(call) < _off(start)
        if std > 0 and (start is None or mends):
            start = call
        ratio = std / start.output.std if start else 0.0
        # From a first layer that is far from 1, coming back to it is neither.
        beyond = (ratio < VANISHES and std < 0.1) or (ratio > EXPLODES and std > 10)
        run = [*run, call] if beyond else []
        # A small or zero last layer is a common choice, whatever follows it without weights.
        if len(run) >= RUN and (ratio > EXPLODES or _depth(call) > _depth(run[0])):
            if ratio < 1 and (norm := _restoring_norm(survey, call)):
                return _trend(survey, [each for each in path if each.place >= norm.place])
            fault = _trend_fault(survey, start, run[0], path)
            if ratio < 1 and (norm := _late_rescue(survey, path, call)):
                text = f"{fault.text}. {named(norm.layer.node)} brings it back, so training is slow"
                # Worse may follow.
                later = _trend(survey, path[path.index(norm) :])
                return later or replace(fault, tier=Tier.CAUSE, text=text, harm=USELESS)
            return fault
    return None


def _restoring_norm(survey: Survey, faint: CallStats) -> CallStats | None:
    """The next norm, if it gets this faint signal, and its epsilon lets it bring that back."""
    later = survey.judged_calls[faint.place + 1 :]
    if (norm := next((call for call in later if "norm" in call.layer.families), None)) is None:
        return None
    is_same = 0 < norm.input.rms < 10 * faint.output.std
    return norm if is_same and _is_back(survey, norm) else None


def _late_rescue(survey: Survey, path: list[CallStats], faint: CallStats) -> CallStats | None:
    """A later norm with a sound output, if the gradient shows that it is the input's signal."""
    sizes = survey.backward.sizes if survey.backward else {}
    matrices = {node: size for node, size in sizes.items() if size and node.value.ndim > 1}
    first = [size for node, size in matrices.items() if node.owner is path[0].layer.node]
    if not first or not max(first) > _ALIVE * max(matrices.values()):
        return None
    norms = (call for call in path[path.index(faint) :] if "norm" in call.layer.families)
    return next((norm for norm in norms if _is_back(survey, norm)), None)


def _is_back(survey: Survey, norm: CallStats) -> bool:
    return norm.output.std > FAINT + bias_of(survey, norm.layer.node)


def _off(call: CallStats) -> float:
    return abs(math.log(call.output.std)) if call.output.std > 0 else math.inf


def _trend_fault(
    survey: Survey, start: CallStats | None, first: CallStats, path: list[CallStats]
) -> Fault:
    ratio = first.output.std / start.output.std if start else 0.0
    explodes = ratio > 1
    check, bound = ("exploding", EXPLODES) if explodes else ("vanishing", VANISHES)
    text = f"has a std of {number(first.output.std)}"
    if start is not None:
        text += f", {number(ratio)} times that of {named(start.layer.node)} (bound {bound:g})"
    text += f": the signal {'explodes' if explodes else 'vanishes'} along the main path"
    before = path[max(path.index(first) - 1, 0)].output.std
    jump = first.output.std / before if before else 0.0
    size = "large" if explodes else "small"
    cause = f"weights that are a little too {size} in every layer; use a scheme that keeps variance"
    batchnorms = (layer for layer in survey.layers.values() if "batchnorm" in layer.families)
    if not 1 / 100 < jump < 100:
        cause = f"weights that are far too {size} in this layer"
    elif not explodes and any(not layer.node.value.training for layer in batchnorms):
        cause = "BatchNorm in eval mode without trained statistics; call model.train() first"
    fault = at_call(survey, first, check, Tier.ERROR, text, cause, ratio, bound)
    if explodes or len(faint := _faint_norms(survey, first)) < 2:
        return fault
    (norm, scale), count = next(iter(faint.items())), len(faint)
    cause = f"scales near zero in {count:,} norms, from this one on, whose root mean square is "
    cause += f"{number(scale)}; set the norms' weights to 1"
    text = f"at {named(fault.node)}, {fault.text}"
    return replace(fault, node=norm, weights=norm, text=text, cause=cause)


def _faint_norms(survey: Survey, end: CallStats) -> dict[Node, float]:
    """The norms on the main path up to `end` whose small scales hold their output down."""
    faint = {}
    for call in survey.calls[: end.place + 1]:
        if "norm" in call.layer.families and call.value in survey.main:
            scale = scale_of(survey, call.layer.node)
            # The output is judged too, as some norms multiply by 1 + weight.
            if scale < FAINT and call.output.std < FAINT:
                faint[call.layer.node] = scale
    return faint


def _scales_around_zero(survey: Survey) -> list[Fault]:
    """Norms that were drawn like matrices. A few faint ones may end branches, so most must be."""
    norms = [calls[0] for calls in survey.calls_of.values() if "norm" in calls[0].layer.families]
    faults = []
    # The output is judged too, as some norms multiply by 1 + weight.
    for layer in (call.layer.node for call in norms if call.output.std < FAINT):
        for tensor in survey.tree.children(layer):
            seen = survey.weights.get(tensor) if tensor.name == "weight" else None
            if seen is not None and 2 * abs(seen.mean) < seen.rms < FAINT:
                text = f"gives a gain of {number(seen.rms)} (bound {FAINT:g}), as in most norms"
                cause = "scales near zero, drawn around 0; set the norms' weights to 1"
                fault = at_tensor(survey, "gain", tensor, layer, text, cause, seen.rms, FAINT)
                faults.append(replace(fault, harm=1 / seen.rms))
    return faults if len(faults) > max(len(norms) / 2, 1) else []


def _peak(call: CallStats) -> float:
    """Far below zero is also what a mask of -1e4 or -1e9 looks like, in scores or by itself."""
    return call.output.peak if call.layer.multiplies else call.output.high


def _lacks_headroom(call: CallStats) -> bool:
    # bfloat16 and float64 runs have chosen their range, and a loss is taken in float32.
    relevant = call.dtype in (torch.float16, torch.float32) and call.output.count > call.batches
    return relevant and _depth(call) > 0 and _peak(call) > FP16_MAX / HEADROOM
