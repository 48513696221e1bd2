"""Fitting trained values to a tensor of another shape, where the field has a convention for it.

A method is chosen from layers, names and shapes alone, so a plan without values finds the same.
"""

import math
import re
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainprep.core._families import in_family
from trainprep.core._layers.fans import layout_of
from trainprep.core._trace.fake import is_fake
from trainprep.core._walk import Node, Tree, join

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_POSITIONS = re.compile(r"(^|_)(pos|position|positions|positional|wpe|pe)(_|$)|^pos_?emb")
#: Tables of distances or of buckets, whose rows change their meaning with their number.
_RELATIVE = re.compile(r"(^|_)(rel|relative|distance)(_|$)")
#: Tables of sentence numbers, which are so short that a classifier may be as wide by chance.
_SEGMENTS = re.compile(r"(^|_)(token_type|seg|segment)(_|$)")
#: Buffers that a constructor computes from the number of positions.
_DERIVED = {"position_ids", "relative_position_index", "relative_coords_table", "attn_mask"}
#: The most class, distillation and register tokens that may precede a grid.
_MAX_TOKENS = 8


@dataclass(frozen=True)
class Misfit:
    """A tensor, and the shape of the trained values that are meant for it."""

    node: Node
    old: tuple[int, ...]
    #: The modules above it in the model, nearest first.
    above: Sequence[nn.Module]
    #: Its path in the model.
    path: str

    @property
    def new(self) -> tuple[int, ...]:
        return tuple(self.node.value.shape)

    @property
    def axes(self) -> list[int]:
        """Those along which the shapes differ; none if the numbers of axes do."""
        if len(self.old) != len(self.new):
            return []
        return [axis for axis, size in enumerate(self.new) if size != self.old[axis]]

    def sizes(self, axis: int) -> tuple[int, int]:
        return self.old[axis], self.new[axis]

    @property
    def name(self) -> str:
        """What it is called: a `weight` goes by its layer's name."""
        return self.path.removesuffix(".weight").rpartition(".")[2].lower()

    @property
    def table(self) -> Any:
        """The embedding layer whose weight it is, if there is one."""
        layers = (layer.value for layer, name in self.node.links if name == "weight")
        return next((layer for layer in layers if isinstance(layer, _TABLES)), None)


@dataclass(frozen=True)
class Resize:
    kind: Literal["vocabulary", "channels", "positions", "grid", "relative", "derived"]
    #: What is done, in a phrase for the record.
    how: str
    #: Writes the tensor, from the trained values. None leaves it as it was constructed.
    write: Callable[[Tensor, Tensor], object] | None
    #: Whether some trained values have no part in the result.
    drops: bool = False


def resizes(misfits: Sequence[Misfit]) -> dict[str, Resize]:
    """By path, the method for each misfit that has one. Give all of a model's misfits at once."""
    found = {}
    for each in misfits:
        if each.node.kind == "buffer" and each.node.name in _DERIVED:
            method: Resize | None = Resize("derived", "left as the constructor computed it", None)
        elif not each.axes or not each.node.value.is_floating_point() or 0 in each.old:
            method = None
        elif _RELATIVE.search(each.name):
            method = _relative(each)
        elif _POSITIONS.search(each.name):
            method = _positions(each)
        elif each.table is not None:
            method = _vocabulary(each) if each.axes == [0] else None
        else:
            method = _channels(each) if _has_other_inputs(each) and _is_stem(each) else None
        if method is not None:
            found[each.path] = method
    tables = [m for m in misfits if m.path in found and found[m.path].kind == "vocabulary"]
    rest = [each for each in misfits if each.path not in found]
    for sizes in {table.sizes(0) for table in tables if not _SEGMENTS.search(table.name)}:
        alike = [each for each in rest if sizes in map(each.sizes, each.axes)]
        if all(map(_gives_outputs, alike)):  # or it is a hidden width, which changed by as much
            found |= {each.path: _vocabulary(each) for each in alike}
    return found


def _gives_outputs(misfit: Misfit) -> bool:
    """Whether it is a linear layer's weight or a bias, and differs only in its outputs."""
    layer, name = misfit.node.parent, misfit.node.name
    if name.endswith("bias"):
        return len(misfit.axes) == 1 and math.prod(misfit.new) == misfit.new[misfit.axes[0]]
    is_linear = layer is not None and name == "weight" and in_family(layer, "linear")
    return is_linear and misfit.axes == [layout_of(layer, name, misfit.new).unit_axis]


def _vocabulary(misfit: Misfit) -> Resize:
    """A token that starts at the mean of the others is never the likeliest."""
    (axis,) = misfit.axes
    old, new = misfit.sizes(axis)
    pad = getattr(misfit.table, "padding_idx", None)

    def write(tensor: Tensor, trained: Tensor) -> None:
        tensor, trained = tensor.movedim(axis, 0), trained.movedim(axis, 0)
        tensor[:old].copy_(trained[:new])
        if new > old:
            tensor[old:].copy_(trained.mean(0, dtype=_exact(trained)))
        if pad is not None and pad >= old:
            tensor[pad].zero_()

    how = _kept(old, new, "start at their mean")
    return Resize("vocabulary", f"vocabulary: {how}", write, drops=new < old)


def _kept(old: int, new: int, others: str) -> str:
    if new < old:
        return f"the first {new:,} of {old:,} rows kept"
    return f"{old:,} rows kept, {new - old:,} more {others}"


def _exact(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _has_other_inputs(misfit: Misfit) -> bool:
    layer: Any = misfit.node.parent
    is_conv = misfit.node.name == "weight" and in_family(layer, "conv")
    return is_conv and getattr(layer, "groups", None) == 1 and misfit.axes == [1]


def _is_stem(misfit: Misfit) -> bool:
    """Whether its inputs are an image's channels. Those of a later layer are not alike."""
    if misfit.old[1] in (1, 3) and misfit.old[0] > misfit.old[1]:
        return True
    if len(misfit.old) < 4:  # features, such as the bins of a spectrum
        return False
    layers = Tree(misfit.above[-1], tensors=False).modules
    first = next((node for node in layers if in_family(node.value, "conv")), None)
    return first is not None and misfit.path == join(first.path, "weight")


def _channels(misfit: Misfit) -> Resize:
    """As timm adapts a stem: an image with equal channels gives about the same output."""
    old, new = misfit.sizes(1)

    def write(tensor: Tensor, trained: Tensor) -> None:
        trained = trained.to(_exact(trained))
        if new == 1:
            tensor.copy_(trained.sum(1, keepdim=True))
        else:
            tensor.copy_(torch.cat([trained] * math.ceil(new / old), 1)[:, :new] * (old / new))

    how = "summed" if new == 1 else f"{'repeated' if new > old else 'cut'}, times {old}/{new}"
    return Resize("channels", f"input channels: {how}", write, drops=1 < new < old)


def _positions(misfit: Misfit) -> Resize | None:
    source = _embedder(misfit)
    if source is not None and isinstance(source.value, nn.Conv2d):
        return _image(misfit, source) if len(misfit.new) == 4 else _patches(misfit, source)
    is_buffer = misfit.node.kind == "buffer"
    is_frozen = not misfit.node.value.requires_grad
    if (source is None and not is_frozen) or len(misfit.axes) != 1:
        return None
    (axis,) = misfit.axes
    old, new = misfit.sizes(axis)
    if axis == len(misfit.new) - 1 or math.prod(misfit.new) != new * misfit.new[-1]:
        return None
    # RoBERTa's positions start after the pad's row, and BART's after an offset.
    pad = getattr(misfit.table, "padding_idx", None)
    first = getattr(misfit.table, "offset", 0 if pad is None else pad + 1)
    if first >= old:
        return None

    def write(tensor: Tensor, trained: Tensor) -> None:
        tensor, trained = tensor.movedim(axis, 0), trained.movedim(axis, 0)
        is_computed = is_buffer or (is_frozen and _are_alike(tensor[:old], trained[:new]))
        tensor[:old].copy_(trained[:new])
        for start in () if is_computed else range(old, new, old - first):
            tensor[start : start + old - first].copy_(trained[first : first + new - start])

    repeated = "repeat them" + ", unless the constructor computes the table" * is_frozen
    how = _kept(old, new, "are the constructor's" if is_buffer else repeated)
    return Resize("positions", f"positions: {how}", write, drops=new < old)


def _are_alike(one: Tensor, other: Tensor) -> bool:
    """Whether they are equal but for the rounding of a 16-bit file."""
    if is_fake(one) or is_fake(other):
        return False
    one, other = one.float().cpu(), other.float().cpu()
    return bool((one - other).norm() <= 0.01 * other.norm())


def _embedder(misfit: Misfit) -> Node | None:
    """The nearest layer that embeds patches or tokens. None if both kinds are as near."""
    for module in misfit.above:
        layers = [
            node
            for node in Tree(module, tensors=False).modules
            if isinstance(node.value, nn.Conv2d)
            or (isinstance(node.value, _TABLES) and not _POSITIONS.search(node.name))
            if node.value is not misfit.table
        ]
        if layers:
            depth = min(node.path.count(".") for node in layers)
            nearest = [node for node in layers if node.path.count(".") == depth]
            kinds = {isinstance(node.value, nn.Conv2d) for node in nearest}
            return nearest[0] if len(kinds) == 1 else None
    return None


def _pair(value: Any) -> tuple[int, int] | None:
    value = (value, value) if isinstance(value, int) else value
    return (value[0], value[1]) if isinstance(value, (tuple, list)) and len(value) == 2 else None


def _square(count: int) -> tuple[int, int] | None:
    side = math.isqrt(max(count, 0))
    return (side, side) if side and side * side == count else None


def _stated_grid(conv: Node) -> tuple[int, int] | None:
    for layer in (node.value for node in conv.ancestors()):
        if grid := _pair(getattr(layer, "grid_size", None)):
            return grid
        image, patch = (_pair(getattr(layer, name, None)) for name in ("image_size", "patch_size"))
        if image and patch:
            return image[0] // patch[0], image[1] // patch[1]
    return None


def _patches(misfit: Misfit, conv: Node) -> Resize | None:
    """A row for each class token, and then one for each patch. The trained grid must be square."""
    if misfit.axes != [len(misfit.new) - 2] or math.prod(misfit.new[:-2]) != 1:
        return None
    (old, new), stated = misfit.sizes(-2), _stated_grid(conv)
    fits = [
        (tokens, before, after)
        for tokens in range(_MAX_TOKENS + 1)
        if (before := _square(old - tokens)) and (after := stated or _square(new - tokens))
        if math.prod(after) == new - tokens
    ]
    if len(fits) != 1:
        return None
    tokens, before, after = fits[0]
    resample = _resampler(misfit, after)

    def write(tensor: Tensor, trained: Tensor) -> None:
        tensor[..., :tokens, :].copy_(trained[..., :tokens, :])
        tensor[..., tokens:, :].copy_(_as_rows(resample, trained[..., tokens:, :], before))

    kept = f", the first {tokens} rows kept" if tokens > 1 else ", the class token kept" * tokens
    return Resize("grid", f"position grid: {_interpolated(before, after)}{kept}", write)


def _image(misfit: Misfit, conv: Node) -> Resize | None:
    """A table with the grid's own two axes, and its channels before or after them."""
    old, new = misfit.old, misfit.new
    axes = [axis for axis in (1, 3) if old[axis] == new[axis]]
    if len(axes) > 1:
        axes = [axis for axis in axes if new[axis] == conv.value.out_channels]
    if len(axes) != 1 or 0 in misfit.axes:
        return None
    grid = slice(2, 4) if axes == [1] else slice(1, 3)
    resample = _resampler(misfit, new[grid])

    def write(tensor: Tensor, trained: Tensor) -> None:
        tensor.movedim(axes[0], 1).copy_(resample(trained.movedim(axes[0], 1)))

    return Resize("grid", f"position grid: {_interpolated(old[grid], new[grid])}", write)


def _relative(misfit: Misfit) -> Resize | None:
    """Swin's table, with a row for each offset in a window. BEiT's has three more at its end."""
    window = _pair(getattr(misfit.node.parent, "window_size", None))
    is_flat = misfit.axes == [0] and len(misfit.new) == 2
    if misfit.node.name != "relative_position_bias_table" or window is None or not is_flat:
        return None
    after = 2 * window[0] - 1, 2 * window[1] - 1
    extra = misfit.new[0] - math.prod(after)
    before = _square(misfit.old[0] - extra)
    if before is None or before[0] % 2 == 0 or extra not in (0, 3):
        return None
    old, new = math.prod(before), math.prod(after)
    mode = "bicubic"  # as Swin's authors do
    if (library := _library(misfit)) == "timm":
        mode = "geometric"
    elif library == "transformers" and extra:
        mode = "bilinear"
    resample = _geometric if mode == "geometric" else partial(_interpolate, mode=mode)

    def write(tensor: Tensor, trained: Tensor) -> None:
        tensor[:new].copy_(_as_rows(lambda image: resample(image, after), trained[:old], before))
        tensor[new:].copy_(trained[old:])

    return Resize("relative", f"relative positions: {_interpolated(before, after, mode)}", write)


def _geometric(image: Tensor, size: Sequence[int]) -> Tensor:
    """Near offsets keep their values, and far ones are stretched more and more."""
    image = image.to(_exact(image))
    down, across = (image.new_tensor(_shares(image.shape[at], size[at])) for at in (-2, -1))
    return down @ image @ across.T


def _shares(old: int, new: int) -> list[list[float]]:
    """For each new offset, the share of each old one. Their gaps grow by one ratio."""

    def reach(millionths: int) -> list[float]:
        return [0.0, *accumulate((millionths / 1e6) ** n for n in range(old // 2))]

    ratios = range(1_010_000, 1_500_000)
    right = reach(ratios.start + bisect(ratios, float(new // 2), key=lambda each: reach(each)[-1]))
    places = [-each for each in right[:0:-1]] + right
    shares = [[0.0] * old for _ in range(new)]
    for row, offset in zip(shares, range(-(new // 2), new // 2 + 1), strict=True):
        low, high = max(bisect(places, offset) - 1, 0), min(bisect(places, offset), old - 1)
        part = (offset - places[low]) / (places[high] - places[low]) if high > low else 0.0
        row[high], row[low] = part, 1 - part
    return shares


def _interpolated(before: Sequence[int], after: Sequence[int], mode: str = "bicubic") -> str:
    return "{} from {}x{} to {}x{}".format(mode, *before, *after)


def _library(misfit: Misfit) -> str | None:
    classes = (cls for module in misfit.above for cls in type(module).__mro__)
    packages = (cls.__module__.partition(".")[0] for cls in classes)
    return next((p for p in packages if p in ("timm", "torchvision", "transformers")), None)


def _resampler(misfit: Misfit, size: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """With the settings of the library that the model is from, or else with timm's."""
    library = _library(misfit) or "timm"
    antialias, corners = library == "timm", library == "torchvision"
    return partial(_interpolate, size=size, antialias=antialias, align_corners=corners)


def _interpolate(image: Tensor, size: Sequence[int], mode: str = "bicubic", **more: Any) -> Tensor:
    return F.interpolate(image.to(_exact(image)), tuple(size), mode=mode, **more)


def _as_rows(resample: Callable[[Tensor], Tensor], rows: Tensor, grid: Sequence[int]) -> Tensor:
    return resample(rows.reshape(1, *grid, -1).movedim(-1, 1)).flatten(2)[0].T
