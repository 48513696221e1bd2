"""What the processes of one sweep tell each other."""

import hashlib
import math
import os
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from trainprep._recipe.objective import Objective
from trainprep._report.sweep import full_name, metrics_of, read_manifest
from trainprep._storage.atomic import reporting, write_text
from trainprep._storage.claim import Claim
from trainprep.core._errors import RecipeError, problem


class Entry(BaseModel):
    """What the summary needs to know of a job besides its manifest."""

    number: int
    directory: str
    overrides: list[str]
    objective: Objective | None = None
    mode: str = "prep"
    ended: bool = False
    #: What the job is known by; empty if it never started.
    key: str = ""
    #: The claims of its earlier attempts, in a resume.
    attempts: list[str] = []

    def score(self) -> float | None:
        """What the job returns to the sweeper. Without a finite metric, that is the worst value."""
        if self.objective is None:
            return None
        manifest = read_manifest(Path(self.directory))
        metrics = metrics_of(manifest)
        value = metrics.get(full_name(self.objective.metric, list(metrics)) or "", math.nan)
        if manifest["status"] == "passed" and math.isfinite(value):
            return float(value)
        return math.inf if self.objective.direction == "min" else -math.inf


@dataclass
class Ledger:
    """A file for each job of one launch. A launcher's workers share nothing else with it."""

    #: On the sweep's folder, once Hydra has named that.
    claim: Claim | None = None
    #: False on the further ranks or nodes that run the same command.
    is_writer: bool = True
    resumes: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    pid: int = field(default_factory=os.getpid)

    @property
    def folder(self) -> Path:
        assert self.claim is not None
        return self.claim.directory / f".jobs-{self.id}"

    def write(self, entry: Entry) -> None:
        with reporting(self.folder):
            self._notes.mkdir(parents=True, exist_ok=True)
        write_text(self._notes / f"{entry.number}.json", entry.model_dump_json())

    def end(self, entry: Entry) -> Entry:
        """Note that the job has ended. The summary must not take another's manifest for its own."""
        records = self.claim_for(entry)
        records = records if records.has_ended else self.aside(entry)
        entry = entry.model_copy(update={"ended": True, "directory": str(records.directory)})
        self.write(entry)
        with reporting(self.folder):
            (self._notes / f"{entry.number}.ended").touch()
        return entry

    def count_ended(self) -> int:
        with suppress(OSError):
            return sum(name.endswith(".ended") for name in os.listdir(self._notes))  # noqa: PTH208
        return 0

    def entries(self) -> list[Entry]:
        files = self._notes.glob("[0-9]*.json")
        entries = (Entry.model_validate_json(file.read_bytes()) for file in files)
        return sorted(entries, key=lambda entry: entry.number)

    def claim_for(self, entry: Entry) -> Claim:
        claim = Claim(Path(entry.directory), id=f"{self.id}-{entry.number}", sweep=self.claim)
        if entry.key:
            claim.job = entry.model_dump(include={"number", "key", "overrides"})
            claim.job["attempts"] = [*entry.attempts, claim.id]
        return claim

    def aside(self, entry: Entry) -> Claim:
        """The place for the records of a job that may not write them in its own folder."""
        return Claim(self.folder / str(entry.number))

    def reserve(self, path: Path, entry: Entry) -> bool:
        """Whether this job is the first to ask for the path."""
        digest = hashlib.blake2b(os.fsencode(path.resolve()), digest_size=16).hexdigest()
        note = self._notes / digest
        with reporting(self.folder):
            try:
                note.mkdir()
            except FileExistsError:
                return (note / str(entry.number)).exists()
            (note / str(entry.number)).touch()
        return True

    def require_own(self, entry: Entry) -> None:
        if not self.reserve(Path(entry.directory), entry):
            text = f"gives several jobs the folder {entry.directory}."
            raise RecipeError(problem("hydra.sweep.subdir", text, "Add ${hydra.job.num} to it."))

    def close(self, keep_records: bool) -> None:
        shutil.rmtree(self._notes if keep_records else self.folder, ignore_errors=True)
        with suppress(OSError):  # it holds records that the summary links to
            self.folder.rmdir()

    @property
    def _notes(self) -> Path:
        return self.folder / "notes"
