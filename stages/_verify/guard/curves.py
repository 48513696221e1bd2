"""A fit's curves, in memory that does not grow with its length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_POINTS, _SNAPSHOTS, _LAYERS, _EVENTS = 512, 32, 2048, 200


def _short(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


@dataclass
class Curves:
    """When a list is full, it is thinned to half. It holds plain data, for a checkpoint."""

    #: By name, [first step, count, sum, greatest value] for each run of `strides[name]` values.
    buckets: dict[str, list[list[float]]] = field(default_factory=dict)
    strides: dict[str, int] = field(default_factory=dict)
    #: (step, the least and greatest output by layer), for one in `spacing` of the `offered`.
    snapshots: list[tuple[int, dict[str, list[float]]]] = field(default_factory=list)
    spacing: int = 1
    offered: int = 0
    events: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        buckets, stride = self.buckets.setdefault(name, []), self.strides.setdefault(name, 1)
        point = [step, 1, value, value]
        if buckets and buckets[-1][1] < stride:
            buckets[-1] = _merged(buckets[-1], point)
        else:
            buckets.append(point)
        if len(buckets) == _POINTS and buckets[-1][1] == stride:
            buckets[:] = map(_merged, buckets[::2], buckets[1::2])
            self.strides[name] *= 2

    def add_ranges(self, step: int, ranges: Mapping[str, list[float]]) -> None:
        if self.offered % self.spacing == 0:
            self.snapshots.append((step, dict(list(ranges.items())[:_LAYERS])))
        self.offered += 1
        if len(self.snapshots) > _SNAPSHOTS:
            self.snapshots, self.spacing = self.snapshots[::2], self.spacing * 2

    def add_event(self, step: int, check: str, action: str) -> None:
        """Beyond the limit, the first half stays and the rest are the latest."""
        self.events.append({"step": step, "check": check, "action": action})
        if len(self.events) > _EVENTS:
            del self.events[_EVENTS // 2]

    def stored(self) -> dict[str, Any]:
        """The manifest's form."""
        series = {
            name: {
                "step": [int(step) for step, *_ in buckets],
                "mean": [_short(total / count) for _, count, total, _ in buckets],
                "max": [_short(greatest) for *_, greatest in buckets],
            }
            for name, buckets in self.buckets.items()
        }
        paths = dict.fromkeys(path for _, ranges in self.snapshots for path in ranges)
        layers = {
            path: {
                end: [
                    _short(seen[path][at]) if path in seen else None for _, seen in self.snapshots
                ]
                for at, end in enumerate(("min", "max"))
            }
            for path in paths
        }
        ranges = {"step": [step for step, _ in self.snapshots], "layers": layers}
        return {**series, "ranges": ranges, "events": list(self.events)}


def _merged(first: list[float], second: list[float]) -> list[float]:
    return [first[0], first[1] + second[1], first[2] + second[2], max(first[3], second[3])]
