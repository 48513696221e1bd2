"""One job of the command: a composed recipe, run in its output directory."""

import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from trainprep._cli import CRASHED, FAILED, PASSED, WRONG_RECIPE
from trainprep._manifest import Manifest, describe_error, new_manifest
from trainprep._recipe import check_recipe
from trainprep._recipe.files import Document
from trainprep._recipe.recipe import importing_from
from trainprep._recipe.resolve import redacted
from trainprep._report import terminal
from trainprep._report.progress import progress
from trainprep._runner import Run
from trainprep._storage.run_directory import check_can_save, save_model, save_records
from trainprep.core._errors import TrainprepError


def exit_status(manifest: Manifest) -> int:
    if manifest["status"] == "error":
        return WRONG_RECIPE if manifest.get("error", {}).get("kind") == "recipe" else CRASHED
    return PASSED if manifest["status"] == "passed" else FAILED


@dataclass
class Job:
    """Hydra's task function. Launchers pickle it, and a failure ends in the manifest, not in it."""

    document: Document
    #: Where the command was started. Hydra may run the job somewhere else.
    cwd: Path
    #: The exit status of the last call.
    status: int = CRASHED

    def __call__(self, config: DictConfig) -> Manifest:
        hydra = HydraConfig.get()
        directory, alone = Path(hydra.runtime.output_dir), hydra.mode != RunMode.MULTIRUN
        with importing_from(self.document.folder, self.cwd):
            manifest = self._run(config, directory)
        self.status = exit_status(manifest)
        if alone:
            terminal.show_run(manifest, directory)
        return manifest

    def _run(self, config: DictConfig, directory: Path) -> Manifest:
        try:
            recipe = check_recipe(config, self.document)
            check_can_save(recipe)
        except Exception as error:
            _trace_if_unexpected(error, {})
            manifest = {**new_manifest("prep"), "error": describe_error(error)}
            save_records(directory, manifest, None)
            return manifest
        run = Run(recipe, dry=recipe.settings.mode in ("plan", "inspect"))
        run.context.progress = progress
        files: list[str] = []
        try:
            _carry_out(run, directory, files)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            run.fail(error)
            if isinstance(error, KeyboardInterrupt):
                raise
            _trace_if_unexpected(error, recipe.environment)
        finally:
            manifest = {**run.manifest, "mode": recipe.settings.mode, "files": files}
            save_records(directory, manifest, run.recipe.stored)
        return manifest


def _carry_out(run: Run, directory: Path, files: list[str]) -> None:
    mode = run.recipe.settings.mode
    if mode == "inspect":
        from trainprep._report.inspection import show_model

        run.execute(run.recipe.steps[0])
        show_model(run)
    elif mode == "plan":
        for step in run.recipe.steps:
            run.execute(step)
    else:
        from trainprep._training import run_with_trainer

        run_with_trainer(run, directory)
    run.finish()
    if not run.context.dry:
        save_model(run, directory, files)


def _trace_if_unexpected(error: BaseException, environment: dict[str, str]) -> None:
    if not isinstance(error, TrainprepError):
        print(redacted("".join(traceback.format_exception(error)), environment), file=sys.stderr)
