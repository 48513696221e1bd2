"""What the runner measures after any stage: lost loaded values, and unread attributes."""

import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import trainprep
from tests.helpers import findings, record
from tests.zoo import ZOO
from trainprep._report.narrator import Narrator

X = torch.ones(4, 16)
LOADED = {"build": {"loaded": True}}
GELU = {"_target_": "torch.nn.functional.gelu", "_partial_": True}
HIDDEN, HEAD = 32 * 32 + 32, 32 * 3 + 3


def mlp():
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)
    return nn.Sequential(*layers)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(32, 3), mlp()[:4]

    def forward(self, x):
        return self.head(self.body(x).flatten(1) * 2)


class TwoHeads(HeadFirst):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(32, 3)

    def forward(self, x):
        features = self.body(x)
        return self.other(features), self.head(features)


class Edit(trainprep.Stage):
    """A user's stage that says nothing of what it does."""

    edit = None

    def plan(self, model, context):
        return {}

    def apply(self, model, plan):
        with torch.no_grad():
            type(self).edit(model)


@pytest.fixture
def own(monkeypatch):
    def stage(edit):
        monkeypatch.setattr(Edit, "edit", edit)
        return {"own": {"_target_": f"{__name__}.Edit"}}

    return stage


def run(stages, model, inputs=None, *overrides):
    return trainprep.prepare({"seed": 0, "stages": stages}, model, inputs, None, overrides).manifest


def checks(manifest):
    return [(found["check"], found["path"]) for found in findings(manifest)]


def anew(*paths, **more):
    rule = {"with": "torch.nn.Linear", "from_old": ["in_features", "out_features"], **more}
    return {**LOADED, "replace": {"rules": {"new": {"path": list(paths), **rule}}}}


def setting(values, **selector):
    return {"setattr": {"rules": {"rule": {**selector, "set": values}}}}


class TestLostValues:
    def test_replacing_a_hidden_layer_warns_with_the_count(self, capsys, tmp_path):
        manifest = run(anew("2", "4"), mlp())
        assert record(manifest, "replace")["lost"] == {"dropped": HIDDEN + HEAD, "overwritten": 0}
        (found,) = findings(manifest, "warning")
        assert (found["check"], found["values"]) == ("lost_weights", HIDDEN)
        assert "1,056 loaded values" in found["message"] and "carry_weights" in found["message"]
        Narrator().conclude(manifest, tmp_path)
        assert "1,155 loaded values dropped" in capsys.readouterr().out

    def test_carried_values_are_not_lost(self):
        manifest = run(anew("2", carry_weights=True), mlp(), X)
        assert "lost" not in record(manifest, "replace") and not checks(manifest)

    @pytest.mark.parametrize(
        ("make", "paths", "inputs", "warned"),
        [
            (mlp, ["4"], None, False),
            (mlp, ["4"], X, False),
            (HeadFirst, ["head"], X, False),
            (HeadFirst, ["body.2"], X, True),
            (TwoHeads, ["head", "other"], X, False),
        ],
    )
    def test_a_new_classifier_is_no_warning(self, make, paths, inputs, warned):
        manifest = run(anew(*paths), make(), inputs)
        assert record(manifest, "replace")["lost"]["dropped"] > 0
        assert bool(checks(manifest)) == warned

    @pytest.mark.parametrize(
        ("edit", "dropped", "overwritten"),
        [
            (lambda m: m.__setitem__(2, nn.Identity()), HIDDEN, 0),
            (lambda m: m[2].reset_parameters(), 0, HIDDEN),
            (lambda m: nn.init.orthogonal_(m[2].weight), 0, 1024),
            (lambda m: nn.init.trunc_normal_(m[2].weight), 0, 1024),
            (lambda m: nn.init.eye_(m[2].weight), 0, 1024),
            (lambda m: setattr(m[2].weight, "data", torch.ones(32, 32)), 0, 1024),
            (lambda m: m[2].weight[:2].zero_(), 0, 64),
            (lambda m: setattr(m[2], "bias", nn.Parameter(m[2].bias[:1].clone())), 31, 0),
        ],
    )
    def test_a_users_stage_is_measured(self, own, edit, dropped, overwritten):
        manifest = run({**LOADED, **own(edit)}, mlp())
        assert record(manifest, "own")["lost"] == {"dropped": dropped, "overwritten": overwritten}
        assert [found["values"] for found in findings(manifest)] == [dropped + overwritten]

    @pytest.mark.parametrize("edit", [lambda m: m[2].weight.mul_(0.5), lambda m: m.half()])
    def test_values_that_are_computed_with_stay(self, own, edit):
        assert "lost" not in record(run({**LOADED, **own(edit)}, mlp()), "own")

    @pytest.mark.parametrize("mode", ["prep", "plan"])
    @pytest.mark.parametrize(
        ("name", "options", "lost"),
        [
            ("prune", {"fetch": "1"}, (HIDDEN + HEAD, 0)),
            ("prune", {"remove": {"path": "4"}}, (HEAD, 0)),
            ("init", {"rules": {"r": {"path": "2", "bias": 0, "overwrite": True}}}, (0, 32)),
        ],
    )
    def test_what_is_asked_for_is_only_counted(self, tmp_path, mode, name, options, lost):
        save_file(mlp().state_dict(), file := tmp_path / "weights.safetensors")
        recipe = {"mode": mode, "model": {"_target_": f"{__name__}.mlp"}}
        recipe["stages"] = {"build": {"weights": str(file)}, name: options}
        manifest = trainprep.prepare(recipe, inputs=X).manifest
        assert tuple(record(manifest, name)["lost"].values()) == lost
        assert not checks(manifest)


class Knobs(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.layer, self.criterion = nn.Linear(16, 3), nn.CrossEntropyLoss()
        self.noise, self.temperature, self.lr, self.dead, self.idle = 0.1, 2.0, 0.3, 4.0, 5.0
        self.switch = False

    def forward(self, x):
        Knobs.calls += 1
        x = self.layer(x) * (self.dead if self.switch else 1)
        return x + self.noise if self.training else x / self.temperature

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class TestUnreadAttributes:
    def test_a_config_value_names_the_layers_that_copied_it(self):
        model, batch = eager_bert(), ZOO["bert"].batch()
        stages = setting({"config.hidden_dropout_prob": 0.4})
        (found,) = findings(run(stages, model, batch))
        assert (
            found["check"] == "unread" and ".output.dropout'], set: {p: 0.4}}" in found["message"]
        )

    def test_an_activation_in_a_config_names_the_layers_to_replace(self):
        stages = setting({"config.hidden_act": "relu"})
        (found,) = findings(run(stages, ZOO["bert"].make(), ZOO["bert"].batch()))
        assert "GELUActivation" in found["message"] and "`replace`" in found["message"]

    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_a_scripted_layer_is_no_obstacle(self):
        model = nn.Sequential(torch.jit.script(nn.Linear(16, 4)), nn.Dropout())
        assert not checks(run(setting({"p": 0.2}), model, X))

    def test_a_config_value_may_be_set_with_its_copies(self):
        stages = setting({"config.hidden_dropout_prob": 0.4, "dropout_rates": 0.4})
        assert not checks(run(stages, ZOO["bert"].make(), ZOO["bert"].batch()))

    def test_the_key_that_is_named_for_an_rnn_works(self):
        model, x = nn.Sequential(nn.RNN(4, 4)), torch.randn(5, 2, 4)
        (found,) = findings(run(setting({"nonlinearity": "relu"}, type="rnn"), model, x))
        assert "{type: RNN, set: {mode: RNN_RELU}}" in found["message"]
        assert not checks(run(setting({"mode": "RNN_RELU"}, type="RNN"), model, x))
        assert model(x)[0].min() == 0

    @pytest.mark.parametrize(
        ("name", "warned"),
        [("noise", False), ("temperature", False), ("lr", False), ("dead", True), ("idle", True)],
    )
    def test_reads_are_measured_in_both_modes(self, own, name, warned):
        for stages in (setting({name: 0.7}), own(lambda model: setattr(model, name, 0.7))):
            assert checks(run(stages, Knobs(), X)) == [("unread", "")] * warned

    @pytest.mark.parametrize(
        ("layer", "values"),
        [
            (nn.BatchNorm1d(4), {"momentum": 0.5, "eps": 0.1, "requires_grad": False}),
            (nn.BatchNorm1d(4), {"track_running_stats": False, "training": False}),
            (nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"), {"padding": 2}),
            (nn.LSTM(4, 4, 2), {"dropout": 0.5, "batch_first": True}),
            (nn.TransformerEncoderLayer(4, 2, 8), {"norm_first": True}),
            (nn.TransformerEncoderLayer(4, 2, 8), {"activation": GELU}),
        ],
    )
    def test_torchs_settings_are_no_alarm(self, layer, values):
        manifest = run(setting(values, path="0"), nn.Sequential(layer), torch.randn(4, 4, 4))
        assert not checks(manifest) and "unknown" not in record(manifest, "setattr")

    @pytest.mark.parametrize(
        ("values", "inputs", "reason"),
        [({"idle": 1}, None, "no batch"), ({"label_smoothing": 0.1}, X, "does not run the code")],
    )
    def test_what_cannot_be_checked_is_said(self, values, inputs, reason):
        manifest = run(setting(values), Knobs(), inputs)
        assert not checks(manifest) and reason in record(manifest, "setattr")["unknown"]

    @pytest.mark.parametrize(("name", "forwards"), [("noise", 1), ("idle", 2)])
    def test_it_costs_at_most_one_forward_and_leaves_no_trace(self, monkeypatch, name, forwards):
        monkeypatch.setattr(Knobs, "calls", 0)
        model = Knobs().eval()
        state = torch.get_rng_state()
        run(setting({name: 0.7}), model, X)
        assert Knobs.calls == forwards  # setattr tries the batch once by itself
        assert not model.training and torch.equal(torch.get_rng_state(), state)
        assert not any("__getattribute__" in vars(cls) for cls in (Knobs, nn.Linear, nn.Module))


class TestLast:
    def test_a_head_that_is_registered_first_is_named(self):
        (found,) = findings(run({}, HeadFirst(), X, "+stage=linear_probe"))
        assert (found["check"], found["path"]) == ("not_last", "body.2")
        advice, model = found["message"].split("`")[1], HeadFirst()
        assert not checks(run({}, model, X, "+stage=linear_probe", advice))
        assert model.head.weight.requires_grad and not model.body[2].weight.requires_grad

    @pytest.mark.parametrize("make", [mlp, TwoHeads])
    def test_any_head_is_last(self, make):
        assert not checks(run({}, make(), X, "+stage=linear_probe"))

    def test_without_a_batch_it_is_not_checked(self):
        manifest = run({}, HeadFirst(), None, "+stage=linear_probe")
        assert not checks(manifest) and "body.2" in record(manifest, "linear_probe")["unknown"]


@pytest.mark.parametrize("how", ["anew", "in place", "not at all"])
def test_a_folded_batchnorm_is_not_lost(own, how):
    def fold(model):
        linear, norm = model[:2].eval()
        if how == "anew":
            model[0] = nn.utils.fuse_linear_bn_eval(linear, norm)
        elif how == "in place":
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            linear.weight.mul_(scale[:, None])
            linear.bias.copy_((linear.bias - norm.running_mean) * scale + norm.bias)
        model[1] = nn.Identity()

    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    expected = [("lost_weights", "1.weight")] if how == "not at all" else []
    assert checks(run({**LOADED, **own(fold)}, model, X)) == expected


ROWS = torch.tensor([0, 3, 3])


@pytest.mark.parametrize(
    ("edit", "count"),
    [
        (lambda w: w.mul_(0).add_(1), 1024),
        (lambda w: w[:2].mul_(0), 64),
        (lambda w: w.masked_fill_(torch.eye(32).bool(), 0), 32),
        (lambda w: w.__setitem__(w.abs() >= w.abs().max(), 0), 1),
        (lambda w: w.__setitem__(ROWS, torch.ones(32)), 64),
        (lambda w: w.index_fill_(1, ROWS, 0), 64),
        (lambda w: w.index_copy_(0, ROWS, torch.ones(3, 32)), 64),
        (lambda w: w.scatter_(0, ROWS[None], 0), 3),
        (lambda w: w.copy_(w.clone().index_fill_(0, ROWS, 0)), 64),
        (lambda w: w.mul_(0.5), 0),
        (lambda w: w.__setitem__(ROWS, w[ROWS] * 2), 0),
        (lambda w: w.index_put_((ROWS,), torch.ones(32), accumulate=True), 0),
        (lambda w: w.clone().masked_fill_(w > 0, 0).sum(), 0),
    ],
)
def test_values_written_over_by_a_mask_or_an_index_are_counted(own, edit, count):
    manifest = run({**LOADED, **own(lambda model: edit(model[2].weight))}, mlp(), X)
    assert sum(found["values"] for found in findings(manifest)) == count


def eager_bert():
    """Its attention calls its Dropout layer, which that of transformers 4 with SDPA does not."""
    model = ZOO["bert"].make()
    model.config._attn_implementation = "eager"
    return type(model)(model.config)


class Rated(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.dropout_rate = config.attention_dropout

    def forward(self, x):
        return nn.functional.dropout(x, self.dropout_rate, self.training)


def test_the_advice_for_a_config_passes_over_more_layers_that_have_its_value_by_chance():
    config = type(ZOO["bert"].make().config)(attention_dropout=0.1)
    model = nn.Sequential(nn.Linear(4, 4), Rated(config), nn.Dropout(0.1), nn.Dropout(0.1))
    model.config = config
    (found,) = findings(run(setting({"config.attention_dropout": 0.3}), model, torch.ones(2, 4)))
    assert "{type: Rated, set: {dropout_rate: 0.3}}" in found["message"]


def test_the_advice_for_a_config_names_the_layers_that_were_made_from_it():
    def change(name, **keys):
        model = eager_bert()
        stages = {"setattr": {"rules": {"rate": {**keys, "set": {name: 0.3}}}}}
        return model, findings(run(stages, model, ZOO["bert"].batch()))

    (found,) = change("config.attention_probs_dropout_prob")[1]
    path = re.search(r"path: \['([^']*)'\]", found["message"])[1]
    model = change("p", type="Dropout", path=path)[0]
    changed = [name for name, layer in model.named_modules() if getattr(layer, "p", 0) == 0.3]
    assert changed and all(name.endswith("attention.self.dropout") for name in changed)


def test_weights_copied_side_by_side_into_one_are_not_lost(own):
    def fuse(model):
        both = nn.Linear(32, 6)
        for rows, old in ((slice(3), model.head), (slice(3, 6), model.other)):
            both.weight[rows], both.bias[rows] = old.weight, old.bias
        model.head, model.other = both, nn.Identity()

    assert "lost" not in record(run({**LOADED, **own(fuse)}, TwoHeads(), X), "own")


def test_a_size_that_is_kept_true_to_a_new_layer_needs_no_reader(own):
    def widen(model):
        model[4], model.classes = nn.Linear(32, 7), 7

    model = mlp()
    model.classes = 3
    assert checks(run(own(widen), model, X)) == []
    assert checks(run(own(lambda model: setattr(model, "classes", 9)), model, X)) == [
        ("unread", "")
    ]
