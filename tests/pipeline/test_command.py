"""The `trainprep` command, outside of training and sweeps."""

import itertools
import json
import os
import pty
import subprocess
import sys

import jsonschema
import pytest
import torch
import yaml
from safetensors.torch import load_file

import trainprep
from tests.helpers import ROOT, command, readme_recipe, record
from tests.pipeline.test_recipe_files import written
from trainprep._cli import main
from trainprep._cli.arguments import packaged_groups
from trainprep.core import Listener

RESNET = readme_recipe()
LLAMA = """\
defaults: [model: llama_tiny]
stages:
  init:
    rules:
      weights: {type: [linear, embedding], scheme: normal, std: 0.02}
      norms: {type: norm, scheme: ones}
  freeze:
    kind: setattr
    rules:
      tokens: {type: embedding, set: {requires_grad: false}}
  prune: {fetch: model.layers.0}
  verify:
    rules:
      features: {path: 're:model.layers.0', max: 50, min_std: 0.001}
"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def launched(tmp_path, *args, status=0, out="out"):
    assert main([*map(str, args), f"hydra.run.dir={out}"]) == status
    text = (tmp_path / out / "manifest.json").read_text(encoding="utf-8")
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("recipe", "gone"), [(RESNET, "layer4"), (LLAMA, "lm_head")], ids=["resnet", "llama"]
)
def test_all_five_stages_and_their_plan(tmp_path, capsys, recipe, gone):
    file = written(tmp_path, recipe, "config.yaml")
    manifest = launched(tmp_path, file)
    names = ["build", "init", "freeze", "prune", "verify"]
    assert [(s["name"], s["status"]) for s in manifest["stages"]] == [(n, "passed") for n in names]
    assert (manifest["format"], manifest["status"], manifest["seed"]) == (1, "passed", 0)
    assert {path.name for path in tmp_path.iterdir()} == {"config.yaml", "out"}
    files = {path.name for path in (tmp_path / "out").iterdir()}
    assert files == {".hydra", "manifest.json", "recipe.yaml", "model.safetensors", "report.html"}
    weights = load_file(tmp_path / "out/model.safetensors")
    assert not any(key.startswith(gone) for key in weights)
    shown = capsys.readouterr()
    assert "PASSED" in shown.out and f"{manifest['parameters']['after']:,} after" in shown.out
    assert "\x1b" not in shown.out and shown.err == ""

    launched(tmp_path, "out/recipe.yaml", out="again")
    again = load_file(tmp_path / "again/model.safetensors")
    assert again.keys() == weights.keys() and all(
        torch.equal(again[k], weights[k]) for k in weights
    )

    plan = launched(tmp_path, file, "mode=plan", out="plan")
    assert [s["changes"] for s in plan["stages"]] == [s["changes"] for s in manifest["stages"]]
    assert record(plan, "verify")["status"] == "skipped"
    assert not (tmp_path / "plan/model.safetensors").exists()


@pytest.mark.parametrize(
    ("override", "status", "verdict", "words"),
    [
        ("stages.verify.rules.features.max=0.1", 1, "failed", "layer2"),
        (
            "stages.init.rules.convs.type=Conv2D",
            2,
            "error",
            "stages.init.rules.convs.type: 'Conv2D' matches no",
        ),
        ("stages.prune.fetch=layer9", 2, "error", "stages.prune.fetch"),
        ("+model.depth=1", 2, "error", "model.depth"),
        ("+stages.verify.bathces=1", 2, "error", "Did you mean 'batches'"),
        (
            "+stages.own={_target_: tests.pipeline.user_stages.Broken, how: raise}",
            3,
            "error",
            "ZeroDivisionError",
        ),
    ],
)
def test_a_failed_run_leaves_a_manifest_and_no_weights(
    tmp_path, capsys, override, status, verdict, words
):
    assert launched(tmp_path, override, status=status)["status"] == verdict
    shown = "".join(capsys.readouterr())
    assert words in shown
    assert ("Traceback" in shown) == (status == 3)
    assert not (tmp_path / "out/model.safetensors").exists()


WATCHING = {
    "prune": {"fetch": "norm"},
    "head": {"out_features": 2},
    "init": {"rules": {"fc": {"type": "linear", "scheme": "kaiming_normal", "activation": "auto"}}},
}


def watched(tmp_path, stage, **batch):
    recipe = {
        "model": {"_target_": "tests.pipeline.training_parts.net"},
        "inputs": {"input": {"shape": [8, 4], **batch}},
        "stages": {stage: WATCHING[stage]},
    }
    return written(tmp_path, yaml.safe_dump(recipe))


@pytest.mark.parametrize("stage", WATCHING)
@pytest.mark.parametrize(
    "batch", [{"shape": [8, 5]}, {"shape": [8, 2, 2, 4]}, {"shape": []}], ids=str
)
def test_a_wrong_batch_fails_a_plan_as_it_fails_a_run(tmp_path, capsys, stage, batch):
    file = watched(tmp_path, stage, **batch)
    for mode in ("prep", "plan"):
        error = launched(tmp_path, file, f"mode={mode}", status=2, out=mode)["error"]
        assert error["message"].startswith("inputs: Sequential failed on this batch")
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stage", "mode"), [*itertools.product(WATCHING, ["prep", "plan"]), ("init", "inspect")]
)
def test_our_own_bug_inside_a_forward_is_not_blamed_on_the_batch(
    tmp_path, capsys, monkeypatch, stage, mode
):
    def broken(*args):
        raise ZeroDivisionError("FakeTensor")

    file = watched(tmp_path, stage)
    launched(tmp_path, file, f"mode={mode}", out="sound")  # which also imports the listeners
    listeners = Listener.__subclasses__()
    for cls in listeners:
        listeners += cls.__subclasses__()
        monkeypatch.setattr(cls, "enter_module", broken, raising=False)
    error = launched(tmp_path, file, f"mode={mode}", status=3)["error"]
    assert error["type"] == "ZeroDivisionError"
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize(
    "args", [["missing.yaml"], ["a.yaml", "b.yaml"], ["--mutlirun"], ["sed=1"], ["--copy", "x"]]
)
def test_wrong_arguments_exit_with_2_and_write_nothing(tmp_path, capsys, args):
    assert main(args) == 2
    assert "Traceback" not in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_refused_recipe_keeps_its_mode(tmp_path):
    assert launched(tmp_path, "mode=plan", "+stages.verify.bathces=1", status=2)["mode"] == "plan"


def test_a_users_file_inherits_no_stage_and_finds_modules_beside_it(tmp_path):
    written(tmp_path, "from torch.nn import Tanh as Net\n", "a project/beside_recipe.py")
    file = written(tmp_path, "model: {_target_: beside_recipe.Net}\n", "a project/lr=1.yml")
    manifest = launched(tmp_path, file, "hydra.job.chdir=true")
    assert (manifest["model"], [stage["name"] for stage in manifest["stages"]]) == (
        "Tanh",
        ["build"],
    )


def test_two_launches_in_one_second_get_two_directories(tmp_path, monkeypatch):
    from hydra.core import utils

    frozen = utils.datetime.now()
    monkeypatch.setattr(utils, "datetime", type("Frozen", (), {"now": lambda: frozen}))
    assert [main(["mode=inspect"]), main(["mode=inspect"])] == [0, 0]
    assert len(list(tmp_path.glob("outputs/*/*/manifest.json"))) == 2


def test_names_stay_text_on_the_terminal(tmp_path, capsys):
    stage = {"_target_": "tests.pipeline.user_stages.Judge", "severity": "warning"}
    recipe = {"model": {"_target_": "torch.nn.Tanh"}, "stages": {"[/bold]\x1b[2J": stage}}
    launched(tmp_path, written(tmp_path, yaml.safe_dump(recipe)))
    shown = capsys.readouterr().out
    assert "[/bold]\\x1b[2J" in shown and "[red]ugly[/]" in shown


@pytest.mark.parametrize("argument", ["value", "typo"])
def test_secrets_stay_out_of_the_run_directory(tmp_path, monkeypatch, argument):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    tag = {"_target_": "tests.pipeline.user_stages.Tag", "value": "id ${oc.env:TOKEN}"}
    recipe = {"model": {"_target_": "torch.nn.Tanh"}, "stages": {"tag": tag}}
    recipe |= {"seed": "${oc.env:TOKEN}"} if argument == "typo" else {}
    launched(tmp_path, written(tmp_path, yaml.safe_dump(recipe)), status=2 * (argument == "typo"))
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == []
    if argument == "value":
        assert trainprep.load("out", trust=True).tags == [("tag", "id hunter2-hunter2")]


def test_inspect(tmp_path, capsys):
    launched(tmp_path, "model=gpt2_tiny", "mode=inspect")
    shown = capsys.readouterr().out
    assert "transformer.h.0 .. " in shown and "transformer.h.1" not in shown
    assert "transformer.h.0.attn.c_attn  Conv1D [linear]  weight[" in shown
    assert "tied: transformer.wte.weight, lm_head.weight" in shown

    launched(
        tmp_path, "model=resnet18", "mode=inspect", "inspect.type=activation", "inspect.path=layer4"
    )
    shown = capsys.readouterr().out
    assert "relu:0 [8, 512, " in shown and "relu:1" in shown and "conv" not in shown


@pytest.mark.parametrize(
    "args",
    [
        ["--new"],
        ["--copy", "example"],
        ["--new", "trainprep.models.SmallConvNet", "in_channels=1", "width=2"],
        ["--new", "tests.zoo.build", "name=gpt2"],
        ["--new", "tests.zoo.StackedLSTM"],
    ],
    ids=" ".join,
)
def test_starter_recipes_run(tmp_path, capsys, args):
    assert main(args) == 0
    manifest = launched(tmp_path, written(tmp_path, capsys.readouterr().out))
    assert record(manifest, "init")["changes"] and record(manifest, "verify")["status"] == "passed"


def test_help_lists_the_groups_and_cfg_shows_the_composition(capsys):
    assert main(["--help"]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for names in packaged_groups().values() for name in names)
    assert main(["--cfg", "job", "-p", "stages.prune", "stages.prune.fetch=stem"]) == 0
    assert yaml.safe_load(capsys.readouterr().out) == {"fetch": "stem"}


def test_the_schema_takes_real_recipes_and_finds_typos(capsys):
    assert main(["--schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    files = [
        *ROOT.glob("conf/[em]*/*.yaml"),
        *ROOT.glob("conf/stage/*.yaml"),
        *ROOT.glob("examples/*.yaml"),
    ]
    for text in (RESNET, LLAMA, *(file.read_text(encoding="utf-8") for file in files)):
        validator.validate(yaml.safe_load(text))
    for right, wrong in [
        ("inputs", "inptus"),
        ("fan_mode", "fan_mod"),
        ("set:", "sett:"),
        ("ones", "onse"),
        ("fetch", "fech"),
    ]:
        assert not validator.is_valid(yaml.safe_load(RESNET.replace(right, wrong))), wrong


def test_the_schema_gives_the_defaults_of_a_stages_own_keys(capsys):
    assert main(["--schema"]) == 0
    definitions = json.loads(capsys.readouterr().out)["$defs"]
    for kind in trainprep.stages.kinds():
        keys = definitions[f"{kind}_stage"]["properties"]
        own = trainprep.stages.stage_class(kind).Options.model_json_schema()["properties"]
        for name, key in own.items():
            for note in ("default", "description"):
                assert keys[name].get(note) == key.get(note), (kind, name)
    assert definitions["verify_stage"]["properties"]["batches"]["default"] == 2


@pytest.mark.slow
def test_the_example_in_a_process_of_its_own(tmp_path):
    done = command(cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}, fresh=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-1].startswith("PASSED  outputs/")


@pytest.mark.slow
def test_progress_shows_on_a_terminal_only():
    script = "import time; from trainprep._report.progress import progress\n"
    script += "for _ in progress(range(4), '[b]work'): time.sleep(0.3)"
    args, env = [sys.executable, "-c", script], {**os.environ, "TERM": "xterm"}
    assert subprocess.run(args, capture_output=True, env=env, check=True).stderr == b""
    reader, writer = pty.openpty()
    subprocess.run(args, stderr=writer, env=env, check=True)
    assert b"[b]work" in os.read(reader, 4096)
    os.close(reader), os.close(writer)
