"""Which files in a folder trainprep wrote, and what they amount to."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainprep._recipe.secrets import revealed
from trainprep.core._errors import RecipeError, problem

MANIFEST, RECIPE, REPORT = "manifest.json", "recipe.yaml", "report.html"
WEIGHTS, UNREGISTERED, PRETRAINED = "model.safetensors", "unregistered.safetensors", "pretrained"
CHECKPOINTS, LOGS, LAST = "checkpoints", "logs", "checkpoints/last.ckpt"
SWEEP_CONFIG, SUMMARIES = "multirun.yaml", ("summary.csv", "summary.html")
OPTIMISED = "optimization_results.yaml"
DRY_MODES = ("plan", "inspect")

Kind = Literal["run", "sweep"]
# The name under which the command hands a recipe to Hydra.
_OUR_CONFIG = re.compile(rb"^ +config_name: recipe_[0-9a-f]{32}\s*$", re.MULTILINE)
_DRY_CONFIG = re.compile(rb"^mode: (plan|inspect)\s*$", re.MULTILINE)
_HYDRAS = (".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml")
_TRAININGS = ("checkpoints/**/*.ckpt", "logs/**/metrics.csv", "logs/**/hparams.yaml")


@dataclass
class Contents:
    #: The files, as paths from the folder.
    names: set[str] = field(default_factory=set)
    #: They are more than the records of a plan, an inspection or a wrong recipe.
    is_result: bool = False
    has_model: bool = False


def journal_in(directory: Path, kind: Kind) -> Path:
    """The file that lists what a run has written, until its manifest does."""
    return directory / f".trainprep-{kind}.json"


def read_record(file: Path) -> dict[str, Any]:
    """A manifest or a journal. It is empty if there is none."""
    try:
        record = json.loads(file.read_bytes()) if file.is_file() else {"format": 0}
    except ValueError:
        record = None
    if isinstance(record, dict) and _is_sound(record) and "written" in record.get("folder", {}):
        names = record["folder"]["written"]
        # A variable that leads out of the folder by now names none of its files.
        record["folder"]["written"] = [
            whole for name in names if _is_inside(whole := revealed(name, os.environ.get))
        ]
    if not isinstance(record, dict) or not _is_sound(record):
        text = "is damaged, or trainprep did not write it, so the folder's files may be anyone's."
        raise RecipeError(problem(str(file), text, "Choose another folder, or empty this one."))
    return record if record["format"] else {}


def _is_sound(record: dict[str, Any]) -> bool:
    folder = record.get("folder", {})
    if not isinstance(record.get("format"), int) or not isinstance(folder, dict):
        return False
    lists = (record.get("files", []), folder.get("written", []))
    return all(isinstance(names, list) and all(map(_is_inside, names)) for names in lists)


def _is_inside(name: object) -> bool:
    path = Path(name if isinstance(name, str) else "")
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def contents_of(directory: Path, kind: Kind) -> Contents:
    journal = read_record(journal_in(directory, kind))
    found = _of_sweep(directory) if kind == "sweep" else _of_run(directory, bool(journal))
    found.names |= set(journal.get("folder", {}).get("written", []))
    found.names = {name for name in found.names if is_there(directory / name)}
    found.is_result |= any(map(_is_output, found.names))
    return found


def is_there(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def _is_output(name: str) -> bool:
    return name.endswith((".ckpt", ".safetensors")) or name.startswith((LOGS, PRETRAINED))


def _of_sweep(directory: Path) -> Contents:
    config = _our_config(directory / SWEEP_CONFIG)
    if not config:
        return Contents()
    return Contents({SWEEP_CONFIG, *SUMMARIES, OPTIMISED}, not _DRY_CONFIG.search(config))


def _of_run(directory: Path, has_journal: bool) -> Contents:
    manifest = read_record(directory / MANIFEST)
    if "folder" in manifest:
        names = set(manifest["folder"].get("written", []))
    else:
        names = set() if has_journal else _unlisted(directory, manifest)
    is_result = bool(manifest) and not is_trial(manifest)
    return Contents(names, is_result, bool(manifest.get("files")))


def is_trial(manifest: dict[str, Any]) -> bool:
    """Whether a run only looked at its recipe, or found a mistake in it."""
    error = manifest.get("error")
    is_mistake = isinstance(error, dict) and error.get("kind") == "recipe"
    return is_mistake or manifest.get("mode") in DRY_MODES


def _unlisted(directory: Path, manifest: dict[str, Any]) -> set[str]:
    """The files of release 0.1.0, which kept no list. Killed, it left no manifest either."""
    names = set(_HYDRAS) if _our_config(directory / _HYDRAS[1]) else set()
    if manifest:
        names |= {MANIFEST, REPORT, *manifest.get("files", [])}
        # A refused recipe was not saved, and the one before it stayed.
        is_left = _read(directory / RECIPE) == _read(directory / "earlier" / RECIPE)
        if manifest.get("stages") or is_left:
            names.add(RECIPE)
    if names:
        files = (file for pattern in _TRAININGS for file in directory.glob(pattern))
        names |= {file.relative_to(directory).as_posix() for file in files}
    return {file for name in names for file in files_at(directory, name)}


def files_at(directory: Path, name: str) -> list[str]:
    """`name`, or if it is a folder, the files in it."""
    path = directory / name
    if not path.is_dir():
        return [name]
    return [file.relative_to(directory).as_posix() for file in path.rglob("*") if not file.is_dir()]


def _our_config(file: Path) -> bytes:
    text = _read(file)
    return text if _OUR_CONFIG.search(text) else b""


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
