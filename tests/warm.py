"""A server that imports the heavy libraries once, and forks a Python process for each request.

It imports nothing of trainprep and computes nothing, so a fork has no threads or state to inherit.
multiprocessing's forkserver would not do: there is one for each program, its children count as
multiprocessing's own, and they skip the interpreter's exit. The code under test may need all three.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import os
import runpy
import signal
import subprocess
import sys
import types
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

LIBRARIES = ("torch", "torch._dynamo", "pytorch_lightning", "hydra", "pydantic.main", "jinja2")
# What one test sets must not reach the next through the libraries' imports.
_ENVIRONMENT = dict(os.environ)
# A server attends one process at a time, and keeps the settings that it started with.
_idle_servers = {}


class Fork:
    """`python -c ...` or `python -m ...`, with Popen's methods."""

    def __init__(self, interpreter, args, cwd, env, stdout, stderr):
        self.args, self.returncode = args, None
        settings = {name: env[name] for name in ("PYTHONPATH", "OMP_NUM_THREADS")}
        self._idle = _idle_servers.setdefault((interpreter, *settings.values()), [])
        self._server = self._idle.pop() if self._idle else _new_server(interpreter, settings)
        self._server.send((args, cwd, env, stdout, stderr))
        self.pid = self._server.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._server.poll(timeout):
            self.returncode = self._server.recv()
            self._idle.append(self._server)
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _new_server(interpreter, settings):
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [interpreter, __file__, str(theirs.fileno())],
            env=_ENVIRONMENT | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(process.wait)
    atexit.register(process.kill)
    return ours


def _serve(descriptor):
    """Answer each request with a process id, then with its exit status. Only a fork returns."""
    del sys.path[0]
    gc.disable()
    libraries, at_start = {}, set(sys.modules)
    atexit.register(_abandon, libraries)  # before the libraries' handlers, so it runs after them
    for name in LIBRARIES:
        importlib.import_module(name)
    libraries.update({name: sys.modules[name] for name in sys.modules.keys() - at_start})
    inspect.getmodule(inspect.currentframe())  # fills a table of all modules, which pydantic needs
    gc.freeze()  # a collection would copy every page of the server's objects
    gc.enable()
    with Connection(descriptor) as client:
        try:
            while True:
                request = client.recv()
                if (pid := os.fork()) == 0:
                    break
                client.send(pid)
                client.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        except (EOFError, ConnectionError, KeyboardInterrupt):
            os._exit(0)
    _become(*request)


def _abandon(modules):
    """Keep the exit from taking these apart, which copies their pages. All else ends as usual."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))
    for name in modules:
        sys.modules.pop(name, None)


def _become(args, cwd, env, stdout, stderr):
    for descriptor, path in enumerate((stdout, stderr), start=1):
        opened = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # Each new interpreter has seeds of its own.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    option, target, *rest = args
    sys.argv = [option, *rest]
    if option == "-m":
        sys.path.insert(0, str(cwd))
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(target, "<string>", "exec"), vars(main))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
