"""`prepare`, the runner and users' own stages."""

import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import trainprep
from tests.helpers import findings, python, record
from tests.pipeline.test_recipe import LINEAR


def stage(name, **options):
    return {"_target_": f"tests.pipeline.user_stages.{name}", **options}


def test_users_stages_run_in_order_on_the_handed_in_model():
    model = nn.Linear(2, 2)
    before = model.weight.detach().clone()
    stages = {
        "b": stage("Tag", value=float("inf")),
        "scale": stage("Scale", factor=3),
        "a": stage("Tag"),
    }
    result = trainprep.prepare({"stages": stages}, model)
    assert result.model is model
    assert torch.equal(model.weight, 3 * before)
    assert model.tags == [("b", float("inf")), ("a", "seen")]
    assert record(result.manifest, "a")["changes"] == [{"path": "", "rule": "tag"}]
    assert json.loads(json.dumps(result.manifest, allow_nan=False)) == result.manifest


def test_prepare_leaves_no_trace(tmp_path, monkeypatch, capfd):
    def states():
        _, key, *position = np.random.get_state()
        return torch.get_rng_state().tolist(), random.getstate(), key.tolist(), position

    monkeypatch.chdir(tmp_path)
    before = states()
    manifest = trainprep.prepare({"defaults": [{"experiment": "example"}]}).manifest
    assert manifest["status"] == "passed"
    assert states() == before
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []


def test_an_omitted_seed_follows_the_hosts():
    def prepared(seed):
        torch.manual_seed(seed)
        return trainprep.prepare({"model": LINEAR})

    assert prepared(7).manifest["seed"] == 7
    assert torch.equal(prepared(7).model.weight, prepared(7).model.weight)
    assert not torch.equal(prepared(7).model.weight, prepared(8).model.weight)


def test_a_failed_check_carries_the_manifest_and_skips_the_rest():
    with pytest.raises(trainprep.CheckFailed, match="ugly") as caught:
        trainprep.prepare(
            {"model": LINEAR, "stages": {"judge": stage("Judge"), "tag": stage("Tag")}}
        )
    manifest = caught.value.manifest
    assert manifest["status"] == "failed"
    assert [each["status"] for each in manifest["stages"]] == ["passed", "failed", "skipped"]
    assert findings(manifest)[0]["size"] == "inf"


def test_a_change_after_the_last_verify_is_a_warning():
    def checks(stages):
        recipe = {"model": LINEAR, "inputs": {"input": {"shape": [8, 4]}}, "stages": stages}
        return [each["check"] for each in findings(trainprep.prepare(recipe).manifest)]

    late = {"verify": {}, "scale": stage("Scale")}
    assert "stale_verify" in checks(late)
    assert "stale_verify" not in checks({**late, "again": {"kind": "verify"}})


@pytest.mark.parametrize(
    ("broken", "error", "words"),
    [
        (stage("Broken", how="plan"), trainprep.TrainprepError, "Linear is not plain data"),
        (stage("Broken", how="return"), trainprep.TrainprepError, "in place"),
        (stage("Broken", how="raise"), ZeroDivisionError, "in the stage 'own'"),
        (stage("Scale", facter=1), trainprep.RecipeError, "Did you mean 'factor'"),
    ],
)
def test_faults_of_a_users_stage(broken, error, words):
    with pytest.raises(error, match=words):
        trainprep.prepare({"model": LINEAR, "stages": {"own": broken}})


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (
            {"inpt": {"shape": [8, 4]}},
            r"inputs.inpt: Linear.forward has no argument 'inpt'.\s+Did you mean 'input'",
        ),
        ({"input": {"shape": [8, 5]}}, r"inputs: Linear failed on this batch \(float32\[8, 5\]\)"),
        ({}, "needs an example batch"),
    ],
)
def test_a_batch_that_does_not_fit_is_a_recipe_error(inputs, words):
    with pytest.raises(trainprep.RecipeError, match=words):
        trainprep.prepare({"model": LINEAR, "inputs": inputs, "stages": {"verify": {}}})


def test_threads_prepare_what_each_would_alone():
    def weights(seed):
        init = {"rules": {"convs": {"type": "conv", "scheme": "kaiming_normal"}}}
        model = {"_target_": "trainprep.models.SmallConvNet", "width": 2}
        made = trainprep.prepare({"seed": seed, "model": model, "stages": {"init": init}}).model
        return nn.utils.parameters_to_vector(made.parameters()).tolist()

    def shared():
        classes = (threading.Thread, ThreadPoolExecutor, torch.Tensor, torch, nn.init)
        return [dict(vars(each)) for each in classes], torch.get_rng_state().tolist()

    alone, before, interval = list(map(weights, range(4))), shared(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(weights, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert together == alone
    assert shared() == before


@pytest.mark.slow
def test_a_fork_does_not_wait_for_a_thread_that_it_lacks(tmp_path):
    script = f"""
import os, signal, threading, trainprep
from trainprep._run.lock import exclusive
held = threading.Event()
def hold():
    with exclusive():
        held.set()
        threading.Event().wait()
threading.Thread(target=hold, daemon=True).start()
held.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    trainprep.prepare({{"model": {LINEAR!r}}})
    os._exit(0)
os._exit(os.waitpid(child, 0)[1] != 0)
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
