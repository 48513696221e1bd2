"""A model's matrices and kernels, with their fans and the size that is usual among them."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from trainprep.core._families import families_of
from trainprep.core._layers.fans import Layout, corrected, is_certain, layout_of
from trainprep.core._walk import Node
from trainprep.stages._verify.findings import Fault, Tier, holder
from trainprep.stages._verify.statistics import Moments
from trainprep.stages._verify.survey import Survey, is_matrix_name

#: With a modest gain, a layer may still be this many times off the model's other layers.
OUTLIER = 20.0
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


def matrices_of(survey: Survey, tensor: Node, seen: Moments) -> Iterator[Matrix]:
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


def off_usual(matrices: list[Matrix]) -> dict[Matrix, float]:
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


def is_idle(survey: Survey, tensor: Node) -> bool:
    """Whether the forward left the tensor out, as a text batch leaves out a vision tower."""
    if survey.use_of(tensor) or any(layer in survey.calls_of for layer, _ in tensor.links):
        return False
    return survey.backward is not None and survey.backward.sizes.get(tensor, 0) is None


def at_tensor(
    survey: Survey, check: str, tensor: Node, layer: Node, text: str, cause: str, *sizes: float
) -> Fault:
    node, more = layer if layer.path else holder(tensor), {"tensor": tensor.path}
    name = tensor.name if tensor.owner is layer else f"weight, tied to {tensor.path},"
    place, (value, bound) = survey.place(layer if layer.path else tensor), sizes
    use = survey.use_of(tensor)
    if use is not None and tensor.owner is layer:  # what a module holds itself may come first
        place = min(place, survey.place_after(use))
    text, tier = f"its {name} {text}", Tier.COVERAGE if is_idle(survey, tensor) else Tier.CAUSE
    return Fault(check, tier, node, place - 0.5, text, cause, value, bound, tensor, more, value)
