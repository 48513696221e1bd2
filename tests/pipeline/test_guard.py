"""The guard, in a user's Trainer and under the command."""

import copy
import json
import math
import random
import shlex
import statistics
import sys
from collections import Counter, UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainprep
from tests.helpers import findings, python, record
from tests.pipeline.guard_parts import (
    Batches,
    Manual,
    Module,
    binary_loss,
    is_finite,
    plain,
    recipe,
    rooted,
    scaled,
)
from tests.pipeline.training_parts import Result, net, points, same
from trainprep._cli import main
from trainprep.core import tensors_in
from trainprep.core._curves import Curves
from trainprep.stages._verify.guard.spikes import Series

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning_fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*lr_scheduler.step"),
]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Fit:
    def __init__(self, folder, module, data, guard, ckpt_path=None, callbacks=(), **options):
        stages = {"seed": 0, "stages": {"guard": guard}}
        ours = [] if guard is None else trainprep.callbacks(stages, root="net")
        options = {"max_epochs": 1, "enable_checkpointing": False, **QUIET, **options}
        self.trainer = pl.Trainer(
            accelerator="cpu", default_root_dir=folder, callbacks=[*ours, *callbacks], **options
        )
        self.module, self.error = module, None
        try:
            self.trainer.fit(module, data, ckpt_path=ckpt_path)
        except trainprep.CheckFailed as error:
            self.error = error
            assert error.manifest == ours[0].manifest and error.manifest["status"] == "failed"
        if ours:
            self.record = record(ours[0].manifest, "guard")
            self.findings, self.curves = self.record["findings"], self.record["details"]["curves"]
            json.dumps(ours[0].manifest, allow_nan=False)

    @property
    def found(self):
        (only,) = self.findings
        return only


@pytest.fixture
def fit(tmp_path):
    return lambda *args, **options: Fit(tmp_path, *args, **options)


class States(pl.Callback):
    """The weights, buffers and optimizers' moments before each batch."""

    def __init__(self):
        self.before = []

    def on_train_batch_start(self, trainer, module, *_):
        moments = (each.state_dict()["state"] for each in trainer.optimizers)
        named = dict(enumerate(tensors_in(list(moments))))
        self.before.append(copy.deepcopy({**module.state_dict(), **named}))


def compiled():
    module = Module()
    module.net = torch.compile(module.net, backend="eager")
    return module


SETUPS = {
    "plain": (Module, dict),
    "accumulated": (Module, lambda: {"accumulate_grad_batches": 4, "gradient_clip_val": 0.5}),
    "clipped": (Module, lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}),
    "scaled": (Module, lambda: {"plugins": [scaled(256.0)]}),
    "fused": (lambda: Module(fused=True), lambda: {"plugins": [scaled(256.0)]}),
    "manual": (Manual, dict),
    "compiled": (compiled, dict),
    "lbfgs": (lambda: Module(optimizer=torch.optim.LBFGS, max_iter=2), dict),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_healthy_fit_has_the_same_bits_and_logs_with_and_without(fit, setup):
    make, options = SETUPS[setup]
    bare, guarded = (fit(make(), Batches(), guard, **options()) for guard in (None, {"every": 2}))
    assert same(bare.module.state_dict(), guarded.module.state_dict())
    assert bare.trainer.callback_metrics == guarded.trainer.callback_metrics
    assert (bare.module.seen, bare.trainer.global_step) == (
        guarded.module.seen,
        guarded.trainer.global_step,
    )
    assert guarded.findings == [] and guarded.record["status"] == "passed"
    steps = {"accumulated": [0, 2], "manual": [0, 4, 8, 12, 16, 20]}.get(setup, [0, 2, 4, 6, 8, 10])
    assert guarded.curves["ranges"]["step"] == steps
    assert (
        not {"training_step", "backward", "optimizer_step"} & vars(guarded.trainer.strategy).keys()
    )


@pytest.mark.parametrize("setup", SETUPS)
def test_a_dropped_step_leaves_weights_moments_and_statistics(fit, setup):
    (make, options), states = SETUPS[setup], States()
    done = fit(make(), Batches(bad=[5]), {"on_fail": "skip"}, callbacks=[states], **options())
    first, after = (4, 8) if setup == "accumulated" else (5, 6)
    assert same(states.before[first], states.before[after])
    assert not same(states.before[after], states.before[0]) and is_finite(done.module.state_dict())
    found, step = done.found, {"accumulated": 1, "manual": 10}.get(setup, 5)
    assert (found["check"], found["severity"], found["step"]) == ("finite", "warning", step)
    assert (found["path"], found["input"]) == ("stem", "input")
    assert torch.load(found["batch"])["batch"][0].isnan().all()
    assert done.curves["events"] == [{"step": step, "check": "finite", "action": "skip"}]
    assert done.error is None and done.record["metrics"]["skipped"] == 1


def test_a_compiled_network_stays_compiled_and_is_compiled_once(fit):
    counts = Counter()

    def backend(graph, example):
        counts["compiled"] += 1
        return lambda *inputs: counts.update(["ran"]) or graph(*inputs)

    module = Module()
    torch.compiler.reset()
    module.net = torch.compile(module.net, backend=backend)
    fit(module, Batches(bad=[5]), {"on_fail": "skip", "every": 2})
    assert counts == {"compiled": 1, "ran": 12}


def test_an_error_comes_before_the_weights_are_spoiled(fit):
    states = States()
    done = fit(Module(), Batches(bad=[5]), {}, callbacks=[states])
    assert done.found["severity"] == "error" and "at step 5" in str(done.error)
    state = done.module.state_dict()
    assert same(state, {key: states.before[5][key] for key in state})


def test_a_warning_does_not_let_nan_weights_pass(fit):
    done = fit(Module(), Batches(bad=[5]), {"on_fail": "warn"})
    assert [(f["severity"], f["step"]) for f in done.findings] == [("warning", 5), ("error", 5)]


class Unlucky(nn.Module):
    """Takes the logarithm of a negative number in about one batch of seven."""

    def forward(self, x):
        draw = (torch.rand(()) + random.random()) % 1
        return x + torch.log(draw - 0.15)


def unlucky():
    random.seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.1), Unlucky())


def test_the_replay_has_the_batchs_random_state(fit):
    done = fit(Module(unlucky), Batches(count=40), {"on_fail": "skip", "ignore": "spike"})
    assert len(done.findings) > 3
    assert {(f["path"], f["operation"]) for f in done.findings} == {("2", "log")}
    assert ["batch" in f for f in done.findings[:4]] == [True, True, True, False]
    first = done.findings[0]
    again = fit(Module(unlucky), Batches(), {"replay": first["batch"]})
    assert [again.found[key] for key in ("path", "operation", "step")] == [
        "2",
        "log",
        first["step"],
    ]
    assert same(again.module.state_dict(), Module(unlucky).state_dict())


@pytest.mark.parametrize("batches", [1, 4])
def test_a_nan_that_only_the_backward_has_is_named(fit, batches):
    found = fit(Module(rooted), Batches(bad=[6], by=0), {}, accumulate_grad_batches=batches).found
    assert (found["path"], found["operation"], found["step"]) == ("1", "sqrt", 6 // batches)
    assert not torch.load(found["batch"])["batch"][0].any()


def test_a_nan_of_the_loss_function_or_the_targets_is_named(fit):
    found = fit(Module(loss=lambda out, y: out.log().mean() * out.sum()), Batches(), {}).found
    assert (found["path"], found["operation"]) == ("", "log")
    data = DataLoader([(torch.randn(8, 4), torch.full((8, 3), math.nan))], batch_size=None)
    assert "tensor 1 of the batch" in fit(Module(loss=F.mse_loss), data, {}).found["message"]


def test_a_statistic_that_overflows_behind_a_finite_loss_is_put_back(fit):
    done = fit(Module(), Batches(bad=[3], by=1e25), {"on_fail": "skip"})
    assert done.found["tensor"] == "norm.running_var" and is_finite(done.module.state_dict())


def test_a_batch_without_labels_is_no_fault(fit):
    batches = list(Batches())
    batches[7][1].fill_(-100)
    done = fit(Module(), DataLoader(batches, batch_size=None), {})
    assert done.findings == [] and done.curves["events"][0]["action"] == "harmless"
    overflowing = {"plugins": [scaled(2.0**30)], "accumulate_grad_batches": 2}
    assert fit(Module(), DataLoader(batches, batch_size=None), {}, **overflowing).findings == []


@pytest.mark.parametrize(("on_fail", "severity"), [("error", "error"), ("warn", "warning")])
def test_a_spike_names_the_first_layer_that_jumped(fit, on_fail, severity):
    done = fit(Module(plain), Batches(bad=[9], by=1000), {"on_fail": on_fail}, gradient_clip_val=1)
    assert [done.found[key] for key in ("check", "severity", "path", "step")] == [
        "spike",
        severity,
        "0",
        9,
    ]
    assert done.found["value"] > done.found["bound"]


def test_ignore_and_fail_on(fit):
    data = Batches(bad=[9], by=1000)
    assert fit(Module(plain), data, {"ignore": ["spike"]}).findings == []
    assert fit(Module(plain), data, {"on_fail": "skip", "fail_on": ["spike"]}).error
    rules = {"every": 9, "rules": {"small": {"path": "0", "max": 30}}, "fail_on": "max"}
    both = fit(Module(plain), data, {"on_fail": "warn", **rules}).findings
    assert [(f["check"], f["severity"]) for f in both] == [("spike", "warning"), ("max", "error")]


@pytest.mark.parametrize(
    "draw",
    [
        lambda r, step: r.gauss(-100, 5),
        lambda r, step: r.gauss(1 - step / 100, 0.1),
        lambda r, step: r.gauss(0, 0.5),
        lambda r, step: r.lognormvariate(-16, 3),
        lambda r, step: 2 * 0.9**step + (r.random() < 0.01),
    ],
    ids=["negative", "through zero", "about zero", "tiny", "converged but for hard batches"],
)
def test_a_loss_that_is_negative_or_near_zero_has_no_spikes_but_real_ones(draw):
    series, generator = Series("loss"), random.Random(0)
    for step in range(2000):
        value, limit = draw(generator, step), series.limit(10)
        assert limit is None or value <= limit < 1000
        series.add(value)


def test_a_resume_has_the_history_and_the_curves(fit, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "last")
    fit(Module(plain), Batches(), {"every": 5}, callbacks=[saver], enable_checkpointing=True)
    data, options = Batches(bad=[12], by=1000), {"every": 5, "on_fail": "skip"}
    data.epoch = 1
    done = fit(Module(plain), data, options, ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    assert [done.found[key] for key in ("check", "step", "path")] == ["spike", 12, "0"]
    assert done.curves["loss"]["step"] == list(range(24))
    assert done.curves["ranges"]["step"] == [0, 5, 10, 15, 20]


def test_skipping_has_a_limit(fit):
    done = fit(Module(), Batches(bad=[1, *range(3, 12)]), {"on_fail": "skip", "max_skips": 3})
    assert [f["step"] for f in done.findings] == [1, 3, 4, 5, 6]
    assert "max_skips" in str(done.error) and is_finite(done.module.state_dict())
    assert "every step" in str(
        fit(Module(rooted), Batches([0, 1], 0, 2), {"on_fail": "skip"}).error
    )


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_overflows_are_no_fault_and_gradients_are_judged_unscaled(fit, fused):
    done = fit(Module(plain, fused=fused), Batches(), {}, plugins=[scaled(2.0**22)])
    assert done.findings == [] and len(done.curves["events"]) >= 4
    assert 0.1 < max(done.curves["gradient_norm"]["max"]) < 3


def test_overflows_that_go_on_are_a_fault(fit):
    done = fit(Module(rooted), Batches(range(30), 0, 30), {}, plugins=[scaled()])
    assert (done.found["step"], done.found["operation"]) == (19, "sqrt")


def test_the_curves_hold_whole_losses_and_norms_before_clipping(fit):
    data, options = Batches(count=4), {"accumulate_grad_batches": 4, "gradient_clip_val": 1e-3}
    curves = fit(Module(plain), data, {}, **options).curves
    model, (x, y) = Module(plain).net, points(32).tensors
    loss = F.cross_entropy(model(x), y)
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    assert curves["loss"]["mean"] == [pytest.approx(loss.item(), rel=1e-4)]
    assert curves["gradient_norm"]["mean"] == [pytest.approx(norm.item(), rel=1e-4)]
    assert curves["ranges"]["layers"]["0"]["max"] == [
        pytest.approx(model[0](x[:8]).max().item(), rel=1e-4)
    ]


def test_the_curves_are_bounded_and_keep_a_peak():
    curves = Curves()
    for step in range(10_000):
        curves.add("loss", step, 1000.0 if step == 7777 else 1.0)
        curves.add_ranges(step, {"fc": [-1.0, 99.0 if step == 7777 else 1.0]})
        curves.add_event(step, "spike", "skip")
    stored = curves.stored()
    assert 256 <= len(stored["loss"]["step"]) <= 512 and max(stored["loss"]["max"]) == 1000
    assert len(stored["ranges"]["step"]) <= 32 and stored["ranges"]["step"][-1] > 9000
    assert max(stored["ranges"]["layers"]["fc"]["max"]) == 99
    assert len(stored["events"]) == 200 and stored["events"][-1]["step"] == 9999


def test_rules_are_checked_at_every_nth_step_and_reported_once(fit):
    guard = {"every": 4, "on_fail": "warn", "rules": {"small": {"path": "stem", "max": 30}}}
    done = fit(Module(), Batches(bad=[3, 4, 8], by=100), guard)
    assert [done.found[key] for key in ("check", "path", "step")] == ["max", "stem", 4]
    assert [event["step"] for event in done.curves["events"]] == [4, 8]
    again = fit(Module(), Batches(), {**guard, "replay": done.found["batch"]})
    assert again.found["value"] == done.found["value"]


def test_a_rule_that_never_measured_anything_says_so(fit):
    module = Module()
    module.net.fc.spare = nn.Linear(2, 2)
    found = fit(module, Batches(), {"rules": {"spare": {"path": "fc.spare", "max": 1}}}).found
    assert (found["check"], found["severity"]) == ("unobserved", "warning")


def test_a_batch_of_objects_that_the_step_overwrites_is_saved_as_it_came(fit):
    class Overwrites(Module):
        def training_step(self, batch, batch_idx):
            return self.loss(self.net(batch["x"].sub_(1)), batch["y"])

    def data(bad):
        batches = [UserDict(x=x + 1, y=y) for x, y in Batches(bad, 0)]
        return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)

    found = fit(Overwrites(rooted), data([2]), {}).found
    again = fit(Overwrites(rooted), data([]), {"replay": found["batch"]}).found
    assert found["operation"] == again["operation"] == "sqrt"


def test_steps_that_the_guard_cannot_see_or_replay_are_said(fit):
    class Raw(Manual):
        def training_step(self, batch, batch_idx):
            self.loss(self.net(batch[0]), batch[1]).backward()
            self.optimizers(use_pl_optimizer=False)[0].step()

    class Draws(Module):
        def training_step(self, dataloader_iter):
            (x, y), *_ = next(dataloader_iter)
            return self.loss(self.net(x), y)

    assert "judged no step" in fit(Raw(), Batches(), {}).found["message"]
    done = fit(Draws(), Batches(bad=[3]), {"on_fail": "skip"})
    assert [f["check"] for f in done.findings] == ["finite", "unwatched"]


class Helper:
    """All that it holds changes with each step, and changes the loss."""

    def __init__(self):
        self.pool, self.draws, self.total = [], random.Random(0), torch.zeros(())
        self.counts, self.inner = np.zeros(1), SimpleNamespace(calls=0)

    def __call__(self):
        self.pool.append(self.draws.random())
        self.total += 1
        self.counts += 1
        self.inner.calls += 1
        return 1 + (sum(self.pool) + self.total + self.counts[0] + self.inner.calls) / 100


def decay(module):
    module.optimizers().param_groups[0]["lr"] *= 0.9
    return 1


@pytest.mark.parametrize(
    ("factor", "found"),
    [(lambda m: m.helper(), []), (decay, []), (lambda m: next(m.extra), ["unwatched"])],
)
def test_what_else_a_step_changes_is_not_changed_twice(fit, factor, found):
    class Busy(Module):
        def __init__(self):
            super().__init__()
            self.helper, self.extra = Helper(), (1 + at / 10 for at in range(99))

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * factor(self)

    bare, guarded = (fit(Busy(), Batches(), guard) for guard in (None, {"every": 2}))
    assert same(bare.module.state_dict(), guarded.module.state_dict())
    assert [each["check"] for each in guarded.findings] == found


@pytest.mark.parametrize("backward", [Module.manual_backward, lambda _, loss: loss.backward()])
def test_a_manual_step_that_reads_its_gradients_is_measured_and_replayed(fit, backward):
    class Reads(Manual):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            backward(self, self.loss(self.net(batch[0]), batch[1]))
            self.log("norm", self.net.stem.weight.grad.norm())
            self.optimizers()[0].step()

    assert fit(Reads(), Batches(bad=[5]), {}).found["path"] == "stem"


def test_a_nan_that_reaches_only_layers_outside_the_root_is_found_again(fit):
    class Critic(Module):
        def __init__(self):
            super().__init__()
            self.critic = nn.Linear(4, 1)

        def training_step(self, batch, batch_idx):
            return self.critic(batch[0]).square().mean()

    assert "of the batch holds NaN" in fit(Critic(), Batches(bad=[5]), {}).found["message"]


@pytest.mark.parametrize(
    ("on_fail", "accumulated"), [("skip", 1), ("skip", 4), ("warn", 1), ("error", 1)]
)
def test_a_loss_that_raises_on_nan_is_a_fault_like_any_other(fit, on_fail, accumulated):
    def once(guard):
        module = Module(loss=lambda output, y: binary_loss(output.sigmoid(), y))
        return fit(module, Batches(bad=[5]), guard, accumulate_grad_batches=accumulated)

    done = once({"on_fail": on_fail})
    assert (done.found["path"], done.found["step"]) == ("stem", 5 // accumulated)
    assert (done.error is None) == (on_fail == "skip") and is_finite(done.module.state_dict())
    assert done.record["metrics"]["skipped"] == (on_fail == "skip")
    assert once({"replay": done.found["batch"]}).found["path"] == "stem"


def test_another_error_of_the_step_stays_the_users(fit):
    class Breaks(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0][:, batch_idx:], batch[1]), batch_idx)

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(Breaks(), Batches(), {"on_fail": "skip"})


def test_a_small_last_batch_is_no_spike(fit):
    x = torch.randn(2049, 4, generator=torch.Generator().manual_seed(0))
    y = torch.randint(3, (2049,), generator=torch.Generator().manual_seed(0))
    done = fit(Module(plain), DataLoader(TensorDataset(x, y), 256), {})
    *usual, last = done.curves["gradient_norm"]["max"]
    assert last > 10 * statistics.median(usual) and done.findings == []


def test_a_search_for_a_rate_inside_a_fit_may_diverge(fit):
    class Again(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    finder = Again(1.0, 1e30, 8, early_stop_threshold=None, update_attr=False)
    module = Module(plain, torch.optim.SGD)
    done = fit(module, Batches(), {}, callbacks=[finder], max_epochs=3)
    assert not all(map(math.isfinite, finder.optimal_lr.results["loss"]))
    assert done.findings == [] and is_finite(module.state_dict())


def test_prepare_says_that_the_guard_watches_nothing():
    (found,) = findings(trainprep.prepare({"stages": {"guard": {}}}, net()).manifest)
    assert (found["check"], found["severity"]) == ("unwatched", "warning")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ignore": ["spikes"]}, "'spike'"),
        ({"ignore": "spike", "fail_on": "spike"}, "both"),
        ({"spike": 1}, "stages.guard.spike"),
        ({"rules": {"r": {"path": "nowhere", "max": 1}}}, "stages.guard.rules.r"),
        ({"replay": "missing.pt"}, "stages.guard.replay"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(trainprep.RecipeError, match=words):
        trainprep.prepare({"stages": {"guard": options}}, net())


def test_one_command_shows_the_fault_again(tmp_path, capsys):
    result = Result(tmp_path, recipe("rooted", {}, bad=[15], by=0))
    (found,) = findings(result.job())
    assert (result.status, result.job()["status"], found["step"]) == (1, "failed", 15)
    assert "guard/step_15.pt" in result.job()["folder"]["written"]
    assert found["command"] in capsys.readouterr().out
    assert torch.load(result.directory / "checkpoints/last.ckpt")["global_step"] == 12
    assert main([*shlex.split(found["command"])[1:], f"hydra.run.dir={tmp_path / 'again'}"]) == 1
    (again,) = findings(json.loads((tmp_path / "again/manifest.json").read_text()))
    assert [again[key] for key in ("path", "operation", "step")] == ["1", "sqrt", 15]


def test_the_command_passes_with_finite_metrics_after_a_dropped_step(tmp_path):
    result = Result(tmp_path, recipe(guard={"on_fail": "skip"}, bad=[15, 23]))
    assert all(map(math.isfinite, result.metrics.values())) and is_finite(result.weights())
    assert same(trainprep.load(result.directory, trust=True).state_dict(), result.weights())


@pytest.mark.slow
def test_all_ranks_of_a_users_trainer_act_together(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = python("-m", "tests.pipeline.guard_ddp_script", cwd=tmp_path, env=loopback, timeout=120)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-4000:]


@pytest.mark.slow
def test_all_ranks_of_the_command_stop_for_one_ranks_spike(tmp_path):
    trainer = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    result = Result(tmp_path, recipe("plain", {}, trainer, bad=[16], by=1000, rank=1), apart=True)
    assert result.status == 1, result.errors
    (found,) = findings(result.job())
    assert [found[key] for key in ("rank", "step", "path")] == [1, 8, "0"]
    assert torch.load(found["batch"])["batch"][0].abs().max() > 100
