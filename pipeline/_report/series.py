"""A fit's curves, read from its manifest: those of `training`, and those of its guards."""

import re
import statistics
from typing import Any, NamedTuple

from trainprep._report.formats import finite
from trainprep._run.manifest import Manifest

_SPLIT = re.compile(r"^(train|training|val|valid|validation)[_/]|_(step|epoch)$")
_TITLES = {"loss": "Loss", "gradient_norm": "Gradient norm", "lr": "Learning rate"}
#: An event's action, as its tone and its words.
_ACTIONS = {
    "error": ("error", "ended the fit"),
    "skip": ("warning", "step dropped"),
    "warn": ("warning", "warned"),
    "overflow": ("skipped", "overflow, left to the scaler"),
    "harmless": ("skipped", "loss not finite, gradients sound"),
}


class Point(NamedTuple):
    """A run of steps."""

    step: int
    mean: float
    low: float
    high: float


class Series(NamedTuple):
    name: str
    #: Whether it is a logged metric, and not measured at each optimizer step.
    is_logged: bool
    points: list[Point]
    non_finite: list[int]

    @property
    def subject(self) -> str:
        """What `train_loss`, `val_loss` and a second optimizer's `loss_1` have in common."""
        if not self.is_logged:
            return _TITLES.get(re.sub(r"_\d+$", "", self.name), self.name)
        name = _SPLIT.sub("", self.name)
        return "Loss" if name == "loss" else name

    @property
    def is_rate(self) -> bool:
        return self.subject == _TITLES["lr"]

    @property
    def rank(self) -> int:
        """Its place on a page: losses, metrics, the norm, the rate."""
        return 0 if self.subject == "Loss" else 1 if self.is_logged else 3 if self.is_rate else 2

    @property
    def last_step(self) -> int:
        return max([0, *(point.step for point in self.points[-1:]), *self.non_finite])

    def thinned(self, most: int) -> "Series":
        size = -(-len(self.points) // most) or 1
        runs = (self.points[at : at + size] for at in range(0, len(self.points), size))
        return self._replace(points=list(map(_merged, runs)))


def _merged(points: list[Point]) -> Point:
    steps, means, lows, highs = zip(*points, strict=True)
    return Point(steps[0], statistics.mean(means), min(lows), max(highs))


def guards_curves(manifest: Manifest) -> list[dict[str, Any]]:
    guards = (record for record in manifest.get("stages", []) if record.get("kind") == "guard")
    return [curves for record in guards if (curves := record.get("details", {}).get("curves"))]


def series_of(manifest: Manifest) -> list[Series]:
    """A fit that was resumed with a guard, and began without, has a part in each place."""
    own = manifest.get("training", {}).get("curves", {})
    parts: dict[str, list[dict[str, Any]]] = {}
    for curves in (own, *guards_curves(manifest)[:1]):
        for name, stored in curves.items():
            if name not in ("metrics", "ranges", "events"):
                parts.setdefault(name, []).append(stored)
    found = [_series(name, False, stored) for name, stored in parts.items()]
    found += [_series(name, True, [stored]) for name, stored in own.get("metrics", {}).items()]
    return sorted(found, key=lambda series: series.rank)


def _series(name: str, is_logged: bool, parts: list[dict[str, Any]]) -> Series:
    columns = ([part[key] for key in ("step", "mean", "min", "max")] for part in parts)
    rows = (row for each in columns for row in zip(*each, strict=True))
    points = sorted(Point(*row) for row in rows if None not in map(finite, row))
    return Series(name, is_logged, points, [step for part in parts for step in part["non_finite"]])


class Event(NamedTuple):
    step: int
    tone: str
    words: str
    check: str
    path: str = ""


def events_of(manifest: Manifest) -> list[Event]:
    """The guards' events, and the findings that ended a fit."""
    findings = (
        found for record in manifest.get("stages", []) for found in record.get("findings", [])
    )
    dated = {(f["step"], f["check"]): f for f in findings if type(f.get("step")) is int}
    actions = {key: "error" for key, found in dated.items() if found["severity"] == "error"}
    for curves in guards_curves(manifest):
        for event in curves["events"]:
            actions.setdefault((event["step"], event["check"]), event["action"])
    return [
        Event(step, *_ACTIONS[action], check, dated.get((step, check), {}).get("path") or "")
        for (step, check), action in sorted(actions.items())
    ]
