"""What `load_state_dict` takes, build takes."""

import collections
import copy
import enum
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations

from tests.helpers import findings, record
from tests.stages.test_build import Net, same
from tests.stages.test_build_weights import ZERO, Counting, build, saved
from trainprep import RecipeError
from trainprep._storage.weights import read_state, restore_state, write_state


def weight_normed(bias=True):
    return nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 3, bias=bias)))


def old_weight_normed(bias=True):
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3, bias=bias))).state_dict()


def spectral():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 3)))


def old_spectral():
    state = dict(spectral().state_dict())
    del state["0.weight_v"]
    return {**state, "0.weight": state["0.weight_orig"] / 2}


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(100, 100, bias=False)

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}q" in state:
            state[f"{prefix}qk.weight"] = torch.cat([state.pop(prefix + k) for k in "qk"])
        super()._load_from_state_dict(state, prefix, *rest)


class Doubled(nn.Linear):
    _version = 2

    def __init__(self):
        super().__init__(2, 2)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Copying(nn.Linear):
    def __init__(self):
        super().__init__(100, 100, bias=False)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data.copy_(state[f"{prefix}kernel"].T)


class Renaming(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2))

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({k.replace("fc", "0"): v for k, v in state.items()}, strict)


def observer():
    return torch.ao.quantization.PerChannelMinMaxObserver()


def observed():
    seen = observer()
    seen(torch.randn(3, 4))
    return seen.state_dict()


def complex_layer():
    return nn.Linear(2, 2, dtype=torch.complex64)


OLD_FILES = {
    "weight_normed": old_weight_normed,
    "spectral": old_spectral,
    "Fused": lambda: {"q": torch.randn(50, 100), "k": torch.randn(50, 100)},
    "Doubled": lambda: nn.Linear(2, 2).state_dict(),
    "Copying": lambda: {"kernel": torch.randn(100, 100)},
    "Renaming": lambda: {"fc.weight": torch.randn(2, 2), "fc.bias": torch.randn(2)},
    "observer": observed,
    "complex_layer": lambda: complex_layer().state_dict(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", OLD_FILES)
def test_a_file_loads_as_torch_loads_it(name, nested, tmp_path):
    state, expected = OLD_FILES[name](), globals()[name]()
    path = saved({"state_dict": {"net": state}} if nested else state, tmp_path)
    expected.load_state_dict(state)
    options = {"spec": {"_target_": f"{__name__}.{name}"}, "weights": path, "strict": True}
    real, planned = build(init=ZERO, **options), build(mode="plan", **options)
    same(real.model, expected)
    changes = record(real.manifest, "build")["changes"]
    assert {change["path"] for change in changes} == set(expected.state_dict())
    assert changes == record(planned.manifest, "build")["changes"]


def test_a_prefix_is_found_when_every_key_is_renamed(tmp_path):
    state = old_weight_normed(bias=False)
    path = saved({f"module.{key}": value for key, value in state.items()}, tmp_path)
    model = nn.ModuleDict({"part": weight_normed(bias=False), "other": Copying()})
    model.part[0] = torch.compile(model.part[0], backend="eager")
    build(model, weights=path, into="part", strict=True)
    assert torch.equal(model.part[0].parametrizations.weight.original1, state["0.weight_v"])


def test_a_refused_file_leaves_a_model_with_loaders_as_it_was(tmp_path):
    model = nn.Sequential(Copying(), Fused(), Counting(2, 2))
    before = copy.deepcopy(model)
    state = {"0.kernel": torch.ones(100, 100), "1.q": torch.ones(1, 100), "1.k": torch.ones(1, 100)}
    path = saved({**state, "2._extra_state": {"steps": 3}, "1.v": torch.ones(1)}, tmp_path)
    with pytest.raises(RecipeError, match=r"1.qk.weight \(\[2, 100\] in the file"):
        build(model, weights=path, strict=True)
    same(model, before)
    details = record(build(model, weights=path).manifest, "build")["details"]
    assert (details["missing"], details["unexpected"]) == (["2.weight", "2.bias"], ["1.v"])
    same(model[1], before[1])
    assert model[0].weight.eq(1).all() and model[2].steps == 3


def test_a_loader_that_fails_is_named(tmp_path):
    with pytest.raises(RecipeError, match=r"(?s)Copying's own load_state_dict.*KeyError: 'kernel'"):
        build(Copying(), weights=saved({"weight": torch.ones(100, 100)}, tmp_path))


def test_a_loader_that_demands_a_version_takes_a_file_without_its_head(tmp_path):
    from torchvision.models import mnasnet0_5

    state = {k: v for k, v in mnasnet0_5().state_dict().items() if "classifier" not in k}
    spec = {"_target_": "torchvision.models.mnasnet0_5"}
    result = build(spec=spec, mode="plan", weights=saved(state, tmp_path))
    assert [each["paths"] for each in findings(result.manifest)] == [
        ["classifier.1.weight", "classifier.1.bias"]
    ]


def test_a_current_file_without_versions_is_not_converted(tmp_path):
    source, restored = Doubled(), Doubled()
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    same(build(Doubled(), weights=tmp_path, strict=True).model, source)
    partial = saved({"weight": source.weight}, tmp_path)
    assert torch.equal(build(Doubled(), weights=partial).model.weight, source.weight)
    restore_state(restored, dict(source.state_dict()), {}, tmp_path)
    same(restored, source)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_layer_beside_a_loader(tmp_path):
    source, model = (nn.Sequential(Fused(), torch.jit.script(nn.Linear(2, 2))) for _ in "ab")
    same(build(model, weights=saved(source.state_dict(), tmp_path), strict=True).model, source)
    torch.jit.save(source[1], tmp_path / "scripted.pt")
    with pytest.raises(RecipeError, match="is a TorchScript archive"):
        build(weights=tmp_path / "scripted.pt")


def test_a_runs_extra_state_and_sparse_buffers_load(tmp_path):
    def make(steps):
        model = Counting(2, 2)
        model.steps = steps
        model.register_buffer("graph", (torch.eye(3) * steps).to_sparse())
        return model

    source = make(7)
    write_state(tmp_path / "model.safetensors", source.state_dict())
    (tmp_path / "manifest.json").write_text('{"format": 1, "sta')  # which build does not need
    for path in (tmp_path, saved(source.state_dict(), tmp_path)):
        same(build(make(1), weights=path, strict=True).model, source)
    restore_state(model := make(1), read_state(tmp_path / "model.safetensors"), {}, tmp_path)
    same(model, source)


class Settings:
    class Inner:
        pass

    Kind = enum.Enum("Kind", "a b", qualname="Settings.Kind")
    Pair = collections.namedtuple("Pair", "a b")
    Pair.__qualname__ = "Settings.Pair"


class Items(dict):
    pass


class Row(list):
    pass


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_objects_beside_the_weights_are_passed_over(zipped, protocol, tmp_path, monkeypatch):
    script = types.ModuleType("a_script")
    script.Config = type("Config", (), {"__module__": "a_script"})
    source = Counting(2, 2).bfloat16()
    source.steps = (np.float32(0.5), np.int64(3), Path("a"), torch.__version__, {1}, b"\xff")
    settings = [script.Config(), Settings.Inner(), Settings.Kind.a, Settings.Pair(1, 2), Row([1])]
    settings += [np.arange(3), np.str_("a"), {Settings.Kind.b: 1}, nn.ReLU, torch.relu, Net()]
    settings += [collections.defaultdict(list, a=[1]), torch.float16, torch.device("cpu")]
    content = Items(model=source.state_dict(keep_vars=True), settings=settings)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "a_script", script)
        options = {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
        path = saved(content, tmp_path, **options)
    model = build(Counting(2, 2).bfloat16(), weights=path, strict=True).model
    assert torch.equal(model.weight, source.weight) and model.steps == source.steps


NOT_WEIGHTS = {
    "git-lfs pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "web page": b"\n<!DOCTYPE html><html><title>403</title></html>",
    "is empty": b"",
}


@pytest.mark.parametrize("name", ["model.safetensors", "weights.pt", "model.index.json"])
@pytest.mark.parametrize("cause", NOT_WEIGHTS)
def test_what_came_in_place_of_a_file_is_named(cause, name, tmp_path):
    (tmp_path / name).write_bytes(NOT_WEIGHTS[cause])
    with pytest.raises(RecipeError, match=f"stages.build.weights: .*{name} .*{cause}"):
        build(weights=tmp_path / name)


@pytest.mark.parametrize(("count", "prefix"), [(2, ""), (6, ""), (6, "backbone.")])
def test_a_trunk_of_numbered_children_is_named(count, prefix, tmp_path):
    from torchvision.models import resnet18

    with torch.device("meta"):
        trunk = nn.Sequential(*list(resnet18().children())[:count])
    state = {prefix + k: torch.ones(()).expand(v.shape) for k, v in trunk.state_dict().items()}
    options = {"spec": {"_target_": "torchvision.models.resnet18"}, "mode": "plan"}
    path = saved(state, tmp_path)
    with pytest.raises(RecipeError, match=rf"(?s)no key.*children\(\).*{prefix}0 is conv1"):
        build(weights=path, **options)
    result = build(weights=path, prefix=f"{prefix}1", into="bn1", **options)
    assert not findings(result.manifest)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_extra_state_may_hold_numpy_arrays(protocol, tmp_path):
    table = np.arange(6.0).reshape(2, 3)
    source = Counting(2, 2)
    source.steps = (table, table.T, table[:, ::2], table.astype(">i2"), table > 2, table * 1j)
    source.steps += (np.zeros((0, 2)), np.array(3))
    path = saved(source.state_dict(), tmp_path, pickle_protocol=protocol)
    loaded = build(Counting(2, 2), weights=path, strict=True).model.steps
    for got, expected in zip(loaded, source.steps, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.flags.writeable
    source.steps = np.array([Settings.Inner()])
    path = saved(source.state_dict(), tmp_path, pickle_protocol=protocol)
    with pytest.raises(RecipeError, match="holds a pickled numpy"):
        build(Counting(2, 2), weights=path, strict=True)


def test_a_state_dict_that_was_once_assigned_is_still_copied(tmp_path):
    state = nn.Linear(2, 2).state_dict()
    nn.Linear(2, 2).load_state_dict(state, assign=True)
    model = nn.Linear(2, 2).double()
    weight = model.weight
    build(model, weights=saved(state, tmp_path))
    assert model.weight is weight and torch.equal(weight, state["weight"].double())


def test_settings_that_hold_themselves_are_passed_over(tmp_path):
    source, settings = nn.Linear(2, 2), {"array": np.ones(2)}
    settings["children"] = [settings] * 5
    path = saved({"model": source.state_dict(), "settings": settings}, tmp_path)
    assert torch.equal(build(nn.Linear(2, 2), weights=path).model.weight, source.weight)


def test_a_loader_that_needs_an_object_is_told_apart_from_a_missing_key(tmp_path):
    class Packed(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.packed = state[f"{prefix}packed"]

    path = saved({**nn.Linear(2, 2).state_dict(), "packed": Settings.Inner()}, tmp_path)
    with pytest.raises(RecipeError, match="That key holds a pickled"):
        build(Packed(2, 2), weights=path)


def test_a_file_that_the_environment_forbids_is_not_called_damaged(tmp_path, monkeypatch):
    path = saved({"model": nn.Linear(2, 2).state_dict(), "settings": Settings.Inner()}, tmp_path)
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(RecipeError, match="TORCH_FORCE_WEIGHTS_ONLY_LOAD forbids"):
        build(nn.Linear(2, 2), weights=path)
