"""`select` against torch's own traversal."""

from collections.abc import Iterator

from torch import nn

import trainprep
from benchmarks._harness import Row, median_seconds

SELECTORS = {
    "type": {"type": "linear"},
    "type and path": {"type": "linear", "path": "*.1*", "exclude": "0"},
    "param": {"type": "linear", "param": "bias"},
}


def stack(modules: int) -> nn.Module:
    def block() -> nn.Module:
        return nn.Sequential(nn.Linear(1, 1), nn.LayerNorm(1), nn.ReLU())

    groups = (nn.Sequential(*(block() for _ in range(25))) for _ in range(modules // 100))
    return nn.Sequential(*groups)


def run() -> Iterator[Row]:
    small, large = stack(10_000), stack(100_000)
    for name, selector in SELECTORS.items():
        peer, ours, tenth = median_seconds(
            lambda: (list(large.named_modules()), list(large.named_parameters())),
            lambda selector=selector: trainprep.select(large, **selector),
            lambda selector=selector: trainprep.select(small, **selector),
            rounds=7,
        )
        work = f"select by {name}, 100,000 modules / named_* of torch"
        yield Row(work, ours / peer, at_most=2, detail=f"{ours:.3f} s / {peer:.3f} s")
        yield Row("  time per module at 100,000 / at 10,000", ours / tenth / 10, at_most=1.5)
