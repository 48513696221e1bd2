"""A sweep's results, read from its jobs' files, and the ranking of its settings."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from trainprep._recipe.objective import Objective
from trainprep._run.manifest import Manifest


@dataclass(frozen=True)
class JobResult:
    number: int
    directory: Path
    #: The value of each swept key, as it was written.
    values: dict[str, str]
    #: `passed`, `failed` or `error`.
    status: str
    #: The error, or else the most important finding; empty if there is none.
    finding: str = ""
    #: The manifest's counts: `before`, `after` and `trainable`.
    parameters: dict[str, int] = field(default_factory=dict)
    #: The run's metrics, then each stage's as `STAGE/NAME`. They may be NaN or infinite.
    metrics: dict[str, float] = field(default_factory=dict)

    def manifest(self) -> Manifest:
        """Read anew at each call: a large sweep's manifests need not fit in memory together."""
        return read_manifest(self.directory)


@dataclass(frozen=True)
class Setting:
    """The jobs that differ only in the objective's `over` keys."""

    values: dict[str, str]
    jobs: list[JobResult]
    #: The finite values of the metric, from the jobs that passed.
    scores: list[float]
    #: From 1, and None without any score.
    rank: int | None = None

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.scores) if self.scores else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Sweep:
    directory: Path
    #: The swept keys, in written order.
    keys: list[str]
    jobs: list[JobResult]
    objective: Objective | None = None

    @property
    def metrics(self) -> list[str]:
        """The name of every metric that some job has: the objective, the runs', the stages'."""
        names = dict.fromkeys(name for job in self.jobs for name in job.metrics)
        return sorted(names, key=lambda name: (name != self.metric, "/" in name))

    @cached_property
    def metric(self) -> str | None:
        """The objective's metric, under its full name; None if no job has it."""
        names = [name for job in self.jobs for name in job.metrics]
        return None if self.objective is None else full_name(self.objective.metric, names)

    @cached_property
    def ranking(self) -> list[Setting]:
        """The settings, best first; empty without an objective.

        The mean decides, then the smaller spread. A setting that lost some of its jobs comes
        after all that lost none: the mean of its survivors would flatter it.
        """
        if self.objective is None or self.metric is None:
            return []
        keys = [key for key in self.keys if key not in self.objective.over]
        grouped: dict[tuple[str, ...], list[JobResult]] = {}
        for job in self.jobs:
            grouped.setdefault(tuple(job.values.get(key, "") for key in keys), []).append(job)
        settings = [
            Setting(dict(zip(keys, values, strict=True)), jobs, _scores(jobs, self.metric))
            for values, jobs in grouped.items()
        ]
        sign = -1 if self.objective.direction == "max" else 1
        settings.sort(
            key=lambda s: (
                not s.scores,
                len(s.scores) < len(s.jobs),
                sign * (s.mean or 0),
                s.spread or 0,
            )
        )
        return [
            Setting(each.values, each.jobs, each.scores, place if each.scores else None)
            for place, each in enumerate(settings, 1)
        ]


def _scores(jobs: list[JobResult], metric: str) -> list[float]:
    values = (job.metrics.get(metric, math.nan) for job in jobs if job.status == "passed")
    return [value for value in values if math.isfinite(value)]


def full_name(metric: str, names: Sequence[str]) -> str | None:
    """`metric` among `names`. A stage's may go without the stage's name; the last stage wins."""

    def folded(name: str) -> str:
        return name.replace("/", "_").replace(".", "_")

    if metric in names:
        return metric
    alike = [name for name in names if folded(name) == folded(metric)]
    alike = alike or [name for name in names if name.endswith(f"/{metric}")]
    return alike[-1] if alike else None


def read_manifest(directory: Path) -> Manifest:
    try:
        manifest: Manifest = json.loads((directory / "manifest.json").read_bytes())
    except (OSError, ValueError) as error:
        message = f"its manifest cannot be read: {error}"
        return {"status": "error", "stages": [], "error": {"kind": "other", "message": message}}
    return manifest


def metrics_of(manifest: Manifest) -> dict[str, float]:
    written = dict(manifest.get("metrics", {}))
    for record in manifest["stages"]:
        written |= {f"{record['name']}/{k}": v for k, v in record.get("metrics", {}).items()}
    numbers = {k: float(v) if v in ("nan", "inf", "-inf") else v for k, v in written.items()}
    return {name: value for name, value in numbers.items() if type(value) in (int, float)}


def read_job(number: int, directory: Path, values: dict[str, str]) -> JobResult:
    manifest = read_manifest(directory)
    counts, metrics = manifest.get("parameters", {}), metrics_of(manifest)
    return JobResult(
        number, directory, values, manifest["status"], _first_finding(manifest), counts, metrics
    )


def _first_finding(manifest: Manifest) -> str:
    if error := manifest.get("error"):
        foreign = error.get("type") not in (None, "RecipeError", "TrainprepError")
        return " ".join([*([f"{error['type']}:"] if foreign else []), *error["message"].split()])
    found = [each for record in manifest["stages"] for each in record["findings"]]
    for each in sorted(found, key=lambda f: (f.get("severity") != "error", not f.get("failed"))):
        # Under `on_fail: warn` a check that failed is only a warning, but it is still the verdict.
        excused = each.get("failed") and each.get("severity") != "error"
        where = f"{each['path']}: " if each.get("path") else ""
        kind = "failed" if excused else each.get("severity")
        return f"{kind} [{each.get('check')}] {where}{each.get('message')}"
    return ""
