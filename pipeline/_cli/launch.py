"""From the command's arguments to Hydra, and from Hydra's jobs to an exit status."""

import argparse
import json
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from trainprep._cli.arguments import PASSED
from trainprep._cli.job import Job
from trainprep._cli.logs import logging_mistakes
from trainprep._compat.hydra import (
    Hydra,
    folder_not_made,
    held_back_configs,
    hold_back_job_files,
    no_list_asked_for,
)
from trainprep._recipe.compose import composer, with_null_groups
from trainprep._recipe.files import Document
from trainprep._recipe.recipe import read_recipe
from trainprep._recipe.schema import json_schema
from trainprep._storage.atomic import unwritable


def launch(arguments: argparse.Namespace) -> int:
    if (text := _text_asked_for(arguments)) is not None:
        print(text, end="")
        return PASSED
    document, overrides = _document(arguments), with_null_groups(arguments.overrides)
    folders = [arguments.config_dir] if arguments.config_dir else []
    with (
        composer(document, overrides, folders, command=True) as (loader, name),
        no_list_asked_for(),
        logging_mistakes("hydra.hydra_logging"),
    ):
        hydra = Hydra("trainprep", loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(hydra)
        try:
            if arguments.cfg:
                hydra.show_cfg(name, overrides, arguments.cfg, arguments.package, arguments.resolve)
                return PASSED
            if arguments.info:
                hydra.show_info(arguments.info, name, overrides)
                return PASSED
            sweeps = hydra.get_mode(name, overrides) == RunMode.MULTIRUN
            job = Job(document, Path.cwd(), start=_start_of_one_job(arguments, sweeps))
            if arguments.multirun or sweeps:
                from trainprep._cli.sweep import run_sweep

                overrides = [*overrides, "hydra.mode=MULTIRUN"]
                return run_sweep(hydra, name, job, overrides, arguments.resume)
            if arguments.resume:
                from trainprep._cli.sweep.past import without_a_grid

                raise without_a_grid(arguments.resume)
            hold_back_job_files()
            hydra.run(name, job, overrides)
            return job.status
        except OSError as error:
            if folder := folder_not_made(error):
                raise unwritable(folder, error) from error
            raise
        finally:
            held_back_configs()
            GlobalHydra.instance().clear()


def _start_of_one_job(arguments: argparse.Namespace, sweeps: bool) -> tuple[str, ...]:
    words = ["trainprep", *([str(arguments.recipe)] if arguments.recipe else [])]
    words += ["--config-dir", str(arguments.config_dir)] if arguments.config_dir else []
    # The recipe itself may ask for a sweep.
    return (*words, "hydra.mode=RUN") if sweeps else tuple(words)


def _text_asked_for(arguments: argparse.Namespace) -> str | None:
    if arguments.schema:
        return json.dumps(json_schema(), indent=2) + "\n"
    if arguments.copy is not None:
        from trainprep._cli.starters import packaged_recipe

        return packaged_recipe(arguments.copy)
    if arguments.new is not None:
        from trainprep._cli.starters import starter_recipe

        return starter_recipe(arguments.new, arguments.overrides)
    return None


def _document(arguments: argparse.Namespace) -> Document:
    if arguments.recipe is not None:
        return read_recipe(arguments.recipe)
    if any(override.startswith("+experiment=") for override in arguments.overrides):
        return Document({})
    return Document({"defaults": [{"experiment": "example"}]})
