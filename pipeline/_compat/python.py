"""The private names and stack frames of Python itself."""

import atexit
import logging
import multiprocessing.util
import traceback
from typing import Any

run_exit_handlers = atexit._run_exitfuncs


def forget_inherited_exit_handlers() -> None:
    """In a fork, keep only the standard library's handlers. The others clean up for the parent."""
    atexit._clear()
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def globals_along(error: BaseException) -> list[dict[str, Any]]:
    """The globals of each function that an error came through, the raising one's last."""
    return [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
