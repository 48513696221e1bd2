"""Exact metrics, and `mode=test`."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import trainprep
from tests.helpers import record
from tests.pipeline import data_parts
from tests.pipeline.result_parts import HERE, PerToken, class_weighted, scripted, tagged, tagging
from tests.pipeline.training_parts import FIT, SPLITS, Result, net, points
from trainprep._training.modules import TaskModule
from trainprep._training.repeats import Repeats

TESTED = {**FIT, "data": {**SPLITS, "test": {**FIT["data"], "samples": 33}}}


def on_all_labels(run, split):
    tokens, labels = tagged().tensors
    logits = trainprep.load(run.directory, trust=True)(tokens)[labels >= 0]
    labels = labels[labels >= 0]
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    accuracy = (logits.argmax(1) == labels).double().mean().item()
    return pytest.approx({f"{split}_loss": loss, f"{split}_accuracy": accuracy}, rel=1e-6)


def of(split, run):
    return {name: value for name, value in run.metrics.items() if name.startswith(split)}


def loss_of(model):
    x, y = points(33).tensors
    return pytest.approx(torch.nn.functional.cross_entropy(model.eval()(x), y).item(), rel=1e-6)


def test_metrics_weigh_labels_at_any_batch_size(tmp_path):
    run = Result(tmp_path, tagging(), "batch.size=4")
    assert of("val", run) == on_all_labels(run, "val")
    test = Result(tmp_path, tagging(mode="test"), f"ckpt_path={run.directory}", "batch.size=1")
    assert test.metrics == on_all_labels(run, "test")


def test_a_plain_loss_weighs_as_it_divides(tmp_path):
    keys = {"model": {"_target_": f"{HERE}.PerToken"}, "task": f"{HERE}.class_weighted"}
    run = Result(tmp_path, tagging(**keys), "batch.size=1")
    tokens, labels = tagged().tensors
    loss = class_weighted()(trainprep.load(run.directory, PerToken())(tokens), labels)
    assert run.metrics["val_loss"] == pytest.approx(loss.item(), rel=1e-6)


@pytest.mark.slow
def test_two_ranks_count_each_sample_once(tmp_path):
    # Of 13 rows, rank 1 gets the first again: in a batch of its own at size 3, not at size 4.
    ranks = ("trainer.devices=2", "trainer.strategy=ddp", "save.best=true")
    run = Result(tmp_path, tagging(), *ranks, "batch.size=4", apart=True)
    assert of("val", run) == on_all_labels(run, "val")
    arguments = (*ranks, "batch.size=3", f"ckpt_path={run.directory}")
    test = Result(tmp_path, tagging(mode="test"), *arguments, apart=True)
    assert test.metrics == on_all_labels(run, "test")


def test_a_folder_gives_the_kept_weights_and_a_checkpoint_its_own(tmp_path, capsys):
    recipe = scripted([1, 5, 2], 3, save={"best": {"metric": "score", "direction": "max"}})
    run = Result(tmp_path, recipe)
    best = Result(tmp_path, recipe, "mode=test", f"ckpt_path={run.directory}")
    assert best.metrics["test_epochs"] == best.job()["weights"]["epoch"] == 2
    assert "weights: the best by score, from epoch 2 (step 4), in " in capsys.readouterr().out
    assert best.job()["files"] == [] and not list(best.directory.rglob("*.safetensors"))
    last = Result(tmp_path, recipe, "mode=test", f"ckpt_path={run.directory}/checkpoints/last.ckpt")
    assert last.metrics["test_epochs"] == last.job()["weights"]["epoch"] == 3
    (run.directory / "manifest.json").unlink()  # as after a kill
    killed = Result(tmp_path, recipe, "mode=test", f"ckpt_path={run.directory}")
    assert killed.metrics == best.metrics


def test_a_run_without_checkpoints_and_a_prepared_model(tmp_path):
    init = {"rules": {"all": {"type": "linear", "scheme": "orthogonal"}}}
    stages = {"init": init, "prune": {"fetch": "act"}, "verify": {}}
    recipe = {**FIT, "data": {"_target_": f"{HERE}.ByStage"}, "stages": stages}
    run = Result(tmp_path, recipe, "trainer.enable_checkpointing=false")
    test = Result(tmp_path, recipe, "mode=test", f"ckpt_path={run.directory}", "+model.dropout=0.1")
    assert test.metrics["test_loss"] == loss_of(trainprep.load(run.directory, net()))
    assert "another model.dropout" in record(test.job(), "build")["findings"][0]["message"]
    other = Result(tmp_path, TESTED, "mode=test", f"ckpt_path={run.directory}")
    assert "another structure" in other.mistake
    fresh = Result(tmp_path, recipe, "mode=test")
    prepared = trainprep.prepare({**recipe, "mode": "prep", "seed": 0}).model
    assert fresh.metrics["test_loss"] == loss_of(prepared)
    assert fresh.job()["weights"] == {"kind": "prepared"}
    assert record(fresh.job(), "verify")["status"] == "passed"


def test_what_cannot_be_tested_is_named(tmp_path, capsys):
    assert "has no test split" in Result(tmp_path, FIT, "mode=test").mistake
    run = Result(tmp_path, TESTED)
    wider = Result(tmp_path, TESTED, "mode=test", f"ckpt_path={run.directory}", "+model.outputs=4")
    assert "must build the model that was trained" in wider.mistake
    before = run.job()
    for each in tmp_path.glob("run[1-9].yaml"):
        each.unlink()  # the next run gets the fit's folder
    in_place = Result(tmp_path, TESTED, "mode=test", f"ckpt_path={run.directory}")
    assert in_place.status == 2 and in_place.job() == before
    assert "holds the run to test" in capsys.readouterr().err
    torch.save(net().state_dict(), tmp_path / "bare.pt")
    for place in (tmp_path, tmp_path / "bare.pt"):
        other = Result(tmp_path, TESTED, "mode=test", f"ckpt_path={place}")
        assert "`stages.build.weights`" in other.mistake


def test_the_runs_classes_and_processor_are_reused(tmp_path):
    pytest.importorskip("transformers")
    model = data_parts.saved(tmp_path / "m", "bert", "ForSequenceClassification", num_labels=3)
    rows = [(text.replace("both", "<a>"), label) for text, label in data_parts.reviews()]
    data = {"_target_": "trainprep.data.table"}
    recipe = {**FIT, "model": model, "optimizer": {"lr": 0.02}, "trainer": {"max_epochs": 5}}
    train = {**data, "train": data_parts.write_csv(tmp_path / "train.csv", rows)}
    run = Result(tmp_path, {**recipe, "data": train, "processor": {"add_tokens": ["<a>"]}})
    assert run.metrics["val_accuracy"] == 1
    without_first = [row for row in rows if row[1] != "bad"]
    recipe["data"] = {**data, "test": data_parts.write_csv(tmp_path / "new.csv", without_first)}
    recipe |= {"mode": "test", "ckpt_path": str(run.directory)}
    test = Result(tmp_path, recipe)
    assert test.metrics["test_accuracy"] == 1
    assert test.job()["data"]["classes"] == run.job()["data"]["classes"]
    assert test.job()["processor"] == run.job()["processor"]
    other = Result(tmp_path, {**recipe, "processor": {"add_tokens": ["<b>"]}})
    assert "differs from that of the tested run" in other.mistake


def test_features_keep_the_runs_order_and_one_class_will_do(tmp_path):
    rows = [(*x.tolist(), "abc"[y]) for x, y in points()]
    train = data_parts.write_csv(tmp_path / "train.csv", rows, [*"wxyz", "label"])
    data = {"_target_": "trainprep.data.table"}
    run = Result(tmp_path, {**FIT, "data": {**data, "train": train}})
    rows = [row[::-1] for row in rows if row[-1] == "c"]
    data["test"] = data_parts.write_csv(tmp_path / "new.csv", rows, ["label", *"zyxw"])
    recipe = {**FIT, "data": data, "mode": "test", "ckpt_path": str(run.directory)}
    test, (x, y) = Result(tmp_path, recipe), points().tensors
    logits = trainprep.load(run.directory, net()).eval()(x[y == 2])
    loss = torch.nn.functional.cross_entropy(logits, y[y == 2])
    assert test.metrics["test_loss"] == pytest.approx(loss.item())
    assert test.job()["data"]["rows"] == {"test": len(rows)}
    assert not record(test.job(), "build")["findings"]
    assert "another order" in Result(tmp_path, recipe, "+data.features=[z,'y',x,w]").mistake


@pytest.mark.parametrize("size", [None, 1, 2, 3])
def test_the_ranks_share_the_samples_and_take_as_many_steps(size):
    for count, ranks in itertools.product(range(1, 10), (2, 3, 4)):
        counted, steps, samples = [], set(), list(range(count))
        for rank in range(ranks):
            loader = DataLoader(samples, size, sampler=DistributedSampler(samples, ranks, rank))
            module = TaskModule(None, None)
            batches = list(*Repeats(module).leave_out([loader]))
            steps.add(len(batches))
            kept = (b for at, b in enumerate(batches) if (0, at) not in module.repeated_batches)
            counted += [each for b in kept for each in torch.as_tensor(b).flatten().tolist()]
        assert sorted(counted) == samples and len(steps) == 1
    repeats = Repeats(object())  # a user's module
    assert repeats.leave_out([loader]) == [loader] and "3 of 9 samples" in repeats.warnings[0]


def test_a_results_summary_is_the_terminals_text(tmp_path, capsys):
    init = {"rules": {"all": {"type": "linear", "scheme": "orthogonal"}}}
    recipe = {"seed": 0, "model": FIT["model"], "stages": {"init": init}}
    run = Result(tmp_path, recipe)
    result = trainprep.prepare(recipe)
    for ours, theirs in zip(result.manifest["stages"], run.job()["stages"], strict=True):
        ours["seconds"] = theirs["seconds"]
    greeting, told = capsys.readouterr().out.split("\n", 1)
    assert greeting.startswith("trainprep ") and told == f"{result.summary()}  {run.directory}\n"
