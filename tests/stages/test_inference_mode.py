"""The stages that shrink a model, where it is built or prepared in inference mode."""

import pytest
import torch
from torch import nn

import trainprep

STAGES = {
    "remove": {"prune": {"remove": {"path": ["1", "2"], "count": 1}}},
    "fetch": {"prune": {"fetch": "2"}},
    "narrow": {"narrow": {"rules": {"all": {"keep": 0.5}}}},
    "wanda": {"sparsify": {"rules": {"all": {"amount": 0.5, "by": "wanda"}}}},
}


def prepared(stages, built=False, inside=False):
    torch.manual_seed(0)
    with torch.inference_mode(built):
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(3))
        model, x = nn.Sequential(*blocks, nn.Linear(8, 2)), torch.randn(16, 8) * torch.arange(8)
    with torch.inference_mode(inside):
        record = trainprep.prepare({"seed": 0, "stages": stages}, model, x).manifest["stages"][-1]
    with torch.inference_mode():
        return model(x), [record[key] for key in ("changes", "findings", "summary", "metrics")]


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize(("built", "inside"), [(True, False), (False, True), (True, True)])
def test_the_mode_changes_nothing(name, built, inside):
    output, record = prepared(STAGES[name], built, inside)
    expected_output, expected_record = prepared(STAGES[name])
    assert record == expected_record
    torch.testing.assert_close(output, expected_output)


@pytest.mark.parametrize("stages", [{"verify": {}}, {"lora": {"rules": {"all": {"path": "0"}}}}])
def test_a_stage_that_needs_gradients_names_inference_mode(stages):
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3))
    with pytest.raises(trainprep.RecipeError, match="outside of"):
        trainprep.prepare({"stages": stages}, model, torch.randn(5, 4))
