"""trainprep as users install it: outside the checkout, and without extras."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT

pytestmark = pytest.mark.slow
PLACES = {"pipeline": "trainprep", "stages": "trainprep/stages", "conf": "trainprep/conf"}
PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*args, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, args)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree's package, committed to a repository of its own."""
    copy = tmp_path / "repository"
    for folder in PLACES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-qm",
        "test",
        cwd=copy,
    )
    return copy


def required(name, extras=(), seen=None):
    """The installed distributions that `name` needs, at any depth."""
    seen = {} if seen is None else seen
    for requirement in map(Requirement, importlib.metadata.requires(name) or []):
        marker, key = requirement.marker, (requirement.name, *sorted(requirement.extras))
        if key not in seen and (
            not marker or any(marker.evaluate({"extra": e}) for e in ("", *extras))
        ):
            seen[key] = importlib.metadata.distribution(requirement.name)
            required(requirement.name, requirement.extras, seen)
    return seen.values()


def bare_environment(folder):
    """A new environment with links to the required dependencies only: torch is too big to copy."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in required("trainprep"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_example_runs_after_an_install(repository, tmp_path, source):
    if source == "wheel":
        sources = {
            f"{package}/{file.relative_to(repository / folder)}"
            for folder, package in PLACES.items()
            for file in (repository / folder).rglob("*")
            if file.is_file()
        }
        run(*PIP, "wheel", "--no-deps", "--no-build-isolation", repository, cwd=tmp_path)
        (what,) = tmp_path.glob("*.whl")
        assert {n for n in zipfile.ZipFile(what).namelist() if ".dist-info/" not in n} == sources
    else:
        what = f"git+{repository.as_uri()}"
    scripts = bare_environment(tmp_path / "environment")
    run(
        *PIP,
        "--python",
        scripts / "python",
        "install",
        "--no-deps",
        "--no-build-isolation",
        what,
        cwd=tmp_path,
    )

    # A user's own `conf`, `stages` and `pipeline` must not get in the way.
    project = tmp_path / "project"
    (project / "conf").mkdir(parents=True)
    for name in ("pipeline.py", "stages.py"):
        (project / name).write_text("raise SystemExit('not ours')")
    absent = "import importlib.util; assert not importlib.util.find_spec('torchvision')"
    run(scripts / "python", "-c", absent, cwd=project)
    assert "PASSED" in run(scripts / "trainprep", cwd=project)
    assert len(list(project.glob("outputs/*/*/model.safetensors"))) == 1
