"""Keeping the result that a reused folder holds."""

import itertools
import shutil
from collections.abc import Collection
from pathlib import Path

from trainprep._storage.atomic import replacing
from trainprep._storage.contents import (
    Contents,
    Kind,
    contents_of,
    files_at,
    is_folder,
    is_there,
    journal_in,
    linked_reports,
)
from trainprep.core._errors import RecipeError

_EARLIER = "earlier"


def keep(directory: Path, kind: Kind, contents: Contents, appended: Collection[str]) -> str:
    """Repeat the files in a new subfolder, which appears whole or not at all, and name it.

    `earlier` gets the last saved model, and what it held moves on to `earlier-1`, `earlier-2`...
    The files are hard links where they can be, except for those that are still `appended` to.
    """
    target = directory / _EARLIER
    numbered = (directory / f"{_EARLIER}-{number}" for number in itertools.count(1))
    free = next(path for path in numbered if not is_there(path))
    if is_there(target) and not (contents.has_model and _is_ours(target, kind)):
        target = free
    journal = journal_in(directory, kind).name
    with replacing(target) as scratch:
        scratch.mkdir()
        for name in contents.names | linked_reports(directory, contents) | {journal}:
            if is_there(directory / name):
                _repeat(directory / name, scratch / name, link=name not in appended)
        if target.exists():
            target.rename(free)
    return target.name


def detach(directory: Path, name: str) -> None:
    """Replace each hard link at `name` by a copy, so that writing into it spares the kept file."""
    for file in (directory / each for each in files_at(directory, name)):
        if file.is_file() and not file.is_symlink() and file.stat().st_nlink > 1:
            with replacing(file) as scratch:
                shutil.copyfile(file, scratch)


def _is_ours(directory: Path, kind: Kind) -> bool:
    try:
        return bool(contents_of(directory, kind).names)
    except RecipeError:
        return False


def _repeat(source: Path, target: Path, link: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_folder(source):
        target.mkdir(exist_ok=True)
        return
    if link and not source.is_symlink():
        try:
            target.hardlink_to(source)
            return
        except OSError:  # another file system, or one without links
            pass
    shutil.copy2(source, target, follow_symlinks=False)
