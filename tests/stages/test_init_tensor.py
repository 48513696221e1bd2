import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

from tests.stages.init_helpers import assert_follows, assert_normal, assert_orthogonal, run
from trainprep import RecipeError, init_tensor
from trainprep.core._layers.activations import ACTIVATIONS, Activation

CUT = 0.8796256610342398


def uniform(std):
    return stats.uniform(-math.sqrt(3) * std, 2 * math.sqrt(3) * std)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("uniform_", {}),
        ("uniform_", {"a": -2, "b": 3}),
        ("normal_", {}),
        ("normal_", {"mean": 1, "std": 0.1}),
        ("trunc_normal_", {}),
        ("trunc_normal_", {"std": 0.5, "a": -0.3, "b": 2}),
        ("xavier_uniform_", {}),
        ("xavier_normal_", {"gain": 2}),
        ("kaiming_uniform_", {"a": math.sqrt(5)}),
        ("kaiming_normal_", {}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("kaiming_normal_", {"nonlinearity": "conv2d"}),
        ("kaiming_normal_", {"nonlinearity": "selu"}),
        ("orthogonal_", {"gain": 0.5}),
        ("constant_", {"val": 0.3}),
        ("zeros_", {}),
        ("ones_", {}),
        ("dirac_", {}),
        ("dirac_", {"groups": 4}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_same_random_state_gives_torchs_values(scheme, options, dtype):
    theirs, ours = (nn.Parameter(torch.empty(12, 5, 3, 2, dtype=dtype)) for _ in range(2))
    torch.manual_seed(3)
    getattr(nn.init, scheme)(theirs, **options)
    torch.manual_seed(3)
    assert init_tensor(ours, scheme, **options) is ours
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(
    ("scheme", "options", "distribution"),
    [
        ("uniform", {"low": -1, "high": 3}, stats.uniform(-1, 4)),
        ("normal", {"mean": 2, "std": 3, "scale": -0.5}, stats.norm(-1, 1.5)),
        ("trunc_normal", {"mean": 1, "std": 0.02}, stats.truncnorm(-2, 2, 1, 0.02)),
        ("trunc_normal", {"std": 0.02, "low": -2, "high": 2}, stats.norm(0, 0.02)),
        ("trunc_normal", {"low": 0, "high": "inf"}, stats.halfnorm()),
        ("trunc_normal", {"low": -4, "high": 5}, stats.truncnorm(-4, 5)),
        ("trunc_normal", {"low": 9, "high": 10}, stats.truncnorm(9, 10)),
        ("trunc_normal", {"low": -10, "high": -9}, stats.truncnorm(-10, -9)),
        ("xavier_uniform", {"activation": "relu"}, uniform(math.sqrt(4 / 700))),
        ("xavier_normal", {}, stats.norm(0, math.sqrt(2 / 700))),
        ("kaiming_uniform", {"fan_mode": "fan_out"}, uniform(math.sqrt(2 / 300))),
        ("kaiming_normal", {}, stats.norm(0, math.sqrt(2 / 400))),
        ("kaiming_normal", {"negative_slope": 0.5}, stats.norm(0, math.sqrt(1.6 / 400))),
        ("kaiming_normal", {"gain": 3, "fan_mode": "fan_avg"}, stats.norm(0, 3 / math.sqrt(350))),
        ("lecun_normal", {}, stats.truncnorm(-2, 2, 0, 0.05 / CUT)),
        ("lecun_uniform", {}, uniform(0.05)),
    ],
)
def test_distributions(scheme, options, distribution, seed):
    tensor = init_tensor(torch.empty(300, 400), scheme, seed=seed, **options)
    assert_follows(tensor, distribution)
    low, high = distribution.support()
    assert low <= tensor.min()
    assert tensor.max() <= high


@pytest.mark.parametrize("seed", [None, 0])
class TestShapedSchemes:
    @pytest.mark.parametrize("shape", [(8, 20), (20, 8), (6, 2, 3, 3)])
    def test_orthogonal(self, shape, seed):
        tensor = init_tensor(torch.empty(shape), "orthogonal", activation="relu", seed=seed)
        assert_orthogonal(tensor, math.sqrt(2))

    def test_eye(self, seed):
        assert torch.equal(init_tensor(torch.ones(3, 5), "eye", seed=seed), torch.eye(3, 5))
        fused = init_tensor(torch.ones(4, 2), "eye", splits=2, scale=3, seed=seed)
        assert torch.equal(fused, 3 * torch.eye(2).repeat(2, 1))

    def test_sparse(self, seed):
        tensor = init_tensor(torch.empty(50, 400), "sparse", sparsity=0.25, seed=seed)
        assert (tensor == 0).sum(0).tolist() == [13] * 400
        assert (tensor == 0).sum(1).min() > 50
        assert_normal(tensor[tensor != 0], 0.01)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("scheme", ["trunc_normal", "orthogonal", "uniform"])
    def test_narrow_floats_are_sampled_in_float32(self, scheme, dtype, seed):
        drawn = []
        for each in (torch.float32, dtype):
            torch.manual_seed(0)
            drawn.append(
                init_tensor(torch.empty(5000, 100, dtype=each), scheme, std=0.02, seed=seed)
            )
        assert torch.equal(drawn[0].to(dtype), drawn[1])

    def test_empty_scalar_and_meta_tensors(self, seed):
        assert init_tensor(torch.empty(4, 0), "kaiming_normal", seed=seed).shape == (4, 0)
        assert init_tensor(torch.tensor(9.0), "uniform", seed=seed) < 1
        assert init_tensor(torch.empty(4, 4, device="meta"), "orthogonal", seed=seed).is_meta


def test_a_seed_and_a_path_give_the_stages_values():
    model = nn.Sequential(nn.ConvTranspose2d(4, 6, 2, stride=2))
    run(model, seed=7, all={"scheme": "kaiming_uniform"})
    again = torch.empty_like(model[0].weight)
    init_tensor(again, "kaiming_uniform", seed=7, path="0.weight", module=model[0])
    assert torch.equal(again, model[0].weight)


def test_a_generator_leaves_the_global_state_alone():
    state = torch.get_rng_state()
    first, second = (
        init_tensor(torch.empty(9, 9), "sparse", generator=torch.Generator().manual_seed(1))
        for _ in range(2)
    )
    assert torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("shape", "scheme", "options", "words"),
    [
        ((4,), "kaiming_normal", {}, "at least two dimensions"),
        ((4, 4), "kaiming_norml", {}, "Did you mean 'kaiming_normal'"),
        ((4, 4), "normal", {"sdt": 1}, "Did you mean 'std'"),
        ((4, 4), "normal", {"std": -1}, "init_tensor.std"),
        ((4, 4), "constant", {}, "needs a `value`"),
        ((4, 4), "uniform", {"low": 2}, "above `high`"),
        ((4, 4), "dirac", {}, "use 'eye'"),
        ((4, 4, 3), "eye", {}, "use 'dirac'"),
        ((4, 4), "lsuv", {}, "needs a model"),
        ((4, 4), "xavier_normal", {"activation": "auto"}, "needs a model"),
        ((4, 4), "xavier_normal", {"splits": 3}, "does not divide"),
        ((4, 4), "xavier_normal", {"splits": [1, 2]}, "add up to 3"),
    ],
)
def test_mistakes_leave_the_tensor_alone(shape, scheme, options, words):
    tensor = torch.ones(shape)
    with pytest.raises(RecipeError, match=words):
        init_tensor(tensor, scheme, **options)
    assert tensor.eq(1).all()


SMOOTH = {
    **{name: getattr(F, name) for name in ("gelu", "silu", "mish", "hardswish", "elu", "celu")},
    "softplus": F.softplus,
    "relu": F.relu,
    "quick_gelu": lambda z: z * torch.sigmoid(1.702 * z),
    "hardmish": lambda z: z * (z + 2).clamp(0, 2) / 2,
    "relu2": lambda z: F.relu(z) ** 2,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_gains_keep_the_second_moment(name):
    z = torch.linspace(-10, 10, 20_001, dtype=torch.float64)
    moment = torch.trapezoid(SMOOTH[name](z) ** 2 * torch.exp(-z * z / 2), z) / math.sqrt(math.tau)
    assert Activation(name).gain == pytest.approx(float(moment) ** -0.5, abs=1e-4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_can_be_named_for_its_gain(name):
    drawn = init_tensor(torch.empty(4, 4), "orthogonal", activation=name, seed=0)
    assert drawn[0].norm().item() == pytest.approx(Activation(name).gain, rel=1e-5)
