"""Reading a table of a million rows against a quarter of it: time and memory for each byte."""

import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._harness import Row

#: Noise between two runs. A cost that grew with the square of the rows would give 4.
AT_MOST = 1.25
# A child starts with its parent's peak, so this process imports nothing large.
MEASURE = """
import resource, sys, time
from trainprep.data import table

def read(path):
    table(path, task="classification")
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return time.process_time(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)

before, after = map(read, sys.argv[1:])
print(after[0] - before[0], after[1] - before[1])
"""
WORDS = ["the", "film", "was", "dull,", "great", "and", '"long"', "but", "café"]


def texts(draw):
    return {"text": " ".join(draw.choices(WORDS, k=12)), "label": draw.choice(["bad", "good"])}


def numbers(draw):
    return {name: round(draw.random(), 4) for name in "abcdefgh"} | {"label": draw.randrange(10)}


def write(path, make, count):
    draw = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, make(draw))
            writer.writeheader()
            writer.writerows(make(draw) for _ in range(count))
        else:
            file.writelines(json.dumps(make(draw)) + "\n" for _ in range(count))
    return path


def measured(folder, make, suffix, count):
    """The CPU seconds, the growth of the peak memory, and the file's bytes."""
    first = write(Path(folder, f"first{suffix}"), make, 100)
    path = write(Path(folder, f"table{suffix}"), make, count)
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, first, path])
    return *map(float, printed.split()), path.stat().st_size


def run(rows=1_000_000):
    for make, suffix in ((texts, ".csv"), (numbers, ".csv"), (texts, ".jsonl")):
        with tempfile.TemporaryDirectory() as folder:
            small, large = (measured(folder, make, suffix, count) for count in (rows // 4, rows))
        seconds, memory, size = (each / other for each, other in zip(large, small, strict=True))
        name = f"{rows:,} rows, {make.__name__}{suffix}"
        detail = f"{large[0]:.1f} s for a file of {large[2] / 1e6:.0f} MB"
        yield Row(f"{name}: time's growth over the file's", seconds / size, AT_MOST, detail=detail)
        detail = f"{large[1] / 1e6:.0f} MB"
        yield Row(f"{name}: memory's growth over the file's", memory / size, AT_MOST, detail=detail)
