import pytest
import torch
from torch import nn

from tests.core.trees import holder, paths
from tests.zoo import ZOO
from trainprep import register_family, select
from trainprep.core import _families, families_of


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Conv2d(1, 8, 3), ["conv"]),
        (nn.Conv1d(4, 8, 3, groups=4), ["conv", "dwconv"]),
        (nn.Conv2d(4, 4, 3, groups=2), ["conv"]),
        (nn.ConvTranspose2d(4, 4, 3, groups=4), ["deconv"]),
        (nn.SyncBatchNorm(2), ["norm", "batchnorm"]),
        (nn.InstanceNorm2d(2), ["norm"]),
        (nn.MultiheadAttention(4, 2), ["attention"]),
        (nn.GRUCell(2, 2), ["rnn"]),
        (nn.AlphaDropout(), ["dropout"]),
        (nn.PReLU(), ["activation"]),
        (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), ["linear"]),
        (nn.Identity(), []),
    ],
    ids=lambda value: type(value).__name__,
)
def test_torch_layers(layer, expected):
    assert families_of(layer) == expected


@pytest.mark.parametrize(
    ("name", "family", "classes"),
    [
        ("gpt2", "linear", {"Conv1D", "Linear"}),
        ("llama", "norm", {"LlamaRMSNorm"}),
        ("t5", "norm", {"T5LayerNorm"}),
        ("bert", "activation", {"GELUActivation"}),
        ("regnety_002", "batchnorm", {"BatchNormAct2d"}),
        ("levit_128s", "norm", {"BatchNorm1d", "BatchNorm2d"}),
        ("efficientnet_b0", "norm", {"BatchNorm2d"}),
        ("efficientnet_b0", "dropout", {"Dropout", "StochasticDepth"}),
    ],
)
def test_library_layers(name, family, classes):
    assert {type(node.value).__name__ for node in select(ZOO[name].make(), type=family)} == classes


def test_frozen_batchnorm():
    from torchvision.ops import FrozenBatchNorm2d

    assert families_of(FrozenBatchNorm2d(2)) == ["norm", "batchnorm"]


def test_a_class_name_is_narrower_than_its_family():
    assert paths(select(ZOO["gpt2"].make(), type="Linear")) == ["lm_head"]


def test_users_extend_families(monkeypatch):
    copied = {name: list(members) for name, members in _families._FAMILIES.items()}
    monkeypatch.setattr(_families, "_FAMILIES", copied)
    model = holder(a=nn.Identity(), b=nn.Linear(1, 9), c=nn.Linear(1, 1))
    register_family("batchnorm", "Identity")
    register_family("Wide", lambda layer: getattr(layer, "out_features", 0) > 4)
    assert paths(select(model, type="norm")) == ["a"]
    assert paths(select(model, type="wide")) == ["b"]


class Rescale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.weight * x * x.square().mean(-1, keepdim=True).rsqrt()


class LayerScale(Rescale):
    def forward(self, x):
        return self.weight * x


class Demodulated(Rescale):
    def forward(self, x):
        return x @ (self.weight * self.weight.square().sum().rsqrt())


def test_a_norm_is_known_by_its_code_under_any_name():
    assert families_of(Rescale()) == ["norm"]
    assert families_of(LayerScale()) == families_of(Demodulated()) == []
