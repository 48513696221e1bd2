"""From a scheme and a weight's layout to the distribution of each of its blocks."""

import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor

from trainprep.core._layers.activations import Activation
from trainprep.core._layers.fans import Layout
from trainprep.stages._init.draws import Draw
from trainprep.stages._init.options import SCHEMES

CONSTANTS = ("constant", "zeros", "ones")
#: The standard deviation of a unit normal that is cut at two.
_TRUNCATED_STD = 0.8796256610342398


class Misfit(Exception):
    """The scheme cannot be applied to a tensor of this shape. The message says why."""


class Part(NamedTuple):
    """A block of a tensor, with its distribution."""

    draw: Draw
    where: tuple[Any, ...] = ()
    #: Whether the block is stored as the transpose of what `draw` describes.
    flipped: bool = False

    def of(self, tensor: Tensor) -> Tensor:
        block = tensor[self.where] if self.where else tensor
        return block.transpose(0, 1) if self.flipped else block


def needs_matrix(scheme: Any) -> bool:
    return isinstance(scheme, str) and "splits" in SCHEMES[scheme]


def parts_of(settings: dict[str, Any], layout: Layout) -> list[Part]:
    """`settings` are resolved ones, with no `auto` left. Raises Misfit."""
    scheme = settings["scheme"]
    if not needs_matrix(scheme):
        return [Part(_plain_draw(settings))]
    _check_axes(scheme, len(layout.single))
    sizes = _block_sizes(settings.get("splits", layout.splits), layout)
    stack = [(index,) for index in range(layout.shape[0])] if layout.stacked else [()]
    before = (slice(None),) if layout.transposed else ()
    flipped = layout.transposed and scheme == "sparse"
    return [
        Part(_shaped_draw(settings, layout, size), (*top, *before, slice(end - size, end)), flipped)
        for top in stack
        for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
    ]


def described(settings: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """The settings with what follows from them, for the manifest. Blocks that differ give lists."""
    if not needs_matrix(settings["scheme"]):
        return settings
    sizes = _block_sizes(settings.get("splits", layout.splits), layout)
    facts = {**settings, "splits": sizes} if len(sizes) > 1 else dict(settings)
    if "gain" in SCHEMES[settings["scheme"]]:
        facts["gain"] = _gain(settings)
    if "_" in settings["scheme"]:
        fan_in, fan_out = zip(*map(layout.fans, sizes), strict=True)
        stds = [_std(settings, *layout.fans(size)) for size in sizes]
        for key, values in (("fan_in", fan_in), ("fan_out", fan_out), ("std", stds)):
            facts[key] = values[0] if len(set(values)) == 1 else list(values)
    return facts


def _check_axes(scheme: str, count: int) -> None:
    if scheme == "eye" and count != 2:
        hint = " For a convolution, use 'dirac'." if count > 2 else ""
        raise Misfit(f"'eye' needs a matrix.{hint}")
    if scheme == "dirac" and count < 3:
        hint = " For a matrix, use 'eye'." if count == 2 else ""
        raise Misfit(f"'dirac' needs a convolution's kernel.{hint}")
    if count < 2:
        raise Misfit(f"{scheme!r} needs at least two dimensions.")


def _block_sizes(splits: int | list[int], layout: Layout) -> list[int]:
    outputs = layout.outputs
    if isinstance(splits, int):
        if outputs % splits:
            raise Misfit(f"`splits: {splits}` does not divide the {outputs} outputs.")
        return [outputs // splits] * splits
    if sum(splits) != outputs:
        raise Misfit(f"`splits` add up to {sum(splits)}, not to the {outputs} outputs.")
    return splits


def _plain_draw(settings: dict[str, Any]) -> Draw:
    scheme, scale = settings["scheme"], settings.get("scale", 1.0)
    if scheme in CONSTANTS:
        return Draw("constant", mean=settings.get("value", float(scheme == "ones")) * scale)
    numbers = {key: settings[key] for key in ("mean", "std", "low", "high") if key in settings}
    return Draw(scheme, scale=scale, **numbers)


def _shaped_draw(settings: dict[str, Any], layout: Layout, outputs: int) -> Draw:
    scheme, scale = settings["scheme"], settings["scale"]
    if scheme == "lsuv":
        return Draw("orthogonal")
    if scheme == "orthogonal":
        return Draw(scheme, std=_gain(settings), scale=scale)
    if scheme == "sparse":
        return Draw(scheme, std=settings["std"], sparsity=settings["sparsity"], scale=scale)
    if scheme in ("eye", "dirac"):
        if not layout.transposed and outputs % layout.groups:
            raise Misfit(f"{layout.groups} groups do not divide a block of {outputs} outputs.")
        return Draw("identity", groups=layout.groups, scale=scale)
    std = _std(settings, *layout.fans(outputs))
    if scheme.endswith("uniform"):
        return Draw("uniform", low=-math.sqrt(3) * std, high=math.sqrt(3) * std, scale=scale)
    if scheme == "lecun_normal":
        std /= _TRUNCATED_STD
        return Draw("trunc_normal", std=std, low=-2 * std, high=2 * std, scale=scale)
    return Draw("normal", std=std, scale=scale)


def _gain(settings: dict[str, Any]) -> float:
    if "gain" in settings:
        return float(settings["gain"])
    return Activation(settings["activation"], settings.get("negative_slope")).gain


def _std(settings: dict[str, Any], fan_in: float, fan_out: float) -> float:
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    fan = fans[settings.get("fan_mode", "fan_avg")]
    return _gain(settings) / math.sqrt(fan or 1)  # a fan of zero has no values to draw
