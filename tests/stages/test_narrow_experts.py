"""narrow on experts that are stacked in one tensor."""

import pytest
import torch
import transformers
from torch import nn

import trainprep
from tests.stages.narrow_helpers import narrow, warnings_of
from tests.zoo import LLAMA
from trainprep._cli import main

pytest.importorskip("transformers", minversion="5")  # 4 has a module for each expert

TOKENS = torch.arange(1, 49).view(4, 12)


def with_idle_units(kind, kernel, scaled):
    """Another half of each expert's units does next to nothing."""
    torch.manual_seed(0)
    sizes = LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=kernel)
    for experts in (block.mlp.experts for block in model.model.layers):
        for up, down in zip(experts.gate_up_proj.data, experts.down_proj.data, strict=True):
            idle = torch.randperm(64)[:32]
            if kind == "gpt_oss":  # transposed, with gate and value interleaved
                up, down = up.T.unflatten(0, (64, 2)).transpose(0, 1), down.T
            else:
                up = up.view(2, 64, -1)
            up[:, idle] *= 1e-5
            if scaled == "both":
                down[:, idle] *= 1e-5
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "kernel", "by", "scaled"),
    [
        ("mixtral", "grouped_mm", "activation", "inputs"),
        ("mixtral", "eager", "activation", "inputs"),
        ("mixtral", "eager", "gradient", "inputs"),
        ("mixtral", "batched_mm", "activation", "both"),
        ("gpt_oss", "eager", "magnitude", "both"),
    ],
)
def test_each_expert_keeps_its_own_best_units(kind, kernel, by, scaled):
    model = with_idle_units(kind, kernel, scaled)
    if scaled == "inputs":  # so that the weights alone would rank the units the other way
        for experts in (block.mlp.experts for block in model.model.layers):
            idle = experts.gate_up_proj.data[:, :64].norm(dim=2) < 1e-3
            experts.down_proj.data *= 1 + 99 * idle[:, None]
    expected, old = model(TOKENS).logits, model.model.layers[0].mlp.experts.down_proj
    batch = {"input_ids": TOKENS, "labels": TOKENS}
    record = narrow(model, batch, path="**.experts", keep=0.5, by=by, per_expert=True)
    assert record["findings"] == []
    by_weights = any("12 experts without a measure" in line for line in record["summary"])
    assert by_weights == (kernel == "batched_mm")
    assert model.config.intermediate_size == 32
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=0)
    change = next(c for c in record["changes"] if c["path"].endswith("0.mlp.experts.down_proj"))
    for expert, new in enumerate(model.model.layers[0].mlp.experts.down_proj):
        kept = torch.tensor(change["kept"][expert])
        assert torch.equal(new, old[expert].index_select(change["axis"] - 1, kept))


def test_experts_that_share_their_indices_are_named():
    record = narrow(with_idle_units("mixtral", "eager", "both"), TOKENS, path="**.experts")
    assert any("`per_expert: true`" in line for line in record["summary"])


class Stacked(nn.Module):
    def __init__(self, mixes=False):
        super().__init__()
        self.mixes = mixes
        self.up, self.down = nn.Parameter(torch.randn(3, 6, 8)), nn.Parameter(torch.randn(3, 8, 2))

    def forward(self, x):
        hidden = (x @ self.up).relu()
        return ((hidden + hidden.mean(0) if self.mixes else hidden) @ self.down).sum(0)


def test_experts_that_mix_their_units_keep_the_same_ones():
    record = narrow(Stacked(mixes=True), torch.randn(4, 6), per_expert=True)
    assert "keep the same indices" in warnings_of(record)["per_expert"]
    assert all(len(change["kept"]) == 6 for change in record["changes"])


class Products(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return x @ self.weight


def test_experts_in_two_modules_keep_their_own_units():
    model = nn.Sequential(Products(3, 6, 8), nn.ReLU(), Products(3, 8, 2))
    for expert in range(3):
        model[0].weight.data[expert, :, expert : expert + 2] = 0
    x = torch.randn(16, 6)
    expected = model(x)
    assert narrow(model, x, per_expert=True)["findings"] == []
    assert model[2].weight.shape == (3, 6, 2)
    torch.testing.assert_close(model(x), expected)


def test_each_experts_units_are_loaded_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(
        f"model: {{_target_: {__name__}.Stacked}}\n"
        "inputs: {x: {shape: [4, 6]}}\n"
        "stages: {narrow: {rules: {all: {keep: 0.5, per_expert: true}}}}"
    )
    assert main(["recipe.yaml", "hydra.run.dir=out"]) == 0
    assert trainprep.load("out", trust=True).down.shape == (3, 4, 2)
    assert main(["recipe.yaml", "hydra.run.dir=plan", "mode=plan"]) == 0
