"""The plot of a coordinate check: each layer's change against the width, on logarithmic axes."""

import math
from typing import Any, NamedTuple

from trainprep._report.charts import log_scale
from trainprep._report.formats import number
from trainprep._report.plots import WIDTH, Plot, Steps


class LayerLine(NamedTuple):
    title: str
    path: str
    grows: bool


class Coordinates:
    def __init__(self, check: dict[str, Any]) -> None:
        layers, logs = check["layers"], [math.log(value) for value in check["values"]]
        self.key, self.steps = check["key"], check["steps"]
        scale = log_scale(change for layer in layers for change in layer["changes"])
        plot = Plot("", Steps(0), scale)
        shares = [(each - logs[0]) / (logs[-1] - logs[0]) for each in logs]
        self.y_ticks = plot.ticks
        self.x_ticks = [(f"{s:.1%}", v) for s, v in zip(shares, check["values"], strict=True)]
        #: The steepest come last, and so lie on top.
        self.lines = []
        for layer in sorted(layers, key=lambda layer: layer["slope"]):
            points = zip(shares, layer["changes"], strict=True)
            path = "L".join(f"{WIDTH * share:.1f} {plot.y(change):g}" for share, change in points)
            title = f"{layer['path'] or 'the output'}: slope {number(layer['slope'])}"
            self.lines.append(LayerLine(title, f"M{path}", layer["slope"] > check["max_slope"]))
