"""Telling the host project what a run found."""

from typing import Any

from trainprep._report import log
from trainprep._run.manifest import Manifest, Record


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
        log.warn([*log.finding_lines(record), *_unchecked(record)], told)


def _unchecked(record: Record) -> list[str]:
    """No summary is printed here, and a user would take it that their step's loss was checked."""
    details = record["details"] if record.get("kind") == "verify" else {}
    if not details.get("unchecked") or "loss" in record["metrics"]:
        return []
    hint = "Verify does not run your training_step: give the callbacks `loss=`, or the recipe a "
    hint += "`task`, or list these checks in `ignore`."
    return [f"trainprep: stages.{record['name']}: {details['unchecked']}. {hint}"]
