"""`activation: auto`."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.stages.init_helpers import assert_normal, changes, checks, differing, run, snapshot
from trainprep import RecipeError

AUTO = {"type": "linear", "scheme": "kaiming_normal", "activation": "auto"}


class Net(nn.Module):
    """Two layers, wired by a function."""

    def __init__(self, wiring, act=None):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.act, self.wiring = act, wiring

    def forward(self, x):
        return self.wiring(self, x)


def chosen(model, batch_size=4):
    stage = run(model, inputs=torch.randn(batch_size, 16), rule=AUTO)
    return " ".join(change["activation"] for change in stage["changes"])


def in_place(m, x):
    out = m.norm(m.b(m.a(x).tanh_()))
    out += x
    return F.relu(out, inplace=True)


def by_hand(m, x):
    h = m.a(x)
    return m.b(h * torch.sigmoid(h)).clamp(min=0)


def assigned(m, x):
    out = torch.zeros_like(m.b(x))
    out[:, :8] = m.a(x)[:, :8]
    return out.relu()


def gated(m, x):
    h = m.a(x)
    return F.relu(h * m.b(h.mean(0, keepdim=True)).sigmoid() + x)


def branching(m, x):
    return m.b(F.gelu(m.a(x))) if x.abs().sum() > 0 else x


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        (lambda m, x: m.b(m.a(x)), "linear linear"),
        (lambda m, x: F.relu(m.b(m.a(x))), "linear relu"),
        (lambda m, x: m.a(F.elu(m.b(x))).log_softmax(1), "linear elu"),
        (lambda m, x: F.silu(m.a(x)) * m.b(x), "silu linear"),
        (lambda m, x: torch.cat([m.a(x), m.b(x)]).view(-1, 4).T.relu(), "relu relu"),
        (lambda m, x: F.mish(F.dropout(m.a(x)).type_as(m.b(x))), "mish linear"),
        (lambda m, x: F.selu(F.linear(x, m.a.weight[:8]) @ m.b.weight.T[:8]), "linear selu"),
        (lambda m, x: (m.a(x) @ m.b(x).T).relu(), "linear linear"),
        (in_place, "tanh relu"),
        (by_hand, "silu relu"),
        (assigned, "relu linear"),
        (gated, "relu sigmoid"),
        (branching, "gelu linear"),
    ],
)
def test_the_consumer_is_found(wiring, expected):
    model = Net(wiring)
    before = snapshot(model)
    assert chosen(model) == expected
    assert differing(model, before) == ["a.weight", "b.weight"]


class NewGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("act", "name", "gain"),
    [
        (nn.LeakyReLU(0.5), "leaky_relu", math.sqrt(1.6)),
        (lambda x: F.leaky_relu(x, 0.5), "leaky_relu", math.sqrt(1.6)),
        (lambda x: F.leaky_relu_(x, 0.5), "leaky_relu", math.sqrt(1.6)),
        (nn.PReLU(16, 0.5), "prelu", math.sqrt(1.6)),
        (nn.ReLU6(), "relu6", math.sqrt(2)),
        (nn.Sigmoid(), "sigmoid", 1),
        (lambda x: x * torch.sigmoid(1.702 * x), "quick_gelu", 1.5395),
        (lambda x: x.clamp(min=0, max=96), "linear", 1),
        (NewGELU(), "gelu", 1.5335),
    ],
)
def test_the_gain_and_the_slope(act, name, gain):
    model = Net(lambda m, x: m.b(m.act(m.a(x))), act)
    change = changes(run(model, inputs=torch.randn(4, 16), rule=AUTO))["a.weight"]
    assert (change["activation"], change["gain"]) == (name, pytest.approx(gain))
    assert_normal(model.a.weight, gain / 4)


def test_it_gives_the_values_of_naming_the_activation():
    auto, named = Net(in_place), Net(in_place)
    chosen(auto)
    run(named, rule={**AUTO, "activation": "relu"})
    assert torch.equal(auto.b.weight, named.b.weight)


def test_a_layer_that_runs_in_one_mode_only():
    model = Net(lambda m, x: m.a(x).relu() if m.training else m.b(x).tanh()).eval()
    assert chosen(model) == "relu tanh"
    assert not model.training


def test_a_batch_of_one_is_traced_in_eval_mode():
    assert chosen(Net(in_place), batch_size=1) == "tanh relu"


def test_a_layer_that_never_runs_is_a_warning():
    stage = run(Net(lambda m, x: m.a(x).relu()), inputs=torch.randn(4, 16), rule=AUTO)
    assert checks(stage) == ["unobserved"]
    assert changes(stage)["b.weight"]["activation"] == "linear"


def test_a_wrong_batch_is_a_mistake():
    with pytest.raises(RecipeError, match="inputs: Net failed on this batch"):
        run(Net(in_place), inputs=torch.randn(4, 5), rule=AUTO)


def test_attention_and_recurrent_layers():
    model = Net(lambda m, x: m.b(m.a(x, x, x)[0].tanh())[0].sigmoid())
    model.a, model.b = nn.MultiheadAttention(16, 2), nn.RNN(16, 4, nonlinearity="relu")
    stage = run(model, inputs=torch.randn(4, 16), rule={**AUTO, "type": None})
    assert [c["activation"] for c in stage["changes"]] == ["linear", "tanh", "relu", "relu"]
    assert not stage["findings"]
