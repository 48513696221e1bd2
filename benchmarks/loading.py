"""Loading 1 GB of weights with `build.weights`, against transformers' `from_pretrained`.

`from_pretrained` only maps the file, so both sides then touch every weight: they read it, as a
forward does, and then write to it, as an optimizer's step does.
"""

import gc
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaForCausalLM

import trainprep
from benchmarks._harness import Row
from benchmarks.build import llama, resident_bytes

DEPTH = 12


def ours(folder, depth):
    model = {"_target_": "benchmarks.build.llama", "depth": depth}
    build = {"weights": folder, "strict": True}
    return trainprep.prepare({"seed": 0, "model": model, "stages": {"build": build}}).model


def with_transformers(folder, depth):
    return LlamaForCausalLM.from_pretrained(folder)


def save(folder, depth):
    llama(depth).save_pretrained(folder)


def measured(way, folder, depth, threads):
    """The seconds until read and until written, the peak over the weights, and their sum."""
    torch.set_num_threads(threads)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    weights = list(way(folder, depth).parameters())
    total = sum(float(weight.detach().sum()) for weight in weights)
    read = time.perf_counter() - start
    for weight in weights:
        weight.detach().neg_()
    written, peak = time.perf_counter() - start, resident_bytes("VmHWM") - before
    return read, written, peak / sum(weight.nbytes for weight in weights), total


def in_a_new_process(work, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(work, arguments)


def run(depth=DEPTH, rounds=5):
    if sys.platform != "linux":
        return
    ways, threads = (ours, with_transformers), torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
        in_a_new_process(save, small, 1)
        in_a_new_process(save, folder, depth)
        for way in ways:  # so that no timing includes an import
            way(small, 1)
        gc.collect()
        gc.freeze()
        turns = [
            [in_a_new_process(measured, way, folder, depth, threads) for way in ways]
            for _ in range(rounds)
        ]
    torch.set_num_threads(threads)
    own, peer = (
        [*map(statistics.median, zip(*of_way, strict=True))] for of_way in zip(*turns, strict=True)
    )
    assert own[3] == peer[3], "the two models have other weights"
    for at, touch in enumerate(("read", "write")):
        work = f"load and {touch} every weight: time over from_pretrained's"
        detail = f"{own[at]:.2f} s against {peer[at]:.2f} s"
        yield Row(work, own[at] / peer[at], at_most=1, detail=detail)
    detail = f"from_pretrained: {peer[2]:.2f}"
    yield Row("peak memory over the weights", own[2], at_most=1.1, detail=detail)
