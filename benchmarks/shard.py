"""Building and initialising a Llama as one rank of many, in torch's fake process group.

Only the measuring processes import torch, as a child starts with its parent's peak memory.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import threading
import time

from benchmarks._harness import Row

_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SIZES = {
    name: {"vocab_size": vocabulary, **dict(zip(_KEYS.split(), numbers, strict=True))}
    for name, vocabulary, *numbers in (
        ("70B", 128256, 8192, 28672, 80, 64, 8),
        ("1B", 32000, 2048, 5632, 22, 32, 4),
        ("tiny", 64, 32, 64, 1, 2, 2),
    )
}
RULES = {
    "weights": {"type": ["linear", "embedding"], "scheme": "normal", "std": 0.02},
    "norms": {"type": "norm", "scheme": "ones"},
}
RANK = 5
#: A process that fell back to the whole model is ended here.
MAX_BYTES = 7e9


def _shard(model):
    from torch.distributed import get_world_size
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (get_world_size(),))
    for layer in (*model.model.layers, model):
        fully_shard(layer, mesh=mesh)


def prepared(size):
    import trainprep

    config = {"_target_": "transformers.LlamaConfig", **size}
    model = {"_target_": "transformers.LlamaForCausalLM", "config": config}
    recipe = {"seed": 0, "model": model, "stages": {"init": {"rules": RULES}}}
    return trainprep.prepare(recipe, shard=_shard).model


def whole_then_sharded(size):
    """The constructor of transformers initialises the model, with the same distributions."""
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**size))
    _shard(model)
    return model


def meta_then_init(size):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**size))
    _shard(model)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.02)
        else:
            torch.nn.init.ones_(parameter)
    return model


def _peak():
    scale = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * scale


def measure(way, size, world):
    """In a process of its own. A tiny model comes first, for what is imported on first use."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def watch():
        while _peak() < MAX_BYTES:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=world)
    build = globals()[way]
    build(SIZES["tiny"])
    imports, start, cpu = _peak(), time.perf_counter(), time.process_time()
    model = build(SIZES[size])
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    share = sum(parameter.to_local().nbytes for parameter in model.parameters())
    return {"seconds": seconds, "cpu": cpu, "added": _peak() - imports, "share": share}


def _measured(way, size, world):
    command = [sys.executable, "-m", "benchmarks.shard", way.__name__, size, str(world)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def run(rounds=3):
    large, smaller = (_measured(prepared, "70B", world) for world in (256, 128))
    detail = f"{large['added'] / 1e9:.2f} GB over the imports, for {large['share'] / 1e9:.2f}"
    ratio = large["added"] / large["share"]
    yield Row("shard, 70B as a rank of 256: peak memory over the share", ratio, 1.2, detail=detail)
    detail = f"{large['seconds']:.1f} s against {smaller['seconds']:.1f} s"
    ratio = large["seconds"] / smaller["seconds"]
    yield Row("shard, 70B: time as a rank of 256 over one of 128", ratio, 1, detail=detail)
    ways = (prepared, whole_then_sharded, meta_then_init)
    turns = [[_measured(way, "1B", 8)["seconds"] for way in ways] for _ in range(rounds)]
    ours, *others = map(statistics.median, zip(*turns, strict=True))
    rivals = (("sharding a whole model", 15), ("meta, to_empty and init", 1))
    for (name, bound), seconds in zip(rivals, others, strict=True):
        work = f"shard, 1B as a rank of 8: speed-up over {name}"
        yield Row(
            work, seconds / ours, at_least=bound, detail=f"{ours:.2f} s against {seconds:.2f}"
        )


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
