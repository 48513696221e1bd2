"""A cut model is a normal module."""

import copy
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainprep
from tests.cuts import assert_close, awake, cut, gradients, hooked, pickled
from tests.helpers import python
from tests.stages.test_prune import Net, Pair, X, chain, owners
from tests.stages.test_prune_feeds import H
from tests.zoo import ZOO
from trainprep.core import tensors_in
from trainprep.core._cut import CutError, follow_moves, is_placeholder


def test_class_paths_attributes_and_signature_stay():
    entry = ZOO["llama"]
    original = entry.make()
    model = copy.deepcopy(original)
    cut(model, entry.batch(), feed="model.layers.0", fetch="model.layers.1")
    assert type(model) is type(original) and repr(model) == repr(original)
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    for (path, ours), theirs in zip(model.named_modules(), original.modules(), strict=True):
        assert vars(theirs).keys() <= vars(ours).keys(), path


def test_a_copy_is_a_model_of_its_own():
    cut(model := Net(chain), X, feed="a", fetch="b")
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.b.weight), nn.init.zeros_(twin.b.bias)
    assert not twin(X, feed={"a": H}).any() and model(X, feed={"a": H}).all()


def test_placeholders_follow_the_model():
    cut(model := Net(chain), X, fetch="a")
    assert model.half().c.weight.dtype == torch.float16
    assert model.c.to(torch.bfloat16).bias.dtype == torch.bfloat16
    assert model.share_memory().to("meta").c.weight.device.type == "meta"
    model.to_empty(device="cpu")
    assert is_placeholder(model.c.weight) and model.c.weight.device.type == "cpu"
    assert [node.path for node in trainprep.select(model, param="bias")] == ["a.bias"]


@pytest.mark.gpu
def test_a_cut_model_moves_to_a_gpu():
    entry = ZOO["llama"]
    model, fed = entry.make().eval(), torch.randn(4, 12, 32)
    cut(model, entry.batch(), feed="model.layers.0", fetch="model.layers.1")
    expected = model(**entry.batch(), feed={"model.layers.0": fed})
    batch = {name: value.cuda() for name, value in entry.batch().items()}
    got = model.cuda()(**batch, feed={"model.layers.0": fed.cuda()})
    torch.testing.assert_close(got.cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "lstm", "vit_tiny"])
@pytest.mark.parametrize("mode", [partial(torch.autocast, "cpu"), torch.inference_mode])
def test_autocast_and_inference_mode(name, mode):
    entry = ZOO[name]
    original, batch = awake(entry.make()).eval(), entry.batch(1)
    model = copy.deepcopy(original)
    cut(model, entry.batch(), feed=entry.feed, fetch=entry.fetches[0])
    with mode():
        try:
            fed, expected = hooked(original, batch, [entry.feed, entry.fetches[0]])
        except RuntimeError as error:
            pytest.skip(f"the original cannot run so on this CPU: {error}")
        assert_close(model(**batch, feed={entry.feed: fed}), expected)


def test_hooks_see_the_fetched_and_the_fed_layer():
    cut(model := Net(chain), X, feed="a", fetch="b")
    seen = []
    model.a.register_forward_hook(lambda *call: seen.append(call[2]))
    model.b.register_forward_hook(lambda *call: call[2] + 1)
    assert torch.equal(model(X, feed={"a": H}), model.b(H)) and torch.equal(seen[0], H)


def test_a_fetched_layer_can_be_swapped():
    cut(model := Net(chain), X, fetch="b")
    model.b = nn.Tanh()
    assert torch.equal(model(X), model.a(X).tanh())


def wrap(model):
    model[1][0] = nn.Sequential(model[1][0], nn.Tanh())
    return {"1.0": "1.0.0"}


def wrap_block(model):
    model[1] = nn.Sequential(model[1], nn.Tanh())
    return {"1": "1.0"}


def insert_unreported(model):
    model.insert(0, nn.Identity())
    return {}


def move_and_swap(model):
    model[1][0] = nn.Identity()
    model.insert(0, nn.Identity())
    return {"0": "1", "1": "2", "2": "3"}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (wrap, lambda layer: layer(H).tanh()),
        (wrap_block, lambda layer: layer(H)),
        (insert_unreported, lambda layer: layer(H)),
        (move_and_swap, lambda layer: H),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_cut_follows_its_layers(edit, expected, nested):
    layer = nn.Linear(8, 8)
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(layer, nn.ReLU()), nn.Linear(8, 8))
    cut(model, X, feed="0", fetch="1.0")
    moved = edit(model)
    if nested:
        moved = {f"net.{old}": f"net.{new}" for old, new in moved.items()}
    follow_moves(nn.ModuleDict({"net": model}) if nested else model, moved)
    for each in (model, pickled(model)):
        assert torch.equal(each(X, feed={"0": H}), expected(layer))


class Nest(trainprep.Stage):
    effect = "structure"

    def plan(self, model, context):
        return {"renames": {"1": "1.0"}}

    def apply(self, model, plan):
        wrap_block(model)


def test_a_cut_follows_a_users_stage():
    layer = nn.Linear(8, 8)
    model = nn.Sequential(nn.Identity(), nn.Sequential(layer, nn.ReLU()), nn.Linear(8, 8))
    cut(model, X, fetch="1.0")
    trainprep.prepare({"stages": {"nest": {"_target_": Nest}}}, model)
    assert torch.equal(model(X), layer(X))


def test_a_cut_says_when_its_layer_is_gone():
    cut(model := Net(chain), X, fetch="b")
    del model.b
    with pytest.raises(CutError, match=r"at 'b', which is gone.\n.*`renames`"):
        follow_moves(model, {})


class Packing(nn.Linear):
    """Saves more than its parameters, and insists on getting that back."""

    def get_extra_state(self):
        return {"norm": self.weight.norm()}

    def set_extra_state(self, state):
        pass

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}packed"] = self.weight.T

    def _load_from_state_dict(self, state, prefix, metadata, strict, missing, *rest):
        found = state.pop(f"{prefix}packed", None)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        if found is None:
            missing.append(f"{prefix}packed")


def saving_block():
    def add(module, state, prefix, metadata):
        state[f"{prefix}0.total"] = module[0].bias.sum()

    block = nn.Sequential(nn.Linear(8, 8))
    block.register_state_dict_post_hook(add)
    return block


@pytest.mark.parametrize(
    "make", [torch.ao.quantization.FakeQuantize, partial(Packing, 8, 8), saving_block]
)
def test_what_a_dropped_layer_saves_by_itself_is_dropped_too(make):
    model = nn.Sequential(nn.Linear(8, 8), make())
    full = model.state_dict()
    cut(model, X, fetch=0)
    for each in (copy.deepcopy(model), model if make is saving_block else pickled(model)):
        assert list(each.state_dict()) == ["0.weight", "0.bias"] and not each[1].state_dict()
        assert not any(each.load_state_dict(each.state_dict()))
        assert not any(each.load_state_dict(full))


def test_a_parameter_that_takes_a_dropped_ones_place_is_loaded():
    model = Net(chain)
    full = model.state_dict()
    cut(model, X, fetch="b")
    model.c.bias = nn.Parameter(torch.zeros(8))
    assert not any(model.load_state_dict(full)) and torch.equal(model.c.bias, full["c.bias"])


def test_threads_do_not_see_each_others_values():
    barrier = threading.Barrier(2, timeout=60)
    model = Net(lambda m, x: m.c(m.pause(m.b(m.pause(m.a(x))))), pause=lambda x: x)
    cut(model, X, feed="a", fetch=["b", "c"])
    model.pause = lambda x: (barrier.wait(), x)[1]
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(lambda fed: model(X, feed={"a": fed})["b"], (X, H)))
    assert_close(got, [model.b(X), model.b(H)])


def test_a_forward_that_swallows_exceptions_still_gives_the_fetch():
    def forward(m, x):
        try:
            x = m.b(m.a(x))
        except Exception:
            x = x + 1
        return m.c(x)

    cut(model := Net(forward), X, fetch="a")
    assert torch.equal(model(X), model.a(X))


def checkpointed(m, x):
    def block(x):
        return m.c(m.b(m.a(x).tanh()).tanh()).tanh()

    return block(x) if m.reentrant is None else checkpoint(block, x, use_reentrant=m.reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("options", [{"fetch": "b"}, {"feed": "a"}, {"feed": "a", "fetch": "b"}])
def test_a_cut_inside_a_gradient_checkpoint(options, before):
    model = Net(checkpointed, reentrant=False if before else None)
    assert not cut(model, X, **options)["findings"]

    def step(reentrant):
        model.reentrant = reentrant
        feeds = [{"feed": {"a": fed}} if "feed" in options else {} for fed in (H, X)]
        return gradients(model, [model(X, **feed) for feed in feeds])

    assert_close(step(False), step(None))
    with pytest.raises(CutError, match="use_reentrant=False"):
        step(True)


@pytest.mark.parametrize("fetch", ["model.layers.1", "model.layers.1.mlp.up_proj"])
@pytest.mark.parametrize("feed", [None, "model.layers.0"])
def test_transformers_gradient_checkpointing(fetch, feed):
    entry = ZOO["llama"]
    model = entry.make().train()
    cut(model, entry.batch(), feed=feed, fetch=fetch)
    batch = entry.batch(1) | ({"feed": {feed: torch.randn(3, 17, 32)}} if feed else {})

    def step():
        torch.manual_seed(0)
        return gradients(model, model(**batch))

    expected = step()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(step(), expected)


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(Net(chain) for _ in range(3)))


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_comes_back_compiled_with_no_stale_graph(in_place):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    whole, model = blocks(), blocks()
    compiled = model if in_place else torch.compile(model, backend=backend)
    if in_place:
        model.compile(backend=backend)
    compiled(X)
    recipe = {"stages": {"prune": {"fetch": ["1.a", "2"]}}}
    assert trainprep.prepare(recipe, compiled, X).model is compiled
    graphs.clear()
    assert_close(compiled(X), {"1.a": whole[1].a(whole[0](X)), "2": whole(X)})
    assert graphs


@pytest.mark.slow
def test_a_fetch_compiles_to_one_graph():
    torch.compiler.reset()
    cut(model := blocks(), X, fetch=["0.b", "1"])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(gradients(model, compiled(X)), gradients(model, model(X)))


@pytest.mark.slow
@pytest.mark.parametrize("box", [lambda h: (h, None), lambda h: {"h": [h]}, lambda h: Pair(h, {})])
def test_a_fetch_of_a_structure_compiles_to_one_graph(box):
    torch.compiler.reset()
    inner = Net(lambda m, x: box(m.a(x)), "a")
    cut(model := Net(lambda m, x: (m.inner(x), m.a(x)), "a", inner=inner), X, fetch=["inner", "a"])
    got = torch.compile(model, backend="eager", fullgraph=True)(X)["inner"]
    assert type(got) is type(box(X)) and torch.equal(*tensors_in(got), inner.a(X))


@pytest.mark.slow
@pytest.mark.parametrize("feed_only", [False, True])
def test_a_feed_compiles(feed_only):
    torch.compiler.reset()
    cut(model := blocks(), X, feed="0", fetch="2.b", feed_only=feed_only)
    compiled = torch.compile(model, backend="aot_eager")
    for fed in (H, X, H[:3]):
        call = ((fed,), {}) if feed_only else ((fed.to("meta"),), {"feed": {"0": fed}})
        got, expected = compiled(*call[0], **call[1]), model(*call[0], **call[1])
        assert_close([got, gradients(model, got)], [expected, gradients(model, expected)])


def test_what_cannot_work_is_refused_by_name():
    cut(model := Net(chain), X, fetch="a")
    with pytest.raises(CutError, match="DataParallel"):
        model._replicate_for_data_parallel()
    with pytest.raises(trainprep.RecipeError, match="TorchScript"):
        cut(torch.jit.script(nn.Sequential(nn.Linear(8, 8))), X, fetch=0)


def test_a_scripted_part_stays_whole():
    model = nn.Sequential(torch.jit.script(nn.Linear(8, 8)), nn.Linear(8, 8), nn.Linear(8, 8))
    cut(model, X, fetch=1)
    assert owners(model) == ["0", "1"] and torch.equal(model(X), model[1](model[0](X)))


def test_a_cut_made_before_a_head_or_after_one():
    for stages, kept in (
        (["prune", "head"], ["a", "b", "task_head"]),
        (["head", "prune"], ["a", "b"]),
    ):
        options = {"prune": {"fetch": "b"}, "head": {"out_features": 3}}
        model = trainprep.prepare({"stages": {s: options[s] for s in stages}}, Net(chain), X).model
        assert owners(model) == kept
        assert pickled(model)(X).shape == (6, 3 if "task_head" in kept else 8)


DDP = """
import os, sys, torch, torch.distributed as dist
from tests.cuts import cut
from tests.stages.test_prune import Net, X, wasteful

def train(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for options in ({}, {"fetch": "a"}, {"feed": "a"}):
        model = Net(wasteful)
        assert cut(model, X, **options)["details"]["no_gradient"] == []
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        for _ in range(3):
            feed = {"feed": {"a": X * rank}} if "feed" in options else {}
            ddp(X + rank, **feed).sum().backward()
            optimizer.step()
        weights = [None, None]
        dist.all_gather_object(weights, model.state_dict())
        torch.testing.assert_close(*weights)
    dist.destroy_process_group()

torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


@pytest.mark.slow
def test_ddp_takes_three_steps_without_looking_for_unused_parameters(tmp_path):
    done = python("-c", DDP, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
