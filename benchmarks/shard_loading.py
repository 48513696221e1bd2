"""Loading a pretrained Llama of 1.1 billion bfloat16 weights as one rank of 8.

The other ranks are torch's fake process group. The peak is the resident memory, mapped pages of
the files included, above that of a process which has done the same with a tiny model.
"""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import trainprep
from benchmarks._harness import Row
from benchmarks.build import resident_bytes
from benchmarks.loading import in_a_new_process

RANK, WORLD = 5, 8
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
INDEX = "model.safetensors.index.json"


def untrained(folder):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def by_weights(folder):
    model = {"_target_": f"{__name__}.untrained", "folder": folder}
    return {"model": model, "stages": {"build": {"weights": folder, "strict": True}}}


def by_from_pretrained(folder):
    target = "transformers.AutoModelForCausalLM.from_pretrained"
    return {"model": {"_target_": target, "_args_": [folder]}}


def save(folder, sizes):
    """In files of 50 tensors, so that this never holds the model either."""
    LlamaConfig(**sizes, num_key_value_heads=4, dtype="bfloat16").save_pretrained(folder)
    with torch.device("meta"):
        shapes = [*untrained(folder).state_dict().items()]
    places = {}
    for start in range(0, len(shapes), 50):
        name, some = f"model-{start}.safetensors", dict(shapes[start : start + 50])
        state = {key: torch.rand(like.shape, dtype=like.dtype) for key, like in some.items()}
        save_file(state, Path(folder, name), {"format": "pt"})
        places |= dict.fromkeys(state, name)
        del state
    Path(folder, INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def shard(model):
    mesh = init_device_mesh("cpu", (WORLD,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def measured(way, small, folder):
    """The peak and the rank's share in bytes, and the seconds."""
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=WORLD)
    trainprep.prepare({"seed": 0, **way(small)}, shard=shard)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    model = trainprep.prepare({"seed": 0, **way(folder)}, shard=shard).model
    seconds, peak = time.perf_counter() - start, resident_bytes("VmHWM") - before
    shards = {key: value.to_local() for key, value in model.state_dict().items()}
    for key, name in json.loads(Path(folder, INDEX).read_text())["weight_map"].items():
        with safe_open(Path(folder, name), "pt") as file:
            assert torch.equal(shards[key], file.get_tensor(key).chunk(WORLD)[RANK]), key
    return peak, sum(each.nbytes for each in shards.values()), seconds


def run(sizes=LARGE):
    if sys.platform != "linux":
        return
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
        in_a_new_process(save, small, TINY)
        in_a_new_process(save, folder, sizes)
        for name, way in (("build.weights", by_weights), ("from_pretrained", by_from_pretrained)):
            peak, share, seconds = in_a_new_process(measured, way, small, folder)
            detail = f"{peak / 1e6:.0f} MB for {share / 1e6:.0f} MB, in {seconds:.1f} s"
            yield Row(f"{name}: peak memory over the share", peak / share, 1.2, detail=detail)
