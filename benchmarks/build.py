"""Build and normal init of about 300M parameters, against what people write today."""

import gc
import multiprocessing
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

import trainprep
from benchmarks._harness import Row

STD = 0.02
MODELS = ("stacked_linear", "llama", "vit_large")


def stacked_linear(depth=72):
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(depth)))


def llama(depth=16):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=depth, vocab_size=32000, **sizes))


def vit_large(depth=24):
    import timm

    return timm.create_model("vit_large_patch16_224", depth=depth)


def ours(name, **options):
    rule = {"type": ["linear", "conv", "embedding"], "optional": True, "bias": 0}
    stages = {"init": {"rules": {"weights": {**rule, "scheme": "normal", "std": STD}}}}
    model = {"_target_": f"benchmarks.build.{name}", **options}
    return trainprep.prepare({"seed": 0, "model": model, "stages": stages}).model


def with_apply(name, **options):
    def initialise(layer):
        if isinstance(layer, (nn.Linear, nn.Conv2d, nn.Embedding)):
            nn.init.normal_(layer.weight, std=STD)
            if getattr(layer, "bias", None) is not None:
                nn.init.zeros_(layer.bias)

    return globals()[name](**options).apply(initialise)


def with_mmengine(name, **options):
    from mmengine.model import initialize

    model = globals()[name](**options)
    initialize(model, {"type": "Normal", "layer": ["Linear", "Conv2d", "Embedding"], "std": STD})
    return model


def timed(way, name, threads):
    torch.set_num_threads(threads)
    start = time.perf_counter()
    _model = way(name)  # freed after the clock stops
    return time.perf_counter() - start


def in_a_new_process(*arguments):
    """A model is built once per process, on fresh memory: a repeat would reuse the heap's pages."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(timed, arguments)


def speed(name, rounds=3):
    ways, threads = (ours, with_apply, with_mmengine), torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for way in ways:  # so that no timing includes an import
        way(name, depth=1)
    gc.collect()
    gc.freeze()
    times = [[in_a_new_process(way, name, threads) for way in ways] for _ in range(rounds)]
    torch.set_num_threads(threads)
    own, *peers = map(statistics.median, zip(*times, strict=True))
    for peer, seconds in zip(("constructor + apply", "mmengine"), peers, strict=True):
        detail = f"{own:.2f} s against {seconds:.2f} s"
        yield Row(f"{name}: times faster than {peer}", seconds / own, at_least=4, detail=detail)


def resident_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def print_memory(name):
    """Run in a new process, whose peak no earlier work has raised."""
    trainprep.prepare({"mode": "prep", "stages": {"init": {}}}, nn.Identity())
    if name != "stacked_linear":
        __import__("timm" if name == "vit_large" else "transformers.models.llama.modeling_llama")
    imports = resident_bytes("VmRSS")
    model = ours(name)
    print(resident_bytes("VmHWM") - imports, sum(p.nbytes for p in model.parameters()))


def memory(name):
    command = [sys.executable, "-m", "benchmarks.build", name]
    peak, weights = map(int, subprocess.check_output(command).split())
    detail = f"{peak >> 20} MiB above the imports, for {weights >> 20} MiB"
    yield Row(f"{name}: peak memory over the weights", peak / weights, at_most=1.1, detail=detail)


def run():
    for name in MODELS:
        yield from speed(name)
        if sys.platform == "linux":
            yield from memory(name)


if __name__ == "__main__":
    print_memory(sys.argv[1])
