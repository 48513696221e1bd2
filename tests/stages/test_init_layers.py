"""Layers whose weights are not a plain matrix of outputs by inputs."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests.helpers import record
from tests.stages.init_helpers import (
    assert_normal,
    assert_orthogonal,
    changes,
    checks,
    differing,
    run,
    snapshot,
)
from trainprep import RecipeError, prepare

KEEPS_VARIANCE = {"scheme": "kaiming_normal", "activation": "linear", "bias": 0}


@pytest.mark.parametrize(("splits", "sizes"), [(3, [64, 64, 64]), ([128, 32, 32], [128, 32, 32])])
def test_each_block_of_a_fused_weight_has_its_own_fans(splits, sizes):
    layer = nn.Linear(64, 192)
    run(layer, qkv={"scheme": "xavier_normal", "splits": splits})
    for block in layer.weight.split(sizes):
        assert_normal(block, math.sqrt(2 / (64 + len(block))))
    assert not torch.equal(*layer.weight.split(sizes)[1:])


@pytest.mark.parametrize(("options", "fan_out"), [({}, 64), ({"splits": 1}, 192)])
def test_in_proj_weight_splits_unasked(options, fan_out):
    layer = nn.MultiheadAttention(64, 4, add_bias_kv=True)
    stage = run(layer, all={"scheme": "xavier_normal", "bias": 1, **options})
    assert_normal(layer.in_proj_weight, math.sqrt(2 / (64 + fan_out)))
    assert layer.in_proj_bias.eq(1).all()
    assert stage["details"]["untouched"] == ["bias_k", "bias_v"]


@pytest.mark.parametrize(
    ("layer", "gates"),
    [
        (nn.LSTM(6, 8, 2, bidirectional=True, proj_size=4), 4),
        (nn.LSTMCell(6, 8), 4),
        (nn.GRU(6, 8), 3),
        (nn.RNN(6, 8), 1),
    ],
)
def test_recurrent_weights_are_orthogonal_per_gate(layer, gates):
    run(layer, all={"scheme": "orthogonal"})
    for name, weight in layer.named_parameters():
        for gate in weight.chunk(1 if "_hr" in name else gates) if "weight" in name else ():
            assert_orthogonal(gate)


@pytest.mark.parametrize("bias", [None, 0, 0.25])
def test_the_forget_slices_sum_to_forget_bias(bias):
    layer = nn.LSTM(6, 8, 2, bidirectional=True)
    before = snapshot(layer)
    run(layer, all={"param": "weight_hh_*", "scheme": "orthogonal", "forget_bias": 1, "bias": bias})
    for suffix in ("l0", "l0_reverse", "l1", "l1_reverse"):
        names = f"bias_ih_{suffix}", f"bias_hh_{suffix}"
        assert sum(getattr(layer, name)[8:16] for name in names).eq(1).all()
        for name in names:
            assert getattr(layer, name)[16:].eq(before[name][16:] if bias is None else bias).all()


def test_forget_bias_without_an_lstm_is_a_warning():
    assert checks(run(nn.GRU(4, 4), r={"scheme": "eye", "forget_bias": 1})) == ["no_forget_gate"]


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"stride": (1, 2), "groups": 4}])
def test_a_transposed_convolution_keeps_the_variance(options):
    layer = nn.ConvTranspose2d(128, 8, 4, **options)
    run(layer, up=KEEPS_VARIANCE)
    inner = layer(torch.randn(2, 128, 12, 12))[..., 3:-3, 3:-3]
    assert inner.std().item() == pytest.approx(1, abs=0.06)


def test_a_depthwise_fan_out_is_the_kernel():
    layer = nn.Conv2d(320, 320, 3, groups=320)
    stage = run(layer, dw={"scheme": "kaiming_normal", "fan_mode": "fan_out"})
    assert changes(stage)["weight"]["fan_out"] == 9
    assert_normal(layer.weight, math.sqrt(2 / 9))


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_dirac_gives_the_identity(cls, groups):
    layer, x = cls(6, 6, 3, padding=1, groups=groups), torch.randn(2, 6, 5, 5)
    run(layer, same={"scheme": "dirac", "bias": 0})
    torch.testing.assert_close(layer(x), x)


@pytest.mark.slow
def test_transformers_conv1d_is_transposed():
    from transformers.pytorch_utils import Conv1D

    layer = Conv1D(nf=384, nx=32)
    run(layer, all={"type": "linear", **KEEPS_VARIANCE})
    assert_normal(layer.weight, 32**-0.5)
    run(layer, all={"scheme": "orthogonal", "splits": 3})
    for block in layer.weight.chunk(3, dim=1):
        assert_orthogonal(block)


def old_weight_norm(layer, **options):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer, **options)


@pytest.mark.parametrize("wrap", [old_weight_norm, parametrizations.weight_norm])
class TestWeightNorm:
    @pytest.mark.parametrize("dim", [0, 1, None])
    @pytest.mark.parametrize("selector", [{}, {"param": "weight"}, {"path": "0.weight"}])
    def test_the_effective_weight_is_the_draw(self, wrap, dim, selector):
        plain, normed = nn.Conv1d(8, 6, 3), wrap(nn.Conv1d(8, 6, 3), dim=dim)
        for layer in (plain, normed):
            stage = run(nn.Sequential(layer), strict=True, r={**KEEPS_VARIANCE, **selector})
            assert sorted(changes(stage)) == ["0.bias", "0.weight"]
        torch.testing.assert_close(normed.weight, plain.weight)
        x = torch.randn(2, 8, 5)
        torch.testing.assert_close(normed(x), plain(x))

    def test_zeros_give_zero_and_can_train(self, wrap):
        layer = wrap(nn.Linear(8, 6))
        run(layer, r={"scheme": "zeros", "bias": 0})
        output = layer(torch.randn(2, 8))
        assert not output.any()
        output.sum().backward()
        assert all(p.grad.isfinite().all() for p in layer.parameters())
        assert sum(p.grad.any() for p in layer.parameters()) == 2

    def test_the_padding_row(self, wrap):
        layer = wrap(nn.Embedding(6, 4, padding_idx=2))
        run(layer, r={"scheme": "normal"})
        assert layer(torch.arange(6)).eq(0).all(1).tolist() == [i == 2 for i in range(6)]

    def test_the_length_can_be_named(self, wrap):
        layer = wrap(nn.Linear(8, 6))
        run(layer, r={"param": "re:weight_g|original0", "scheme": "constant", "value": 3})
        torch.testing.assert_close(layer.weight.norm(dim=1), torch.full((6,), 3.0))

    def test_a_function_sees_the_effective_weight(self, wrap):
        layer = wrap(nn.Linear(8, 6))
        run(layer, r={"_target_": "torch.nn.init.constant_", "val": 2})
        torch.testing.assert_close(layer.weight, torch.full((6, 8), 2.0))


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
class TestSpectralNorm:
    def test_the_underlying_weight_is_the_draw(self, wrap):
        layer = wrap(nn.Linear(64, 32)).eval()
        run(layer, strict=True, r={"scheme": "normal", "std": 3, "bias": 0})
        assert_normal(next(p for p in layer.parameters() if p.ndim == 2), 3)
        assert torch.linalg.matrix_norm(layer(torch.eye(64)), 2).item() == pytest.approx(
            1, abs=0.05
        )

    def test_zeros_are_refused(self, wrap):
        with pytest.raises(RecipeError, match="spectral_norm"):
            run(wrap(nn.Linear(4, 4)), r={"scheme": "zeros"})


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize(
    ("wrap", "name", "stored"),
    [
        (parametrizations.orthogonal, "Orthogonal", "original"),
        (
            lambda m: parametrize.register_parametrization(m, "weight", Doubled()),
            "Doubled",
            "original",
        ),
        (lambda m: prune.identity(m, "weight"), "prune", "weight_orig"),
    ],
)
def test_other_parametrizations_are_refused_by_name(wrap, name, stored):
    model = nn.Sequential(wrap(nn.Linear(4, 4)))
    with pytest.raises(RecipeError, match=f"(?s)0.weight.*{name}.*param: {stored}"):
        run(model, r={"type": "linear", "scheme": "normal"})
    before = snapshot(model)
    run(model, r={"param": stored, "scheme": "normal"})
    assert [path.rpartition(".")[2] for path in differing(model, before)] == [stored]


def lazy_net():
    return nn.Sequential(
        nn.LazyConv2d(8, 3), nn.LazyBatchNorm2d(), nn.ReLU(), nn.Flatten(), nn.LazyLinear(50)
    )


def two_layers():
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))


LAZY = {"_target_": "torch.nn.LazyLinear", "out_features": 6}


class TestLazy:
    def test_it_is_materialised_from_the_batch(self):
        model = lazy_net()
        weight = model[4].weight
        rule = {"scheme": "kaiming_normal", "activation": "auto"}
        norms = {"type": "BatchNorm2d", "bias": 1}
        stage = run(model, inputs=torch.randn(2, 3, 7, 7), all=rule, norms=norms)
        assert (type(model[4]), model[4].in_features) == (nn.Linear, 200)
        assert model[4].weight is weight
        assert_normal(weight, 200**-0.5)
        assert changes(stage)["0.weight"]["activation"] == "relu"
        assert model[1].training
        assert not model[1].running_mean.any()

    def test_without_a_batch_the_error_names_the_layer_and_inputs(self):
        with pytest.raises(RecipeError, match=r"(?s)4.weight.*`inputs`"):
            run(lazy_net(), r={"type": "linear", "scheme": "normal"})

    @staticmethod
    def added_late(splits, mode="prep"):
        swap = {"kind": "replace", "rules": {"r": {"path": "1", "with": LAZY}}}
        init = {"rules": {"r": {"path": "1", "scheme": "orthogonal", "splits": splits}}}
        return {"mode": mode, "stages": {"swap": swap, "init": init}}

    @pytest.mark.parametrize("mode", ["prep", "plan"])
    def test_one_that_an_earlier_stage_added(self, mode):
        recipe = {**self.added_late(2, mode), "model": {"_target_": f"{__name__}.two_layers"}}
        result = prepare(recipe, inputs=torch.randn(2, 4))
        assert record(result.manifest, "init")["details"]["materialised"]["1.weight"] == [6, 5]
        assert (type(result.model[1]), result.model[1].in_features) == (nn.Linear, 5)
        if mode == "prep":
            assert_orthogonal(result.model[1].weight[:3])

    def test_a_mistake_leaves_it_lazy(self):
        model = two_layers()
        with pytest.raises(RecipeError, match="does not divide"):
            prepare(self.added_late(4), model, torch.randn(2, 4))
        assert model[1].has_uninitialized_params()
        assert model[1](torch.randn(2, 9)).shape == (2, 6)


def output_stds(model, x, kinds):
    stds, model = [], copy.deepcopy(model)

    def note(layer, args, output):
        stds.append((output[0] if isinstance(output, tuple) else output).std().item())

    for layer in model.modules():
        if isinstance(layer, kinds):
            layer.register_forward_hook(note)
    model(x)
    return stds


class TestLsuv:
    @pytest.mark.parametrize("scale", [1, 0.5])
    def test_every_layer_gets_the_variance(self, scale):
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten()]
        layers.append(parametrizations.weight_norm(nn.Linear(128, 32)))
        for _ in range(12):
            layers += [nn.GELU(), nn.Linear(32, 32)]
        model, x = nn.Sequential(*layers), 7 * torch.randn(32, 3, 6, 6)
        stage = run(model, inputs=x, all={"scheme": "lsuv", "scale": scale})
        assert output_stds(model, x, (nn.Conv2d, nn.Linear)) == pytest.approx(
            [scale] * 14, rel=0.011
        )
        assert_orthogonal(model[-1].weight, stage["details"]["lsuv_factors"]["28.weight"])
        assert not model[1].running_mean.any()
        assert not stage["findings"]

    def test_attention(self):
        model, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0), torch.randn(9, 4, 16)
        (found,) = run(model, inputs=x, all={"scheme": "lsuv"})["findings"]
        assert found["paths"] == ["self_attn.in_proj_weight"]
        kinds = (nn.MultiheadAttention, nn.Linear)
        assert output_stds(model, x, kinds) == pytest.approx([1] * 3, rel=0.011)

    def test_a_dead_input_leaves_the_layer_orthogonal(self):
        layer = nn.Linear(8, 8)
        assert checks(run(layer, inputs=torch.zeros(4, 8), all={"scheme": "lsuv"})) == ["lsuv"]
        assert_orthogonal(layer.weight)

    def test_a_wrong_batch_writes_nothing(self):
        layer = nn.Linear(8, 8)
        before = snapshot(layer)
        with pytest.raises(RecipeError, match="inputs"):
            run(layer, inputs=torch.zeros(4, 5), all={"scheme": "lsuv"})
        assert not differing(layer, before)


def test_lsuv_fits_a_layers_own_weight_after_the_layers_inside_it():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.inner = nn.Parameter(torch.zeros(8, 8)), nn.Linear(8, 8, bias=False)

        def forward(self, x):
            return self.inner(x) @ self.weight

    model, x = Outer(), 9 * torch.randn(64, 8)
    run(model, inputs=x, all={"scheme": "lsuv"})
    assert [out.std().item() for out in (model.inner(x), model(x))] == pytest.approx([1, 1], 0.02)
