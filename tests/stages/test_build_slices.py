"""Each rank of a sharded run reads its own parts of pretrained weights, and gets the same bits."""

import itertools
import mmap
import random
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
import yaml
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import trainprep
from tests.helpers import findings, record
from trainprep import RecipeError
from trainprep._cli import main
from trainprep.core._construct.deferred import Deferred
from trainprep.core._construct.programs import Program
from trainprep.core._shards import local, region_of
from trainprep.stages._build import stored
from trainprep.stages._build.slices import Slices

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 51}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


@contextmanager
def as_rank(rank, shape):
    """A function that shards, in a group whose other ranks do not exist."""
    world = torch.Size(shape).numel()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        yield partial(fully_shard, mesh=mesh)
    finally:
        dist.destroy_process_group()


def by_columns(tensor):
    return Shard(1) if tensor.ndim > 1 and tensor.shape[1] % 2 == 0 else None


@pytest.fixture
def compared(monkeypatch):
    """Prepare a recipe whole and as some ranks. Gives build's record and the share read."""
    read, write = [], stored.Stored.write

    def counted(self, part, start):
        read.append(part.numel())
        write(self, part, start)

    def compared(model, **build):
        recipe = {"seed": 3, "model": model, "stages": {"build": build}}
        plain = trainprep.prepare(recipe)
        expected, wanted = plain.model.state_dict(), record(plain.manifest, "build")
        for rank, shape, placement in ((3, (2, 2), by_columns), (1, (3,), None)):
            read.clear()
            with as_rank(rank, shape) as shard:
                placed = partial(shard, shard_placement_fn=placement)
                result = trainprep.prepare(recipe, shard=placed)
                for key, value in result.model.state_dict().items():
                    part = expected[key][region_of(value)]
                    torch.testing.assert_close(local(value), part, rtol=0, atol=0, equal_nan=True)
            found = record(result.manifest, "build")
            assert found["details"]["loaded"] == wanted["details"]["loaded"]
            assert found["findings"] == wanted["findings"]
        return found, sum(read) / sum(each.numel() for each in plain.model.parameters())

    monkeypatch.setattr(stored.Stored, "write", counted)
    return compared


def pretrained(auto, folder, **options):
    return {"_target_": f"transformers.{auto}.from_pretrained", "_args_": [str(folder)], **options}


def llama(**options):
    config = {"_target_": "transformers.LlamaConfig", **SIZES, **options}
    return {"_target_": "transformers.LlamaForCausalLM", "config": config}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A tied Llama in several files."""
    folder = tmp_path_factory.mktemp("llama")
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size=4000)
    return folder


def inferring(folder):
    with torch.inference_mode():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)


def test_from_pretrained_with_ties_and_another_dtype(compared, saved):
    assert compared({"_target_": f"{__name__}.inferring", "folder": str(saved)})[1] < 0.4
    _, share = compared(pretrained("AutoModelForCausalLM", saved), dtype="bfloat16")
    assert share < 0.4


def test_from_pretrained_under_a_new_head(compared, saved):
    build, _ = compared(pretrained("AutoModelForSequenceClassification", saved, num_labels=7))
    assert "not loaded: score.weight" in build["summary"]


def test_experts_that_transformers_merges(compared, tmp_path):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    assert any(".experts.2." in key for key in load_file(tmp_path / "model.safetensors"))
    _, share = compared(pretrained("AutoModelForCausalLM", tmp_path))
    assert share < 0.4


def test_an_index_with_another_dtype_and_a_missing_head(compared, saved):
    build, share = compared(llama(), weights=str(saved), dtype="float16")
    assert build["details"]["missing"] == ["lm_head.weight"]
    assert share < 1.4  # the first rank also checks each value once


def test_a_resized_table_is_said_to_be_read_whole(compared, saved):
    model = llama(vocab_size=60, tie_word_embeddings=True)
    build, _ = compared(model, weights=str(saved), resize=True)
    assert "read whole and then cut, one at a time: model.embed_tokens.weight" in build["summary"]


def test_an_earlier_run_that_narrowed_the_model(compared, tmp_path, monkeypatch):
    init = {"rules": {"all": {"type": "linear", "scheme": "normal", "std": 0.1}}}
    stages = {"init": init, "narrow": {"rules": {"mlp": {"path": "**.mlp", "keep": 0.5}}}}
    inputs = {"input_ids": {"shape": [1, 4], "dtype": "int64", "high": 50}}
    recipe = {"model": llama(), "inputs": inputs, "stages": stages}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(recipe))
    assert main([str(tmp_path / "a.yaml"), f"hydra.run.dir={tmp_path / 'run'}"]) == 0
    run = Program.run

    def never_the_embedding(program, storage):
        assert not dist.is_initialized() or storage.nbytes() != 4 * 51 * 16, "the whole embedding"
        run(program, storage)

    monkeypatch.setattr(Program, "run", never_the_embedding)
    model = {"_target_": "trainprep.load", "_args_": [str(tmp_path / "run")], "trust": True}
    assert compared(model)[1] < 0.4


@pytest.mark.pretrained
def test_timm_downloads_after_it_has_constructed(compared):
    model = {"_target_": "timm.create_model", "model_name": "mobilenetv3_small_050.lamb_in1k"}
    assert compared({**model, "pretrained": True, "num_classes": 3})[1] < 0.4


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take no such advice")
def test_pending_memory_and_read_pages_are_let_go(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    save_file({"a": (target := torch.ones(4096, 4096))}, file := tmp_path / "a.safetensors")
    slices, before = Slices(Deferred(held=True)), resident()
    with slices.loading():
        target.copy_(load_file(file)["a"])
    assert resident() < before - target.nbytes * 0.7
    values, before = slices.reads.unread(target), resident()
    values.part(columns := torch.empty(4096, 8), (slice(0, 4096), slice(8, 16)))
    assert columns.eq(1).all()
    assert resident() < before + target.nbytes * 0.3


class Converting(nn.Module):
    """Its files have the first weight transposed, and the second one halved."""

    def __init__(self, file=None, width=8):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        if file is not None:
            self.load_state_dict(torch.load(file))

    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}first.weight"] = state[f"{prefix}first.weight"].t()
        state[f"{prefix}second.weight"].mul_(2)
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("width", [8, 300])
def test_a_loader_that_computes(compared, tmp_path, width):
    torch.save(Converting(width=width).state_dict(), file := tmp_path / "old.pt")
    model = {"_target_": f"{__name__}.Converting", "width": width}
    for build, _ in (compared(model, weights=str(file)), compared({**model, "file": str(file)})):
        (said,) = (line for line in build["summary"] if "whole" in line)
        assert said.endswith(": second.weight")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(compared, saved, tmp_path):
    state = transformers.AutoModelForCausalLM.from_pretrained(saved).state_dict()
    dcp.save({"state_dict": state}, checkpoint_id=tmp_path / "llama")
    build, _ = compared(llama(tie_word_embeddings=True), weights=str(tmp_path / "llama"))
    assert not any("whole" in line for line in build["summary"])
    state = Converting().state_dict()
    dcp.save(state, checkpoint_id=tmp_path / "old")
    model, build = {"_target_": f"{__name__}.Converting"}, {"weights": str(tmp_path / "old")}
    compared(model, **build)
    loaded = trainprep.prepare({"model": model, "stages": {"build": build}}).model
    assert torch.equal(loaded.second.weight, state["second.weight"] * 2)


def test_names_scales_and_flaws(compared, tmp_path):
    state = {
        "weight": torch.randn(6, 4).to(torch.float8_e4m3fn),
        "weight_scale": torch.rand(6),
        "offset": torch.tensor([0, 1, torch.nan, 3, 4, 5]),
    }
    save_file({f"ema.{k}": v for k, v in state.items()}, file := tmp_path / "a.safetensors")
    layers = [{"_target_": "torch.nn.Linear", "_args_": sizes} for sizes in ([4, 6], [6, 6])]
    model = {"_target_": "torch.nn.Sequential", "_args_": layers}
    build, _ = compared(model, weights=str(file), prefix="ema", into="0", rename={"offset": "bias"})
    assert [each["check"] for each in findings({"stages": [build]})] == ["non_finite_weights"]


@pytest.mark.parametrize("mode", ["prep", "plan"])
def test_what_cannot_be_mapped_is_refused(tmp_path, mode):
    file, model = str(tmp_path / "old.pt"), {"_target_": f"{__name__}.Converting", "width": 300}
    torch.save(Converting(width=300).state_dict(), file, _use_new_zipfile_serialization=False)
    recipes = {
        "stages.build.weights": {"model": model, "stages": {"build": {"weights": file}}},
        "model": {"model": {**model, "file": file}},
    }
    for key, recipe in recipes.items():
        with as_rank(0, (2,)) as shard, pytest.raises(RecipeError, match="earlier run") as raised:
            trainprep.prepare({**recipe, "mode": mode}, shard=shard)
        assert raised.value.problems[0].key == key


MOVES = [
    lambda a, b: torch.cat([a, b.double()], -1).view(-1, 8)[1::2].t(),
    lambda a, b: torch.stack([a, b], 1).permute(3, 1, 0, 2).reshape(6, -1)[:, 3:],
    lambda a, b: a.half().float().view(2, 2, 2, 9).transpose(1, 2).reshape(12, 6).chunk(3)[1],
    lambda a, b: b.transpose(0, 2).clone()[2].expand(2, -1, -1),
    lambda a, b: a.bfloat16().flatten()[5:65].view(5, 12).diagonal(1),
]


@pytest.mark.parametrize("move", MOVES)
def test_any_part_of_moved_values(move, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_PIECE", 16)
    state = {"a": torch.randn(3, 4, 6), "b": torch.randn(3, 4, 6)}
    save_file(state, file := tmp_path / "a.safetensors")
    slices, expected, draw = Slices(Deferred(held=True)), move(**state), random.Random(0)
    with slices.loading():
        moved = move(**load_file(file))
    values = slices.reads.unread(moved)
    assert torch.equal(values.read(), expected)
    for _ in range(30):
        ends = [sorted(draw.sample(range(size + 1), 2)) for size in expected.shape]
        region = tuple(itertools.starmap(slice, ends))
        values.part(part := torch.empty_like(expected[region]), region)
        assert torch.equal(part, expected[region])
