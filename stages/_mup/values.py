"""Giving each tensor its factor times the base model's std, however the two were drawn.

Both are measured. Their ratio is then rounded to the rule that explains it, such as a constant std
or one by fan-in, so that the noise of a small tensor does not enter the factor.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainprep.core._construct.deferred import Deferred
from trainprep.core._construct.programs import Place
from trainprep.core._construct.watcher import storage_of
from trainprep.core._layers.fans import layout_of
from trainprep.core._walk import Node, Tree
from trainprep.stages._mup.plan import Scaled

#: About this many values of a tensor are measured.
_SAMPLE = 1 << 20
#: In standard errors: how far a ratio may be from a rule, and from the one that is expected.
_FITS, _AGREES = 5.0, 3.0
_Rule = Callable[[float, float], float]
#: The stds of the usual inits, by a layer's fans, up to a constant.
_RULES: list[_Rule] = [
    lambda fan_in, fan_out: 1.0,
    lambda fan_in, fan_out: fan_in**-0.5,
    lambda fan_in, fan_out: fan_out**-0.5,
    lambda fan_in, fan_out: (fan_in + fan_out) ** -0.5,
    lambda fan_in, fan_out: max(fan_in, fan_out) ** -0.5,
    lambda fan_in, fan_out: (fan_in * fan_out) ** -0.5,  # queries that hold attention's scale
]
_CONSTANT, _BY_FAN_IN = _RULES[:2]


class Size(NamedTuple):
    """A root mean square, and the standard error of its logarithm."""

    rms: float
    error: float


class Weights:
    """A model's parameters, whose values may be pending."""

    def __init__(self, tree: Tree, deferred: Deferred | None) -> None:
        self.tree, self._deferred = tree, deferred
        self._sizes: dict[str, Size] = {}

    def size(self, change: Scaled) -> Size:
        if change.path not in self._sizes:
            values = self._sample(self.tree[change.path].value).cpu().double() + change.offset
            squares, count = values.square(), values.numel()
            mean = squares.mean().item()
            # A few values say little of their own spread, so those count as normal ones.
            spread = squares.std().item() / mean if mean and count >= 32 else math.sqrt(2)
            is_constant = count > 1 and squares.min() == squares.max()
            error = 0.0 if is_constant else spread / 2 / math.sqrt(count or 1)
            self._sizes[change.path] = Size(math.sqrt(mean), error)
        return self._sizes[change.path]

    def _sample(self, tensor: Tensor) -> Tensor:
        """The first rows. A pending tensor stays so."""
        region, room = list[slice](), _SAMPLE
        for size in reversed(tensor.shape):
            region.insert(0, slice(0, min(size, max(room, 1))))
            room //= size or 1
        storage = storage_of(tensor)
        program = self._deferred.program_of(storage) if self._deferred else None
        if storage is None or program is None:
            return tensor.detach()[tuple(region)]
        if (write := program.in_parts(place := Place.of(tensor))) is None:
            return place.on(program.on_scratch(storage.nbytes()))[tuple(region)]
        values = torch.empty([each.stop for each in region], dtype=tensor.dtype, device="cpu")
        write.part(values, tuple(region))
        return values

    def multiply(self, changes: list[Scaled]) -> None:
        for change in changes:
            if change.multiplied not in (None, 1):
                tensor, write = self.tree[change.path].value, partial(_multiply, change)
                if self._deferred is None:
                    write(tensor)
                else:
                    self._deferred.edit(tensor, write)


def _multiply(change: Scaled, tensor: Tensor) -> None:
    assert change.multiplied is not None
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        tensor.mul_(change.multiplied)
        if change.offset:
            tensor.add_(change.offset * (change.multiplied - 1))


def set_multipliers(changes: list[Scaled], model: Weights, base: Weights) -> list[Scaled]:
    """Fill in `multiplied`. Returns the matrices whose stds no rule explains."""
    unexplained: list[Scaled] = []
    usual: _Rule | None = None
    is_scaled = False
    # Large tensors show their rule best, and so settle a doubt about the small ones.
    for change in sorted(changes, key=lambda c: -model.tree[c.path].value.numel()):
        node, twin = model.tree[change.path], base.tree[change.path]
        fans, base_fans = _fans(model.tree, node), _fans(base.tree, twin)
        change.multiplied = 1.0
        if fans == base_fans and node.value.shape == twin.value.shape and change.std == 1:
            continue
        size, base_size = model.size(change), base.size(change)
        if not 0 < size.rms * base_size.rms < math.inf:
            continue
        is_matrix = change.rule in ("input", "hidden", "readout") and node.value.ndim > 1
        # None stands for a tensor that has been scaled already.
        ratios: dict[_Rule | None, float] = {r: r(*fans) / r(*base_fans) for r in _RULES}
        ratios[None] = change.std
        measured, error = size.rms / base_size.rms, math.hypot(size.error, base_size.error, 0.004)
        off = {rule: abs(math.log(measured / ratio)) / error for rule, ratio in ratios.items()}
        # Torch draws a bias by its layer's fan-in.
        rule = usual if is_matrix else _BY_FAN_IN if node.name == "bias" else _CONSTANT
        is_open = rule is None and not is_scaled
        rule = None if is_scaled else rule
        if is_open or off[rule] > _AGREES:
            rule = min(off, key=lambda each: round(off[each], 6))  # of equals, the first
        if off[rule] <= _FITS:
            change.multiplied = float(f"{change.std / ratios[rule]:.12g}")
            usual = usual or (rule if change.rule == "hidden" else None)
            is_scaled |= is_matrix and rule is None
        elif is_matrix:
            change.multiplied = change.std / measured
            unexplained.append(change)
        else:  # values with a meaning, such as a range of frequencies
            change.multiplied = change.std
    return unexplained


def _fans(tree: Tree, node: Node) -> tuple[float, float]:
    """Those that an init would go by: for a bias, the fans of its layer's matrix."""
    beside = [n for n in tree.children(node.owner or tree.root) if n.kind == "parameter"]
    matrix = next((each for each in (node, *beside) if each.value.ndim > 1), None)
    if matrix is None:
        return (node.value.numel() or 1,) * 2
    return layout_of(matrix.parent, matrix.name, tuple(matrix.value.shape)).fans()
