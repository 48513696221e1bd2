"""With or without a guard, a fit that diverges fails and keeps its last good checkpoint."""

import functools
import math

import pytest
import pytorch_lightning as pl
import torch

import trainprep
from tests.helpers import findings
from tests.pipeline.guard_parts import HERE, Batches, Module, is_finite, recipe
from tests.pipeline.lightning_parts import trainer
from tests.pipeline.training_parts import Result

SAVER = "pytorch_lightning.callbacks.ModelCheckpoint"


@pytest.fixture
def run(tmp_path):
    return functools.partial(Result, tmp_path)


def failure(result):
    manifest = result.job()
    assert (result.status, manifest["status"]) == (1, "failed"), manifest.get("error")
    assert not (result.directory / "model.safetensors").exists()
    for file in result.directory.rglob("*.ckpt"):
        assert is_finite(torch.load(file)["state_dict"]), file
    (found,) = findings(manifest, "error")
    assert found["check"] == "finite"
    return found


def test_nan_weights_stop_the_fit_and_the_last_checkpoint_resumes(run, capsys):
    result = run(recipe(bad=[15]))
    found = failure(result)
    assert (found["path"], found["step"]) == ("stem.weight", 15)
    assert result.job()["training"]["steps"] == 16
    last = result.directory / "checkpoints/last.ckpt"
    assert torch.load(last)["global_step"] == 12 and str(last) in found["message"]
    out = capsys.readouterr().out
    assert "FAILED" in out and "holds NaN" in out
    assert "holds NaN" in (result.directory / "report.html").read_text()
    assert run(recipe(), f"ckpt_path={last}").status == 0


@pytest.mark.parametrize("saves", [True, False])
def test_finite_losses_that_end_in_a_nan_gradient_fail(run, saves):
    result = run(recipe("rooted", trainer={"enable_checkpointing": saves}, bad=[23], by=0))
    assert failure(result)["path"] == "0.weight"


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_train_steps": 1, "save_weights_only": True},
        {"every_n_train_steps": 1, "save_last": True, "save_on_exception": True},
    ],
)
def test_no_kind_of_checkpoint_takes_nan_weights(run, options):
    trainer = {"callbacks": [{"_target_": SAVER, **options}]}
    result = run(recipe("rooted", trainer=trainer, bad=[3], by=0))
    failure(result)
    assert {torch.load(f)["global_step"] for f in result.directory.rglob("*.ckpt")} == {3}


def test_a_running_statistic_that_overflows_fails(run):
    assert failure(run(recipe(bad=[2], by=1e25)))["path"] == "norm.running_var"


def test_a_loss_that_raises_on_nan_weights_is_a_divergence(run):
    wrong = recipe("probabilities", bad=[2], by=0) | {"task": {"_target_": f"{HERE}.binary_loss"}}
    assert failure(run(wrong))["step"] == 2


@pytest.mark.parametrize(("count", "steps"), [(40, 20), (3, 3)])
def test_a_loss_that_stays_infinite_fails(run, count, steps):
    result = run(recipe(count=count) | {"task": {"_target_": f"{HERE}.infinite_loss"}})
    assert "the loss" in failure(result)["message"]
    assert result.job()["training"]["steps"] == steps


def test_buffers_that_start_non_finite_harm_nothing(run):
    assert run(recipe("masked")).status == 0


@pytest.mark.parametrize("guard", [None, {}])
def test_a_batch_without_labels_harms_nothing(run, guard):
    data = {"_target_": f"{HERE}.sentences"}
    splits = {"_target_": "trainprep.data.Splits", "train": data, "val": data}
    result = run(recipe("language_model", guard) | {"task": "causal_lm", "data": splits})
    assert all(map(math.isfinite, result.metrics.values())) and "val_loss" in result.metrics
    assert is_finite(result.weights()) and not findings(result.job())


def test_steps_that_a_scaler_skips_harm_nothing(run):
    trainer = {"plugins": [{"_target_": f"{HERE}.scaled", "start": 2.0**22}]}
    result = run(recipe("plain", trainer=trainer, bad=[20], by=1e6))
    assert all(map(math.isfinite, result.metrics.values())) and is_finite(result.weights())


def test_a_users_trainer_stops_too(tmp_path):
    ours = trainprep.callbacks({"stages": {"verify": {}}}, root="net")
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    used = trainer([*ours, saver], max_epochs=3, limit_train_batches=12, enable_checkpointing=True)
    with pytest.raises(trainprep.CheckFailed, match="holds NaN after 16 steps"):
        used.fit(Module(), Batches(bad=[15]))
    assert ours[0].manifest["status"] == "failed"
    (file,) = tmp_path.glob("*.ckpt")
    assert torch.load(file)["global_step"] == 12


def test_an_unused_parameter_may_keep_the_nan_that_it_started_with():
    module, ours = Module(), trainprep.callbacks({}, root="net")
    module.spare = torch.nn.Parameter(torch.tensor([torch.nan, 0.0]))
    trainer(ours).fit(module, Batches())
    assert ours[0].manifest["status"] == "passed"


@pytest.mark.slow
def test_all_ranks_stop_for_a_buffer_that_only_one_has_spoiled(run):
    trainer = {"devices": 2, "strategy": "ddp"}
    result = run(recipe(trainer=trainer, bad=[23], by=1e25, rank=1), apart=True)
    assert failure(result)["path"] == "norm.running_var"
    assert torch.load(result.directory / "checkpoints/last.ckpt")["global_step"] == 12
