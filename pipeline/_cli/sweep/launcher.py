"""What Hydra's multirun needs so that no job's failure stops another.

Left alone, it ends a sweep when one job's overrides do not compose, or a launcher loses a worker.
"""

import copy
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from trainprep._cli.folders import is_writer
from trainprep._cli.secrets import sweeps_config
from trainprep._cli.signals import is_interrupt
from trainprep._cli.sweep.job import REFUSED, objective_of, record_loss
from trainprep._cli.sweep.ledger import Entry, Ledger
from trainprep._cli.sweep.size import check_size
from trainprep._compat.hydra import (
    SweepComposer,
    error_of,
    hold_back_job_files,
    patched_sweeps,
    submitted_jobs,
)
from trainprep._protocol.plain import escaped
from trainprep._recipe.compose import explained, with_null_groups
from trainprep._storage.claim import Claim
from trainprep._storage.contents import OPTIMISED, SUMMARIES, SWEEP_CONFIG
from trainprep.core._errors import RecipeError, TrainprepError, problem

Batch = Sequence[Sequence[str]]
_COMPOSITION_ERRORS = (HydraException, OmegaConfBaseException, RecipeError, ValueError)


class SweepLoader(SweepComposer):
    """Composes a sweep, and each of its jobs, whether or not the others compose."""

    def compose_sweep(
        self, compose: Callable[[list[str]], DictConfig], overrides: list[str]
    ) -> DictConfig:
        config = _sweeps_own_config(compose, overrides)
        check_size(config, self)
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """The job's config; where it does not compose, one that makes the job say why."""
        overrides = with_null_groups(sweep_overrides)
        try:
            config = super().load_sweep_config(master_config, overrides)
        except _COMPOSITION_ERRORS as error:
            if not isinstance(error, RecipeError):
                error = explained(error, self, master_config.hydra.job.config_name, overrides)
            config = _refusal(master_config, str(error), overrides)
        config.hydra.overrides.task = list(sweep_overrides)
        hold_back_job_files()  # the launcher starts the job next, in this process
        return config


def _sweeps_own_config(
    compose: Callable[[list[str]], DictConfig], overrides: list[str]
) -> DictConfig:
    try:
        return compose(overrides)
    except (HydraException, OmegaConfBaseException):
        # It leaves swept groups out, so `data=a,b data.size=8` fails in it.
        for first in _single_choices(overrides):
            with suppress(HydraException, OmegaConfBaseException):
                config = compose(first)
                task = [each for each in overrides if not re.match(r"[+~]*hydra[./]", each)]
                config.hydra.overrides.task = task
                return config
        raise


def _single_choices(overrides: list[str]) -> Iterator[list[str]]:
    """The first few ways to take one value from each swept override."""
    choices = [
        [f"{each.get_key_element()}={value}" for value in _first_values(each)]
        if each.is_discrete_sweep()
        else [text]
        for text, each in zip(
            overrides, OverridesParser.create().parse_overrides(overrides), strict=True
        )
    ]
    return map(with_null_groups, itertools.islice(itertools.product(*choices), 8))


def _first_values(override: Override) -> Iterator[str]:
    if isinstance(values := override.value(), RangeSweep):
        values.shuffle = False  # which would list the whole range
    return itertools.islice(override.sweep_string_iterator(), 8)


def _refusal(master: DictConfig, reason: str, overrides: list[str]) -> DictConfig:
    config = copy.deepcopy(master)
    OmegaConf.copy_cache(master, config)
    with read_write(config.hydra), open_dict(config):
        config[REFUSED] = escaped(reason)
        config.hydra.job.override_dirname = ",".join(sorted(overrides))
        written: Any = OmegaConf.to_container(config.hydra.sweep)
        if re.search(r"\$\{(?!hydra[.:]job\.)", str(written["subdir"])):  # values that it lacks
            config.hydra.sweep.subdir = "${hydra.job.num}"
    return config


def guarded_launches(ledger: Ledger, held: ExitStack) -> AbstractContextManager[None]:
    """For the block, put a `_GuardedLauncher` between the sweeper and its launcher.

    The sweep's folder is claimed as it starts, and stays locked until `held` closes.
    """

    def on_start(config: DictConfig) -> None:
        _align_direction(config)
        claim = Claim(Path(os.path.abspath(config.hydra.sweep.dir)), "sweep")  # noqa: PTH100
        claim.configs[SWEEP_CONFIG] = sweeps_config(config)
        ledger.is_writer = is_writer(config)
        if ledger.is_writer:
            held.enter_context(claim.locked())
            optimised = [OPTIMISED] if "direction" in config.hydra.sweeper else []
            claim.check([SWEEP_CONFIG, *SUMMARIES, *optimised])
            if not claim.guards_result:
                claim.take_over()
        ledger.claim = claim

    return patched_sweeps(on_start, lambda launcher: _GuardedLauncher(launcher, ledger))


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
        with read_write(sweeper):
            sweeper.direction = "maximize"
    elif "max" in str(sweeper.direction).lower():
        text = "is min, but hydra.sweeper.direction is maximize."
        raise RecipeError(problem("objective.direction", text, "Write objective.direction=max."))


class _GuardedLauncher:
    """Gives the sweeper a result for every job, also when the launcher has lost a worker."""

    def __init__(self, launcher: Any, ledger: Ledger) -> None:
        self._launcher, self._ledger = launcher, ledger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)

    def launch(self, job_overrides: Batch, initial_job_idx: int) -> Sequence[JobReturn]:
        jobs = dict(enumerate(job_overrides, initial_job_idx))
        try:
            results: Sequence[JobReturn] = self._launcher.launch(job_overrides, initial_job_idx)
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
        return [_result(entry) for entry in self._started(jobs).values()]

    def _started(self, jobs: dict[int, Sequence[str]]) -> dict[int, Entry]:
        return {entry.number: entry for entry in self._ledger.entries() if entry.number in jobs}

    def _launch_again(self, jobs: dict[int, Sequence[str]], started: dict[int, Entry]) -> None:
        """Launch what a dead pool left. Jobs that were running go alone, to show which kills."""
        for was_started, run in itertools.groupby(jobs, started.__contains__):
            numbers = [n for n in run if not (was_started and started[n].ended)]
            batches = [[n] for n in numbers] if was_started else [numbers]
            for batch in batches:
                self.launch([jobs[n] for n in batch], batch[0])

    def _give_up(self, jobs: dict[int, Sequence[str]], error: BaseException) -> None:
        started = self._started(jobs)
        objective = next((entry.objective for entry in self._ledger.entries()), None)
        reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        for number, overrides in jobs.items():
            entry = started.get(number) or Entry(
                number=number,
                directory=str(self._ledger.folder.parent / str(number)),
                overrides=list(overrides),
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
