"""The init stage against torch.nn.init, on 34M weights that are already in memory."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import trainprep
from benchmarks._harness import Row, median_seconds

PEERS = {
    "normal": partial(nn.init.normal_, std=0.02),
    "uniform": nn.init.uniform_,
    "trunc_normal": partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04),
    "orthogonal": nn.init.orthogonal_,
}


def by_hand(model: nn.Sequential, scheme: str) -> None:
    for layer in model:
        PEERS[scheme](layer.weight)


def run() -> Iterator[Row]:
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
    for scheme in PEERS:
        rules = {"all": {"scheme": scheme, "std": 0.02}}
        stage = partial(trainprep.prepare, {"stages": {"init": {"rules": rules}}}, model)
        ours, theirs = median_seconds(stage, partial(by_hand, model, scheme), rounds=3)
        detail = f"{ours:.2f} s against {theirs:.2f} s, {torch.get_num_threads()} threads"
        yield Row(f"init, {scheme}: times faster than torch.nn.init", theirs / ours, detail=detail)
