"""A sweep's depth curves, overlaid. Depth runs from 0 to 1, as jobs may differ in it."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainprep._report.charts import LEFT, RIGHT, Chart, log_scale
from trainprep._report.formats import finite
from trainprep._run.manifest import Manifest

# All curves of a chart together get about this many points, and each at least the minimum.
_POINTS, _FEWEST, _MOST = 8000, 24, 240


class Curve(NamedTuple):
    job: int
    #: (depth from 0 to 1, value)
    points: list[tuple[float, float]]


@dataclass
class Overlay:
    """One chart of a sweep's page, with a curve for each job."""

    title: str
    note: str
    #: From a verify record's details, the (path, value) of each position along the depth.
    read: Callable[[dict[str, Any]], list[tuple[str, Any]]]

    def __post_init__(self) -> None:
        self.curves: list[Curve] = []
        self._paths: list[str] = []
        self.aligned = True

    def add(self, job: int, details: dict[str, Any], jobs: int) -> None:
        series = self.read(details)
        if not series:
            return
        paths = [path for path, _ in series]
        self._paths = self._paths or paths
        self.aligned &= paths == self._paths
        count = min(len(series), max(_FEWEST, min(_MOST, _POINTS // jobs)))
        points = []
        for index in range(count):
            part = series[index * len(series) // count : (index + 1) * len(series) // count]
            if values := [size for _, value in part if (size := finite(value)) is not None]:
                points.append(((index + 0.5) / count, statistics.median_high(values)))
        if points:
            self.curves.append(Curve(job, points))

    @property
    def chart(self) -> Chart:
        values = (value for curve in self.curves for _, value in curve.points)
        return Chart(self.title, self._paths if self.aligned else [], log_scale(values), 250)

    def lines(self, chart: Chart) -> Iterable[tuple[int, str]]:
        """Each job with its SVG path data. A single point still shows, by its round cap."""
        for job, points in self.curves:
            steps = (f"{LEFT + at * (RIGHT - LEFT):.0f} {chart.y(value):g}" for at, value in points)
            yield job, f"M{'L'.join(steps)}h0"


def _main_path(details: dict[str, Any]) -> list[tuple[str, Any]]:
    layers = details.get("layers", [])
    main = [layer for layer in layers if layer.get("main")] or layers
    return [(layer["path"], layer.get("std")) for layer in main]


def _gradients(details: dict[str, Any]) -> list[tuple[str, Any]]:
    entries = details.get("gradients", [])
    weights = [entry for entry in entries if not entry["path"].endswith("bias")] or entries
    return [(entry["path"], entry.get("size")) for entry in weights]


def overlays(manifests: Iterable[tuple[int, Manifest]], jobs: int) -> list[Overlay]:
    """The charts that some job has a curve for, each from the job's last verify that measured."""
    charts = [
        Overlay("Signal along depth", "standard deviation on the main path", _main_path),
        Overlay("Gradients along depth", "norm for each parameter, without biases", _gradients),
    ]
    for job, manifest in manifests:
        details = [r.get("details", {}) for r in manifest["stages"] if r.get("kind") == "verify"]
        measured = [each for each in details if each.get("layers")]
        for chart in charts if measured else ():
            chart.add(job, measured[-1], jobs)
    return [chart for chart in charts if chart.curves]
