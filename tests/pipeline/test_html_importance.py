"""The report draws what the shrinking stages measured, and what they kept."""

import re

import torch
from torch import nn

import trainprep
from tests.helpers import record
from tests.pipeline.test_html import browser, show  # noqa: F401
from trainprep._report.html import render_report
from trainprep._report.importance import figures_of

STAGES = {
    "prune": {"remove": {"path": "1.*", "count": 2}},
    "narrow": {"rules": {"mlps": {"path": "1", "keep": 0.75}}},
    "sparsify": {"rules": {"all": {"type": "linear", "amount": 0.25}}},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 192), nn.Linear(192, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def shrunk():
    blocks = nn.Sequential(*(Block() for _ in range(5)))
    model = nn.Sequential(nn.Linear(8, 8), blocks, nn.Linear(8, 4))
    return trainprep.prepare({"stages": STAGES}, model, torch.randn(32, 8)).manifest


def test_the_bars_are_the_importances_and_the_lowest_are_dropped():
    manifest = shrunk()
    (blocks,) = figures_of(record(manifest, "prune"))
    groups = figures_of(record(manifest, "narrow"))
    assert [len(groups), len(blocks.bars)] == [3, 5]
    for figure, share in [(blocks, 3 / 5), *((group, 0.75) for group in groups)]:
        kept, dropped = ([b.height for b in figure.bars if b.kept == k] for k in (True, False))
        assert min(kept) >= max(dropped) and len(kept) == share * len(figure.bars)
    _, shares = figures_of(record(manifest, "sparsify"))
    assert [bar.height for bar in shares.bars] == [75] * 8


def test_the_page_shows_them_with_the_cost(show):  # noqa: F811
    page = show(render_report(shrunk(), ""))
    assert page.locator(".worth figure").count() == 1 + 3 + 2
    assert page.locator("#stage2 rect.dropped").count() == 2
    assert re.search(r"FLOPs: \S+ -> \S+ \(-2\d\.\d%\)", page.locator("#stage3").inner_text())
