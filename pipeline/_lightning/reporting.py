"""Telling the host project what a run found."""

import logging
from typing import Any

from trainprep._run.advice import advice, with_new_fix
from trainprep._run.manifest import Manifest, Record

_LOG = logging.getLogger("trainprep")
_SHOWN = 10


def log_metrics(trainer: Any, records: list[Record], step: int) -> None:
    """Send each stage's metrics to the Trainer's loggers, as `stage/metric`."""
    metrics = {
        f"{record['name']}/{name}": float(value)
        for record in records
        for name, value in record["metrics"].items()
        if isinstance(value, (int, float)) or value in ("inf", "-inf", "nan")
    }
    for logger in trainer.loggers if metrics else ():
        logger.log_metrics(metrics, step=step)


def log_findings(manifest: Manifest, told: set[str]) -> None:
    """Log what no exception tells, each message once. `told` holds those of earlier calls."""
    for record in manifest["stages"]:
        found = record["findings"]
        if record["status"] == "failed":
            found = [each for each in found if each.get("severity") != "error"]
        lines = [_line(record, each) for each in found[:_SHOWN]]
        if len(found) > _SHOWN:
            more = f"{len(found) - _SHOWN} more findings are in the callback's `manifest`."
            lines.append(f"trainprep: stages.{record['name']}: {more}")
        lines += [f"trainprep: stages.{record['name']}: {advice(f)}" for f in with_new_fix(found)]
        lines += _unchecked(record)
        for line in lines:
            if line not in told:
                told.add(line)
                _LOG.warning("%s", line)


def _unchecked(record: Record) -> list[str]:
    """No summary is printed here, and a user would take it that their step's loss was checked."""
    details = record["details"] if record.get("kind") == "verify" else {}
    if not details.get("unchecked") or "loss" in record["metrics"]:
        return []
    hint = "Verify does not run your training_step: give the callbacks `loss=`, or the recipe a "
    hint += "`task`, or list these checks in `ignore`."
    return [f"trainprep: stages.{record['name']}: {details['unchecked']}. {hint}"]


def _line(record: Record, found: dict[str, Any]) -> str:
    where = f"{found['path']}: " if found.get("path") else ""
    return f"trainprep: stages.{record['name']}: {where}{found.get('message')}"
