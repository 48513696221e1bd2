"""A search with Optuna's sweeper: its failed trials, and the trials from before a resume."""

import ast
import math
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from trainprep._cli.sweep.past import PastJob
from trainprep._cli.sweep.resume import Resume
from trainprep._compat.hydra import set_in_sweeper
from trainprep._compat.optuna import Search, Stored, patched_search
from trainprep.core._errors import RecipeError, TrainprepError, problem


def searching(config: DictConfig, resume: Resume | None) -> AbstractContextManager[None]:
    sampler = config.hydra.sweeper.sampler
    if not config.hydra.sweeper.max_failure_rate:  # the default would end at the first failure
        set_in_sweeper(config, "max_failure_rate", 1.0)
    if resume and (seed := sampler.get("seed")) is not None:  # it would draw the same points again
        set_in_sweeper(config, "sampler.seed", (seed + 1_000_003 * len(resume.past)) % 2**32)

    def begin(search: Search) -> None:
        if search.has_other_direction:
            raise _other_study("objective")
        if resume is not None:
            _recall(resume, search)

    return patched_search(begin)


def as_trial(result: JobReturn) -> JobReturn:
    """The sweeper records a trial as failed if its job has raised."""
    if not math.isfinite(result.return_value or 0):
        result.status = JobStatus.FAILED
        result.return_value = TrainprepError("the job did not pass with a finite objective.")
    return result


def _recall(resume: Resume, search: Search) -> None:
    """Tell the study of the finished trials, and have it ask for the unfinished ones first."""
    stored, grid = search.trials(), search.take_grid()
    current, outdated = [], []
    for past in resume.past:
        with suppress(ValueError):  # the search space has moved away from it
            trial, overrides = search.trial_at(_params_of(past, search))
            if resume.key(overrides) != past.key:
                outdated.append(trial.params)
            elif grid is None or trial.params in grid:
                current.append((past, trial, overrides))
    points = [trial.params for _, trial, _ in current]
    complete = [each for each in stored if each.state == "COMPLETE"]
    if any(each.params in outdated and each.params not in points for each in complete):
        raise _other_study("recipe")
    finished = [
        (trial, _finite(resume.adopt(past, overrides).score()))
        for past, trial, overrides in current
        if past.is_finished
    ]
    if not all(_agrees(each, finished) for each in complete):
        raise _other_study("objective")

    def take(params: dict[str, Any], state: str) -> Stored | None:
        found = next((e for e in stored if e.state == state and e.params == params), None)
        return None if found is None else stored.pop(stored.index(found))

    for params in points:
        if running := take(params, "RUNNING"):
            search.abandon(running.number)
    for trial, value in finished:
        if not take(trial.params, "FAIL" if value is None else "COMPLETE"):
            search.add(trial, value)
    search.count_as_run(len(finished))
    unfinished = [trial.params for past, trial, _ in current if not past.is_finished]
    for params in [*unfinished, *(each for each in grid or () if each not in points)]:
        if not take(params, "WAITING"):
            search.enqueue(params)
    resume.take_over()


def _finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None


def _agrees(stored: Stored, finished: list[tuple[Any, float | None]]) -> bool:
    """Whether a stored value is that of a job at its point, if there is one."""
    values = [value for trial, value in finished if trial.params == stored.params]
    is_stored = partial(math.isclose, stored.value or 0, rel_tol=1e-4)  # a database may round
    return not values or any(value is not None and is_stored(value) for value in values)


def _other_study(what: str) -> RecipeError:
    text = f"names a study whose trials had another {what}, and would steer this search."
    return RecipeError(problem("hydra.sweeper.study_name", text, "Choose a new name."))


def _params_of(past: PastJob, search: Search) -> dict[str, Any]:
    """The values that the sweeper had written as the job's overrides."""
    params: dict[str, Any] = {}
    for name, _, text in (override.partition("=") for override in past.overrides):
        params[name] = text
        with suppress(ValueError, SyntaxError):
            params[name] = ast.literal_eval(text)
        choices = getattr(search.space.get(name), "choices", ())
        params[name] = next((each for each in choices if str(each) == text), params[name])
    return params
