"""What many tests share."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*args, cwd, env=None, timeout=600):
    """Run Python in a new process that can import `tests`."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **(env or {})}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )


def command(*args, cwd, **options):
    """Run the `trainprep` command in a new process."""
    return python("-m", "trainprep", *args, cwd=cwd, **options)


def record(manifest, name):
    return next(stage for stage in manifest["stages"] if stage["name"] == name)


def findings(manifest, severity=None):
    found = [each for stage in manifest["stages"] for each in stage["findings"]]
    return [each for each in found if severity in (None, each["severity"])]
