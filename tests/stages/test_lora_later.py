"""Later stages, a fit, a resume and `load` on a model with adapters, ours or the user's."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainprep
from tests.helpers import findings, record
from tests.pipeline.data_parts import VOCABULARY, reviews, saved, write_csv
from tests.pipeline.training_parts import FIT, Result, same
from tests.stages.lora_parts import (
    HERE,
    IDS,
    Net,
    adapted,
    decoder,
    lora,
    prepared,
    trainable,
    wrapped,
)
from trainprep import RecipeError

peft = pytest.importorskip("peft")


@pytest.fixture(params=["ours", "wrapped"])
def model(request):
    """With adapters on `stem` and `block.fc`."""
    if request.param == "wrapped":
        return wrapped()
    return prepared(Net(), lora=lora(path=["stem", "block.fc"])).model


def changed_by(model, **stages):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    prepared(model, **stages)
    after = model.state_dict().items()
    return {k.removeprefix("base_model.model.") for k, v in after if not torch.equal(v, before[k])}


@pytest.mark.parametrize(
    ("selector", "layers"),
    [
        ({"type": "linear"}, ["stem.base_layer", "block.fc.base_layer", "fc"]),
        ({"path": "stem"}, ["stem.base_layer"]),
        ({"path": "stem.weight"}, ["stem.base_layer"]),
        ({"path": "re:stem"}, ["stem.base_layer"]),
        ({"type": "linear", "exclude": "block.fc"}, ["stem.base_layer", "fc"]),
        ({"path": "**.lora_B"}, ["stem.lora_B.default", "block.fc.lora_B.default"]),
    ],
)
@pytest.mark.parametrize("kind", ["init", "sparsify"])
def test_a_rule_writes_adapters_only_by_name(model, kind, selector, layers):
    if kind == "sparsify":
        for name in trainable(model):
            nn.init.normal_(model.get_parameter(name))
    rule = selector | ({"scheme": "normal", "std": 0.1} if kind == "init" else {"amount": 0.5})
    changed = changed_by(model, **{kind: {"rules": {"rule": rule}}})
    assert {name for name in changed if "bias" not in name} == {f"{x}.weight" for x in layers}


def test_verify_finds_nothing_in_fresh_adapters(model):
    assert findings(prepared(model, verify={}).manifest) == []


def test_verify_fails_if_both_factors_are_zero(model):
    zero = {"rules": {"a": {"path": "**.lora_A", "scheme": "zeros"}}}
    with pytest.raises(trainprep.CheckFailed, match="never get a gradient"):
        prepared(model, init=zero, verify={})


def test_a_layer_thaws_by_the_path_that_it_had(model):
    before = trainable(model)
    prepared(model, setattr={"rules": {"a": {"path": "stem.bias", "set": {"requires_grad": True}}}})
    (thawed,) = trainable(model) - before
    assert thawed.endswith("stem.base_layer.bias")


def test_narrow_is_refused_with_the_right_order(model):
    with pytest.raises(RecipeError, match="before the adapters are added"):
        prepared(model, narrow={"rules": {"a": {"path": "stem", "keep": 0.5}}})


def test_replace_takes_plain_layers_and_refuses_adapted_ones(model):
    new = {"with": {"_target_": "torch.nn.Linear", "in_features": 16, "out_features": 5}}
    with pytest.raises(RecipeError, match="selects layers with adapters"):
        prepared(model, replace={"rules": {"a": {"type": "linear", **new}}})
    prepared(model, replace={"rules": {"a": {"path": "fc", **new}}})
    assert model(torch.ones(2, 4)).shape == (2, 5) and model.fc.weight.requires_grad


def test_a_head_that_peft_copied_is_found_by_its_path():
    model = wrapped(modules_to_save=["norm"])
    nn.init.uniform_(model.block.norm.original_module.weight, 0.5, 1.5)
    copy = model.block.norm.modules_to_save["default"]
    copy.load_state_dict(model.block.norm.original_module.state_dict())
    rule = {"path": "block.norm.weight", "scheme": "constant", "value": 2}
    result = prepared(model, init={"rules": {"a": rule}}, verify={})
    assert copy.weight.eq(2).all()
    assert findings(result.manifest) == []


def test_the_config_follows_a_removed_block():
    stages = {"lora": lora(path="transformer.h.[02].attn.c_attn")}
    stages |= {"prune": {"remove": "transformer.h.1"}}
    inputs = {"input_ids": {"shape": [2, 5], "dtype": "int64", "high": 12}}
    model = trainprep.prepare({"inputs": inputs, "stages": stages}, decoder(3)).model
    again = peft.inject_adapter_in_model(model.peft_config["default"], decoder(2))
    assert adapted(again) == adapted(model) == [f"transformer.h.{at}.attn.c_attn" for at in (0, 1)]


def test_an_optimizer_that_is_handed_in_gets_the_adapters():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainprep.prepare({"stages": {"lora": lora(path="fc")}}, model, optimizer=optimizer)
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    assert model.fc.lora_B["default"].weight.any()


@pytest.mark.parametrize(
    "recipe",
    [
        {"model": {"_target_": f"{HERE}.Net"}, "stages": {"lora": lora(r=2, dropout=0.1)}},
        {"model": {"_target_": f"{HERE}.wrapped"}},
    ],
)
def test_a_resume_and_load_give_the_unbroken_runs_model(recipe, tmp_path):
    whole = Result(tmp_path, FIT | recipe)
    half = Result(tmp_path, FIT | recipe, "trainer.max_epochs=1")
    resumed = Result(tmp_path, FIT | recipe, f"ckpt_path={half.directory}")
    assert same(resumed.weights(), whole.weights())
    moved = {k for k, v in half.weights().items() if not torch.equal(v, whole.weights()[k])}
    loaded = trainprep.load(resumed.directory, trust=True)
    assert moved and moved == trainable(loaded)
    assert same(loaded.state_dict(), whole.weights())


def test_a_plan_counts_what_a_run_trains(tmp_path):
    recipe = {"model": saved(tmp_path / "m", "bert", "")}
    recipe["model"]["_target_"] = "transformers.AutoModelForSequenceClassification.from_pretrained"
    recipe |= {"inputs": {"input_ids": {"shape": [2, 5], "dtype": "int64", "high": 12}}}
    init = {"rules": {"new": {"type": "linear", "scheme": "normal", "std": 0.02}}}
    recipe |= {"stages": {"lora": lora(type="linear", r=2), "init": init, "verify": {}}}
    run = trainprep.prepare(recipe)
    plan = trainprep.prepare(recipe | {"mode": "plan"})
    assert findings(run.manifest) == []
    assert {n for n in trainable(run.model) if "lora_" not in n} == {
        "classifier.weight",
        "classifier.bias",
    }
    assert {c["path"] for c in record(run.manifest, "init")["changes"]} == {"classifier.weight"}
    assert record(plan.manifest, "lora")["changes"] == record(run.manifest, "lora")["changes"]
    assert plan.manifest["parameters"] == run.manifest["parameters"]


def test_a_plan_takes_dora_on_convolutions():
    recipe = {"model": {"_target_": "trainprep.models.SmallConvNet", "width": 2}}
    recipe |= {"inputs": {"x": {"shape": [2, 3, 8, 8]}}, "stages": {"lora": lora(dora=True)}}
    plan, run = (trainprep.prepare(recipe | {"mode": mode}) for mode in ("plan", "prep"))
    assert plan.manifest["parameters"] == run.manifest["parameters"]


@pytest.mark.parametrize(("tied", "spare"), [(True, 4), (False, 0)])
def test_only_the_rows_of_added_tokens_train(tied, spare, tmp_path):
    known, options = len(VOCABULARY), {"tie_word_embeddings": tied}
    model = saved(tmp_path / "m", "gpt2", "ForCausalLM", vocab_size=known + spare, **options)
    path = write_csv(tmp_path / "t.csv", [(f"{text} <a> <b>",) for text, _ in reviews()], ["text"])
    recipe = FIT | {"model": model, "task": "causal_lm", "trainer": {"max_epochs": 4}}
    recipe |= {"data": {"_target_": "trainprep.data.table", "train": path}}
    recipe |= {"processor": {"add_tokens": ["<a>", "<b>"]}}
    recipe |= {"stages": {"lora": lora(path="**.c_attn"), "verify": {}}}
    run = Result(tmp_path, recipe)
    assert run.metrics and findings(run.job()) == []
    loaded = trainprep.load(run.directory, trust=True).eval()
    assert loaded(torch.tensor([[6, 6, known]])).logits[0, -1].argmax() == known + 1
    table = load_file(tmp_path / "m/model.safetensors")["transformer.wte.weight"]
    rows = loaded.transformer.wte(torch.arange(known + 2))
    assert torch.equal(rows[:known], table[:known])
    assert not torch.equal(rows[known], rows[known + 1])
    assert Result(tmp_path, recipe, f"ckpt_path={run.directory}", "trainer.max_epochs=5").metrics
    assert Result(tmp_path, recipe, "mode=plan").status == 0


def test_a_handed_in_head_that_grew_stays_frozen_but_for_the_added_rows(tmp_path):
    from transformers import AutoModelForCausalLM

    saved(tmp_path, "gpt2", "ForCausalLM", tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).train()
    recipe = {"processor": {"add_tokens": ["<a>"]}, "stages": {"lora": lora(path="**.c_attn")}}
    recipe["stages"]["verify"] = {}
    recipe["inputs"] = {"input_ids": {"shape": [4, 8], "dtype": "int64", "high": len(VOCABULARY)}}
    assert findings(trainprep.prepare(recipe, model).manifest) == []
    rest = [model.get_parameter(name).shape for name in trainable(model) if "lora_" not in name]
    assert rest == [(1, 16), (1, 16)]


@pytest.mark.parametrize("form", ["adapter", "pretrained"])
def test_the_export_opens_without_trainprep(form, tmp_path):
    from transformers import AutoModelForSequenceClassification as Classifier

    model = saved(tmp_path / "m", "bert", "") | {"num_labels": 3}
    model["_target_"] = "transformers.AutoModelForSequenceClassification.from_pretrained"
    data = {"_target_": "trainprep.data.table", "train": write_csv(tmp_path / "t.csv", reviews(30))}
    rules = {"a": {"path": "**.query", "r": 2}, "b": {"path": "**.value", "r": 4, "alpha": 16}}
    recipe = FIT | {"model": model, "data": data, "stages": {"lora": {"rules": rules}}}
    run = Result(tmp_path, recipe, f"save.format={form}")
    if form == "adapter":
        base = Classifier.from_pretrained(tmp_path / "m", num_labels=3)
        opened = peft.PeftModel.from_pretrained(base, run.directory / form)
    else:
        opened = Classifier.from_pretrained(run.directory / form)
    expected = trainprep.load(run.directory, trust=True).eval()(IDS).logits
    torch.testing.assert_close(opened.eval()(IDS).logits, expected)
