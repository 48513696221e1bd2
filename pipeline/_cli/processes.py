"""Running work in child processes: a sweep's job in one, a distributed job in one for each rank.

No child outlives the call that started it. An exception in the parent ends them, and each one
leaves by itself if the parent is killed. A KeyboardInterrupt is passed on to a lone child first.
"""

import atexit
import gc
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from trainprep._cli import collector
from trainprep._cli.signals import Termination, may_handle_sigterm
from trainprep._cli.streams import outlast_readers
from trainprep._compat.python import forget_inherited_exit_handlers, run_exit_handlers

Work = Callable[[], Any]
# For an interrupted child to write its files, and for the ranks of a finished job to exit.
_GRACE_SECONDS = 30.0


@dataclass
class Outcome:
    """How one child's work ended."""

    #: The child's place among those that were started together.
    index: int
    value: Any = None
    #: What happened if the work did not return, as in "exited with status 3, without an error."
    failure: str = ""
    #: When it was reported. A child that died has 0, as others may fail because of it.
    time: float = field(default_factory=time.time)
    #: The work was not begun, as the child is a fork in which torch cannot train.
    bad_fork: bool = False


def run_in_processes(
    work: Work,
    environments: Sequence[Mapping[str, str]],
    is_failure: Callable[[Any], bool] = lambda value: False,
    fork: bool = False,
) -> Outcome:
    """Call `work` in a child for each environment. Gives the first failure, or the first child's.

    A failure, which `is_failure` may also see in a returned value, ends the other children at once.
    With `fork`, a child starts with this process's imports where that is safe. Otherwise it is a
    new interpreter, which unpickles `work` once it has its environment.
    """
    fork = fork and sys.platform == "linux"  # macOS's system libraries do not survive a fork
    with ExitStack() as cleanup:
        children = [_Child(index, work, each, fork) for index, each in enumerate(environments)]
        for child in children:
            cleanup.callback(child.kill)
        # Ranks may be blocked in a collective with one that has gone, so none is waited for long.
        alone = len(children) == 1
        try:
            for child in children:
                child.start()
            while not (failures := _failures(children, is_failure)):
                if not (working := [child.pipe for child in children if child.outcome is None]):
                    break
                wait(working, 0.2)  # a dead child's own children may hold its pipe open
        except KeyboardInterrupt:
            if alone:
                children[0].interrupt()
            raise
        if not failures:
            for child in children:
                child.process.join(None if alone else _GRACE_SECONDS)
    outcome = failures[0] if failures else children[0].outcome
    assert outcome is not None
    return run_in_processes(work, environments, is_failure) if outcome.bad_fork else outcome


class _Child:
    """The parent's side of one process."""

    def __init__(self, index: int, work: Work, environment: Mapping[str, str], fork: bool) -> None:
        self.index, self._method = index, "fork" if fork else "spawn"
        self.outcome: Outcome | None = None
        self.pipe, self._far_end = multiprocessing.Pipe()
        arguments = (index, work if fork else pickle.dumps(work), dict(environment), self._far_end)
        self.process = multiprocessing.Process(target=_child_main, args=arguments)

    def start(self) -> None:
        # A context would not do: a new interpreter is also told the default, which joblib's workers
        # set to a method that it does not know.
        default = multiprocessing.get_start_method(allow_none=True)
        multiprocessing.set_start_method(self._method, force=True)
        try:
            # OpenMP's threads do not come along, and a thread that used them would wait for ever.
            with warnings.catch_warnings(), ThreadPoolExecutor(1) as fresh_thread:
                warnings.simplefilter("ignore", DeprecationWarning)  # about forking in a thread
                fresh_thread.submit(self.process.start).result()
        finally:
            multiprocessing.set_start_method(default, force=True)
            self._far_end.close()

    def poll(self) -> Outcome | None:
        status = self.process.exitcode  # before the pipe: a child reports, and then exits
        with suppress(EOFError, OSError):  # on Windows, even `poll` raises once the child has gone
            if self.outcome is None and self.pipe.poll():
                self.outcome = self.pipe.recv()
        if self.outcome is None and status is not None:
            self.outcome = Outcome(self.index, failure=_death(status), time=0)
        return self.outcome

    def interrupt(self) -> None:
        with suppress(OSError):
            self.pipe.send("interrupt")
        deadline = time.monotonic() + _GRACE_SECONDS
        while self.process.pid and self.process.is_alive() and time.monotonic() < deadline:
            # Repeated, as Python overlooks a signal that comes just before a blocking call.
            if sys.platform != "win32":  # there it would kill; the console tells the child itself
                os.kill(self.process.pid, signal.SIGINT)
            self.process.join(0.2)
            self.poll()  # a long report blocks its sender until it is read

    def kill(self) -> None:
        if self.process.pid:
            self.process.kill()  # a rank that is blocked in a collective runs no handler
            self.process.join()
        self.pipe.close()


def _failures(children: list[_Child], is_failure: Callable[[Any], bool]) -> list[Outcome]:
    ended = filter(None, [child.poll() for child in children])
    failed = (each for each in ended if each.bad_fork or each.failure or is_failure(each.value))
    return sorted(failed, key=lambda each: each.time)


def _death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}, without an error."
    hint = " The system may have run out of memory." if status == -9 else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"


def _child_main(
    index: int, work: Work | bytes, environment: dict[str, str], pipe: Connection
) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    forget_inherited_exit_handlers()
    outlast_readers()
    atexit.register(_end_own_children)
    multiprocessing.set_start_method(None, force=True)  # DataLoader workers start as in a run alone
    os.environ.clear()
    os.environ.update(environment)
    try:
        _take_one_interrupt(pipe)
        if isinstance(work, bytes):
            collector.slow_down()
            outcome = Outcome(index, pickle.loads(work)())
        else:
            outcome = Outcome(index, work()) if _set_up_fork() else Outcome(index, bad_fork=True)
    except BaseException as error:
        outcome = Outcome(index, failure=f"ended with {type(error).__name__}: {error}")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _flush()
    pipe.send(outcome)
    run_exit_handlers()
    _flush()
    os._exit(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _end_own_children()
    os._exit(1)


def end_with_parent(pid: int) -> None:
    """Have a launcher's worker leave when its parent is killed, if that is `pid`."""

    def watch() -> None:
        while os.getppid() == pid:
            time.sleep(0.2)
        os._exit(1)

    name = "trainprep: parent"
    if os.getppid() == pid and all(thread.name != name for thread in threading.enumerate()):
        threading.Thread(target=watch, name=name, daemon=True).start()


def _end_own_children() -> None:
    for process in multiprocessing.active_children():
        process.terminate()


def _take_one_interrupt(pipe: Connection) -> None:
    """Ctrl-C or SIGTERM may reach the whole group, and the parent passes it on as well.

    A second one would break into saving.
    """
    in_background = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    numbers = [signal.SIGINT, signal.SIGTERM] if may_handle_sigterm() else [signal.SIGINT]
    # SIG_IGN would not last: Lightning puts this handler back as it tears down.
    termination = Termination(echo_seconds=math.inf)

    def interrupt(number: int, frame: object) -> None:
        # In the background, only the parent's own request counts as Ctrl-C.
        if number == signal.SIGTERM or not in_background or pipe.poll():
            termination(number, frame)

    for number in numbers:
        signal.signal(number, interrupt)


def _set_up_fork() -> bool:
    """Whether torch can train here: not if the parent had started CUDA or autograd's threads."""
    import torch

    gc.freeze()  # a collection would copy every page of the parent's objects
    # submitit's worker requeues, not its job.
    if sys.platform != "win32" and callable(signal.getsignal(signal.SIGUSR2)):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    with suppress(OSError):  # multiprocessing has closed it, and `breakpoint()` needs it
        sys.stdin = os.fdopen(0, closefd=False)
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
        torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        return False
    return True
