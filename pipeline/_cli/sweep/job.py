"""One job of a sweep, in whichever process its launcher put it."""

import math
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, setup_globals
from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel

from trainprep._cli.job import Job
from trainprep._cli.processes import run_in_processes
from trainprep._cli.sweep.imports import import_libraries
from trainprep._recipe.objective import Objective
from trainprep._recipe.recipe import importing_from
from trainprep._recipe.resolve import redacted, resolve
from trainprep._recipe.targets import targets_in
from trainprep._recipe.training import TrainingKeys
from trainprep._report import html
from trainprep._report.sweep import full_name, metrics_of, read_manifest
from trainprep._run.manifest import describe_error, new_manifest
from trainprep._storage.atomic import write_text
from trainprep._storage.run_directory import save_records
from trainprep.core._errors import Problems, RecipeError, TrainprepError

#: The key that stands in a job's config for overrides that did not compose, with the reason.
REFUSED = "_refused_"


class Entry(BaseModel):
    """What the summary needs to know of a job besides its manifest."""

    number: int
    directory: str
    overrides: list[str]
    objective: Objective | None = None
    ended: bool = False

    def score(self) -> float | None:
        """What the job returns to the sweeper. Without a finite metric, that is the worst value."""
        if self.objective is None:
            return None
        manifest = read_manifest(Path(self.directory))
        metrics = metrics_of(manifest)
        value = metrics.get(full_name(self.objective.metric, list(metrics)) or "", math.nan)
        if manifest["status"] == "passed" and math.isfinite(value):
            return float(value)
        return math.inf if self.objective.direction == "min" else -math.inf


@dataclass
class Ledger:
    """A file for each job of one launch. A launcher's workers share nothing else with it."""

    name: str
    sweep_directory: Path | None = None

    @property
    def folder(self) -> Path:
        assert self.sweep_directory is not None
        return self.sweep_directory / self.name

    def write(self, entry: Entry) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / f"{entry.number}.json", entry.model_dump_json())

    def entries(self) -> list[Entry]:
        files = self.folder.glob("[0-9]*.json")
        entries = (Entry.model_validate_json(file.read_bytes()) for file in files)
        return sorted(entries, key=lambda entry: entry.number)


@dataclass
class SweepJob:
    """Hydra's task function in a sweep. It returns the objective, and raises for no failure."""

    job: Job
    ledger: Ledger

    def __call__(self, config: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)
        entry = Entry(
            number=hydra.job.num,
            directory=hydra.runtime.output_dir,
            overrides=overrides,
            objective=objective_of(config),
        )
        self.ledger.write(entry)
        directory = Path(entry.directory)
        if REFUSED in config:
            record_failure(directory, RecipeError(config[REFUSED]))
        else:
            self._import_ahead(config)
            work = partial(self._run, config, HydraConfig.instance().cfg)
            outcome = run_in_processes(work, [os.environ], fork=True)
            if outcome.failure:
                record_failure(directory, TrainprepError(f"The job {outcome.failure}"), config)
            import_libraries(outcome.value or ())
        self.ledger.write(entry.model_copy(update={"ended": True}))
        return entry.score()

    def _import_ahead(self, config: DictConfig) -> None:
        written: Any = OmegaConf.to_container(config)
        names = [str(target) for _, target in targets_in(written) if target]
        if written.get("mode") in ("prep", "fit"):
            # Lightning first: it has torch look for GPUs in a way that leaves CUDA to the forks.
            names = ["pytorch_lightning", "trainprep._training.fit", *names]
        html.compile_templates()
        with importing_from(self.job.document.folder, self.job.cwd):
            import_libraries(names)

    def _run(self, config: DictConfig, hydra: Any) -> list[str]:
        """Run the job in its own process, and name the modules that it had to import."""
        if not HydraConfig.initialized():  # a new interpreter, not a fork
            setup_globals()
            HydraConfig.instance().cfg = hydra
            configure_log(hydra.hydra.job_logging, hydra.hydra.verbose)
        known = set(sys.modules)
        with suppress(KeyboardInterrupt):  # the job has recorded it
            self.job(config)
        return [name for name in list(sys.modules) if name not in known]


def objective_of(config: DictConfig) -> Objective | None:
    try:
        written = resolve(config, Problems()).data.get("objective")
        return TrainingKeys.model_validate({"objective": written}).objective
    except Exception:  # the job will say what is wrong
        return None


def record_failure(directory: Path, error: Exception, config: DictConfig | None = None) -> None:
    """Write the files of a job that could not write its own."""
    recipe, manifest = None, {**new_manifest("prep"), "error": describe_error(error), "files": []}
    if config is not None:
        with suppress(RecipeError):
            resolved = resolve(config, Problems())
            recipe, manifest["mode"] = resolved.stored, resolved.stored.get("mode")
            manifest = redacted(manifest, resolved.environment)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        save_records(directory, manifest, recipe)
    except OSError as failure:
        print(f"{directory}: cannot record the job's error: {failure}", file=sys.stderr)
