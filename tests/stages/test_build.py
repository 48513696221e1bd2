from pathlib import Path

import pytest
import torch
from torch import nn

import trainprep
from tests.helpers import ROOT, findings, record
from tests.zoo import ZOO
from trainprep import RecipeError, prepare
from trainprep.core._trace.fake import is_fake

NET = {"_target_": f"{__name__}.Net"}
HEAD = {"rules": {"head": {"path": "head", "scheme": "normal", "std": 3}}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(16, 4)
        self.register_buffer("features", torch.randn(5), persistent=False)

    def forward(self, x):
        return self.head(self.body(x))


def resting():
    model = Net().eval()
    model.extra = {"drop": nn.Dropout().eval()}
    return model


def lazy():
    return nn.Sequential(nn.Linear(8, 6), nn.LazyLinear(3), nn.LazyBatchNorm1d())


def on_meta():
    return nn.Linear(2, 2, device="meta")


class Peek(trainprep.Stage):
    effect = "check"

    def plan(self, model, context):
        return {"largest": max(p.abs().max().item() for p in model.parameters())}


def same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stages", [{}, {"build": {"defer": False}, "init": HEAD}])
def test_without_deferring_the_bits_are_the_plain_constructors(stages):
    model = prepare({"seed": 3, "model": NET, "stages": stages}).model
    torch.manual_seed(3)
    same(model.body, Net().body)


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_zoo_models_have_the_plain_bits_and_nothing_loaded(name):
    spec = {"_target_": "tests.zoo.build", "name": name}
    result = prepare({"seed": 2, "model": spec, "stages": {"build": {"defer": False}}})
    torch.manual_seed(2)
    same(result.model, ZOO[name].make())
    assert record(result.manifest, "build")["details"]["loaded"] == []
    assert findings(result.manifest) == []


@pytest.mark.parametrize(("defer", "draws"), [(True, 1), (False, 2)])
def test_what_init_overwrites_is_not_drawn_first(defer, draws):
    rules = {"first": {"path": "body.0", "scheme": "kaiming_normal", "activation": "auto"}}
    stages = {"build": {"defer": defer}, "init": {"rules": rules}}
    with torch.profiler.profile(record_shapes=True) as profile:
        prepare({"model": NET, "inputs": {"x": {"shape": [2, 8]}}, "stages": stages})
    ran = [e for e in profile.events() if e.name == "aten::uniform_" and not e.cpu_children]
    weights = {tuple(event.input_shapes[0]) for event in ran} & {(16, 8), (4, 16)}
    assert len(weights) == draws and (4, 16) in weights


def test_untouched_tensors_do_not_depend_on_the_rules():
    def run(seed, **rule):
        rules = {"some": {"scheme": "zeros", **rule}}
        return prepare({"seed": seed, "model": NET, "stages": {"init": {"rules": rules}}}).model

    first, second = run(0, path="head.weight"), run(0, type="linear")
    assert torch.equal(first.body[0].bias, second.body[0].bias)
    assert torch.equal(first.features, second.features)
    assert not torch.equal(first.features, run(1, type="linear").features)
    assert first.body[1].running_var.eq(1).all() and first.body[0].weight.abs().max() < 0.36


def test_a_users_stage_sees_values():
    stages = {
        "init": HEAD,
        "peek": {"_target_": f"{__name__}.Peek"},
        "again": {"kind": "init", **HEAD},
    }
    result = prepare({"model": NET, "stages": stages})
    largest = record(result.manifest, "peek")["details"]["largest"]
    assert largest == max(p.abs().max().item() for p in result.model.parameters())


def test_a_built_model_is_in_train_mode():
    result = prepare({"model": {"_target_": f"{__name__}.resting"}})
    assert all(module.training for module in result.model.modules())
    assert result.model.extra["drop"].training and findings(result.manifest) == []


def test_a_handed_in_model_keeps_its_modes_with_a_warning():
    model = Net()
    assert findings(prepare({}, model).manifest) == []
    model = Net()
    model.body.eval()
    (found,) = findings(prepare({}, model).manifest, "warning")
    assert (found["check"], found["paths"]) == ("eval_mode", ["body"])
    assert model.training and not model.body[1].training


def test_unregistered_parameters_are_named():
    model = Net()
    model.extra = [nn.ReLU(), {"y": nn.Sequential(nn.Linear(2, 2))}, model.head]
    model.scales = (nn.Parameter(torch.ones(1)),)
    found = findings(prepare({}, model).manifest, "warning")
    assert [each["paths"] for each in found] == [["extra.1.y"], ["scales.0"]]
    assert "will not train" in found[0]["message"]


@pytest.mark.parametrize("mode", ["prep", "plan"])
def test_a_model_on_meta_is_refused(mode):
    with pytest.raises(RecipeError, match="meta device"):
        prepare({"mode": mode, "model": {"_target_": f"{__name__}.on_meta"}})


@pytest.mark.parametrize("mode", ["prep", "plan"])
def test_a_target_must_give_a_module(mode):
    with pytest.raises(RecipeError, match=r"model._target_: gave a Tensor"):
        prepare({"mode": mode, "model": {"_target_": "torch.ones", "size": [2]}})


@pytest.mark.parametrize("mode", ["prep", "plan"])
def test_lazy_layers_are_materialised_from_the_batch(mode):
    recipe = {"model": {"_target_": f"{__name__}.lazy"}, "inputs": {"input": {"shape": [2, 8]}}}
    result = prepare(
        {
            **recipe,
            "mode": mode,
            "stages": {"init": {"rules": {"a": {"path": 0, "scheme": "ones"}}}},
        }
    )
    assert type(result.model[1]) is nn.Linear and result.manifest["parameters"]["before"] == 81
    assert all(
        is_fake(p) if mode == "plan" else p.isfinite().all() for p in result.model.parameters()
    )


@pytest.mark.parametrize("loaded", ["body", ["body.0"], {"type": "linear", "exclude": "head"}])
def test_declared_tensors_are_protected(loaded):
    model = Net()
    before = model.body[0].weight.clone()
    init = {"rules": {"all": {"type": "linear", "scheme": "zeros"}}}
    prepare({"stages": {"build": {"loaded": loaded}, "init": init}}, model)
    assert torch.equal(model.body[0].weight, before) and not model.head.weight.any()


def test_loaded_takes_everything_or_names_its_typo():
    manifest = prepare({"stages": {"build": {"loaded": True}}}, Net()).manifest
    assert set(record(manifest, "build")["details"]["loaded"]) == {*Net().state_dict(), "features"}
    with pytest.raises(RecipeError, match=r"stages.build.loaded.path: 'bdy'(.|\n)*'body'"):
        prepare({"stages": {"build": {"loaded": "bdy"}}}, Net())


GROUPS = sorted(path.stem for path in Path(ROOT, "conf/model").glob("*.yaml"))
SMALLER = {
    "torchvision": ["model.name=squeezenet1_1", "model.num_classes=3"],
    "timm": ["model.model_name=test_resnet", "model.num_classes=3"],
    "transformers": [
        "model.config.model_type=gpt_neox",
        "+model.config={hidden_size: 32, num_hidden_layers: 2, num_attention_heads: 2}",
        "+model.config={intermediate_size: 64, vocab_size: 100}",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "group",
    [pytest.param(g, marks=[pytest.mark.pretrained] * ("pretrained" in g)) for g in GROUPS],
)
def test_each_model_group_builds_a_model_that_fits_its_inputs(group):
    recipe = {"defaults": [{"model": group}], "stages": {"verify": {"backward": False}}}
    manifest = prepare(recipe, overrides=SMALLER.get(group, [])).manifest
    assert manifest["status"] == "passed" and record(manifest, "verify")["details"]["layers"]
