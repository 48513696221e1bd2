"""Between Hydra's sweeper and its launcher: no job runs twice, and none stops another."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf

from trainprep._cli.folders import is_writer
from trainprep._cli.job import Job
from trainprep._cli.secrets import sweeps_config
from trainprep._cli.signals import is_interrupt
from trainprep._cli.sweep.job import objective_of, record_loss
from trainprep._cli.sweep.ledger import Entry, Ledger
from trainprep._cli.sweep.loader import SweepLoader, of_the_task
from trainprep._cli.sweep.resume import Launch, Resume
from trainprep._cli.sweep.search import as_trial, searching
from trainprep._compat.hydra import (
    JobNumbers,
    error_of,
    patched_sweeps,
    set_in_sweeper,
    submitted_jobs,
)
from trainprep._compat.optuna import is_optunas
from trainprep._report.sweep_progress import SweepProgress
from trainprep._storage.claim import Claim
from trainprep._storage.contents import OPTIMISED, SUMMARIES, SWEEP_CONFIG
from trainprep.core._errors import RecipeError, TrainprepError, problem

Batch = Sequence[Sequence[str]]
_POLL_SECONDS = 0.2


@dataclass
class Launches:
    """The launches of one command."""

    job: Job
    loader: SweepLoader
    ledger: Ledger
    #: What lasts until the summary is written, such as the lock on the sweep's folder.
    held: ExitStack
    resume: Resume | None = None
    is_search: bool = False

    def guarded(self) -> AbstractContextManager[None]:
        """For the block, stand between the sweeper and its launcher."""
        return patched_sweeps(self._start, lambda launcher: _Dispatcher(launcher, self))

    def _start(self, config: DictConfig) -> None:
        _align_direction(config)
        claim = Claim(Path(os.path.abspath(config.hydra.sweep.dir)), "sweep")  # noqa: PTH100
        claim.configs[SWEEP_CONFIG] = sweeps_config(config)
        self.ledger.is_writer = is_writer(config)
        if self.ledger.is_writer:
            self.held.enter_context(claim.locked())
            optimised = [OPTIMISED] if "direction" in config.hydra.sweeper else []
            claim.check([SWEEP_CONFIG, *SUMMARIES, *optimised])
            if not claim.guards_result and not self.ledger.resumes:
                claim.take_over()
        self.ledger.claim = claim
        if self.ledger.resumes:
            self.resume = Resume(self.job, self.ledger, self.loader, config)
        self.is_search = is_optunas(config.hydra.sweeper)
        if self.is_search:
            self.held.enter_context(searching(config, self.resume))


def _align_direction(config: DictConfig) -> None:
    """An optimising sweeper has a direction of its own, and would not notice that it is wrong."""
    sweeper = config.hydra.sweeper
    if "direction" not in sweeper:
        return
    recipe = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    if (objective := objective_of(recipe)) is None:
        hint = "Add one, such as `objective: {metric: val_loss, direction: min}`."
        raise RecipeError(problem("objective", "is needed by a sweeper that optimises.", hint))
    if objective.direction == "max":
        set_in_sweeper(config, "direction", "maximize")
    elif "max" in str(sweeper.direction).lower():
        text = "is min, but hydra.sweeper.direction is maximize."
        raise RecipeError(problem("objective.direction", text, "Write objective.direction=max."))


class _Dispatcher:
    """Answers the sweeper from the results that there are, and has the other jobs launched."""

    def __init__(self, launcher: Any, launches: Launches) -> None:
        self._launcher, self._launches, self._ledger = launcher, launches, launches.ledger
        self._progress = SweepProgress(launches.loader.job_count)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)

    def launch(self, job_overrides: Batch, initial_job_idx: int) -> Sequence[JobReturn]:
        placed: Sequence[Entry | Launch] = list(enumerate(job_overrides, initial_job_idx))
        if (resume := self._launches.resume) is not None:
            placed = resume.place(job_overrides, initial_job_idx)
            self._progress.kept = len(resume.kept)
        results: dict[int, JobReturn] = {}
        if jobs := dict(each for each in placed if not isinstance(each, Entry)):
            self._progress.expect(len(jobs))
            with self._watched():
                launched = _GuardedLauncher(self._launcher, self._ledger).launch(jobs)
            results = dict(zip(jobs, launched, strict=True))
        ordered = [_result(e) if isinstance(e, Entry) else results[e[0]] for e in placed]
        return [as_trial(each) for each in ordered] if self._launches.is_search else ordered

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Show the progress from a thread, as a launcher returns only when all jobs have ended."""
        stop = threading.Event()

        def watch() -> None:
            while self._ledger.is_writer:
                is_last = stop.wait(_POLL_SECONDS)
                self._progress.show(self._ledger.count_ended())
                if is_last:
                    return

        thread = threading.Thread(target=watch, name="trainprep: progress", daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            self._progress.is_silent = True  # an interrupted job is not done
            raise
        finally:
            stop.set()
            thread.join()


class _GuardedLauncher:
    """Gives the sweeper a result for every job, also when the launcher has lost a worker."""

    def __init__(self, launcher: Any, ledger: Ledger) -> None:
        self._launcher, self._ledger = launcher, ledger

    def launch(self, jobs: dict[int, Sequence[str]]) -> Sequence[JobReturn]:
        try:
            first = JobNumbers(list(jobs)) if self._ledger.resumes else next(iter(jobs))
            results: Sequence[JobReturn] = self._launcher.launch(list(jobs.values()), first)
            if all(result.status == JobStatus.COMPLETED for result in results):
                return results
            # A job's own errors end in its manifest, so this one is about the sweep's directory.
            raise next(error_of(r) for r in results if r.status != JobStatus.COMPLETED)
        except (Exception, KeyboardInterrupt) as error:
            submitted = submitted_jobs(error)
            if is_interrupt(error):
                for job in submitted:
                    if type(job).__name__ == "LocalJob":  # a cluster's jobs outlive the command
                        job.cancel()
                raise
            for job in submitted:
                job.wait()
            started = self._started(jobs)
            if not started and not submitted:
                raise  # the launcher itself does not work
            if submitted or len(jobs) == 1:
                self._give_up(jobs, error)
            else:
                self._launch_again(jobs, started)
        started = self._started(jobs)
        return [_result(started[number]) for number in jobs]

    def _started(self, jobs: dict[int, Sequence[str]]) -> dict[int, Entry]:
        return {entry.number: entry for entry in self._ledger.entries() if entry.number in jobs}

    def _launch_again(self, jobs: dict[int, Sequence[str]], started: dict[int, Entry]) -> None:
        """Launch what a dead pool left. Jobs that were running go alone, to show which kills."""
        for was_started, run in itertools.groupby(jobs, started.__contains__):
            numbers = [n for n in run if not (was_started and started[n].ended)]
            batches = [[n] for n in numbers] if was_started else [numbers]
            for batch in batches:
                self.launch({number: jobs[number] for number in batch})

    def _give_up(self, jobs: dict[int, Sequence[str]], error: BaseException) -> None:
        started = self._started(jobs)
        objective = next((entry.objective for entry in self._ledger.entries()), None)
        reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        for number, overrides in jobs.items():
            entry = started.get(number) or Entry(
                number=number,
                directory=str(self._ledger.folder.parent / str(number)),
                overrides=of_the_task(overrides),
                objective=objective,
            )
            if not entry.ended:
                lost = TrainprepError(f"The launcher lost the job's worker. {reason}")
                self._ledger.write(entry)
                record_loss(self._ledger, entry, lost)


def _result(entry: Entry) -> JobReturn:
    result = JobReturn(overrides=entry.overrides, working_dir=entry.directory)
    result.status, result.return_value = JobStatus.COMPLETED, entry.score()
    return result
