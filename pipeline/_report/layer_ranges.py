"""Each layer's range over a fit, as a guard measured it."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from trainprep._report.formats import finite, number
from trainprep._report.plots import WIDTH, Steps
from trainprep._report.series import Event, Point

#: The most rows of the map, and the most layers that are drawn large.
_ROWS, _LARGE = 48, 8
#: A change by each of these factors takes the map one shade further.
FACTORS = (1.25, 2, 4, 10, 100)


@dataclass
class LayerRange:
    path: str
    points: list[Point]
    #: Of the gravest event that names it.
    tone: str = ""

    @property
    def name(self) -> str:
        return self.path or "(the model)"

    @cached_property
    def growths(self) -> dict[int, float]:
        """By step, the largest magnitude over the first that was not zero."""
        peaks = {point.step: max(point.high, -point.low) for point in self.points}
        first = next(filter(None, peaks.values()), 0)
        leading = next((step for step, peak in peaks.items() if peak), math.inf)
        return {step: 1.0 if step < leading else peak / first for step, peak in peaks.items()}

    @property
    def growth(self) -> float:
        return max(self.growths.values(), key=_change)

    @property
    def ends(self) -> tuple[float, float]:
        return min(p.low for p in self.points), max(p.high for p in self.points)


def _change(growth: float) -> float:
    return max(growth, 1 / growth) if growth else math.inf


def _shade(growth: float) -> str:
    depth = sum(_change(growth) >= factor for factor in FACTORS)
    return f"{'up' if growth > 1 else 'down'} s{depth}" if depth else "s0"


class LayerRanges:
    def __init__(self, stored: dict[str, Any], steps: Steps, events: list[Event]) -> None:
        self.measured: list[int] = stored["step"]
        self._axis = steps
        tones = {event.path: event.tone for event in events if event.path}
        self.layers = []
        for path, ends in stored["layers"].items():
            rows = zip(self.measured, ends["min"], ends["max"], strict=True)
            points = [Point(s, 0, a, b) for s, a, b in rows if None not in (finite(a), finite(b))]
            if points:
                self.layers.append(LayerRange(path, points, tones.get(path, "")))

    @property
    def large(self) -> list[LayerRange]:
        """Those with findings, then those that changed most; in their order."""
        distinct: dict[tuple[Point, ...], LayerRange] = {}
        for layer in self.layers:  # a block returns what its last layer does
            if layer.tone or tuple(layer.points) not in distinct:
                distinct[tuple(layer.points)] = layer
        ranked = sorted(
            distinct.values(), key=lambda layer: (not layer.tone, -_change(layer.growth))
        )
        chosen = {layer.path for layer in ranked[:_LARGE]}
        return [layer for layer in self.layers if layer.path in chosen]

    @cached_property
    def _spans(self) -> dict[int, tuple[float, float]]:
        """Each measurement stands until the next."""
        edges = [*map(self._axis.x, self.measured), WIDTH]
        return {step: (edges[at], edges[at + 1]) for at, step in enumerate(self.measured)}

    @cached_property
    def rows(self) -> list[tuple[str, str, list[tuple[float, float, str]]]]:
        """The map's rows: a name, a text, and (x, width, shade) for each stretch of one shade."""
        total, count = len(self.layers), min(len(self.layers), _ROWS)
        groups = (self.layers[i * total // count : (i + 1) * total // count] for i in range(count))
        return [self._row(group) for group in groups]

    def _row(self, group: list[LayerRange]) -> tuple[str, str, list[tuple[float, float, str]]]:
        def shade(step: int) -> str:
            growths = [layer.growths[step] for layer in group if step in layer.growths]
            return _shade(max(growths, key=_change)) if growths else ""

        cells = []
        for style, run in groupby(self.measured, shade):
            spans = [self._spans[step] for step in run]
            cells += [(spans[0][0], round(spans[-1][1] - spans[0][0], 1), style)] if style else []
        layer = max(group, key=lambda layer: _change(layer.growth))
        low, high = map(number, layer.ends)
        text = f"{layer.name}\n{low} to {high}, {number(layer.growth)} times its first size"
        others = f"\none of {len(group)} in this row" if len(group) > 1 else ""
        return layer.name, text + others, cells

    def outline(self, layer: LayerRange) -> str:
        """The range as a stepped band, 100 wide and 40 high, on the layer's own linear axis."""
        low, high = (end / 2 for end in layer.ends)  # whose difference cannot overflow

        def y(value: float) -> int:
            return round((high - value / 2) / (high - low) * 40) if high > low else 20

        spans = [[round(100 * x / WIDTH) for x in self._spans[p.step]] for p in layer.points]
        upper = [(y(p.high), right) for p, (_, right) in zip(layer.points, spans, strict=True)]
        lower = [(y(p.low), left) for p, (left, _) in zip(layer.points, spans, strict=True)]
        levels = groupby([*upper, *reversed(lower)], key=lambda level: level[0])
        edge = "".join(f"V{height}H{list(run)[-1][1]}" for height, run in levels)
        return f"M{spans[0][0]} {upper[0][0]}{edge}Z"
