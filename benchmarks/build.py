"""Build and normal init of about 300M parameters, against what people write today."""

import subprocess
import sys
from pathlib import Path

from torch import nn

import trainprep
from benchmarks._harness import Row, median_seconds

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


def speed(name, rounds=3):
    ways = (ours, with_apply, with_mmengine)
    for way in ways:  # so that no timing includes an import
        way(name, depth=1)
    works = [lambda way=way: way(name) for way in ways]
    own, *peers = median_seconds(*works, rounds=rounds, warmup=0)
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
