"""One job of the command: a composed recipe, run in its output directory."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainprep._cli.arguments import CRASHED, FAILED, PASSED, WRONG_RECIPE
from trainprep._cli.attempt import attempt, trace_if_unexpected
from trainprep._cli.ranks import run_on_ranks
from trainprep._cli.topology import node_rank, own_rank, processes_to_start
from trainprep._recipe import check_recipe
from trainprep._recipe.files import Document
from trainprep._recipe.recipe import importing_from, with_seed
from trainprep._report import terminal
from trainprep._run.manifest import Manifest, describe_error, new_manifest
from trainprep._storage.run_directory import check_can_save, save_records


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

    def __call__(self, config: DictConfig) -> Manifest:
        hydra = HydraConfig.get()
        directory, alone = Path(hydra.runtime.output_dir), hydra.mode != RunMode.MULTIRUN
        with importing_from(self.document.folder, self.cwd):
            manifest, shown = self._run(config, directory)
        self.status = exit_status(manifest)
        if alone and shown:
            terminal.show_run(manifest, directory)
        return manifest

    def _run(self, config: DictConfig, directory: Path) -> tuple[Manifest, bool]:
        """The manifest, and whether this process should print it."""
        try:
            recipe = check_recipe(config, self.document)
            check_can_save(recipe)
        except Exception as error:
            print(trace_if_unexpected(error, {}), end="", file=sys.stderr)
            manifest = {**new_manifest(_mode_of(config)), "error": describe_error(error)}
            save_records(directory, manifest, None)
            return manifest, True
        seed, trainer = recipe.settings.seed, recipe.settings.trainer
        recipe = with_seed(recipe, torch.initial_seed() if seed is None else seed)
        count = processes_to_start(trainer) if recipe.settings.mode in ("prep", "fit") else 0
        outcome = run_on_ranks(recipe, directory, count) if count else attempt(recipe, directory)
        manifest, trace = outcome
        print(trace, end="", file=sys.stderr)
        first = not (node_rank(trainer) if count else own_rank(trainer))
        if first:
            save_records(directory, manifest, recipe.stored)
        if manifest.get("error", {}).get("type") == "KeyboardInterrupt":
            raise KeyboardInterrupt
        return manifest, first or bool(exit_status(manifest))


def _mode_of(config: DictConfig) -> str:
    """The mode of a recipe that may be wrong, in this key too."""
    mode = OmegaConf.select(config, "mode", throw_on_resolution_failure=False)
    return str(mode) if mode in ("fit", "plan", "inspect") else "prep"
