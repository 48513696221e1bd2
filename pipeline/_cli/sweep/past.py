"""The jobs that a sweep's folder holds from earlier launches."""

import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainprep._storage.contents import (
    MANIFEST,
    SWEEP_CONFIG,
    contents_of,
    journal_in,
    read_record,
)
from trainprep.core._errors import RecipeError, listing, problem


@dataclass
class PastJob:
    """What a job noted of itself in its journal, and so in its manifest."""

    directory: Path
    number: int
    key: str
    overrides: list[str]
    #: The claims of all of its attempts.
    attempts: list[str]
    #: It passed, or failed a check. After an error it may do better another time.
    is_finished: bool


def job_in(directory: Path) -> PastJob | None:
    journal = read_record(journal_in(directory, "run")).get("folder")
    manifest = read_record(directory / MANIFEST)
    folder = journal or manifest.get("folder", {})
    if "job" not in folder:
        return None
    has_ended = manifest.get("folder", {}).get("claim") == folder["claim"]
    noted = {name: folder["job"][name] for name in ("number", "key", "overrides", "attempts")}
    return PastJob(directory, **noted, is_finished=has_ended and manifest["status"] != "error")


def past_jobs(sweep: Path) -> list[PastJob]:
    """In the order of their numbers. A job whose manifest is damaged counts as missing."""
    jobs, is_release = [], False
    for root, folders, files in os.walk(sweep):
        directory = Path(root)
        is_run = MANIFEST in files or journal_in(directory, "run").name in files
        if is_run or (SWEEP_CONFIG in files and directory != sweep):
            folders.clear()
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        with suppress(RecipeError):
            if is_run and (job := job_in(directory)):
                jobs.append(job)
            elif MANIFEST in files:
                is_release |= "folder" not in read_record(directory / MANIFEST)
    if is_release and not jobs:
        text = f"{sweep} is from trainprep 0.1.0, whose jobs did not note their identity."
        hint = "Run the missing values as a new sweep, without --resume."
        raise RecipeError(problem("--resume", text, hint))
    return sorted(jobs, key=lambda job: job.number)


def require_sweep(directory: Path) -> None:
    if _is_sweep(directory):
        return
    inner = sorted(
        file.parent for at in ("*", "*/*") for file in directory.glob(f"{at}/{SWEEP_CONFIG}")
    )
    if outer := next((each for each in directory.absolute().parents if _is_sweep(each)), None):
        text, hint = "is inside a sweep.", f"Name the sweep's own folder: --resume {outer}"
    elif not directory.exists():
        text, hint = "does not exist.", f"To start a sweep there, write hydra.sweep.dir={directory}"
    elif (directory / MANIFEST).exists() or journal_in(directory, "run").exists():
        text, hint = "holds a single run.", f"To go on with its fit, write ckpt_path={directory}"
    elif inner:
        text, hint = "holds sweeps, but is none.", f"Name one: {listing(map(str, inner[::-1]))}"
    else:
        text, hint = "holds no sweep of trainprep's.", f"A sweep's folder has a {SWEEP_CONFIG}."
    raise RecipeError(problem("--resume", f"{directory} {text}", hint))


def _is_sweep(directory: Path) -> bool:
    return bool(contents_of(directory, "sweep").names)


def without_a_grid(directory: Path) -> RecipeError:
    """For a `--resume` in a command that is no sweep."""
    require_sweep(directory)
    words = ["-m"]
    with suppress(OSError):
        config: Any = OmegaConf.to_container(OmegaConf.load(directory / SWEEP_CONFIG))
        words += config["hydra"]["overrides"]["task"]
    text = "needs the sweep's command, which says what its jobs are."
    return RecipeError(problem("--resume", text, f"The last one had: {shlex.join(words)}"))
