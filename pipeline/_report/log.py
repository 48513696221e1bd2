"""Warnings for the Python logger `trainprep`, where no summary is printed."""

import logging
from collections.abc import Iterable
from typing import Any

from trainprep._run.advice import advice, with_new_fix
from trainprep._run.manifest import Record

_LOG = logging.getLogger("trainprep")
_SHOWN = 10


def warn(lines: Iterable[str], told: set[str]) -> None:
    """Log each line once. `told` holds those of earlier calls."""
    for line in lines:
        if line not in told:
            told.add(line)
            _LOG.warning("%s", line)


def finding_lines(record: Record) -> list[str]:
    """A stage's findings, but for those that its exception tells."""
    found, start = record["findings"], f"trainprep: stages.{record['name']}: "
    if record["status"] == "failed":
        found = [each for each in found if each.get("severity") != "error"]
    lines = [_line(each) for each in found[:_SHOWN]]
    if len(found) > _SHOWN:
        lines.append(f"{len(found) - _SHOWN} more findings are in the `manifest`.")
    return [start + line for line in (*lines, *map(advice, with_new_fix(found)))]


def _line(found: dict[str, Any]) -> str:
    where = f"{found['path']}: " if found.get("path") else ""
    return f"{where}{found.get('message')}"
