"""The part of a run's page that shows its fit over steps."""

import bisect
from collections import Counter
from functools import cached_property
from itertools import pairwise

from trainprep._report.formats import number
from trainprep._report.layer_ranges import LayerRanges
from trainprep._report.plots import WIDTH, Line, Plot, Steps, extremes, fitting_scale, linear_scale
from trainprep._report.series import Event, Series, events_of, guards_curves, series_of
from trainprep._run.manifest import Manifest

_HOVERS = 50
_TONES = ("skipped", "warning", "error")
#: Orange is kept for validation.
_COLOURS = (0, 2, 4, 5, 3, 6, 7, 9)


class Fit:
    """It has no `plots` if the run did not train, or is of release 0.1.0."""

    def __init__(self, manifest: Manifest) -> None:
        series = series_of(manifest)
        self.events = events_of(manifest) if series else []
        ends = [each.last_step for each in series] + [event.step for event in self.events]
        self.steps = Steps(max([manifest.get("training", {}).get("steps", 0), *ends]))
        subjects: dict[str, list[Series]] = {}
        for each in series:
            subjects.setdefault(each.subject, []).append(each)
        self.plots = [self._plot(title, group) for title, group in subjects.items()]
        self.is_thinned = any(p.low < p.high for each in series for p in each.points)
        self.has_gaps = any(each.non_finite for each in series)
        measured = (each["ranges"] for each in guards_curves(manifest) if each["ranges"]["layers"])
        ranges = next(measured, None)
        self.ranges = ranges and LayerRanges(ranges, self.steps, self.events)

    def _plot(self, title: str, group: list[Series]) -> Plot:
        values = extremes(group)
        scale = linear_scale([0, *values]) if group[0].is_rate else fitting_scale(values)
        validation = next((each for each in group if each.name.startswith("val")), None)
        lines, optimizers = [], sum(not each.is_logged for each in group)
        for at, series in enumerate(sorted(group, key=lambda each: each is validation)):
            colour = 1 if series is validation else _COLOURS[at % len(_COLOURS)]
            name = series.name
            if not series.is_logged:
                index = name.rpartition("_")[2]
                first = "optimizer 0" if optimizers > 1 else "each step"
                name = f"optimizer {index}" if index.isdigit() else first
            lines.append(Line(series, f"c{colour}", name))
        return Plot(title, self.steps, scale, lines)

    @cached_property
    def flags(self) -> list[Event]:
        """The gravest event of each place on the axis, and the graver on top."""
        ordered = sorted(self.events, key=lambda event: _TONES.index(event.tone))
        places = {round(self.steps.x(event.step) / 10): event for event in ordered}
        return [event for event in ordered if event in places.values()]

    @property
    def legend(self) -> Counter[tuple[str, str]]:
        return Counter((event.tone, event.words) for event in self.events)

    def hovers(self, plot: Plot) -> list[tuple[float, float, str]]:
        """Columns as (x, width, text). Each tells of its highest point, where a spike would be."""
        lines = [line for line in plot.lines if line.series.points]
        columns: dict[int, int] = {}
        for line in reversed(lines):
            for point in sorted(line.series.points, key=lambda point: point.high):
                columns[int(self.steps.x(point.step) * _HOVERS / WIDTH)] = point.step
        steps = sorted(columns.values())
        xs = [self.steps.x(step) for step in steps]
        edges = [0, *((a + b) / 2 for a, b in pairwise(xs)), WIDTH]
        return [
            (round(left, 1), round(right - left, 1), "\n".join(_at(line, step) for line in lines))
            for left, right, step in zip(edges, edges[1:], steps, strict=False)
        ]


def _at(line: Line, step: int) -> str:
    points = line.series.points
    point = points[max(0, bisect.bisect_right(points, step, key=lambda each: each.step) - 1)]
    spread = f" ({number(point.low)} to {number(point.high)})" if point.low < point.high else ""
    return f"{line.title}: {number(point.mean)}{spread} at step {point.step:,}"
