"""The one way in which the command runs work in other processes."""

import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from tests.helpers import python, started
from trainprep._cli.processes import run_in_processes

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks, and has /proc")

# With a device, even a fake one, a backward starts threads that no fork can use.
SPOIL_FORKS = """
import torch
with torch._subclasses.FakeTensorMode():
    torch.ones(2, requires_grad=True).sum().backward()
"""
HEAD = """
import atexit, multiprocessing, os, signal, sys, time, torch
from pathlib import Path
from trainprep._cli.processes import run_in_processes

def forked(work):
    return run_in_processes(work, [os.environ], fork=True)
"""


def check(script, folder):
    done = python("-c", HEAD + script, cwd=folder, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def in_new_interpreters(expression, *environments, **options):
    """Evaluate an expression in children that need not import this module, nor torch."""
    work = partial(eval, expression.replace("os.", "__import__('os')."))
    return run_in_processes(work, [{**os.environ, **each} for each in environments], **options)


def test_each_child_has_its_environment_and_the_first_gives_the_value():
    outcome = in_new_interpreters("os.environ['N']", {"N": "a"}, {"N": "b"})
    assert (outcome.index, outcome.value, outcome.failure) == (0, "a", "")


@pytest.mark.parametrize(
    ("ending", "value", "failure"),
    [
        ("'bad'", "bad", ""),
        ("1 / 0", None, "ended with ZeroDivisionError: division by zero"),
        ("__import__('sys').exit(4)", None, "ended with SystemExit: 4"),
        ("os._exit(7)", None, "exited with status 7, without an error."),
    ],
)
def test_one_failure_ends_the_other_children(ending, value, failure):
    before = multiprocessing.active_children()
    work = f"{ending} if os.environ['N'] == '1' else __import__('time').sleep(3600)"
    outcome = in_new_interpreters(work, {"N": "0"}, {"N": "1"}, is_failure=lambda v: v == "bad")
    assert (outcome.index, outcome.value, outcome.failure) == (1, value, failure)
    assert multiprocessing.active_children() == before


@on_linux
def test_a_child_can_use_what_its_parent_has_used(tmp_path):
    script = f"""
def threads():
    return os.getpid(), torch.ones(1 << 20).exp().sum().item()

torch.set_num_threads(2)
parent, total = threads()
child, childs_total = forked(threads).value
assert child != parent and childs_total == total
{SPOIL_FORKS}
import functools
assert forked(functools.partial(eval, "'torch' in __import__('sys').modules")).value is False
"""
    check(script, tmp_path)


@on_linux
def test_a_fork_runs_its_own_exit_handlers_and_not_its_parents(tmp_path):
    script = """
atexit.register(print, "parent")
forked(lambda: atexit.register(print, "child") and None)
"""
    assert check(script, tmp_path).split() == ["child", "parent"]


def test_a_joblib_worker_can_start_a_new_interpreter(tmp_path):
    script = """
import joblib
call = joblib.delayed(run_in_processes)(os.getcwd, [dict(os.environ)])
assert joblib.Parallel(2)([call])[0].value == os.getcwd()
"""
    check(script, tmp_path)


WAITING = """
def work():
    helper = multiprocessing.Process(target=time.sleep, args=(3600,))
    helper.start()
    handler = signal.getsignal(signal.SIGINT)
    try:
        Path("pids.part").write_text(f"{os.getpid()} {helper.pid}")
        os.rename("pids.part", "pids")
        time.sleep(3600)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, handler)  # as Lightning's teardown does
        os.kill(os.getpid(), signal.SIGINT)  # as the terminal's, after the parent's
        time.sleep(0.1)
        Path("saved").touch()

signal.signal(signal.SIGINT, signal.%s)
signal.signal(signal.SIGUSR1, signal.default_int_handler)
forked(work)
"""


@on_linux
@pytest.mark.parametrize(
    ("handler", "sent"),
    [
        ("default_int_handler", signal.SIGINT),
        ("SIG_IGN", signal.SIGUSR1),
        ("default_int_handler", signal.SIGKILL),
    ],
)
def test_no_process_outlives_the_parent_and_an_interrupted_one_saves(tmp_path, handler, sent):
    with started("-c", HEAD + WAITING % handler, cwd=tmp_path) as parent:
        eventually((tmp_path / "pids").exists)
        parent.send_signal(sent)
        parent.wait(120)
    eventually(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))
    assert (tmp_path / "saved").exists() == (sent != signal.SIGKILL)
