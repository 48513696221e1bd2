"""stdout and stderr of a run, which is worth more than what it prints."""

import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def outlast_readers() -> None:
    """From here on, drop what cannot be written, as after `| head` or on a terminal that is gone.

    It is done below the buffer, for all who print: text that stayed in there would fail every
    later flush, such as the one before a DataLoader starts its workers.
    """
    for stream in (sys.stdout, sys.stderr):
        buffer = getattr(stream, "buffer", None)
        if isinstance(file := getattr(buffer, "raw", buffer), io.FileIO):
            vars(file)["write"] = partial(_write_or_drop, partial(io.FileIO.write, file))


def _write_or_drop(write: Callable[[Any], int], data: bytes) -> int:
    try:
        return write(data)
    except OSError:
        return len(data)
