"""Which tensors a rule writes, and what the run says about the others."""

import math
from collections import OrderedDict

import pytest
import torch
from torch import nn

import trainprep
from tests.helpers import record
from tests.stages.init_helpers import assert_normal, changes, checks, differing, run, snapshot
from trainprep import RecipeError, TrainprepError
from trainprep.stages._init.options import SCHEMES


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 32))
        self.body = nn.Linear(32, 32)
        self.norm = nn.LayerNorm(32)
        self.act = nn.PReLU()
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.act(self.norm(self.body(x + self.cls_token))))


def tied(padding_idx=None):
    embed, head = nn.Embedding(100, 32, padding_idx), nn.Linear(32, 100, bias=False)
    head.weight = embed.weight
    return nn.Sequential(OrderedDict(embed=embed, head=head))


def written(model=None, **rules):
    model = model or Net()
    before = snapshot(model)
    stage = run(model, **rules)
    listed = {path for c in stage["changes"] for path in c.get("aliases", [c["path"]])}
    assert set(differing(model, before)) <= listed
    return {path: change["rule"] for path, change in changes(stage).items()}


def refused(words, model=None, **rules):
    model = model or Net()
    before = snapshot(model)
    with pytest.raises(RecipeError, match=words):
        run(model, **rules)
    assert not differing(model, before)


@pytest.mark.parametrize(
    ("rule", "paths"),
    [
        ({"scheme": "normal"}, "body.weight head.weight"),
        ({"scheme": "normal", "bias": 1}, "body.weight body.bias head.weight head.bias"),
        ({"scheme": "normal", "type": "norm"}, "norm.weight"),
        ({"scheme": "normal", "path": "norm.weight"}, "norm.weight"),
        ({"scheme": "normal", "param": "weight"}, "body.weight norm.weight act.weight head.weight"),
        ({"scheme": "normal", "param": "cls_token"}, "cls_token"),
        ({"scheme": "ones", "param": "bias"}, "body.bias norm.bias head.bias"),
        ({"scheme": "zeros", "path": "norm"}, "norm.weight"),
        ({"bias": 1, "path": "head"}, "head.bias"),
        ({"scheme": "keep", "bias": 1, "path": "head"}, "head.bias"),
        ({"scheme": "eye", "bias": 1, "path": "head.weight"}, "head.weight head.bias"),
        ({"scheme": "eye", "bias": 1, "path": "head", "exclude": "head.bias"}, "head.weight"),
    ],
)
def test_what_a_rule_writes(rule, paths):
    assert list(written(rule=rule)) == paths.split()


def test_buffers_are_written_only_when_meant():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Identity())
    model[2].register_buffer("bias", torch.ones(4, 4).tril())
    assert list(written(model, r={"param": "bias", "scheme": "zeros"})) == ["0.bias", "1.bias"]
    assert list(written(model, r={"bias": 0})) == ["0.bias", "1.bias"]
    rule = {"param": ["running_*", "bias"], "type": "norm", "scheme": "ones"}
    assert list(written(model, r=rule)) == ["1.bias", "1.running_mean", "1.running_var"]


def test_the_later_rule_wins_whole_and_per_tensor():
    model = Net()
    first = {"type": "linear", "scheme": "normal", "std": 9, "scale": 9, "bias": 2}
    rules = written(model, first=first, second={"path": "body", "scheme": "normal"})
    assert (rules["body.weight"], rules["body.bias"]) == ("second", "first")
    assert_normal(model.body.weight, 1)


def test_keep_protects_from_an_earlier_rule():
    rules = written(all={"scheme": "normal"}, but={"path": "head", "scheme": "keep"})
    assert rules == {"body.weight": "all"}


def test_a_rule_that_lost_everything_is_a_warning():
    stage = run(Net(), a={"path": "head", "scheme": "ones"}, b={"scheme": "normal"})
    assert checks(stage) == ["overridden"]


def test_every_scheme_tolerates_the_others_options():
    options = {"low": -1, "high": 1, "std": 0.1, "value": 2, "activation": "tanh", "splits": 2}
    for scheme in SCHEMES:
        layer = nn.Conv1d(4, 4, 3) if scheme == "dirac" else nn.Linear(4, 4)
        before = snapshot(layer)
        run(layer, inputs=torch.randn(9, 4, 4), rule={"scheme": scheme, **options})
        assert differing(layer, before) == ([] if scheme == "keep" else ["weight"])


def test_torchs_spellings_give_the_same_values():
    ours, theirs = Net(), Net()
    rule = {"scheme": "kaiming_normal", "activation": "leaky_relu", "fan_mode": "fan_out"}
    run(ours, rule={**rule, "negative_slope": 0.2, "bias": 0.5, "splits": 2, "scale": 0.1})
    rule = {"scheme": "Kaiming_Normal_", "nonlinearity": "LeakyReLU", "mode": "FAN_OUT"}
    run(theirs, rule={**rule, "a": "0.2", "bias": ".5", "splits": "2", "scale": "1e-1"})
    assert not differing(ours, snapshot(theirs))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"scheme": "kaiming"}, r"rules.r.scheme: .*\n.*Did you mean 'kaiming_"),
        ({"scheme": "my.function"}, "_target_"),
        ({"scheme": ["normal"]}, "rules.r.scheme: should be a scheme's name"),
        ({"scheme": {"std": 1}}, "rules.r.scheme: needs a `_target_`"),
        ({"std": 1, "bias": 0}, "needs a `scheme`"),
        ({"type": "linear"}, "needs a `scheme`"),
        ({"scheme": "eye", "nonlinearity": "rleu"}, r"r.nonlinearity: .*\n.*'relu'"),
        ({"scheme": "eye", "mode": "fan_in", "fan_mode": "fan_in"}, "has both"),
        ({"scheme": "normal", "std": "inf"}, "r.std: should be a finite"),
        ({"scheme": "normal", "scale": "depth"}, "r.scale: .*\n.*residual"),
        ({"scheme": "normal", "bias": "zeros"}, "r.bias: "),
        ({"scheme": "normal", "bias": False}, "r.bias: expected a number"),
        ({"bias": {"prio": 0.1}}, "Did you mean 'prior'"),
        ({"bias": {"prior": 1}}, "below 1"),
        ({"bias": {"prior": [1, 2]}, "path": "head"}, "2 values for 4 outputs"),
        ({"scheme": "trunc_normal", "std": 0.01, "low": 1, "high": 2}, "not multiples"),
        ({"scheme": "normal", "type": "Layernorm"}, "Did you mean 'LayerNorm'"),
        ({"scheme": "normal", "path": "norm"}, "passes over norm"),
        ({"scheme": "xavier_normal", "type": "norm"}, "norm.weight:\n.*two dimensions"),
        ({"scheme": "xavier_normal", "splits": 8}, "head.weight:\n.*does not divide"),
        ({"scheme": "xavier_normal", "activation": "auto"}, "r.activation: needs an example"),
        ({"scheme": "lsuv"}, "r.scheme: needs an example"),
        ({"scheme": "normal", "type": "Net"}, "no weight, only 'cls_token'"),
        ({"forget_bias": 1}, "no LSTM bias"),
        ({"scheme": {"_target_": "torch.nn.init.normal_", "sdt": 1}}, "Did you mean 'std'"),
    ],
)
def test_mistakes_name_the_key_and_write_nothing(rule, words):
    refused(words, fine={"path": "body", "scheme": "zeros"}, r=rule)


def test_mistakes_come_together():
    with pytest.raises(RecipeError) as caught:
        run(Net(), a={"type": "Conv2D", "scheme": "ones"}, b={"path": "haed", "scheme": "ones"})
    assert len(caught.value.problems) == 2


def test_a_constant_must_fit_the_dtype():
    refused("float16 cannot hold", Net().half(), r={"scheme": "constant", "value": 1e6})


class TestTies:
    def test_equal_settings_write_once(self):
        model = tied()
        embed = {"type": "embedding", "scheme": "normal", "std": 0.02}
        stage = run(model, a=embed, b={**embed, "type": "linear", "mean": 0, "gain": 7})
        (change,) = stage["changes"]
        assert change["aliases"] == ["embed.weight", "head.weight"]
        assert not stage["findings"]
        assert model.head.weight is model.embed.weight
        assert_normal(model.head.weight, 0.02)

    @pytest.mark.parametrize("first", [{"path": "embed"}, {}])
    def test_different_settings_name_both_rules(self, first):
        head = {"path": "head", "scheme": "normal", "std": 0.02}
        refused("rules.small: .* 'wide'", tied(), wide={**first, "scheme": "normal"}, small=head)

    def test_a_later_rule_on_all_aliases_settles_it(self):
        a, b = {"path": "embed", "scheme": "ones"}, {"path": "head", "scheme": "zeros"}
        assert written(tied(), a=a, b=b, c={"scheme": "normal"}) == {"embed.weight": "c"}

    def test_a_shared_module(self):
        layer = nn.Linear(4, 4)
        model, zeros = nn.Sequential(layer, layer), {"path": "1", "scheme": "zeros"}
        assert written(model, a={"scheme": "ones"}, b=zeros) == {"0.weight": "b"}
        refused("one tied tensor", model, a={"path": "0", "scheme": "ones"}, b=zeros)

    @pytest.mark.parametrize("path", ["embed", "head"])
    def test_the_padding_row_is_zero(self, path):
        for index, zero_rows in ((0, [0]), (-1, [99]), (None, [])):
            model = tied(index)
            run(model, rule={"path": path, "scheme": "normal"})
            assert model.embed.weight.eq(0).all(1).nonzero().flatten().tolist() == zero_rows

    def test_shared_memory_is_written_in_order_with_a_warning(self):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model[1].weight.data = model[0].weight.data
        stage = run(model, a={"scheme": "normal"}, b={"path": "1", "scheme": "ones"})
        assert checks(stage) == ["shared_memory"]
        assert model[0].weight.eq(1).all()


class TestLoaded:
    def test_loaded_tensors_stay_and_are_reported(self):
        model = Net()
        before = snapshot(model)
        stage = run(model, loaded="body", all={"scheme": "normal", "bias": 0})
        assert differing(model, before) == ["head.weight", "head.bias"]
        assert stage["details"]["loaded"] == ["body.weight", "body.bias"]

    def test_overwrite(self):
        assert "body.weight" in written(loaded="body", all={"scheme": "normal", "overwrite": True})

    def test_nothing_left_fails_unless_optional(self):
        rule = {"path": "body", "scheme": "normal"}
        refused("overwrite: true", loaded="body", r=rule)
        assert not written(loaded="body", r={**rule, "optional": True})


class TestStrict:
    def test_untouched_parameters_are_listed_and_fail(self):
        rule = {"type": ["linear", "norm"], "scheme": "ones", "bias": 0}
        assert run(Net(), r=rule)["details"]["untouched"] == ["cls_token", "act.weight"]
        refused("init.strict: .* cls_token, act.weight", strict=True, r=rule)

    def test_kept_loaded_and_earlier_tensors_count_as_covered(self):
        rules = {
            "a": {"type": "norm", "bias": 0},
            "b": {"param": "*", "exclude": ["head", "body", "norm.bias"], "scheme": "keep"},
        }
        head = {"path": "head", "scheme": "zeros", "bias": 0}
        stages = {
            "build": {"loaded": "body"},
            "init": {"rules": rules},
            "more": {"kind": "init", "strict": True, "rules": {"head": head}},
        }
        manifest = trainprep.prepare({"stages": stages}, Net()).manifest
        assert record(manifest, "more")["details"]["untouched"] == []


def test_overwriting_deliberate_zeros_is_a_warning():
    model, norms = Net(), {"type": "norm", "scheme": "ones"}
    assert not run(model, norms=norms)["findings"]
    nn.init.zeros_(model.norm.weight)
    assert not run(model, norms={**norms, "scheme": "zeros"})["findings"]
    (found,) = run(model, norms=norms)["findings"]
    assert (found["check"], found["path"]) == ("zero_init", "norm.weight")


@pytest.mark.parametrize(
    ("bias", "link", "expected"),
    [
        ({"prior": 0.01}, torch.sigmoid, [0.01] * 4),
        ({"prior": [10, 20, 30, 40]}, lambda b: b.softmax(0), [0.1, 0.2, 0.3, 0.4]),
        ({"prior": [0.5, 0.5, 0.9, 0.1], "link": "sigmoid"}, torch.sigmoid, [0.5, 0.5, 0.9, 0.1]),
        ([1, 2, 3, 4], torch.clone, [1, 2, 3, 4]),
    ],
)
def test_a_bias_from_a_prior(bias, link, expected):
    model = Net()
    run(model, head={"path": "head", "bias": bias})
    assert link(model.head.bias).tolist() == pytest.approx(expected)


def test_scale_multiplies_the_draw_and_not_the_bias():
    plain, halved, residual = Net(), Net(), Net()
    for model, scale in ((plain, 1), (halved, 0.5), (residual, "residual")):
        run(model, r={"scheme": "xavier_uniform", "scale": scale, "bias": 1})
    assert torch.equal(halved.head.weight, plain.head.weight / 2)
    torch.testing.assert_close(residual.head.weight, plain.head.weight / math.sqrt(2))
    assert halved.head.bias.eq(1).all()


def by_fan(tensor, fan_out, times=1):
    return torch.full_like(tensor, fan_out * times)


class Filler:
    def __init__(self, value):
        self.value = value

    def __call__(self, tensor):
        tensor.view(-1).fill_(self.value)


def fails_on_head(tensor, path):
    if path == "head.weight":
        raise ZeroDivisionError("no luck")
    tensor.zero_()


class TestFunctions:
    @pytest.mark.parametrize(
        "rule",
        [
            {"scheme": {"_target_": f"{__name__}.by_fan", "times": 3}},
            {"scheme": {"_target_": f"{__name__}.Filler", "value": 6}, "scale": 2},
            {"scheme": {"_target_": "torch.nn.init.constant_", "_partial_": True, "val": 12}},
            {"_target_": "torch.nn.init.constant_", "val": 12},
        ],
    )
    def test_forms(self, rule):
        model = Net()
        run(model, rule={"path": "head", "bias": 0, **rule})
        assert model.head.weight.eq(12).all()
        assert not model.head.bias.any()

    def test_they_are_seeded_by_the_recipe(self):
        first, second = Net(), Net()
        for model in (first, second):
            run(model, rule={"_target_": "torch.nn.init.normal_", "bias": 0})
        assert not differing(first, snapshot(second))
        assert not torch.equal(first.head.weight, first.body.weight[:4])

    def test_a_failure_says_what_was_written(self):
        with pytest.raises(TrainprepError) as caught:
            run(Net(), mine={"_target_": f"{__name__}.fails_on_head"})
        assert str(caught.value).splitlines() == [
            "stages.init.rules.mine: failed while writing head.weight.",
            "  ZeroDivisionError: no luck",
            "  Already written: body.weight.",
            "  Perhaps partly written: head.weight.",
        ]
        assert record(caught.value.manifest, "init")["status"] == "error"


def test_the_manifest_names_all_that_was_written():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in [*map(str, range(30)), "head"]})
    with pytest.raises(TrainprepError, match="and 10 more") as caught:
        run(model, mine={"_target_": f"{__name__}.fails_on_head"})
    assert "28.weight, 29.weight." in caught.value.manifest["error"]["message"]


def test_a_failure_in_a_thread_says_what_was_written():
    model = Net()
    model.head.weight.data = torch.zeros(1, 32).expand(4, 32)  # its entries cannot differ
    with pytest.raises(TrainprepError, match=r"(?s)writing head.weight.*written: body.weight"):
        run(model, all={"scheme": "normal"})
