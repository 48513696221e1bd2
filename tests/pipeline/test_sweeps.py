import functools
import json
import math
import signal
import time

import pytest
import torch
import yaml
from hydra.experimental.callback import Callback

from tests.helpers import PYTHONPATH, command, python, record, started
from tests.pipeline.test_processes import SPOIL_FORKS
from tests.pipeline.training_parts import FIT, HERE, Result, same
from trainprep._cli import main

pytestmark = pytest.mark.slow

ENDING = {"model": {"_target_": f"{HERE}.ending", "how": "well"}}
SCORED = {
    **ENDING,
    "stages": {"judge": {"_target_": f"{HERE}.Score", "value": 0, "spread": 1, "label": ""}},
    "objective": {"metric": "score", "direction": "max"},
}
LAUNCHERS = {
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local"],
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    # Earlier tests may have left this process unable to fork, and its jobs would start slowly.
    return functools.partial(Result, tmp_path, apart=True)


def column(result, name):
    return [row[name] for row in result.rows()]


def test_no_kind_of_failure_stops_the_other_jobs(run):
    result = run(ENDING, "-m", "model.how=raise,exit,vanish,kill,well")
    assert result.status == 1
    assert column(result, "status") == ["error"] * 4 + ["passed"]
    assert [result.job(number)["status"] for number in range(5)] == column(result, "status")
    causes = ["ValueError", "SystemExit", "exited with status 0", "killed by signal 9"]
    *found, last = column(result, "finding")
    assert all(map(str.__contains__, found, causes)) and last == ""
    assert "[bold]=no[/bold]" in result.output
    assert "how: kill" in (result.directory / "3/recipe.yaml").read_text()
    written = {path.name for path in result.directory.iterdir()}
    assert written == {*"01234", "multirun.yaml", "summary.csv", "summary.html"}


def test_a_job_whose_overrides_do_not_compose_stops_no_other(run):
    result = run(FIT, "-m", "optimizer=adamv,adam,sgd", "optimizer.momentum=0.9")
    assert result.status == 1 and column(result, "status") == ["error", "error", "passed"]
    assert "Did you mean" in result.job(0)["error"]["message"]
    assert result.job(1)["error"]["message"].startswith("optimizer.momentum:")
    assert column(result, "optimizer") == ["adamv", "adam", "sgd"]


def test_a_group_is_swept_with_null_among_its_options(run):
    result = run(FIT, "-m", "scheduler=null,cosine", "hydra.sweep.subdir=s${hydra.job.num}")
    assert result.status == 0 and column(result, "directory") == ["s0", "s1"]
    assert ["scheduler" in result.job(name)["training"] for name in ("s0", "s1")] == [False, True]
    assert column(result, "scheduler") == ["null", "cosine"]
    assert float(column(result, "train_loss")[1]) == result.job("s1")["metrics"]["train_loss"]


def test_a_mistake_that_all_jobs_share_is_the_recipes(run, capfd):
    assert run(ENDING, "-m", "sed=0,1", apart=False).status == 2
    assert "Did you mean 'seed'" in capfd.readouterr().err


def test_a_job_gives_the_same_result_alone_and_in_a_sweep(run):
    recipe = {**FIT, "model": {"_target_": f"{HERE}.net", "dropout": 0.3}}
    swept = run(recipe, "-m", "seed=0,1")
    assert same(swept.weights(1), run(recipe, "seed=1").weights())
    assert not same(swept.weights(1), swept.weights(0))


def test_a_job_sees_nothing_of_its_predecessor(run):
    swept = run({"model": {"_target_": f"{HERE}.leaky"}}, "-m", "+vars.repeat=0,1")
    assert same(swept.weights(0), swept.weights(1))
    bias = swept.weights(1)["fc.bias"]
    assert (bias.dtype, bias.shape) == (torch.float32, (3,))


def test_where_a_fork_is_unsafe_jobs_are_as_isolated_and_know_hydra(tmp_path):
    recipe = {"model": {"_target_": f"{HERE}.ending"}, "vars": {"job": "${hydra:job.num}"}}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump({**recipe, "mode": "plan"}))
    launch = f"{SPOIL_FORKS}\nfrom trainprep._cli import main; raise SystemExit(main())"
    arguments = ["r.yaml", "-m", "+model.how=kill,well", "hydra.sweep.dir=out"]
    done = python("-c", launch, *arguments, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    rows = (tmp_path / "out/summary.csv").read_text().splitlines()[1:]
    assert "killed by signal 9" in rows[0] and ",passed," in rows[1]
    assert yaml.safe_load((tmp_path / "out/1/recipe.yaml").read_text())["vars"] == {"job": 1}


def test_a_jobs_loader_has_workers(run):
    recipe = {**FIT, "data": {"_target_": f"{HERE}.own_order", "workers": 1}}
    assert column(run(recipe, "-m", "trainer.max_epochs=1"), "status") == ["passed"]


class Returns(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        with open("returns", "a") as file:  # noqa: PTH123
            print(job_return.return_value, file=file)


def test_the_objective_ranks_settings_and_is_returned(run, tmp_path):
    hydra = {"callbacks": {"returns": {"_target_": f"{__name__}.Returns"}}}
    result = run({**SCORED, "hydra": hydra}, "-m", "stages.judge.value=-2,13,5", "seed=0,1")
    assert result.status == 1
    returned = list(map(float, (tmp_path / "returns").read_text().split()))
    assert returned == [-2, -1, 13, -math.inf, 5, 6]
    assert column(result, "rank") == ["2", "2", "3", "3", "1", "1"]
    assert column(result, "mean")[::2] == ["-1.5", "13.0", "5.5"]
    assert float(column(result, "spread")[0]) == pytest.approx(0.5**0.5)
    assert result.rows()[3]["finding"] == "error [luck] fc: unlucky"
    assert "1 of 2" in result.output


def test_an_objective_that_no_job_has_is_a_mistake(run):
    result = run(SCORED, "-m", "seed=0,1", "objective.metric=judge/scor")
    assert result.status == 2 and column(result, "status") == ["passed"] * 2
    assert "Did you mean 'judge/score'" in result.errors


def test_summaries_hold_no_formula_markup_or_secret(run, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-t0ken")
    values = "'=1+1','[red]<b>x',-0.5,'${oc.env:TOKEN}'"
    result = run(SCORED, "-m", f"stages.judge.label={values}")
    assert column(result, "stages.judge.label") == ["'=1+1", "[red]<b>x", "-0.5", "${oc.env:TOKEN}"]
    assert "<b>x" not in (result.directory / "summary.html").read_text()
    assert "[red]<b>x" in result.output
    for file in filter(lambda path: path.is_file(), result.directory.rglob("*")):
        assert b"s3cr3t" not in file.read_bytes(), file


def test_two_launches_in_one_second_get_two_directories(tmp_path, monkeypatch):
    from hydra.core import utils

    frozen = utils.datetime.now()
    monkeypatch.setattr(utils, "datetime", type("Frozen", (), {"now": lambda: frozen}))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(ENDING))
    assert [main(["r.yaml", "-m", "mode=plan"]) for _ in range(2)] == [0, 0]
    assert len(list(tmp_path.glob("multirun/*/*/summary.csv"))) == 2


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_launchers_agree_with_a_single_run_and_survive_a_dead_worker(run, tmp_path, launcher):
    recipe = {**FIT, **ENDING, "objective": {"metric": "train_loss"}}
    alone = run(recipe)
    arguments = ["-m", "model.how=worker,well", *LAUNCHERS[launcher], "hydra.sweep.dir=out"]
    done = command(alone.directory.with_suffix(".yaml"), *arguments, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    alone_weights, alone.directory = alone.weights(), tmp_path / "out"
    assert column(alone, "status") == ["error", "passed"]
    assert "lost the job's worker" in alone.job(0)["error"]["message"]
    assert column(alone, "rank") == ["", "1"]
    torch.testing.assert_close(alone.weights(1), alone_weights)


def test_an_interrupt_ends_the_sweep_and_keeps_its_summary(tmp_path):
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(FIT))
    arguments = ["r.yaml", "-m", "trainer.max_epochs=1,-1,2", "hydra.sweep.dir=out"]
    launch = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    launch += "from trainprep._cli import main; sys.exit(main())"
    with started("-c", launch, *arguments, cwd=tmp_path) as process:
        while process.poll() is None and not (tmp_path / "out/1/checkpoints").exists():
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        process.wait(120)
    assert process.returncode == 3, process.stderr
    rows = (tmp_path / "out/summary.csv").read_text().splitlines()[1:]
    assert [row.split(",")[1] for row in rows] == ["passed", "error"]
    manifest = json.loads((tmp_path / "out/1/manifest.json").read_text())
    assert manifest["error"]["type"] == "KeyboardInterrupt"


def test_verifys_verdicts_predict_which_digits_runs_learn(tmp_path):
    done = command("experiment=digits", "seed=0", f"hydra.sweep.dir={tmp_path}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    accuracies = {True: [], False: []}
    for file in tmp_path.glob("*/manifest.json"):
        manifest = json.loads(file.read_text())
        healthy = not record(manifest, "verify")["metrics"]["errors"]
        accuracies[healthy].append(manifest["metrics"]["val_accuracy"])
    assert min(map(len, accuracies.values())) >= 2
    assert min(accuracies[True]) > 0.75 and max(accuracies[False]) < 0.35
