"""Init knows a layer by what it does: its family, its fans and its activation's gain."""

import math
import random

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.models.ibert.quant_modules import IntLayerNorm

import trainprep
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
from trainprep.core import families_of, select

LINEAR = {"type": "linear", "scheme": "kaiming_normal", "activation": "linear"}
AUTO = {"type": "linear", "scheme": "kaiming_normal", "activation": "auto"}


def mixture(family, **more):
    sizes = {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **more)
    return getattr(transformers, f"{family}Model")(config)


def llama4():
    return mixture("Llama4Text", num_local_experts=4, head_dim=16, intermediate_size_mlp=48)


IDS = {"input_ids": torch.arange(3, 27).view(2, 12)}


class Product(nn.Module):
    """Applies a weight through a function that its own code does not show."""

    def __init__(self, shape, apply, dtype=None):
        super().__init__()
        self.w, self.function = nn.Parameter(torch.ones(shape, dtype=dtype)), apply

    def forward(self, x):
        return self.function(x, self.w)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, 24, 40))

    def forward(self, x):
        return x @ self.w


class Picky(Stack):
    def forward(self, x):
        return x @ self.w[int(x.sum() > 0)]


class Linear(nn.Module):
    """As graph libraries write their own."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(40, 24))

    def forward(self, x):
        return F.linear(x, self.weight)


class GraphLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin, self.bias = Linear(), nn.Parameter(torch.ones(40))


# ---- Families ----


def test_a_library_s_own_linear_is_in_the_family():
    model = nn.Sequential(GraphLayer(), nn.Linear(40, 2))
    assert [node.path for node in select(model, type="linear")] == ["0.lin", "1"]
    assert checks(run(model, all=LINEAR)) == []
    assert_normal(model[0].lin.weight, 24**-0.5)


def test_a_norm_with_a_quantiser_inside_is_a_norm_and_one_with_a_linear_is_a_block():
    norm = IntLayerNorm(8, 1e-5)
    assert families_of(norm) == ["norm"]
    norm.modulation = nn.Linear(8, 8)
    assert families_of(norm) == []


def test_a_scheme_that_is_left_only_biases_warns():
    rule = {"type": "GraphLayer", "scheme": "kaiming_normal", "bias": 0}
    assert checks(run(nn.Sequential(GraphLayer()), graph=rule)) == ["no_weights"]
    stage = run(nn.Linear(4, 4), first={**LINEAR, "bias": 0}, second={"scheme": "eye"})
    assert checks(stage) == ["no_weights"]
    assert checks(run(nn.Linear(4, 4), biases={"param": "bias", "scheme": "zeros"})) == []


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("Mixtral", {"num_local_experts": 4}),
        (
            "Qwen2Moe",
            {"num_experts": 4, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 48},
        ),
    ],
)
def test_linear_draws_experts_and_routers_without_a_batch(family, sizes):
    model = mixture(family, **sizes)
    stage = run(model, all=LINEAR)
    assert checks(stage) == []
    for name, weight in model.layers.named_parameters():
        if weight.ndim > 1:
            assert_normal(weight, weight.shape[-1] ** -0.5, name)


def test_experts_beside_a_sublayer_are_drawn_too():
    model = Stack()
    model.num_experts, model.norm = 4, nn.LayerNorm(40)
    assert checks(run(model, inputs=torch.ones(3, 24), all=LINEAR)) == []
    assert_normal(model.w, 24**-0.5)


def test_other_stages_leave_a_stack_out_of_linear():
    assert [node.path for node in select(nn.Sequential(Linear(), Stack()), type="linear")] == ["0"]


def test_a_rule_that_selects_a_stack_keeps_it_from_a_later_linear():
    model = nn.Sequential(nn.Linear(24, 24), Stack())
    assert checks(run(model, own={"path": "1", "scheme": "zeros"}, all=LINEAR)) == []
    assert not model[1].w.any()


@pytest.mark.parametrize("more", [{"scale": "residual"}, {"splits": 3}, {"only_last": True}])
def test_a_stack_that_would_disturb_the_rule_is_named_and_left(more):
    model, alone = nn.Sequential(nn.Linear(24, 24), Stack()), nn.Sequential(nn.Linear(24, 24))
    model[1].w = nn.Parameter(torch.ones(4, 25, 40))
    (found,) = run(model, all=LINEAR | more)["findings"]
    run(alone, all=LINEAR | more)
    assert (found["check"], found["paths"]) == ("passed_over", ["1.w"])
    assert torch.equal(model[0].weight, alone[0].weight)


@pytest.mark.parametrize("inputs", [None, torch.ones(3, 24)])
def test_a_weight_that_linear_passes_over_is_named_with_a_rule_that_works(inputs):
    model = nn.Sequential(nn.Linear(24, 24), Product((24, 40), torch.matmul))
    (found,) = run(model, inputs=inputs, all=LINEAR)["findings"]
    assert (found["check"], found["paths"]) == ("passed_over", ["1.w"])
    assert "`type: [Product], param: [w]`" in found["message"]
    kept = {"type": ["Product"], "param": ["w"], "scheme": "keep"}
    assert checks(run(model, inputs=inputs, all=LINEAR, rest=kept)) == []
    assert checks(run(model, inputs=inputs, all={**LINEAR, "exclude": "1"})) == []


def test_a_matrix_that_is_only_added_is_not_named():
    model = nn.Sequential(nn.Linear(24, 24), Product((3, 24), torch.add), nn.Linear(24, 2))
    before = snapshot(model)
    assert checks(run(model, inputs=torch.ones(3, 24), all=LINEAR)) == []
    assert differing(model, before) == ["0.weight", "2.weight"]


# ---- Fans ----

PRODUCTS = {
    "inputs first": ((24, 40), torch.matmul),
    "on the left": ((40, 24), lambda x, w: w @ x.T),
    "turned twice": ((24, 40), lambda x, w: F.linear(x, w.T)),
    "stack": ((4, 24, 40), torch.matmul),
    "stack, outputs first": ((4, 40, 24), lambda x, w: x @ w.mT),
    "one of a stack": ((4, 40, 24), lambda x, w: F.linear(x, w[1])),
    "picked by a tensor": ((4, 24, 40), lambda x, w: x @ w[torch.tensor([0, 2])]),
    "cast and scaled": ((4, 24, 40), lambda x, w: x.double() @ (2 * w.double())),
    "stack in rows": ((96, 40), lambda x, w: x @ w.view(4, 24, 40)[2]),
    "heads": ((24, 5, 8), lambda x, w: torch.einsum("bi,ihd->bhd", x, w)),
    "stack last": ((24, 40, 3), lambda x, w: torch.einsum("mi,iom->mo", x, w)),
    "stack, all at once": ((4, 24, 40), lambda x, w: torch.einsum("bi,eio->beo", x, w)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_fans_come_from_the_axis_that_the_forward_sums_over(name):
    model = Product(*PRODUCTS[name])
    rule = {"scheme": "kaiming_normal", "activation": "linear"}
    stage = run(model, inputs=torch.ones(3, 24), all=rule)
    assert checks(stage) == []
    assert (changes(stage)["w"]["fan_in"], changes(stage)["w"]["fan_out"]) == (24, 40)
    assert_normal(model.w, 24**-0.5)


def test_a_transposed_convolution_written_by_hand_has_torch_s_layer_s_fans():
    own = Product((8, 6, 4), lambda x, w: F.conv_transpose1d(x, w, stride=2))
    rule, x = {"scheme": "kaiming_normal"}, torch.ones(2, 8, 5)
    expected = changes(run(nn.ConvTranspose1d(8, 6, 4, 2), all=rule))["weight"]
    assert changes(run(own, inputs=x, all=rule))["w"]["std"] == expected["std"]


def test_each_weight_of_a_measured_stack_is_orthogonal():
    model = Product(*PRODUCTS["stack last"])
    run(model, inputs=torch.ones(3, 24), all={"scheme": "orthogonal"})
    for weight in model.w.unbind(2):
        assert_orthogonal(weight)


def test_llama_4_s_experts_get_their_fans_from_a_batch_and_a_warning_without():
    model = llama4()
    assert checks(run(model, inputs=IDS, all=LINEAR)) == []
    experts = model.layers[0].feed_forward.experts
    assert_normal(experts.gate_up_proj, 32**-0.5)
    assert_normal(experts.down_proj, 48**-0.5)
    (found,) = run(model, all=LINEAR)["findings"]
    assert (found["check"], len(found["paths"])) == ("unknown_fans", 2)
    assert checks(run(model, all={**LINEAR, "scheme": "normal"})) == []


def test_a_batch_changes_no_value_where_the_assumed_fans_were_right():
    shape, apply = PRODUCTS["on the left"]
    seen, assumed = Product(shape, apply), Product(shape, apply)
    run(seen, inputs=torch.ones(3, 24), all={"scheme": "kaiming_normal"})
    run(assumed, all={"scheme": "kaiming_normal"})
    assert torch.equal(seen.w, assumed.w)


def test_a_batch_that_does_not_run_gives_a_warning_and_no_error():
    assert checks(run(Stack(), inputs=torch.ones(3, 7), all=LINEAR)) == ["unknown_fans"]


def stack_recipe(cls, **more):
    model, stages = {"_target_": f"{__name__}.{cls}"}, {"init": {"rules": {"all": LINEAR}}}
    return {"model": model, "inputs": {"x": {"shape": [3, 24]}}, "stages": stages, **more}


def test_a_plan_has_the_fans_of_the_run_or_says_that_it_cannot_know():
    def stage(cls, **more):
        return record(trainprep.prepare(stack_recipe(cls, **more)).manifest, "init")

    assert stage("Stack", mode="plan")["changes"] == stage("Stack")["changes"]
    assert changes(stage("Picky", mode="plan"))["w"]["fan_in"] == "unknown"
    assert changes(stage("Picky"))["w"]["fan_in"] == 24


def test_a_model_with_measured_fans_is_the_same_when_deferred_or_not():
    recipe = stack_recipe("Stack", seed=3)
    deferred = trainprep.prepare(recipe).model
    plain = Stack()
    run(plain, inputs=torch.ones(3, 24), seed=3, all=LINEAR)
    assert torch.equal(deferred.w, plain.w)


def test_verify_takes_the_same_fans():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.up_proj = nn.Parameter(torch.ones(2, 8, 1024))

        def forward(self, x):
            return x @ self.up_proj

    def findings(**more):
        stages = {"init": {"rules": {"all": LINEAR | more}}, "verify": {}}
        result = trainprep.prepare({"stages": stages}, nn.Sequential(Experts()), torch.randn(64, 8))
        return [found["message"] for found in record(result.manifest, "verify")["findings"]]

    assert findings(scale=2) == []
    assert "a fan-in of 8." in findings(scale=100)[0]


# ---- Activations ----


class Own(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Inline(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return self.last(F.dropout(self.function(self.first(x))))


CURVES = {
    "gelu": (lambda x: 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3))), 1.5335),
    "mish": (lambda x: x * torch.tanh(F.softplus(x)), 1.4868),
    "hardswish": (lambda x: x * F.relu6(x + 3) / 6, 1.7367),
    "relu2": (lambda x: F.relu(x) ** 2, 0.8165),
    "leaky_relu": (lambda x: torch.where(x > 0, x, 0.2 * x), math.sqrt(2 / 1.04)),
    "measured": (torch.sin, (2 / (1 - math.exp(-2))) ** 0.5),
}


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("as_layer", [True, False])
def test_auto_takes_the_gain_of_what_the_model_computes(name, as_layer):
    function, gain = CURVES[name]
    model = Inline(Own(function) if as_layer else function)
    stage = run(model, inputs=torch.ones(2, 8), all=AUTO)
    first, last = stage["changes"]
    assert checks(stage) == []
    assert (first["activation"], last["activation"]) == (name, "linear")
    assert first["gain"] == pytest.approx(gain, abs=1e-3)


def test_bloom_s_gelu_is_an_activation():
    config = transformers.BloomConfig(vocab_size=60, hidden_size=32, n_layer=1, n_head=2)
    model = transformers.BloomModel(config)
    assert families_of(model.h[0].mlp.gelu_impl) == ["activation"]
    stage = run(model, inputs=IDS, all=AUTO)
    assert changes(stage)["h.0.mlp.dense_h_to_4h.weight"]["activation"] == "gelu"


CALLS = []


class Counting(nn.Module):
    def forward(self, x):
        CALLS.append(x)
        return x.tanh()


def test_lines_draws_and_mixtures_are_no_activations_and_asking_leaves_no_trace():
    state = torch.get_rng_state()
    others = (lambda x: 2 * x + 1, lambda x: x - x.mean(), lambda x: x * torch.rand_like(x))
    others += (lambda x: CALLS.append(x) or x.tanh(), lambda x: x.tanh() * random.random())
    assert [families_of(layer) for layer in (*map(Own, others), Counting())] == [[]] * 6
    assert torch.equal(state, torch.get_rng_state())
    assert CALLS == []


def test_a_norm_written_by_hand_is_no_activation():
    model = Inline(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
    stage = run(model, inputs=torch.ones(2, 8), all=AUTO)
    assert (checks(stage), stage["changes"][0]["activation"]) == ([], "linear")


@pytest.mark.parametrize(
    "formula", [lambda x, a: x + torch.sin(a * x) ** 2 / a, lambda x, a: x * torch.sigmoid(a * x)]
)
def test_an_activation_with_a_learned_shape_warns(formula):
    stage = run(Inline(Product((8,), formula)), inputs=torch.ones(2, 8), all=AUTO)
    assert [(f["check"], f["paths"]) for f in stage["findings"]] == [
        ("unknown_gain", ["first.weight"])
    ]


# ---- Complex numbers ----


@pytest.mark.parametrize("scheme", ["kaiming_normal", "xavier_uniform", "normal", "uniform"])
def test_complex_weights_are_drawn_as_torch_draws_them(scheme):
    layer, expected = (nn.Linear(200, 100, dtype=torch.cfloat) for _ in range(2))
    torch.manual_seed(0)
    getattr(nn.init, f"{scheme}_")(expected.weight)
    torch.manual_seed(0)
    theirs = torch.view_as_real(expected.weight.detach())
    trainprep.init_tensor(layer.weight, scheme)
    torch.testing.assert_close(layer.weight, expected.weight)
    run(layer, all={"scheme": scheme})
    ours = torch.view_as_real(layer.weight.detach())
    torch.testing.assert_close(ours.std((0, 1)), theirs.std((0, 1)), rtol=0.03, atol=0)


def test_complex_inputs_are_drawn_and_verified():
    recipe = {
        "inputs": {"input": {"shape": [16, 8], "dtype": "complex64"}},
        "stages": {"init": {"rules": {"all": AUTO}}, "verify": {}},
    }
    model, seen = nn.Sequential(nn.Linear(8, 8, dtype=torch.cfloat), nn.Tanh()), []
    model.register_forward_pre_hook(lambda _, a, kwargs: seen.append(kwargs), with_kwargs=True)
    manifest = trainprep.prepare(recipe, model).manifest
    assert changes(record(manifest, "init"))["0.weight"]["activation"] == "tanh"
    assert checks(record(manifest, "verify")) == []
    assert seen[-1]["input"].imag.std() == pytest.approx(0.5**0.5, abs=0.2)


@pytest.mark.parametrize(
    "scaled", [lambda w: F.normalize(w, dim=0), lambda w: (w - w.mean(0)) / w.std(0, keepdim=True)]
)
def test_a_weight_is_followed_through_its_normalisation(scaled):
    model = Product((24, 200), lambda x, w: x @ scaled(w))
    rule = {"param": "w", "scheme": "kaiming_normal", "activation": "linear"}
    trainprep.prepare(
        {"seed": 0, "stages": {"init": {"rules": {"w": rule}}}}, model, torch.ones(2, 24)
    )
    assert_normal(model.w, 24**-0.5)
