"""The geometry of charts along depth. The templates turn it into SVG."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from trainprep._report.formats import number

WIDTH, LEFT, RIGHT, TOP, BELOW = 1040, 52, 1034, 20, 24
#: Deeper models share columns, and each column shows the extremes of its layers.
MAX_COLUMNS = 240
_LETTER = 6.8
# An attention mask holds the dtype's minimum, which would flatten everything else.
_MASK = 1e30


class Scale(NamedTuple):
    """A vertical axis, linear in `warp` of the value."""

    warp: Callable[[float], float]
    low: float
    high: float
    ticks: list[float]


def log_scale(values: Iterable[float]) -> Scale:
    logs = [math.log10(value) for value in values if value > 0] or [0.0]
    low, high = math.floor(min(logs) - 0.05), math.ceil(max(logs) + 0.05)
    ticks = [10.0**power for power in range(max(low, -300), min(high, 300) + 1)]
    return Scale(lambda value: math.log10(value) if value > 0 else -math.inf, low, high, ticks)


def signed_scale(values: Iterable[float]) -> Scale:
    """Linear near 0, and logarithmic in both directions beyond."""
    values = [value for value in values if 1 / _MASK < abs(value) < _MASK] or [1.0]
    first = math.floor(math.log10(statistics.median(map(abs, values))))

    def warp(value: float) -> float:
        return math.asinh(2 * value / 10.0**first)

    low, high = warp(min(0, *values)), warp(max(0, *values))
    ticks = [sign * 10.0**power for power in range(first, 31) for sign in (1, -1)]
    margin = 0.06 * (high - low)
    return Scale(warp, low - margin, high + margin, [0.0, *ticks])


class Spot(NamedTuple):
    """A part of a chart that explains itself on hover, and may link to a row."""

    x: float
    title: str
    anchor: str = ""
    style: str = ""


@dataclass
class Chart:
    """One chart: the model's depth from left to right, and a `scale` from bottom to top."""

    label: str
    #: The path of each position along the depth.
    paths: Sequence[str]
    scale: Scale
    height: int = 190
    #: SVG path data by CSS class, in drawing order.
    strokes: dict[str, str] = field(default_factory=dict)
    flags: list[Spot] = field(default_factory=list)
    hovers: list[Spot] = field(default_factory=list)

    @property
    def bottom(self) -> int:
        return self.height - BELOW

    @property
    def columns(self) -> list[range]:
        total, count = len(self.paths), min(len(self.paths), MAX_COLUMNS)
        return [range(i * total // count, (i + 1) * total // count) for i in range(count)]

    @property
    def step(self) -> float:
        return (RIGHT - LEFT) / max(1, min(len(self.paths), MAX_COLUMNS))

    @property
    def thickness(self) -> float:
        return round(min(14, 0.68 * self.step), 1)

    def x(self, column: float) -> float:
        return round(LEFT + (column + 0.5) * self.step, 1)

    def y(self, value: float) -> float:
        """Values beyond the axis lie on its edge."""
        warp, low, high, _ = self.scale
        part = min(1.0, max(0.0, (warp(value) - low) / (high - low)))
        return round(self.bottom - part * (self.bottom - TOP), 1)

    def bar(self, style: str, column: int, low: float, high: float) -> None:
        top = self.y(high)
        self._draw(style, f"M{self.x(column):g} {top:g}v{max(1, self.y(low) - top):.1f}")

    def level(self, style: str, column: int, value: float) -> None:
        left = self.x(column - 0.5)
        self._draw(style, f"M{left:g} {self.y(value):g}h{self.step:.1f}")

    def dots(self, style: str, column: int, values: Sequence[float]) -> None:
        """A dot, or for several values a rounded stroke from the least to the greatest."""
        if values:
            top = self.y(max(values))
            self._draw(style, f"M{self.x(column):g} {top:g}v{self.y(min(values)) - top:.1f}")

    def line_to(self, style: str, column: int, value: float) -> None:
        pen = "L" if style in self.strokes else "M"
        self._draw(style, f"{pen}{self.x(column):g} {self.y(value):g}")

    def _draw(self, style: str, data: str) -> None:
        self.strokes[style] = self.strokes.get(style, "") + data

    @property
    def ticks(self) -> list[tuple[float, str]]:
        warp, low, high, values = self.scale
        kept: list[tuple[float, str]] = []
        for value in values:
            if low <= warp(value) <= high and all(abs(self.y(value) - y) > 17 for y, _ in kept):
                kept.append((self.y(value), power_label(value)))
        return kept

    @property
    def bands(self) -> list[tuple[float, float, str]]:
        """The model's large parts as (x, width, name), named wherever there is room."""
        names = _part_names([self.paths[column[0]] for column in self.columns])
        # Of a few parts, only the wide ones are named, so that no name lies under another part.
        few = len(set(names)) <= 12 < len(names)
        bands, start, free = [], 0, 0.0
        for name, run in groupby(names):
            count = len(list(run))
            x, width = LEFT + start * self.step, count * self.step
            name = name if len(name) <= 28 else "…" + name[-27:]
            room = _LETTER * len(name) + 8
            fits = (width >= room or not few) and x >= free and x + room <= WIDTH + 8
            free = x + room + (0 if width >= room else 12) if fits else free
            bands.append((round(x, 1), round(width, 1), name if fits else ""))
            start += count
        return bands


def power_label(value: float) -> str:
    if value == 0 or 0.01 <= abs(value) <= 1000:
        return number(value)
    return f"{'-' if value < 0 else ''}1e{round(math.log10(abs(value)))}"


def _part_names(paths: Sequence[str]) -> list[str]:
    """Each path's first steps: as many as it takes for no part to fill half of the chart."""
    steps = [path.split(".") for path in paths]
    depths = [1] * len(paths)
    for _ in range(6):
        names = [".".join(each[:depth]) for each, depth in zip(steps, depths, strict=True)]
        largest = max(dict.fromkeys(names), key=names.count, default="")
        if 2 * names.count(largest) <= len(names):
            break
        depths = [depth + (name == largest) for depth, name in zip(depths, names, strict=True)]
    # The root's functional calls belong to the part before them.
    for index in range(1, len(names)):
        names[index] = names[index] or names[index - 1]
    return names
