"""A multirun."""

from hydra._internal.hydra import Hydra

from trainprep._cli import FAILED, PASSED
from trainprep._cli.job import Job, exit_status


def run_sweep(hydra: Hydra, config_name: str, job: Job, overrides: list[str]) -> int:
    batches = hydra.multirun(config_name, job, overrides)
    statuses = [exit_status(done.return_value) for batch in batches for done in batch]
    return FAILED if any(statuses) else PASSED
