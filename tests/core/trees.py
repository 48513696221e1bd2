"""One tiny tree for the traversal tests, and a strategy for random ones."""

import torch
from hypothesis import strategies as st
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, groups=4)
        self.bn = nn.BatchNorm2d(4)
        self.act = nn.ReLU()


class Tiny(nn.Module):
    """A stem, two blocks, and a head that is tied to an embedding."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(4))
        self.stem = nn.Conv2d(1, 4, 3)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.up = nn.ConvTranspose2d(4, 4, 2)
        self.embed = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight


def holder(**members):
    module = nn.Module()
    for name, value in members.items():
        setattr(module, name, value)
    return module


def paths(nodes):
    return [node.path for node in nodes]


@st.composite
def models(draw):
    """Random graphs without cycles, in which modules and weights may be shared."""
    made = []
    for _ in range(draw(st.integers(1, 4))):
        made.append(
            draw(st.sampled_from([lambda: nn.Linear(2, 2), lambda: nn.BatchNorm1d(2), nn.ReLU]))()
        )
    linears = [module for module in made if isinstance(module, nn.Linear)]
    if len(linears) > 1 and draw(st.booleans()):
        linears[1].weight = linears[0].weight
    for _ in range(draw(st.integers(1, 4))):
        names = draw(st.lists(st.sampled_from(["a", "b", "ab", "é"]), min_size=1, unique=True))
        made.append(holder(**{name: made[draw(st.integers(0, len(made) - 1))] for name in names}))
    return made[-1]
