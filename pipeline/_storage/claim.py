"""A run's right to write in a folder. It replaces only files that trainprep wrote."""

import json
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trainprep._recipe.secrets import hidden
from trainprep._run.manifest import FORMAT
from trainprep._storage import earlier
from trainprep._storage.atomic import remove_leftovers, reporting, require_writable, write_text
from trainprep._storage.contents import (
    MANIFEST,
    SWEEP_CONFIG,
    Kind,
    contents_of,
    files_at,
    is_folder,
    is_there,
    journal_in,
    read_record,
)
from trainprep.core._errors import RecipeError, listing, problem

# The processes of a killed run take a moment to go.
_LOCK_WAIT_SECONDS = 1.0
# The last is for a job in its sweep's own folder. Jobs take the sweep's folder over in turn.
_LOCK, _TURN, _JOB_LOCK = ".trainprep.lock", ".trainprep-turn.lock", ".trainprep-job.lock"


@dataclass
class Claim:
    """One run's, job's or sweep's use of a folder.

    The folder's earlier result stays in place until the first write *takes the folder over*. So it
    can be the run's input, and a run that stops at a mistake has changed nothing. The claim's state
    is in the folder, where the ranks of a job, and the next run after a kill, find it.
    """

    directory: Path
    kind: Kind = "run"
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    #: The sweep's claim, for one of its jobs.
    sweep: "Claim | None" = None
    #: The recipe and Hydra's files, with their text. They are written as the folder is taken over.
    configs: dict[str, str] = field(default_factory=dict)
    #: Hydra's logs, to which each run in the folder adds.
    logs: list[str] = field(default_factory=list)
    #: The starts of the names of earlier files that this run goes on with, so that they stay.
    continued: tuple[str, ...] = ()
    #: Keep the earlier files even if they are no result, as the user may have edited one.
    keeps_all: bool = False
    #: The earlier result is not kept, as this one holds all of it.
    supersedes: bool = False
    #: What a sweep's job is known by. It stays with the job's files, also after a kill.
    job: dict[str, Any] | None = None
    #: The secrets that a file's name may hold, through a `dirpath`. Lists of files hide them.
    hides: dict[str, str] = field(default_factory=dict, repr=False)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out for the block. The system ends the lock of a killed process."""
        shared = self.sweep is not None and self.sweep.directory == self.directory
        file = self.directory / (_JOB_LOCK if shared else _LOCK)
        with ExitStack() as held:
            with reporting(self.directory):
                require_writable(self.directory)
                self.directory.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(_lock(file, _LOCK_WAIT_SECONDS))
                except Timeout:
                    text = "is in use by another run."
                    hint = f"Wait for that to end, or choose another folder with {self._key}=..."
                    raise RecipeError(problem(str(self.directory), text, hint)) from None
            yield

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless the run may write each of these files or folders."""
        ours = contents_of(self.directory, self.kind).names
        ours |= set(self.logs) if ours else set()
        there = (name for name in names if is_there(self.directory / name))
        files = (file for name in there for file in files_at(self.directory, name) or [name])
        if foreign := sorted(set(files) - ours):
            text = f"holds {listing(foreign)}, which trainprep did not write and would replace."
            hint = f"Choose another folder with {self._key}=..., or move that away."
            raise RecipeError(problem(str(self.directory), text, hint))

    def name_of(self, path: str | Path) -> str | None:
        """The path from the folder to `path`; None if that lies outside."""
        path = Path(path).expanduser().absolute()
        for inner in (path.parent.resolve() / path.name, path):  # a subfolder may be a link
            for outer in (self.directory.resolve(), self.directory):
                if inner.is_relative_to(outer) and ".." not in inner.relative_to(outer).parts:
                    return inner.relative_to(outer).as_posix()
        return None

    @property
    def has_begun(self) -> bool:
        """Whether this run has taken the folder over, and is still writing."""
        return self._is_own(self._journal())

    @property
    def has_ended(self) -> bool:
        """Whether the folder's manifest is this run's."""
        with suppress(RecipeError, OSError):
            return self._is_own(read_record(self.directory / MANIFEST))
        return False

    @property
    def guards_result(self) -> bool:
        """Whether the folder, or the sweep's, still holds an earlier result in its place."""
        if self.has_begun:
            return False
        in_sweep = self.sweep is not None and self.sweep.guards_result
        return in_sweep or contents_of(self.directory, self.kind).is_result

    def take_over(self) -> None:
        """Make room for this run's files, once. An earlier result goes to a subfolder."""
        if self.has_begun:
            return
        if self.sweep is not None:
            with reporting(self.sweep.directory), _lock(self.sweep.directory / _TURN, seconds=-1):
                self.sweep.take_over()
        with reporting(self.directory):
            self._remove_leftovers()
            old, kept = contents_of(self.directory, self.kind), None
            if (old.is_result and not self.supersedes) or (old.names and self.keeps_all):
                kept = earlier.keep(self.directory, self.kind, old, self.logs)
            names = old.names | set(self.logs) | set(self.configs)
            journal = {"claim": self.id, "earlier": kept, "written": sorted(names)}
            self._write_journal(journal | ({"job": self.job} if self.job else {}))
            self._remove(name for name in old.names if name not in self.logs)
        for name, text in self.configs.items():
            write_text(self.path_for(name), text)

    def path_for(self, name: str) -> Path:
        """Where to write a file or folder that is this run's from here on."""
        self.take_over()
        folder, path = self._journal()["folder"], self.directory / name
        if name not in folder["written"]:
            self.check([name])
            self._write_journal({**folder, "written": [*folder["written"], name]})
        with reporting(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def summary(self, *coming: str) -> dict[str, Any]:
        """The manifest's `folder`. It also lists the files that are `coming`."""
        for name in coming:
            self.path_for(name)
        folder = self._journal()["folder"]
        there = (name for name in folder["written"] if is_there(self.directory / name))
        files = {file for name in there for file in files_at(self.directory, name)}
        return {**folder, "written": self._hidden(sorted(files | set(coming)))}

    def end(self) -> None:
        """Drop the journal, once another file tells whose the folder's files are."""
        if (self.directory / (MANIFEST if self.kind == "run" else SWEEP_CONFIG)).exists():
            if self.kind == "run" and self.has_begun:
                self._remove_leftovers()  # of a rank that was ended as it wrote
            journal_in(self.directory, self.kind).unlink(missing_ok=True)

    def _remove_leftovers(self) -> None:
        begun = self._journal().get("folder", {}).get("written", [])
        for folder in {Path(), *(Path(name).parent for name in begun)}:
            remove_leftovers(self.directory / folder)

    @property
    def _key(self) -> str:
        return "hydra.run.dir" if self.kind == "run" and self.sweep is None else "hydra.sweep.dir"

    def _is_own(self, record: dict[str, Any]) -> bool:
        return bool(record.get("folder", {}).get("claim") == self.id)

    def _journal(self) -> dict[str, Any]:
        return read_record(journal_in(self.directory, self.kind))

    def _hidden(self, names: list[str]) -> list[str]:
        return [hidden(name, self.hides, reversible=True) for name in names]

    def _write_journal(self, folder: dict[str, Any]) -> None:
        folder = {**folder, "written": self._hidden(folder["written"])}
        text = json.dumps({"format": FORMAT, "folder": folder})
        write_text(journal_in(self.directory, self.kind), text)

    def _remove(self, names: Iterable[str]) -> None:
        # The manifest goes first, so that it never describes files that are gone.
        names = sorted(names, key=lambda name: name != MANIFEST)
        for name in names:
            if name.startswith(self.continued):
                continue
            if is_folder(path := self.directory / name):
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        folders = {folder for name in names for folder in Path(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds other files
                (self.directory / folder).rmdir()


@contextmanager
def _lock(file: Path, seconds: float) -> Iterator[None]:
    with FileLock(file, timeout=seconds):
        try:
            yield
        finally:
            # filelock starts again if the file that it has locked is gone. Older versions also
            # remove the file as they release it, which by then may be the next holder's.
            with suppress(OSError):
                file.unlink()
