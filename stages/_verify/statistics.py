"""Statistics of tensors. They stay on the device until all of a batch's are read at once."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from trainprep._compat.torch import has_values
from trainprep.core._finite import widest_float
from trainprep.core._shards import is_dtensor
from trainprep.stages._verify.shards import held, parts_of, summed

T = TypeVar("T")

# Sums run in float32 over one chunk and in float64 across chunks. Small tensors skip float32.
_CHUNK, _SMALL = 1 << 20, 1 << 14
_SAMPLE, _GLIMPSE = 512, 128
#: A unit that passes this magnitude is alive, also behind an activation that only nears zero.
FADED = 0.02
# A mask holds its dtype's minimum, perhaps with scores added to it.
_MASK_SHARE = 0.99


@dataclass
class Moments:
    """Running sum, min and max of a tensor, without NaN, inf and mask fill values."""

    count: float = 0
    total: float = 0.0
    squares: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    #: How many NaN and infinities were left out.
    non_finite: float = 0
    #: Whether a NaN is among them. Only `measure` looks.
    has_nan: bool = field(default=False, kw_only=True)

    def merge(self, other: "Moments") -> None:
        self.count += other.count
        self.total += other.total
        self.squares += other.squares
        self.low, self.high = min(other.low, self.low), max(other.high, self.high)
        self.non_finite += other.non_finite

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.count) if self.count else math.nan

    @property
    def std(self) -> float:
        if self.low == self.high:
            return 0.0
        return math.sqrt(max(self.rms * self.rms - self.mean * self.mean, 0.0))

    @property
    def peak(self) -> float:
        return max(self.high, -self.low) if self.count else math.nan


def short(value: float | None) -> float | None:
    """The digits that are worth storing."""
    return None if value is None else float(f"{value:.6g}")


def dense(tensor: Tensor) -> Tensor | None:
    """A tensor's values as plain floats; None if it has none to read."""
    if not has_values(tensor := held(tensor)):
        return None
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1, part.shape[-1]) for part in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif not tensor.is_floating_point() or tensor.element_size() == 1:
        tensor = tensor.float()
    return tensor if tensor.numel() else None


def _flat(tensor: Tensor) -> Tensor:
    """All values in memory order, which needs no copy for channels-last or transposed ones."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _sums(flat: Tensor) -> list[Tensor]:
    """For each chunk, the sum of its values and that of their squares."""
    size = flat.numel()
    dtype = (
        widest_float(flat.device)
        if size <= _SMALL
        else torch.promote_types(flat.dtype, torch.float32)
    )
    parts = (part.to(dtype) for part in ([flat] if size <= _CHUNK else flat.split(_CHUNK)))
    return [each for part in parts for each in (part.sum(), part.dot(part))]


def _per_unit(tensor: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Each unit's least and greatest value."""
    if tensor.ndim < 2:
        return tensor.amin().view(1), tensor.amax().view(1)
    if axis == 1 and tensor.is_contiguous() and math.prod(tensor.shape[2:]) < 128:
        grid = tensor.view(*tensor.shape[:2], -1)  # short inner runs are slow to reduce first
        return grid.amin(0).amin(1), grid.amax(0).amax(1)
    others = [dim for dim in range(tensor.ndim) if dim != axis % tensor.ndim]
    return tensor.amin(others), tensor.amax(others)


def _glimpse(tensor: Tensor, axis: int) -> Tensor | None:
    """Each unit's greatest magnitude among a few of its values, if that shows all to be alive.

    It saves a pass over the tensor. On another device, the look would wait for the queued work.
    """
    if not tensor.is_cpu or tensor.ndim < 2 or tensor.numel() <= _SMALL:
        return None
    if axis == 1 and tensor.ndim > 2:
        few = tensor[0].flatten(1)[:, :_GLIMPSE].T
    else:
        few = tensor[(0,) * (tensor.ndim - 2)][:_GLIMPSE]
    rows = max(16, _CHUNK // 4 // few.shape[1])  # logits have many units
    peaks = few[:rows].abs().amax(0)
    return peaks if peaks.amin().item() > FADED else None


def _sample(flat: Tensor) -> Tensor:
    step = flat.numel() // _SAMPLE
    while step > 1 and math.gcd(step, flat.numel()) > 1:  # or it would visit few of the units
        step += 1
    return flat[:: max(step, 1)].to(torch.float32, copy=True)


def _exact_part(part: Tensor, floor: float) -> Tensor:
    part = (part if widest_float(part.device) == torch.float64 else part.cpu()).double()
    finite = part.isfinite()
    counted = finite & (part > floor)
    kept = part.where(counted, 0)
    low, high = part.where(counted, math.inf).amin(), part.where(counted, -math.inf).amax()
    invalid = ~finite & (part != -math.inf)
    sums = (counted.sum(), kept.sum(), kept.dot(kept), low, high, invalid.sum(), (~finite).sum())
    return torch.stack(sums)


class Reading:
    """One tensor's statistics. `read` fills `moments`.

    A quick reading takes up to four passes, and says if its result `is_unreliable`. An `exact` one
    counts non-finite values, leaves out masks, and sums in float64. Without an `axis`, only the
    mean and the root mean square are measured.
    """

    def __init__(self, tensor: Tensor, axis: int | None = None, exact: bool = False) -> None:
        flat = _flat(tensor)
        self.size, self.dtype, self.exact = flat.numel(), tensor.dtype, exact
        self._rounded = self.size > _SMALL or widest_float(flat.device) != torch.float64
        self.moments = Moments()
        #: The number of NaN and +inf, which no mask holds.
        self.invalid = 0
        #: Each unit's greatest magnitude, or a lesser one above `FADED`; some of the values.
        self.peaks: Tensor | None = None
        self.sample: Tensor | None = None
        self._floor = torch.finfo(tensor.dtype).min * _MASK_SHARE
        self.pending = self._exactly(flat) if exact else _sums(flat)
        if axis is None:
            return
        self.peaks, self.sample = None if exact else _glimpse(tensor, axis), _sample(flat)
        if self.peaks is not None:
            self.pending += flat.aminmax()
        else:
            lows, highs = _per_unit(tensor, axis)
            self.peaks = torch.maximum(highs, -lows)
            self.pending += [] if exact else [lows.amin(), highs.amax()]

    def _exactly(self, flat: Tensor) -> list[Tensor]:
        parts = torch.stack([_exact_part(part, self._floor) for part in flat.split(_CHUNK)])
        sums = parts.sum(0)
        return [*sums[:3], parts[:, 3].amin(), parts[:, 4].amax(), *sums[5:]]

    def receive(self, numbers: list[float]) -> None:
        self.pending = []
        if self.exact:
            *moments, invalid, non_finite = numbers
            self.moments, self.invalid = Moments(*moments), int(invalid)
            self.moments.non_finite = non_finite
            return
        sums, ends = (numbers, []) if self.peaks is None else (numbers[:-2], numbers[-2:])
        self.moments = Moments(self.size, sum(sums[::2]), sum(sums[1::2]), *ends)
        if self.peaks is not None:  # at least one, where an extreme shows it
            self.invalid = int(not self.moments.high < math.inf)
            self.moments.non_finite = int(self.invalid or self.moments.low == -math.inf)

    @property
    def is_unreliable(self) -> bool:
        """Whether it takes an exact reading to get this tensor's statistics right."""
        seen = self.moments
        if self.exact:
            return False
        if not math.isfinite(seen.squares) or seen.low <= self._floor:
            return True
        rounded = self._rounded and seen.low != seen.high
        return rounded and (seen.peak < 1e-15 or seen.std < 0.03 * abs(seen.mean))


def count_outside(tensor: Tensor, low: float, high: float) -> Tensor:
    """How many values are at most `low` or at least `high`."""
    counts = []
    for part in _flat(tensor).split(_CHUNK):
        # Comparing in place keeps the float type, which sums several times faster than bool.
        counts.append(part.to(torch.float32, copy=True).ge_(high).sum())
        if low > -math.inf:
            counts.append(part.to(torch.float32, copy=True).le_(low).sum())
    return torch.stack(counts).sum(dtype=widest_float(tensor.device))


def _by_device(tensors: Sequence[Tensor], fetch: Callable[[list[Tensor]], Iterable[T]]) -> list[T]:
    """One result for each tensor, from one `fetch` for each device."""
    groups: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device, []).append(tensor)
    fetched = {device: iter(fetch(group)) for device, group in groups.items()}
    return [next(fetched[tensor.device]) for tensor in tensors]


def to_cpu(vectors: Sequence[Tensor]) -> list[Tensor]:
    return _by_device(vectors, lambda group: torch.cat(group).cpu().split(list(map(len, group))))


def numbers(scalars: Sequence[Tensor]) -> list[float]:
    return _by_device(scalars, lambda group: torch.stack(group).tolist())


def read(readings: Iterable[Reading]) -> None:
    waiting = [reading for reading in dict.fromkeys(readings) if reading.pending]
    values = iter(numbers([scalar for reading in waiting for scalar in reading.pending]))
    for reading in waiting:
        reading.receive([next(values) for _ in reading.pending])


def measure(tensors: Iterable[Tensor]) -> list[Moments]:
    """Count, mean, root mean square and non-finite count of each, such as a model's weights.

    If any is a shard, all ranks must call it together.
    """
    tensors = list(tensors)
    if not any(map(is_dtensor, tensors)):
        return _measure_here(tensors)
    own = _measure_here(parts_of(tensors))
    rows = summed(tensors, [(m.count, m.total, m.squares, m.non_finite, m.has_nan) for m in own])
    return [
        Moments(round(count), total, squares, non_finite=round(bad), has_nan=nans > 0)
        for count, total, squares, bad, nans in rows
    ]


def _measure_here(tensors: list[Tensor]) -> list[Moments]:
    values = [dense(tensor) for tensor in tensors]
    readings = {at: Reading(each) for at, each in enumerate(values) if each is not None}
    read(readings.values())
    for at, each in enumerate(values):
        if each is not None and _is_beyond_float32(readings[at].moments):
            readings[at] = Reading(each, exact=True)
    read(readings.values())
    for at, each in enumerate(values):
        if each is not None and readings[at].moments.non_finite:
            readings[at].moments.has_nan = bool(each.isnan().any())
    return [readings[at].moments if at in readings else Moments() for at in range(len(values))]


def _is_beyond_float32(seen: Moments) -> bool:
    """Its squares overflow above 1e19, and vanish below 1e-19."""
    return not math.isfinite(seen.squares) or (seen.rms < 1e-17 and seen.total != 0)
