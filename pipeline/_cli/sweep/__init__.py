"""A multirun: Hydra's sweeper and launcher run the jobs, and their files make the summary."""

import sys
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainprep._cli.arguments import FAILED, PASSED, WRONG_RECIPE
from trainprep._cli.job import Job
from trainprep._cli.secrets import hide_in_sweeps_files
from trainprep._cli.signals import interruption, is_interrupt, uninterrupted
from trainprep._cli.sweep.job import SweepJob, record_loss
from trainprep._cli.sweep.launcher import Launches
from trainprep._cli.sweep.ledger import Entry, Ledger
from trainprep._cli.sweep.loader import SweepLoader
from trainprep._cli.sweep.past import require_sweep
from trainprep._cli.sweep.resume import Resume, path_override
from trainprep._compat.hydra import Hydra
from trainprep._report import sweep_progress, sweep_tables, terminal
from trainprep._report.html import render_summary
from trainprep._report.sweep import Sweep, read_job
from trainprep._storage.atomic import write_text
from trainprep._storage.contents import SUMMARIES
from trainprep.core._errors import did_you_mean, problem


def run_sweep(
    hydra: Hydra, config_name: str, job: Job, overrides: list[str], resumed: Path | None = None
) -> int:
    """Run every job and write the summaries, also of a sweep that is cut short."""
    if resumed is not None:
        require_sweep(resumed)
        overrides = [*overrides, path_override("hydra.sweep.dir", resumed.absolute())]
    hydra.config_loader = loader = SweepLoader(hydra.config_loader.get_search_path())
    ledger, is_interrupted = Ledger(resumes=resumed is not None), False
    with ExitStack() as held:
        launches = Launches(job, loader, ledger, held)
        try:
            with launches.guarded():
                hydra.multirun(config_name, SweepJob(job, ledger), overrides)
        except BaseException as error:
            is_interrupted = is_interrupt(error)
            raise
        finally:
            with uninterrupted():
                sweep = _summarise(ledger, launches.resume, held)
                if is_interrupted and ledger.claim is not None:
                    sweep_progress.show_how_to_resume(ledger.claim.directory)
        return PASSED if sweep is None else _status(sweep)


def _summarise(ledger: Ledger, resume: Resume | None, held: ExitStack) -> Sweep | None:
    if (claim := ledger.claim) is None:
        return None
    writes = ledger.is_writer and not claim.guards_result
    held.callback(ledger.close, keep_records=writes)
    for entry in ledger.entries():
        if not entry.ended:
            record_loss(ledger, entry, interruption())
    entries = [*ledger.entries(), *(resume.kept if resume else ())]
    if not entries:
        return None
    if resume is not None:
        entries += (others := resume.others(entries))
        sweep_progress.show_resumed(len(resume.kept), len(others), resume.outdated())
    sweep = _collected(claim.directory, entries)
    if writes:
        terminal.show_earlier(claim.directory, claim.summary(*SUMMARIES))
        claim.end()
        for name, render in zip(SUMMARIES, (sweep_tables.as_csv, render_summary), strict=True):
            write_text(claim.directory / name, render(sweep))
        hide_in_sweeps_files(claim.directory)
    sweep_tables.show(sweep)
    if ledger.is_writer and not writes:
        terminal.show_spared(claim.directory)
    return sweep


def _collected(directory: Path, entries: list[Entry]) -> Sweep:
    objective = next((entry.objective for entry in entries if entry.objective), None)
    entries = sorted(entries, key=lambda entry: entry.number)
    written = [dict(map(_key_and_value, entry.overrides)) for entry in entries]
    names = dict.fromkeys(key for values in written for key in values)
    keys = [key for key in names if len({values.get(key) for values in written}) > 1]
    jobs = [
        read_job(entry.number, Path(entry.directory), {key: values.get(key, "") for key in keys})
        for entry, values in zip(entries, written, strict=True)
    ]
    return Sweep(directory, keys, jobs, objective)


@lru_cache(maxsize=4096)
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
        if mode == "fit" or (mode in ("prep", "test") and not metric.startswith(("train", "val"))):
            return WRONG_RECIPE
    return PASSED if len(passed) == len(sweep.jobs) else FAILED
