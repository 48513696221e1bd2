"""A multirun: Hydra's sweeper and launcher run the jobs, and their files make the summary."""

import secrets
import shutil
import sys
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainprep._cli.arguments import FAILED, PASSED, WRONG_RECIPE
from trainprep._cli.job import Job
from trainprep._cli.sweep.job import Entry, Ledger, SweepJob
from trainprep._cli.sweep.launcher import SweepLoader, guarded_launches
from trainprep._compat.hydra import Hydra
from trainprep._report import sweep_tables, terminal
from trainprep._report.html import render_summary
from trainprep._report.sweep import Sweep, read_job
from trainprep._storage.atomic import write_text
from trainprep.core._errors import did_you_mean, problem


def run_sweep(hydra: Hydra, config_name: str, job: Job, overrides: list[str]) -> int:
    """Run every job and write the summaries, also of a sweep that is cut short."""
    hydra.config_loader = SweepLoader(hydra.config_loader.get_search_path())
    ledger = Ledger(f".jobs-{secrets.token_hex(4)}")
    try:
        with guarded_launches(ledger):
            hydra.multirun(config_name, SweepJob(job, ledger), overrides)
    finally:
        sweep = _summarise(ledger)
    return PASSED if sweep is None else _status(sweep)


def _summarise(ledger: Ledger) -> Sweep | None:
    if ledger.sweep_directory is None:
        return None
    entries = ledger.entries()
    shutil.rmtree(ledger.folder, ignore_errors=True)
    if not entries:
        return None
    sweep = _collected(ledger.sweep_directory, entries)
    write_text(sweep.directory / "summary.csv", sweep_tables.as_csv(sweep))
    write_text(sweep.directory / "summary.html", render_summary(sweep))
    sweep_tables.show(sweep)
    return sweep


def _collected(directory: Path, entries: list[Entry]) -> Sweep:
    written = [dict(map(_key_and_value, entry.overrides)) for entry in entries]
    names = dict.fromkeys(key for values in written for key in values)
    keys = [key for key in names if len({values.get(key) for values in written}) > 1]
    jobs = [
        read_job(entry.number, Path(entry.directory), {key: values.get(key, "") for key in keys})
        for entry, values in zip(entries, written, strict=True)
    ]
    objective = next((entry.objective for entry in entries if entry.objective), None)
    return Sweep(directory, keys, jobs, objective)


def _key_and_value(override: str) -> tuple[str, str]:
    """An override's two sides, without `+`, quotes or escapes, and with `${...}` unresolved."""
    key, _, text = override.partition("=")
    try:
        value = OverridesParser.create().parse_override(override).value()
    except HydraException:
        value = text
    return key.lstrip("+"), value if isinstance(value, str) else text


def _status(sweep: Sweep) -> int:
    if len({job.finding for job in sweep.jobs}) == 1:
        errors = [job.manifest().get("error", {}) for job in sweep.jobs]
        if all(error.get("kind") == "recipe" for error in errors):  # no swept value is to blame
            print(terminal.printable(errors[0]["message"]), file=sys.stderr)
            return WRONG_RECIPE
    passed = [job for job in sweep.jobs if job.status == "passed"]
    if sweep.objective is not None and sweep.metric is None and passed:
        metric, mode = sweep.objective.metric, passed[0].manifest()["mode"]
        text = f"no job has the metric {metric!r}, so nothing is ranked."
        mistake = problem("objective.metric", text, did_you_mean(metric, sweep.metrics))
        print(terminal.printable(mistake), file=sys.stderr)
        # A recipe made for training may be swept in another mode.
        if mode == "fit" or (mode == "prep" and not metric.startswith(("train", "val"))):
            return WRONG_RECIPE
    return PASSED if len(passed) == len(sweep.jobs) else FAILED
