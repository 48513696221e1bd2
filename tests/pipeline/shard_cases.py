"""Recipes whose sharded weights must be those of one process, and the ranks that compare them."""

import os
import sys
import threading
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import parametrizations
from torch.testing._internal.distributed.fake_pg import FakeStore

import trainprep
from trainprep.core._shards import gathered

HERE = "tests.pipeline.shard_cases"


class Net(nn.Module):
    """`up` and `down` take more than one of init's blocks, which end inside a row."""

    def __init__(self, width=12, hidden=21_902):
        super().__init__()
        self.embed = nn.Embedding(11, width, padding_idx=7)
        self.norm = nn.LayerNorm(width)
        self.up, self.act, self.down = nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.few = nn.Linear(11, 1)
        self.register_buffer("noise", torch.randn(width), persistent=False)

    def forward(self, ids):
        x = self.embed(ids) + self.noise
        return self.few(self.head(x + self.drop(self.down(self.act(self.up(self.norm(x)))))))


class Odd(nn.Module):
    """Layers and constructors that do more than draw into a matrix."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 7)
        self.attention = nn.MultiheadAttention(6, 2)
        self.conv = nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)
        self.deconv = nn.ConvTranspose2d(5, 6, 2)
        self.batch = nn.BatchNorm1d(5)
        self.normed = parametrizations.weight_norm(nn.Linear(300, 301))
        self.spectral = parametrizations.spectral_norm(nn.Linear(5, 7))
        self.square = nn.Linear(300, 300)
        nn.init.orthogonal_(self.square.weight)
        self.halves = nn.Parameter(torch.empty(7, 3))
        with torch.no_grad():
            self.halves[:4].normal_()
            self.halves[4:].fill_(2)
        self.token = nn.Parameter(torch.randn(5, 3) * 0.02)
        self.cut = nn.Parameter(nn.init.trunc_normal_(torch.empty(5, 3)))
        self.batch(torch.randn(4, 5))  # its operator writes the statistics without saying so
        torch.set_default_dtype(torch.float64)
        self.signs = nn.Parameter(torch.randn(520, 520).gt(0) * 0.1)
        torch.set_default_dtype(torch.float32)
        self.counted = nn.Parameter(torch.arange(7.0))
        self.rotated = nn.Parameter(torch.randn(5, 3, dtype=torch.complex64))


class Threaded(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()


def doubled_rows(tensor):
    nn.init.normal_(tensor)
    tensor[::2] *= tensor.std()


def recipe(model, stages=None, **keys):
    config = {"_target_": f"{HERE}.{model}"} if isinstance(model, str) else model
    return {"seed": 3, "model": config, "stages": stages or {}, **keys}


def init(**rules):
    return {"rules": rules}


IDS = {"ids": {"shape": [2, 3], "dtype": "int64", "high": 11}}
NORMAL = init(all={"type": ["linear", "embedding"], "scheme": "normal", "std": 0.02, "bias": 0})
_WIDER = {"with": {"_target_": "torch.nn.Linear", "in_features": 11, "out_features": 5}}
_SAME = {"with": "torch.nn.Linear", "from_old": ["in_features", "out_features"]}
_STRUCTURE = {
    "init": NORMAL,
    "replace": {
        "rules": {
            "few": {"path": "few", **_WIDER},
            "up": {"path": "up", **_SAME, "carry_weights": True},
        }
    },
    "head": {"out_features": 3},
    "again": {"kind": "init", **init(down={"path": "down", "scheme": "uniform", "scale": 0.5})},
    "lora": {"rules": {"mlp": {"path": ["up", "down"]}}, "r": 2, "train": {"path": "task_head"}},
    "setattr": {"rules": {"off": {"path": "drop", "set": {"p": 0.0}}}},
}
_ODD_RULES = init(
    lstm={"path": "lstm", "scheme": "xavier_uniform", "bias": 0, "forget_bias": 1.0},
    fused={"path": "attention", "scheme": "lecun_normal"},
    conv={"path": "conv", "scheme": "kaiming_normal", "activation": "relu", "splits": [2, 4]},
    deconv={"path": "deconv", "scheme": "xavier_normal", "splits": 2},
    normed={"path": ["normed", "spectral"], "scheme": "normal"},
    square={"path": "square", "scheme": {"_target_": f"{HERE}.doubled_rows"}, "scale": 3.0},
    rotated={"param": "rotated", "scheme": "trunc_normal"},
    token={"param": "token", "scheme": "orthogonal"},
    cut={"param": "cut", "scheme": "sparse", "sparsity": 0.5},
    listed={"path": "batch", "scheme": "keep", "bias": [5, 4, 3, 2, 1]},
)
NETS = {
    "no init": recipe("Net"),
    "init": recipe("Net", {"init": NORMAL}),
    "structure": recipe("Net", _STRUCTURE, inputs=IDS),
    "bfloat16 and auto": recipe(
        "Net",
        {
            "build": {"dtype": "bfloat16"},
            "init": init(up={"path": "up", "scheme": "kaiming_normal", "activation": "auto"}),
        },
        inputs=IDS,
    ),
}
OTHERS = {
    "odd, no init": recipe("Odd"),
    "odd": recipe("Odd", {"init": _ODD_RULES}),
    "not deferred": recipe(
        "Net", {"build": {"defer": False}, "init": init(up={"path": "up", "scheme": "eye"})}
    ),
    "dora": recipe(
        "Net", {"lora": {"rules": {"up": {"path": "up"}}, "r": 2, "dora": True}}, inputs=IDS
    ),
}


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())


def on_mesh(mesh):
    def shard(model):
        for name in ("up", "down"):
            if hasattr(model, name):
                fully_shard(getattr(model, name), mesh=mesh)
        rotated = {model.rotated} if hasattr(model, "rotated") else None
        fully_shard(model, mesh=mesh, ignored_params=rotated)

    return shard


def tensor_parallel(mesh, over=None):
    def shard(model):
        parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if over is not None:
            on_mesh(over)(model)

    return shard


def assert_gathers_to(model, expected):
    got = tensors_of(model)
    assert list(got) == list(expected)
    for name, tensor in got.items():
        values = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        assert values.dtype == expected[name].dtype, name
        assert torch.equal(values, expected[name]), name
        assert tensor.requires_grad == expected[name].requires_grad, name


def _gather_uneven_strides(grid):
    """Each half of the 6 rows goes to two ranks."""
    torch.manual_seed(0)
    layer = nn.Linear(3, 6)
    expected = [each.detach().clone() for each in layer.parameters()]
    fully_shard(parallelize_module(layer, grid["inner"], ColwiseParallel()), mesh=grid["outer"])
    assert all(map(torch.equal, map(gathered, layer.parameters()), expected))


def _compare(world):
    flat = init_device_mesh("cpu", (world,))
    shards = [(on_mesh(flat), NETS if world == 3 else ["init"]), (tensor_parallel(flat), ["init"])]
    if world == 4:
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        shards = [(on_mesh(grid), ["init"])]
        shards += [(tensor_parallel(grid["inner"], grid["outer"]), ["init", "no init"])]
        _gather_uneven_strides(grid)
    for shard, names in shards:
        for name in names:
            model = trainprep.prepare(NETS[name], shard=shard).model
            assert_gathers_to(model, EXPECTED[name])
            assert any(isinstance(each, DTensor) for each in model.parameters())
            assert model.head.weight is model.embed.weight


def _train(world):
    """Without a seed in the recipe, on ranks whose own seeds differ."""
    unseeded = {key: value for key, value in NETS["init"].items() if key != "seed"}
    shard = on_mesh(init_device_mesh("cpu", (world,)))
    torch.manual_seed(dist.get_rank() + 5)
    result = trainprep.prepare(unseeded, shard=shard)
    assert result.manifest["seed"] == 5
    losses = []
    for model in (result.model, trainprep.prepare({**unseeded, "seed": 5}).model):
        optimizer = torch.optim.SGD(model.eval().parameters(), 0.01)
        for _ in range(3):
            loss = model(torch.arange(10).view(2, 5)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    torch.testing.assert_close(losses[:3], losses[3:], rtol=1e-5, atol=0)
    assert losses[2] < losses[0]
    try:
        trainprep.prepare({**unseeded, "seed": dist.get_rank()}, shard=shard)
    except trainprep.RecipeError as error:
        message = str(error)
    assert message.startswith("seed: rank 1 has another value")


def _rank(rank, world):
    store, timeout = dist.FileStore(f"store{world}", world), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    _compare(world)
    if world == 2:
        _train(world)
    dist.destroy_process_group()


def _launch(world):
    children = []
    for rank in range(world):
        if not (child := os.fork()):
            try:
                _rank(rank, world)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)
            os._exit(0)
        children.append(child)
    return sum(os.waitpid(child, 0)[1] for child in children)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    EXPECTED = {name: tensors_of(trainprep.prepare(each).model) for name, each in NETS.items()}
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=7)
    trainprep.prepare(NETS["init"], shard=tensor_parallel(init_device_mesh("cpu", (7,))))
    dist.destroy_process_group()  # that was for the imports, once for all ranks
    sys.exit(any(map(_launch, (2, 3, 4))))
