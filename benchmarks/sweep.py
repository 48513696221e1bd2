"""A sweep against a shell loop of single runs, and its memory and its resume over many jobs.

`python -m benchmarks.sweep JOBS LONG` runs it at another size than 24 and 200 jobs. Linux only.
"""

import csv
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks._harness import Row
from tests.helpers import readme_recipe

GAUGE = """\
import os, trainprep
from benchmarks.sweep import megabytes

class Gauge(trainprep.Stage):
    effect = "check"

    def plan(self, model, context):
        return {"metrics": {"job": megabytes(os.getpid()), "sweep": megabytes(os.getppid())}}
"""


def megabytes(pid: int) -> float:
    """The resident memory of a process."""
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def _seconds(folder: str, *overrides: str) -> float:
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    command = [sys.executable, "-m", "trainprep", "recipe.yaml", *overrides]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def _speed(folder: str, jobs: int) -> Row:
    _seconds(folder, "mode=plan")  # fills the file cache for both
    loop = sum(_seconds(folder, f"seed={seed}") for seed in range(jobs // 2))
    sweep = _seconds(folder, "-m", f"seed=range({jobs})")  # in the middle, so drift reaches both
    loop += sum(_seconds(folder, f"seed={seed}") for seed in range(jobs // 2, jobs))
    detail = f"{loop:.0f} s against {sweep:.1f} s"
    return Row(f"{jobs} ResNet-18 jobs: shell loop over sweep", loop / sweep, None, 5, detail)


def _long(jobs: int) -> list[str]:
    return ["-m", f"seed=range({jobs})", "+stages.gauge._target_=gauge.Gauge", "save.weights=false"]


def _resume(folder: str, jobs: int) -> Row:
    """Lightning's import stands for the start-up, which is never less."""

    def stamps() -> dict[Path, int]:
        return {file: file.stat().st_mtime_ns for file in Path(folder).glob("long/*/manifest.json")}

    before, resumes, starts = stamps(), [], []
    for _ in range(3):
        resumes.append(_seconds(folder, *_long(jobs), "--resume", "long"))
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import pytorch_lightning"], check=True)
        starts.append(time.perf_counter() - start)
    assert stamps() == before, "the resume ran a job"
    resume, start = min(resumes), min(starts)
    work = f"{jobs} finished jobs: a resume over `import pytorch_lightning`"
    return Row(work, resume / start, 2, None, f"{resume:.1f} s against {start:.1f} s")


def _memory(folder: str, jobs: int) -> Iterator[Row]:
    _seconds(folder, *_long(jobs), "hydra.sweep.dir=long")
    with Path(folder, "long", "summary.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    tenth = max(1, jobs // 10)
    for process in ("sweep", "job"):
        sizes = [float(row[f"gauge/{process}"]) for row in rows]
        early, late = map(statistics.median, (sizes[tenth : 2 * tenth], sizes[-tenth:]))
        work = f"{jobs} jobs: memory of the {process}'s process, last tenth over second"
        yield Row(work, late / early, 1.05, None, f"{late:.0f} MB against {early:.0f} MB")


def run(jobs: int = 24, long: int = 200) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.yaml").write_text(readme_recipe())
        Path(folder, "gauge.py").write_text(GAUGE)
        if jobs:
            yield _speed(folder, jobs)
        if long:
            yield from _memory(folder, long)
            yield _resume(folder, long)


if __name__ == "__main__":
    for row in run(*map(int, sys.argv[1:])):
        print(row, flush=True)
