"""Fine-tuning on files, in YAML alone: the processor, the head's width and the export."""

import shlex

import pytest
import torch

import trainprep
from tests.helpers import findings, record
from tests.pipeline.data_parts import (
    HERE,
    VOCABULARY,
    reviews,
    saved,
    write_csv,
    write_images,
)
from tests.pipeline.training_parts import Result

transformers = pytest.importorskip("transformers")

FIT = {"mode": "fit", "task": "classification", "optimizer": {"lr": 0.02}}
EXPORT = {"save": {"format": "pretrained"}}
CLASSIFIER = "ForSequenceClassification"


@pytest.fixture
def texts(tmp_path):
    return {"_target_": "trainprep.data.table", "train": write_csv(tmp_path / "t.csv", reviews())}


@pytest.fixture
def pictures(tmp_path):
    return {"_target_": "trainprep.data.image_folder", "root": write_images(tmp_path / "pictures")}


def overrides_in(message):
    return shlex.split(message.partition("Write: ")[2].splitlines()[0])


def test_a_text_classifier_runs_in_a_pipeline(tmp_path, texts):
    recipe = FIT | EXPORT | {"model": saved(tmp_path / "m", "bert", CLASSIFIER)}
    recipe |= {"data": texts | {"max_length": 4}, "stages": {"verify": {}}}
    message = Result(tmp_path, recipe).mistake
    assert "3 classes (bad, good, mixed)" in message
    assert overrides_in(Result(tmp_path, recipe, "mode=plan").mistake) == overrides_in(message)
    run = Result(tmp_path, recipe, *overrides_in(message), "trainer.max_epochs=8", "batch.size=16")
    assert run.metrics["val_accuracy"] == 1
    data, long = run.job()["data"], sum(len(text.split()) > 4 for text, _ in reviews())
    assert (data["classes"], data["rows"]) == (["bad", "good", "mixed"], {"train": 81, "val": 9})
    assert f"{long} of 90 rows truncated to 4 tokens" in record(run.job(), "build")["summary"]
    assert "export: pretrained/" in (run.directory / "report.html").read_text(encoding="utf-8")
    classify = transformers.pipeline("text-classification", str(run.directory / "pretrained"))
    assert [each["label"] for each in classify(["was dull dull", "fine fine"])] == ["bad", "good"]
    assert trainprep.load(run.directory, trust=True).config.id2label[2] == "mixed"


@pytest.mark.parametrize(("pad", "configured"), [(False, None), (True, 2)])
def test_a_decoder_and_its_tokenizer_pad_alike(pad, configured, tmp_path, texts):
    model = saved(tmp_path / "m", "gpt2", CLASSIFIER, pad, pad_token_id=configured, num_labels=3)
    recipe = FIT | {"model": model, "data": texts, "optimizer": {"lr": 0.0}}
    one, many = (Result(tmp_path, recipe, f"batch.size={size}") for size in (1, 9))
    assert one.metrics["val_loss"] == pytest.approx(many.metrics["val_loss"], rel=1e-5)
    assert trainprep.load(many.directory, trust=True).config.pad_token_id == (1 if pad else 2)


@pytest.mark.parametrize("spare", [0, 4])
def test_added_tokens_train_and_the_table_never_shrinks(spare, tmp_path):
    known = len(VOCABULARY)
    model = saved(tmp_path / "m", "gpt2", "ForCausalLM", False, vocab_size=known + spare)
    path = write_csv(tmp_path / "t.csv", [(f"{text} <a> <b>",) for text, _ in reviews()], ["text"])
    recipe = FIT | EXPORT | {"model": model, "task": "causal_lm", "trainer": {"max_epochs": 6}}
    recipe |= {"data": {"_target_": "trainprep.data.table", "train": path}}
    recipe |= {"processor": {"add_tokens": ["<a>", "<b>", "film"]}}
    run = Result(tmp_path, recipe)
    assert run.metrics and run.job()["processor"]["added_tokens"] == {
        "<a>": known,
        "<b>": known + 1,
    }
    write = transformers.pipeline("text-generation", str(run.directory / "pretrained"))
    assert (
        "<b>" in write("the dull dull <a>", max_new_tokens=1, do_sample=False)[0]["generated_text"]
    )
    loaded = trainprep.load(run.directory, trust=True)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert len(loaded.lm_head.weight) == known + max(spare, 2)
    assert Result(tmp_path, recipe, f"ckpt_path={run.directory}", "trainer.max_epochs=7").metrics
    assert Result(tmp_path, recipe, "mode=plan").status == 0


def test_a_head_on_an_encoder_gets_no_labels(tmp_path, texts):
    recipe = FIT | {"model": saved(tmp_path / "m", "bert", ""), "data": texts}
    recipe |= {"stages": {"head": {"out_features": 2}}}
    assert overrides_in(Result(tmp_path, recipe).mistake) == ["stages.head.out_features=3"]
    assert Result(tmp_path, recipe, "stages.head.out_features=3").metrics["val_loss"] < 2


def test_a_model_without_a_tokenizer_takes_a_named_one(tmp_path, texts):
    saved(tmp_path / "m", "bert", "")
    config = {"_target_": "transformers.BertConfig", "num_hidden_layers": 0, "num_labels": 3}
    config |= {"vocab_size": 12, "hidden_size": 12}
    model = {"_target_": "transformers.BertForSequenceClassification", "config": config}
    recipe, name = FIT | {"model": model, "data": texts}, f"+processor.name={tmp_path / 'm'}"
    assert "+processor.name=" in Result(tmp_path, recipe).mistake
    assert "have 5 rows" in Result(tmp_path, recipe, name, "model.config.vocab_size=5").mistake
    assert Result(tmp_path, recipe, name).job()["status"] == "passed"


def test_a_trained_head_keeps_the_numbers_of_its_classes(tmp_path, texts):
    names = dict(enumerate(["GOOD", "MIXED", "BAD"]))
    recipe = FIT | {"model": saved(tmp_path / "m", "bert", CLASSIFIER, id2label=names)}
    first = Result(tmp_path, recipe | {"data": texts})
    assert first.job()["data"]["classes"] == ["good", "mixed", "bad"]
    resume = f"ckpt_path={first.directory}", "trainer.max_epochs=2"
    write_csv(tmp_path / "t.csv", [row for row in reviews() if row[1] != "good"])
    fewer = Result(tmp_path, recipe | {"data": texts}, *resume)
    assert fewer.metrics and fewer.job()["data"]["classes"] == ["good", "mixed", "bad"]
    write_csv(tmp_path / "t.csv", [(text, f"very {label}") for text, label in reviews()])
    assert "was trained on good" in Result(tmp_path, recipe | {"data": texts}, *resume).mistake


@pytest.mark.parametrize("source", ["hub_texts", "hub_tokens"])
def test_a_hub_dataset_is_data(source, tmp_path):
    pytest.importorskip("datasets")
    recipe = FIT | {"model": saved(tmp_path / "m", "bert", CLASSIFIER, num_labels=3)}
    recipe |= {"data": {"_target_": f"{HERE}.{source}"}, "batch": {"size": 16}}
    run = Result(tmp_path, recipe, "trainer.max_epochs=8")
    assert run.metrics["val_accuracy"] == 1
    assert run.job()["data"]["classes"] == ["good", "mixed", "bad"]


def test_the_task_decides_what_whole_numbers_are(tmp_path):
    path = write_csv(tmp_path / "t.csv", [(x, 2 * x) for x in range(-5, 5)] * 9, ("x", "label"))
    recipe = FIT | {"model": {"_target_": "torch.nn.Linear", "in_features": 1, "out_features": 1}}
    recipe |= {"data": {"_target_": "trainprep.data.table", "train": path}}
    assert overrides_in(Result(tmp_path, recipe).mistake) == ["model.out_features=10"]
    wide = Result(tmp_path, recipe | {"task": "regression"}, "model.out_features=2", "mode=plan")
    assert overrides_in(wide.mistake) == ["model.out_features=1"]
    faster = "optimizer.lr=0.1", "batch.size=4", "trainer.max_epochs=4"
    assert Result(tmp_path, recipe | {"task": "regression"}, *faster).metrics["val_mae"] < 0.2


@pytest.mark.parametrize("source", ["trainprep.data.image_folder", f"{HERE}.hub_images"])
def test_an_image_classifier_runs_in_a_pipeline(source, tmp_path, pictures):
    pytest.importorskip("datasets")
    pictures["_target_"] = source
    model = saved(tmp_path / "m", "vit", "ForImageClassification", num_labels=3)
    run = Result(
        tmp_path, FIT | EXPORT | {"model": model, "data": pictures}, "trainer.max_epochs=10"
    )
    assert run.metrics["val_accuracy"] == 1
    classify = transformers.pipeline("image-classification", str(run.directory / "pretrained"))
    assert classify(f"{pictures['root']}/red/0.png")[0]["label"] == "red"


@pytest.mark.parametrize(
    "model",
    [
        {"_target_": "timm.create_model", "model_name": "resnet10t", "in_chans": 1},
        {"_target_": "trainprep.models.SmallConvNet", "width": 2},
        {"_target_": f"{HERE}.fixed_net"},
    ],
)
def test_a_head_that_is_too_wide_gets_a_warning_with_its_override(model, tmp_path, pictures):
    recipe = {"model": model, "data": pictures | {"size": 16}, "task": "classification"}
    (found,) = findings(trainprep.prepare(recipe).manifest)
    assert found["check"] == "head_width"
    mended = trainprep.prepare(recipe, overrides=overrides_in(found["message"]))
    assert findings(mended.manifest) == []
    assert mended.model(torch.zeros(2, model.get("in_chans", 3), 16, 16)).shape == (2, 3)


def test_images_turn_grey_for_a_new_stem(tmp_path, pictures):
    model = saved(tmp_path / "m", "vit", "ForImageClassification", num_labels=3, num_channels=1)
    assert Result(tmp_path, FIT | {"model": model, "data": pictures}).metrics["val_loss"] < 2
    stem = {"_target_": "torch.nn.Conv2d", "in_channels": 1, "out_channels": 3, "kernel_size": 1}
    layers = [stem | {"in_channels": 3}, {"_target_": f"{HERE}.fixed_net"}]
    recipe = FIT | {"model": {"_target_": "torch.nn.Sequential", "_args_": layers}}
    recipe |= {"stages": {"replace": {"rules": {"stem": {"type": "Conv2d", "with": stem}}}}}
    recipe |= {"data": pictures}
    mend = overrides_in(Result(tmp_path, recipe).mistake)
    assert mend == ["++data.channels=1"]
    assert Result(tmp_path, recipe, *mend).metrics["val_loss"] < 2


def test_two_of_torchvisions_folders_are_matched_by_name(tmp_path):
    def folder(*arguments):
        transform = {"_target_": "torchvision.transforms.ToTensor"}
        root = write_images(*arguments)
        return {
            "_target_": "torchvision.datasets.ImageFolder",
            "root": root,
            "transform": transform,
        }

    data = {"train": folder(tmp_path / "a"), "val": folder(tmp_path / "b", ["green", "red"])}
    recipe = FIT | {"model": {"_target_": f"{HERE}.fixed_net"}, "trainer": {"max_epochs": 20}}
    run = Result(tmp_path, recipe | {"data": {"_target_": "trainprep.data.Splits", **data}})
    assert run.metrics["val_accuracy"] == 1


@pytest.mark.parametrize(
    ("kind", "auto", "warns"), [("bert", "ForMaskedLM", True), ("gpt2", "ForCausalLM", False)]
)
def test_a_model_that_reads_the_whole_text_is_no_causal_one(kind, auto, warns, tmp_path, texts):
    recipe = {"model": saved(tmp_path / "m", kind, auto), "data": texts, "task": "causal_lm"}
    found = record(Result(tmp_path, recipe, "mode=plan").job(), "build")["findings"]
    assert [each["check"] for each in found] == ["not_causal"] * warns


@pytest.mark.parametrize(("step", "are_amounts"), [(1, False), (250, True), (0.5, True)])
def test_amounts_taken_for_classes_point_to_a_regression(step, are_amounts, tmp_path):
    path = write_csv(tmp_path / "t.csv", [(at, at * step) for at in range(1, 9)], ["x", "label"])
    recipe = FIT | {"model": {"_target_": "torch.nn.Linear", "in_features": 1, "out_features": 2}}
    recipe |= {"data": {"_target_": "trainprep.data.table", "train": path}}
    assert ("task=regression" in Result(tmp_path, recipe).mistake) == are_amounts


@pytest.mark.parametrize("option", [{"max_length": 8}, {"eos": True}])
def test_options_for_text_are_refused_for_features(option, tmp_path):
    path = write_csv(tmp_path / "t.csv", [(1, "a"), (2, "b")], ["x", "label"])
    with pytest.raises(trainprep.RecipeError, match=f"data.{next(iter(option))}: is for text"):
        trainprep.data.table(path, **option)
