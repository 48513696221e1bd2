"""What the command says while it works."""

import gc
import os
import re
import sys

import pytest

import trainprep
from tests.helpers import python
from tests.pipeline.training_parts import FIT, SPLITS, Result
from trainprep._cli import main
from trainprep._report import progress

HERE = "tests.pipeline.test_talk"
INIT = {"rules": {"all": {"type": "linear", "scheme": "orthogonal"}}}


class Marks(trainprep.Stage):
    effect = "check"

    def __init__(self, word="nothing"):
        self.word = word

    def plan(self, model, context):
        print(f"planning with {gc.get_threshold()[0]}", flush=True)
        return {"summary": [f"saw {self.word}"]}


MARKS = {"_target_": f"{HERE}.Marks"}


def first_words(output):
    return [line.split()[0] for line in output.splitlines() if not line.startswith((" ", "["))]


def test_each_stage_and_epoch_is_told_once_as_it_ends(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hf_0123456789abcdef")
    stages = {"init": INIT, "marks": {**MARKS, "word": "${oc.env:MY_TOKEN}"}}
    run = Result(tmp_path, {**FIT, "data": SPLITS, "stages": stages})
    output = capsys.readouterr().out
    told = [
        "trainprep",
        "build",
        "init",
        "planning",
        "marks",
        "epoch",
        "epoch",
        "Sequential:",
        "fit",
    ]
    assert first_words(output)[: len(told)] == told and output.count("passed") == 3
    assert "saw " in output and "0123456789" not in output
    first, last = re.findall("^epoch .*", output, re.MULTILINE)
    assert first.startswith("epoch 1/2  step 3 of 6  train_loss ") and first.endswith(" left")
    shown = float(re.search(r"val_loss (\S+)", last)[1])
    assert last.startswith("epoch 2/2  step 6 of 6")
    assert shown == pytest.approx(run.metrics["val_loss"], rel=1e-3)


def test_what_a_fit_adds_to_a_stage_follows_under_its_name(tmp_path, capsys):
    run = Result(tmp_path, {**FIT, "stages": {"guard": {}}})
    before, _, after = capsys.readouterr().out.partition("epoch 2/2")
    assert "guard  passed" in before and "passed" not in after and "guard  continued" in after
    assert all(f"  {text}\n" in after for text in run.job()["stages"][1]["summary"][:1])


def test_long_work_gets_lines_in_a_log(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    assert list(progress.progress("abc", "importance")) == list("abc")
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(",")[0] for line in lines] == [f"importance: {n} of 3" for n in (1, 2)]
    Result(tmp_path, FIT)
    assert "epoch 1/2  step 1 of 6  step_loss " in capsys.readouterr().out


def test_loading_shows_its_progress(tmp_path, capsys, monkeypatch):
    first = Result(tmp_path, {"model": FIT["model"]})
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    Result(tmp_path, {"model": FIT["model"]}, f"+stages.build.weights={first.directory}")
    assert f"loading: 2 of {len(first.weights())}, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("limit", "label"), [({"max_steps": 2}, "Epoch 1"), ({"max_epochs": 2}, "Epoch 2/2")]
)
def test_a_bar_takes_the_lines_place_and_counts_as_they_do(limit, label, tmp_path, capsys):
    bar = {"_target_": "pytorch_lightning.callbacks.RichProgressBar"}
    assert Result(tmp_path, {**FIT, "trainer": {**limit, "callbacks": [bar]}}).status == 0
    output = capsys.readouterr().out
    assert f"{label} " in output and "\nepoch 1" not in output


@pytest.mark.parametrize("words", ["--cfg job", "--copy example", "--info searchpath"])
def test_output_for_other_programs_has_no_first_line(words, capsys):
    assert main(words.split()) == 0
    assert "starting" not in capsys.readouterr().out


@pytest.mark.parametrize("words", ["+batch.workers=1", "-m seed=1"])
def test_a_run_outlasts_its_reader(words, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        run = Result(tmp_path, {**FIT, "trainer": {"max_steps": 1}}, *words.split())
    assert run.status == 0 and run.job("0" if "-m" in words else "")["status"] == "passed"


@pytest.mark.slow
def test_the_collector_works_as_usual_for_the_stages(tmp_path):
    script = "import gc; from trainprep._cli import main; gc.set_threshold(701); main()"
    done = python("-c", script, f"+stages.marks._target_={HERE}.Marks", cwd=tmp_path)
    assert "planning with 701" in done.stdout, done.stderr


@pytest.mark.parametrize("use", ["c.catch_up(False)", "c.INSTALLED = ''; c.catch_up(True)"])
def test_a_file_that_a_users_module_left_open_is_flushed_at_the_exit(use, tmp_path):
    (tmp_path / "mine.py").write_text("LOG = open('log', 'w')\nLOG.write('kept')\ndef f(): pass")
    script = f"from trainprep._cli import collector as c; c.slow_down(); import mine; {use}"
    done = python("-c", script, cwd=tmp_path, fresh=True, env={"PYTHONPATH": ""})
    assert (tmp_path / "log").read_text() == "kept", done.stderr
