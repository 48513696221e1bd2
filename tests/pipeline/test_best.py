"""`save.best`, and the checkpoints of a user's ModelCheckpoint."""

import shutil

import pytest
import torch
from torchmetrics.functional.classification import multiclass_f1_score

import trainprep
from tests.pipeline.data_parts import WORDS, reviews, saved, tokenizer, write_csv
from tests.pipeline.result_parts import HERE, scripted
from tests.pipeline.training_parts import FIT, SPLITS, Result, net, points, same

BEST = {"best": {"metric": "score", "direction": "max"}}
SCORES = [1, 5, 2, 5, 3, 4]


def epochs_in(checkpoint):
    return int(torch.load(checkpoint, weights_only=True)["state_dict"]["epochs"])


def kept(run):
    score = run.metrics["score"]
    assert run.job()["weights"]["epoch"] == run.weights()["epochs"]
    return int(run.weights()["epochs"]), score


def test_the_best_weights_are_saved_with_their_metrics(tmp_path, capsys):
    recipe = {**FIT, "data": SPLITS, "trainer": {"max_epochs": 3}}
    run = Result(tmp_path, {**recipe, "save": {"best": "val_loss"}}, "save.best.direction=max")
    shown, page = capsys.readouterr().out, (run.directory / "report.html").read_text("utf-8")
    assert "weights: the best by val_loss, from epoch 1 (step 3)" in shown
    assert "the best by val_loss" in page
    assert "PASSED with 1 warning" in shown and "· 1 warning" in page
    first = Result(tmp_path, recipe, "trainer.max_epochs=1")
    assert same(run.weights(), first.weights()) and run.metrics == first.metrics
    assert first.job()["weights"] == {"kind": "last", "epoch": 1, "step": 3}
    training = run.job()["training"]
    assert training["last_metrics"]["val_loss"] < run.metrics["val_loss"]
    assert "usually is the worst end" in training["warnings"][0]


def test_the_best_survives_resumes_in_new_moved_and_same_folders(tmp_path):
    recipe = scripted(SCORES, 3, save=BEST)
    first = Result(tmp_path, recipe)
    assert kept(first) == (2, 5) and epochs_in(first.directory / "checkpoints/last.ckpt") == 3
    moved = first.directory.rename(tmp_path / "moved")
    assert kept(Result(tmp_path, recipe, f"ckpt_path={moved}")) == (2, 5)  # no step is left
    second = Result(tmp_path, recipe, f"ckpt_path={moved}", "trainer.max_epochs=4")
    shutil.rmtree(moved)
    assert kept(second) == (2, 5) and epochs_in(second.directory / "checkpoints/best.ckpt") == 2
    (tmp_path / f"{second.directory.name}.yaml").unlink()  # the next run gets the same folder
    again = Result(tmp_path, recipe, f"ckpt_path={second.directory}", "trainer.max_epochs=5")
    assert again.directory == second.directory and kept(again) == (2, 5)
    (again.directory / "checkpoints/best.ckpt").unlink()
    without = Result(tmp_path, recipe, f"ckpt_path={again.directory}", "trainer.max_epochs=6")
    assert kept(without) == (6, 4)
    assert "no longer holds the weights of epoch 2" in without.job()["training"]["warnings"][0]


def test_nan_is_never_best_and_checkpointing_may_be_off(tmp_path):
    recipe = scripted(["nan", 1, "nan"], 3, save=BEST)
    assert kept(Result(tmp_path, recipe, "trainer.enable_checkpointing=false")) == (2, 1)
    never = Result(tmp_path, recipe, "trainer.max_epochs=1").job()
    assert never["weights"]["kind"] == "last" and "never had" in never["training"]["warnings"][0]


def test_a_metric_that_is_never_logged_is_named_early(tmp_path):
    typo = Result(tmp_path, FIT, "save.best=val_acc")
    assert "Did you mean 'val_accuracy'" in typo.mistake and not typo.job()["stages"]
    assert "no validation" in Result(tmp_path, FIT, "save.best=true").mistake
    assert "direction: min" in Result(tmp_path, FIT, "save.best=score").mistake
    loss = Result(tmp_path, {**FIT, "task": "torch.nn.CrossEntropyLoss"}, "save.best=train_acc")
    assert "It logs train_loss." in loss.mistake and loss.job()["training"]["steps"] == 1


def test_a_misspelt_metric_costs_little_training(tmp_path):
    recipe = scripted(SCORES, 1, save={"best": {"metric": "scor", "direction": "max"}})
    done = Result(tmp_path, recipe)
    assert "Did you mean 'score'" in done.mistake and "`ckpt_path`" in done.mistake
    mended = Result(tmp_path, recipe, "save.best.metric=score", f"ckpt_path={done.directory}")
    assert kept(mended) == (1, 1) and mended.job()["weights"]["kind"] == "best"
    recipe["trainer"]["enable_checkpointing"] = False
    early = Result(tmp_path, recipe, "trainer.max_epochs=6")
    assert "`ckpt_path`" not in early.mistake and early.job()["training"]["steps"] == 2
    late = Result(tmp_path, recipe)
    assert kept(late) == (1, 1) and "Did you mean 'score'" in late.job()["training"]["warnings"][0]


def test_a_users_task_may_have_a_torchmetric_in_validation_alone(tmp_path):
    recipe = {**FIT, "data": SPLITS, "task": {"_target_": f"{HERE}.WithF1"}}
    run, (x, y) = Result(tmp_path, recipe, "save.best=val_f1"), points().tensors
    logits = trainprep.load(run.directory, net()).eval()(x)
    assert run.metrics["val_f1"] == pytest.approx(multiclass_f1_score(logits, y, 3).item())


def test_an_epoch_without_validation_is_not_judged_and_is_still_the_last(tmp_path):
    run = Result(tmp_path, scripted([9, 1, 9], 3, save=BEST), "+trainer.check_val_every_n_epoch=2")
    assert kept(run) == (2, 1) and epochs_in(run.directory / "checkpoints/last.ckpt") == 3
    assert "last validation was at step 4 of 6" in run.job()["training"]["warnings"][0]


@pytest.mark.parametrize(
    ("last", "score", "best"),
    [(True, 4, {"epoch_0-step_2.ckpt": 1}), ("link", 10, {"epoch_4-step_10.ckpt": 5})],
)
def test_a_model_checkpoint_keeps_the_last_and_remembers_its_best(tmp_path, last, score, best):
    saver = {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint", "save_last": last}
    recipe = scripted([9, 1, 2, 3, score], 3)
    recipe["trainer"]["callbacks"] = [{**saver, "monitor": "score", "mode": "max"}]

    def held(run):
        assert run.status == 0
        return {file.name: epochs_in(file) for file in run.directory.glob("checkpoints/*")}

    first = Result(tmp_path, recipe)
    assert held(first) == {"epoch_0-step_2.ckpt": 1, "last.ckpt": 3}
    second = Result(tmp_path, recipe, f"ckpt_path={first.directory}", "trainer.max_epochs=5")
    assert held(second) == {**best, "last.ckpt": 5}
    assert held(first) == {"epoch_0-step_2.ckpt": 1, "last.ckpt": 3}


def test_a_modules_own_model_checkpoint_called_best_keeps_its_file(tmp_path):
    recipe = scripted([5, 1, 3], 3, save=BEST)
    recipe["model"]["saver"] = {"monitor": "score", "filename": "best", "save_last": True}
    run = Result(tmp_path, recipe)
    held = {file.name: epochs_in(file) for file in run.directory.rglob("*.ckpt")}
    assert kept(run) == (1, 5) and held == {"best.ckpt": 2, "best-weights.ckpt": 1, "last.ckpt": 3}


def test_exports_and_a_test_have_the_best_weights_under_lora_and_a_thaw(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    model = saved(tmp_path / "m", "bert", "ForSequenceClassification", num_labels=3)
    file = write_csv(tmp_path / "t.csv", reviews(30))
    thaw = {"rules": {"norms": {"type": "LayerNorm", "set": {"requires_grad": True}}}}
    stages = {
        "lora": {"rules": {"values": {"path": "**.value", "r": 2}}},
        "thaw": {"kind": "setattr", "at": {"epoch": 1}, **thaw},
    }
    data = {"_target_": "trainprep.data.table", "train": file, "val": file, "test": file}
    recipe = {**FIT, "model": model, "data": data, "stages": stages, "trainer": {"max_epochs": 4}}
    worst = ("save.best.metric=val_loss", "save.best.direction=max")
    run = Result(tmp_path, recipe, *worst, "save.format=adapter")
    assert run.metrics["val_loss"] > run.job()["training"]["last_metrics"]["val_loss"]
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "m")
    exported = peft.PeftModel.from_pretrained(base, run.directory / "adapter").eval()
    texts, labels = zip(*reviews(30), strict=True)
    batch = tokenizer()(list(texts), padding=True, return_tensors="pt")
    loss = exported(**batch, labels=torch.tensor([sorted(WORDS).index(x) for x in labels])).loss
    test = Result(
        tmp_path, recipe, "mode=test", "save.format=adapter", f"ckpt_path={run.directory}"
    )
    assert [loss.item(), test.metrics["test_loss"]] == pytest.approx([run.metrics["val_loss"]] * 2)
