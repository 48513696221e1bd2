"""Values in a weights file that cannot be right."""

import pytest
import torch
from torch import inf, nan, nn

from tests.helpers import findings
from tests.stages.test_build_loaders import Fused
from tests.stages.test_build_weights import build, saved
from trainprep import RecipeError

FP8 = torch.float8_e4m3fn


def found(model, state, folder):
    result = build(model, weights=saved({**model.state_dict(), **state}, folder))
    return {each["check"]: each["message"] for each in findings(result.manifest)}


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_parameter_that_is_not_finite(value, dtype, tmp_path):
    model, state = nn.Linear(2, 2, dtype=dtype), {"bias": torch.tensor([0, value], dtype=dtype)}
    with pytest.raises(RecipeError, match="NaN or infinite"):
        build(model, weights=saved({**model.state_dict(), **state}, tmp_path), strict=True)
    assert "bias (1 " in found(model, state, tmp_path)["non_finite_weights"]


def test_what_a_loader_converts_is_checked(tmp_path):
    state = {"q": torch.ones(50, 100), "k": torch.full((50, 100), nan)}
    assert "k (5,000 NaN" in found(Fused(), state, tmp_path)["non_finite_weights"]


@pytest.mark.parametrize("value", [nan, inf])
def test_statistics_that_are_not_finite(value, tmp_path):
    state = {"running_var": torch.tensor([1, value])}
    assert [*found(nn.BatchNorm1d(2), state, tmp_path)] == ["non_finite_weights"]


def test_masks_and_constructed_infinities_are_no_alarm(tmp_path):
    model = nn.Module()
    model.register_buffer("mask", torch.zeros(2, dtype=torch.half))
    model.register_buffer("best", torch.tensor(inf))
    model.transitions = nn.Parameter(torch.tensor([0, -inf]))
    for low in (-inf, -1e9):
        assert found(model, {"mask": torch.tensor([0, low])}, tmp_path) == {}
    assert found(model, {"transitions": torch.tensor([-inf, 0])}, tmp_path)


@pytest.mark.parametrize("value", [1e5, -1e5])
def test_values_beyond_the_dtype(value, tmp_path):
    state = {"bias": torch.tensor([0, value])}
    assert "65,504" in found(nn.Linear(2, 2).half(), state, tmp_path)["overflowing_weights"]
    assert found(nn.Linear(2, 2).bfloat16(), state, tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "shape", "blocks"),
    [
        ("weight_scale", (), (10, 8)),
        ("scale_weight", (1,), (10, 8)),
        ("weight_scale", (10,), (1, 8)),
        ("weight_scale", (10, 1), (1, 8)),
        ("weight_scale_inv", (3, 2), (4, 4)),
    ],
)
def test_the_scales_of_fp8_are_applied(name, shape, blocks, tmp_path):
    model, stored, scale = nn.Linear(8, 10), torch.randn(10, 8).to(FP8), torch.rand(shape)
    assert found(model, {"weight": stored, name: scale}, tmp_path) == {}
    grid = scale.reshape(-(-10 // blocks[0]), -1)
    assert torch.equal(model.weight, stored.float() * torch.kron(grid, torch.ones(blocks))[:10])


def test_fp8_without_a_scale(tmp_path):
    model = nn.Linear(2, 2)
    assert [*found(model, {"weight": torch.ones(2, 2).to(FP8)}, tmp_path)] == ["unscaled_weights"]
    assert model.weight.eq(1).all()


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"weight": torch.ones(4, 4).to(FP8), "weight_scale": torch.ones(7)}, "dequantise"),
        ({"weight": torch.ones(4, 4).to(FP8), "scales": torch.ones(4)}, "dequantise"),
        ({"weight": torch.ones(4, 4, dtype=torch.int8), "SCB": torch.ones(4)}, "quantised"),
        ({"weight": torch.ones(8, 1, dtype=torch.uint8)}, "quantised"),
        ({"weight": torch.eye(4).to_sparse()}, "sparse in the file"),
        ({"weight": torch.eye(4) * 1j}, "complex64 in the file"),
    ],
)
def test_what_cannot_be_converted_is_left_unloaded(state, cause, tmp_path):
    model = nn.Linear(4, 4)
    before = model.weight.clone()
    assert cause in found(model, state, tmp_path)["misshapen_keys"]
    assert torch.equal(model.weight, before)
