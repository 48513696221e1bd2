"""Dead and saturated units, the trend through depth, gains and gradients."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.faults import gradient_times, then, verified
from tests.stages.verify_models import Net, first, found, layers, mlp

X = torch.randn(64, 32, generator=torch.Generator().manual_seed(1))


def killed(model, index=0, units=slice(None), bias=-100):
    model[index].bias.data[units] = bias
    return model


def between(fn, **members):
    return nn.Sequential(nn.Linear(32, 32), Net(fn, **members), nn.ReLU(), nn.Linear(32, 4))


def clamp():
    return Net(lambda m, x: x.clamp(min=0))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Hardswish, clamp])
def test_a_dead_activation_on_the_main_path_is_one_error(activation):
    assert found(killed(mlp(activation=activation), 2), X) == [("error", "dead", "3")]


def test_a_dead_function_names_the_layer_before_it():
    model = Net(lambda m, x: m.net[2](F.relu(m.net[0](x))), net=killed(mlp(2)))
    assert found(model, X) == [("error", "dead", "net.0")]
    assert first(model, X)["function"] == "relu"


def test_a_dead_gate_or_branch_beside_the_main_path_warns():
    gate = nn.Sequential(nn.Linear(32, 4), nn.ReLU(), nn.Linear(4, 32), nn.Sigmoid())
    gated = between(lambda m, x: x * m.side(x), side=killed(gate))
    residual = between(lambda m, x: x + m.side(x), side=killed(mlp(2)))
    assert found(gated, X) == found(residual, X) == [("warning", "dead", "1.side.1")]


def test_a_dead_factor_or_two_dead_branches_cut_the_signal_off():
    product = between(lambda m, x: x * m.a(x), a=killed(mlp(2))[:2])
    both = between(lambda m, x: m.a(x) + m.b(x), a=killed(mlp(2)), b=killed(mlp(2)))
    assert found(product, X)[0] == found(both, X)[0] == ("error", "dead", "1.a.1")


def test_a_branch_written_into_a_slice_is_followed():
    def fn(m, x):
        out = torch.zeros_like(x)
        out[:, :16].copy_(m.a(x)[:, :16])
        out[:, 16:] = m.b(x)[:, 16:]
        return out

    assert found(between(fn, a=mlp(2), b=killed(mlp(2))), X) == [("warning", "dead", "1.b.1")]
    assert found(between(fn, a=killed(mlp(2)), b=mlp(2)), X) == [("warning", "dead", "1.a.1")]


def test_zero_initialised_scales_and_heads_pass():
    side = nn.Sequential(mlp(2), nn.BatchNorm1d(32), nn.ReLU())
    model = nn.Sequential(*between(lambda m, x: x + m.side(x), side=side), nn.Tanh(), nn.Softmax(1))
    for tensor in (side[1].weight, model[3].weight, model[3].bias):
        nn.init.zeros_(tensor)
    # A ReLU has no slope at zero, so that the scale before it stays where it is.
    assert found(model, X) == [("warning", "never_trains", "1.side.1")]
    side[2] = nn.GELU()
    assert found(model, X) == []


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_a_model_of_zeros_fails(activation):
    assert first(mlp(4, activation, std=0, bias=False), X)["severity"] == "error"


def test_too_few_values_or_a_constant_batch_prove_nothing():
    narrow = killed(mlp(width=2), bias=-1)
    assert found(narrow, X[:1, :2] / 10)[0] == ("warning", "dead", "1")
    assert ("warning", "constant_input", "") in found(mlp(bias=False), torch.zeros(8, 32))
    assert verified(mlp(bias=False), torch.zeros(8, 32))["status"] == "passed"


def test_a_batch_that_stochastic_depth_drops_is_no_fault_but_a_rate_of_one_is():
    class DropPath(nn.Module):
        def forward(self, x):
            return x * 0

    assert found(nn.Sequential(mlp(), DropPath(), mlp(bias=False)), X) == []
    assert found(nn.Sequential(mlp(), nn.Dropout(1), mlp()), X) == [("error", "dead", "1")]


def test_half_dead_units_pass_and_mostly_dead_ones_warn():
    assert found(killed(mlp(), 0, slice(16)), X) == [("warning", "bias", "0")]
    assert found(killed(mlp(), 0, slice(28)), X) == [("warning", "dead", "1")]


@pytest.mark.parametrize(
    ("layer", "shape", "order"),
    [
        (nn.Conv1d(4, 8, 1), (3, 4, 50), (0, 1, 2)),
        (nn.Conv1d(4, 8, 1), (3, 4, 50), (0, 2, 1)),
        (nn.Linear(4, 8), (30, 8, 4), (0, 1, 2)),
        (nn.Linear(4, 8), (3, 8, 5, 4), (0, 1, 2, 3)),
        (nn.Conv2d(4, 8, 1), (3, 4, 6, 6), (0, 2, 3, 1)),
    ],
)
def test_units_are_channels_or_features_wherever_they_lie(layer, shape, order):
    layer.bias.data = torch.tensor([-100.0] * 2 + [3.0] * 6)
    model = nn.Sequential(layer, Net(lambda m, x: x.permute(order)), nn.ReLU())
    assert layers(model, torch.randn(shape))["2"]["dead"] == 0.25


@pytest.mark.parametrize("activation", [nn.Sigmoid, nn.Tanh, nn.ReLU6, nn.Hardsigmoid])
def test_a_saturated_activation_warns(activation):
    assert found(killed(mlp(2, activation), bias=20), X)[0] == ("warning", "saturated", "1")


def test_the_zeros_of_relu6_are_not_saturation():
    assert layers(nn.ReLU6(), torch.tensor([-1.0, 0, 3, 7]))[""]["saturated"] == 0.25


def test_a_one_hot_softmax_warns_unless_it_is_the_prediction():
    def sharp(m, x):
        return (x * 1000).softmax(-1)

    assert found(between(sharp), X)[0][:2] == ("warning", "saturated")
    assert found(nn.Sequential(mlp(), Net(sharp)), X) == []


@pytest.mark.parametrize(("std", "check"), [(0.1, "vanishing"), (0.5, "exploding")])
def test_a_badly_scaled_deep_network_fails(std, check):
    finding = first(mlp(20, std=std, bias=False), X)
    assert (finding["severity"], finding["check"]) == ("error", check)
    assert (
        finding["value"] < finding["bound"] if std < 0.25 else finding["value"] > finding["bound"]
    )


@pytest.mark.parametrize("scale", [1e-6, 1, 1000])
def test_a_well_scaled_one_passes_at_any_input_scale(scale):
    findings = found(mlp(20, std=0.25, bias=False), X * scale)
    assert [each for each in findings if each[1] not in ("headroom", "input_scale")] == []


def test_a_tiny_branch_or_head_is_not_vanishing():
    scale = nn.Parameter(torch.full((32,), 1e-8))
    model = between(lambda m, x: x + m.side(x) * m.scale, side=mlp(4), scale=scale)
    model[3].weight.data *= 1e-3
    assert found(model, X) == []


@pytest.mark.parametrize("factor", [100, 0.001])
@pytest.mark.parametrize("depth", [2, 6])
def test_one_layer_with_a_wild_gain_warns(factor, depth):
    model = mlp(depth, std=0.25)
    model[0].weight.data *= factor
    assert found(model, X)[0] == ("warning", "gain", "0")


def test_a_gain_that_all_layers_share_warns():
    model = nn.Sequential(*(m for _ in range(5) for m in (mlp(1, std=2), nn.LayerNorm(32))))
    assert found(model, X)[0] == ("warning", "gain", "0.0")


def test_the_gain_of_a_computed_weight_is_measured():
    model = mlp()
    model[2].weight.data *= 100
    nn.utils.parametrizations.weight_norm(model[2])
    assert found(model, X) == [("warning", "gain", "2")]


def test_a_huge_bias_and_a_tiny_norm_scale_warn():
    assert found(killed(mlp(2, nn.LeakyReLU), bias=50), X) == [("warning", "bias", "0")]
    model = nn.Sequential(mlp(1), nn.LayerNorm(32), mlp(2))
    model[1].weight.data *= 1e-5
    assert found(model, X)[0] == ("warning", "gain", "1")


def test_little_headroom_warns_except_in_bfloat16():
    x = X * 2e4 / mlp(1)(X).abs().max().item()
    too_large = ("warning", "input_scale", "0")
    assert found(mlp(1).half(), x) == [too_large, ("warning", "headroom", "0")]
    assert found(mlp(1).bfloat16(), x) == [too_large]


@pytest.mark.parametrize("value", [0.0, 0.03])
def test_identical_units_warn(value):
    model = mlp(activation=nn.Tanh)
    model[2].weight.data.fill_(value)
    assert found(model, X)[0] == ("warning", "identical", "2")


def test_an_identity_matrix_has_no_identical_units():
    model = mlp()
    nn.init.eye_(model[2].weight)
    assert found(model, X) == []


class Pact(nn.Module):
    def __init__(self, slack):
        super().__init__()
        self.clip, self.slack = nn.Parameter(torch.tensor(0.7)), slack

    def output_range(self):
        return 0, self.clip

    def forward(self, x):
        return x.relu().minimum(self.clip * self.slack).bfloat16()


def test_a_layer_is_held_to_its_own_range_but_for_rounding():
    assert found(nn.Sequential(mlp(1), Pact(1.003)), X) == []
    finding = first(nn.Sequential(mlp(1), Pact(2)), X)
    assert (finding["check"], finding["severity"], finding["path"]) == ("range", "error", "1")
    assert finding["bound"] == pytest.approx([0, 0.7])


def test_detached_and_unused_parameters_are_named_and_frozen_ones_are_not():
    model = between(lambda m, x: x + m.side(x).detach(), side=mlp(2), spare=nn.Linear(2, 2))
    assert found(model, X) == [
        ("warning", "no_gradient", "1.side.2"),
        ("warning", "no_gradient", "1.spare"),
        ("warning", "unobserved", "1.spare"),
    ]
    assert len(first(model, X)["paths"]) == 4
    model[1].requires_grad_(False)
    assert found(model, X) == [("warning", "unobserved", "1.spare")]


def test_a_branch_times_zero_gets_no_gradient():
    model = between(lambda m, x: x + 0 * m.side(x), side=mlp(2))
    assert found(model, X) == [("warning", "no_gradient", "1.side.2")]


@pytest.mark.parametrize("last", [nn.LayerNorm(32), nn.BatchNorm1d(32), nn.Softmax(1)])
def test_normalisation_does_not_cancel_the_surrogate(last):
    checked = verified(nn.Sequential(mlp(), last), X)
    assert checked["findings"] == [] and checked["details"]["gradients"][0]["size"] > 1e-3


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (gradient_times(1e-8), ("warning", "gradient_vanishing", "2")),
        (gradient_times(1e8), ("warning", "gradient_exploding", "2")),
        (then(lambda x: (x * (x > 0)).sqrt()), ("error", "gradient_finite", "2")),
        (then(lambda x: x.sigmoid().mul_(2)), ("error", "backward", "")),
    ],
)
def test_a_faulty_gradient_names_the_layer_nearest_to_its_cause(plant, expected):
    model = mlp()
    plant(model[2])
    assert found(model, X) == [expected]
    assert found(model, X, backward=False) == []


def test_a_backward_function_that_asserts_is_a_finding():
    def refuse(gradient):
        raise AssertionError("only in train mode")

    model = mlp()
    model[2].weight.register_hook(refuse)
    assert found(model, X) == [("warning", "backward", "")]  # the loss is only a surrogate


def test_a_deep_sigmoid_network_has_vanishing_gradients():
    assert first(mlp(12, nn.Sigmoid), X)["check"] == "gradient_vanishing"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_get_gradients_and_are_counted_once(reentrant):
    model = between(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=mlp(2))
    assert found(model, X) == [] and layers(model, X)["1.inner"]["call"] == 0


def test_the_models_own_loss_is_used():
    model = Net(lambda m, x: {"loss": m.a(x).square().mean(), "b": m.b(x)}, a=mlp(1), b=mlp(1))
    checked = verified(model, X)
    assert found(model, X) == [("warning", "no_gradient", "b.0")]
    loss = model(X)["loss"]
    loss.backward()
    norm = math.hypot(*(each.grad.norm() for each in model.a.parameters()))
    assert checked["metrics"]["loss"] == pytest.approx(loss.item())
    assert checked["metrics"]["gradient_norm"] == pytest.approx(norm)
