"""Which tensors count as loaded by the model's own loader, in a real run and in a plan."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.helpers import python, record
from tests.stages.test_build import Net
from tests.zoo import ZOO
from trainprep import prepare

WIPE = {"rules": {"all": {"type": ["linear", "conv"], "scheme": "zeros", "optional": True}}}


def run(spec, mode="prep", defer=True):
    stages = {"build": {"defer": defer}, "init": WIPE}
    result = prepare({"mode": mode, "model": spec, "stages": stages})
    loaded = record(result.manifest, "build")["details"]["loaded"]
    return result.model, loaded, record(result.manifest, "init")["changes"]


def fresh_parameters(spec):
    """The model, and its parameters that are not loaded, on which every kind of run agrees."""
    model, *outcome = run(spec)
    assert list(run(spec, defer=False)[1:]) == outcome
    assert list(run(spec, "plan")[1:]) == outcome
    return model, [name for name, _ in model.named_parameters() if name not in outcome[0]]


def by_hand(folder, way):
    model, state = Net(), torch.load(f"{folder}/body.pt")
    if way == "load_state_dict":
        model.body.load_state_dict(state)
    elif way == "from memory":
        model.body.load_state_dict({k: torch.tensor(v.tolist()) for k, v in state.items()})
    elif way == "assign":
        model.body.load_state_dict(load_file(f"{folder}/body.safetensors"), assign=True)
    elif way == "old format":
        model.body.load_state_dict(torch.load(f"{folder}/old.pt"), assign=True)
    elif way == "copy_":
        for name, tensor in model.body.state_dict().items():
            tensor.copy_(state[name].double() * 1)
    elif way == "updated state_dict":
        model.load_state_dict(model.state_dict() | {f"body.{k}": v for k, v in state.items()})
    elif way == "copied and converted":
        model.body.load_state_dict(state)
        model.body = copy.deepcopy(model.body).double().float()
    elif way == "head reset":
        model.body.load_state_dict(state)
        model.head.load_state_dict(nn.Linear(16, 4).state_dict())
        nn.init.trunc_normal_(model.head.weight)
        nn.init.zeros_(model.head.bias)
    return model


WAYS = [
    *("load_state_dict", "from memory", "assign", "old format", "copy_"),
    *("updated state_dict", "copied and converted", "head reset"),
]


@pytest.mark.parametrize("way", WAYS)
def test_a_constructor_that_loads(way, tmp_path):
    state = Net().body.state_dict()
    torch.save(state, tmp_path / "body.pt")
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    save_file(state, tmp_path / "body.safetensors")
    spec = {"_target_": f"{__name__}.by_hand", "folder": tmp_path, "way": way}
    model, fresh = fresh_parameters(spec)
    assert fresh == ["head.weight", "head.bias"] and "body.1.running_var" in run(spec)[1]
    assert torch.equal(model.body[0].weight, state["0.weight"]) and not model.head.weight.any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_from_pretrained_with_missing_keys(dtype, tmp_path):
    source = ZOO["bert"].make()
    source.save_pretrained(tmp_path)
    target = "transformers.BertForSequenceClassification.from_pretrained"
    model, fresh = fresh_parameters({"_target_": target, "_args_": [tmp_path], "dtype": dtype})
    assert {name.rpartition(".")[0] for name in fresh} == {"bert.pooler.dense", "classifier"}
    kept, expected = (each.bert.encoder.layer[0].output.dense.weight for each in (model, source))
    assert torch.equal(kept, expected.to(kept.dtype)) and not model.classifier.weight.any()
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("hf_vit", {"num_labels": 7, "ignore_mismatched_sizes": True}, ["weight", "bias"]),
        ("gpt2", {"dtype": "float16"}, []),
        ("mixtral", {"dtype": "bfloat16"}, []),
    ],
)
def test_from_pretrained_with_mismatched_tied_and_merged_keys(name, options, expected, tmp_path):
    source = ZOO[name].make()
    source.save_pretrained(tmp_path, max_shard_size="50KB")
    target = f"transformers.{type(source).__name__}.from_pretrained"
    _, fresh = fresh_parameters({"_target_": target, "_args_": [tmp_path], **options})
    assert fresh == [f"classifier.{each}" for each in expected]


def test_torchvision_weights(tmp_path, monkeypatch):
    from torchvision.models import SqueezeNet1_1_Weights, squeezenet1_1

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    spec = {"_target_": "torchvision.models.squeezenet1_1", "weights": "DEFAULT"}
    state = squeezenet1_1().state_dict()
    cached = tmp_path / "hub/checkpoints" / SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    cached.write_text("a plan does not open this")
    assert run(spec, "plan")[1] == list(state)
    torch.save(state, cached)
    model, fresh = fresh_parameters(spec)
    assert not fresh and torch.equal(model.features[0].weight, state["features.0.weight"])


TIMM = {
    "_target_": "timm.create_model",
    "model_name": "resnet18.a1_in1k",
    "pretrained": True,
    "num_classes": 3,
    "in_chans": 1,
}
GPT2 = {
    "_target_": "transformers.AutoModelForTokenClassification.from_pretrained",
    "_args_": ["distilbert/distilgpt2"],
}


@pytest.mark.pretrained
def test_timm_with_another_head_and_stem():
    model, fresh = fresh_parameters(TIMM)
    assert fresh == ["fc.weight", "fc.bias"] and model.conv1.weight.any()


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_plan_downloads_no_weights(tmp_path):
    script = """
from tests.stages.test_build_loaded import *
for spec in (TIMM, GPT2):
    model, loaded, _ = run(spec, "plan")
    print([name for name, _ in model.named_parameters() if name not in loaded])
"""
    done = python("-c", script, cwd=tmp_path, env={"HF_HOME": str(tmp_path)}, fresh=True)
    heads = [[f"{head}.weight", f"{head}.bias"] for head in ("fc", "classifier")]
    assert done.stdout.splitlines() == list(map(str, heads)), done.stderr
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20
