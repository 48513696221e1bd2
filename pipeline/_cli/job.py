"""One job of the command: a composed recipe, run in its output directory."""

import sys
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainprep._cli.arguments import CRASHED, FAILED, PASSED, WRONG_RECIPE
from trainprep._cli.folders import holding, is_writer
from trainprep._cli.secrets import hydras_environment, start_logging, trace_if_unexpected
from trainprep._cli.signals import interruption, is_interrupt, uninterrupted
from trainprep._cli.topology import own_rank, processes_to_start
from trainprep._recipe import Recipe, check_recipe
from trainprep._recipe.files import Document
from trainprep._recipe.recipe import importing_from, with_seed
from trainprep._recipe.secrets import redacted
from trainprep._report import terminal
from trainprep._report.narrator import Narrator
from trainprep._run.advice import has_fix
from trainprep._run.manifest import Manifest, describe_error, new_manifest
from trainprep._storage.claim import Claim
from trainprep._storage.contents import DRY_MODES, RECIPE, is_edited, is_trial
from trainprep._storage.records import save_records
from trainprep._storage.secrets import stored_secrets
from trainprep.core._errors import TrainprepError

_SHAPES_THE_JOB = ("hydra.searchpath", "hydra.job.env_", "hydra.job.chdir")


def exit_status(manifest: Manifest) -> int:
    if manifest["status"] == "error":
        return WRONG_RECIPE if manifest.get("error", {}).get("kind") == "recipe" else CRASHED
    return PASSED if manifest["status"] == "passed" else FAILED


@dataclass
class Job:
    """Hydra's task function. Launchers pickle it. It records a failure in the manifest."""

    document: Document
    #: Where the command was started. Hydra may run the job somewhere else.
    cwd: Path
    #: The exit status of the last call.
    status: int = CRASHED
    #: The words of a command that runs one job of this recipe, before the job's overrides.
    start: tuple[str, ...] = ("trainprep",)
    #: What the last call has told.
    _narrator: Narrator = field(default_factory=Narrator, init=False)

    def __call__(self, config: DictConfig) -> Manifest:
        claim = Claim(Path(HydraConfig.get().runtime.output_dir))
        with holding(claim, config):
            manifest, recipe = self.run(config, claim)
            self._conclude(config, claim, recipe, manifest)
        return manifest

    def _conclude(
        self,
        config: DictConfig,
        claim: Claim,
        recipe: dict[str, Any] | None,
        manifest: Manifest,
        trace: str = "",
    ) -> int:
        print(trace, end="", file=sys.stderr)
        self.status = exit_status(manifest)
        if is_writer(config):
            with uninterrupted():
                self.status = _record(claim, manifest, recipe, self._narrator) or self.status
        elif self.status:
            self._narrator.conclude(manifest, claim.directory)
        return self.status

    def run(self, config: DictConfig, claim: Claim) -> tuple[Manifest, dict[str, Any] | None]:
        """Do all but write the records. Gives the manifest, and the recipe as it is stored."""
        source, started = self.document.path, time.time()
        environment = hydras_environment(config)
        is_source = source is not None and claim.name_of(self.cwd / source) == RECIPE
        claim.keeps_all = is_source or is_edited(claim.directory)
        with importing_from(self.document.folder, self.cwd):
            try:
                self.check_early(config)
                recipe = _checked(config, self.document, claim, environment)
                if is_writer(config):
                    _open(claim, recipe)
            except (Exception, KeyboardInterrupt) as error:
                cause = interruption() if is_interrupt(error) else error
                print(trace_if_unexpected(cause, environment), end="", file=sys.stderr)
                described = redacted(describe_error(cause), environment)
                return {**new_manifest(mode_of(config)), "error": described}, None
            from trainprep._cli.alarm import run_as_rank
            from trainprep._cli.attempt import attempt
            from trainprep._cli.ranks import run_on_ranks

            trainer = recipe.settings.trainer
            count = 0 if recipe.settings.mode in DRY_MODES else processes_to_start(trainer)
            command = redacted(self._command(), recipe.environment)
            narrator = Narrator([step.name for step in recipe.steps], recipe.settings.mode, command)
            if count:
                manifest, trace, self._narrator = run_on_ranks(recipe, claim, narrator, count)
            elif own_rank(trainer) is not None and recipe.settings.mode not in DRY_MODES:
                self._narrator = narrator
                conclude = partial(self._conclude, config, claim, recipe.stored)
                manifest, trace, _ = run_as_rank(recipe, claim, narrator, conclude)
            else:
                manifest, trace, self._narrator = attempt(recipe, claim, narrator)
        print(trace, end="", file=sys.stderr)
        if any(has_fix(found) for record in manifest["stages"] for found in record["findings"]):
            manifest["command"] = command
        if is_writer(config) and not claim.guards_result:
            for build in manifest["stages"][:1]:
                build["findings"] += stored_secrets(claim.directory, recipe.environment, started)
        return manifest, recipe.stored

    def check_early(self, config: DictConfig) -> None:
        """Raise the mistakes that show without torch, if that saves the seconds of its import."""
        if "torch" not in sys.modules:
            check_recipe(config, self.document, imports=False)

    def _command(self) -> list[str]:
        """What runs this job again, in a new folder, and alone if it is part of a sweep."""
        overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides)
        kept = [o for o in overrides["hydra"] if o.lstrip("+").startswith(_SHAPES_THE_JOB)]
        return [*self.start, *kept, *overrides["task"]]


def _checked(
    config: DictConfig, document: Document, claim: Claim, environment: dict[str, str]
) -> Recipe:
    import torch

    from trainprep._storage.tested import ready_for_test

    recipe = with_seed(check_recipe(config, document), torch.initial_seed())
    return ready_for_test(replace(recipe, environment=environment | recipe.environment), claim)


def _open(claim: Claim, recipe: Recipe) -> None:
    """Get the folder ready. Without an earlier result in it, there is no reason to wait."""
    from trainprep._storage.run_directory import check_can_save, continue_if_resumed

    if recipe.settings.mode != "test":  # it saves no model
        check_can_save(recipe, claim)
        continue_if_resumed(recipe, claim)
    claim.configs[RECIPE] = OmegaConf.to_yaml(recipe.stored)  # a killed run is resumed with it
    if not claim.guards_result:
        claim.take_over()
    if not (claim.guards_result and recipe.settings.mode in DRY_MODES):
        start_logging(recipe.environment)


def is_spared(claim: Claim, manifest: Manifest) -> bool:
    """Whether the folder is left as it is, for a result that this run's records are not worth."""
    return is_trial(manifest) and claim.guards_result


def _record(
    claim: Claim, manifest: Manifest, recipe: dict[str, Any] | None, narrator: Narrator
) -> int:
    """Save and show a run's records. Gives an exit status if they cannot be saved."""
    spared, failure = is_spared(claim, manifest), None
    try:
        if not spared:
            save_records(claim, manifest, recipe)
    except TrainprepError as error:
        failure = error
        if manifest["status"] == "passed":
            manifest["status"] = "error"
    narrator.conclude(manifest, claim.directory)
    if spared:
        terminal.show_spared(claim.directory)
    if failure:
        print(terminal.printable(failure), file=sys.stderr)
    return CRASHED if failure else PASSED


def mode_of(config: DictConfig) -> str:
    """The mode of a recipe that may be wrong, in this key too."""
    mode = OmegaConf.select(config, "mode", throw_on_resolution_failure=False)
    return str(mode) if mode in ("fit", "test", "plan", "inspect") else "prep"
