"""Single layers whose weights are off: in their gain, in their bias, or by being all alike."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from trainprep.core._errors import number
from trainprep.core._families import families_of
from trainprep.core._walk import Node
from trainprep.stages._verify import identical
from trainprep.stages._verify.calls import CallStats
from trainprep.stages._verify.findings import USELESS, Fault, Tier, at_call
from trainprep.stages._verify.matrices import (
    OUTLIER,
    Matrix,
    at_tensor,
    is_idle,
    matrices_of,
    off_usual,
)
from trainprep.stages._verify.statistics import Moments
from trainprep.stages._verify.survey import Survey

HIGH_GAIN, LOW_GAIN, LOW_LAST_GAIN = 15.0, 0.01, 1e-4
LARGE_BIAS = 10.0
#: A norm's scale, or its output, below this holds the signal down.
FAINT = 0.1
# nn.Embedding draws from a standard normal, however small the other weights are.
_USUAL_TABLE = 1.5
# Up to here a gain is that of a scheme which keeps the variance, whatever other layers use.
_KEEPS_VARIANCE = 2.0


def check(survey: Survey, earlier: list[Fault]) -> list[Fault]:
    sound = {
        node: weights
        for node, weights in survey.weights.items()
        if node.kind == "parameter" and not weights.non_finite
    }
    matrices = [m for node, seen in sound.items() for m in matrices_of(survey, node, seen)]
    offs = off_usual(matrices)
    faults = [*identical.check(survey, matrices), *_measured_only(survey, matrices)]
    faults += filter(None, (_gain(survey, matrix, offs) for matrix in matrices))
    explained = {fault.weights for fault in earlier if fault.check in ("dead", "saturated")}
    for node, seen in sound.items():
        faults += _large(survey, node, seen, matrices, explained)
    # A tied weight is one fault, which its first layer stands for.
    first = {f.weights or f.node: f for f in sorted(faults, key=lambda f: f.place, reverse=True)}
    return list(first.values())


def bias_of(survey: Survey, layer: Node) -> float:
    biases = (survey.weights.get(c) for c in survey.tree.children(layer) if c.name == "bias")
    return next((each.rms for each in biases if each is not None), 0.0)


def scale_of(survey: Survey, norm: Node) -> float:
    """The root mean square of a norm's weight; 1 if it has none."""
    scales = (survey.weights.get(c) for c in survey.tree.children(norm) if c.name == "weight")
    return next((each.rms for each in scales if each is not None), 1.0)


def sees_equal_samples(survey: Survey, call: CallStats) -> bool:
    """Whether it is a BatchNorm that leaves nothing of its input, though its scale is sound."""
    shrinks = call.output.std < LOW_GAIN / 10 and call.input.std > 0.01
    is_sound = "batchnorm" in call.layer.families and scale_of(survey, call.layer.node) > FAINT
    return shrinks and is_sound


def _measured_gain(survey: Survey, layer: Node) -> tuple[float, float] | None:
    """The output's std over the input's root mean square, and the share that a bias may add."""
    call = next((c for c in survey.calls_of.get(layer, []) if c.input.rms > 0), None)
    if call is None or not call.layer.multiplies or call.invalid:
        return None
    spread = call.output.std if call.output.count > call.batches else call.output.rms
    return spread / call.input.rms, bias_of(survey, layer) / call.input.rms


def _is_meant(survey: Survey, matrix: Matrix, last: bool) -> bool:
    """Whether the layer is built to make up for the size of its weights."""
    gain, calls = matrix.gain, survey.calls_of.get(matrix.layer, [])
    seen, from_bias = _measured_gain(survey, matrix.layer) or (gain, 0.0)
    rescales = seen < gain / 10 or seen > 30 * gain + 2 * from_bias
    open_gate = gain < 1 and bias_of(survey, matrix.layer) == 1
    tied_head = last and len(matrix.tensor.links) > 1 and all(c.output.std < 2 for c in calls)
    if rescales or open_gate or (tied_head and gain > 1):
        return True
    return gain > 1 and matrix.rms <= _USUAL_TABLE and _is_normalised(survey, matrix, last)


def _is_normalised(survey: Survey, matrix: Matrix, last: bool) -> bool:
    """Whether it gives embeddings of length 1, or a router's shares, which `saturated` judges."""
    if (use := survey.use_of(matrix.tensor)) is None:
        return False
    made = survey.flow.made_of(use)
    if not last and any(value.kind == "softmax" and not value.selected for value in made):
        return True
    quotients = (value for value in made if value.kind in ("div", "truediv"))
    by_own_length = any(len(value.parents) == 2 for value in quotients)
    if not by_own_length and all(value.kind != "normalize" for value in made):
        return False
    # A learned temperature may follow, but no layer that would wait for this one to learn.
    later = survey.flow.reached(use) - {use}
    return all(value.kind in ("mul", "rmul") for value in later if value.has_weights)


def _highest_gain(survey: Survey, matrix: Matrix, offs: dict[Matrix, float]) -> float:
    """Training grows all weights alike, but seldom to the size of a standard normal draw."""
    # Only a forward shows that such a weight is no table.
    if matrix.rms > 0.9 and not is_idle(survey, matrix.tensor):
        return HIGH_GAIN / 2
    return HIGH_GAIN * 2 if offs.get(matrix, math.inf) < 2 else HIGH_GAIN


def _gain(survey: Survey, matrix: Matrix, offs: dict[Matrix, float]) -> Fault | None:
    # With one input nothing is summed: such a weight is drawn as a table or as a matrix, at will.
    single = matrix.layout.fans()[0] == 1
    # A part that this forward leaves out is a model of its own, with its own usual size.
    has_peers = not single and not is_idle(survey, matrix.tensor)
    gain, off = matrix.gain, offs.get(matrix, 1.0) if has_peers else 1.0
    last = survey.is_last(survey.use_of(matrix.tensor))
    low, high = LOW_LAST_GAIN if last or single else LOW_GAIN, _highest_gain(survey, matrix, offs)
    if gain > high or 0 < gain < low:
        bound = high if gain > high else low
        text, value = f"has a gain of {number(gain)} (bound {bound:g})", gain
    elif (off > OUTLIER and gain > _KEEPS_VARIANCE) or (
        off < 1 / OUTLIER and gain < 0.05 and not last
    ):
        bound, value = OUTLIER if off > 1 else 1 / OUTLIER, off
        text = f"is {number(off)} times the size of the model's other weights (bound {bound:g})"
        text += f", for a gain of {number(gain)}"
    else:
        return None
    if _is_meant(survey, matrix, last):
        return None
    cause = f"a std of {number(matrix.rms)} is too {'large' if gain > 1 else 'small'} for "
    cause += f"a fan-in of {matrix.layout.fans()[0]:,.0f}"
    fault = at_tensor(survey, "gain", matrix.tensor, matrix.layer, text, cause, value, bound)
    return replace(fault, harm=max(gain, off) if gain > 1 else 1 / min(gain, off))


def _measured_only(survey: Survey, matrices: list[Matrix]) -> Iterator[Fault]:
    """Layers whose weight is computed, as under weight_norm; norms, whose scale may be 1 + w."""
    known = {matrix.layer for matrix in matrices}
    for layer in survey.calls_of:
        if layer not in known and (measured := _measured_gain(survey, layer)):
            gain, from_bias = measured
            if gain > HIGH_GAIN + 2 * from_bias:
                text = f"it has a gain of {number(gain)} (bound {HIGH_GAIN:g})"
                cause, place = "weights that are too large", survey.place(layer)
                yield Fault(
                    "gain", Tier.CAUSE, layer, place, text, cause, gain, HIGH_GAIN, harm=gain
                )
    for call in survey.judged_calls:
        std, inner = call.output.std, call.value in survey.main and not survey.is_last(call.value)
        shrinks = std < LOW_GAIN / 10 and call.input.std > 0.01
        if inner and shrinks and "norm" in call.layer.families:
            text = f"of this norm has a std, and so a gain, of {number(std)} (bound 0.001)"
            cause = "a scale near zero, which suits only the end of a residual branch"
            if sees_equal_samples(survey, call):
                cause = "an input that is the same for all samples, which BatchNorm takes away"
            fault = at_call(survey, call, "gain", Tier.CAUSE, text, cause, std, 0.001)
            yield replace(fault, harm=1 / std if std else USELESS)


def _large(
    survey: Survey, tensor: Node, seen: Moments, matrices: list[Matrix], explained: set[Node | None]
) -> Iterator[Fault]:
    """Biases, the scales of norms, and embeddings."""
    layer, name, rms = tensor.links[0][0], tensor.name, seen.rms
    if rms <= _USUAL_TABLE:
        return
    families, size = families_of(layer.value), f"has a root mean square of {number(rms)}"
    if name.startswith("bias") or name.endswith("_bias"):
        last = survey.is_last(survey.use_of(tensor))
        if rms > LARGE_BIAS and layer not in explained and not last:
            text = f"{size} (bound {LARGE_BIAS:g}), which drowns or saturates the signal"
            yield at_tensor(
                survey, "bias", tensor, layer, text, "a mistaken value", rms, LARGE_BIAS
            )
    elif "norm" in families:
        if rms > HIGH_GAIN:
            text = f"gives a gain of {number(rms)} (bound {HIGH_GAIN:g})"
            yield at_tensor(
                survey, "gain", tensor, layer, text, "a scale far from 1", rms, HIGH_GAIN
            )
    elif tensor.value.ndim > 1 and ("embedding" in families or "emb" in name or "token" in name):
        typical = statistics.median([matrix.rms for matrix in matrices if matrix.rms] or [rms])
        # A layer may bound what it makes of its table, as a sine does with its frequencies.
        calls = [call for call in survey.calls_of.get(layer, []) if call.layer.leaf]
        if calls and all(0 < call.output.rms < rms / 10 for call in calls):
            return
        if rms > (bound := min(HIGH_GAIN, OUTLIER * typical)):
            text = f"{size} (bound {number(bound)}), where other weights have {number(typical)}"
            yield at_tensor(
                survey, "gain", tensor, layer, text, "a std that is too large", rms, bound
            )
