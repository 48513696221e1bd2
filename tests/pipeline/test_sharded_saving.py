"""What a sharded run stores: distributed checkpoints, the final weights and the exports.

Each step takes the whole training set, so that any number of ranks must end with the same weights.
"""

import gc
import importlib
import json
import pickle
import resource
import shutil
import signal
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file

import trainprep
from tests.helpers import ROOT, command, python
from tests.pipeline.fsdp_parts import Odd
from tests.pipeline.lightning_parts import Lit
from tests.ranks import LOOPBACK, fork_ranks, job
from trainprep._cli import main
from trainprep._recipe.calls import checkpoint_file
from trainprep._run.ranks import current_ranks
from trainprep._storage import atomic
from trainprep._storage.gathering import write_gathered
from trainprep._storage.weights import read_state, write_state
from trainprep.core._shard_folder import in_memory, read_shard_folder
from trainprep.core._trace.probe import copying_at_most, probe
from trainprep.data import Splits, tokens

SAVER = {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint", "filename": "{epoch}"}
CONFIG = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 20, "vocab_size": 64}
LLAMA = {
    "defaults": [{"model": "llama_tiny"}, {"data": "tokens"}, {"task": "causal_lm"}, "_self_"],
    "model": {"config": {**CONFIG, "tie_word_embeddings": True}},
    "data": {"samples": 18, "length": 8, "val_fraction": 1 / 3},
    "stages": {"init": {"rules": {"all": {"type": "linear", "scheme": "normal", "std": 0.2}}}},
    "optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-4},
    "scheduler": {"name": "cosine"},
    "trainer": {"max_epochs": 3, "callbacks": [{**SAVER, "save_top_k": -1, "save_last": "link"}]},
}
LORA = {
    **LLAMA,
    "defaults": LLAMA["defaults"][1:],
    "model": {
        "_target_": "transformers.AutoModelForCausalLM.from_pretrained",
        "pretrained_model_name_or_path": "one/pretrained",
    },
    "stages": {"lora": {"r": 2, "rules": {"q": {"path": "**.q_proj"}}}},
    "trainer": {"max_epochs": 2, "enable_checkpointing": False},
}
TEST = {
    **LLAMA,
    "defaults": [{"model": "llama_tiny"}, {"task": "causal_lm"}, "_self_"],
    "data": {"_target_": f"{__name__}.held_out"},
}
ODD = {
    "defaults": [{"task": "classification"}, "_self_"],
    "model": {"_target_": f"{__name__}.Noted"},
    "data": {"_target_": "tests.pipeline.fsdp_parts.splits"},
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "foreach": True},
    "trainer": {"max_epochs": 1, "limit_val_batches": 0},
}
UNSUITED = {"Unsuited": f"{__name__}.Unsuited", "Adafactor": "torch.optim.Adafactor"}
NOTES = {1: "one", "empty": {}, "inner": [{2: {}}]}
EARLY = "checkpoints/epoch_0.ckpt"
#: With it, only a restore leads to the same weights.
OTHER_START = "++seed=7"
IDS = torch.arange(8)[None]

pytestmark = pytest.mark.slow


class Noted(Odd):
    def get_extra_state(self):
        return NOTES

    def set_extra_state(self, state):
        assert state == NOTES


class Copying(pl.Callback):
    def on_train_batch_end(self, trainer, module, *args):
        self.head = module.net.head.weight.detach().clone()

    def state_dict(self):
        return {"head": self.head}


class Unsuited(torch.optim.SGD):
    def step(self, closure):
        closure()
        weight = self.param_groups[0]["params"][-1]
        weight.data.add_(torch.ones(weight.shape))


def sharded(*arguments, recipe="llama.yaml", mode="fit", **options):
    size = f"batch.size={12 // dist.get_world_size()}"
    return job(recipe, "trainer=fsdp", f"mode={mode}", size, *arguments, **options)


def alone(*arguments, out, recipe="llama.yaml", mode="fit", status=0):
    ended = main([recipe, f"mode={mode}", "batch.size=12", *arguments, f"hydra.run.dir={out}"])
    assert ended == status
    return json.loads(Path(out, "manifest.json").read_text())


@contextmanager
def files_of_at_most(size, rank):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def on_two_ranks():
    best = "save.best={metric: val_loss, direction: max}"
    found = {"two": sharded("save.format=pretrained", out="two")}
    sharded(best, "trainer.callbacks.0.save_top_k=1", out="best")
    sharded("save.format=adapter", "save.weights=false", recipe="lora.yaml", out="adapter")
    sharded("save.format=pretrained", recipe="lora.yaml", out="merged")
    if dist.get_rank() == 0:
        shutil.copytree("two", "full", symlinks=True)
    dist.barrier()
    with mock.patch.object(dcp, "save", files_of_at_most(4000, rank=1)(dcp.save)):
        again = "trainer.max_epochs=4", "trainer.callbacks=[]", "ckpt_path=full"
        found["full"] = sharded(*again, out="full", status=3)
    more = "trainer.max_epochs=2", f"+trainer.callbacks=[{{_target_: {__name__}.Copying}}]"
    with warnings.catch_warnings(record=True) as caught:
        sharded("ckpt_path=odd", *more, recipe="odd.yaml", out="odd_two")
    found["warned"] = [str(each.message) for each in caught]
    for name in UNSUITED:
        found[name] = sharded(recipe=f"{name}.yaml", out=name, status=2)
    with mock.patch.object(dcp, "save", partial(save_on_own_disk, dcp.save)):
        found["apart"] = sharded(recipe="odd.yaml", out="apart", status=3)
    state = large_state()
    with files_of_at_most(9000, rank=0), pytest.raises(trainprep.TrainprepError) as raised:
        write_gathered(lambda: Path("full.safetensors"), state, current_ranks())
    return {**found, "unwritten": str(raised.value)}


def save_on_own_disk(save, state, checkpoint_id):
    return save(state, checkpoint_id="other_node" if dist.get_rank() else checkpoint_id)


def large_state():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, ones

    shard = ones(8, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    return {"first": torch.ones(10_000), "second": shard}


def on_three_ranks():
    sharded(f"ckpt_path=two/{EARLY}", OTHER_START, out="two_three")
    sharded(f"ckpt_path=one/{EARLY}", OTHER_START, out="one_three")
    weights = "stages.init=null", "+stages.build.weights=two/checkpoints/last.ckpt"
    sharded(*weights, mode="prep", out="built")
    return sharded(
        "ckpt_path=built", "stages.init=null", recipe="test.yaml", mode="test", out="tested"
    )


def held_out():
    splits = tokens(18, length=8, val_fraction=1 / 3)
    return Splits(splits.train, test=splits.val)


def launch():
    """Both worlds fork from one process, as the imports would cost each rank more than its work."""
    for module in ("peft", "transformers.models.llama.modeling_llama", "torch.distributed.tensor"):
        importlib.import_module(module)
    gc.freeze()
    for world, function in ((2, on_two_ranks), (3, on_three_ranks)):
        assert fork_ranks(function, world) == 0
        for file in list(Path().glob("result*")):
            file.rename(f"{world}.{file}")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    recipes = {"llama": LLAMA, "lora": LORA, "test": TEST, "odd": ODD}
    recipes |= {name: {**ODD, "optimizer": {"_target_": cls}} for name, cls in UNSUITED.items()}
    for name, recipe in recipes.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        one = alone("save.format=pretrained", out="one")
        alone(recipe="odd.yaml", out="odd")
    done = python("-c", f"from {__name__} import launch; launch()", cwd=folder, env=LOOPBACK)
    assert done.returncode == 0, done.stderr[-6000:]
    files = (folder / f"{name}.pickle" for name in ("2.result0", "2.result1", "3.result0"))
    two, other, tested = (pickle.loads(file.read_bytes()) for file in files)
    two["unwritten"] = [two["unwritten"], other["unwritten"]]
    return folder, {"one": one, **two, "tested": tested}


@pytest.fixture
def runs(made, monkeypatch):
    monkeypatch.chdir(made[0])
    return made[1]


def weights(out):
    return load_file(f"{out}/model.safetensors")


def assert_close(first, second):
    torch.testing.assert_close(first, second, atol=1e-5, rtol=0)


def test_the_gathered_file_is_the_one_that_a_process_writes(runs):
    assert "lm_head.weight" not in weights("two")
    write_state(Path("again.safetensors"), read_state(Path("two/model.safetensors")))
    assert Path("again.safetensors").read_bytes() == Path("two/model.safetensors").read_bytes()
    assert_close(weights("two"), weights("one"))


def test_a_fit_resumes_on_any_number_of_ranks(runs):
    resumed = alone(f"ckpt_path=two/{EARLY}", OTHER_START, out="two_one")
    assert resumed["training"]["steps"] == 3
    for out in ("two_one", "two_three", "one_three"):
        assert_close(weights(out), weights("one"))


def test_a_folder_opens_in_one_process(runs):
    model = trainprep.load("two/checkpoints/last.ckpt", trust=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    alone(
        "stages.init=null", "+stages.build.weights=two/checkpoints/last.ckpt", mode="prep", out="b"
    )
    for state in ({key: model.state_dict()[key] for key in weights("two")}, *map(weights, "b")):
        torch.testing.assert_close(state, weights("two"), atol=0, rtol=0)
    torch.testing.assert_close(weights("built"), weights("two"), atol=0, rtol=0)


def test_a_test_scores_the_saved_weights(runs):
    tested = alone("ckpt_path=two/checkpoints/last.ckpt", recipe="test.yaml", mode="test", out="t")
    for manifest in (tested, runs["tested"]):
        assert manifest["metrics"]["test_loss"] == pytest.approx(runs["one"]["metrics"]["val_loss"])


def test_the_best_weights_are_saved_and_others_removed(runs):
    kept = sorted(path.name for path in Path("best/checkpoints").iterdir())
    assert kept == ["best.ckpt", "epoch_2.ckpt", "last.ckpt"]
    first = trainprep.load(f"two/{EARLY}", trust=True).state_dict()
    assert_close(weights("best"), {key: first[key] for key in weights("best")})


def test_the_exports_open_without_trainprep(runs):
    import peft
    from transformers import AutoModelForCausalLM

    assert_close(weights("two/pretrained"), weights("two"))
    assert not Path("adapter/model.safetensors").exists()
    trained = trainprep.load("merged", trust=True).eval()(IDS).logits
    base = AutoModelForCausalLM.from_pretrained("one/pretrained")
    assert (base(IDS).logits - trained).abs().max() > 1e-3
    assert_close(AutoModelForCausalLM.from_pretrained("merged/pretrained")(IDS).logits, trained)
    assert_close(peft.PeftModel.from_pretrained(base, "adapter/adapter")(IDS).logits, trained)


def test_a_rank_that_cannot_write_spares_the_last_checkpoint(runs):
    assert "last.ckpt: could not be written" in runs["full"]["error"]["message"]
    assert not list(Path("full").rglob("*.partial"))
    assert read_shard_folder(checkpoint_file("full"))["global_step"] == 3


def test_nodes_without_a_shared_folder_are_told_so(runs):
    assert "Choose a folder that all nodes share" in runs["apart"]["error"]["message"]
    assert not list(Path("apart").rglob("*.distcp"))


def test_all_ranks_hear_that_the_weights_cannot_be_written(runs):
    assert all("full.safetensors: could not be written" in text for text in runs["unwritten"])
    assert not [*Path().glob("full.*"), *Path().glob(".*.partial")]


def test_a_resume_keeps_mixed_groups_off_the_kernels_for_many_tensors(runs):
    saved = read_shard_folder(Path("odd_two/checkpoints/last.ckpt"))
    assert saved["global_step"] == 4
    assert saved["optimizer_0"]["param_groups"][0]["foreach"] is False


def test_extra_state_and_a_callbacks_shards_are_stored_whole(runs):
    saved = read_shard_folder(Path("odd_two/checkpoints/last.ckpt"))
    assert saved["state_dict"]["net._extra_state"] == NOTES
    head = saved["callbacks"]["Copying"]["head"]
    assert type(head) is torch.Tensor
    assert torch.equal(head, weights("odd_two")["head.weight"])
    assert any("'callbacks' are gathered on rank 0" in text for text in runs["warned"])


@pytest.mark.parametrize("name", UNSUITED)
def test_an_optimizer_that_cannot_step_on_shards_is_named(runs, name):
    assert f"optimizer: {name} cannot step on sharded" in runs[name]["error"]["message"]


def test_the_checks_of_an_export_need_not_copy_mapped_weights(runs):
    layer = torch.nn.Linear(16, 64, bias=False)
    layer.weight.data = read_state(Path("two/model.safetensors"))["model.embed_tokens.weight"]
    place = layer.weight.data_ptr()
    with copying_at_most(100), probe(layer):
        assert layer.weight.data_ptr() == place
    with probe(layer):
        assert layer.weight.data_ptr() != place


def test_slices_of_a_stored_tensor_cross_its_chunks(runs):
    stored = read_shard_folder(Path("two_three/checkpoints/last.ckpt"))["state_dict"]
    stored, whole = stored["net.lm_head.weight"], weights("two_three")["model.embed_tokens.weight"]
    for part in (slice(20, 50), (slice(-3, None), slice(2, 5)), 23, slice(0, 64, 5), slice(9, 3)):
        assert torch.equal(in_memory(stored[part]), whole[part])
    assert torch.equal(torch.cat(stored.split(10)), whole)
    with pytest.raises(RuntimeError, match="clone"):
        stored[:3].zero_()


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        (".metadata", pickle.dumps(Touch()), "damaged"),
        (".metadata", None, "lacks .metadata"),
        ("__1_0.distcp", None, "lacks __1_0.distcp"),
        ("__1_0.distcp", b"PK", "__1_0.distcp is too short"),
    ],
    ids=range(4),
)
def test_a_damaged_folder_is_named_and_runs_no_code(runs, tmp_path, name, content, said):
    folder = shutil.copytree(f"two/{EARLY}", tmp_path / "bad.ckpt")
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(trainprep.RecipeError, match=said):
        trainprep.load(folder, trust=True)
    assert not Path("touched").exists()


def test_a_folder_of_the_first_release_resumes():
    from tests.pipeline.lightning_parts import INIT, QUIET, loader, recipe

    folder = ROOT / "tests/fixtures/sharded-0.1.0"
    saved, module = load_file(folder / "model.safetensors"), Lit()
    loaded = trainprep.load(folder / "last.ckpt", model=Lit())
    torch.testing.assert_close(
        dict(loaded.named_parameters())["net.fc.weight"], saved["net.fc.weight"]
    )
    callbacks = trainprep.callbacks(recipe(init=INIT), root="")
    trainer = pl.Trainer(**QUIET, callbacks=callbacks)
    trainer.fit(module, loader(), ckpt_path=folder / "last.ckpt")
    assert torch.equal(module.net.fc.weight, saved["net.fc.weight"])
    assert trainer.optimizers[0].state[module.net.fc.weight]["momentum_buffer"].any()


@pytest.mark.parametrize("system", ["linux", "other"])
def test_a_folder_replaces_another_whole(tmp_path, system):
    last = tmp_path / "last.ckpt"
    for text in ("old", "new"):
        with mock.patch.object(atomic.sys, "platform", system), atomic.replacing(last) as scratch:
            scratch.mkdir()
            (scratch / f"{text}.distcp").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["last.ckpt", "new.distcp"]
    aside = last.rename(tmp_path / "last.ckpt.previous")  # as a kill between two renames leaves it
    assert checkpoint_file(str(tmp_path)) == aside


@pytest.mark.gpu
def test_shards_on_a_gpu_are_saved_restored_and_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("llama.yaml").write_text(yaml.safe_dump(LLAMA))
    on_gpu = "trainer=fsdp", "trainer.devices=1", "trainer.accelerator=gpu", "batch.size=12"
    resume = f"ckpt_path=whole/{EARLY}", OTHER_START, "save.format=pretrained"
    for out, more in {"whole": (), "resumed": resume}.items():
        arguments = "llama.yaml", "mode=fit", *on_gpu, *more, f"hydra.run.dir={out}"
        done = command(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-4000:]
    assert_close(weights("resumed/pretrained"), weights("whole"))
