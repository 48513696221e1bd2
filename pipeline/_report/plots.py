"""The geometry of plots over steps. They stretch to any width, and their text does not."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainprep._report.charts import Scale, power_label, signed_scale
from trainprep._report.series import Point, Series
from trainprep.core._errors import number

WIDTH, HEIGHT = 1000, 160
#: An axis is logarithmic if its values differ by more than this factor.
_WIDE = 30
#: The most peaks of a line that get a stroke.
_SPIKES = 8


def _round_values(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten."""
    least = max(high / most - low / most, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(power * each for each in (1, 2, 5, 10) if power * each >= least)
    return [gap * at for at in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def linear_scale(values: Sequence[float]) -> Scale:
    ends = min(values, default=0), max(values, default=1)
    low, high = (round(min(max(end, -1e290), 1e290), 290) for end in ends)  # room to compute with
    size = max(abs(low), abs(high)) or 1
    margin = 0.06 * (high - low) if high - low > 1e-4 * size else 0.5 * size
    low, high = low - margin, high + margin
    return Scale(float, low, high, _round_values(low, high, 6))


def fitting_scale(values: Sequence[float]) -> Scale:
    """Linear, unless that would flatten most of the values."""
    sizes = [abs(value) for value in values if value]
    if sizes and min(values) > 0 and max(sizes) > _WIDE * min(sizes):
        first, last = math.log10(min(sizes)), math.log10(max(sizes))
        low, high = first - 0.06 * (last - first), last + 0.06 * (last - first)
        powers = _round_values(max(low, -323), min(high, 308), 6, whole=True)
        ticks = [10.0**power for power in powers]
        between = [each * tick for tick in ticks for each in (3, 0.3)] if high - low < 2.5 else []
        return Scale(_log, low, high, ticks + between)
    if sizes and 1e30 > statistics.median(sizes) < max(sizes) / _WIDE:
        return signed_scale(values)
    return linear_scale(values)


def _log(value: float) -> float:
    return math.log10(value) if value > 0 else -math.inf


class Steps(NamedTuple):
    """The horizontal axis, which all plots of a page share."""

    last: int

    def x(self, step: float) -> float:
        return round(WIDTH * step / max(self.last, 1), 1)

    def percent(self, step: float) -> str:
        return f"{100 * self.x(step) / WIDTH:g}%"

    @property
    def ticks(self) -> list[tuple[str, str]]:
        steps = _round_values(0, max(self.last, 1), 5, whole=True)
        return [(self.percent(step), _count(int(step))) for step in steps]


def _label(value: float) -> str:
    return f"{value:,.7g}" if 1000 <= abs(value) < 1e6 else number(value, 6)


def _round_label(value: float) -> str:
    written = f"{value:.0e}"
    return power_label(value) if written.lstrip("-").startswith("1") else number(float(written))


def _count(steps: int) -> str:
    return f"{steps // 1000:,}k" if steps >= 10_000 and steps % 1000 == 0 else f"{steps:,}"


class Line(NamedTuple):
    series: Series
    #: CSS classes, and the text on hover.
    style: str
    title: str


@dataclass
class Plot:
    title: str
    steps: Steps
    scale: Scale
    lines: list[Line] = field(default_factory=list)

    @property
    def is_linear(self) -> bool:
        return self.scale.warp is float

    def y(self, value: float) -> float:
        """Values beyond the axis lie on its edge."""
        warp, low, high, _ = self.scale
        return round(HEIGHT * min(1.0, max(0.0, (high - warp(value)) / (high - low))), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        warp, low, high, values = self.scale
        kept: dict[float, str] = {}
        for value in values:
            if low <= warp(value) <= high and all(abs(self.y(value) - y) > 17 for y in kept):
                kept[self.y(value)] = _label(value) if self.is_linear else _round_label(value)
        return list(kept.items())

    def _places(self, points: Iterable[Point], key: str) -> list[str]:
        return [f"{self.steps.x(p.step):g} {self.y(getattr(p, key)):g}" for p in points]

    def path(self, series: Series) -> str:
        return f"M{'L'.join(self._places(series.points, 'mean'))}" if series.points else ""

    def dots(self, series: Series, most: int) -> str:
        """Of a series with few points, which a line alone would hide or overstate."""
        points = series.points if len(series.points) <= most else []
        return "".join(f"M{place}h0" for place in self._places(points, "mean"))

    def band(self, series: Series) -> str:
        """From the least to the greatest value of each run of steps."""
        if all(point.low == point.high for point in series.points):
            return ""
        places = self._places(series.points, "high") + self._places(series.points[::-1], "low")
        return f"M{'L'.join(places)}Z"

    def spikes(self, series: Series) -> str:
        """A stroke from the mean to each peak that stands out of the others."""
        rises = [self.y(point.mean) - self.y(point.high) for point in series.points]
        least = max(6, 4 * statistics.median(rises or [0]), *sorted(rises)[-_SPIKES - 1 : -_SPIKES])
        peaks = (each for each in zip(series.points, rises, strict=True) if each[1] > least)
        return "".join(f"M{self._places([p], 'mean')[0]}v-{rise:.1f}" for p, rise in peaks)

    def gaps(self, series: Series) -> list[tuple[str, int]]:
        """The place and the step of each non-finite value, where there is room for a mark."""
        steps = {round(self.steps.x(step) / 10): step for step in reversed(series.non_finite)}
        return [(self.steps.percent(step), step) for step in steps.values()]


def extremes(series: Iterable[Series]) -> list[float]:
    return [value for each in series for p in each.points for value in (p.low, p.high)]
