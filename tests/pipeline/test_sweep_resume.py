import csv
import json
import os
import shutil
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from safetensors.torch import load_file

from tests.helpers import PYTHONPATH, command
from tests.pipeline.training_parts import FIT, HERE, SPLITS, same
from trainprep import _resolvers
from trainprep._cli import main
from trainprep._cli.sweep.checkpoints import separate_checkpoints
from trainprep._cli.sweep.identity import key_of
from trainprep._cli.sweep.ledger import Entry, Ledger
from trainprep._recipe.files import Document
from trainprep._report.sweep_progress import SweepProgress
from trainprep._storage.claim import Claim

BREAKING = {
    **FIT,
    "model": {"_target_": f"{HERE}.net", "dropout": 0.3},
    "data": SPLITS,
    "stages": {"verify": {}},
    "trainer": {"max_epochs": 3, "callbacks": [{"_target_": "tests.pipeline.resume_parts.Breaks"}]},
    "objective": "val_loss",
}
SCORED = {
    "mode": "plan",
    "model": {"_target_": f"{HERE}.ending", "how": "well"},
    "vars": {"x": 0, "y": 0},
}


class Folder:
    """A working directory with a recipe, whose sweep is in `out`."""

    def __init__(self, path, recipe):
        self.path, self.out = path, path / "out"
        self.write(recipe)

    def write(self, recipe):
        (self.path / "r.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))

    def sweep(self, *arguments, status=0, apart=False, **env):
        """Gives what the command wrote to stderr."""
        arguments = ["r.yaml", "-m", *arguments, "hydra.sweep.dir=out"]
        if apart:
            done = command(*arguments, cwd=self.path, env=env)
            assert done.returncode == status, done.stdout + done.stderr
            return done.stderr
        with pytest.MonkeyPatch.context() as patch, redirect_stderr(StringIO()) as errors:
            patch.chdir(self.path)
            for name, value in {**env, "PYTHONPATH": PYTHONPATH}.items():
                patch.setenv(name, value)
            assert main(arguments) == status, errors.getvalue()
        return errors.getvalue()

    def resume(self, *arguments, **options):
        return self.sweep(*arguments, "--resume", self.out.name, **options)

    def table(self, *names):
        with (self.out / "summary.csv").open(newline="") as file:
            return [tuple(row[name] for name in names) for row in csv.DictReader(file)]

    def epochs(self):
        """Those that were trained since the last call."""
        file = self.path / "epochs.txt"
        lines = file.read_text().split()
        file.write_text("")
        return lines

    def stamps(self):
        return {file: file.stat().st_mtime_ns for file in self.out.glob("*/manifest.json")}


@pytest.mark.slow
def test_a_broken_sweep_ends_as_an_unbroken_one(tmp_path):
    folder, grid = Folder(tmp_path, BREAKING), "optimizer.lr=0.1,0.2,0.3"
    folder.sweep("optimizer.lr=0.2")
    columns = ("status", "val_loss", "train_loss")
    weights, (row,) = load_file(folder.out / "0/model.safetensors"), folder.table(*columns)
    shutil.rmtree(folder.out)
    folder.epochs()

    folder.sweep(grid, status=-9, apart=True, BREAK="0.2,1,SIGKILL")
    assert folder.epochs() == ["0.1,0", "0.1,1", "0.1,2", "0.2,0"]
    errors = folder.resume(grid, status=3, apart=True, BREAK="0.2,2,SIGINT")
    assert "--resume out" in errors and folder.epochs() == ["0.2,1"]
    assert folder.table("status") == [("passed",), ("error",)]

    folder.out = folder.out.rename(tmp_path / "it's moved")
    last = folder.out / "1/checkpoints/last.ckpt"
    last.rename(f"{last}.previous")  # where a kill may leave it, if it is sharded
    errors = folder.resume("seed=0", "optimizer.lr=1e-1,0.20,0.3")
    assert folder.epochs() == ["0.2,2", "0.3,0", "0.3,1", "0.3,2"]
    assert folder.table("job", "directory") == [(n, n) for n in "012"]
    assert folder.table(*columns)[1] == row
    assert same(load_file(folder.out / "1/model.safetensors"), weights)
    assert "3 of 3 jobs done" in errors and not (folder.out / "earlier").exists()


@pytest.mark.slow
def test_a_killed_fit_goes_on_with_its_drawn_seed_from_its_own_savers_folder(tmp_path, monkeypatch):
    saver = {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint", "dirpath": "saved"}
    trainer = {"max_epochs": 2, "callbacks": [*BREAKING["trainer"]["callbacks"], saver]}
    folder = Folder(tmp_path, {**FIT, "trainer": trainer, "seed": None})
    folder.sweep(status=1, BREAK="0.05,1,job")
    seed = yaml.safe_load((folder.out / "0/recipe.yaml").read_text())["seed"]
    with monkeypatch.context() as patch:  # stopped again, before it has written its recipe
        patch.setattr("trainprep._cli.job._checked", Mock(side_effect=OSError("the disk is gone")))
        folder.resume(status=1)
    folder.resume()
    assert folder.epochs() == ["0.05,0", "0.05,1"]
    assert json.loads((folder.out / "0/manifest.json").read_text())["seed"] == seed


def test_a_resumed_sweeps_jobs_do_not_share_a_dirpath(tmp_path):
    ledger = Ledger(Claim(tmp_path / "out", "sweep"), resumes=True)

    def dirpath(number, then=None):
        entry = Entry(number=number, directory=str(tmp_path / f"out/{number}"), overrides=[])
        ledger.write(entry)
        if then:
            entry.attempts = ["earlier"]
            Path(entry.directory).mkdir(parents=True)
            stored = {"trainer": {"callbacks": [{"dirpath": str(then)}]}}
            Path(entry.directory, "recipe.yaml").write_text(yaml.safe_dump(stored))
        saver = {"dirpath": "${place}"}
        config = OmegaConf.create({"place": str(saved), "trainer": {"callbacks": [saver]}})
        separate_checkpoints(config, entry, ledger)
        return Path(config.trainer.callbacks[0].dirpath)

    (saved := tmp_path / "saved").mkdir()
    (saved / "best.ckpt").touch()
    assert [dirpath(2), dirpath(1, saved / "1"), dirpath(0, saved)] == [
        saved / "2",
        saved / "1",
        saved,
    ]


@pytest.mark.slow
def test_jobs_are_matched_by_their_recipe_and_none_is_overwritten(tmp_path):
    folder, subdir = Folder(tmp_path, SCORED), "hydra.sweep.subdir=x${vars.x}"
    folder.sweep("vars.x=1,2", subdir)
    before = folder.stamps()
    folder.resume("vars.x=4,2", "seed=0", "objective=val_loss", subdir)
    assert (folder.out / "summary.csv").read_text().startswith("job,status,vars.x,parameters")
    rows = [("0", "1", "x1"), ("1", "2", "x2"), ("2", "4", "x4")]
    assert folder.table("job", "vars.x", "directory") == rows

    folder.write({**SCORED, "vars": {"x": 0, "y": 1}})
    errors = folder.resume("vars.x=1", subdir)
    assert folder.table("job", "directory") == [("3", "x1-3")]
    assert "has changed since jobs 0, 1, 2" in errors
    assert before.items() <= folder.stamps().items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "modes", "gaps", "statuses"),
    [
        ("joblib", "plan,inspect,prep", "02", ["passed"] * 3),
        # Its worker is a new interpreter, which finds a mistake without importing torch.
        ("submitit_local", "plan,wrong", "1", ["passed", "error"]),
    ],
)
def test_a_launcher_runs_the_gaps_under_their_own_numbers(
    tmp_path, launcher, modes, gaps, statuses
):
    folder, status = Folder(tmp_path, SCORED), int("error" in statuses)
    folder.sweep(f"mode={modes}", status=status)
    rows = folder.table("job", "mode", "directory", "finding")
    for number in gaps:
        shutil.rmtree(folder.out / number)
    before = folder.stamps()
    one_worker = ["hydra.launcher.n_jobs=1"] if launcher == "joblib" else []
    folder.resume(f"mode={modes}", f"hydra/launcher={launcher}", *one_worker, status=status)
    assert folder.table("job", "mode", "directory", "finding") == rows
    assert folder.table("status") == [(each,) for each in statuses]
    assert before.items() < folder.stamps().items()


def test_a_folder_that_cannot_be_resumed_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Folder(tmp_path, SCORED)
    config = f"hydra:\n  job:\n    config_name: recipe_{'0' * 32}\n  overrides: {{task: ['a=1,2']}}"
    for file, text in {
        "all/old/multirun.yaml": config,
        "all/old/0/manifest.json": '{"format": 1, "status": "passed"}',
        "busy/multirun.yaml": config,
        "run/manifest.json": "{}",
        "other/notes.txt": "",
    }.items():
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(text)
    files = set(tmp_path.rglob("*"))
    messages = {
        "gone": "does not exist",
        "all": "Name one: all/old",
        "all/old/0": "inside a sweep",
        "all/old": "from trainprep 0.1.0",
        "run": "ckpt_path=run",
        "other": "holds no sweep",
        "busy": "in use by another run",
    }
    with Claim(tmp_path / "busy", "sweep").locked():
        for name, message in messages.items():
            assert main(["r.yaml", "-m", "vars.x=1,2", "--resume", name]) == 2
            assert message in capsys.readouterr().err
    assert main(["r.yaml", "--resume", "busy"]) == 2
    assert "-m a=1,2" in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == files


@pytest.fixture
def key(tmp_path):
    setup_globals()
    _resolvers.register()

    def key(text, choice="a"):
        job = {"env_set": {}, "env_copy": []}
        hydra = OmegaConf.create({"job": job, "runtime": {"choices": {"model": choice}}})
        return key_of(OmegaConf.create(text), hydra, Document({}), tmp_path, tmp_path / "out")

    return key


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("{a: 1, model: {x: 1, y: 2}}", "{model: {y: 2, x: 1}, a: 1}", True),
        ("{a: 2, b: '${a}'}", "{a: 2, b: 2}", True),
        ("{objective: a}", "{objective: b}", True),
        ("{stages: {a: {}, b: null}}", "{stages: {a: {}}}", True),
        ("{stages: {a: {x: 1, y: 2}}}", "{stages: {a: {y: 2, x: 1}}}", True),
        (
            "{a: '${now:%f}${trainprep.launch_id:}'}",
            "{a: '${now:%f}${trainprep.launch_id:}'}",
            True,
        ),
        ("{a: '${hydra:job.num}'}", "{a: '${hydra:job.id}'}", False),
        ("{a: 1}", "{a: 1.0}", False),
        ("{stages: {a: {}, b: {}}}", "{stages: {b: {}, a: {}}}", False),
        ("{stages: {a: {rules: {x: {}, y: {}}}}}", "{stages: {a: {rules: {y: {}, x: {}}}}}", False),
        ("{model: {sizes: {x: 1, y: 2}}}", "{model: {sizes: {y: 2, x: 1}}}", False),
    ],
)
def test_what_makes_a_recipe_another(key, first, second, is_same):
    assert (key(first) == key(second)) == is_same


@pytest.mark.parametrize("value", ["${oc.env:CHOSEN}", "${now:%f}${oc.env:CHOSEN}"])
def test_the_environment_and_the_chosen_groups_count(key, monkeypatch, value):
    recipe, keys = {"a": value, "b": "${hydra:runtime.choices.model}"}, []
    for variable, choice in [("first", "a"), ("first", "a"), ("other", "a"), ("first", "b")]:
        monkeypatch.setenv("CHOSEN", variable)
        keys.append(key(recipe, choice))
    assert keys[0] == keys[1] and len(set(keys)) == 3


@pytest.mark.parametrize("written", ["${oc.env:%s}", "${now:}${oc.env:%s}"])
@pytest.mark.parametrize(
    ("name", "value", "counts"),
    [
        ("HF_TOKEN", "hf_" + "x" * 33, False),
        ("DB_PASSWORD", "pass word", False),
        ("PAD_TOKEN", "<|finetune_right_pad_id|>", True),
        ("TOKEN_SET", "wikitext-103-raw-tokenized-v", True),
    ],
)
def test_a_new_credential_makes_no_new_job(key, monkeypatch, written, name, value, counts):
    keys = set()
    for end in "12":
        monkeypatch.setenv(name, value + end)
        keys.add(key({"model": {"argument": written % name}}))
    assert len(keys) == 1 + counts


@pytest.mark.parametrize("named", ["data/a.csv", "data"])
def test_a_files_content_counts_and_its_time_does_not(key, tmp_path, named):
    (tmp_path / "data").mkdir()
    (tmp_path / "hub").mkdir()
    keys = []
    for number, text in enumerate(["1,2", "1,2", "1,3"]):
        (tmp_path / "data/a.csv").write_text(text)
        os.utime(tmp_path / "data/a.csv", (number, number))
        (tmp_path / f"hub/{number}").touch()
        keys.append(key({"data": {"train": named, "root": ".", "cache_dir": "hub"}}))
    assert keys[0] == keys[1] != keys[2]


def test_the_time_left_is_judged_by_the_jobs_that_ran(monkeypatch, capsys):
    progress = SweepProgress(10)
    progress.kept = 4
    monkeypatch.setattr("time.monotonic", lambda: 100)
    progress.expect(6)
    monkeypatch.setattr("time.monotonic", lambda: 220)
    for ended in (0, 2, 2, 6):
        progress.show(ended)
    assert capsys.readouterr().err == "6 of 10 jobs done, about 4 min left\n10 of 10 jobs done\n"
