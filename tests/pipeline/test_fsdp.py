"""`trainer=fsdp` trains as one process does."""

import json
from pathlib import Path

import peft  # noqa: F401 (once, and not in each rank)
import pytest
import torch
import torch.distributed as dist
import transformers.models.llama.modeling_llama  # noqa: F401
import yaml
from safetensors.torch import load_file
from torch import nn

from tests.pipeline.fsdp_parts import Odd
from tests.ranks import job, on_ranks
from trainprep import RecipeError
from trainprep._cli import main
from trainprep._protocol import Rule
from trainprep._run.units import units_of
from trainprep.core import Tree

PARTS = "tests.pipeline.fsdp_parts"
LLAMA = {
    "defaults": [{"model": "llama_tiny"}, {"data": "tokens"}, {"task": "causal_lm"}, "_self_"],
    "model": {"config": {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}},
    "data": {"samples": 20, "length": 8},
    "stages": {"init": {"rules": {"all": {"type": "linear", "scheme": "normal", "std": 0.2}}}},
    "optimizer": {"name": "sgd", "lr": 0.1},
}
ODD = {
    "model": {"_target_": f"{PARTS}.Odd"},
    "data": {"_target_": f"{PARTS}.splits"},
    "task": "classification",
    "optimizer": {"name": "sgd", "lr": 0.1, "foreach": True},  # as on a GPU
}
#: Each is run on several ranks and in one process, with the same global batch.
FITS = {
    "norm": "odd.yaml trainer.gradient_clip_val=0.1 optimizer.layer_decay=0.5 "
    "trainer.accumulate_grad_batches=2 +optimizer.groups.gates={param:gate,lr:1}",
    "value": "odd.yaml trainer.gradient_clip_val=0.01 +trainer.gradient_clip_algorithm=value "
    "+stages.prune.fetch=blocks.0",
    "tied": "llama.yaml +model.config.tie_word_embeddings=true "
    "shard.blocks.path=[model.embed_tokens,model.layers]",
    "lora": "llama.yaml +stages.build.dtype=bfloat16 "
    "+stages.lora={r:2,rules:{q:{path:'**.q_proj'}},train:[{type:norm}]}",
    "hybrid": "odd.yaml shard.replicas=2",
}


def write_recipes(folder):
    for name, recipe in (("llama", LLAMA), ("odd", ODD)):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))


def fit(name):
    recipe, _, overrides = FITS[name].partition(" ")
    size = f"batch.size={8 // dist.get_world_size()}"
    return job(recipe, "trainer=fsdp", "mode=fit", size, *overrides.split(), out=name)


def on_two():
    runs = {name: fit(name) for name in ("norm", "value", "tied", "lora")}
    runs["batchnorm"] = job(
        "odd.yaml", "trainer=fsdp", "mode=fit", "+model.norm=true", "batch.size=4", out="batchnorm"
    )
    return runs


def on_four():
    return {name: fit(name) for name in ("norm", "hybrid")}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    write_recipes(folder := tmp_path_factory.mktemp("two"))
    return folder, on_ranks(on_two, folder)[0]


def alone(*arguments, out):
    assert main([*arguments, "batch.size=8", f"hydra.run.dir={out}"]) == 0
    return json.loads(Path(out, "manifest.json").read_text())


def assert_as_one_process(name, manifest):
    one = alone(*FITS[name].split(), "mode=fit", out=f"{name}_alone")
    wanted, weights = (load_file(f"{out}/model.safetensors") for out in (f"{name}_alone", name))
    torch.testing.assert_close({key: weights[key] for key in wanted}, wanted)
    for key in ("train_loss", "val_loss", "val_accuracy"):
        assert manifest["metrics"][key] == pytest.approx(one["metrics"][key], abs=1e-5)
    assert manifest["training"]["groups"] == one["training"]["groups"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["norm", "value", "tied", "lora"])
def test_two_ranks_train_as_one_process(two, monkeypatch, name):
    monkeypatch.chdir(two[0])
    assert_as_one_process(name, two[1][name])


@pytest.mark.slow
def test_units_follow_ties_dtypes_and_the_forward(two):
    units = {name: list(run["sharding"]["units"]) for name, run in two[1].items()}
    assert units["tied"] == ["", "model.layers.0", "model.layers.1"]
    assert "model.layers.1.input_layernorm" in units["lora"]
    assert units["norm"] == ["", "blocks.0", "blocks.1.up", "blocks.1.down", "blocks.2", "blocks.3"]
    assert two[1]["norm"]["sharding"]["whole"] == ["scale"]


@pytest.mark.slow
def test_validation_uses_the_statistics_that_are_saved(two, monkeypatch):
    monkeypatch.chdir(two[0])
    weights = "+stages.build.weights=batchnorm/model.safetensors"
    tested = alone("odd.yaml", "mode=test", "+model.norm=true", weights, out="tested")
    wanted = two[1]["batchnorm"]["metrics"]["val_loss"]
    assert tested["metrics"]["test_loss"] == pytest.approx(wanted, abs=1e-6)


@pytest.mark.slow
def test_four_ranks_with_an_empty_shard_and_on_a_hybrid_mesh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recipes(tmp_path)
    runs = on_ranks(on_four, tmp_path, world=4)[0]
    assert [run["sharding"]["mesh"] for run in runs.values()] == [[4], [2, 2]]
    for name, manifest in runs.items():
        assert_as_one_process(name, manifest)


def paths(model, **selector):
    return [unit.path for unit in units_of(Tree(model), Rule(**selector)).held]


def test_the_selector_names_the_units():
    assert paths(Odd(), path="blocks") == paths(Odd(), type="Block")
    assert paths(Odd(), exclude=["blocks.1", "blocks.2"]) == ["blocks.3", "blocks.0", ""]
    with pytest.raises(RecipeError, match=r"shard\.blocks\.type: 'Blok'"):
        paths(Odd(), type="Blok")
    with pytest.raises(RecipeError, match=r"shard\.blocks\.param"):
        paths(Odd(), param="weight")


def test_a_layer_that_two_blocks_share_goes_to_the_unit_around_both():
    model = Odd()
    model.blocks[3].up = model.blocks[0].up
    assert paths(model, type="Block") == ["blocks.2", "blocks.1", ""]


def test_a_layer_that_trains_two_dtypes_is_refused():
    model = Odd()
    model.head.bias = nn.Parameter(model.head.bias.bfloat16())
    with pytest.raises(RecipeError, match=r"head\.bias is torch\.bfloat16"):
        paths(model)
