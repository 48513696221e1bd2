import csv
import io
import math
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from trainprep import RecipeError
from trainprep._cli.sweep.launcher import _align_direction
from trainprep._recipe.objective import Objective
from trainprep._report.sweep import JobResult, Sweep, full_name, read_job
from trainprep._report.sweep_tables import as_csv, show


def sweep_of(scores, **objective):
    """`scores` has the metric of each setting's seeds."""
    pairs = [(name, seed, s) for name, each in scores.items() for seed, s in enumerate(each)]
    jobs = [
        JobResult(n, Path(str(n)), {"k": name, "seed": str(seed)}, "passed", metrics={"m": score})
        for n, (name, seed, score) in enumerate(pairs)
    ]
    return Sweep(Path(), ["k", "seed"], jobs, Objective(metric="m", **objective))


def test_the_mean_ranks_then_the_spread_and_diverged_jobs_count_against_a_setting():
    scores = {"wide": [0, 4], "lucky": [0, math.nan], "lost": [math.inf] * 2, "tight": [2, 2]}
    ranking = sweep_of({**scores, "worse": [3, 3]}).ranking
    assert [each.values["k"] for each in ranking] == ["tight", "wide", "worse", "lucky", "lost"]
    assert [each.rank for each in ranking] == [1, 2, 3, 4, None]
    assert sweep_of({"a": [1], "b": [2]}, direction="maximize").ranking[0].values == {"k": "b"}


def test_over_names_the_keys_that_are_repeats():
    ranking = sweep_of({"a": [1, 5], "b": [3, 7]}, over="k").ranking
    assert [(each.values, each.mean) for each in ranking] == [
        ({"seed": "0"}, 2),
        ({"seed": "1"}, 6),
    ]


def test_a_stages_metric_may_be_named_in_short():
    names = ["val_loss", "early/loss", "verify/loss"]
    found = [full_name(name, names) for name in ("val/loss", "early.loss", "loss", "los")]
    assert found == ["val_loss", "early/loss", "verify/loss", None]


@pytest.mark.parametrize("text", ["=A1", "+A1", "-A1", "@A1", "\t=A1", " =A1", "-1+1", "\r1"])
def test_text_is_never_a_formula_and_numbers_stay_numbers(text):
    job = JobResult(0, Path("0"), {text: text, "n": "-1e-3"}, "passed", text, {}, {"status": -2.5})
    head, row = csv.reader(io.StringIO(as_csv(Sweep(Path(), [text, "n"], [job])), newline=""))
    assert head[:5] == ["job", "status", f"'{text}", "n", "status.2"]
    assert row[:5] == ["0", "passed", f"'{text}", "-1e-3", "-2.5"] and row[-2] == f"'{text}"


def test_the_terminal_spells_out_control_characters(capsys):
    show(sweep_of({"\x1b[2J[/x]": [1]}))
    assert capsys.readouterr().out.count(r"\x1b[2J[/x]") == 2


def test_an_optimising_sweeper_follows_the_objectives_direction():
    def aligned(objective, direction):
        config = {"objective": objective, "hydra": {"sweeper": {"direction": direction}}}
        config = OmegaConf.create(config)
        _align_direction(config)
        return config.hydra.sweeper.direction

    assert aligned({"metric": "m", "direction": "max"}, "minimize") == "maximize"
    assert aligned({"metric": "m"}, "minimize") == "minimize"
    with pytest.raises(RecipeError, match=r"objective\.direction: "):
        aligned({"metric": "m"}, "maximize")
    with pytest.raises(RecipeError, match="objective: is needed"):
        aligned(None, "minimize")


def test_a_narrow_terminal_drops_metrics_before_it_breaks_values(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    metrics = dict.fromkeys(["train_accuracy", "train_loss", "val_accuracy", "val_loss"], 0.5)
    job = JobResult(0, Path("0"), {"scheme": "kaiming_normal"}, "passed", metrics=metrics)
    show(Sweep(Path(), ["scheme"], [job]))
    out = capsys.readouterr().out
    assert "kaiming_normal" in out and "val_loss" in out and "train_loss" not in out


def test_a_job_without_a_manifest_is_an_error(tmp_path):
    job = read_job(0, tmp_path, {})
    assert job.status == "error" and "manifest" in job.finding
