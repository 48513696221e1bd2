"""Whether a file's values can be right in the model: their type, their scales and their range."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core._errors import number
from trainprep.core._unpickler import stand_ins
from trainprep.stages._build.pages import Pages

#: The names under which quantisers store the factor that restores a tensor.
_SCALES = ("{}_scale", "{}_scale_inv", "scale_{}")


def misfit(own: Any, given: Any, shape: list[int] | None) -> str:
    """Why `given` cannot be copied into `own`, which has this shape or will take any."""
    if not isinstance(own, Tensor):
        held = next(stand_ins(given), None)
        return f"holds a pickled {held[1]}, whose code is never run" if held else ""
    if not isinstance(given, Tensor):
        name = getattr(given, "name", type(given).__name__)
        return f"a {name} in the file, a tensor in the model"
    if given.is_meta:
        return "saved from the meta device, without values"
    if given.layout not in (own.layout, torch.strided):
        return "sparse in the file, dense in the model: save it with `.to_dense()`"
    dtypes = f"{given.dtype} in the file, {own.dtype} in the model"
    is_parameter = isinstance(own, nn.Parameter)
    if _is_fraction(own) and not _is_fraction(given) and (is_parameter or given.is_quantized):
        return f"{dtypes}: quantised weights must be dequantised by the library that wrote them"
    if shape is not None and shape != list(given.shape) and (shape, given.shape) != ([], (1,)):
        return f"{list(given.shape)} in the file, {shape} in the model"
    if given.is_complex() and not own.is_complex():
        return dtypes
    return dtypes if is_parameter and _is_fraction(given) and not _is_fraction(own) else ""


def _is_fraction(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_fp8(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() == 1


def scale_keys(key: str, beside: Iterable[str]) -> tuple[list[str], list[str]]:
    """Of the names in the layer of `key`, those known to be its scale, and others that may be."""
    name = key.rpartition(".")[2]
    known = [pattern.format(name) for pattern in _SCALES]
    scales = [each for each in beside if "scale" in each.lower()]
    of_activations = ("input", "act", "output")
    doubtful = [each for each in scales if not any(word in each for word in of_activations)]
    if name == "bias":
        doubtful = [each for each in doubtful if name in each]
    return [each for each in scales if each in known], [d for d in doubtful if d not in known]


def scale_blocks(value: Tensor, scale: Tensor) -> list[int] | None:
    """Along each axis, how many elements share a scale. None if the shapes do not tell."""
    counts = [] if scale.numel() == 1 else list(scale.shape)
    if not scale.is_floating_point() or len(counts) > value.ndim:
        return None
    blocks: list[int] = []
    for size, count in zip(value.shape, counts + [1] * (value.ndim - len(counts)), strict=True):
        # Blocks divide the axis evenly, or are a power of two long with a shorter last one.
        fitting = {2**n for n in range(size.bit_length()) if math.ceil(size / 2**n) == count}
        fitting |= {size // count} if count and size % count == 0 else set()
        if len(fitting) != 1:
            return None
        blocks += fitting
    return blocks


def scaled(value: Tensor, scale: Tensor) -> Tensor:
    blocks = scale_blocks(value, scale)
    assert blocks is not None
    counts = [math.ceil(size / block) for size, block in zip(value.shape, blocks, strict=True)]
    factors = scale.float().reshape(counts)
    for axis, block in enumerate(blocks):
        if counts[axis] > 1:
            factors = factors.repeat_interleave(block, axis).narrow(axis, 0, value.shape[axis])
    return value.float().mul_(factors)


def flaw(
    given: Tensor,
    dtype: torch.dtype,
    is_buffer: bool,
    constructed: Callable[[], Tensor | None],
    pages: Pages,
) -> tuple[str, str] | None:
    """The kind and the description of what is wrong with values that are to become `dtype`.

    A buffer's -inf is a mask. Other infinities and NaN are meant if the model is `constructed` with
    them: anywhere in a buffer, and in the same places in a parameter.
    """
    if not _is_fraction(given) or not given.numel() or given.layout != torch.strided:
        return None
    low, high = _bounds(given, pages)
    limit = torch.finfo(dtype).max if dtype.is_floating_point or dtype.is_complex else math.inf
    if math.isfinite(high) and high <= limit and (is_buffer or (-math.inf < low >= -limit)):
        return None
    values, own = _real(pages.whole(given)), constructed()
    own = None if own is None or own.shape != given.shape else _real(own).cpu()
    tests = {"NaN": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    counts = []
    for name, test in tests.items():
        places = test(values)
        meant = is_buffer and name == "-inf"
        if own is not None and not meant:
            meant = bool(test(own).any()) if is_buffer else torch.equal(test(own), places)
        if places.any() and not meant:
            counts.append(f"{int(places.sum()):,} {name}")
    if counts:
        return "non_finite", f"{' and '.join(counts)} of {values.numel():,}"
    finite = values.nan_to_num(0, 0, 0)
    largest = float((finite if is_buffer else finite.abs()).max())
    if largest > limit:
        return "overflowing", f"up to {number(largest)}; {dtype} ends at {number(limit)}"
    return None


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if is_fp8(tensor) else tensor


def _bounds(tensor: Tensor, pages: Pages) -> tuple[float, float]:
    """The least and the greatest value; NaN if there is one. It reads a piece at a time."""
    pieces = pages.pieces(tensor)
    low, high = torch.stack([end for piece in pieces for end in _real(piece).aminmax()]).aminmax()
    return float(low), float(high)
