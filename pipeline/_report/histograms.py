"""A layer's histogram, on an axis that is linear about its median and logarithmic beyond."""

import math
from itertools import groupby
from typing import Any

from trainprep._report.charts import power_label
from trainprep._report.formats import finite

#: The least distance between two labels, and between a label and an end, in percent of the axis.
_APART, _MARGIN = 19, 5


class Histogram:
    """Of one row of `details.layers`. Release 0.1.0 stored only linear bins."""

    def __init__(self, layer: dict[str, Any]) -> None:
        linear, log = layer["histogram"], layer.get("log_histogram") or {}
        self.low, self.high = (finite(linear[end]) or 0.0 for end in ("low", "high"))
        self.counts: list[int] = (log or linear)["counts"]
        self.percentiles: dict[str, float] = layer.get("percentiles") or {}
        self._centre, self._width = finite(log.get("centre")) or 0.0, finite(log.get("width"))

    def _warp(self, value: float) -> float:
        return math.asinh((value - self._centre) / self._width) if self._width else value

    def x(self, value: float) -> float:
        """In percent of the axis."""
        first, last = self._warp(self.low), self._warp(self.high)
        return round(100 * (self._warp(value) - first) / (last - first), 1) if last > first else 0

    @property
    def outline(self) -> str:
        """A unit wide per bin and 20 high. The root keeps tails visible beside a peak."""
        counts, most = list(self.counts), max(self.counts) or 1
        if self.high > self.low:  # the sample misses most outliers, but the extremes are known
            counts[0], counts[-1] = max(counts[0], 1), max(counts[-1], 1)
        heights = (math.ceil(20 * math.sqrt(count / most)) for count in counts)
        runs = (f"V{20 - height}h{len(list(run))}" for height, run in groupby(heights))
        return f"M0 20{''.join(runs)}V20"

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Zero, and the powers of ten that there is room for."""
        top = math.floor(math.log10(max(-self.low, self.high) or 1))
        powers = (sign * 10.0**power for power in range(top, top - 12, -1) for sign in (1, -1))
        kept: list[tuple[float, str]] = []
        for value in (0.0, *powers):
            x = self.x(value)
            if _MARGIN <= x <= 100 - _MARGIN and all(abs(x - at) >= _APART for at, _ in kept):
                kept.append((x, power_label(value)))
        return kept
