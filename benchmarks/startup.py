"""The command's start: the packaged example against importing Lightning, and its first words."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks._harness import Row, median_seconds

EXAMPLE = ("-m", "trainprep")


def run(rounds=5):
    first_lines = []
    with tempfile.TemporaryDirectory() as folder:

        def work(*arguments, status=0):
            def once():
                start = time.perf_counter()
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                with subprocess.Popen([sys.executable, *arguments], cwd=folder, **pipes) as process:
                    process.stdout.readline()
                    if arguments == EXAMPLE:
                        first_lines.append(time.perf_counter() - start)
                    output = process.stdout.read()
                assert process.returncode == status, output

            return once

        imports, example, mistake = median_seconds(
            work("-c", "import pytorch_lightning"),
            work(*EXAMPLE),
            work(*EXAMPLE, "+stages.verify.typo=1", status=2),
            rounds=rounds,
        )
    detail = f"{example:.1f} s against {imports:.1f} s"
    yield Row("the example: time over importing Lightning", example / imports, 1.15, detail=detail)
    yield Row("the example: seconds to the first line", median(first_lines[1:]), 0.5)
    yield Row("an unknown key: seconds to the exit", mistake)
