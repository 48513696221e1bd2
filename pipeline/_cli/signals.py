"""SIGTERM, which ends the command as Ctrl-C does."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Termination:
    """A handler that raises KeyboardInterrupt in the process that made it.

    One request may arrive several times: sent to the process, and to its whole group. So a signal
    within `echo_seconds` of the last is dropped.
    """

    def __init__(self, echo_seconds: float = 5.0) -> None:
        self._pid, self._echo_seconds, self._deaf_until = os.getpid(), echo_seconds, -math.inf

    def __call__(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # a fork that the user's code made
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, default)
            signal.raise_signal(number)
        elif time.monotonic() > self._deaf_until:
            self._deaf_until = time.monotonic() + self._echo_seconds
            for each, handler in _overlooking_workers().items():
                signal.signal(each, handler)
            raise KeyboardInterrupt


def _overlooking_workers() -> dict[signal.Signals, Any]:
    """A group's SIGTERM also kills DataLoader workers. torch would raise for that at any line."""
    if sys.platform == "win32" or not callable(signal.getsignal(signal.SIGCHLD)):
        return {}
    return {signal.SIGCHLD: signal.SIG_DFL}


def may_handle_sigterm() -> bool:
    """Not where a host has its own plan for it, as submitit has for a job that is preempted."""
    handler = signal.getsignal(signal.SIGTERM)
    return handler == signal.SIG_DFL or isinstance(handler, Termination)


@contextmanager
def interruptible() -> Iterator[None]:
    """In the block, SIGTERM raises KeyboardInterrupt."""
    with _handling({signal.SIGTERM: Termination()} if may_handle_sigterm() else {}):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM take effect only after the block."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)

    with _handling({signal.SIGINT: note, signal.SIGTERM: note, **_overlooking_workers()}):
        yield
    for number in received:
        signal.raise_signal(number)


@contextmanager
def _handling(handlers: dict[signal.Signals, Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def is_interrupt(error: BaseException | None) -> bool:
    """Whether an interrupt led to the error. Lightning, for one, answers it with SystemExit."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def interruption() -> KeyboardInterrupt:
    """The error that a manifest records."""
    return KeyboardInterrupt("The run was interrupted.")
