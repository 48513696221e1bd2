"""Telling a run as it goes: each stage as it ends, and at the end all that has not been said."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from rich.text import Text

from trainprep._report import terminal
from trainprep._run.manifest import Manifest, Record


@dataclass
class Narrator:
    """Each rank has a copy, and hands it back with its report. Only one of them prints."""

    #: The names of the recipe's stages.
    names: list[str] = field(default_factory=list)
    mode: str = "prep"
    #: What runs the job again, for a fix to paste.
    command: list[str] | None = None
    #: By stage, its status and the lines below it, as far as they have been told.
    _told: dict[str, tuple[str, set[str]]] = field(default_factory=dict)
    _last: str | None = None

    def tell(self, record: Record, aloud: bool = True) -> None:
        """Print what is new in a stage's record. Later stages and a fit may add to one."""
        if self.mode == "inspect":
            return
        name, width = record["name"], max(map(len, [record["name"], *self.names]))
        head, *lines = terminal.stage_lines(record, width, planned=self.mode == "plan")
        lines += terminal.fix_lines(record["findings"], self.command)
        status, told = self._told.get(name, ("", set()))
        self._told[name] = record["status"], told | {text.plain for text in lines}
        new: list[Text] = [text for text in lines if text.plain not in told]
        if status != record["status"]:
            new.insert(0, head)
        elif new and (self._last != name or self.mode in ("fit", "test")):
            new.insert(0, terminal.line((name.ljust(width), "bold"), ("  continued", "dim")))
        if new:
            self._last = name
        if aloud:
            terminal.say(*new)

    def conclude(self, manifest: Manifest, directory: Path) -> None:
        for record in manifest["stages"]:
            self.tell(record)
        terminal.show_earlier(directory, manifest.get("folder", {}))
        if manifest["stages"] and self.mode != "inspect":
            terminal.say(*terminal.closing_lines(manifest, directory))
        if "error" in manifest:
            sys.stdout.flush()
            print(terminal.printable(manifest["error"]["message"]), file=sys.stderr)
