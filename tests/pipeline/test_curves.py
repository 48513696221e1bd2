"""What the command's fit records over its steps."""

import functools

import pytest
import pytorch_lightning as pl
import torch

from tests.helpers import record
from tests.pipeline import guard_parts
from tests.pipeline.guard_parts import HERE, Module, recipe
from tests.pipeline.training_parts import FIT, Result
from trainprep._training.recording import Recorder
from trainprep.core._curves import Curves

STEPWISE = ("loss", "gradient_norm", "lr")


@pytest.fixture
def run(tmp_path):
    return functools.partial(Result, tmp_path)


def curves_of(result):
    return result.job()["training"]["curves"]


def own(name, **more):
    made = {**recipe(**more), "model": {"_target_": name}}
    return {key: value for key, value in made.items() if key not in ("task", "optimizer")}


def fused():
    return Module(guard_parts.plain, fused=True)


def searching():
    return Module(guard_parts.plain, torch.optim.LBFGS, max_iter=3)


class Logging(Module):
    def training_step(self, batch, batch_idx):
        self.log("events", float(self.global_step), on_epoch=True, on_step=True)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.log("late", float(self.current_epoch))


class Stop(pl.Callback):
    def __init__(self, interrupt):
        self.error = KeyboardInterrupt if interrupt else OSError

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 5:
            raise self.error


@pytest.mark.parametrize(
    ("model", "trainer"),
    [
        (f"{HERE}.Module", {"accumulate_grad_batches": 5, "gradient_clip_val": 1e-3}),
        (f"{HERE}.Manual", {}),
        (f"{__name__}.searching", {}),
        (f"{__name__}.fused", {"plugins": [{"_target_": f"{HERE}.scaled"}]}),
    ],
)
def test_a_fit_without_a_guard_has_the_curves_that_a_guard_would_give(run, model, trainer):
    plain, guarded = (run(own(model, guard=guard, trainer=trainer)) for guard in (None, {}))
    expected = record(guarded.job(), "guard")["details"]["curves"]
    names = [name for name in expected if name.startswith(STEPWISE)]
    assert len(names) >= 3 and list(curves_of(guarded)) == ["metrics"]
    for name in names:
        assert curves_of(plain)[name]["step"] == expected[name]["step"]
        assert curves_of(plain)[name]["mean"] == pytest.approx(expected[name]["mean"], rel=1e-3)


def test_each_logged_value_is_one_point(run):
    metrics = curves_of(run(own(f"{__name__}.Logging")))["metrics"]
    assert set(metrics) == {"events_step", "events_epoch", "late", "loss"}
    assert metrics["events_step"]["mean"] == list(range(24))
    assert (metrics["late"]["step"], metrics["late"]["mean"]) == ([12, 24], [0, 1])
    assert metrics["events_epoch"]["mean"] == [5.5, 17.5]


def test_a_resume_has_the_curves_of_an_unbroken_fit(run):
    whole, first = run(FIT, "seed=0"), run(FIT, "seed=0", "trainer.max_epochs=1")
    resumed = run(FIT, "seed=0", f"ckpt_path={first.directory}/checkpoints/last.ckpt")
    assert curves_of(resumed) == curves_of(whole)
    measured = curves_of(whole)["metrics"]["train_loss"]["mean"]
    assert len(measured) == 2 and measured[-1] == pytest.approx(
        whole.metrics["train_loss"], rel=1e-4
    )
    done = run(FIT, "seed=0", f"ckpt_path={whole.directory}/checkpoints/last.ckpt")
    assert curves_of(done) == curves_of(whole)


@pytest.mark.parametrize("interrupt", [True, False])
def test_a_fit_that_is_cut_short_has_its_curves(run, interrupt):
    stop = {"_target_": f"{__name__}.Stop", "interrupt": interrupt}
    result = run(recipe(trainer={"callbacks": [stop]}))
    assert result.status != 0 and result.job()["training"]["steps"] == 5
    assert all(curves_of(result)[name]["step"] == [0, 1, 2, 3, 4] for name in STEPWISE)


def test_a_fit_that_diverges_has_the_step_of_its_nan(run):
    loss = curves_of(run(recipe(bad=[15])))["loss"]
    assert (loss["step"], loss["non_finite"]) == (list(range(15)), [15])


def test_recording_does_not_wait_for_the_device_at_each_step(run, monkeypatch):
    waits = []

    def counting(method):
        return lambda tensor: waits.append(method) or method(tensor)

    for name in ("item", "tolist", "__bool__", "__float__", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))

    def count():
        waits.clear()
        assert run(own(f"{__name__}.Logging", count=60, trainer={"max_epochs": 1})).status == 0
        return len(waits)

    recorded = count()
    monkeypatch.setattr(Recorder, "on_train_start", lambda *args: None)
    assert recorded - count() == 2  # after 50 batches, and for the checkpoint


def test_thinning_keeps_dips_and_the_steps_without_a_number():
    curves = Curves()
    for step in range(5000):
        curves.add("accuracy", step, {3333: 0.0, 4444: torch.nan}.get(step, 1.0))
    series = curves.series()["accuracy"]
    assert 3333 - 16 < series["step"][series["min"].index(0)] <= 3333
    assert series["non_finite"] == [4444]
