"""What many tests share."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.warm import Fork

ROOT = Path(__file__).parent.parent
STARTUP = ROOT / "tests/startup"
PYTHONPATH = os.pathsep.join(map(str, (ROOT, STARTUP)))
# Neither macOS's system libraries nor CUDA survive a fork.
_CAN_FORK = sys.platform == "linux" and not torch.cuda.device_count()


def readme_recipe():
    """The README's first recipe, as text."""
    return (ROOT / "README.md").read_text(encoding="utf-8").split("```yaml\n")[1].split("```")[0]


@contextmanager
def started(*args, cwd, env=None, fresh=False, interpreter=sys.executable):
    """Start Python in a new process that can import `tests`, and end it after the block.

    The process begins with torch, Lightning and Hydra imported. Pass `fresh` to test what gets
    imported, or with an `env` that the interpreter or a library reads as it starts. After the
    block, the process has its output as text in `stdout` and `stderr`.
    """
    env = {**os.environ, "PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1", **(env or {})}
    args = list(map(str, args))
    with tempfile.NamedTemporaryFile("a+") as out, tempfile.NamedTemporaryFile("a+") as err:
        if _CAN_FORK and not fresh and args[0] in ("-c", "-m"):
            process = Fork(interpreter, args, Path(cwd).resolve(), env, out.name, err.name)
        else:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            process = subprocess.Popen([interpreter, *args], cwd=cwd, env=env, **streams)
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            process.stdout, process.stderr = (Path(file.name).read_text() for file in (out, err))


def python(*args, timeout=600, **options):
    """Run Python to its end, with the options of `started`."""
    with started(*args, **options) as process:
        process.wait(timeout)
    return subprocess.CompletedProcess(args, process.returncode, process.stdout, process.stderr)


def command(*args, cwd, **options):
    """Run the `trainprep` command in a new process."""
    return python("-m", "trainprep", *args, cwd=cwd, **options)


def record(manifest, name):
    return next(stage for stage in manifest["stages"] if stage["name"] == name)


def findings(manifest, severity=None):
    found = [each for stage in manifest["stages"] for each in stage["findings"]]
    return [each for each in found if severity in (None, each["severity"])]
