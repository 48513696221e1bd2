"""Running a job so that it can neither see its predecessors' state nor take its successors down.

A fork does both, returns all of the job's memory, and starts with the libraries imported.
"""

import atexit
import gc
import importlib
import importlib.util
import json
import logging
import os
import signal
import sys
import sysconfig
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any, NoReturn

import torch

from trainprep.core._random import isolated_rng

_PACKAGES = tuple(
    sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")
)
# Time for an interrupted job to write its files.
_GRACE_SECONDS = 20.0
Work = Callable[[], object]


def run_isolated(work: Work) -> str | None:
    """Call `work`. If it does not return, say what happened, as in "exited with status 3."."""
    if sys.platform == "linux":  # macOS's system libraries do not survive a fork
        status, report = _forked(work)
        _import_ahead(report.get("imported", []))
        if "failure" in report:
            failure: str | None = report["failure"]
            return failure
        if not report.get("unusable"):
            return _death(status)
    with _kept_settings():
        return _failure_of(work, (Exception, SystemExit))


def _failure_of(work: Work, caught: Any) -> str | None:
    try:
        work()
    except caught as error:
        if isinstance(error, KeyboardInterrupt):
            return None  # the job has recorded it
        return f"ended with {type(error).__name__}: {error}"
    return None


def _death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}, without an error."
    hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"


def _forked(work: Work) -> tuple[int, dict[str, Any]]:
    _flush()
    listening, lifeline = os.pipe()
    with tempfile.TemporaryFile("w+") as report, os.fdopen(lifeline, "w"):
        # OpenMP's threads do not come along, and a thread that has used them would wait for ever.
        with ThreadPoolExecutor(1) as fresh_thread:
            pid = fresh_thread.submit(_fork, work, report, listening, lifeline).result()
        os.close(listening)
        status = _wait(pid)
        report.seek(0)
        try:
            return status, json.load(report)
        except ValueError:
            return status, {}


def _fork(work: Work, report: IO[str], listening: int, lifeline: int) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about the thread that waits for us
        pid = os.fork()
    if pid == 0:
        os.close(lifeline)
        _child(work, report, listening)
    return pid


def _child(work: Work, report: IO[str], listening: int) -> NoReturn:
    try:
        threading.Thread(target=_end_with_parent, args=(listening,), daemon=True).start()
        gc.freeze()  # a collection would copy every page of the parent's objects
        atexit._clear()
        if callable(signal.getsignal(signal.SIGUSR2)):  # submitit's worker requeues, not we
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        known = set(sys.modules)
        outcome: dict[str, Any] = {"unusable": True}
        if _can_train():
            outcome = {"failure": _failure_of(work, BaseException)}
            outcome["imported"] = [name for name in list(sys.modules) if name not in known]
        json.dump(outcome, report)
        report.flush()
        atexit._run_exitfuncs()
        logging.shutdown()
        _flush()
    finally:
        os._exit(0)


def _can_train() -> bool:
    """A fork loses CUDA, and autograd's device threads, once the parent has started them.

    Some libraries do on import, and so may a program that calls the command in its own process.
    """
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
        torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        return False
    return True


def _end_with_parent(listening: int) -> None:
    os.read(listening, 1)  # nothing is written, so this returns when the other end is gone
    os._exit(1)


def _wait(pid: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except KeyboardInterrupt:
        # A terminal interrupts the job too. A second signal would break into its saving.
        if not _ends_within(pid, 2.0):
            os.kill(pid, signal.SIGINT)
            _ends_within(pid, _GRACE_SECONDS)
        raise


def _ends_within(pid: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if os.waitpid(pid, os.WNOHANG)[0]:
            return True
        time.sleep(0.02)
    return False


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def is_library(name: str) -> bool:
    """Whether a dotted name is trainprep's or an installed package's. It imports nothing."""
    top = name.partition(".")[0]
    spec = importlib.util.find_spec(top)
    return top == "trainprep" or bool(spec and str(spec.origin).startswith(_PACKAGES))


def _import_ahead(names: list[str]) -> None:
    """Import the library modules that a job needed, so that the next ones need not."""
    with warnings.catch_warnings(), isolated_rng():
        warnings.simplefilter("ignore")
        for name in names:
            with suppress(Exception):
                if name not in sys.modules and is_library(name):
                    importlib.import_module(name)


@contextmanager
def _kept_settings() -> Iterator[None]:
    """Without a fork, put back the process-wide settings that jobs are known to change."""
    environment, dtype, threads = (
        dict(os.environ),
        torch.get_default_dtype(),
        torch.get_num_threads(),
    )
    precision = torch.get_float32_matmul_precision()
    try:
        with isolated_rng(), torch.enable_grad():
            yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        gc.collect()
        torch.cuda.empty_cache()
