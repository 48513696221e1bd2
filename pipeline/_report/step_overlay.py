"""A sweep's curves over steps: a plot for each name, with a line for each job."""

import math
import statistics

from trainprep._report.charts import Scale
from trainprep._report.plots import Line, Plot, Steps, extremes, fitting_scale, linear_scale
from trainprep._report.series import Series, series_of
from trainprep._run.manifest import Manifest

# All lines of a plot together get about this many points, and each at least the minimum.
_POINTS, _FEWEST, _MOST = 4000, 32, 256
_PLOTS = 12
#: A job that rises to so many times its start and the others' peaks leaves the plot to them.
_ASTRAY = 100


class StepOverlays:
    def __init__(self, jobs: int, objective: str | None) -> None:
        self._points, self._objective = max(_FEWEST, min(_MOST, _POINTS // max(jobs, 1))), objective
        self._lines: dict[tuple[str, bool], list[Line]] = {}

    def add(self, manifest: Manifest, style: str, title: str) -> None:
        for series in series_of(manifest):
            line = Line(series.thinned(self._points), style, title)
            self._lines.setdefault((series.name, series.is_logged), []).append(line)

    @property
    def left_out(self) -> int:
        return max(0, len(self._lines) - _PLOTS)

    def plots(self) -> list[Plot]:
        def is_spare(lines: list[Line]) -> tuple[bool, bool]:
            series = lines[0].series
            is_main = not series.is_logged or series.name == self._objective
            return not is_main, not series.name.startswith("val")

        kept = sorted(self._lines.values(), key=is_spare)[:_PLOTS]
        kept.sort(key=lambda lines: (lines[0].series.rank, lines[0].series.subject))
        steps = Steps(max((line.series.last_step for lines in kept for line in lines), default=0))
        return [_plot(lines, steps) for lines in kept]


def _plot(lines: list[Line], steps: Steps) -> Plot:
    first, series = lines[0].series, [line.series for line in lines if line.series.points]
    index = first.name.rpartition("_")[2]
    title = f"{first.subject} of optimizer {index}" if index.isdigit() else first.subject
    scale = _rates_scale(series) if first.is_rate else _usual_scale(series)
    return Plot(first.name if first.is_logged else title, steps, scale, lines)


def _rates_scale(series: list[Series]) -> Scale:
    """The peaks choose it: a schedule's ends are often next to zero."""
    peaks = [peak for each in series if (peak := max(extremes([each]))) > 0]
    if fitting_scale(peaks).warp is float:
        return linear_scale([0, *peaks])
    return fitting_scale([min(peaks) / 10, *peaks])


def _usual_scale(series: list[Series]) -> Scale:
    sizes = [max(map(abs, extremes([each]))) for each in series]
    usual = statistics.median_low(sizes or [0])
    limits = [_ASTRAY * max(usual, abs(each.points[0].mean)) or math.inf for each in series]
    points = (s.points for s, size, most in zip(series, sizes, limits, strict=True) if size <= most)
    return fitting_scale([value for own in points for p in own for value in (p.mean, p.high)])
