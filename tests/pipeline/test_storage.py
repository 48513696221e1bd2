"""Run directories, `load`, and the folder for transformers."""

import errno
import json
import resource
import shutil
import signal
import time

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from omegaconf.resolvers import oc
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

import trainprep
from tests.helpers import ROOT, python, started
from tests.zoo import ZOO
from trainprep import RecipeError
from trainprep._cli import main
from trainprep._storage.atomic import replacing
from trainprep._storage.weights import read_state, write_state
from trainprep.models import SmallConvNet

FIXTURES = ROOT / "tests/fixtures/format-1"
TOKENS = {"input_ids": {"shape": [2, 8], "dtype": "int64", "high": 100}}
RESHAPED = {
    "model": {"_target_": "trainprep.models.SmallConvNet", "width": 2},
    "inputs": {"x": {"shape": [4, 3, 16, 16]}},
    "stages": {
        "replace": {
            "rules": {"acts": {"path": "layer1.relu", "with": {"_target_": "torch.nn.Hardtanh"}}}
        },
        "prune": {"fetch": "layer2"},
        "head": {"out_features": 3},
        "init": {"rules": {"convs": {"type": "conv", "scheme": "orthogonal"}}},
        "setattr": {
            "rules": {
                "stem": {"path": "stem", "set": {"requires_grad": False, "training": False}},
                "open": {"type": "Hardtanh", "set": {"max_val": float("inf")}},
            }
        },
    },
}


class Awkward(nn.Module):
    """State that a plain `state_dict` and a plain safetensors file would lose or refuse."""

    def __init__(self):
        super().__init__()
        self.hidden = [nn.Linear(2, 2)]
        self.register_buffer("whole", torch.randn(4, 4))
        self.register_buffer("part", self.whole.t()[1:])
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        self.note = None

    def get_extra_state(self):
        return {"limit": float("inf")}

    def set_extra_state(self, state):
        self.note = state


def run(folder, recipe, *overrides, status=0):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    assert main([str(folder / "recipe.yaml"), f"hydra.run.dir={folder}/run", *overrides]) == status
    return folder / "run"


def language_model(name="gpt2", **stages):
    return {
        "model": {"_target_": "tests.zoo.build", "name": name},
        "inputs": TOKENS,
        "stages": stages,
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return run(tmp_path_factory.mktemp("saved"), RESHAPED)


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.mark.parametrize("handed_in", [False, True])
def test_load_gives_the_prepared_model(saved, handed_in):
    expected = trainprep.prepare({**RESHAPED, "seed": 0}).model
    fresh = SmallConvNet(width=2) if handed_in else None
    state = torch.get_rng_state()
    model = trainprep.load(saved, fresh, trust=True).train()
    assert torch.equal(state, torch.get_rng_state())
    assert fresh is None or model is fresh
    assert model.state_dict().keys() == expected.state_dict().keys()
    assert model.layer1.relu.max_val == float("inf")
    assert not model.stem.bn.training and not model.stem.conv.weight.requires_grad
    x = torch.randn(5, 3, 24, 24)
    assert torch.equal(model(x), expected(x))


def test_targets_run_only_with_trust(saved):
    with pytest.raises(RecipeError, match=r"(?s)Hardtanh.*trust=True") as caught:
        trainprep.load(saved)
    assert "model._target_: trainprep.models.SmallConvNet" in str(caught.value)
    fresh = SmallConvNet(width=2)
    with pytest.raises(RecipeError, match="Hardtanh"):
        trainprep.load(saved, fresh)
    assert isinstance(fresh.layer1.relu, nn.ReLU)


def test_a_target_that_an_interpolation_makes_needs_trust_too(copied):
    recipe = yaml.safe_load((copied / "recipe.yaml").read_text())
    recipe["model"] = "${oc.decode:'{_target_: torch.nn.Identity}'}"
    (copied / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    with pytest.raises(RecipeError, match=r"torch\.nn\.Identity"):
        trainprep.load(copied)


def test_ties_are_stored_once_and_survive(tmp_path):
    directory = run(tmp_path, language_model())
    assert "lm_head.weight" not in load_file(directory / "model.safetensors")
    model = trainprep.load(directory, ZOO["gpt2"].make())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(
        model.lm_head.weight, load_file(directory / "model.safetensors")["transformer.wte.weight"]
    )


def test_transformers_opens_a_file_with_ties(tmp_path):
    directory = run(tmp_path, language_model())
    with safe_open(directory / "model.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"
    model = trainprep.load(directory, ZOO["gpt2"].make())
    model.config.save_pretrained(directory)
    opened = type(model).from_pretrained(directory)
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_equal_states_with_ties_give_equal_bytes(tmp_path):
    state = dict.fromkeys(['größe "a"\n', "tied"], torch.arange(3.0))
    files = [tmp_path / f"{number}.safetensors" for number in range(20)]
    for file in files:
        write_state(file, state)
    assert len({file.read_bytes() for file in files}) == 1
    torch.testing.assert_close(read_state(files[0]), state)


def test_state_that_is_awkward_to_store(tmp_path):
    rules = {"scratch": {"param": "scratch", "scheme": "ones"}}
    recipe = {"model": {"_target_": f"{__name__}.Awkward"}, "stages": {"init": {"rules": rules}}}
    expected = trainprep.prepare({**recipe, "seed": 0}).model
    torch.manual_seed(1)
    model = trainprep.load(run(tmp_path, recipe), Awkward())
    assert torch.equal(model.hidden[0].weight, expected.hidden[0].weight)
    assert torch.equal(model.part, expected.part)
    assert model.scratch.tolist() == [1, 1]
    assert model.note == {"limit": float("inf")}


def test_a_lazy_model_loads_without_a_batch(tmp_path):
    recipe = {
        "model": {"_target_": "torch.nn.LazyLinear", "out_features": 2},
        "inputs": {"input": {"shape": [1, 7]}},
    }
    assert trainprep.load(run(tmp_path, recipe), trust=True).in_features == 7


@pytest.mark.parametrize("name", ["manifest.json", "recipe.yaml", "model.safetensors"])
def test_a_truncated_file_is_named(copied, name):
    content = (copied / name).read_bytes()
    (copied / name).write_bytes(
        content[: content.index(b"prune") if name == "recipe.yaml" else len(content) // 2]
    )
    with pytest.raises(RecipeError, match=name):
        trainprep.load(copied, trust=True)


def test_a_newer_format_is_refused(copied):
    manifest = json.loads((copied / "manifest.json").read_text())
    (copied / "manifest.json").write_text(json.dumps({**manifest, "format": 2}))
    with pytest.raises(RecipeError, match=r"(?s)has format 2.*Upgrade"):
        trainprep.load(copied, trust=True)


def test_another_architecture_is_refused(saved):
    with pytest.raises(RecipeError, match=r"Of another shape: .*layer1\.conv\.weight"):
        trainprep.load(saved, SmallConvNet(width=3), trust=True)


def test_a_reused_directory_keeps_its_last_model_apart(copied):
    weights = (copied / "model.safetensors").read_bytes()
    run(copied.parent, RESHAPED, "save.weights=false")
    assert (copied / "earlier/model.safetensors").read_bytes() == weights
    assert hasattr(trainprep.load(copied / "earlier", trust=True), "task_head")
    with pytest.raises(RecipeError, match=r"save\.weights=false"):
        trainprep.load(copied, trust=True)


def test_a_write_that_runs_out_of_space_leaves_no_part(tmp_path, capsys):
    recipe = {"model": {"_target_": "torch.nn.Linear", "in_features": 2000, "out_features": 2000}}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        directory = run(tmp_path, recipe, status=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "model.safetensors: could not be written" in capsys.readouterr().err
    assert {file.name for file in directory.iterdir()} == {
        ".hydra",
        "manifest.json",
        "recipe.yaml",
        "report.html",
    }
    assert json.loads((directory / "manifest.json").read_text())["status"] == "error"


@pytest.mark.slow
def test_a_kill_during_a_write_leaves_no_part_under_the_name(tmp_path):
    script = "import torch, pathlib; from trainprep._storage.weights import write_state\n"
    script += "while True: write_state(pathlib.Path('model.safetensors'), {'w': torch.ones(2**24)})"
    with started("-c", script, cwd=tmp_path) as process:
        while process.poll() is None and not (
            (tmp_path / "model.safetensors").exists() and any(tmp_path.glob(".*"))
        ):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert load_file(tmp_path / "model.safetensors")["w"].sum() == 2**24


@pytest.mark.slow
def test_transformers_alone_opens_a_shortened_model(tmp_path):
    recipe = language_model("llama", prune={"remove": "model.layers.2"})
    directory = run(tmp_path, recipe, "save.format=pretrained")
    ids = torch.arange(6)[None]
    script = f"""
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("pretrained")
assert "trainprep" not in sys.modules and len(model.model.layers) == 2
torch.save(model(torch.tensor({ids.tolist()})).logits, "logits.pt")
"""
    done = python("-c", script, cwd=directory)
    assert done.returncode == 0, done.stderr
    expected = trainprep.load(directory, trust=True).eval()(ids).logits
    torch.testing.assert_close(torch.load(directory / "logits.pt"), expected)


SWAP = {"rules": {"acts": {"type": "activation", "with": {"_target_": "torch.nn.Tanh"}}}}


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (language_model(prune={"fetch": "transformer.h.1"}), "needs trainprep to run"),
        (language_model(replace=SWAP), "computes other outputs"),
        ({"model": RESHAPED["model"]}, "SmallConvNet is none"),
    ],
    ids=["cut", "replaced", "plain"],
)
def test_pretrained_refuses_what_transformers_would_get_wrong(tmp_path, capsys, recipe, words):
    directory = run(tmp_path, recipe, "save.format=pretrained", status=2)
    assert words in capsys.readouterr().err
    assert not any(directory.glob("*pretrained*")) and not any(directory.glob("*.partial"))


@pytest.mark.parametrize("name", ["run", "last.ckpt"])
def test_format_1_still_opens(name):
    expected = load_file(FIXTURES / "expected.safetensors")
    model = trainprep.load(FIXTURES / name, trust=True)
    assert not model.train().stem.bn.training and model.layer1.relu.max_val == float("inf")
    torch.testing.assert_close(model.eval()(expected["input"]), expected["output"])


def test_a_run_that_starts_from_another_runs_model(tmp_path):
    first = run(tmp_path, RESHAPED)
    (tmp_path / "next").mkdir()
    source = {"_target_": "trainprep.load", "run_dir_or_ckpt": str(first), "trust": True}
    second = run(tmp_path / "next", {"model": source})
    original = trainprep.load(first, trust=True)
    for model in (trainprep.load(second, trust=True), trainprep.load(second, model=original)):
        assert model(torch.ones(2, 3, 16, 16)).shape == (2, 3)


@pytest.mark.parametrize(
    ("error", "is_full"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (SafetensorError(f"I/O error: No space left on device (os error {errno.ENOSPC})"), True),
        (OSError(errno.EACCES, "Permission denied"), False),
        (SafetensorError("invalid shape"), False),
    ],
)
def test_only_a_full_disk_is_called_full(tmp_path, error, is_full):
    failure = pytest.raises(trainprep.TrainprepError, match="could not be written")
    with failure as caught, replacing(tmp_path / "file"):
        raise error
    assert ("Free some space" in str(caught.value)) is is_full


@pytest.fixture
def resolver_calls():
    calls = []
    OmegaConf.register_new_resolver("hosts", lambda *args: calls.append(args) or "fc")
    yield calls
    OmegaConf.clear_resolver("hosts")


FROZEN = {
    "model": {"_target_": "trainprep.models.SmallConvNet"},
    "stages": {"setattr": {"rules": {"a": {"path": "fc", "set": {"requires_grad": False}}}}},
}


@pytest.mark.parametrize(
    "text",
    [
        "${hosts:x}",
        "${${vars.name}:x}",
        "\\\\${ hosts:x}",
        "${vars.a}",
        "${oc.select:missing,${hosts:x}}",
        "${oc.decode:'\\${hosts:x}'}",
    ],
)
def test_a_saved_resolver_runs_only_with_trust(tmp_path, resolver_calls, text):
    file = run(tmp_path, FROZEN) / "recipe.yaml"
    recipe = {**yaml.safe_load(file.read_text()), "vars": {"name": "hosts", "a": "${hosts:x}"}}
    file.write_text(yaml.safe_dump(recipe, sort_keys=False))
    assert not trainprep.load(file, SmallConvNet()).fc.weight.requires_grad  # `vars` is not needed
    recipe["stages"]["setattr"]["rules"]["a"]["path"] = text
    file.write_text(yaml.safe_dump(recipe, sort_keys=False))
    with pytest.raises(RecipeError, match=r"(?s)would evaluate.*hosts:x.*trust=True"):
        trainprep.load(file, SmallConvNet())
    assert resolver_calls == []
    trainprep.load(file, SmallConvNet(), trust=True)
    assert resolver_calls


@pytest.mark.parametrize(
    "text", ["${trainprep.calc:'${oc.env:ON} * 0'}", "${oc.decode:${oc.env:ON}}"]
)
def test_harmless_resolvers_need_no_trust_and_are_not_the_hosts(tmp_path, monkeypatch, text):
    monkeypatch.setenv("ON", "0")
    rule = {"path": "fc", "set": {"requires_grad": text}}
    directory = run(tmp_path, {**FROZEN, "stages": {"setattr": {"rules": {"a": rule}}}})
    assert "oc.env:ON" in (directory / "recipe.yaml").read_text()
    OmegaConf.register_new_resolver("oc.env", pytest.fail, replace=True)
    try:
        assert not trainprep.load(directory, SmallConvNet()).fc.weight.requires_grad
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def test_a_variable_of_the_environment_needs_no_trust(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYER", "fc")
    directory = run(tmp_path, FROZEN, "stages.setattr.rules.a.path=${oc.env:LAYER}")
    assert "${oc.env:LAYER}" in (directory / "recipe.yaml").read_text()
    assert not trainprep.load(directory, SmallConvNet()).fc.weight.requires_grad
    monkeypatch.delenv("LAYER")
    with pytest.raises(RecipeError, match="LAYER"):
        trainprep.load(directory, SmallConvNet())


@pytest.mark.parametrize(
    "damage",
    [
        lambda manifest: manifest.pop("stages"),
        lambda manifest: manifest.update(files=None),
        lambda manifest: manifest["stages"].append(3),
        lambda manifest: manifest["stages"][1].pop("effect"),
        lambda manifest: [stage.pop("plan", None) for stage in manifest["stages"]],
    ],
)
def test_a_damaged_manifest_is_named(copied, damage):
    manifest = json.loads((copied / "manifest.json").read_text())
    damage(manifest)
    (copied / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(RecipeError, match=r"(?s)manifest.json: .* damaged.*stages.build.weights"):
        trainprep.load(copied, trust=True)


def test_a_git_lfs_pointer_is_named(copied):
    (copied / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(RecipeError, match="git lfs pull"):
        trainprep.load(copied, trust=True)
