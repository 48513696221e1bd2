import pkgutil
from math import inf

import pytest
import torch
from torch import nn

from trainprep import TrainprepError, output_range
from trainprep.core._layers.activations import LAYER_RANGES


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.ReLU(), (0, inf)),
        (nn.ReLU6(), (0, 6)),
        (nn.Hardtanh(-2, 3), (-2, 3)),
        (nn.Sigmoid(), (0, 1)),
        (nn.Hardsigmoid(), (0, 1)),
        (nn.Softmax(-1), (0, 1)),
        (nn.Tanh(), (-1, 1)),
        (nn.Softsign(), (-1, 1)),
        (nn.ELU(0.5), (-0.5, inf)),
        (nn.LeakyReLU(), None),
        (nn.Linear(1, 1), None),
    ],
    ids=str,
)
def test_known_ranges(layer, expected):
    assert output_range(layer) == expected


@pytest.mark.parametrize(
    "cls", [pkgutil.resolve_name(name) for name in LAYER_RANGES if name.startswith("torch.")]
)
def test_no_output_leaves_its_range(cls):
    arguments = {nn.Threshold: (0.5, -3), nn.Softmax: (0,), nn.Softmin: (0,), nn.LogSoftmax: (0,)}
    layer = cls(*arguments.get(cls, ()))
    output = layer(torch.linspace(-40, 40, 80_001, dtype=torch.float64).view(-1, 1, 1))
    low, high = output_range(layer)
    assert low <= output.min() and output.max() <= high


def test_a_subclass_that_computes_something_else_has_no_range():
    class Doubled(nn.Sigmoid):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(nn.Sigmoid):
        pass

    assert (output_range(Doubled()), output_range(Renamed())) == (None, (0, 1))


def test_a_learned_clip_is_read_anew():
    class Pact(nn.Module):
        def __init__(self):
            super().__init__()
            self.alpha = nn.Parameter(torch.tensor([2.0, 6.0]))

        def output_range(self):
            return 0, self.alpha

    layer = Pact()
    assert output_range(layer) == (0, 6)
    layer.alpha.data[0] = 8
    assert output_range(layer) == (0, 8)


def test_a_stated_range_may_be_an_attribute():
    layer = nn.Identity()
    layer.output_range = (None, 1)
    assert output_range(layer) == (-inf, 1)
    layer.output_range = 6
    with pytest.raises(TrainprepError, match=r"must give \(low, high\)"):
        output_range(layer)
