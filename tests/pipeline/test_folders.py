"""A run owns only what it wrote, and keeps what earlier runs wrote."""

import errno
import json
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

import trainprep
from tests.helpers import ROOT, command
from tests.pipeline.folder_parts import ODD, PARTS, SAVER, files_in, manifest_in, with_callbacks
from tests.pipeline.test_storage import SWAP, language_model
from tests.pipeline.training_parts import FIT, SPLITS, same
from trainprep._cli import main
from trainprep._storage.claim import Claim

MUST_NOT_TRAIN = {"_target_": f"{PARTS}.MustNotTrain"}
NO_MATCH = "+stages.init.rules.a={path:nowhere,scheme:zeros}"
LOGGED = "hydra/job_logging=default"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*overrides, recipe=FIT, status=0, folder="run"):
    Path("r.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    assert main(["r.yaml", f"hydra.run.dir={folder}", *overrides]) == status
    return Path(folder)


def sweep(*overrides, recipe=FIT, status=0):
    Path("r.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    done = command("r.yaml", "-m", "hydra.sweep.dir=out", *overrides, cwd=Path.cwd())
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def plant(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("recipe.yaml", ["mode=inspect"]),
        ("recipe.yaml", ["+stages.verify.typo=1"]),
        ("report.html", ["mode=plan"]),
        ("model.safetensors", ["mode=prep"]),
        ("pretrained/config.json", ["save.format=pretrained"]),
        (".hydra/config.yaml", []),
        ("trainprep.log", [LOGGED]),
        ("manifest.json", []),
        ("checkpoints/last.ckpt", []),
        ("logs/metrics.csv", []),
    ],
)
def test_a_users_file_is_never_replaced(capsys, name, overrides):
    plant(f"run/{name}")
    run(*overrides, recipe=with_callbacks(MUST_NOT_TRAIN), status=2)
    assert Path("run", name).read_text() == "mine"
    errors = capsys.readouterr().err
    assert name in errors and "did not write" in errors and "Traceback" not in errors


@pytest.mark.parametrize("name", ["checkpoints/last.ckpt", "logs/metrics.csv"])
def test_a_users_checkpoint_or_log_is_found_before_the_stages(capsys, name):
    plant(f"run/{name}")
    run(NO_MATCH, status=2)
    assert "did not write" in capsys.readouterr().err


def test_a_users_other_files_stay_in_place_through_two_runs():
    names = ["notes.txt", "pretrained/a", "logs/slurm.out", "checkpoints/b.ckpt", "earlier/c"]
    plant(*names)
    for _ in range(2):
        run(folder=".")
    assert [Path(name).read_text() for name in names] == ["mine"] * len(names)
    assert not files_in("earlier-1").keys() & names
    assert trainprep.load("earlier-1", trust=True)


def test_a_file_added_to_a_runs_folder_is_not_the_runs():
    run("mode=prep", "save.weights=false")
    plant("run/model.safetensors")
    run("mode=prep", status=2)
    assert Path("run/model.safetensors").read_text() == "mine"


def test_every_earlier_result_is_kept_whole_and_can_be_the_input(capsys):
    first = files_in(run())
    assert sorted(first) == manifest_in("run")["folder"]["written"]
    run("seed=1", "+stages.build.weights=run")
    assert files_in("run/earlier") == first
    assert "The earlier result is in run/earlier" in capsys.readouterr().out
    second = {k: v for k, v in files_in("run").items() if not k.startswith("earlier")}
    run("mode=prep", "+stages.build.weights=run/earlier")
    assert (files_in("run/earlier"), files_in("run/earlier-1")) == (second, first)
    assert same(load_file("run/model.safetensors"), load_file("run/earlier-1/model.safetensors"))
    assert not Path("run/checkpoints").exists() and not Path("run/logs").exists()
    assert trainprep.load("run/earlier", trust=True)


@pytest.mark.parametrize("folder", ["pretrained", "checkpoints/last.ckpt"])
def test_a_folder_that_a_killed_run_wrote_is_kept_with_its_files(folder):
    Path("run").mkdir()
    Claim(Path("run").absolute()).path_for(folder)
    plant(f"run/{folder}/part", f"run/{folder}/inner/part")
    before = files_in("run")
    run()
    assert files_in("run/earlier") == before


def test_a_failed_run_does_not_push_the_last_model_out_of_earlier():
    first = files_in(run())
    run(recipe=with_callbacks(MUST_NOT_TRAIN), status=3)
    run()
    assert files_in("run/earlier") == first
    assert manifest_in("run/earlier-1")["error"]["message"] == "it trained"


def test_a_users_csv_logger_with_a_fixed_version_keeps_its_earlier_log():
    logger = {"_target_": "pytorch_lightning.loggers.CSVLogger", "save_dir": "run", "version": 0}
    first = files_in(run(recipe=with_callbacks(logger=logger)))
    run("seed=1", recipe=with_callbacks(logger=logger))
    assert files_in("run/earlier") == first and "lightning_logs/version_0/metrics.csv" in first


def test_a_link_to_the_last_checkpoint_is_kept_with_it():
    recipe = with_callbacks({**SAVER, "save_last": "link"})
    first = files_in(run(recipe=recipe))
    run("seed=1", recipe=recipe)
    assert files_in("run/earlier") == first and Path("run/checkpoints/last.ckpt").is_symlink()


@pytest.mark.parametrize(
    ("override", "status"),
    [
        ("mode=plan", 0),
        ("mode=inspect", 0),
        ("+stages.verify.typo=1", 2),
        (NO_MATCH, 2),
        ("+data.width=5", 2),
        ("save.format=pretrained", 2),
    ],
)
def test_a_look_or_a_mistake_leaves_a_finished_run_as_it_is(capsys, override, status):
    before = files_in(run())
    run(override, status=status)
    assert files_in("run") == before
    assert "Nothing was written" in capsys.readouterr().out


def test_the_records_of_a_plan_are_replaced_unless_they_are_being_run():
    run("mode=plan")
    run("mode=plan")
    assert not Path("run/earlier").exists()
    edited = Path("run/recipe.yaml").read_text() + "# my note\n"
    Path("run/recipe.yaml").write_text(edited)
    assert main(["run/recipe.yaml", "mode=prep", "hydra.run.dir=run"]) == 0
    assert Path("run/earlier/recipe.yaml").read_text() == edited


def test_a_plans_recipe_is_kept_if_it_was_edited():
    run("mode=plan")
    os.utime("run/manifest.json", (0, 0))  # the edit comes later, on a coarse clock too
    plant("run/recipe.yaml")
    run("mode=plan")
    assert Path("run/earlier/recipe.yaml").read_text() == "mine"


@pytest.mark.parametrize("killed", [False, True])
def test_a_folder_of_the_release_counts_as_ours(killed):
    run()
    manifest = manifest_in("run")
    del manifest["folder"]
    Path("run/manifest.json").write_text(json.dumps(manifest))
    for name in ("manifest.json", "recipe.yaml", "report.html", "model.safetensors") * killed:
        Path("run", name).unlink()
    before = files_in("run")
    run("seed=1")
    assert files_in("run/earlier") == before


def test_the_releases_own_folder_stays_loadable():
    before = files_in(shutil.copytree(ROOT / "tests/fixtures/format-1/run", "run"))
    run("mode=prep")
    assert files_in("run/earlier") == before and trainprep.load("run/earlier", trust=True)


@pytest.mark.parametrize(
    "text", ['{"format": 1, "sta', "[]", '{"format": 1, "files": ["../r.yaml"]}', '{"name": "app"}']
)
def test_a_damaged_manifest_is_a_message(capsys, text):
    (run("mode=prep") / "manifest.json").write_text(text)
    before = files_in("run")
    run(status=2)
    assert files_in("run") == before and "manifest.json: is damaged" in capsys.readouterr().err


def test_a_second_run_is_refused_while_the_first_holds_the_folder(capsys):
    with Claim(Path("run").absolute()).locked():
        run(status=2)
    assert "in use by another run" in capsys.readouterr().err and not files_in("run")
    run("mode=prep")


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be removed")
def test_a_run_that_ends_leaves_the_next_runs_lock(monkeypatch):
    def then_the_next_begins(path):
        monkeypatch.setattr(Path, "unlink", unlink)
        path.unlink()
        held.enter_context(Claim(folder).locked())

    folder, unlink = Path("run").absolute(), Path.unlink
    with ExitStack() as held:
        with Claim(folder).locked():
            monkeypatch.setattr(Path, "unlink", then_the_next_begins)
        with pytest.raises(trainprep.RecipeError, match="in use"), Claim(folder).locked():
            pass


@pytest.mark.parametrize("source", ["run", "bare.ckpt", "released"])
def test_resuming_a_finished_run_keeps_its_metrics(source):
    recipe = {**FIT, "data": SPLITS}
    metrics = manifest_in(run(recipe=recipe))["metrics"]
    shutil.copy("run/checkpoints/last.ckpt", "bare.ckpt")
    checkpoint = torch.load("bare.ckpt")
    del checkpoint["trainprep_metrics"]
    torch.save(checkpoint, shutil.copytree("run", "released") + "/checkpoints/last.ckpt")
    again = manifest_in(run(f"ckpt_path={source}", recipe=recipe))
    assert again["metrics"] == metrics and "val_loss" in metrics
    assert ("checkpoint" in again["training"]) == (source == "run")


@pytest.mark.parametrize("plugins", [None, [{"_target_": f"{PARTS}.InPlaceIO"}]])
def test_a_resume_in_place_keeps_the_result_that_it_went_on_from(plugins):
    recipe = with_callbacks(plugins=plugins)
    first = files_in(run(recipe=recipe))
    run("ckpt_path=run", "trainer.max_epochs=3", recipe=recipe)
    assert files_in("run/earlier") == first
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 9


@pytest.mark.parametrize(
    ("folder", "source"), [("moved", "moved"), ("run", "run/checkpoints/epoch_0-step_3.ckpt")]
)
def test_a_resume_in_place_goes_on_in_the_last_checkpoint(folder, source):
    recipe = with_callbacks({**SAVER, "save_last": True, "save_top_k": -1})
    first = files_in(run(recipe=recipe).rename(folder))
    run(f"ckpt_path={source}", "trainer.max_epochs=3", recipe=recipe, folder=folder)
    assert torch.load(f"{folder}/checkpoints/last.ckpt")["global_step"] == 9
    assert files_in(f"{folder}/earlier") == first


def test_a_manifest_names_no_other_runs_checkpoint():
    assert manifest_in(run())["training"]["checkpoint"] == "checkpoints/last.ckpt"
    assert "checkpoint" not in manifest_in(run("trainer.enable_checkpointing=false"))["training"]


def test_a_saver_outside_the_folder_replaces_only_what_it_resumes(capsys):
    saver = {**SAVER, "dirpath": "kept", "filename": "e{epoch}", "enable_version_counter": False}
    run(recipe=with_callbacks(saver))
    before = files_in("kept")
    run("seed=1", recipe=with_callbacks(saver), status=2)
    assert files_in("kept") == before and "would replace" in capsys.readouterr().err
    run(f"ckpt_path=kept/{min(before)}", "trainer.max_epochs=3", recipe=with_callbacks(saver))


@pytest.mark.parametrize(
    "plugins", [None, [{"_target_": "pytorch_lightning.plugins.AsyncCheckpointIO"}]]
)
def test_checkpoints_are_renamed_from_beside_their_target(monkeypatch, plugins):
    renames, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda a, b: renames.append((a, b)) or replace(a, b))
    run(recipe=with_callbacks({**SAVER, "dirpath": "kept", "save_last": True}, plugins=plugins))
    written = {
        Path(folder, name).absolute() for folder in ("run", "kept") for name in files_in(folder)
    }
    assert Path("kept/last.ckpt").absolute() in written
    assert written <= {target for scratch, target in renames if scratch.parent == target.parent}


@pytest.mark.parametrize("folder", ["file", "file/run"])
def test_a_folder_that_cannot_be_made_is_a_message(capsys, folder):
    plant("file")
    run(folder=folder, status=3)
    errors = capsys.readouterr().err
    assert errors.startswith(f"{folder}: could not be written") and "Traceback" not in errors


@pytest.mark.parametrize("name", ["run", "run/checkpoints", "run/logs"])
def test_a_read_only_folder_is_found_before_training(capsys, monkeypatch, name):
    def refusing(dir, **options):  # permission bits would not bind root
        if Path(dir) == Path(name).resolve():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return temporary_file(dir=dir, **options)

    temporary_file = tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", refusing)
    Path(name).mkdir(parents=True)
    run(recipe=with_callbacks(MUST_NOT_TRAIN), status=3)
    errors = capsys.readouterr().err
    assert f"{name}: could not be written: Read-only" in errors and "Traceback" not in errors


def test_a_disk_without_room_for_the_model_is_found_before_training(capsys, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=900, free=100))
    run(recipe=with_callbacks(MUST_NOT_TRAIN), status=3)
    assert "Free some space" in capsys.readouterr().err


def test_a_file_system_that_tells_no_size_is_not_full(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=0, free=0))
    assert (run() / "model.safetensors").exists()


TOKENS = {"data": {"_target_": "trainprep.data.tokens"}, "task": "causal_lm"}


@pytest.mark.parametrize(
    ("keys", "export", "words"),
    [
        ({"model": {"_target_": f"{PARTS}.holding", "kind": "complex128"}}, False, "store odd"),
        ({"model": {"_target_": f"{PARTS}.holding", "kind": "vast"}}, False, "store odd"),
        ({}, True, "Sequential is none"),
        ({"model": {"_target_": f"{PARTS}.AdapterOnly"}}, True, "saves no config"),
        ({**language_model(replace=SWAP), **TOKENS}, True, "computes other outputs"),
    ],
    ids=["complex128", "sparse", "plain", "adapter", "replaced"],
)
def test_what_cannot_be_saved_is_refused_before_training(capsys, keys, export, words):
    overrides = ["save.format=pretrained"] * export
    run(*overrides, recipe={**with_callbacks(MUST_NOT_TRAIN), **keys}, status=2)
    assert words in capsys.readouterr().err
    assert not any(Path("run").glob("*.partial"))


def test_trying_the_export_first_changes_no_bit_of_training():
    recipe = {**with_callbacks(max_steps=2), **language_model(), **TOKENS}
    exported = run("save.format=pretrained", recipe=recipe, folder="exported")
    assert (exported / "pretrained/config.json").exists()
    plain = run(recipe=recipe)
    assert same(*(load_file(each / "model.safetensors") for each in (plain, exported)))


@pytest.mark.parametrize("kind", ["coo", "csr", "bsr"])
def test_a_sparse_buffer_is_saved_and_loaded(kind):
    run(recipe={**FIT, "model": {"_target_": f"{PARTS}.holding", "kind": kind}})
    for source in ("run", "run/checkpoints/last.ckpt"):
        odd = trainprep.load(source, trust=True).odd
        assert odd.layout == ODD[kind]().layout and torch.equal(odd.to_dense(), torch.eye(4))


@pytest.mark.slow
class TestSweeps:
    def test_a_rerun_keeps_the_summary_and_each_job(self):
        sweep("seed=0,1")
        before, job = files_in("out"), files_in("out/1")
        assert "Nothing was written" in sweep("seed=0,1,2", "mode=plan")
        assert "typo" in sweep("seed=0,1", "+stages.verify.typo=1", status=2)
        assert files_in("out") == before
        assert "out/1/earlier" in sweep("seed=2,3")
        assert files_in("out/1/earlier") == job
        kept = [name for name in before if "/" not in name] + ["0/report.html", "1/report.html"]
        assert files_in("out/earlier") == {name: before[name] for name in kept}
        assert b'href="1/report.html"' in before["summary.html"]

    @pytest.mark.parametrize("name", ["summary.csv", "multirun.yaml"])
    def test_a_users_file_refuses_the_sweep(self, name):
        plant(f"out/{name}")
        assert name in sweep("seed=0,1", status=2)
        assert files_in("out") == {name: b"mine"}

    def test_a_users_file_refuses_one_job(self):
        plant("out/0/.hydra/config.yaml")
        assert "1 error, 1 passed" in sweep("seed=0,1", "mode=prep", status=1)
        assert files_in("out/0") == {".hydra/config.yaml": b"mine"}
        assert "did not write" in Path("out/summary.csv").read_text()

    @pytest.mark.parametrize("subdir", ["same", "."])
    def test_jobs_do_not_share_a_folder(self, subdir):
        shown = sweep("seed=0,1", "mode=prep", f"hydra.sweep.subdir={subdir}", status=1)
        assert "hydra.sweep.subdir: gives several jobs" in shown
        assert manifest_in(f"out/{subdir}")["seed"] == 0

    @pytest.mark.parametrize(
        ("dirpath", "folders"),
        [
            ("kept/", ["kept/0", "kept/1"]),
            ("kept/s${seed}", ["kept/s5", "kept/s6"]),
            ("kept/${mode}", ["kept/fit", "kept/fit/1"]),
            ("${hydra:runtime.output_dir}/kept", ["out/0/kept", "out/1/kept"]),
        ],
    )
    def test_each_job_has_its_own_checkpoints(self, dirpath, folders):
        sweep("seed=5,6", recipe=with_callbacks({**SAVER, "dirpath": dirpath}))
        files = [file for folder in folders for file in Path(folder).glob("*.ckpt")]
        assert [torch.load(file)["trainprep"]["recipe"]["seed"] for file in files] == [5, 6]


@pytest.mark.parametrize(
    ("override", "key", "cause"),
    [
        ("hydra.job_logging.root.level=LOUD", "job_logging", "LOUD"),
        ("hydra.job_logging.handlers.file.filename=no/where.log", "job_logging", "where.log"),
        ("hydra.job_logging.handlers.file.filename=3", "job_logging", "'file'"),
        ("hydra.job_logging.handlers.file=3", "job_logging", "'file'"),
        ("++hydra.hydra_logging.root.level=LOUD", "hydra_logging", "LOUD"),
        ("hydra.verbose=3", "verbose", "true"),
    ],
)
def test_wrong_logging_settings_are_a_mistake_in_the_recipe(capsys, override, key, cause):
    run(LOGGED, override, status=2)
    said = capsys.readouterr().err
    assert said.startswith(f"hydra.{key}: ") and cause in said and "Traceback" not in said
