"""The lora stage: which layers get adapters, what trains, and what it refuses."""

import copy
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprep
from tests.helpers import findings, record
from tests.stages.lora_parts import IDS, INPUTS, Net, adapted, decoder, lora, prepared, trainable
from trainprep import RecipeError

peft = pytest.importorskip("peft")


def test_only_the_selected_layer_is_adapted_also_by_its_config():
    model = prepared(Net(), lora=lora(path="fc")).model
    assert type(model) is Net and adapted(model) == ["fc"]
    assert trainable(model) == {"fc.lora_A.default.weight", "fc.lora_B.default.weight"}
    again = peft.inject_adapter_in_model(model.peft_config["default"], Net())
    assert adapted(again) == ["fc"]


@pytest.mark.parametrize("more", [{}, {"init": "gaussian"}, {"rslora": True}, {"dora": True}])
def test_the_outputs_stay_and_each_kind_of_layer_learns(more):
    layers = nn.Embedding(12, 6), nn.Conv1d(5, 4, 3), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(*layers)
    expected, base = model(IDS).detach(), {p: p.detach().clone() for p in model.parameters()}
    trainprep.prepare({"stages": {"lora": lora(r=2, **more)}}, model)
    assert adapted(model) == ["0", "1", "3"]
    tolerance = 1e-6 if "dora" in more else 0
    torch.testing.assert_close(model(IDS), expected, rtol=0, atol=tolerance)
    start = {n: p.detach().clone() for n, p in model.named_parameters() if "lora_" in n}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(IDS).square().mean().backward()
        optimizer.step()
    assert all(torch.equal(now, then) for now, then in base.items())
    assert not any(torch.equal(model.get_parameter(name), then) for name, then in start.items())


def test_each_rule_has_its_own_settings_and_the_later_wins():
    rules = {"all": {"type": "linear"}, "last": {"path": "fc", "r": 2, "alpha": 6, "dropout": 0.5}}
    result = prepared(Net(), lora={"r": 4, "rules": rules})
    again = peft.inject_adapter_in_model(result.model.peft_config["default"], Net())
    for model in (result.model, again):
        sizes = [(x.r["default"], x.scaling["default"]) for x in (model.block.fc, model.fc)]
        assert sizes == [(4, 1), (2, 3)]
    assert result.model.fc.lora_dropout["default"].p == 0.5
    assert result.model.block.fc.lora_dropout["default"].p == 0
    total = sum(p.numel() for p in result.model.parameters() if p.requires_grad)
    assert record(result.manifest, "lora")["metrics"]["trainable"] == total


def test_the_seed_alone_decides_the_adapters():
    def drawn(seed):
        model = Net()
        state = torch.get_rng_state()
        trainprep.prepare({"seed": seed, "stages": {"lora": lora(path="fc")}}, model)
        assert torch.equal(state, torch.get_rng_state())
        return model.fc.lora_A["default"].weight

    assert torch.equal(drawn(1), drawn(1)) and not torch.equal(drawn(1), drawn(2))


def test_a_half_precision_base_gets_float32_adapters():
    model = prepared(Net().bfloat16(), lora=lora(type="linear")).model
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    assert model(torch.ones(2, 4).bfloat16()).dtype == torch.bfloat16


def test_an_adapter_takes_its_layers_mode():
    model = prepared(Net().eval(), lora=lora(path="fc", dropout=0.5)).model
    assert not any(module.training for module in model.modules())


def test_train_names_what_trains_in_full():
    model = prepared(Net(), lora=lora(type="linear") | {"train": ["fc", {"type": "norm"}]}).model
    assert adapted(model) == ["stem", "block.fc"]
    whole = {name for name in trainable(model) if "lora_" not in name}
    assert whole == {"fc.weight", "fc.bias", "block.norm.weight", "block.norm.bias"}


@pytest.mark.parametrize("order", [("head", "lora"), ("lora", "head")])
def test_the_head_stages_layer_trains_and_gets_no_adapter(order):
    stages = {"head": {"out_features": 2}, "lora": lora(type="linear")}
    model = prepared(Net(), **{name: stages[name] for name in order}).model
    assert adapted(model) == ["stem", "block.fc", "fc"]
    assert {"task_head.weight", "task_head.bias"} < trainable(model)


@pytest.mark.parametrize("order", [("prune", "lora"), ("lora", "prune")])
def test_a_layer_that_a_cut_drops_has_no_adapter_to_train(order):
    stages = {"prune": {"fetch": "block"}, "lora": lora(type="linear")}
    model = prepared(Net(), **{name: stages[name] for name in order}).model
    model(torch.randn(3, 4)).square().sum().backward()
    assert {name.partition(".lora_")[0] for name in trainable(model)} == {"stem", "block.fc"}
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_a_pretrained_models_new_head_trains_in_full(tmp_path):
    pytest.importorskip("transformers", minversion="5")  # 4 leaves no mark on what it loaded
    from transformers import AutoModelForSequenceClassification

    decoder().save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    result = trainprep.prepare({"stages": {"lora": lora(type="linear")}}, model)
    assert len(adapted(model)) == 8
    assert "merge the adapters before `save_pretrained`" in result.summary()
    assert {name for name in trainable(model) if "lora_" not in name} == {"score.weight"}


class Bypass(Net):
    def forward(self, x):
        return F.linear(self.block(self.stem(x)), self.fc.weight)


def test_a_layer_that_is_never_called_gets_no_adapter():
    result = prepared(Bypass(), lora=lora(type="linear"))
    assert adapted(result.model) == ["stem", "block.fc"]
    assert [(f["check"], f["path"]) for f in findings(result.manifest)] == [("not_adapted", "fc")]
    with pytest.raises(RecipeError, match="an adapter would never run"):
        prepared(Bypass(), lora=lora(path="fc"))


def test_a_table_that_only_lends_its_weight_gets_no_adapter():
    """As T5's `shared` does."""
    model = Net()
    model.shared = nn.Linear(4, 16)
    model.shared.weight = model.stem.weight
    with pytest.raises(RecipeError, match="an adapter would never run"):
        prepared(model, lora=lora(path="shared"))
    assert adapted(prepared(model, lora=lora(path="stem")).model) == ["stem"]


def test_torchs_encoder_layer_uses_its_adapters_in_inference_too():
    model = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True).eval()
    x = torch.randn(2, 3, 8)
    recipe = {"inputs": {"src": {"shape": [2, 3, 8]}}, "stages": {"lora": lora(type="linear")}}
    result = trainprep.prepare(recipe, model)
    assert adapted(model) == ["linear1", "linear2"]
    assert "not_adapted" in {each["check"] for each in findings(result.manifest)}
    nn.init.normal_(model.linear2.lora_B["default"].weight)
    expected = model(x)
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected)


def test_what_a_merge_would_lose_is_a_warning():
    sparse = {"rules": {"half": {"path": "fc", "amount": 0.5}}}
    result = prepared(Net(), sparsify=sparse, lora=lora(type="linear"))
    assert [(f["check"], f["path"]) for f in findings(result.manifest)] == [
        ("merge_fills_in", "fc")
    ]
    result = trainprep.prepare({"stages": {"lora": lora(path="lm_head")}}, decoder())
    (found,) = findings(result.manifest)
    assert found["check"] == "tied" and "transformer.wte" in found["message"]


class Peeks(Net):
    def forward(self, x):
        return super().forward(x) + self.fc.offset


def peeking():
    model = Peeks()
    model.fc.offset = 1.0
    return model


def squashed():
    """It tells the layer's class from PEFT's, and so takes another branch."""
    model = Net()
    model.block.register_forward_hook(
        lambda block, _, out: out.tanh() if isinstance(block.fc, nn.Linear) else out
    )
    return model


def grouped():
    layers = {"up": nn.Unflatten(1, (4, 1)), "conv": nn.Conv1d(4, 6, 1, groups=2)}
    return nn.Sequential(OrderedDict(fc=nn.Linear(4, 4), **layers))


@pytest.mark.parametrize(
    ("make", "stage", "said"),
    [
        (Net, lora(type="norm"), r"rules\.all: selects only LayerNorm"),
        (Net, lora(path="fx"), r"rules\.all\.path: 'fx' matches no"),
        (Net, lora(r=0), r"rules\.all\.r"),
        (Net, {"rules": {}}, "has no rule"),
        (Net, {"rules": {"a": {"dora": True}, "b": {}}}, "differ in `dora`"),
        (Net, lora(path="fc") | {"train": "fc"}, "`train` takes them"),
        (peeking, lora(), r"rules\.all: the forward fails once PEFT has wrapped fc \(Linear"),
        (squashed, lora(), r"outputs change once PEFT has wrapped block\.fc "),
        (grouped, lora(r=3), r"rules\.all: PEFT cannot adapt conv"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_model_as_it_was(make, stage, said):
    model = make()
    before = copy.deepcopy(model)
    with pytest.raises(RecipeError, match=said):
        prepared(model, lora=stage)
    assert repr(model) == repr(before) and trainable(model) == trainable(before)
    assert not hasattr(model, "peft_config")


def test_a_second_lora_stage_is_refused():
    with pytest.raises(RecipeError, match="has PEFT's adapters already, at fc"):
        prepared(Net(), lora=lora(path="fc"), more=lora(path="stem") | {"kind": "lora"})


def test_a_missing_peft_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(RecipeError, match=r"pip install .?trainprep\[peft\]"):
        trainprep.prepare({"inputs": INPUTS, "stages": {"lora": lora()}}, Net())
