"""Which files in a folder trainprep wrote, and what they amount to."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from trainprep._recipe.secrets import revealed
from trainprep.core._errors import RecipeError, problem

MANIFEST, RECIPE, REPORT = "manifest.json", "recipe.yaml", "report.html"
WEIGHTS, UNREGISTERED = "model.safetensors", "unregistered.safetensors"
#: The folders for other libraries, each named as its `save.format`.
EXPORTS = PRETRAINED, ADAPTER = "pretrained", "adapter"
CHECKPOINTS, LOGS, LAST = "checkpoints", "logs", "checkpoints/last.ckpt"
BEST = "checkpoints/best.ckpt"
SWEEP_CONFIG, SUMMARIES = "multirun.yaml", ("summary.csv", "summary.html")
OPTIMISED = "optimization_results.yaml"
DRY_MODES = ("plan", "inspect")

Kind = Literal["run", "sweep"]
# The name under which the command hands a recipe to Hydra.
_OUR_CONFIG = re.compile(rb"^ +config_name: recipe_[0-9a-f]{32}\s*$", re.MULTILINE)
_DRY_CONFIG = re.compile(rb"^mode: (plan|inspect)\s*$", re.MULTILINE)
_REPORT_LINK = re.compile(rb'<a href="([^"]*report\.html)"')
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
    # A journal names a folder, such as `pretrained`, before its files are known.
    there = (name for name in found.names if is_there(directory / name))
    found.names = {file for name in there for file in files_at(directory, name) or [name]}
    found.is_result |= any(map(_is_output, found.names))
    return found


def is_there(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_output(name: str) -> bool:
    is_checkpoint = any(part.endswith(".ckpt") for part in Path(name).parts)  # or a shard of one
    return is_checkpoint or name.endswith(".safetensors") or name.startswith((LOGS, *EXPORTS))


def _of_sweep(directory: Path) -> Contents:
    config = _our_config(directory / SWEEP_CONFIG)
    if not config:
        return Contents()
    return Contents({SWEEP_CONFIG, *SUMMARIES, OPTIMISED}, not _DRY_CONFIG.search(config))


def linked_reports(directory: Path, contents: Contents) -> set[str]:
    """The jobs' reports that a sweep's summary links to."""
    page = _read(directory / SUMMARIES[1]) if SUMMARIES[1] in contents.names else b""
    names = (os.fsdecode(unquote_to_bytes(link)) for link in _REPORT_LINK.findall(page))
    return set(filter(_is_inside, names))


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


def is_edited(directory: Path) -> bool:
    """Whether a run's recipe was written after its manifest, and so by someone else."""
    with suppress(OSError):
        return (directory / RECIPE).stat().st_mtime > (directory / MANIFEST).stat().st_mtime
    return False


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
    """`name`, or if it is a folder, the files in it. A link counts as a file."""
    path = directory / name
    if not is_folder(path):
        return [name]
    files = (file for file in path.rglob("*") if not is_folder(file))
    return [file.relative_to(directory).as_posix() for file in files]


def _our_config(file: Path) -> bytes:
    text = _read(file)
    return text if _OUR_CONFIG.search(text) else b""


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
