"""trainprep as users install it: outside the checkout, with no extras but those it is asked for."""

import importlib.metadata
import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from safetensors.torch import load_file

from tests.helpers import ROOT, STARTUP, command, python, readme_recipe, record

pytestmark = pytest.mark.slow
PLACES = {"pipeline": "trainprep", "stages": "trainprep/stages", "conf": "trainprep/conf"}
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--disable-pip-version-check"]


def run(*args, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, args)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package, committed to a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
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
    # One extra may name another, as `trainprep[transformers]`.
    return [each for key, each in seen.items() if key[0] != "trainprep"]


def installed(what, folder, extras=()):
    """The scripts of a new environment. Dependencies are links, as torch is too big to copy."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in required("trainprep", extras):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    run(*PIP, "--python", folder / "bin/python", "install", *OFFLINE, what, cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, repository, cwd=folder)
    (file,) = folder.glob("*.whl")
    return file


def test_the_wheel_holds_every_source_and_nothing_else(repository, wheel):
    sources = {
        f"{package}/{file.relative_to(repository / folder)}"
        for folder, package in PLACES.items()
        for file in (repository / folder).rglob("*")
        if file.is_file()
    }
    assert {n for n in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in n} == sources


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_example_runs_after_an_install(repository, wheel, tmp_path, source):
    what = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    scripts = installed(what, tmp_path / "environment")

    # A user's own `conf`, `stages` and `pipeline` must not get in the way.
    project = tmp_path / "project"
    (project / "conf").mkdir(parents=True)
    for name in ("pipeline.py", "stages.py"):
        (project / name).write_text("raise SystemExit('not ours')")
    absent = "import importlib.util; assert not importlib.util.find_spec('torchvision')"
    run(scripts / "python", "-c", absent, cwd=project)
    assert "PASSED" in run(scripts / "trainprep", cwd=project)
    assert len(list(project.glob("outputs/*/*/model.safetensors"))) == 1


@pytest.fixture(scope="module")
def with_extras(wheel, tmp_path_factory):
    """Options for a process that has the wheel and the examples' extras, and not the checkout."""
    folder = tmp_path_factory.mktemp("environment")
    extras = ["torchvision", "timm", "transformers", "peft", "datasets", "digits", "optuna"]
    scripts = installed(wheel, folder, extras)
    options = {"interpreter": scripts / "python", "env": {"PYTHONPATH": str(STARTUP)}}
    done = python("-c", "import trainprep; print(trainprep.__file__)", cwd=folder, **options)
    assert Path(done.stdout).is_relative_to(folder), done.stderr
    return options


@pytest.fixture
def trained(with_extras, tmp_path):
    """Run an example, or the README's recipe, from a copy. `tmp_path` is the run's directory."""
    copy = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (copy / "readme.yaml").write_text(readme_recipe(), encoding="utf-8")

    def trained(name, *overrides):
        arguments = [f"examples/{name}.yaml", f"hydra.run.dir={tmp_path}", *overrides]
        done = command(*arguments, cwd=tmp_path, **with_extras)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads((tmp_path / "manifest.json").read_text())

    return trained


def test_the_readmes_recipe_gives_the_numbers_that_it_shows(trained):
    counts = trained("readme")["parameters"]
    shown = "{before:,} parameters before, {after:,} after, {trainable:,} trainable"
    assert shown.format(**counts) in (ROOT / "README.md").read_text(encoding="utf-8")


def test_each_example_has_a_test():
    names = {file.stem for file in ROOT.glob("examples/*.yaml")}
    assert names and {f"test_{name}" for name in names} <= globals().keys()


def test_llama_mup(trained):
    manifest = trained("llama_mup", "trainer.max_steps=5", "stages.mup.coordinate_check=null")
    rates = {group["name"]: group["options"]["mup"] for group in manifest["training"]["groups"]}
    assert rates == {"default": 1, "hidden_x0.25": 0.25, "readout_x0.25": 0.25}


def test_search_digits(with_extras, tmp_path):
    short = ["hydra.sweeper.n_trials=3", "trainer.max_epochs=2", "hydra.sweep.dir=out"]
    done = command(ROOT / "examples/search_digits.yaml", *short, cwd=tmp_path, **with_extras)
    jobs = [json.loads(file.read_text()) for file in tmp_path.glob("out/*/manifest.json")]
    assert len(jobs) == 3 and all(job["status"] != "error" for job in jobs), done.stderr
    best = max(job["metrics"]["val_accuracy"] for job in jobs if job["status"] == "passed")
    assert best > 0.2
    assert f"best_value: {best}" in (tmp_path / "out/optimization_results.yaml").read_text()


@pytest.mark.pretrained
def test_finetune_resnet(trained, tmp_path):
    import timm

    manifest = trained("finetune_resnet", "data.size=32", "trainer.max_epochs=1")
    assert [change["path"] for change in record(manifest, "init")["changes"]] == [
        "fc.weight",
        "fc.bias",
    ]
    assert manifest["metrics"]["val_accuracy"] > 0.6
    before = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    after = load_file(tmp_path / "model.safetensors")
    unchanged = {key.partition(".")[0] for key in after if torch.equal(before[key], after[key])}
    assert unchanged == {"conv1", "bn1"}
    assert torch.equal(before["bn1.running_mean"], after["bn1.running_mean"])


@pytest.mark.pretrained
def test_classify_text(trained, tmp_path):
    from transformers import pipeline

    manifest = trained("classify_text")
    assert manifest["metrics"]["val_accuracy"] > 0.8
    assert manifest["parameters"]["trainable"] < 0.01 * manifest["parameters"]["after"]
    classify = pipeline("text-classification", str(tmp_path / "pretrained"))
    found = classify(["You took the money from my card two times.", "The parcel never came."])
    assert [each["label"] for each in found] == ["billing", "delivery"]


@pytest.mark.pretrained
def test_classify_images(trained, tmp_path):
    import timm
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits(n_class=2)
    for index, (pixels, label) in enumerate(zip(digits.images[:100], digits.target, strict=False)):
        (folder := tmp_path / "pictures" / ("zero", "one")[label]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray((pixels * 15).astype("uint8")).save(folder / f"{index}.png")
    manifest = trained("classify_images", "data.size=32", "trainer.max_epochs=4")
    assert record(manifest, "thaw")["details"]["reached"]["step"] == 3
    assert manifest["metrics"]["train_accuracy"] > 0.9
    before = timm.create_model("resnet18.a1_in1k", pretrained=True)
    after = timm.create_model(f"local-dir:{tmp_path / 'pretrained'}", pretrained=True)
    assert after.pretrained_cfg["label_names"] == ["one", "zero"]
    assert not torch.equal(after.conv1.weight, before.conv1.weight)
    assert after.bn1.num_batches_tracked - before.bn1.num_batches_tracked == 9


def test_pretrain_llama_fsdp(trained, tmp_path):
    short = ("trainer.max_steps=12", "trainer.limit_val_batches=2", "trainer.accelerator=cpu")
    manifest = trained("pretrain_llama_fsdp", *short)
    assert manifest["sharding"]["mesh"] == [2] and len(manifest["sharding"]["units"]) == 4
    assert manifest["metrics"]["val_loss"] < 0.7 * math.log(256)


def test_gpt2_from_scratch(trained, tmp_path):
    manifest = trained("gpt2_from_scratch", "trainer.max_steps=12")
    assert manifest["metrics"]["val_loss"] < 0.7 * math.log(256)


@pytest.mark.pretrained
def test_shorten_distilgpt2(trained, tmp_path):
    from transformers import AutoModelForCausalLM

    trained("shorten_distilgpt2", "trainer.max_steps=2", "trainer.limit_val_batches=1")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")
    assert len(model.transformer.h) == model.config.n_layer == 3
    saved = load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(value, saved[key]) for key, value in model.named_parameters())
    assert model.generate(torch.tensor([[464]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 4)


@pytest.mark.pretrained
def test_shrink_smollm2(trained, tmp_path):
    """With its tokenizer, on a small model of its architecture: the real one takes minutes."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

    name = "HuggingFaceTB/SmolLM2-135M"
    sizes = {"hidden_size": 36, "head_dim": 4, "intermediate_size": 96, "num_hidden_layers": 10}
    config = AutoConfig.from_pretrained(name, **sizes)
    for part in AutoModelForCausalLM.from_config(config), AutoTokenizer.from_pretrained(name):
        part.save_pretrained(tmp_path / "small")
    brief = ["data.max_length=16", "trainer.max_steps=2", "trainer.limit_val_batches=1"]
    manifest = trained("shrink_smollm2", "model.pretrained_model_name_or_path=small", *brief)
    depth, width = (record(manifest, stage)["metrics"] for stage in ("prune", "narrow"))
    assert depth["loss_before"] != depth["loss_after"] == width["loss_before"]
    generate = pipeline("text-generation", str(tmp_path / "pretrained"))
    model = generate.model
    assert (model.config.num_hidden_layers, model.config.intermediate_size) == (4, 72)
    assert model.num_parameters() == width["parameters"]
    steps = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    cached, uncached = (generate("A class", use_cache=use, **steps) for use in (True, False))
    assert cached == uncached and len(cached[0]["generated_text"]) > len("A class")
