"""A sparse model's training step against the dense one, and against torch.nn.utils.prune."""

import copy
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.utils import prune

import trainprep
from benchmarks._harness import Row, median_seconds
from benchmarks.verify import resnet50

RULE = {"type": ["linear", "conv"], "amount": 0.5, "optional": True}
RECIPE = {"stages": {"sparsify": {"rules": {"all": RULE}}}}


def llama() -> tuple[nn.Module, torch.Tensor]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1376}
    config = LlamaConfig(**sizes, num_hidden_layers=6, num_attention_heads=8)
    return LlamaForCausalLM(config), torch.randint(4096, (4, 128))


def small_batch() -> tuple[nn.Module, torch.Tensor]:
    """The worst case: the step is little more than passes over the weights."""
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))), torch.randn(8, 1024)


def with_torchs_masks(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            prune.custom_from_mask(
                layer, "weight", layer.weight.abs() > layer.weight.abs().median()
            )
    return model


def step(model: nn.Module, example: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def work() -> None:
        output = model(example)
        getattr(output, "logits", output).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return work


def run() -> Iterator[Row]:
    torch.set_num_threads(1)  # CPU time then resolves a few percent, also on a busy machine
    for name, make, rounds, bound in (
        ("Llama", llama, 15, 1.05),
        ("ResNet-50", resnet50, 7, 1.05),
        ("8 Linear on 8 rows", small_batch, 21, None),
    ):
        torch.manual_seed(0)
        dense, example = make()
        ours = trainprep.prepare(RECIPE, copy.deepcopy(dense)).model
        models = dense, ours, with_torchs_masks(copy.deepcopy(dense))
        steps = (step(model, example) for model in models)
        plain, sparse, torchs = median_seconds(*steps, rounds=rounds, clock=time.process_time)
        yield Row(f"{name}: a sparse step / dense", sparse / plain, bound, detail=f"{plain:.2f} s")
        yield Row(f"{name}: torch.nn.utils.prune / dense", torchs / plain)
