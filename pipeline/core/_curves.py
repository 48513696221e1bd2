"""A fit's curves, in memory that does not grow with its length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

_POINTS, _SNAPSHOTS, _LAYERS, _EVENTS = 512, 32, 2048, 200
_Snapshot = tuple[int, dict[str, list[float]]]


def _short(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def named_for(optimizer: int, name: str) -> str:
    """A curve's name for the optimizer with this index."""
    return f"{name}_{optimizer}" if optimizer else name


@dataclass
class Curves:
    """In a full list neighbours merge, and keep their extremes. Plain data, for a checkpoint."""

    #: By name, [first step, count, sum, least, greatest] for each run of `strides[name]` values.
    buckets: dict[str, list[list[float]]] = field(default_factory=dict)
    strides: dict[str, int] = field(default_factory=dict)
    #: By name, the steps whose value was NaN or inf.
    non_finite: dict[str, list[int]] = field(default_factory=dict)
    #: (first step, the least and greatest output by layer), for each `spacing` of the `offered`.
    snapshots: list[_Snapshot] = field(default_factory=list)
    spacing: int = 1
    offered: int = 0
    events: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, step: int, value: float) -> None:
        buckets, stride = self.buckets.setdefault(name, []), self.strides.setdefault(name, 1)
        if not math.isfinite(value):
            _append(self.non_finite.setdefault(name, []), step)
            return
        point = [step, 1, value, value, value]
        if buckets and buckets[-1][1] < stride:
            buckets[-1] = _merged(buckets[-1], point)
        else:
            buckets.append(point)
        if len(buckets) == _POINTS and buckets[-1][1] == stride:
            buckets[:] = map(_merged, buckets[::2], buckets[1::2])
            self.strides[name] *= 2

    def add_ranges(self, step: int, ranges: Mapping[str, list[float]]) -> None:
        snapshots, snapshot = self.snapshots, (step, dict(islice(ranges.items(), _LAYERS)))
        snapshots.append(
            _joined(snapshots.pop(), snapshot) if self.offered % self.spacing else snapshot
        )
        self.offered += 1
        if len(snapshots) > _SNAPSHOTS:
            snapshots[:-1] = map(_joined, snapshots[:-1:2], snapshots[1::2])
            self.spacing *= 2

    def add_event(self, step: int, check: str, action: str) -> None:
        _append(self.events, {"step": step, "check": check, "action": action})

    def series(self) -> dict[str, Any]:
        """The manifest's form of what `add` was given."""
        return {
            name: {
                "step": [int(step) for step, *_ in buckets],
                "mean": [_short(total / count) for _, count, total, *_ in buckets],
                "min": [_short(least) for *_, least, _ in buckets],
                "max": [_short(greatest) for *_, greatest in buckets],
                "non_finite": list(self.non_finite.get(name, [])),
            }
            for name, buckets in self.buckets.items()
        }

    def stored(self) -> dict[str, Any]:
        """The manifest's form of all."""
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
        return {**self.series(), "ranges": ranges, "events": list(self.events)}


def _append(items: list[Any], item: Any) -> None:
    """Beyond the limit, the first half stays and the rest are the latest."""
    items.append(item)
    if len(items) > _EVENTS:
        del items[_EVENTS // 2]


def _merged(first: list[float], second: list[float]) -> list[float]:
    sums = first[1] + second[1], first[2] + second[2]
    return [first[0], *sums, min(first[3], second[3]), max(first[4], second[4])]


def _joined(first: _Snapshot, second: _Snapshot) -> _Snapshot:
    ranges = dict(first[1])
    for path, (low, high) in second[1].items():
        if path in ranges or len(ranges) < _LAYERS:
            least, greatest = ranges.get(path, (low, high))
            ranges[path] = [min(least, low), max(greatest, high)]
    return first[0], ranges
