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
from trainprep._compat.optuna import Search, patched_search
from trainprep.core._errors import RecipeError, TrainprepError, problem


def searching(config: DictConfig, resume: Resume | None) -> AbstractContextManager[None]:
    sampler = config.hydra.sweeper.sampler
    if not config.hydra.sweeper.max_failure_rate:  # the default would end at the first failure
        set_in_sweeper(config, "max_failure_rate", 1.0)
    # A grid has each of its points asked for again, and they are matched as any sweep's are.
    if resume is None or str(sampler.get("_target_")).endswith("GridSampler"):
        return patched_search(lambda search: None)
    if (seed := sampler.get("seed")) is not None:  # it would draw the same points again
        set_in_sweeper(config, "sampler.seed", (seed + 1_000_003 * len(resume.past)) % 2**32)
    return patched_search(partial(_recall, resume))


def as_trial(result: JobReturn) -> JobReturn:
    """The sweeper records a trial as failed if its job has raised."""
    if not math.isfinite(result.return_value or 0):
        result.status = JobStatus.FAILED
        result.return_value = TrainprepError("the job did not pass with a finite objective.")
    return result


def _recall(resume: Resume, search: Search) -> None:
    """Tell the study of the finished trials, and have it ask for the unfinished ones first."""
    stored = search.trials()
    current, outdated = [], []
    for past in resume.past:
        with suppress(ValueError):  # the search space has moved away from it
            trial, overrides = search.trial_at(_params_of(past, search))
            if resume.key(overrides) == past.key:
                current.append((past, trial, overrides))
            else:
                outdated.append(trial.params)
    points = [trial.params for _, trial, _ in current]
    if any(s == "COMPLETE" and at in outdated and at not in points for s, at, _ in stored):
        text = "names a study whose trials had another recipe, and would steer this search."
        raise RecipeError(problem("hydra.sweeper.study_name", text, "Choose a new name."))

    def take(params: dict[str, Any], *states: str) -> int | None:
        found = next((each for each in stored if each[0] in states and each[1] == params), None)
        return None if found is None else stored.pop(stored.index(found))[2]

    for past, trial, overrides in sorted(current, key=lambda each: not each[0].is_finished):
        if (number := take(trial.params, "RUNNING")) is not None:
            search.abandon(number)
        if not past.is_finished:
            if take(trial.params, "WAITING") is None:
                search.enqueue(trial.params)
            continue
        score = resume.adopt(past, overrides).score()
        value = score if score is not None and math.isfinite(score) else None
        if take(trial.params, "FAIL" if value is None else "COMPLETE") is None:
            search.add(trial, value)
        search.count_as_run(1)
    resume.take_over()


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
