"""A folder of its own for each job's checkpoints, and going on from them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainprep._cli.sweep.ledger import Entry, Ledger
from trainprep._protocol.plain import escaped
from trainprep._storage.claim import Claim
from trainprep._storage.contents import CHECKPOINTS, LOGS, RECIPE, contents_of
from trainprep.core._shard_names import ASIDE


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
            if "${" not in written["dirpath"] or not _is_alone_in(dirpath, entry, ledger):
                saver.dirpath = f"{written['dirpath'].rstrip('/')}/{entry.number}"


def _is_alone_in(dirpath: str, entry: Entry, ledger: Ledger) -> bool:
    """In a resume, the job that had the folder first may not run again."""
    folder = Path(dirpath).expanduser()
    if ledger.resumes and any(folder.rglob("*.ckpt*")):
        then = stored_recipe(Path(entry.directory)) if entry.attempts else {}
        if dirpath not in _dirpaths(OmegaConf.create(then)):
            return False
    return ledger.reserve(folder, entry)


def stored_recipe(directory: Path) -> dict[str, Any]:
    """The one that a job wrote as it began, which has the seed that it drew."""
    file = directory / RECIPE
    stored: Any = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else {}
    return dict(stored)


def continue_fit(config: DictConfig, entry: Entry, claim: Claim) -> None:
    """Have the job resume in place, from the furthest checkpoint of its earlier attempts."""
    if not (then := OmegaConf.create(stored_recipe(claim.directory))):
        return
    names = contents_of(claim.directory, "run").names
    within = (each for name in names for each in (Path(name), *Path(name).parents))  # for shards
    files = {claim.directory / each for each in within if each.suffix == ".ckpt"}
    folders = [claim.directory / CHECKPOINTS]
    folders += (Path(each).expanduser().absolute() for each in _dirpaths(then))
    for folder in folders:
        files.update(folder.glob(f"*.ckpt{ASIDE}"))  # killed as it was replaced
        if not claim.name_of(folder):
            files.update(folder.rglob("*.ckpt"))
    steps = {file: _step_of(file, entry, claim) for file in files}
    if not (usable := [file for file in sorted(files) if steps[file] is not None]):
        return
    # Of one step's checkpoints, the last to be written knows of the others.
    last = max(usable, key=lambda file: (steps[file], "last" in file.name, file.stat().st_mtime))
    config.ckpt_path = escaped(str(last))
    with suppress(OmegaConfBaseException):
        config.seed = OmegaConf.select(then, "seed")  # one that was drawn would be drawn anew
    # Set already here, for the records of a job that is killed as it starts.
    claim.continued = (RECIPE, f"{LOGS}/", *(name for name in names if ".ckpt" in name))


def _step_of(file: Path, entry: Entry, claim: Claim) -> int | None:
    """None for a checkpoint that is another fit's, is incomplete, or has only the weights."""
    from trainprep._training.scores import SCORES
    from trainprep.core._torch_file import Unreadable, read_checkpoint

    with suppress(Unreadable, OSError):
        content = read_checkpoint(file)
        if isinstance(content, dict) and SCORES in content and "lr_schedulers" in content:
            is_own = claim.name_of(file) or content[SCORES]["lineage"] in entry.attempts
            return int(content["global_step"]) if is_own else None
    return None


def _dirpaths(recipe: DictConfig) -> list[str]:
    with suppress(OmegaConfBaseException):
        savers = _callbacks(OmegaConf.select(recipe, "trainer.callbacks"))
        return [dirpath for each in savers if isinstance(dirpath := each.get("dirpath"), str)]
    return []


def _callbacks(written: object) -> list[DictConfig]:
    """They may be written as one, as a list, or as a mapping by name."""
    if isinstance(written, DictConfig):
        written = [written] if "_target_" in written else list(written.values())
    if not isinstance(written, (list, ListConfig)):
        return []
    return [each for each in written if isinstance(each, DictConfig)]
