"""Single layers whose weights are off: in their gain, in their bias, or by being all alike."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import nn

from trainprep.core._errors import number
from trainprep.core._families import families_of
from trainprep.core._layers.fans import Layout, corrected, is_certain, layout_of
from trainprep.core._walk import Node
from trainprep.stages._verify.findings import USELESS, Fault, Tier, at_call, holder
from trainprep.stages._verify.statistics import Moments, numbers
from trainprep.stages._verify.survey import Survey, is_matrix_name

HIGH_GAIN, LOW_GAIN, LOW_LAST_GAIN = 15.0, 0.01, 1e-4
# Within those gains, a layer may still be this many times off the model's other layers.
OUTLIER = 20.0
LARGE_BIAS = 10.0
# nn.Embedding draws from a standard normal, however small the other weights are.
_USUAL_TABLE = 1.5
_PEERS = 4


@dataclass(eq=False)
class Matrix:
    """A weight that multiplies the signal."""

    tensor: Node
    layer: Node
    rms: float
    layout: Layout

    @property
    def gain(self) -> float:
        """For inputs that are uncorrelated."""
        return self.rms * math.sqrt(self.layout.fans()[0])


# The ways in which libraries scale their weights: not at all, by fan-in, by fan-out.
_Scaling = Callable[[Matrix], float]
_SCALINGS: tuple[_Scaling, ...] = (
    lambda matrix: 1.0,
    lambda matrix: matrix.layout.fans()[0] ** -0.5,
    lambda matrix: replace(matrix.layout, groups=1).fans()[1] ** -0.5,  # as torch counts it
)


def check(survey: Survey, earlier: list[Fault]) -> list[Fault]:
    sound = {
        node: weights
        for node, weights in survey.weights.items()
        if node.kind == "parameter" and not weights.non_finite
    }
    matrices = [m for node, seen in sound.items() for m in _matrices(survey, node, seen)]
    offs = _off_usual(matrices)
    faults = [*_identical(survey, matrices), *_measured_only(survey, matrices)]
    faults += filter(None, (_gain(survey, matrix, offs) for matrix in matrices))
    explained = {fault.weights for fault in earlier if fault.check in ("dead", "saturated")}
    for node, seen in sound.items():
        faults += _large(survey, node, seen, matrices, explained)
    # A tied weight is one fault, which its first layer stands for.
    first = {f.weights or f.node: f for f in sorted(faults, key=lambda f: f.place, reverse=True)}
    return list(first.values())


def _matrices(survey: Survey, tensor: Node, seen: Moments) -> Iterator[Matrix]:
    shape, use = tuple(tensor.value.shape), survey.uses.get(tensor.path)
    for layer, name in tensor.links if len(shape) > 1 else ():
        families, layout = set(families_of(layer.value)), layout_of(layer.value, name, shape)
        if name == "weight" and families & {"conv", "deconv"}:
            yield Matrix(tensor, layer, seen.rms, layout)
        elif not is_matrix_name(name) or families & {"embedding", "norm", "conv", "deconv"}:
            continue
        elif use and use.layout and not is_certain(layer.value, name, shape):
            yield Matrix(tensor, layer, seen.rms, corrected(layout, use.layout))
        elif len(shape) <= 3:
            yield Matrix(tensor, layer, seen.rms, replace(layout, stacked=len(shape) == 3))


def _off_usual(matrices: list[Matrix]) -> dict[Matrix, float]:
    """Each weight's size over what this model usually gives one, by the scaling that fits best."""
    drawn = [matrix for matrix in matrices if matrix.rms > 0]
    if len(drawn) < _PEERS:
        return {}

    def fit(scaling: _Scaling) -> tuple[float, float]:
        logs = [math.log(matrix.rms / scaling(matrix)) for matrix in drawn]
        middle = statistics.median(logs)
        return statistics.fmean(abs(each - middle) for each in logs), math.exp(middle)

    best = min(_SCALINGS, key=fit)
    factor = fit(best)[1]
    offs = {matrix: matrix.rms / (factor * best(matrix)) for matrix in drawn}
    # Several that stand out yet keep the variance have a scheme of their own, as depthwise ones do.
    apart = [matrix for matrix in drawn if offs[matrix] > OUTLIER / 4 and matrix.gain < 2.5]
    return offs | dict.fromkeys(apart if len(apart) >= _PEERS else (), 1.0)


def _bias(survey: Survey, layer: Node) -> float:
    biases = (survey.weights.get(c) for c in survey.tree.children(layer) if c.name == "bias")
    return next((each.rms for each in biases if each is not None), 0.0)


def _measured_gain(survey: Survey, layer: Node) -> tuple[float, float] | None:
    """The output's std over the input's root mean square, and the share that a bias may add."""
    call = next((c for c in survey.calls_of.get(layer, []) if c.input.rms > 0), None)
    if call is None or not call.layer.multiplies or call.invalid:
        return None
    spread = call.output.std if call.output.count > call.batches else call.output.rms
    return spread / call.input.rms, _bias(survey, layer) / call.input.rms


def _is_meant(survey: Survey, matrix: Matrix, last: bool) -> bool:
    """Whether the layer is built to make up for the size of its weights."""
    gain, calls = matrix.gain, survey.calls_of.get(matrix.layer, [])
    seen, from_bias = _measured_gain(survey, matrix.layer) or (gain, 0.0)
    rescales = seen < gain / 10 or seen > 30 * gain + 2 * from_bias
    open_gate = gain < 1 and _bias(survey, matrix.layer) == 1
    tied_head = last and len(matrix.tensor.links) > 1 and all(c.output.std < 2 for c in calls)
    return rescales or open_gate or (tied_head and gain > 1)


def _highest_gain(matrix: Matrix, offs: dict[Matrix, float]) -> float:
    """Training grows all weights alike, but seldom to the size of a standard normal draw."""
    if matrix.rms > 0.9:
        return HIGH_GAIN / 2
    return HIGH_GAIN * 2 if offs.get(matrix, math.inf) < 2 else HIGH_GAIN


def _gain(survey: Survey, matrix: Matrix, offs: dict[Matrix, float]) -> Fault | None:
    # With one input nothing is summed: such a weight is drawn as a table or as a matrix, at will.
    single = matrix.layout.fans()[0] == 1
    gain, off = matrix.gain, 1.0 if single else offs.get(matrix, 1.0)
    last = survey.is_last(survey.use_of(matrix.tensor))
    low, high = LOW_LAST_GAIN if last or single else LOW_GAIN, _highest_gain(matrix, offs)
    if gain > high or 0 < gain < low:
        bound = high if gain > high else low
        text, value = f"has a gain of {number(gain)} (bound {bound:g})", gain
    elif (off > OUTLIER and gain > 1) or (off < 1 / OUTLIER and gain < 0.05 and not last):
        bound, value = OUTLIER if off > 1 else 1 / OUTLIER, off
        text = f"is {number(off)} times the size of the model's other weights (bound {bound:g})"
        text += f", for a gain of {number(gain)}"
    else:
        return None
    if _is_meant(survey, matrix, last):
        return None
    cause = f"a std of {number(matrix.rms)} is too {'large' if gain > 1 else 'small'} for "
    cause += f"a fan-in of {matrix.layout.fans()[0]:,.0f}"
    fault = _fault(survey, "gain", matrix.tensor, matrix.layer, text, cause, value, bound)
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
            yield _fault(survey, "bias", tensor, layer, text, "a mistaken value", rms, LARGE_BIAS)
    elif "norm" in families:
        if rms > HIGH_GAIN:
            text = f"gives a gain of {number(rms)} (bound {HIGH_GAIN:g})"
            yield _fault(survey, "gain", tensor, layer, text, "a scale far from 1", rms, HIGH_GAIN)
    elif tensor.value.ndim > 1 and ("embedding" in families or "emb" in name or "token" in name):
        typical = statistics.median([matrix.rms for matrix in matrices if matrix.rms] or [rms])
        if rms > (bound := min(HIGH_GAIN, OUTLIER * typical)):
            text = f"{size} (bound {number(bound)}), where other weights have {number(typical)}"
            yield _fault(survey, "gain", tensor, layer, text, "a std that is too large", rms, bound)


def _identical(survey: Survey, matrices: list[Matrix]) -> Iterator[Fault]:
    rows = {
        m.tensor: (m.layer, m.rms, m.layout.arranged(m.tensor.value.detach()).movedim(axis, 0))
        for m in matrices
        if (axis := m.layout.unit_axis) is not None
    }
    for node, seen in survey.weights.items():
        if isinstance(node.parent, nn.Embedding) and node.name == "weight" and seen.rms > 0:
            table = node.value.detach()
            if (padding := node.parent.padding_idx) is not None:
                table = max(table[:padding], table[padding + 1 :], key=len)
            rows[node] = node.links[0][0], seen.rms, table
    rows = {node: row for node, row in rows.items() if node.value.requires_grad and len(row[2]) > 1}
    suspects = numbers([(units[0] == units[-1]).all() for _, _, units in rows.values()])
    for (node, (layer, rms, units)), suspect in zip(rows.items(), suspects, strict=True):
        use = survey.use_of(node)
        # Zeros at the end of a branch or of the model part at once: each unit has its own gradient.
        # A condition's path, as adaLN's, is such a branch to the other inputs.
        in_branch = use not in survey.main or any(
            use not in path for path in survey.flow.main_paths
        )
        harmless = rms == 0 and (in_branch or survey.is_last(use))
        if suspect and not harmless and bool((units == units[:1]).all()):
            text = f"makes all {len(units):,} units identical, so they compute one feature"
            cause = "a constant initialisation; use a random scheme"
            fault = _fault(survey, "identical", node, layer, text, cause, 1, len(units))
            yield replace(fault, harm=USELESS)


def _fault(
    survey: Survey, check: str, tensor: Node, layer: Node, text: str, cause: str, *sizes: float
) -> Fault:
    node, more = layer if layer.path else holder(tensor), {"tensor": tensor.path}
    name = tensor.name if tensor.owner is layer else f"weight, tied to {tensor.path},"
    place, (value, bound) = survey.place(layer if layer.path else tensor), sizes
    use = survey.use_of(tensor)
    if use is not None and tensor.owner is layer:  # what a module holds itself may come first
        place = min(place, survey.place_after(use))
    text = f"its {name} {text}"
    return Fault(
        check, Tier.CAUSE, node, place - 0.5, text, cause, value, bound, tensor, more, value
    )
