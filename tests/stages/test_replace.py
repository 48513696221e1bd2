import pytest
import torch
from torch import nn

import trainprep
from tests.helpers import findings, record
from tests.stages.test_setattr import Net, in_eval, replayed, steps_for
from tests.zoo import ZOO
from trainprep import RecipeError
from trainprep._recipe import load_recipe
from trainprep._run.runner import Run

GELU = {"_target_": "torch.nn.GELU"}
GROUPS = {
    "type": "batchnorm",
    "with": {"_target_": "torch.nn.GroupNorm", "num_groups": 2},
    "from_old": {"num_channels": "num_features"},
}
SAME = {"in_features": "in_features", "out_features": "out_features", "bias": "bias"}


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.delta = nn.Linear(base.in_features, base.out_features)


class Doubled(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return 2 * self.base(x)


def pretrained():
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.ones(2, 2)}, strict=False)
    return layer


def classifier(path="fc", classes=5):
    linear = {"_target_": "torch.nn.Linear", "out_features": classes}
    return {"path": path, "with": linear, "from_old": {"in_features": "in_features"}}


def recipe(*rules, seed=0):
    named = {f"r{i}": rule for i, rule in enumerate(rules)}
    return {"seed": seed, "stages": {"replace": {"rules": named}}}


def run(*rules, model=None, seed=0, **more):
    model = Net() if model is None else model
    return trainprep.prepare(recipe(*rules, seed=seed), model=model, **more)


def changed(result):
    return [change["path"] for change in record(result.manifest, "replace")["changes"]]


def test_the_three_usual_swaps_and_their_replay():
    rules, x = [classifier(), GROUPS, {"type": "ReLU", "with": GELU}], torch.randn(2, 3, 4, 4)
    result = run(*rules, inputs=x)
    fresh = replayed(recipe(*rules), result.manifest, Net())
    for model in (result.model, fresh):
        assert [type(layer) for layer in model.stem] == [nn.Conv2d, nn.GELU, nn.GroupNorm]
        assert model(x).shape == (2, 5)
    assert torch.equal(fresh.fc.weight, result.model.fc.weight)
    assert findings(result.manifest) == []
    first = record(result.manifest, "replace")["changes"][0]
    assert first == {"path": "stem.1", "rule": "r2", "old": "ReLU", "new": "GELU"}


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({"path": "blocks"}, ["blocks"]),
        ({"type": ["Block", "ReLU"]}, ["stem.1", "blocks.0", "blocks.1"]),
        ({"path": "stem", "exclude": "stem.0"}, ["stem.1", "stem.2"]),
        ({"type": "LSTM", "optional": True}, []),
    ],
)
def test_it_takes_the_outermost_matches(selector, expected):
    assert changed(run({**selector, "with": GELU})) == expected


def test_a_shared_layer_is_swapped_under_every_parent():
    act = nn.ReLU()
    model = nn.Sequential(act, nn.Sequential(act), act)
    model.plain = {"deep": [(act, 1)]}
    assert changed(run({"path": "1.0", "with": GELU}, model=model)) == ["0"]
    assert isinstance(model[0], nn.GELU)
    assert model[0] is model[1][0] is model[2] is model.plain["deep"][0][0]


def test_new_values_depend_on_the_seed_and_the_path_alone():
    def weights(*rules, seed=0):
        model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
        return [layer.weight for layer in run(*rules, model=model, seed=seed).model]

    both = weights(classifier("0"), classifier("1"))
    assert torch.equal(both[1], weights(classifier("1"))[1])
    assert not torch.equal(*both)
    assert not torch.equal(both[1], weights(classifier("1"), seed=1)[1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_device_dtype_and_mode_are_kept(device):
    pinned = {"stages": {"setattr": {"rules": {"a": {"path": "stem", "set": {"training": False}}}}}}
    model = trainprep.prepare(pinned, Net().to(device, torch.float64)).model
    model.blocks[0].eval()
    run(GROUPS, {"type": "ReLU", "with": {"_target_": "torch.nn.PReLU"}}, model=model)
    assert {(p.dtype, p.device.type) for p in model.parameters()} == {(torch.float64, device)}
    assert [block.bn.training for block in model.blocks] == [False, True]
    assert in_eval(model) == ["stem", "stem.0", "stem.1", "stem.2"]


def test_the_optimizer_holds_every_parameter_and_no_stale_one():
    model = Net()
    rest = [p for name, p in model.named_parameters() if not name.startswith("fc")]
    optimizer = torch.optim.Adam([{"params": model.fc.parameters(), "lr": 1}, {"params": rest}])
    model(torch.randn(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    run(classifier(), {**GROUPS, "carry_weights": True}, model=model, optimizer=optimizer)
    assert set(optimizer.param_groups[0]["params"]) == set(model.fc.parameters())
    assert set(optimizer.param_groups[1]["params"]) == set(rest)
    assert set(optimizer.state) == set(rest) - {model.pact.clip}


def test_loaded_stays_true():
    adapter = {"path": "0", "with": {"_target_": Adapter}, "from_old": {"base": "self"}}
    carried = {**classifier("1", 2), "carry_weights": True}
    own = {"path": "4", "with": {"_target_": pretrained}}
    loaded = load_recipe(recipe(adapter, carried, classifier("2"), own), handed_in=True)
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(5)))
    job = Run(loaded, model)
    job.execute(loaded.steps[0])
    job.context.loaded.update(model.state_dict())
    job.execute(loaded.steps[1])
    assert job.context.loaded == {"0.base.weight", "1.weight", "3.weight", "4.weight"}


def test_a_tie_is_carried_or_its_loss_is_reported():
    rule = {"path": "lm_head", "with": {"_target_": "torch.nn.Linear"}, "from_old": SAME}
    result = run({**rule, "carry_weights": True}, model=ZOO["gpt2"].make())
    assert result.model.lm_head.weight is result.model.transformer.wte.weight
    assert result.model.lm_head.bias is None
    assert findings(result.manifest) == []
    (found,) = findings(run(rule, model=result.model).manifest)
    assert "transformer.wte.weight" in found["message"]


def test_carrying_from_transformers_conv1d_transposes():
    model, batch = ZOO["gpt2"].make().eval(), ZOO["gpt2"].batch()
    expected = model(**batch).logits
    rule = {"type": "Conv1D", "with": {"_target_": "torch.nn.Linear"}, "carry_weights": True}
    run({**rule, "from_old": {"in_features": "nx", "out_features": "nf"}}, model=model)
    torch.testing.assert_close(model(**batch).logits, expected)


def test_a_weight_that_is_copied_transposed_stays_loaded():
    rule = {"type": "Conv1D", "with": {"_target_": "torch.nn.Linear"}, "carry_weights": True}
    rule["from_old"] = {"in_features": "nx", "out_features": "nf"}
    loaded, model = load_recipe(recipe(rule), handed_in=True), ZOO["gpt2"].make()
    job, keys = Run(loaded, model), set(model.state_dict()) - {"transformer.h.0.mlp.c_fc.weight"}
    job.execute(loaded.steps[0])
    job.context.loaded.update(keys)
    job.execute(loaded.steps[1])
    assert job.context.loaded == keys


def test_the_fused_encoder_does_not_bypass_a_new_layer():
    model, batch = ZOO["transformer_encoder"].make().eval(), ZOO["transformer_encoder"].batch()
    run({"type": "LayerNorm", "with": {"_target_": "torch.nn.Identity"}}, model=model)
    expected = model(**batch)
    with torch.no_grad():
        torch.testing.assert_close(model(**batch), expected)


def test_a_lost_activation_and_a_broken_forward_warn():
    manifest = run(GROUPS, model=ZOO["regnety_002"].make()).manifest
    assert [found["check"] for found in findings(manifest)] == ["lost_activation"]
    wrong = {**classifier(), "from_old": {"in_features": "out_features"}}
    manifest = run(wrong, inputs=torch.ones(2, 3, 4, 4)).manifest
    assert [(f["check"], f["path"]) for f in findings(manifest)] == [("breaks_forward", "fc")]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({**GROUPS, "from_old": {"num_channels": "features"}}, r"num_channels: .*\n.*num_features"),
        ({**GROUPS, "from_old": {}}, r"r1\.with: (?s:.*)While replacing stem\.2"),
        ({**GROUPS, "from_old": {"num_groups": "eps"}}, "both `with` and `from_old`"),
        ({"path": "fc", "with": {"_target_": "builtins.dict"}}, "should make a torch.nn.Module"),
        ({"path": "fc", "with": {"_target_": "torch.nn.GELUU"}}, "GELU"),
        ({"path": "fc"}, r"r1\.with: is required"),
        ({"with": GELU}, "whole model"),
        ({"param": "bias", "with": GELU}, "acts on layers"),
        ({"path": "blocks.0.bn", "with": GELU}, "inside what other rules replace"),
        ({**classifier(), "carry_weights": True}, "no tensor of the new layers"),
    ],
)
def test_mistakes_leave_the_model_untouched(rule, words):
    model = Net()
    before = list(model.modules())
    with pytest.raises(RecipeError, match=words):
        run({"path": "blocks.0", "with": GELU}, rule, model=model)
    assert list(model.modules()) == before


def test_the_fetched_layer_of_a_cut_can_be_replaced():
    source, x = recipe({"path": "stem.1", "with": GELU}), torch.randn(2, 3, 4, 4)
    source["stages"] = {"prune": {"fetch": "stem.1"}, **source["stages"]}
    model = trainprep.prepare(source, Net(), x).model
    torch.testing.assert_close(model(x), nn.functional.gelu(model.stem[0](x)))


@pytest.mark.parametrize("wrapped", ["1.0", "1"])
def test_a_cut_returns_what_a_wrapper_makes_of_the_fetched_layer(wrapped):
    layer, x = nn.Linear(2, 2), torch.randn(3, 2)
    model = nn.Sequential(nn.Identity(), nn.Sequential(layer, nn.ReLU()), nn.Linear(2, 2))
    source = recipe({"path": wrapped, "with": {"_target_": Doubled}, "from_old": {"base": "self"}})
    source["stages"] = {"prune": {"fetch": "1.0"}, **source["stages"]}
    trainprep.prepare(source, model, x)
    assert torch.equal(model(x), layer(x) * (2 if wrapped == "1.0" else 1))


@pytest.mark.parametrize(
    ("layer", "rule"),
    [
        (nn.PReLU, {"with": "torch.nn.PReLU", "carry_weights": True}),
        (nn.ReLU, {"with": "torch.nn.PReLU"}),
    ],
)
def test_the_work_grows_with_the_rules_and_layers_not_with_their_product(layer, rule):
    _, few, many = (steps_for("replace", rule, layer, count) for count in (1, 5, 50))
    assert many < 10.5 * few


def test_plan_mode_shows_the_same_changes():
    huge = classifier(classes=10**6)
    source = {"model": {"_target_": Net}, **recipe(huge, {**GROUPS, "carry_weights": True})}
    freeze = {"set": {"requires_grad": False, "training": False, "eps": 0.1, "dropout_rates": 0}}
    source["stages"] |= {"setattr": {"rules": {"all": freeze}}, "head": {"out_features": 2}}
    source["inputs"] = {"x": {"shape": [2, 3, 4, 4]}}
    real, dry = (trainprep.prepare({**source, "mode": mode}) for mode in ("prep", "plan"))
    for name in ("replace", "setattr", "head"):
        for key in ("changes", "summary"):
            assert record(dry.manifest, name)[key] == record(real.manifest, name)[key]
    assert all(isinstance(p, torch._subclasses.FakeTensor) for p in dry.model.parameters())


@pytest.mark.parametrize(
    "new", ["torch.nn.Linear", nn.Linear, {"_target_": "torch.nn.Linear", "_partial_": True}]
)
def test_short_forms_make_the_same_layer(new):
    long = run({"path": "fc", "with": {"_target_": "torch.nn.Linear"}, "from_old": SAME})
    short = run({"path": "fc", "with": new, "from_old": list(SAME)})
    assert torch.equal(short.model.fc.weight, long.model.fc.weight)
    assert changed(short) == changed(long)


def test_the_short_form_is_located_with_the_recipe():
    with pytest.raises(RecipeError, match=r"r0\.with: cannot find 'torch\.nn\.GELLU'"):
        load_recipe(recipe({"type": "ReLU", "with": "torch.nn.GELLU"}), handed_in=True)
