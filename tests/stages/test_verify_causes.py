"""Verify puts the worst finding first, names its true cause, and passes what only looks odd."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainprep
from tests.faults import verified
from tests.stages.verify_models import Net, first, found, mlp

X = torch.randn(64, 32, generator=torch.Generator().manual_seed(1))
IDS = torch.randint(4, 50, (2, 12), generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tiny(family, **more):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=2, **sizes, **more)
    return getattr(transformers, f"{family}Model")(config).train()


# ---- The order ----


@pytest.mark.parametrize(("between", "check"), [(nn.LayerNorm, "gain"), (nn.Identity, "exploding")])
def test_the_worst_of_five_oversized_layers_comes_first(between, check):
    model = nn.Sequential(*(m for _ in range(8) for m in (mlp(1, std=0.18)[0], between(32))))
    for index, factor in {0: 30, 2: 30, 4: 30, 6: 30, 12: 1000}.items():
        model[index].weight.data *= factor
    findings = found(model, X, backward=False)
    assert findings[0][1:] == (check, "12")
    assert [path for _, check, path in findings if check == "gain"] == ["12", "0", "2"]


def test_a_layer_that_is_useless_comes_before_one_that_is_a_little_large():
    model = nn.Sequential(mlp(1, std=3), nn.LayerNorm(32), mlp(3, nn.Tanh))
    model[2][2].weight.data.fill_(0.03)
    assert found(model, X)[:2] == [("warning", "identical", "2.2"), ("warning", "gain", "0.0")]


def test_a_detached_layer_comes_before_a_spare_parameter_nearer_to_the_output():
    model = Net(lambda m, x: m.b(x + m.a(x).detach()), a=nn.Linear(32, 32), b=nn.Linear(32, 4))
    model.b.spare = nn.Parameter(torch.ones(3))
    assert [path for _, _, path in found(model, X)] == ["a", "b"]


def test_a_plain_mistake_comes_before_a_size_that_is_off():
    model = nn.Sequential(mlp(1), nn.LayerNorm(32), mlp(1, std=3))
    assert [each[1] for each in found(model, X * 200)][:2] == ["input_scale", "gain"]


def test_many_tiny_layers_do_not_fold_a_large_one_away():
    stds = [1e-6] * 4 + [10] + [0.1] * 4
    blocks = [Net(lambda m, x: x + m.f(x), f=mlp(1, std=std)) for std in stds]
    paths = [path for _, check, path in found(nn.Sequential(*blocks, mlp(1)), X) if check == "gain"]
    assert paths == ["0.f.0", "1.f.0", "2.f.0", "4.f.0"]


# ---- The cause ----


def checkpointed(after=lambda x: x):
    def forward(m, ids):
        x = m.embed(ids)
        return m.head(x + checkpoint(lambda x: after(m.block(x)), x, use_reentrant=True))

    return Net(forward, embed=nn.Embedding(50, 32), block=mlp(2), head=nn.Linear(32, 50))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_behind_a_frozen_embedding_is_named():
    model = checkpointed()
    model.embed.requires_grad_(False)
    finding = first(model, IDS)
    assert (finding["check"], finding["path"]) == ("no_gradient", "block.2")
    assert "use_reentrant=False" in finding["cause"] and "Freeze" not in finding["cause"]


def test_a_checkpoint_that_autograd_enters_is_not_blamed_for_a_detach():
    model = checkpointed()
    model.block[0].register_forward_hook(lambda module, args, output: output.detach())
    assert ".detach()" in first(model, IDS)["cause"]


def test_batchnorm_scales_drawn_near_zero_are_named():
    config = transformers.MobileViTConfig(image_size=64, hidden_sizes=[16, 16, 16])
    finding = first(transformers.MobileViTModel(config).train(), torch.randn(2, 3, 64, 64))
    assert (finding["check"], finding["path"]) == ("vanishing", "conv_stem.normalization")
    assert "scales near zero" in finding["cause"]


def test_a_nan_weight_is_named_though_the_forward_asserts():
    model = tiny("IBert", vocab_size=50)
    model.encoder.layer[0].attention.self.query.weight.data[0, 0] = math.nan
    assert found(model, IDS) == [("error", "finite", "encoder.layer.0.attention.self.query")]


def test_a_nan_that_no_layer_returns_is_named_though_the_forward_raises():
    def sample(m, x):
        return torch.distributions.Normal(x, m.spread(x).sqrt()).rsample()

    model = nn.Sequential(mlp(1), Net(sample, spread=nn.Linear(32, 32)))
    assert found(model, X) == [("error", "finite", "1")]
    assert "sqrt" in first(model, X)["message"]


def test_a_wrong_batch_is_still_blamed_after_a_nan_that_was_replaced():
    model = nn.Sequential(mlp(1), Net(lambda m, x: x.sqrt().nan_to_num()), nn.Linear(5, 5))
    with pytest.raises(trainprep.RecipeError, match="failed on this batch"):
        verified(model, X)


# ---- What only looks odd ----


def test_the_zeros_of_adaln_pass():
    def forward(m, x, label):
        scale, shift = m.modulation(F.silu(m.label(label))).chunk(2, -1)
        return m.out(F.layer_norm(m.first(x), [32]) * (1 + scale) + shift)

    layers = {"first": nn.Linear(32, 32), "label": nn.Embedding(10, 32), "out": nn.Linear(32, 8)}
    model = Net(forward, modulation=nn.Linear(32, 64), **layers)
    for tensor in model.modulation.parameters():
        nn.init.zeros_(tensor)
    assert found(model, (X, torch.randint(10, (64,)))) == []


def test_transposed_experts_are_judged_by_the_axis_that_is_summed():
    weight = nn.Parameter(torch.randn(4, 2, 1024) / 2**0.5)
    model = Net(lambda m, x: torch.bmm(x.expand(4, -1, -1), m.up_proj).sum(0), up_proj=weight)
    assert found(model, X[:, :2]) == []
    weight.data *= 100
    assert first(model, X[:, :2])["value"] == pytest.approx(100, rel=0.05)


def test_a_masked_router_is_not_saturated():
    model = tiny("Phimoe", vocab_size=50, num_key_value_heads=2, num_local_experts=4)
    assert found(model, IDS) == []


def test_masked_attention_still_saturates():
    def attend(m, x):
        scores = (x @ x.T * 100).masked_fill(torch.ones(64, 64).triu(1) > 0, -math.inf)
        return scores.softmax(-1) @ x

    assert found(nn.Sequential(mlp(1), Net(attend), mlp(1)), X)[0][1] == "saturated"


@pytest.mark.parametrize("calls_all", [False, True])
def test_an_expert_that_the_batch_does_not_pick_passes_but_a_spare_layer_does_not(calls_all):
    def route(m, x):
        weight, choice = m.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index in range(8) if calls_all else choice.unique().tolist():
            rows = choice == index
            out[rows] = m.experts[index](x[rows]) * weight[rows, None]
        return x + out

    model = Net(route, router=nn.Linear(32, 8), experts=nn.ModuleList(mlp(2) for _ in range(8)))
    assert found(model, X[:3]) == []
    model.spare = nn.Linear(2, 2)
    assert found(model, X[:3])[0] == ("warning", "no_gradient", "spare")


def test_a_layer_that_layerdrop_skips_passes_but_one_that_a_loop_forgets_does_not():
    def forward(m, x):
        for layer in m.layers[:3]:
            x = x if m.rate and torch.rand([]) < m.rate else x + layer(x)
        return m.head(x)

    model = Net(forward, layers=nn.ModuleList(mlp(1) for _ in range(3)), head=mlp(1), rate=0.9)
    assert found(model, X) == []
    model.rate = 0
    model.layers.append(mlp(1))
    assert found(model, X)[0] == ("warning", "no_gradient", "layers.3.0")


def test_an_empty_parameter_needs_no_gradient():
    model = mlp()
    model.registers = nn.Parameter(torch.empty(1, 0, 32))
    assert found(model, X) == []


@pytest.mark.parametrize("std", [0.005, 1.4])
def test_a_fan_in_of_one_takes_any_usual_size(std):
    model = nn.Sequential(
        nn.Linear(1, 32), *(Net(lambda m, x: x + m.f(x), f=mlp(2, std=0.02)) for _ in range(3))
    )
    nn.init.normal_(model[0].weight, std=std)
    assert found(model, X[:, :1]) == []
    nn.init.normal_(model[0].weight, std=100)
    assert found(model, X[:, :1])[0] == ("warning", "gain", "0")


def test_a_class_token_of_zeros_is_no_exploding_gradient():
    assert found(tiny("DeiT", image_size=32), torch.randn(2, 3, 32, 32)) == []


def test_one_layer_that_keeps_the_variance_is_no_outlier_among_small_ones():
    blocks = [Net(lambda m, x: x + m.f(x), f=mlp(2, std=0.02)) for _ in range(3)]
    model = nn.Sequential(nn.Linear(4, 32), *blocks)
    nn.init.kaiming_normal_(model[0].weight)
    assert found(model, X[:, :4]) == []
    nn.init.normal_(model[0].weight, std=2)
    assert found(model, X[:, :4]) == [("warning", "gain", "0")]


@pytest.mark.parametrize(("join", "checks"), [(torch.mul, []), (torch.add, ["identical"])])
def test_a_table_of_ones_may_scale_the_signal(join, checks):
    def forward(m, x, label):
        return m.out(join(m.first(x), m.table(label)[:, None]))

    model = Net(forward, first=mlp(1), table=nn.Embedding(4, 32), out=mlp(1))
    nn.init.ones_(model.table.weight)
    assert [each[1] for each in found(model, (X.view(8, 8, 32), torch.arange(8) % 4))] == checks


def test_the_frequencies_of_a_sine_may_be_large():
    fourier = Net(lambda m, x: (x @ m.embedding).sin(), embedding=nn.Parameter(X[:32] * 300))
    fourier.requires_grad_(False)
    assert found(nn.Sequential(fourier, mlp()), X) == []


def test_a_token_with_next_to_no_share_in_the_output_is_no_vanishing_gradient():
    def forward(m, x):
        tokens = torch.cat([m.token * 1e-7, m.first(x)])
        return m.out(tokens)

    model = Net(forward, first=mlp(1), token=nn.Parameter(torch.randn(1, 32)), out=mlp(1))
    assert found(model, X) == []


def test_a_gradient_does_not_explode_because_another_has_vanished():
    def forward(m, x):
        x = m.trunk(x)
        return x * 1e-9 + m.head(x * 1e-9)

    model = Net(forward, trunk=mlp(1), head=mlp(2))
    assert "gradient_exploding" not in [check for _, check, _ in found(model, X)]


@pytest.mark.parametrize(("eps", "vanishes"), [(1e-20, False), (1e-5, True)])
def test_a_faint_signal_passes_only_if_a_norm_brings_it_back(eps, vanishes):
    model = nn.Sequential(mlp(9, std=0.05, bias=False), nn.LayerNorm(32, eps), mlp(1))
    assert (("error", "vanishing") in [each[:2] for each in found(model, X)]) == vanishes


def test_the_faults_of_a_part_that_does_not_run_come_last():
    model = Net(lambda m, x: m.text(x), vision=mlp(1, std=1e-10), text=mlp(3, std=0.25))
    model.text[0].weight.data *= 20
    assert [each[1:] for each in found(model, X)] == [
        ("gain", "text.0"),
        ("no_gradient", "vision.0"),
        ("unobserved", "vision.0"),
        ("gain", "vision.0"),
    ]


def test_batchnorm_over_equal_samples_does_not_blame_its_scale():
    model = nn.Sequential(mlp(1), nn.BatchNorm1d(32), nn.ReLU(), mlp(2, bias=False))
    assert "same for all samples" in first(model, X[:1] + 1e-8 * X)["cause"]


def with_std_1(layer):
    nn.init.normal_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("end", "passes"),
    [
        (F.normalize, True),
        (lambda x: x / x.norm(dim=1, keepdim=True), True),
        (lambda x: x / 2, False),
    ],
)
def test_a_standard_normal_projection_passes_only_if_its_result_is_normalised(end, passes):
    layers = {"first": nn.Linear(32, 512), "out": with_std_1(nn.Linear(512, 16))}
    model = Net(lambda m, x: m.heat * end(m.out(m.first(x))), **layers)
    model.heat = nn.Parameter(torch.tensor(1.0))
    assert found(model, X) == ([] if passes else [("warning", "gain", "out")])
    assert found(nn.Sequential(model, nn.Linear(16, 4)), X) == [("warning", "gain", "0.out")]
    model.out.weight.data *= 10
    assert found(model, X) == [("warning", "gain", "out")]


@pytest.mark.parametrize(("width", "checks"), [(64, []), (4096, ["saturated"])])
def test_a_standard_normal_router_is_judged_by_its_shares(width, checks):
    def forward(m, x):
        return m.out(m.experts(x) * m.router(m.first(x)).softmax(-1))

    layers = {"first": nn.Linear(32, width), "router": with_std_1(nn.Linear(width, 8))}
    model = Net(forward, experts=nn.Linear(32, 8), out=nn.Linear(8, 4), **layers)
    assert [each[1] for each in found(model, X)] == checks


def test_a_faint_signal_that_later_norms_lift_is_slow_and_not_doomed():
    model = transformers.MobileViTV2Model(transformers.MobileViTV2Config(width_multiplier=0.25))
    findings = found(model.train(), torch.randn(2, 3, 64, 64))
    assert ("warning", "vanishing", "conv_stem.normalization") in findings
    assert {severity for severity, _, _ in findings} == {"warning"}


def test_a_norm_that_lifts_only_a_bias_rescues_nothing():
    model = nn.Sequential(
        mlp(12, std=0.02, bias=False), nn.Linear(32, 32), nn.LayerNorm(32), mlp(1)
    )
    assert found(model, X)[0][:2] == ("error", "vanishing")


@pytest.mark.parametrize(("samples", "severity"), [(2, "warning"), (64, "error")])
def test_two_samples_may_be_equal_by_chance(samples, severity):
    model = nn.Sequential(mlp(1), nn.BatchNorm1d(32), nn.ReLU(), mlp(2, bias=False))
    finding = first(model, X[:1] + 1e-8 * X[:samples])
    assert finding["severity"] == severity and "same for all samples" in finding["cause"]


@pytest.mark.parametrize(("drawn", "warns"), [((0, 1), True), ((1,), False)])
def test_most_norms_drawn_around_zero_warn_though_the_signal_lives(drawn, warns):
    def block():
        norms = [nn.BatchNorm1d(32), nn.BatchNorm1d(32)]
        for index in drawn:
            nn.init.normal_(norms[index].weight, std=0.02)
        branch = nn.Sequential(mlp(1), norms[0], mlp(1), norms[1])
        return Net(lambda m, x: x + m.f(x), f=branch)

    findings = found(nn.Sequential(mlp(1), block(), block(), mlp(1)), X)
    assert findings[:1] == [("warning", "gain", "1.f.1")] * warns


@pytest.mark.parametrize("broken", ["input", "weight"])
def test_a_nan_is_named_though_the_forward_asserts_before_any_layer_returns(broken):
    def forward(m, x):
        assert (x * m.scale).isfinite().all()
        return m.out(x)

    model, x = Net(forward, scale=nn.Parameter(torch.ones(32)), out=mlp(1)), X.clone()
    (x if broken == "input" else model.scale.data)[0] = math.nan
    (finding,) = verified(model, x)["findings"]
    assert finding["check"] == "finite"
    assert ("already holds NaN" if broken == "input" else "scale holds 1") in finding["message"]


def test_sparse_units_without_a_bias_need_many_samples_to_count_as_dead():
    model = nn.Sequential(nn.Linear(32, 200, bias=False), nn.ReLU(), nn.Linear(200, 4))
    model[0].weight.data[:170] -= 0.1
    assert found(model, X[:8] + 3) == []
    finding = first(model, X + 3)
    assert finding["check"] == "dead" and "bias" not in finding["cause"]
