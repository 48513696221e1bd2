"""A sweep as tables: summary.csv, and the terminal's."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from os.path import relpath

from rich.table import Table
from rich.text import Text

from trainprep._report.formats import number
from trainprep._report.sweep import JobResult, Sweep
from trainprep._report.terminal import STYLES, console, fix_lines, line, shown_path
from trainprep.core._errors import counted

_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE | re.ASCII)
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SHOWN_METRICS = 4
_PIPE_WIDTH = 10_000


def as_csv(sweep: Sweep) -> str:
    """A row for each job. With an objective, a row also has its setting's rank, mean and spread."""
    settings = {job.number: setting for setting in sweep.ranking for job in setting.jobs}
    ranks = ["rank", "mean", "spread"] if settings else []
    own = ["parameters", "trainable", *ranks, "finding", "directory"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, _distinct(["job", "status", *sweep.keys, *sweep.metrics, *own])))
    for job in sweep.jobs:
        row: list[object] = [job.number, job.status, *job.values.values()]
        row += [job.metrics.get(name) for name in sweep.metrics]
        row += [job.parameters.get("after"), job.parameters.get("trainable")]
        row += [getattr(settings[job.number], name) for name in ranks]
        writer.writerow(map(_cell, [*row, job.finding, relpath(job.directory, sweep.directory)]))
    return text.getvalue()


def _distinct(names: list[str]) -> list[str]:
    """A user's metric may be called `status`; a reader by name would then lose a column."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}.{seen[name]}")
    return distinct


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def show(sweep: Sweep) -> None:
    out = console()
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    out.soft_wrap = False
    out.print()
    names, unbounded = shown_metrics(sweep), out.options.update_width(_PIPE_WIDTH)
    while (
        len(names) > 1 and out.measure(_jobs(sweep, names), options=unbounded).maximum > out.width
    ):
        names.pop()  # summary.csv has them all
    out.print(_jobs(sweep, names))
    out.soft_wrap = True
    # Beside the table, where they would squeeze the other columns.
    for text, numbers in _findings(sweep.jobs).items():
        label = f"job{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}: "
        out.print(line((label, "bold"), text if len(text) < 400 else f"{text[:400]} ..."))
    for fix in _fixes(sweep):
        out.print(fix)
    if sweep.ranking:
        out.print()
        out.print(_ranking(sweep), soft_wrap=False)
    counts = Counter(job.status for job in sweep.jobs)
    passed = counts["passed"] == len(sweep.jobs)
    verdict = ("PASSED", "bold green") if passed else ("FAILED", "bold red")
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    where = (shown_path(sweep.directory / "summary.html"), "dim")
    out.print(line(verdict, f" {counted(len(sweep.jobs), 'job')}: {tally}  ", where))


def _fixes(sweep: Sweep) -> list[Text]:
    """Those of the first job that has any. The others are in their jobs' reports."""
    for job in (job for job in sweep.jobs if job.finding):
        manifest = job.manifest()
        found = [each for record in manifest.get("stages", []) for each in record["findings"]]
        if lines := fix_lines(found, manifest.get("command")):
            return [line((f"job {job.number}:", "bold")), *lines]
    return []


def _findings(jobs: list[JobResult]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for job in jobs:
        if job.finding:
            found.setdefault(job.finding, []).append(job.number)
    return found


def _table(*columns: Sequence[str]) -> Table:
    """Each of `columns` is a group of headings: text, then numbers, then text, and so on."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, headings in enumerate(columns):
        for heading in headings:
            justify = "right" if index % 2 else "left"
            table.add_column(line(heading), justify=justify, overflow="fold")  # type: ignore[arg-type]
    return table


def shown_metrics(sweep: Sweep) -> list[str]:
    """The objective; then training's metrics or, without any, the stages' that differ by job."""
    names = [name for name in sweep.metrics if "/" not in name and name != "step_loss"]
    names.sort(key=lambda name: not name.startswith("val"))
    differing = [n for n in sweep.metrics if len({job.metrics.get(n) for job in sweep.jobs}) > 1]
    stages = [name for name in differing if not name.endswith(("/parameters", "/bytes"))]
    first = [sweep.metric] if sweep.metric else []
    return list(dict.fromkeys([*first, *(names or stages)]))[:_SHOWN_METRICS]


def _jobs(sweep: Sweep, names: list[str]) -> Table:
    table = _table(["job", *_short(sweep.keys), "status"], ["parameters", *names], ["finding"])
    for job in sweep.jobs:
        numbers = [job.parameters.get("after"), *map(job.metrics.get, names)]
        kind = re.match(r"(error|failed|warning) \[[^\]]*\]", job.finding)
        table.add_row(
            str(job.number),
            *map(line, job.values.values()),
            line((job.status, STYLES.get(job.status, ""))),
            *(number(each, "-") for each in numbers),
            line((kind[0], STYLES[kind[1]])) if kind else "see below" if job.finding else "",
        )
    return table


def _ranking(sweep: Sweep) -> Table:
    assert sweep.objective is not None
    keys = _short(list(sweep.ranking[0].values))
    best = "highest" if sweep.objective.direction == "max" else "lowest"
    table = _table(["rank", *keys], [f"mean {sweep.metric} ({best} first)", "spread", "jobs"])
    for setting in sweep.ranking:
        table.add_row(
            str(setting.rank or "-"),
            *map(line, setting.values.values()),
            number(setting.mean, "-"),
            number(setting.spread, "-"),
            f"{len(setting.scores)} of {len(setting.jobs)}",
        )
    return table


def _short(keys: list[str]) -> list[str]:
    """`convs.scheme` for `stages.init.rules.convs.scheme`, unless two keys would read alike."""
    short = [".".join(key.split(".")[-2:]) for key in keys]
    return short if len(set(short)) == len(keys) else keys
