"""Runs and sweeps that are terminated, killed, or out of space."""

import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.helpers import command, python, started
from tests.pipeline.folder_parts import PARTS, assert_whole, files_in, manifest_in, with_callbacks
from tests.pipeline.test_processes import eventually, is_gone
from tests.pipeline.training_parts import FIT, same
from trainprep._cli import main

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

PLACES = ["r.yaml", "hydra.run.dir=out", "hydra.sweep.dir=out"]
SWEEP = ["-m", "seed=0,1"]
JOBLIB = [*SWEEP, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
# Forks spare each rank its imports. The tests of training start ranks as the command does.
IN_GROUP = """
import functools, os, sys
from trainprep._cli import main, ranks
ranks.run_in_processes = functools.partial(ranks.run_in_processes, fork=True)
os.setsid()
sys.exit(main())
"""
# Each change to a folder is an audited event, so a count of them is a moment that can be repeated.
# A kill leaves the folder as it is at that moment, so one run's copies stand for many kills.
AT_MOMENTS = """
import os, signal, subprocess, sys
from trainprep._cli import main
os.setsid()
limit, counter = int(sys.argv.pop(1)), os.open("events", os.O_CREAT | os.O_TRUNC | os.O_WRONLY)
def count(event, arguments):
    if event in ("os.rename", "os.remove", "os.link") and "out" in str(arguments[0]):
        os.write(counter, b".")
        if (moment := os.fstat(counter).st_size) == limit:
            os.killpg(0, signal.SIGKILL)
        if not limit:
            subprocess.run(["cp", "-a", "out", f"at-{moment}"], check=True)
sys.addaudithook(count)
sys.exit(main())
"""
WORKER_DIES_LATE = """
import multiprocessing, os, signal, torch
from trainprep._cli.signals import interruptible
batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
try:
    with interruptible():
        signal.raise_signal(signal.SIGTERM)
except KeyboardInterrupt:
    (worker,) = multiprocessing.active_children()
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
"""
LIMITED = """
import resource, sys
from trainprep._cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv.pop(1)),) * 2)
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def _in_folder_with_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(yaml.safe_dump(FIT))


def waiting(count):
    return len(list(Path().glob("pids/*"))) == count


def assert_no_process_is_left():
    pids = [pid for file in Path("pids").iterdir() for pid in file.name.split()]
    eventually(lambda: all(map(is_gone, pids[::2])))
    return pids[1::2]


@pytest.mark.parametrize(
    ("arguments", "count", "jobs", "send"),
    [
        ([], 1, [""], os.kill),
        (["batch.workers=1"], 1, [""], os.killpg),
        (["trainer.devices=2", "trainer.strategy=ddp"], 2, [""], os.killpg),
        (SWEEP, 1, ["0"], os.kill),
        (SWEEP, 1, ["0"], os.killpg),
        (JOBLIB, 2, ["0", "1"], os.kill),
    ],
    ids=["run", "workers", "ddp", "sweep", "sweep's group", "joblib"],
)
def test_sigterm_acts_as_ctrl_c(tmp_path, arguments, count, jobs, send):
    Path("r.yaml").write_text(yaml.safe_dump(with_callbacks({"_target_": f"{PARTS}.Waits"})))
    with started("-c", IN_GROUP, *PLACES, *arguments, cwd=tmp_path) as process:
        eventually(lambda: waiting(count) or process.poll() is not None)
        send(process.pid, signal.SIGTERM)
        process.wait(120)
    assert process.returncode == 3 and "Traceback" not in process.stderr, process.stderr
    parents = assert_no_process_is_left()
    if "-m" in arguments:
        eventually(lambda: all(map(is_gone, parents)))
        assert Path("out/summary.csv").read_text().count("interrupted") == len(jobs)
    for job in jobs:
        manifest = manifest_in(Path("out", job))
        assert manifest["error"]["message"].startswith("The run was interrupted.")
        assert {"checkpoints/last.ckpt", "recipe.yaml"} < set(manifest["folder"]["written"])
    assert_whole("out")
    assert not list(Path("out").rglob(".trainprep*"))


def test_a_worker_that_the_same_sigterm_kills_does_not_break_into_saving(tmp_path):
    done = python("-c", WORKER_DIES_LATE, cwd=tmp_path)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_a_killed_run_holds_no_lock_and_its_checkpoint_and_log_are_kept(tmp_path, capsys):
    waits = {"_target_": f"{PARTS}.Waits"}
    recipe = with_callbacks(waits, log_every_n_steps=1)
    Path("waits.yaml").write_text(yaml.safe_dump(recipe))
    with started("-m", "trainprep", "waits.yaml", *PLACES[1:], cwd=tmp_path) as process:
        eventually(lambda: waiting(1) or process.poll() is not None)
        assert main(PLACES) == 2 and "in use by another run" in capsys.readouterr().err
    before = files_in("out")
    del before[".trainprep.lock"]
    assert {"checkpoints/last.ckpt", "logs/metrics.csv", "recipe.yaml"} < before.keys()
    assert main(PLACES) == 0
    assert files_in("out/earlier") == before


def assert_passes(*arguments):
    if "-m" in arguments:  # its jobs are forks, which this process may be unfit for
        assert command(*PLACES, *arguments, cwd=Path.cwd()).returncode == 0
    else:
        assert main([*PLACES, *arguments]) == 0


def results_in(folder):
    return {
        content
        for name, content in files_in(folder).items()
        if name.endswith((".ckpt", ".safetensors", "metrics.csv"))
    }


def assert_resumes(job, expected, seed):
    """From its own checkpoint if it has one, and not from that of the run before it."""
    last = Path(job, "checkpoints/last.ckpt")
    own = last.exists() and torch.load(last)["trainprep"]["recipe"]["seed"] == seed
    resume = [f"ckpt_path={job}"] if own else []
    assert main(["r.yaml", f"hydra.run.dir={job}", f"seed={seed}", *resume]) == 0
    assert same(load_file(f"{job}/model.safetensors"), expected)
    assert not list(Path(job).rglob("*.partial"))


@pytest.mark.parametrize(
    ("first", "second", "job", "kills"),
    [(["seed=5"], ["seed=1"], "out", 10), (["-m", "seed=5,6"], SWEEP, "out/1", 5)],
    ids=["run", "sweep"],
)
def test_a_kill_at_any_moment_loses_nothing(tmp_path, first, second, job, kills):
    assert_passes(*first)
    earlier = results_in("out")
    shutil.copytree("out", "start")
    assert python("-c", AT_MOMENTS, 0, *PLACES, *second, cwd=tmp_path).returncode == 0
    expected, events = load_file(f"{job}/model.safetensors"), Path("events").stat().st_size
    moments = random.Random(0).sample(range(1, events + 1), kills)
    shutil.rmtree("out")
    Path("start").rename("out")
    done = python("-c", AT_MOMENTS, moments[0], *PLACES, *second, cwd=tmp_path)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert all(earlier <= results_in(f"at-{moment}") for moment in range(1, events + 1))
    for moment in moments:
        if moment != moments[0]:
            shutil.rmtree("out")
            Path(f"at-{moment}").rename("out")
        assert_whole("out")
        assert_resumes(job, expected, seed=1)
        assert earlier <= results_in("out"), moment
    assert_passes(*second)


@pytest.mark.parametrize(("arguments", "job"), [(["seed=1"], "out"), (SWEEP, "out/1")])
def test_a_full_disk_is_a_message_and_loses_nothing(tmp_path, arguments, job):
    assert_passes(*arguments)
    earlier, expected = results_in("out"), load_file(f"{job}/model.safetensors")
    checkpoint = Path(job, "checkpoints/last.ckpt").stat().st_size
    for limit in (2000, checkpoint - 100):
        done = python("-c", LIMITED, limit, *PLACES, *arguments, cwd=tmp_path)
        assert done.returncode in (1, 3) and "Traceback" not in done.stderr, done.stderr
        assert "could not be written: File too large" in done.stderr + done.stdout
        assert_whole("out")
        assert earlier <= results_in("out") and not list(Path("out").rglob("*.partial"))
    assert_resumes(job, expected, seed=1)
