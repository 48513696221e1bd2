"""Init warns when it writes over values that somebody set on purpose."""

import copy

import pytest
import torch
from torch import nn

import trainprep
from tests.helpers import findings
from tests.zoo import ZOO
from trainprep.core._construct.programs import Program

TYPES = ["linear", "attention", "embedding"]
RULE = {"type": TYPES, "optional": True, "scheme": "normal", "bias": 0}


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))


def made(kind):
    model = nn.ModuleDict({"net": mlp(), "table": nn.Embedding(10, 16), "head": nn.Linear(8, 4)})
    if kind == "deepcopy":
        model["teacher"] = copy.deepcopy(model.net).requires_grad_(False)
    elif kind == "trainable copy":
        model["teacher"] = torch.optim.swa_utils.AveragedModel(model.net)
    elif kind == "copied in":
        model["teacher"] = mlp()
        for own, other in zip(model.teacher.parameters(), model.net.parameters(), strict=True):
            own.data.copy_(other.data)
    elif kind == "zeros":
        nn.init.zeros_(model.net[2].weight)
    elif kind == "prior":
        nn.init.constant_(model.head.bias, -4.6)
    elif kind == "partial prior":
        model.head.bias.data[:1].fill_(-4.6)
    elif kind == "frequencies":
        model.head.bias.data.copy_(torch.tensor([0.1, 0.2, 0.3, 0.4]).log())
    elif kind == "table":
        model["table"] = nn.Embedding.from_pretrained(torch.arange(160.0).view(10, 16))
    elif kind == "clones":
        model["stack"] = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 3)
    elif kind == "zero head":
        nn.init.zeros_(model.head.weight)
        nn.init.zeros_(model.head.bias)
    elif kind == "empty":
        model.net[2].weight = nn.Parameter(torch.empty(512, 512))
    return model


def checks(model, rule=RULE, /, **recipe):
    recipe = {"seed": 0, "stages": {"init": {"rules": {"all": rule}}}, **recipe}
    return [(f["check"], f["path"]) for f in findings(trainprep.prepare(recipe, model).manifest)]


def built(kind, rule=RULE, **recipe):
    return checks(None, rule, model={"_target_": f"{__name__}.made", "kind": kind}, **recipe)


EXPECTED = {
    "deepcopy": [("twin", "net.0.weight")],
    "trainable copy": [("twin", "net.0.weight")],
    "copied in": [("twin", "net.0.weight")],
    "zeros": [("zero_init", "net.2.weight")],
    "prior": [("bias_prior", "head.bias")],
    "partial prior": [("bias_prior", "head.bias")],
    "frequencies": [("bias_prior", "head.bias")],
    "table": [("frozen", "table.weight")],
    "plain": [],
    "clones": [],
    "zero head": [],
}


@pytest.mark.parametrize("kind", EXPECTED)
def test_built_and_handed_in_models_get_the_same_warning(kind):
    assert built(kind) == checks(made(kind)) == EXPECTED[kind]
    assert built(kind, {**RULE, "overwrite": True}) == []


def test_memory_that_nothing_wrote_is_not_taken_for_zeros():
    assert built("empty") == []


def test_excluding_only_the_copy_still_parts_the_two():
    assert built("deepcopy", {**RULE, "exclude": "teacher"}) == [("twin", "net.0.weight")]
    assert built("deepcopy", {**RULE, "exclude": ["teacher", "net"]}) == []


@pytest.mark.parametrize("kind", ["plain", "copied in", "zeros", "prior"])
def test_no_postponed_fill_runs(monkeypatch, kind):
    ran = []
    monkeypatch.setattr(Program, "run", lambda program, storage: ran.append(program))
    assert built(kind) == EXPECTED[kind] and not ran


def test_a_plan_knows_only_what_is_frozen():
    assert built("table", mode="plan") == EXPECTED["table"]
    assert built("zeros", mode="plan") == []


def test_what_the_recipe_froze_is_no_warning():
    freeze = {"rules": {"all": {"set": {"requires_grad": False}}}}
    assert checks(mlp(), stages={"setattr": freeze, "init": {"rules": {"all": RULE}}}) == []


def test_a_model_from_transformers_from_pretrained(tmp_path):
    import transformers

    ZOO["bert"].make().base_model.save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).train()
    assert checks(model, {**RULE, "path": "classifier"}) == []
    stages = {"build": {"loaded": {"exclude": "classifier"}}, "init": {"rules": {"all": RULE}}}
    assert checks(copy.deepcopy(model), stages=stages) == []
    assert checks(model) == [("pretrained", "bert.embeddings.word_embeddings.weight")]


def test_a_trained_model_from_timm():
    import timm

    model = timm.create_model("resnet10t", num_classes=3)
    convs = {"type": "conv", "scheme": "normal"}
    assert checks(model, convs) == []
    for _ in range(2):
        model(torch.randn(2, 3, 32, 32)).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
    assert checks(model, {**RULE, "path": "fc"}) == []
    assert checks(model, convs) == [("pretrained", "conv1.0.weight")]


def test_a_copy_of_a_pretrained_model_without_shifts_in_its_norms(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    ZOO["llama"].make().base_model.save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).train()
    assert checks(copy.deepcopy(model), {**RULE, "path": "score"}) == []
    assert checks(copy.deepcopy(model)) == [("pretrained", "model.embed_tokens.weight")]
    assert checks(transformers.AutoModel.from_config(model.config)) == []


def test_the_bias_that_torch_draws_for_a_bilinear_layer_is_no_prior():
    assert checks(nn.Bilinear(1, 9, 64), {"scheme": "normal", "bias": 0}) == []


def test_overwrite_does_not_excuse_a_norms_zeros():
    model = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4).requires_grad_(False))
    nn.init.zeros_(model[0].weight)
    rule = {"type": "norm", "scheme": "constant", "value": 2, "overwrite": True}
    assert checks(model, rule) == [("zero_init", "0.weight")]
