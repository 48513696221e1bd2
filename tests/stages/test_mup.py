"""muP's classes and values, and the coordinate check."""

import copy
import math

import pytest
import torch
from torch import nn

import trainprep
from tests.stages.mup_models import WIDTH, decoder, gpt2, mlp, of_width, recipe, transformer, vit
from trainprep._report.html import render_report
from trainprep.models import DeepMLP

CHECK = {"key": "vars.width", "values": [32, 128], "seeds": 1}
OPTIMIZERS = {"adam": {"name": "adamw"}, "sgd": {"name": "sgd", "lr": 0.01}}


def record_of(result):
    return next(record for record in result.manifest["stages"] if record["kind"] == "mup")


def classes(result):
    return {change["path"]: change["rule"] for change in record_of(result)["changes"]}


def unscaled(source, *overrides):
    return trainprep.prepare(source, overrides=["stages.mup=null", *overrides]).model


def factors(model, plain):
    """What each parameter was multiplied by."""
    pairs = zip(model.named_parameters(), plain.parameters(), strict=True)
    return {
        name: pytest.approx((own.norm() / old.norm()).item(), rel=1e-5)
        for (name, own), old in pairs
        if old.any()
    }


def init(**rule):
    return {"init": {"rules": {"all": {"type": "linear", "param": "weight", **rule}}}}


@pytest.mark.parametrize(
    ("before", "first", "hidden", "readout"),
    [
        ({}, 1, 1, 0.5),
        (init(scheme="normal", std=0.02), 1, 0.5, 0.25),
        (init(scheme="kaiming_normal", activation="relu"), 1, 1, 0.5),
        (init(scheme="xavier_uniform"), (160 / 64) ** 0.5, 1, 0.25 * (138 / 42) ** 0.5),
        (init(scheme="orthogonal"), 2, 1, 0.5),
    ],
)
def test_the_std_is_a_factor_on_the_base_models_however_it_was_drawn(
    before, first, hidden, readout
):
    source = recipe(mlp(), before=before)
    found = factors(trainprep.prepare(source).model, unscaled(source))
    assert [found[f"{name}.weight"] for name in ("linear0", "linear1", "fc")] == [
        first,
        hidden,
        readout,
    ]
    # torch draws biases by fan-in too, and muP keeps the base model's.
    assert [found[f"{name}.bias"] for name in ("linear0", "linear1", "fc")] == [1, 2, 2]


def test_nothing_changes_at_the_base_width():
    source = recipe(gpt2(), width=32)
    model = trainprep.prepare(source).model
    assert all(map(torch.equal, model.parameters(), unscaled(source).parameters()))
    (group,) = trainprep.mup_groups(model, torch.optim.AdamW, lr=0.1)
    assert group["lr"] == 0.1


def test_each_tensors_class_is_listed():
    found = classes(trainprep.prepare(recipe(gpt2(n_inner=64))))
    names = "wte.weight h.0.attn.c_attn.weight h.0.attn.c_attn.bias ln_f.weight"
    names += " h.0.mlp.c_fc.weight h.0.mlp.c_fc.bias h.0.mlp.c_proj.weight"
    expected = ["input", "hidden", "vector", "readout", "readout", "fixed", "input"]
    assert [found[f"transformer.{name}"] for name in names.split()] == expected

    found = classes(trainprep.prepare(recipe(decoder("Mixtral", num_key_value_heads=1))))
    assert {rule for path, rule in found.items() if "experts" in path} == {"hidden"}
    assert found["model.layers.0.self_attn.k_proj.weight"] == "readout"

    found = classes(trainprep.prepare({**recipe(vit()), "mode": "plan"}))
    inside = {path.split(".", 2)[2]: rule for path, rule in found.items() if ".embeddings." in path}
    assert inside["patch_embeddings.projection.weight"] == "input"
    assert inside["position_embeddings"] == inside["cls_token"] == "vector"


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_it_trains_as_explicit_multipliers_do(kind):
    """On GPT-2 with a tied readout, a fused qkv and a head size that grows, with m = 4."""
    source = recipe(gpt2(n_head=2, n_layer=1))
    ours, theirs = (m.double().eval() for m in (trainprep.prepare(source).model, unscaled(source)))
    hidden = [p for name, p in theirs.named_parameters() if ".h." in name and p.ndim == 2]
    rest = [p for p in theirs.parameters() if all(p is not each for each in hidden)]
    for weight in hidden:
        weight.data /= 2
    theirs.lm_head.register_forward_pre_hook(lambda _, args: args[0] / 4)
    halve_queries = torch.tensor([0.5] * 128 + [1] * 256)
    theirs.transformer.h[0].attn.c_attn.register_forward_hook(lambda *a: a[2] * halve_queries)
    rates = (0.01 / 4, 0.01) if kind is torch.optim.Adam else (0.01, 0.04)
    groups = [{"params": p, "lr": lr} for p, lr in zip((hidden, rest), rates, strict=True)]
    tokens, logits = torch.arange(32).view(2, 16), []
    for model, own in ((ours, trainprep.mup_groups(ours, kind, lr=0.01)), (theirs, groups)):
        optimizer = kind(own)
        for _ in range(3):
            output = model(tokens, labels=tokens)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        logits.append(output.logits)
    torch.testing.assert_close(*logits, atol=1e-5, rtol=0)


def test_scaled_embeddings_and_a_gain_that_is_stored_less_one():
    """Gemma multiplies its tied table's rows by the square root of the width."""
    source = recipe(decoder("Gemma", head_dim=16, num_key_value_heads=of_width("w//16")))
    model = trainprep.prepare(source).model.model
    assert model.embed_tokens.weight.std().item() == pytest.approx(0.01, rel=0.05)
    assert model.norm.weight.unique().tolist() == pytest.approx([0.5 - 1])


def test_a_factor_that_the_code_has_on_a_tied_readout_counts():
    """T5 divides by the square root of its width."""
    tokens = dict.fromkeys(("input_ids", "decoder_input_ids"), gpt2()["inputs"]["input_ids"])
    sizes = {"vocab_size": 50, "d_model": WIDTH, "d_kv": 4, "d_ff": 8, "num_layers": 1}
    t5 = transformer("T5ForConditionalGeneration", "T5Config", tokens, None, **sizes)
    gain = trainprep.prepare(recipe(t5)).model.decoder.final_layer_norm.weight
    assert gain.unique().tolist() == [0.5]


def test_queries_that_are_drawn_by_the_head_size_too_look_fresh():
    """T5 has attention's scale in their std, which muP takes from 1 / m to 1 / m ** 1.5."""
    tokens = dict.fromkeys(("input_ids", "decoder_input_ids"), gpt2()["inputs"]["input_ids"])
    sizes = {"vocab_size": 50, "d_model": WIDTH, "d_kv": WIDTH, "num_heads": 1, "num_layers": 1}
    source = recipe(transformer("T5Model", "T5Config", tokens, None, d_ff=8, **sizes))
    plain = unscaled(source)
    result = trainprep.prepare(source, copy.deepcopy(plain))
    assert record_of(result)["findings"] == []
    assert factors(result.model, plain)["encoder.block.0.layer.0.SelfAttention.q.weight"] == 0.5


class Tied(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.layer = nn.Embedding(50, width), nn.Linear(width, width)

    def forward(self, input_ids):
        return self.layer(self.table(input_ids)).tanh() @ self.table.weight.T


def test_a_tied_readout_that_cannot_be_scaled_is_said_and_the_check_names_it():
    model = {"model": {"_target_": f"{__name__}.Tied", "width": WIDTH}, "inputs": gpt2()["inputs"]}
    with pytest.raises(trainprep.CheckFailed) as failure:
        trainprep.prepare(recipe(model, coordinate_check=CHECK))
    tied, check = record_of(failure.value)["findings"]
    assert (tied["check"], tied["path"], check["paths"]) == ("mup_readout", "table.weight", [""])


def test_without_a_batch_the_last_norm_takes_the_readouts_factor():
    result = trainprep.prepare(recipe({"model": gpt2()["model"]}))
    assert result.model.transformer.ln_f.weight.unique().tolist() == [0.25]
    assert "head size" in record_of(result)["unknown"]


def test_loaded_and_trained_weights_keep_their_values(tmp_path):
    source, weight = recipe(mlp()), torch.randn(10, 128)
    torch.save({"fc.weight": weight}, tmp_path / "head.pt")
    result = trainprep.prepare(recipe(mlp(), before={"build": {"weights": tmp_path / "head.pt"}}))
    assert torch.equal(result.model.fc.weight, weight)
    assert "1 loaded tensor not rescaled: only the rates are" in record_of(result)["summary"]

    model = DeepMLP(32, 128, 3)
    model.linear1.weight.data *= 10
    before = copy.deepcopy(model)
    result = trainprep.prepare(source, model)
    assert all(map(torch.equal, model.parameters(), before.parameters()))
    assert [found["check"] for found in record_of(result)["findings"]] == ["mup_values"]


def test_a_handed_in_model_is_scaled_once():
    source, model = recipe(mlp()), DeepMLP(32, 128, 3)
    before = copy.deepcopy(model)
    for _ in range(2):
        trainprep.prepare(source, model)
        assert factors(model, before)["fc.weight"] == 0.5


def test_the_base_goes_through_the_earlier_stages_and_a_preset_comes_first():
    source = recipe(mlp(), before={"head": {"out_features": 3}})
    assert classes(trainprep.prepare(source))["fc.weight"] == "readout"
    result = trainprep.prepare({"defaults": [{"stage": "gpt2"}, "_self_"], **recipe(gpt2())})
    std = result.model.transformer.h[0].mlp.c_fc.weight.std().item()
    assert std == pytest.approx(0.01, rel=0.02)

    source = recipe(mlp())
    source["stages"] |= init(scheme="zeros")
    (found,) = record_of(trainprep.prepare(source))["findings"]
    assert found["check"] == "mup_order" and "after: init" in found["message"]


def test_a_layer_that_is_drawn_after_the_stage_is_said():
    def warned(kind, rule, width=128, **keys):
        source = recipe(mlp(), width) | keys
        source["stages"][kind] = {"rules": {"new": rule}}
        found = trainprep.prepare(source).manifest["stages"][-1]["findings"]
        return [each["path"] for each in found if each["check"] == "mup_order"]

    linear = {"_target_": "torch.nn.Linear", "in_features": WIDTH, "out_features": 4}
    rule = {"path": "fc", "with": linear}
    assert warned("replace", rule) == warned("replace", rule, mode="plan") == ["fc.weight"]
    assert warned("replace", rule, width=32) == []
    assert warned("narrow", {"keep": 0.5}) == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base": None}, "needs `base`"),
        ({"base": ["vars.widht=32"]}, "base: cannot build the model with vars.widht=32"),
        ({"base": ["vars.width"]}, "base: cannot build the model with vars.width"),
        ({"base": ["+vars.other=32"]}, "base: changes the shape of no parameter"),
        ({"base": ["vars.width=32", "model.depth=2"]}, "has nothing like linear2.weight"),
        ({"base": ["vars.width=32", "model.depth=4"]}, "only the base model has linear3.weight"),
        ({"coordinate_check": {**CHECK, "values": [8, 8]}}, "needs two widths"),
        ({"coordinate_check": {**CHECK, "key": "seed"}}, "key: seed changes the shape of no"),
    ],
)
def test_mistakes_name_their_key(keys, message):
    with pytest.raises(trainprep.RecipeError, match=f"(?s)stages.mup.*{message}"):
        trainprep.prepare(recipe(mlp(), **keys))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", [decoder, gpt2, vit, mlp])
def test_the_check_passes_with_mup_and_fails_without(model, optimizer):
    source = {**recipe(model(), 32, coordinate_check=CHECK), "optimizer": OPTIMIZERS[optimizer]}
    record = record_of(trainprep.prepare(source))
    assert record["findings"] == [] and record["metrics"]["slope"] < 0.3
    source["stages"]["mup"] = {"scale": False, "coordinate_check": CHECK}
    with pytest.raises(trainprep.CheckFailed) as failure:
        trainprep.prepare(source)
    record = record_of(failure.value)
    (found,) = record["findings"]
    layers = {layer["path"]: layer for layer in record["details"]["coordinate_check"]["layers"]}
    narrow, wide = layers[found["path"]]["changes"]
    assert found["check"] == "coordinate_check" and found["path"] and record["changes"] == []
    assert found["value"] == pytest.approx(math.log(wide / narrow, 4), abs=0.01)
    page = render_report(failure.value.manifest, "")
    assert page.count('<g class="curve c8">') == len(found["paths"])
    assert f"<title>{found['path']}: slope" in page


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_base_without_width_is_refused():
    with pytest.raises(trainprep.RecipeError, match=r"has nothing like linear0\.weight"):
        trainprep.prepare(recipe(mlp(), base=["vars.width=0"]))


class Branching(DeepMLP):
    def forward(self, input):
        output = super().forward(input)
        return output if output.sum() > 0 else -output


def test_a_forward_or_an_earlier_stage_may_need_values():
    source = recipe(mlp(), before=init(scheme="lsuv"))
    assert classes(trainprep.prepare(source))["linear1.weight"] == "hidden"
    source = recipe(mlp())
    source["model"]["_target_"] = f"{__name__}.Branching"
    record = record_of(trainprep.prepare(source))
    assert "unknown" not in record and record["findings"] == []
