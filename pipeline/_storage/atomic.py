"""Files that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from trainprep._compat.safetensors import os_error_number
from trainprep.core._errors import TrainprepError, problem

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch name for a file or folder, which becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        if scratch.is_dir() and path.exists():  # a folder cannot be renamed over another
            old = path.rename(scratch.with_suffix(".old"))
            scratch.rename(path)
            scratch = old
        else:
            scratch.replace(path)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        number = error.errno if isinstance(error, OSError) else os_error_number(error)
        advice = "Free some space, or choose" if number in _DISK_FULL else "Choose"
        hint = f"{advice} another folder with hydra.run.dir=..." if number else ""
        text = f"could not be written: {reason}."
        raise TrainprepError(problem(str(path), text, hint)) from error
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode("utf-8", "backslashreplace"))
