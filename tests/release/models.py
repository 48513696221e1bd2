"""Released pickles and runs name these classes. Do not move, rename or change them."""

import torch
from torch import nn
from torch.nn import functional


class Router(nn.Module):
    """Reads its own values, so a cut that drops it must skip it whole."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 1)
        self.expert = nn.Linear(4, 4)

    def forward(self, x):
        return self.expert(x) * (2 if self.gate(x).sum().item() > 0 else 3)


class Routed(nn.Module):
    """Also reads a dtype off the first parameter of a layer that a cut drops."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.router = Router()
        self.middle = nn.Linear(4, 4)
        self.last = nn.Linear(4, 2)

    def forward(self, x):
        x = x.to(next(self.first.parameters()).dtype)
        return self.last(self.middle(self.router(self.first(x))))


class FunctionalDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return functional.dropout(self.fc(x), 0.5, self.training)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, attention_mask=None):
        return {"input": x, "hidden": self.fc(x)}


class Conv1D(nn.Module):
    """Stores its weight transposed, like the layer of this name in transformers."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf = nf
        self.weight = nn.Parameter(torch.empty(nx, nf).normal_(std=0.02))

    def forward(self, x):
        return x @ self.weight


class Layers(nn.Module):
    """One layer for each way in which init reads a weight."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 6, 3, groups=2)
        self.deconv = nn.ConvTranspose2d(6, 4, 2, stride=2)
        self.linear = nn.Linear(4, 6)
        self.transposed = Conv1D(4, 6)
        self.lstm = nn.LSTM(4, 3)
        self.embedding = nn.Embedding(5, 4, padding_idx=1)
        self.norm = nn.LayerNorm(3)

    def forward(self, x):
        x = self.deconv(self.conv(x).relu()).tanh().flatten(2).mT
        x = self.transposed(functional.gelu(self.linear(x)))
        return self.norm(self.lstm(x)[0])


def stack():
    return nn.Sequential(
        nn.Linear(4, 5),
        nn.BatchNorm1d(5),
        nn.Hardtanh(),
        nn.Linear(5, 4),
        nn.Tanh(),
        nn.Linear(4, 3),
    )
