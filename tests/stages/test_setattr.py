import copy
import dataclasses
import itertools
import json
import math
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprep
from tests.helpers import findings, record
from tests.zoo import ZOO
from trainprep import RecipeError
from trainprep._recipe import load_recipe
from trainprep._run.runner import Run


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.bn = nn.BatchNorm2d(4)

    def forward(self, x):
        return self.bn(self.conv(self.act(x))) + x


class Pact(nn.Module):
    def __init__(self):
        super().__init__()
        self.clip = nn.Parameter(torch.tensor(10.0))
        self.register_buffer("levels", torch.tensor([4, 4]), persistent=False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.BatchNorm2d(4))
        self.blocks = nn.Sequential(Block(), Block())
        self.drop = nn.Dropout(0.5)
        self.pact = Pact()
        self.fc = nn.Linear(4, 2)
        self.options = {"a": 1, "b": 2}

    def forward(self, x):
        return self.fc(self.drop(self.blocks(self.stem(x)).mean((2, 3))))


def recipe(*rules):
    return {"stages": {"setattr": {"rules": {f"r{i}": rule for i, rule in enumerate(rules)}}}}


def run(*rules, model=None, **more):
    return trainprep.prepare(recipe(*rules), model=Net() if model is None else model, **more)


def preset(name, model, **more):
    return trainprep.prepare({"defaults": [{"stage": name}]}, model=model, **more)


def frozen(model):
    return [name for name, p in model.named_parameters() if not p.requires_grad]


def in_eval(model):
    return [name for name, module in model.train().named_modules() if not module.training]


def replayed(source, manifest, model):
    """What `load` does: the stored plans alone, on a fresh model."""
    loaded = load_recipe(source, handed_in=True)
    fresh = Run(loaded, model)
    for step in loaded.steps:
        if step.kind != "build":
            fresh.replay(step, json.loads(json.dumps(record(manifest, step.name))))
    return model


def test_it_sets_where_the_attribute_is_and_records_old_and_new():
    result = run({"path": "stem", "set": {"momentum": 0.01}})
    assert record(result.manifest, "setattr")["changes"] == [
        {"path": "stem.2", "rule": "r0", "attribute": "momentum", "old": 0.1, "new": 0.01}
    ]
    assert result.model.stem[2].momentum == 0.01
    assert not hasattr(result.model.stem[0], "momentum")


@pytest.mark.parametrize("spelling", ["{path}", {"path": None}])
def test_always_can_give_each_layer_its_path(spelling):
    model = run({"always": True, "set": {"label": spelling}}).model
    assert all(module.label == name for name, module in model.named_modules())


def test_the_later_rule_wins_per_attribute():
    result = run(
        {"type": "batchnorm", "set": {"momentum": 0.5, "eps": 0.1}},
        {"path": "stem", "set": {"momentum": 0.25}},
    )
    assert (result.model.stem[2].momentum, result.model.stem[2].eps) == (0.25, 0.1)
    changes = record(result.manifest, "setattr")["changes"]
    stem = [(c["rule"], c["attribute"], c["old"]) for c in changes if c["path"] == "stem.2"]
    assert stem == [("r0", "eps", 1e-5), ("r1", "momentum", 0.1)]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({"path": "fc"}, ["fc.weight", "fc.bias"]),
        ({"path": "fc.weight"}, ["fc.weight"]),
        ({"param": "bias", "type": "norm", "path": "stem"}, ["stem.2.bias"]),
        (
            {"path": "stem", "exclude": {"type": "norm"}},
            ["stem.0.weight", "stem.0.bias"],
        ),
        (
            {"type": "Block", "exclude": ["blocks.0", {"param": "bias"}]},
            ["blocks.1.conv.weight", "blocks.1.bn.weight"],
        ),
        ({"exclude": [{"type": "Block"}, "stem", "fc"]}, ["pact.clip"]),
        ({"type": "conv", "last": True}, ["blocks.1.conv.weight", "blocks.1.conv.bias"]),
    ],
)
def test_requires_grad_reaches_the_parameters(selector, expected):
    result = run({**selector, "set": {"requires_grad": False}})
    assert frozen(result.model) == expected
    assert [c["path"] for c in record(result.manifest, "setattr")["changes"]] == expected
    assert not any(hasattr(module, "requires_grad") for module in result.model.modules())


def test_unfreezing_reaches_the_optimizer():
    model = Net().requires_grad_(False)
    optimizer = torch.optim.SGD(model.fc.requires_grad_().parameters())
    run({"path": "pact", "set": {"requires_grad": True}}, model=model, optimizer=optimizer)
    assert set(optimizer.param_groups[0]["params"]) == {model.pact.clip, *model.fc.parameters()}


def test_a_frozen_mode_holds():
    rules = [
        {"type": "Block", "exclude": {"type": "ReLU"}, "set": {"training": False}},
        {"path": ["blocks.1", "blocks.0.conv"], "set": {"training": True}},
    ]
    result = run(*rules)
    fresh = replayed(recipe(*rules), result.manifest, Net())
    model = result.model
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh):
        assert in_eval(each) == ["blocks.0", "blocks.0.bn"]
        each(torch.randn(2, 3, 4, 4))
        assert [block.bn.num_batches_tracked for block in each.blocks] == [0, 1]
    assert not any(module.training for module in model.eval().modules())
    assert in_eval(run({"set": {"training": True}}, model=model).model) == []


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"type": "batchnorm", "set": {"momentun": 0.1}}, r"set\.momentun: (?s:.*)'momentum'"),
        ({"type": "norm", "optional": True, "set": {"momentun": 0.1}}, "momentum"),
        ({"path": "fc", "set": {"out_features": 7}}, r"set\.out_features: (?s:.*)`replace`"),
        ({"path": "fc", "always": True, "set": {"out_features": 7}}, "`replace`"),
        ({"type": "conv", "set": {"kernel_size": 5}}, "`replace`"),
        ({"path": "fc", "set": {"bias": False}}, "`replace`"),
        ({"path": "fc", "set": {"bias": None}}, "`replace`"),
        ({"type": "Block", "set": {"act": "gelu"}}, "`replace`"),
        ({"always": True, "set": {"extra": {"_target_": "torch.nn.GELU"}}}, "`replace`"),
        ({"set": {"eval": True}}, "training: false"),
        ({"set": {"p": 1.5}}, "probability"),
        ({"set": {"eps": "tiny"}}, "is the number"),
        ({"set": {"training": "maybe"}}, "true or false"),
        ({"set": {"levels": 0.5}}, "cannot hold"),
        ({"set": {"levels": [1, 2, 3]}}, "does not fill"),
        ({"set": {"option.a": 1}}, "'options'"),
        ({"set": {"__class__": 1}}, "not the name"),
        ({"set": {}}, "is empty"),
        ({"param": "bias", "set": {"eps": 1}}, "selects tensors"),
        ({"path": "drop", "set": {"requires_grad": False}}, "no parameter"),
        ({"path": "re:stem", "set": {"requires_grad": False}}, "nothing below"),
        ({"path": "stme", "set": {"requires_grad": False}}, "'stem'"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_set(rule, words):
    model = Net()
    with pytest.raises(RecipeError, match=words):
        run({"set": {"momentum": 0.9}}, rule, model=model)
    assert model.stem[2].momentum == 0.1


def test_a_setter_that_raises_undoes_the_rest():
    model = Net()
    model.config = dataclasses.make_dataclass("Config", ["rate"], frozen=True)(1)
    with pytest.raises(RecipeError, match=r"config\.rate refuses"):
        run({"set": {"training": False, "clip": 1, "p": 0, "config.rate": 2}}, model=model)
    assert (in_eval(model), model.pact.clip.item(), model.drop.p) == ([], 10, 0.5)


def test_values_take_the_form_of_the_old_ones_also_on_replay():
    rules = [
        {"set": {"clip": 6, "levels": [2, 8], "p": "0.25", "momentum": "None", "eps": "inf"}},
        {"type": "conv", "set": {"stride": 2, "dilation": [1, 2]}},
        {"set": {"options.a": 5}},
    ]
    model = Net()
    clip = model.pact.clip
    manifest = run(*rules, model=model).manifest
    assert model.pact.clip is clip
    for each in (model, replayed(recipe(*rules), manifest, Net())):
        assert isinstance(each.pact.clip, nn.Parameter)
        assert (each.pact.clip.item(), each.pact.levels.tolist()) == (6, [2, 8])
        assert (each.drop.p, each.stem[2].momentum, each.stem[2].eps) == (0.25, None, math.inf)
        assert (each.stem[0].stride, each.stem[0].dilation) == ((2, 2), (1, 2))
        assert each.options == {"a": 5, "b": 2}


def test_settings_that_torch_keeps_a_copy_of_take_effect():
    conv = nn.Conv2d(1, 1, 3, padding_mode="reflect")
    run({"set": {"padding": 1}}, model=conv)
    assert conv(torch.ones(1, 1, 5, 5)).shape == (1, 1, 5, 5)

    encoder, x = ZOO["transformer_encoder"].make().eval(), torch.randn(2, 3, 32)
    run({"set": {"activation": {"_target_": "torch.tanh", "_partial_": True}}}, model=encoder)
    expected = encoder(x)
    with torch.no_grad():
        torch.testing.assert_close(encoder(x), expected)


@pytest.mark.parametrize(
    "spelling", [{"config.use_cache": False}, {"config": {"use_cache": False}}]
)
def test_a_shared_config_is_set_once(spelling):
    result = run({"set": spelling}, model=ZOO["llama"].make(), overrides=["seed=1"])
    assert result.model.config.use_cache is False
    assert record(result.manifest, "setattr")["changes"] == [
        {"path": "", "rule": "r0", "attribute": "config.use_cache", "old": True, "new": False}
    ]


def test_a_config_value_that_layers_copied_warns():
    manifest = run({"set": {"config.attention_dropout": 0}}, model=ZOO["llama"].make()).manifest
    assert [(f["check"], f["path"]) for f in findings(manifest)] == [
        ("stale_copy", "model.layers.0.self_attn")
    ]


def test_inplace_beside_a_skip_connection_is_reported():
    x = torch.randn(2, 3, 4, 4)
    rule = {"type": "ReLU", "set": {"inplace": True}}
    result = run(rule, inputs=x)
    assert [(f["check"], f["path"]) for f in findings(result.manifest)] == [
        ("inplace", "blocks.0.act")
    ]
    assert result.model.stem[2].num_batches_tracked == 0
    assert findings(run({**rule, "path": "stem"}, inputs=x).manifest) == []


@dataclasses.dataclass
class Sample:
    x: torch.Tensor


class Boxed(nn.Module):
    def __init__(self, box, skips):
        super().__init__()
        self.act, self.box, self.skips = nn.ReLU(), box, skips

    def forward(self, sample):
        return self.box(x=self.act(sample.x) + (sample.x if self.skips else 0))


@pytest.mark.parametrize("box", [Sample, types.SimpleNamespace])
@pytest.mark.parametrize("skips", [False, True])
def test_inplace_is_judged_inside_objects_too(box, skips):
    sample = box(x=torch.tensor([[-1.0, 2.0]]))
    result = run({"set": {"inplace": True}}, model=Boxed(box, skips), inputs=(sample,))
    assert [f["check"] for f in findings(result.manifest)] == (["inplace"] if skips else [])
    assert sample.x.tolist() == [[-1, 2]]


def steps_for(stage, rule, layer, count):
    """How many lines and calls it takes to apply `count` rules to twice the layers."""
    model = nn.Sequential(*(layer() for _ in range(2 * count)))
    rules = {f"r{i}": {"path": str(2 * i), **rule} for i in range(count)}
    loaded = load_recipe({"stages": {stage: {"rules": rules}}}, handed_in=True)
    job, steps = Run(loaded, model), itertools.count()

    def step(frame, event, argument):
        next(steps)
        return step if frame.f_globals.get("__name__", "").startswith("trainprep") else None

    before = sys.gettrace()
    sys.settrace(step)
    try:
        changes = job.execute(loaded.steps[-1])["changes"]
    finally:
        sys.settrace(before)
    assert len({change["rule"] for change in changes}) == count
    return next(steps)


def test_the_work_grows_with_the_rules_and_layers_not_with_their_product():
    rule = {"set": {"requires_grad": False, "training": False, "p": 0.1, "dropout_rates": 0.2}}

    def layer():
        return nn.Sequential(nn.Linear(1, 1), nn.Dropout())

    _, few, many = (steps_for("setattr", rule, layer, count) for count in (1, 10, 100))
    assert many < 10.5 * few


@pytest.mark.parametrize(
    ("name", "missed"),
    [
        ("transformer_encoder", "layers.0.self_attn.dropout = 0.1"),
        ("llama", "model.layers.0.self_attn.attention_dropout = 0.1"),
        ("lstm", "a rate in the code of the model"),
    ],
)
def test_a_rule_over_dropout_layers_warns_of_the_other_rates(name, missed):
    rule = {"type": "dropout", "optional": True, "set": {"p": 0}}
    (found,) = findings(run(rule, model=ZOO[name].make()).manifest)
    assert missed in found["message"]


def test_a_rule_that_finds_no_dropout_layer_says_where_the_rates_are():
    with pytest.raises(RecipeError, match=r"elsewhere: dropout = 0\.3"):
        run({"type": "Dropout", "set": {"p": 0}}, model=nn.LSTM(2, 2, 2, dropout=0.3))
    assert findings(run({"type": "Dropout", "set": {"p": 0}}).manifest) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_no_dropout_makes_two_train_forwards_equal(name):
    model, batch = ZOO[name].make(), ZOO[name].batch()
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():  # a zero scale would hide the dropout before it
                parameter.fill_(0.1)
        result = preset("no_dropout", model)
        assert findings(result.manifest) == []
        assert in_eval(model) == []
        if name == "fasterrcnn":  # its losses sample boxes at random
            model, batch = model.backbone, {"x": torch.stack(batch["images"])}
        first, second = (torch.utils._pytree.tree_leaves(model(**batch))[0] for _ in range(2))
    assert torch.equal(first, second)


def test_a_hard_coded_rate_is_stopped_in_copies_too():
    source = {"defaults": [{"stage": "no_dropout"}]}
    result, batch = preset("no_dropout", ZOO["lstm"].make()), ZOO["lstm"].batch()
    fresh = replayed(source, result.manifest, ZOO["lstm"].make())
    for model in (pickle.loads(pickle.dumps(result.model)), fresh):
        assert torch.equal(model(**batch), model(**batch))
        assert model.training


def test_a_rate_that_forward_reads_from_a_config():
    class Configured(nn.Module):
        def __init__(self):
            super().__init__()
            self.config = types.SimpleNamespace(hidden_dropout=0.5)
            self.hidden_dropout = self.config.hidden_dropout

        def forward(self, x):
            return F.dropout(x, self.config.hidden_dropout)

    assert preset("no_dropout", Configured()).model(torch.ones(32)).eq(1).all()


def test_no_dropout_says_what_stays_random():
    class Noisy(nn.Module):
        def forward(self, x):
            x = F.dropout(x, 0.2, self.training)
            return x + torch.randn_like(x) if self.training else x

    manifest = preset("no_dropout", Noisy(), inputs=torch.ones(4, 4)).manifest
    assert [f["check"] for f in findings(manifest)] == ["missed_dropout", "still_random"]


def test_frozen_batchnorm():
    model = preset("frozen_batchnorm", Net()).model
    norms = ["stem.2", "blocks.0.bn", "blocks.1.bn"]
    assert in_eval(model) == norms
    assert frozen(model) == [f"{norm}.{name}" for norm in norms for name in ("weight", "bias")]


def test_linear_probe_trains_the_head_or_else_the_classifier():
    def trainable(model):
        return [name for name, p in model.named_parameters() if p.requires_grad]

    model = preset("linear_probe", Net()).model
    assert trainable(model) == ["fc.weight", "fc.bias"]
    assert {"stem.2", "drop"} <= set(in_eval(model))
    source = {"stages": {"head": {"out_features": 3}}}
    x = torch.ones(2, 3, 4, 4)
    model = trainprep.prepare(source, Net(), x, overrides=["+stage=linear_probe"]).model
    assert trainable(model) == ["task_head.weight", "task_head.bias"]


@pytest.mark.parametrize(
    ("padding", "values"),
    [
        (0, {"padding": "same"}),
        (1, {"padding": "valid"}),
        ("same", {"padding": 0}),
        ("same", {"padding": [2, 1]}),
        ("same", {"dilation": 2}),
    ],
)
def test_a_reflecting_convolution_pads_as_one_constructed_that_way(padding, values):
    arguments = {"padding": padding, "padding_mode": "reflect"}
    conv, expected = (
        nn.Conv2d(1, 1, (3, 4), **arguments),
        nn.Conv2d(1, 1, (3, 4), **arguments | values),
    )
    expected.load_state_dict(conv.state_dict())
    x = torch.randn(1, 1, 9, 9)
    assert torch.equal(run({"set": values}, model=conv).model(x), expected(x))


def test_a_value_that_breaks_the_forward_is_reported():
    harmless, x = {"set": {"eps": 0.1}}, torch.randn(2, 3, 4, 4)
    typo = {"path": "blocks.1", "set": {"padding_mode": "reflekt"}}
    [found] = findings(run(harmless, typo, inputs=x).manifest)
    assert (found["check"], found["path"]) == ("breaks_forward", "blocks.1.conv")
    assert "'reflekt' by rule 'r1'" in found["message"]
    assert findings(run(harmless, inputs=x).manifest) == []
    assert findings(run(typo, inputs=x[:, :1]).manifest) == []
