"""One job of a sweep, in whichever process its launcher put it."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from trainprep._cli.folders import holding
from trainprep._cli.job import Job, is_spared, mode_of
from trainprep._cli.processes import end_with_parent, run_in_processes
from trainprep._cli.secrets import hydras_environment
from trainprep._cli.signals import uninterrupted
from trainprep._cli.sweep.checkpoints import continue_fit, separate_checkpoints, stored_recipe
from trainprep._cli.sweep.identity import key_of
from trainprep._cli.sweep.imports import import_libraries
from trainprep._cli.sweep.ledger import Entry, Ledger
from trainprep._cli.sweep.past import job_in
from trainprep._recipe.objective import Objective
from trainprep._recipe.recipe import importing_from
from trainprep._recipe.resolve import resolve
from trainprep._recipe.secrets import hidden, named_in, redacted, secrets_of
from trainprep._recipe.targets import targets_in
from trainprep._recipe.training import TrainingKeys
from trainprep._report import html, terminal
from trainprep._run.manifest import Manifest, describe_error, new_manifest
from trainprep._storage.atomic import reporting
from trainprep._storage.claim import Claim
from trainprep._storage.contents import MANIFEST, REPORT
from trainprep._storage.records import save_records
from trainprep.core._errors import Problems, RecipeError, TrainprepError

#: The key that stands in a job's config for overrides that did not compose, with the reason.
REFUSED = "_refused_"


@dataclass
class SweepJob:
    """Hydra's task function in a sweep. It returns the objective, and raises for no failure."""

    job: Job
    ledger: Ledger

    def __call__(self, config: DictConfig) -> float | None:
        end_with_parent(self.ledger.pid)
        hydra = HydraConfig.get()
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)
        secrets = secrets_of(hydras_environment(config))
        entry = Entry(
            number=hydra.job.num,
            directory=hydra.runtime.output_dir,
            overrides=[hidden(each, secrets) for each in overrides],
            objective=objective_of(config),
            mode=mode_of(config),
            key=key_of(config, hydra, self.job.document, self.job.cwd, self.ledger.folder.parent),
        )
        past = None
        with suppress(RecipeError):  # the claim will refuse the folder
            past = job_in(Path(entry.directory)) if self.ledger.resumes else None
        if past is not None and past.key == entry.key:
            entry.attempts = past.attempts
        self.ledger.write(entry)
        claim = self.ledger.claim_for(entry)
        try:
            with holding(claim, config):
                self.ledger.require_own(entry)
                if past is not None and past.is_finished and self.ledger.is_writer:
                    raise TrainprepError(f"{past.directory} holds the result of job {past.number}.")
                self._run_apart(config, entry, claim)
        except TrainprepError as error:  # the folder is not this job's to write in
            record(self.ledger.aside(entry), *_failure(error, config))
            return self.ledger.end(entry).score()
        return self.ledger.end(entry).score()

    def _run_apart(self, config: DictConfig, entry: Entry, claim: Claim) -> None:
        if REFUSED in config:
            reason = redacted(config[REFUSED], named_in(str(entry.overrides)))
            self._record(entry, claim, *_failure(RecipeError(reason)))
            return
        separate_checkpoints(config, entry, self.ledger)
        if self._is_wrong_without_torch(config):
            self._record(entry, claim, *self.job.run(config, claim))
            return
        self._import_ahead(config)
        if entry.attempts and entry.mode == "fit":
            continue_fit(config, entry, claim)
        work = partial(self._run, config, HydraConfig.instance().cfg, entry, claim)
        outcome = run_in_processes(work, [os.environ], fork=True)
        if outcome.failure and not claim.has_ended:
            manifest, recipe = _failure(TrainprepError(f"The job {outcome.failure}"), config)
            begun = stored_recipe(claim.directory) if claim.has_begun else None
            self._record(entry, claim, manifest, begun or recipe)
        import_libraries(outcome.value or ())

    def _is_wrong_without_torch(self, config: DictConfig) -> bool:
        """Whether the job will stop at once, so that it needs no imports and no process."""
        try:
            with importing_from(self.job.cwd):
                self.job.check_early(config)
        except Exception:  # the job will say what is wrong
            return True
        return False

    def _import_ahead(self, config: DictConfig) -> None:
        written: Any = OmegaConf.to_container(config)
        names = [str(target) for _, target in targets_in(written) if target]
        if written.get("mode") in ("prep", "fit", "test"):
            # Lightning first: it has torch look for GPUs in a way that leaves CUDA to the forks.
            names = ["pytorch_lightning", "trainprep._training.fit", *names]
        html.compile_templates()
        with importing_from(self.job.document.folder, self.job.cwd):
            import_libraries(names)

    def _run(self, config: DictConfig, hydra: Any, entry: Entry, claim: Claim) -> list[str]:
        """Run the job in its own process, and name the modules that it had to import."""
        if not HydraConfig.initialized():  # a new interpreter, not a fork
            setup_globals()
            HydraConfig.instance().cfg = hydra
        known = set(sys.modules)
        manifest, recipe = self.job.run(config, claim)
        with suppress(KeyboardInterrupt), uninterrupted():
            self._record(entry, claim, manifest, recipe)
        return [name for name in list(sys.modules) if name not in known]

    def _record(self, entry: Entry, claim: Claim, manifest: Manifest, recipe: Any) -> None:
        aside = not self.ledger.is_writer or is_spared(claim, manifest)
        record(self.ledger.aside(entry) if aside else claim, manifest, recipe)


def objective_of(config: DictConfig) -> Objective | None:
    try:
        written = config.get("objective")
        if OmegaConf.is_config(written):
            written = OmegaConf.to_container(written, resolve=True)
        return TrainingKeys.model_validate({"objective": written}).objective
    except Exception:  # the job will say what is wrong
        return None


def record_loss(ledger: Ledger, entry: Entry, error: BaseException) -> None:
    """End a job whose process has gone without ending it."""
    claim = ledger.claim_for(entry)
    if not claim.has_ended:
        manifest = _failure(error)[0] | {"mode": entry.mode}
        try:
            with claim.locked():
                ledger.require_own(entry)
                claim.check([MANIFEST, REPORT])
                aside = not ledger.is_writer or claim.guards_result
                record(ledger.aside(entry) if aside else claim, manifest, None)
        except TrainprepError:
            record(ledger.aside(entry), manifest, None)
    ledger.end(entry)


def _failure(error: BaseException, config: DictConfig | None = None) -> tuple[Manifest, Any]:
    """The manifest and the recipe of a job that could not give its own."""
    recipe, manifest = None, {**new_manifest("prep"), "error": describe_error(error), "files": []}
    if config is not None and REFUSED not in config:
        with suppress(RecipeError):
            resolved = resolve(config, Problems())
            recipe, manifest["mode"] = resolved.stored, resolved.stored.get("mode")
            manifest = redacted(manifest, resolved.environment)
    return manifest, recipe


def record(claim: Claim, manifest: Manifest, recipe: Any) -> None:
    try:
        with reporting(claim.directory):
            claim.directory.mkdir(parents=True, exist_ok=True)
        save_records(claim, manifest, recipe)
    except TrainprepError as failure:
        print(terminal.printable(failure), file=sys.stderr)
    terminal.show_earlier(claim.directory, manifest.get("folder", {}))
