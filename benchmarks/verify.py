"""Verify against a plain forward, two other tools and a training step; its memory."""

import copy
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch
from torch import nn

import trainprep
from benchmarks._harness import Row, median_seconds

BATCHES = 3


def resnet50() -> tuple[nn.Module, torch.Tensor]:
    import torchvision

    return torchvision.models.resnet50(), torch.randn(8, 3, 224, 224)


def gpt2() -> tuple[nn.Module, torch.Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config()).train(), torch.randint(0, 50257, (4, 128))


def verify(model: nn.Module, example: torch.Tensor, **options: object) -> None:
    """The stage, through `prepare`."""
    spec = {"shape": list(example.shape)}
    if not example.is_floating_point():
        spec |= {"dtype": "int64", "high": 50257}
    inputs = {"x" if example.is_floating_point() else "input_ids": spec}
    trainprep.prepare({"seed": 0, "inputs": inputs, "stages": {"verify": options}}, model)


def training_step(model: nn.Module, example: torch.Tensor) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        loss_of(model(example)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def loss_of(output: torch.Tensor) -> torch.Tensor:
    logits = getattr(output, "logits", output).flatten(0, -2)
    return nn.functional.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1])


def forward(model: nn.Module, example: torch.Tensor) -> Callable[[], object]:
    return torch.no_grad()(lambda: model(example))


def with_debugger(model: nn.Module) -> nn.Module:
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)
    return model


def with_observers(model: nn.Module) -> nn.Module:
    from torch.ao.quantization import HistogramObserver

    def observe(module: nn.Module) -> None:
        observer = HistogramObserver()

        def hook(module: nn.Module, args: object, output: object) -> None:
            if isinstance(output, torch.Tensor):
                observer(output)

        if not list(module.children()):
            module.register_forward_hook(hook)

    return trainprep.apply(model, observe)


def speed(name: str, model: nn.Module, example: torch.Tensor) -> Iterator[Row]:
    plain, ours, debugger, observers = median_seconds(
        forward(model, example),
        lambda: verify(model, example, batches=BATCHES, backward=False),
        forward(with_debugger(copy.deepcopy(model)), example),
        forward(with_observers(copy.deepcopy(model)), example),
        rounds=3,
    )
    detail = f"{ours / BATCHES:.2f} s / {plain:.2f} s; the whole stage over {BATCHES} batches"
    yield Row(
        f"{name}: verify per batch / plain forward", ours / BATCHES / plain, 1.25, None, detail
    )
    yield Row(f"{name}: DebugUnderflowOverflow / plain forward", debugger / plain)
    yield Row(f"{name}: torch.ao HistogramObserver / plain forward", observers / plain)
    step, whole = median_seconds(
        training_step(copy.deepcopy(model), example), lambda: verify(model, example), rounds=3
    )
    detail = f"{whole:.2f} s / {step:.2f} s"
    yield Row(f"{name}: the whole default verify / a training step", whole / step, 5, None, detail)


def peaks(name: str) -> None:
    """Print the process's peak memory after 2 batches, then after 8."""
    import resource

    model, example = {"ResNet-50": resnet50, "GPT-2": gpt2}[name]()
    for batches in (2, 8):
        verify(model, example, batches=batches, backward=False)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def memory(name: str) -> Row:
    code = f"from benchmarks.verify import peaks; peaks({name!r})"
    few, many = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    detail = f"{many >> 10} MiB / {few >> 10} MiB"
    return Row(f"{name}: peak memory at 8 batches / at 2", many / few, 1.1, None, detail)


def run() -> Iterator[Row]:
    # First, since a child's peak starts from its parent's.
    yield from map(memory, ("ResNet-50", "GPT-2"))
    yield from speed("ResNet-50", *resnet50())
    yield from speed("GPT-2", *gpt2())
