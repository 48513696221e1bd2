"""The manifest and the report that the callbacks leave in a Trainer's log folder."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_fabric.utilities.cloud_io import get_filesystem
from omegaconf import OmegaConf

from trainprep._compat.lightning import log_folder
from trainprep._recipe import Recipe
from trainprep._recipe.secrets import redacted
from trainprep._report import log
from trainprep._report.html import render_report
from trainprep._run.manifest import Manifest
from trainprep._storage.atomic import write_text
from trainprep._storage.contents import MANIFEST, REPORT
from trainprep._storage.records import manifest_text


def labels_for(roots: list[str]) -> list[str]:
    """What tells the files of a Trainer's recipes apart: nothing for one, else their networks."""
    if len(roots) == 1:
        return [""]
    names = [re.sub(r"[^\w.]", "_", root).lower() or "module" for root in roots]
    return [f"-{name}" + f"-{at + 1}" * (names.count(name) > 1) for at, name in enumerate(names)]


def write_files(
    trainer: Any, manifest: Manifest, recipe: Recipe, label: str, told: set[str]
) -> None:
    """Call it on rank 0. A failure is a warning, as the fit is worth more than its report."""
    try:
        folder = _folder(trainer)
        if folder is None:
            return
        names = [name.replace(".", f"{label}.") for name in (MANIFEST, REPORT)]
        manifest_file, report_file = (f"{folder.rstrip('/')}/{name}" for name in names)
        _check_own(manifest_file, _is_own_manifest)
        _check_own(report_file, lambda content: "· trainprep</title>".encode() in content)
        _write(manifest_file, manifest_text(manifest))
        _write(report_file, render_report(manifest, OmegaConf.to_yaml(recipe.stored)))
    except Exception as error:
        text = f"trainprep: the manifest and the report are not up to date in the log: {error}"
        log.warn([redacted(text.splitlines()[0], recipe.environment)], told)


def _folder(trainer: Any) -> str | None:
    """None for a Trainer that logs nowhere: its folder is just the working directory."""
    if trainer.fast_dev_run:
        return None
    if (folder := log_folder(trainer)) is not None:
        return os.fspath(folder) or "."
    root: str = trainer.default_root_dir
    return None if Path(root) == Path.cwd() else root


def _check_own(file: str, is_own: Callable[[bytes], bool]) -> None:
    system = get_filesystem(file)
    if system.exists(file) and not is_own(system.cat_file(file)):
        raise FileExistsError(f"{file} is not the callbacks' own. Give the Trainer another folder.")


def _is_own_manifest(content: bytes) -> bool:
    """Not the command's either, which lists the `files` that `load` needs."""
    try:
        manifest = json.loads(content)
        return "trainprep" in manifest["versions"] and not manifest.keys() & {"files", "folder"}
    except (ValueError, KeyError, TypeError):
        return False


def _write(file: str, text: str) -> None:
    system = get_filesystem(file)
    system.makedirs(file.rpartition("/")[0], exist_ok=True)
    if "file" in system.protocol:
        write_text(Path(system.unstrip_protocol(file).removeprefix("file://")), text)
    else:  # one upload, which a store shows whole or not at all
        system.pipe_file(file, text.encode(errors="backslashreplace"))
