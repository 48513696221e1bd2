"""Percentiles and histograms, from the calls' samples. All calls are worked on as one table."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainprep.stages._verify.calls import CallStats
from trainprep.stages._verify.statistics import short

_PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
_NAMES = tuple(map(str, _PERCENTILES))
_BINS, _LOG_BINS = 16, 24


class _Samples:
    """A sorted row for each sample. Masks and non-finite values lie beyond `low` and `high`."""

    def __init__(self, samples: list[Tensor], low: Tensor, high: Tensor) -> None:
        self._values = pad_sequence(samples, batch_first=True, padding_value=math.inf)
        self._values.nan_to_num_(math.inf, math.inf, math.inf)
        self._values.numpy().sort()  # in place, and many times faster than torch's
        slack = 1e-6 * torch.maximum(high, -low) + 1e-44  # the samples are float32
        self._start = self._below(low - slack)
        self._end = self._below(high + slack).maximum(self._start)

    def _below(self, limits: Tensor) -> Tensor:
        return torch.searchsorted(self._values, limits.float())

    def percentiles(self) -> Tensor:
        last = (self._end - self._start - 1).double()
        places = self._start + last.new_tensor(_PERCENTILES) / 100 * last
        places = places.clamp(0, self._values.shape[1] - 1)
        below, above = (self._values.gather(1, at.long()) for at in (places, places.ceil()))
        return below.double().lerp(above.double(), places.frac())

    def counts(self, edges: Tensor) -> list[list[int]]:
        """Between the inner edges of bins. A constant's values all go to the first bin."""
        edges = edges.where(edges[:, :1] < edges[:, -1:], math.inf)
        below = self._below(edges).clamp(self._start, self._end)
        return below.diff(prepend=self._start, append=self._end).tolist()


def distributions(calls: list[CallStats]) -> list[dict[str, Any]]:
    """Each call's `histogram`, `log_histogram` and `percentiles`; None without a finite sample."""
    if not calls:
        return []
    ends = [(call.output.low, call.output.high) for call in calls]
    low, high = torch.tensor(ends, dtype=torch.float64, device="cpu").split(1, dim=1)
    samples = _Samples([call.sample for call in calls], low, high)
    marks = samples.percentiles().clamp(low, high)
    centre, width = marks[:, 3:4], _width(marks, high - low)
    first, last = (((end - centre) / width).asinh() for end in (low, high))
    linear = samples.counts(_between(low, high, _BINS))
    log = samples.counts(centre + width * _between(first, last, _LOG_BINS).sinh())
    rows = zip(ends, linear, log, marks.tolist(), width.flatten().tolist(), strict=True)
    return [_stored(*row) for row in rows]


def _width(marks: Tensor, span: Tensor) -> Tensor:
    """The spread of the middle half or, where that is one value as after a ReLU, of more."""
    width = span
    for at in range(3):
        inner = marks[:, -1 - at, None] - marks[:, at, None]
        width = inner.where(inner > 1e-9 * span, width)
    return width


def _between(first: Tensor, last: Tensor, bins: int) -> Tensor:
    return first.lerp(last, first.new_tensor(range(1, bins)) / bins)


def _stored(
    ends: tuple[float, float], linear: list[int], log: list[int], marks: list[float], width: float
) -> dict[str, Any]:
    if not any(linear):
        return {"histogram": None, "log_histogram": None, "percentiles": None}
    percentiles = dict(zip(_NAMES, map(short, marks), strict=True))
    return {
        "histogram": {"low": short(ends[0]), "high": short(ends[1]), "counts": linear},
        "log_histogram": {"centre": percentiles["50"], "width": short(width), "counts": log},
        "percentiles": percentiles,
    }
