"""A fix is right if a new run with it has the model that was tried, and no such finding."""

import copy
import logging
import random
import shlex
import sys

import pytest
import pytorch_lightning as pl
import torch
import yaml
from safetensors.torch import save_file
from torch import nn

import trainprep
from tests.helpers import findings, python
from tests.stages.verify_models import Net, mlp
from trainprep._cli import main
from trainprep._run import fixes, trial
from trainprep._storage.contents import read_record

MLP = {"_target_": "trainprep.models.DeepMLP", "features": 16, "width": 32, "depth": 8}
CONVS = {"_target_": "trainprep.models.SmallConvNet", "width": 4}
X, IMAGES = {"input": {"shape": [32, 16]}}, {"x": {"shape": [4, 3, 16, 16]}}
HUGE = {"type": "linear", "scheme": "normal", "std": 3}
TINY = {"type": "linear", "scheme": "normal", "std": 0.002, "bias": 0}


def recipe_of(model=MLP, inputs=X, **stages):
    stages = (
        stages
        if any("verify" in str(each) for each in stages.items())
        else {**stages, "verify": {}}
    )
    return {"seed": 3, "model": model, "inputs": inputs, "stages": stages}


def init(**rules):
    return {"rules": rules}


def outcome(recipe, model=None, inputs=None, overrides=()):
    """The manifest, and the model unless a check failed."""
    try:
        result = trainprep.prepare(recipe, model, inputs, overrides=overrides)
    except trainprep.CheckFailed as failure:
        return failure.manifest, None
    return result.manifest, result.model


def first(manifest, check):
    return next(found for found in findings(manifest) if found["check"] == check)


def state_of(model):
    tensors = {k: (v.clone(), v.requires_grad) for k, v in model.state_dict(keep_vars=True).items()}
    numbers = [
        {k: v for k, v in vars(m).items() if type(v) in (int, float, bool)} for m in model.modules()
    ]
    return {k: (v.tolist(), flag) for k, (v, flag) in tensors.items()}, numbers


@pytest.fixture
def tried(monkeypatch):
    """The state of the model at each check that a trial runs."""
    states, original = [], trial.Trial.findings

    def spy(self, check):
        states.append(state_of(self._model))
        return original(self, check)

    monkeypatch.setattr(trial.Trial, "findings", spy)
    return states


@pytest.fixture
def mended(tried):
    """Runs a recipe, then again with the fix. Gives the fix and the mended model."""

    def run(check, recipe, model=None, inputs=None, overrides=()):
        before, _ = outcome(recipe, copy.deepcopy(model), inputs, overrides)
        fix, states = first(before, check)["fix"], list(tried)
        after, fixed = outcome(recipe, model, inputs, [*overrides, *fix])
        assert [f for f in findings(after) if f["check"] == check or f.get("failed")] == []
        assert {f["check"] for f in findings(after)} <= {f["check"] for f in findings(before)}
        assert state_of(fixed) in states
        return fix, fixed

    return run


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def only_verify(**options):
    return {"seed": 0, "stages": {"verify": options}}


@pytest.mark.parametrize(
    ("check", "rule"),
    [
        ("exploding", HUGE),
        ("vanishing", TINY),
        ("gain", {"path": "linear3", "scheme": "normal", "std": 5}),
        ("exploding", {"type": "linear", "scheme": "kaiming_normal", "scale": 10}),
        ("exploding", {"type": "linear", "scheme": "xavier_uniform", "gain": 20}),
        ("identical", {"path": "linear2", "scheme": "constant", "value": 0.03}),
        ("dead", {"path": "linear2", "scheme": "kaiming_normal", "bias": -50}),
        ("dead", {"path": "linear2", "scheme": "zeros", "bias": 0}),
        ("vanishing", {"scheme": "zeros", "bias": 0}),
    ],
)
def test_the_rule_to_blame_is_corrected(mended, check, rule):
    fix, _ = mended(check, recipe_of(draw={"kind": "init", **init(mine=rule)}))
    assert all(each.lstrip("+").startswith("stages.draw.rules.mine.") for each in fix)


def test_a_rule_from_an_override_is_corrected_by_a_later_one(mended):
    added = "+stages.init={before: verify, rules: {all: {type: linear, scheme: normal, std: 3}}}"
    fix, _ = mended("exploding", recipe_of(), overrides=[added])
    assert fix[0] == "stages.init.rules.all.scheme=kaiming_normal"


def test_a_preset_is_corrected_with_the_rule_that_refers_to_it(mended):
    layer = {"_target_": "torch.nn.TransformerEncoderLayer", "d_model": 32, "nhead": 2}
    recipe = recipe_of({**layer, "dim_feedforward": 32}, {"src": {"shape": [6, 4, 32]}})
    fix, _ = mended("gain", recipe, overrides=["stage=gpt2", "stages.init.rules.weights.std=9"])
    assert fix == [f"stages.init.rules.{rule}.std=0.02" for rule in ("weights", "residual")]


@pytest.mark.parametrize(
    ("later", "corrects"),
    [
        ({"setattr": init(stem={"path": "stem", "set": {"requires_grad": False}})}, True),
        ({"prune": {"fetch": "layer2"}, "head": {"out_features": 3}}, True),
        ({"replace": init(r={"type": "ReLU", "with": {"_target_": "torch.nn.GELU"}})}, True),
        (
            {"more": {"kind": "init", **init(stem={"path": "stem.conv", "scheme": "orthogonal"})}},
            True,
        ),
        ({"more": {"kind": "init", **init(fc={"path": "fc", "scheme": "lsuv"})}}, False),
        ({"early": {"kind": "verify", "ignore": "gain"}, "prune": {"fetch": "layer2"}}, False),
    ],
)
def test_stages_between_the_rule_and_verify(mended, later, corrects):
    convs = init(convs={"type": "conv", "scheme": "normal", "std": 20})
    fix, _ = mended("gain", recipe_of(CONVS, IMAGES, init=convs, **later, verify={}))
    assert any(each.startswith("stages.init.") for each in fix) == corrects


def test_a_recipe_without_init_gets_a_stage_under_a_free_name(mended):
    taken = {"kind": "setattr", **init(r={"type": "ReLU", "set": {"inplace": False}})}
    stages = {"fix_init": taken, "my check": {"kind": "verify"}}
    fix, _ = mended("gradient_vanishing", recipe_of({**MLP, "depth": 24}, **stages))
    rule = "{type: linear, scheme: kaiming_normal, activation: auto}"
    assert fix == [
        f'+stages.fix_init_2={{kind: init, before: "my check", rules: {{weights: {rule}}}}}'
    ]


def test_a_new_init_right_after_build_keeps_the_other_draws(mended):
    fix, _ = mended("gradient_vanishing", recipe_of({**MLP, "depth": 24}))
    assert fix[0] == "+stages.build.defer=false"


def test_a_head_with_a_rule_of_its_own_keeps_it(mended):
    head = init(head={"path": "fc", "scheme": "normal", "std": 0.01})
    fix, _ = mended("gradient_vanishing", recipe_of({**MLP, "depth": 24}, init=head))
    assert len(fix) == 1
    assert 'path: "linear*.weight"' in fix[0]


def test_a_fix_suits_all_verifies_of_the_same_model(mended):
    soft, strict = {"kind": "verify", "on_fail": "warn"}, {"kind": "verify"}
    recipe = {"seed": 0, "stages": {"soft": soft, "strict": strict}}
    fix, _ = mended("exploding", recipe, mlp(8, std=3), torch.randn(32, 32))
    assert "before: soft" in fix[0]
    strict |= {"ignore": "exploding", "rules": {"r": {"path": "0", "min_std": 10}}}
    assert "fix" not in first(outcome(recipe, mlp(8, std=3), torch.randn(32, 32))[0], "exploding")


def planted(path, value):
    model = mlp(4)
    nn.init.constant_(model.get_parameter(path), value)
    return model


def adapter(frozen=False):
    model = Net(
        lambda self, x: self.head(self.base(x) + self.up(self.down(x))),
        **{name: nn.Linear(32, 32, bias=False) for name in ("base", "down", "up", "head")},
    )
    nn.init.zeros_(model.up.weight).requires_grad_(not frozen)
    if not frozen:
        nn.init.zeros_(model.down.weight)
    return model


def scaled(factor):
    forward = lambda self, x: self.head(x + self.scale * self.branch(x))  # noqa: E731
    return Net(forward, branch=nn.Linear(32, 32), head=nn.Linear(32, 4), scale=factor)


def with_spare():
    return Net(lambda self, x: self.used(x), used=nn.Linear(32, 4), spare=nn.Linear(32, 4))


@pytest.mark.parametrize(
    ("check", "make", "changed"),
    [
        ("dead", lambda: planted("2.bias", -50), ["2.bias"]),
        ("identical", lambda: planted("2.weight", 0.03), ["2.weight"]),
        ("gradient_vanishing", lambda: mlp(10, nn.Sigmoid), [f"{2 * n}.weight" for n in range(10)]),
        ("never_trains", adapter, ["down.weight"]),
        ("never_trains", lambda: adapter(frozen=True), ["up.weight"]),
        ("no_gradient", with_spare, ["spare.weight", "spare.bias"]),
        ("dead", lambda: nn.Sequential(mlp(1), nn.Dropout(1.0), mlp(2)), []),
        ("vanishing", lambda: mlp(8, std=0.002, bias=False), [f"{2 * n}.weight" for n in range(8)]),
    ],
)
def test_a_handed_in_model_changes_only_where_it_must(mended, check, make, changed):
    model = make()
    before = state_of(model)[0]
    _, fixed = mended(check, only_verify(), model, torch.randn(32, 32))
    assert [path for path, value in state_of(fixed)[0].items() if value != before[path]] == changed


def test_a_factor_of_zero_gets_its_old_value_or_one(mended):
    recipe = {"seed": 0, "stages": {"setattr": init(off={"set": {"scale": 0}}), "verify": {}}}
    recipe["stages"]["verify"]["fail_on"] = "no_gradient"
    model = Net(lambda self, x: self.b(self.a(x) * self.scale), a=mlp(1), b=mlp(1), scale=0.5)
    fix, _ = mended("no_gradient", recipe, copy.deepcopy(model), torch.randn(32, 32))
    assert fix == ["stages.setattr.rules.off.set.scale=0.5"]
    model.scale = 0.0
    assert mended("no_gradient", only_verify(), model, torch.randn(32, 32))[1].scale == 1


def test_a_rule_that_zeroes_every_norm_is_corrected_as_a_whole(mended):
    def blocks():
        branches = [nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)) for _ in range(2)]
        return nn.Sequential(*map(Skip, branches), nn.LayerNorm(16), nn.Linear(16, 4))

    recipe = {
        "seed": 0,
        "stages": {"init": init(all={"type": "norm", "scheme": "zeros"}), "verify": {}},
    }
    fix, _ = mended("gain", recipe, blocks(), torch.randn(32, 16))
    assert fix == ["stages.init.rules.all.scheme=ones"]


def test_a_rule_for_most_weights_is_corrected_without_drawing_the_rest(mended):
    most = {"path": [f"linear{at}" for at in range(1, 7)], "scheme": "constant", "value": 0.03}
    fix, _ = mended("identical", recipe_of(init=init(most=most)))
    assert all("rules.most." in each for each in fix)


def test_all_weights_of_one_wrong_std_are_drawn_anew(mended):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 99}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=1.0))
    _, fixed = mended("gain", only_verify(), model, {"input_ids": torch.randint(99, (4, 16))})
    assert max(m.weight.std() for m in fixed.modules() if isinstance(m, nn.Linear)) < 0.4


def test_two_faults_get_one_fix(mended):
    model = Net(lambda self, x: self.used(x), used=planted("2.weight", 0.03), spare=mlp(1))
    fix, _ = mended("identical", only_verify(), model, torch.randn(32, 32))
    assert [each.partition("=")[0] for each in sorted(fix)] == [
        "+stages.fix_init",
        "+stages.fix_setattr",
    ]


def test_what_no_recipe_can_mend_has_no_fix():
    model = Net(lambda self, x: self.b(self.a(x).detach()), a=mlp(2), b=mlp(1))
    assert "fix" not in first(outcome(only_verify(), model, torch.randn(8, 32))[0], "no_gradient")


def test_a_fix_that_breaks_a_bound_is_not_offered():
    recipe = only_verify(rules={"loud": {"path": "0", "min_std": 10}})
    assert "fix" not in first(outcome(recipe, mlp(8, std=3), torch.randn(32, 32))[0], "exploding")


def test_loaded_weights_are_never_written(mended, tmp_path):
    model = trainprep.prepare({"seed": 0, "model": MLP}).model
    weights = {**model.state_dict(), "linear2.weight": torch.full((32, 32), 0.03)}
    save_file(weights, tmp_path / "all.safetensors")
    recipe = recipe_of(build={"weights": str(tmp_path / "all.safetensors")})
    assert "fix" not in first(outcome(recipe)[0], "identical")
    recipe["stages"] = {
        **recipe["stages"],
        "init": {"before": "verify", **init(r={**HUGE, "path": "linear2", "overwrite": True})},
    }
    _, fixed = mended("gain", recipe)
    same = [path for path, value in fixed.state_dict().items() if torch.equal(value, weights[path])]
    assert weights.keys() - same == {"linear2.weight"}


def test_a_new_layer_that_was_frozen_with_the_loaded_ones_is_unfrozen(mended):
    stages = {
        "build": {"loaded": {"exclude": "4"}},
        "setattr": init(all={"set": {"requires_grad": False}}),
        "verify": {},
    }
    _, fixed = mended("frozen_random", {"seed": 0, "stages": stages}, mlp(3), torch.randn(32, 32))
    assert [path for path, p in fixed.named_parameters() if p.requires_grad] == [
        "4.weight",
        "4.bias",
    ]


def test_a_handed_in_model_that_looks_pretrained_is_not_drawn_anew():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 4))
    nn.init.normal_(model[0].weight, std=20)
    assert "fix" in first(outcome(only_verify(), model, torch.randn(8, 32))[0], "gain")
    nn.init.normal_(model[1].bias)
    assert "fix" not in first(outcome(only_verify(), model, torch.randn(8, 32))[0], "gain")


def test_the_search_leaves_no_trace(tried):
    model = Net(lambda self, x: self.used(x), used=mlp(8, std=3), spare=mlp(1))
    inputs, optimizer = torch.randn(32, 32), torch.optim.SGD(model.parameters())

    def seen():
        held = [(id(p), p.data_ptr(), p.grad) for p in optimizer.param_groups[0]["params"]]
        return (
            state_of(model),
            held,
            torch.get_rng_state().tolist(),
            random.getstate(),
            set(vars(model)),
        )

    before = seen()
    result = trainprep.prepare(only_verify(on_fail="warn"), model, inputs, optimizer)
    assert first(result.manifest, "exploding")["fix"]
    assert len(tried) > 1
    assert seen() == before


def test_the_search_is_bounded_and_can_be_switched_off(tried, monkeypatch):
    def trials(model, **options):
        tried.clear()
        outcome(only_verify(**options), model, torch.randn(32, 32))
        return len(tried)

    hopeless = Net(
        lambda self, x: self.rest(self.first(x) * 1e-9), first=mlp(1), rest=mlp(5, bias=False)
    )
    assert trials(mlp(3)) == trials(mlp(8, std=3), fixes=False) == 0
    assert trials(mlp(8, std=3)) == 1
    assert trials(hopeless) > 2
    monkeypatch.setattr(fixes, "MAX_TRIALS", 2)
    assert trials(hopeless) <= 2
    monkeypatch.setattr(trial, "MAX_BYTES", 1000)
    assert trials(mlp(8, std=3)) == 0


def test_the_exception_has_the_overrides():
    with pytest.raises(trainprep.CheckFailed) as failure:
        trainprep.prepare(recipe_of(init=init(all=HUGE)))
    assert f"overrides={first(failure.value.manifest, 'exploding')['fix']!r}" in str(failure.value)


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = planted("2.weight", 0.03)

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fitted(recipe, overrides=(), resume=None):
    module, callback = Lit(), trainprep.Callback(recipe, "net", overrides=overrides)
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = pl.Trainer(
        max_steps=4 if resume else 2, callbacks=[callback], enable_model_summary=False, **off
    )
    loader = torch.utils.data.DataLoader(torch.randn(64, 32), batch_size=32)
    trainer.fit(module, loader, ckpt_path=resume)
    return callback.manifest, state_of(module), trainer


def test_under_the_callbacks_the_fix_is_logged_and_training_is_as_without_the_search(caplog):
    with caplog.at_level(logging.WARNING, "trainprep"):
        manifest, trained, _ = fitted(only_verify())
    fix = first(manifest, "identical")["fix"]
    assert f"overrides={fix!r}" in caplog.text
    assert trained == fitted(only_verify(fixes=False))[1]
    assert findings(fitted(only_verify(), fix)[0]) == []


def test_a_resume_has_no_search(tried, tmp_path):
    trainer = fitted(only_verify(fixes=False))[2]
    trainer.model.net[2].weight.data.fill_(0.03)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    manifest = fitted(only_verify(), resume=tmp_path / "last.ckpt")[0]
    assert "fix" not in first(manifest, "identical")
    assert tried == []


def pasted(capsys):
    """The printed commands, as a shell would split them."""
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    lines = [line for line in lines if not line.startswith(f"trainprep {trainprep.__version__}:")]
    return [shlex.split(line)[1:] for line in lines if line.startswith("trainprep ")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = recipe_of(init=init(all={**HUGE, "std": 0.2}))
    (tmp_path / "it's mine.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return tmp_path


def test_the_printed_command_passes_and_is_in_the_report(folder, capsys):
    arguments = [
        "it's mine.yaml",
        "stages.init=null",
        "model.depth=24",
        "+stages.verify.fail_on=[gradient_vanishing]",
    ]
    assert main([*arguments, "hydra.run.dir=out"]) == 1
    (command,) = pasted(capsys)
    fix = first(read_record(folder / "out/manifest.json"), "gradient_vanishing")["fix"]
    assert command == [*arguments, *fix]
    assert "+stages.fix_init={kind: init" in (folder / "out/report.html").read_text()
    assert main(command) == 0


@pytest.mark.slow
def test_a_sweep_prints_a_command_for_the_job_that_needs_one(folder, capsys):
    with (folder / "it's mine.yaml").open("a") as file:
        file.write("hydra: {mode: MULTIRUN}\n")
    assert main(["it's mine.yaml", "-m", "stages.init.rules.all.std=0.2,3"]) == 1
    (command,) = pasted(capsys)
    assert command[:3] == ["it's mine.yaml", "hydra.mode=RUN", "stages.init.rules.all.std=3"]
    assert main(command) == 0


@pytest.mark.slow
def test_two_ranks_search_in_step(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = python("-m", "tests.stages.fixes_ddp_script", cwd=tmp_path, env=loopback, timeout=120)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-4000:]
