"""Files that appear whole or not at all."""

import ctypes
import errno
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from trainprep._compat.safetensors import os_error_number
from trainprep.core._errors import TrainprepError, problem
from trainprep.core._shard_names import ASIDE, is_shard_folder

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_SCRATCH = re.compile(r"\.[0-9a-f]{8}\.partial")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def unwritable(path: object, error: OSError | SafetensorError) -> TrainprepError:
    reason = getattr(error, "strerror", None) or error
    number = error.errno if isinstance(error, OSError) else os_error_number(error)
    advice = "Free some space, or choose" if number in _DISK_FULL else "Choose"
    hint = f"{advice} another folder, as with hydra.run.dir=..." if number else ""
    return TrainprepError(problem(str(path), f"could not be written: {reason}.", hint))


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turn the block's failure to write into a message about `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise unwritable(path, error) from error


def require_writable(folder: Path) -> None:
    """Raise the OSError that making the folder, and a file in it, would. It leaves nothing."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
        file.write(b"?")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a free name for a file or folder, which is removed after the block."""
    scratch = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with reporting(path):
            yield scratch
    finally:
        _remove(scratch)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch name for a file or a folder. It becomes `path` if the block succeeds."""
    with scratch_beside(path) as scratch:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            # A link's content is on the disk already, and may be read-only.
            if file.is_file() and not file.is_symlink() and file.stat().st_nlink == 1:
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        if os.path.lexists(path) and (scratch.is_dir() or is_shard_folder(path)):
            _exchange(scratch, path)
        else:
            scratch.replace(path)


def _exchange(new: Path, path: Path) -> None:
    """A rename replaces no folder. Where the system cannot swap two, the old one steps aside."""
    aside = path.with_name(path.name + ASIDE)
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if not swap or swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE):
        _remove(aside)
        path.rename(aside)
        try:
            new.rename(path)
        finally:
            aside.rename(new if os.path.lexists(path) else path)


def remove_leftovers(folder: Path) -> None:
    """Remove the scratch files of a run that was killed."""
    for path in folder.glob(".*.partial"):
        if _SCRATCH.fullmatch(path.name):
            _remove(path)


def _remove(scratch: Path) -> None:
    with suppress(OSError):
        if scratch.is_dir() and not scratch.is_symlink():
            shutil.rmtree(scratch)
        else:
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode("utf-8", "backslashreplace"))
