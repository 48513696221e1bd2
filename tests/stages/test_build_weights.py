import argparse
import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

from tests.helpers import command, findings, record
from tests.stages.test_build import NET, Net, lazy, same
from tests.zoo import ZOO
from trainprep import RecipeError, prepare

ZERO = {"rules": {"all": {"type": "linear", "scheme": "zeros", "optional": True}}}


@pytest.fixture
def trained():
    model = Net()
    model(torch.randn(5, 8))
    return model


def under(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def saved(content, folder, name="weights.pt", **options):
    torch.save(content, folder / name, **options)
    return folder / name


def as_safetensors(model, folder):
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder / "model.safetensors"


def sharded(model, folder, save=save_file, suffix="safetensors"):
    state = model.state_dict()
    places = {key: f"part-{index % 2}.{suffix}" for index, key in enumerate(state)}
    for name in set(places.values()):
        save({key: state[key] for key in state if places[key] == name}, folder / name)
    index = folder / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    return index


def from_lightning(model, folder):
    import pytorch_lightning as pl

    module = pl.LightningModule()
    module.net = model
    module._set_hparams(OmegaConf.create({"lr": 0.1, "sizes": [1, 2], "more": {"a": None}}))
    trainer = pl.Trainer(logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.strategy.connect(module)
    trainer.save_checkpoint(folder / "last.ckpt")
    return folder / "last.ckpt"


def from_a_script(model, folder):
    settings = argparse.Namespace(out=Path("runs"), best=np.float64(0.5), sizes=np.arange(3))
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}}
    return saved({"model": model.state_dict(), "optimizer": optimizer, "args": settings}, folder)


FORMS = {
    "safetensors": as_safetensors,
    "folder": lambda model, folder: as_safetensors(model, folder).parent,
    "shards": sharded,
    "folder of shards": lambda model, folder: sharded(model, folder).parent,
    "torch shards": lambda model, folder: sharded(model, folder, torch.save, "bin"),
    "state dict": lambda model, folder: saved(model.state_dict(), folder),
    "old format": lambda model, folder: saved(
        model.state_dict(), folder, _use_new_zipfile_serialization=False
    ),
    "wrapped": lambda model, folder: saved(under("module._orig_mod.", model), folder),
    "lightning": from_lightning,
    "script": from_a_script,
}


def build(model=None, mode="prep", spec=NET, init=None, **options):
    stages = {"build": options, "init": init}
    return prepare({"mode": mode, "model": spec, "stages": stages}, model)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_loads_and_is_kept_by_init(form, trained, tmp_path):
    options = {"weights": FORMS[form](trained, tmp_path), "strict": True, "init": ZERO}
    real, planned = build(**options), build(mode="plan", **options)
    same(real.model, trained)
    changes = record(real.manifest, "build")["changes"]
    assert [change["path"] for change in changes] == list(trained.state_dict())
    assert changes == record(planned.manifest, "build")["changes"]
    assert record(planned.manifest, "init")["changes"] == []


def test_a_handed_in_model_keeps_its_tensors_and_dtype(trained, tmp_path):
    model = Net().double()
    model.body = torch.compile(model.body, backend="eager")
    weight = model.head.weight
    build(model, weights=as_safetensors(trained, tmp_path), strict=True)
    assert model.head.weight is weight and torch.equal(weight, trained.head.weight.double())
    assert torch.equal(model.body._orig_mod[1].running_mean, trained.body[1].running_mean.double())


@pytest.fixture
def mismatched(trained, tmp_path):
    state = {**trained.state_dict(), "head.weight": torch.ones(9, 16), "extra": torch.ones(1)}
    del state["head.bias"], state["body.1.num_batches_tracked"]
    return saved({f"net.{key}": value for key, value in state.items()}, tmp_path)


def test_mismatches_are_reported_and_left_to_init(trained, mismatched):
    result = build(weights=mismatched, init=ZERO)
    found = record(result.manifest, "build")["findings"]
    assert {each["check"]: each["paths"] for each in found} == {
        "misshapen_keys": ["head.weight"],
        "missing_keys": ["head.bias"],
        "unexpected_keys": ["net.extra"],
    }
    assert "[9, 16] in the file, [4, 16] in the model" in found[0]["message"]
    assert torch.equal(result.model.body[0].weight, trained.body[0].weight)
    assert not result.model.head.weight.any() and result.model.head.bias.abs().max() <= 0.25


def test_strict_names_all_mismatches_and_touches_nothing(mismatched):
    model = Net()
    before = copy.deepcopy(model)
    for options in ({"model": model}, {"mode": "plan"}):
        with pytest.raises(RecipeError) as caught:
            build(weights=mismatched, strict=True, **options)
        assert len(caught.value.problems) == 3
        assert all(text.startswith("stages.build.weights") for text in caught.value.problems)
    same(model, before)


@pytest.mark.parametrize("layout", ["flat", "nested"])
def test_two_models_in_a_file_need_a_prefix(layout, trained, tmp_path):
    content = {"student": Net().state_dict(), "teacher": trained.state_dict()}
    if layout == "flat":
        content = {"state_dict": {**under("student.", Net()), **under("teacher.", trained)}}
    path = saved(content, tmp_path)
    with pytest.raises(RecipeError, match="several prefixes: student, teacher"):
        build(weights=path)
    with pytest.raises(RecipeError, match="Did you mean 'teacher'"):
        build(weights=path, prefix="techer")
    same(build(weights=path, prefix="teacher", strict=True).model, trained)


def test_a_file_for_one_layer(trained, tmp_path):
    path = as_safetensors(trained.body, tmp_path)
    with pytest.raises(RecipeError, match="`into: body`"):
        build(weights=path)
    with pytest.raises(RecipeError, match=r"stages.build.into.*no layer 'bdy'"):
        build(weights=path, into="bdy")
    same(build(weights=path, into="body", strict=True).model.body, trained.body)


def tied():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("keys", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_any_name_loads_a_tied_tensor(keys, tmp_path):
    path = saved({key: torch.ones(10, 4) for key in keys}, tmp_path)
    model = build(spec={"_target_": f"{__name__}.tied"}, weights=path, strict=True, init=ZERO).model
    assert model[1].weight is model[0].weight and model[0].weight.eq(1).all()


def test_two_values_for_a_tied_tensor_are_reported(tmp_path):
    path = saved({"0.weight": torch.ones(10, 4), "1.weight": torch.zeros(10, 4)}, tmp_path)
    result = build(tied(), weights=path)
    assert [each["check"] for each in findings(result.manifest)] == ["tied_keys"]
    assert result.model[1].weight.eq(1).all()


def test_a_base_models_file_fits_under_a_head(tmp_path):
    source, model = ZOO["gpt2"].make(), ZOO["gpt2"].make()
    source.transformer.save_pretrained(tmp_path)
    same(build(model, weights=tmp_path, strict=True).model, source)


def test_a_full_checkpoint_loads_into_a_cut_model(trained, tmp_path):
    model = prepare({"stages": {"prune": {"fetch": "body"}}}, Net(), torch.ones(2, 8)).model
    result = build(model, weights=as_safetensors(trained, tmp_path), strict=True)
    same(model.body, trained.body)
    assert sorted(record(result.manifest, "build")["details"]["ignored"]) == [
        "head.bias",
        "head.weight",
    ]
    path = saved({**trained.state_dict(), "head.other": torch.ones(1)}, tmp_path)
    with pytest.raises(RecipeError, match=r"1 unexpected key.*head.other"):
        build(model, weights=path, strict=True)


def test_a_full_checkpoint_loads_into_a_shortened_model(trained, tmp_path):
    stages = {"prune": {"remove": ["body.1", "body.2", "body.3"]}}
    model = prepare({"stages": stages}, Net(), torch.ones(2, 8)).model
    result = build(model, weights=as_safetensors(trained, tmp_path), strict=True)
    same(model.head, trained.head)
    ignored = record(result.manifest, "build")["details"]["ignored"]
    assert set(ignored) == set(under("body.1.", trained.body[1]))


@pytest.mark.slow
def test_a_runs_directory_loads(tmp_path):
    (tmp_path / "run.yaml").write_text(f"model: {{_target_: {__name__}.tied}}")
    done = command("run.yaml", "hydra.run.dir=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    model = build(tied(), weights=tmp_path / "out", strict=True).model
    torch.manual_seed(0)
    same(model, tied())


@pytest.mark.parametrize("mode", ["prep", "plan"])
def test_lazy_layers_take_the_files_shapes(mode, tmp_path):
    source = lazy()
    source(torch.randn(4, 8))
    spec = {"_target_": "tests.stages.test_build.lazy"}
    model = build(mode=mode, spec=spec, weights=as_safetensors(source, tmp_path), strict=True).model
    assert model[1].in_features == 6
    if mode == "prep":
        same(model, source)


class Counting(nn.Linear):
    steps = 0

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def test_extra_state_is_loaded(tmp_path):
    source = Counting(2, 2)
    source.steps = 7
    assert build(Counting(2, 2), weights=saved(source.state_dict(), tmp_path)).model.steps == 7


class Makes:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_pickled_code_is_never_run(zipped, protocol, trained, tmp_path):
    options = {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
    makes = Makes(tmp_path / "ran")
    content = {"state_dict": trained.state_dict(), "hook": makes}
    same(build(weights=saved(content, tmp_path, **options), strict=True).model, trained)
    for content in (makes, trained, {"model": trained, "best": torch.ones(1)}):
        with pytest.raises(RecipeError, match=r"stages.build.weights: .* holds pickled code"):
            build(weights=saved(content, tmp_path, **options))
    state = {**Counting(2, 2).state_dict(), "_extra_state": {"steps": makes}}
    result = build(Counting(2, 2), weights=saved(state, tmp_path, **options))
    assert "mkdir, whose code is never run" in findings(result.manifest)[0]["message"]
    assert result.model.steps == 0 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", ["safetensors", "state dict", "old format", "shards"])
@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.99])
def test_a_truncated_file_is_refused(form, share, trained, tmp_path):
    path, model = FORMS[form](trained, tmp_path), Net()
    before = copy.deepcopy(model)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(RecipeError, match=rf"stages.build.weights: .*{path.name}"):
        build(model, weights=path)
    same(model, before)


def test_other_wrong_files_are_named(trained, tmp_path):
    index = sharded(trained, tmp_path)
    (tmp_path / "part-1.safetensors").unlink()
    (tmp_path / "notes.txt").write_text("weights to come")
    save_model(nn.Conv1d(1, 1, 1), str(tmp_path / "other.safetensors"))
    messages = {
        index: "not beside it: part-1.safetensors",
        tmp_path / "notes.txt": "is not a weights file",
        tmp_path / "othr.safetensors": "Did you mean 'other.safetensors'",
        tmp_path / "other.safetensors": "no key of .* fits Net",
        saved({"head.bias": np.ones(4)}, tmp_path, "arrays.pt"): "holds NumPy arrays",
        saved(torch.ones(3), tmp_path): "holds no named tensors",
    }
    for path, message in messages.items():
        with pytest.raises(RecipeError, match=message):
            build(weights=path)
