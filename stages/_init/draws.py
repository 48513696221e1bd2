"""Distributions, and the random streams that they are drawn from.

Values are drawn on the CPU in float32, in blocks of `BLOCK` in row-major order. Each block has a
stream of its own, so any thread may draw any block. Changing anything here changes users' weights.
"""

import functools
import hashlib
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainprep._compat.torch import TWISTER_WORDS

BLOCK = 1 << 18

# float32 resolves the normal's quantiles well up to here, and its normals never pass _WIDE.
_NARROW, _WIDE = 3.5, 6.0


@dataclass(frozen=True)
class Draw:
    """`kind` is constant (of `mean`), uniform, normal, trunc_normal, or one of `WHOLE`."""

    kind: str
    mean: float = 0.0
    #: For orthogonal, the gain.
    std: float = 1.0
    low: float = 0.0
    high: float = 1.0
    sparsity: float = 0.0
    groups: int = 1
    scale: float = 1.0

    @property
    def is_zero(self) -> bool:
        if self.kind == "uniform":
            return self.scale == 0 or self.low == self.high == 0
        return self.scale == 0 or (self.mean == 0 and (self.kind == "constant" or self.std == 0))


#: The kinds whose entries depend on each other, or on their position.
WHOLE = ("orthogonal", "sparse", "identity")


def is_drawable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def in_reals(draw: Draw, target: Tensor) -> tuple[Draw, Tensor]:
    """The draw for a complex tensor's real and imaginary parts, and the view that holds them.

    As in torch, the two share a normal's variance, and each has a uniform's bounds.
    """
    if not target.is_complex() or draw.kind in ("constant", *WHOLE):
        return draw, target
    if draw.kind != "uniform":
        share = math.sqrt(0.5)
        if draw.low <= draw.mean <= draw.high:
            low, high = (draw.mean + (end - draw.mean) * share for end in (draw.low, draw.high))
            draw = replace(draw, low=low, high=high)
        draw = replace(draw, std=draw.std * share)
    return draw, torch.view_as_real(target)


@functools.cache
def _blank_state() -> bytes:
    return bytes(torch.Generator().manual_seed(0).get_state().tolist())


def stream(*key: object) -> torch.Generator:
    """The generator for `key`.

    Seeding reads only 32 bits, with which two of a large model's blocks would often be equal. So
    the generator's whole state comes from a hash of the key.
    """
    state = bytearray(_blank_state())
    state[TWISTER_WORDS] = hashlib.shake_128(repr(key).encode()).digest(len(state[TWISTER_WORDS]))
    return torch.Generator().set_state(torch.frombuffer(state, dtype=torch.uint8))


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def draw_block(draw: Draw, out: Tensor, generator: torch.Generator) -> Tensor:
    """Fill `out`, a flat float32 tensor on the CPU, with independent values."""
    if draw.kind == "normal":
        out.normal_(draw.mean, draw.std, generator=generator)
    elif draw.kind == "uniform":
        _uniform(out, draw.low, draw.high, generator).clamp_(draw.low, draw.high)
    else:
        _truncated(draw, out, generator).clamp_(draw.low, draw.high)
    return out if draw.scale == 1 else out.mul_(draw.scale)


def _uniform(out: Tensor, low: float, high: float, generator: torch.Generator) -> Tensor:
    """About twice as fast as `uniform_`, as each call of the generator gives two values."""
    bits = torch.empty((len(out) + 1) // 2, dtype=torch.int64, device="cpu")
    bits.random_(-(2**63), None, generator=generator)
    out.copy_(bits.view(torch.int32)[: len(out)]).mul_((high - low) / 2**32)
    return out if low == -high else out.add_((low + high) / 2)


def _truncated(draw: Draw, out: Tensor, generator: torch.Generator) -> Tensor:
    """By the inverse of the distribution function, in the cheapest precision that is enough."""
    if draw.std == 0:
        return out.fill_(draw.mean)
    low, high = ((end - draw.mean) / draw.std for end in (draw.low, draw.high))
    if low <= -_WIDE and high >= _WIDE:
        return out.normal_(draw.mean, draw.std, generator=generator)
    if -_NARROW <= low <= 0 <= high <= _NARROW:
        _uniform(out, math.erf(low / math.sqrt(2)), math.erf(high / math.sqrt(2)), generator)
        out.erfinv_().mul_(draw.std * math.sqrt(2))
        return out.add_(draw.mean) if draw.mean else out
    side = -1 if low > 0 else 1  # quantiles near 0 keep their digits, those near 1 do not
    ends = sorted(math.erfc(-side * end / math.sqrt(2)) / 2 for end in (low, high))
    shares = torch.empty_like(out, dtype=torch.float64).uniform_(*ends, generator=generator)
    shares.clamp_(math.ulp(0), 1 - math.ulp(1))
    return out.copy_(torch.special.ndtri(shares).mul_(side * draw.std).add_(draw.mean))


def draw_whole(draw: Draw, shape: torch.Size, generator: torch.Generator | None) -> Tensor:
    """A float32 tensor of one of the kinds in `WHOLE`."""
    if draw.kind == "identity":
        return _identity(shape, draw.groups).mul_(draw.scale)
    matrix = floats(shape[0], math.prod(shape[1:]))
    if draw.kind == "orthogonal":
        torch.nn.init.orthogonal_(matrix, draw.std, generator)
    else:
        zeros = math.ceil(draw.sparsity * shape[0])
        chosen = matrix.uniform_(generator=generator).topk(zeros, dim=0, sorted=False).indices
        matrix.normal_(0, draw.std, generator=generator).scatter_(0, chosen, 0.0)
    return matrix.mul_(draw.scale).view(shape)


def _identity(shape: torch.Size, groups: int) -> Tensor:
    out = floats(*shape).zero_()
    centre = out
    for size in shape[2:]:
        centre = centre.select(2, size // 2)
    centre.unflatten(0, (groups, -1)).diagonal(dim1=1, dim2=2).fill_(1)
    return out
