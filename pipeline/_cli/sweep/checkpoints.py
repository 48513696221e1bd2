"""A folder of its own for each job's ModelCheckpoints."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainprep._cli.sweep.ledger import Entry, Ledger


def separate_checkpoints(config: DictConfig, entry: Entry, ledger: Ledger) -> None:
    """Add the job's number to each `dirpath` that the sweep's jobs would share."""
    with suppress(OmegaConfBaseException):  # the job will say what is wrong
        for saver in _callbacks(OmegaConf.select(config, "trainer.callbacks")):
            if not isinstance(dirpath := saver.get("dirpath"), str):
                continue
            if ledger.claim_for(entry).name_of(dirpath) is not None:
                continue
            written: Any = OmegaConf.to_container(saver)
            # One that depends on other keys may be meant to tell the jobs apart.
            if "${" not in written["dirpath"] or not ledger.reserve(Path(dirpath), entry):
                saver.dirpath = f"{written['dirpath'].rstrip('/')}/{entry.number}"


def _callbacks(written: object) -> list[DictConfig]:
    """They may be written as one, as a list, or as a mapping by name."""
    if isinstance(written, DictConfig):
        written = [written] if "_target_" in written else list(written.values())
    if not isinstance(written, (list, ListConfig)):
        return []
    return [each for each in written if isinstance(each, DictConfig)]
