"""Optuna's sweeper, which also tests `_compat/optuna.py`."""

import json
import sqlite3
from contextlib import closing

import pytest
import yaml

from tests.pipeline.test_sweep_resume import Folder
from tests.pipeline.training_parts import HERE

pytestmark = pytest.mark.slow

SEARCH = {
    "defaults": [{"override hydra/sweeper": "optuna"}],
    "model": {"_target_": f"{HERE}.net"},
    "inputs": {"input": {"shape": [8, 4]}},
    "save": {"weights": False},
    "stages": {
        "init": {"rules": {"all": {"type": "linear", "scheme": "normal", "std": 0.3}}},
        "verify": {},
        "judge": {"_target_": f"{HERE}.Score", "value": 0},
    },
    "objective": {"metric": "score", "direction": "max"},
    "hydra": {"sweeper": {"sampler": {"seed": 1}}},
}
JUDGED = {**SEARCH, "stages": {"judge": SEARCH["stages"]["judge"]}}
SPACE = "stages.judge.value=interval(0.0,1.0)"


def test_a_resumed_search_draws_new_points_and_knows_the_old(tmp_path):
    folder = Folder(tmp_path, JUDGED)
    folder.sweep(SPACE, "hydra.sweeper.n_trials=2")
    old, before = folder.table("stages.judge.value"), folder.stamps()
    # As if the last trial had crashed.
    file = folder.out / "1/manifest.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "status": "error"}))
    del before[file]

    watch = "hydra.sweeper.custom_search_space=tests.pipeline.resume_parts.note_study"
    folder.resume(SPACE, "hydra.sweeper.n_trials=4", watch)
    points = folder.table("stages.judge.value")
    assert points[:2] == old and len(set(points)) == 4
    assert folder.table("directory", "status") == [(str(n), "passed") for n in range(4)]
    assert before.items() <= folder.stamps().items()
    assert studied(tmp_path)[:2] == [["COMPLETE", float(point)] for (point,) in points[:2]]
    best = yaml.safe_load((folder.out / "optimization_results.yaml").read_text())["best_value"]
    assert best == max(float(point) for (point,) in points)


def test_a_trial_that_fails_verify_has_failed_in_the_stored_study(tmp_path):
    folder = Folder(tmp_path, SEARCH)
    stored = [SPACE, "hydra.sweeper.storage=sqlite:///s.db", "hydra.sweeper.study_name=s"]
    failing = ["stages.init.rules.all.std=1e30", "hydra.sweeper.n_jobs=1"]
    folder.sweep(*stored, *failing, "hydra.sweeper.n_trials=1", status=1)
    errors = folder.resume(*stored, *failing, "hydra.sweeper.n_trials=2", status=1)
    assert folder.table("status") == [("failed",)] * 2 and "Traceback" not in errors
    with closing(sqlite3.connect(tmp_path / "s.db")) as study:
        assert list(study.execute("select state from trials")) == [("FAIL",)] * 2


def test_a_resumed_grid_runs_each_point_once_and_keeps_its_studys_objective(tmp_path):
    folder = Folder(tmp_path, {**JUDGED, "hydra": {}})
    stored = ["hydra.sweeper.storage=sqlite:///s.db", "hydra.sweeper.study_name=s"]
    grid = ["hydra/sweeper/sampler=grid", *stored, "stages.judge.value=1,2,3"]
    folder.sweep(*grid, "hydra.sweeper.n_trials=2")
    before = folder.stamps()
    folder.resume(*grid)
    assert sorted(folder.table("stages.judge.value")) == [("1",), ("2",), ("3",)]
    assert before.items() < folder.stamps().items()
    for change in ("objective.direction=min", "objective.metric=other"):
        assert "had another objective" in folder.resume(*grid, change, status=2)


def test_a_grid_may_end_with_a_failed_trial(tmp_path):
    folder = Folder(tmp_path, {**SEARCH, "hydra": {}})
    errors = folder.sweep("hydra/sweeper/sampler=grid", "stages.init.rules.all.std=a,b", status=1)
    assert folder.table("status") == [("error",)] * 2 and "Traceback" not in errors


def studied(folder):
    return json.loads((folder / "study.json").read_text())
