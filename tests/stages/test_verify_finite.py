import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.stages.verify_models import Net, first, found, layers, mlp

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(1))
MASKS = [-math.inf, torch.finfo().min, -1e9, -1e4]


def test_an_overflow_names_the_first_call_with_finite_inputs():
    model = mlp(4).half()
    model[0].weight.data *= 10
    model[2].weight.data *= 5e4
    assert [each for each in found(model, X) if each[0] == "error"] == [("error", "finite", "2")]
    assert "float16" in first(model, X)["message"]


def test_an_overflow_to_minus_infinity_is_no_mask():
    model = mlp(2).half()
    model[0].weight.data[0] = -6e4
    assert found(model, X.abs())[0] == ("error", "finite", "0")


def test_large_half_values_have_finite_statistics():
    seen = layers(nn.Identity(), (torch.randn(100, 1000) * 5000).half())[""]
    assert seen["std"] == pytest.approx(5000, rel=0.02)


@pytest.mark.parametrize("fn", [torch.log, torch.sqrt, lambda x: x.relu().log(), lambda x: x / 0])
def test_a_value_that_arises_between_modules_names_their_parent(fn):
    block = Net(lambda m, x: m.b(fn(m.a(x))), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    model = nn.Sequential(mlp(), block, mlp())
    assert found(model, X) == [("error", "finite", "1")]
    assert "after 1.a" in first(model, X)["message"]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_in_the_input_names_the_input(value):
    x = X.clone()
    x[3, 4] = value
    assert found(mlp(), x) == [("error", "finite", "")]
    assert "the input 'input' already holds" in first(mlp(), x)["message"]


def test_missing_values_that_the_model_fills_pass():
    model = Net(lambda m, x: m.net(x.nan_to_num()), net=mlp())
    assert found(model, X.where(X < 1, math.nan)) == []


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_in_a_weight_is_one_finding(value):
    model = mlp()
    model[2].weight.data[1, 2] = model[4].bias.data[0] = value
    assert found(model, X) == [("error", "finite", "2")]
    assert first(model, X)["paths"] == ["2.weight", "4.bias"]


def test_the_count_is_exact():
    model = mlp(1)
    model[0].weight.data[:3, 0] = math.nan
    assert layers(model, X)["0"]["non_finite"] == 3 * len(X)


def test_the_right_call_of_a_reused_module_is_named():
    model = Net(lambda m, x: m.root(-m.root(x.abs())), root=Net(lambda m, x: x.sqrt()))
    assert (first(model, X)["path"], first(model, X)["call"]) == ("root", 1)


@dataclass
class Pair:
    good: torch.Tensor
    other: object


@pytest.mark.parametrize("pack", [lambda *x: x, lambda a, b: {"a": a, "b": [None, b]}, Pair])
def test_every_tensor_of_an_output_is_read(pack):
    model = nn.Sequential(mlp(), Net(lambda m, x: pack(x, x.log())))
    assert found(model, X) == [("error", "finite", "1")]


def attention(fill, rows):
    def scores(m, x, mask):
        return m.project(x) @ x.T / 32 + mask

    return Net(
        lambda m, x: m.out(m.softmax(m.scores(x, m.mask(x))) @ x),
        mask=Net(lambda m, x: torch.full((len(x), len(x)), fill).triu(rows)),
        scores=Net(scores, project=nn.Linear(32, 32)),
        softmax=nn.Softmax(-1),
        out=nn.Linear(32, 32),
    )


@pytest.mark.parametrize("fill", MASKS)
def test_a_causal_mask_passes(fill):
    assert found(attention(fill, 1), X) == []


@pytest.mark.parametrize("fill", MASKS[:2])
def test_masked_entries_meet_no_bound(fill):
    assert found(attention(fill, 1), X, rules={"all": {"min": -50, "max_std": 10}}) == []


def test_a_fully_masked_row_fails_at_the_softmax():
    assert found(attention(-math.inf, 0), X) == [("error", "finite", "softmax")]
    assert "fully masked" in first(attention(-math.inf, 0), X)["message"]


@pytest.mark.parametrize("held", ["input", "buffer"])
def test_a_mask_that_is_given_or_stored_passes(held):
    mask = nn.Transformer.generate_square_subsequent_mask(len(X))
    model = Net(
        lambda m, x, mask=None: m.layer(x, m.keep(m.mask if mask is None else mask)),
        layer=nn.TransformerEncoderLayer(32, 4, 64),
        keep=nn.Identity(),
        mask=nn.Buffer(mask),
    )
    inputs = (X, mask) if held == "input" else X
    assert found(model, inputs) == [("warning", "unobserved", "layer.self_attn.out_proj")]


def test_masked_logits_pass_but_a_logarithm_of_zero_does_not():
    masked = Net(lambda m, x: m.net(x).masked_fill(x > 1, -math.inf), net=mlp())
    assert found(masked, X) == []
    assert found(Net(lambda m, x: m.net(x).relu().log(), net=mlp()), X) == [("error", "finite", "")]


def test_a_nan_that_the_module_replaces_itself_passes():
    def fn(m, x):
        return F.softmax(m.net(x).masked_fill(x[:, :1] > 0, -math.inf), -1).nan_to_num()

    assert found(Net(fn, net=mlp()), X, backward=False) == []


def test_a_nan_that_does_not_come_again_is_still_reported():
    factors, model = iter([math.nan, 1]), mlp()
    model[2].register_forward_hook(lambda module, args, output: output * next(factors))
    assert found(model, X) == [("error", "finite", "2")]


@pytest.mark.parametrize("bound", ["min", "max", "min_std", "max_std", "max_dead", "max_saturated"])
def test_nan_fails_every_bound(bound):
    model = mlp(activation=nn.Tanh)
    model[0].weight.data[0, 0] = math.nan
    limit = {"min": -math.inf, "max": math.inf, "min_std": 0}.get(bound, 1)
    errors = found(model, X, rules={"loose": {"type": "Tanh", bound: limit}})
    assert errors == [("error", "finite", "0"), ("error", bound, "1")]
