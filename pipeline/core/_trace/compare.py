"""Whether two forwards gave the same outputs."""

from typing import Any

import torch
from torch import Tensor

from trainprep.core._values import tensors_in


def difference(got: Any, expected: Any, *, tolerance: float = 0.0) -> str | None:
    """How `got` differs from `expected`, as in "is off by 0.2 of its largest value".

    None if their tensors differ by no more than rounding, or than `tolerance` of the largest value.
    """
    ours, theirs = tensors_in(got), tensors_in(expected)
    if len(ours) != len(theirs):
        return f"has {len(ours)} tensors, not {len(theirs)}"
    for one, other in zip(ours, theirs, strict=True):
        if one.is_nested and other.is_nested:
            if found := difference(one.unbind(), other.unbind(), tolerance=tolerance):
                return found
        elif one.shape != other.shape or one.dtype != other.dtype:
            return f"is {one.dtype}{list(one.shape)}, not {other.dtype}{list(other.shape)}"
        elif (gap := _gap(one.detach(), other.detach())) > max(tolerance, _tolerance(one)):
            return f"is off by {gap:.3g} of its largest value"
    return None


def _tolerance(tensor: Tensor) -> float:
    """An accelerator's kernels may add in another order each time, and so get more room."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    step = torch.finfo(tensor.dtype).eps
    return max(2 * step, min(1024 * step, 1e-5 if tensor.is_cpu else 0.03))


def _gap(got: Tensor, expected: Tensor) -> float:
    """The largest error over the largest value, since a fresh network's values may all be tiny."""
    if got.layout != torch.strided:
        got, expected = got.to_dense(), expected.to_dense()
    if torch.equal(got, expected):
        return 0.0
    wide = torch.promote_types(got.dtype, torch.float32)
    got, expected = got.to(wide), expected.to(wide)
    same = (got == expected) | (got.isnan() & expected.isnan())
    error = (got - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max()
    return float(error / expected.abs().nan_to_num(0, 0).max().clamp(min=1e-30))
