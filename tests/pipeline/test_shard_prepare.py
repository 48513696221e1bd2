"""`prepare(shard=...)`: each rank writes only its own shards, to the bits of one process."""

import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import trainprep
from tests import helpers
from tests.pipeline import shard_cases as cases
from tests.pipeline.shard_cases import IDS, NETS, NORMAL, OTHERS, init, recipe, tensors_of
from trainprep import RecipeError, Stage
from trainprep._run import sharding
from trainprep.core._construct import holding
from trainprep.core._construct.programs import Program
from trainprep.stages._init import regions

HERE = "tests.pipeline.test_shard_prepare"


@contextmanager
def as_rank(rank, world):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        yield init_device_mesh("cpu", (world,))
    finally:
        dist.destroy_process_group()


def sharded(config, rank=1, world=3, **arguments):
    with as_rank(rank, world) as mesh:
        return trainprep.prepare(config, shard=cases.on_mesh(mesh), **arguments)


def assert_holds_its_rows(model, expected, rank=1, world=3):
    got = tensors_of(model)
    assert list(got) == list(expected)
    for name, tensor in got.items():
        wanted = expected[name]
        assert (tensor.dtype, tensor.requires_grad) == (wanted.dtype, wanted.requires_grad), name
        if isinstance(tensor, DTensor):
            rows = -(-len(wanted) // world)
            tensor, wanted = tensor.to_local(), wanted[rank * rows : (rank + 1) * rows]
        assert torch.equal(tensor, wanted), name


def summary(result):
    return "\n".join(helpers.record(result.manifest, "build")["summary"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")
def test_real_ranks_gather_the_weights_of_one_process_on_every_mesh(tmp_path):
    done = helpers.python("-m", "tests.pipeline.shard_cases", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [*NETS, *OTHERS])
def test_a_rank_of_a_larger_world_has_its_rows_of_one_process(name):
    config = (NETS | OTHERS)[name]
    plain = trainprep.prepare(config)
    for rank, world in ((1, 5), (63, 64)):
        result = sharded(config, rank, world)
        assert_holds_its_rows(result.model, tensors_of(plain.model), rank, world)
        assert result.manifest["parameters"] == plain.manifest["parameters"]


def test_one_process_can_play_each_rank_in_turn():
    expected = tensors_of(trainprep.prepare(NETS["init"]).model)
    for rank in range(4):
        assert_holds_its_rows(sharded(NETS["init"], rank, 4).model, expected, rank, 4)


def test_what_init_covers_is_never_drawn_whole(monkeypatch):
    scratch, blocks, draw = [], [], regions.draw_block
    on_scratch = Program.on_scratch
    monkeypatch.setattr(Program, "on_scratch", lambda p, n: scratch.append(n) or on_scratch(p, n))
    monkeypatch.setattr(regions, "draw_block", lambda *args: blocks.append(1) or draw(*args))
    model = {"_target_": "torch.nn.Linear", "in_features": 1024, "out_features": 4096}
    result = sharded(
        recipe(model, {"init": init(all={"scheme": "normal", "type": "linear", "bias": 0})}),
        3,
        8,
    )
    assert (len(blocks), scratch) == (2, [])
    assert summary(result) == "sharded 2 of 2 parameters"


def test_the_summary_names_what_was_drawn_or_held_whole():
    text = summary(sharded(OTHERS["odd, no init"]))
    assert "drawn whole and then cut, one at a time: " in text
    assert "made contiguous, as sharding needs: conv.weight" in text


class Halving(Stage):
    def plan(self, model, context):
        return {}

    def apply(self, model, plan):
        model.up.weight.detach().mul_(0.5)


class Peeking(Halving):
    """It catches the refusal, and would go on with a made-up answer."""

    effect = "attributes"

    def plan(self, model, context):
        try:
            return {"largest": max(model.few.weight.tolist()[0])}
        except Exception:
            return {"largest": 0}


class Converting(Peeking):
    @torch.inference_mode()
    def plan(self, model, context):
        return {"total": model.few.weight.to(torch.float64).sum().item()}


class Widening(Stage):
    """New layers from old weights, by operators that know nothing of pending fills."""

    effect = "structure"

    def plan(self, model, context):
        return {"shift": torch.rand(()).item()}

    @torch.no_grad()
    def apply(self, model, plan):
        old = model.up.weight
        model.wide = nn.Parameter(torch.cat([old, old.flip(0) / old.norm()]) + plan["shift"])
        model.extra = nn.Linear(12, 5)
        model.extra.weight[:2] = old[:2]
        old.mul_(model.norm.weight * 2)


def test_a_structure_stage_of_your_own_computes_with_pending_weights():
    config = recipe("Net", {"init": NORMAL, "own": {"_target_": f"{HERE}.Widening"}})
    result = sharded(config)
    assert_holds_its_rows(result.model, tensors_of(trainprep.prepare(config).model))
    assert summary(result).endswith("whole on every rank until then: extra.weight")


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.sum() > 0 else -y


_ROWS = {"x": {"shape": [2, 4]}}
_BRANCHING = {"_target_": f"{HERE}.Branching", "in_features": 4, "out_features": 4}
_NEEDING = {
    "stages.init.rules.all.scheme": {"init": init(all={"type": "linear", "scheme": "lsuv"})},
    "stages.narrow": {"narrow": {"rules": {"up": {"path": "up", "keep": 0.5}}}},
    "stages.sparsify": {"sparsify": {"rules": {"up": {"path": "up", "amount": 0.5}}}},
    "stages.build.loaded": {"build": {"loaded": "auto"}},
    "stages.own": {"own": {"_target_": f"{HERE}.Halving"}},
}


@pytest.mark.parametrize("mode", ["prep", "plan"])
@pytest.mark.parametrize("key", _NEEDING)
def test_a_stage_that_needs_values_says_so(key, mode):
    with pytest.raises(RecipeError, match="earlier run without sharding") as caught:
        sharded(recipe("Net", _NEEDING[key], inputs=IDS, mode=mode))
    assert caught.value.problems[0].key == key


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (recipe("Net", {"own": {"_target_": f"{HERE}.Peeking"}}), "stages.own: needs the weights'"),
        (recipe(_BRANCHING, {"head": {"out_features": 2}}, inputs=_ROWS), "stages.head: runs a"),
        (recipe("Net", {"verify": {}, "init": NORMAL}, inputs=IDS), "`before: verify`"),
        (recipe({"_target_": "torch.nn.LazyLinear", "out_features": 2}), "model: lazy layers"),
        (recipe("Net", {"own": {"_target_": f"{HERE}.Converting"}}), "stages.own: needs the"),
        (recipe("Threaded"), "model: hands work to another thread"),
    ],
)
def test_any_read_of_the_weights_is_refused_and_runs_no_fill(config, text, monkeypatch):
    sizes, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda p, s: sizes.append(s.nbytes()) or run(p, s))
    with pytest.raises(RecipeError, match=text):
        sharded(config)
    assert sum(sizes) < 1000


def own_generator(layers=8):
    generator, model = torch.Generator(), nn.Sequential()
    for _ in range(layers):
        model.append(nn.Linear(300, 300, bias=False))
        nn.init.normal_(model[-1].weight, generator=generator)
    return model


def test_values_that_cannot_wait_are_reported_and_then_refused(monkeypatch):
    config = recipe({"_target_": f"{HERE}.own_generator"})
    result = sharded(config)
    assert_holds_its_rows(result.model, tensors_of(trainprep.prepare(config).model))
    assert [found["check"] for found in helpers.findings(result.manifest)] == ["held_whole"]
    monkeypatch.setattr(holding, "_MAX_WHOLE", 0)
    with pytest.raises(RecipeError, match="in ways that cannot wait"):
        sharded(config)


def with_copies():
    model = nn.Sequential(nn.Linear(300, 300))
    model.register_buffer("start", model[0].weight.detach().clone())
    model.register_buffer("small", torch.ones(3))
    model.teachers = [nn.Linear(300, 300)]
    return model


def test_large_tensors_that_are_no_parameters_are_reported(monkeypatch):
    config = recipe({"_target_": f"{HERE}.with_copies"})
    result = sharded(config)
    assert summary(result).endswith("as they are no parameters: start, teachers.0.weight")
    assert "held_whole" not in [found["check"] for found in helpers.findings(result.manifest)]
    monkeypatch.setattr(sharding, "_WORTH_A_WARNING_FOR_GOOD", 0)
    found = {each["check"]: each for each in helpers.findings(sharded(config).manifest)}
    assert found["held_whole"]["path"] == "start"


@pytest.mark.parametrize(
    ("key", "mode"), [("model", "prep"), ("model", "plan"), ("stages.replace", "prep")]
)
def test_a_lack_of_address_space_is_explained(key, mode):
    huge = {"_target_": "torch.nn.Linear", "in_features": 1 << 30, "out_features": 1 << 30}
    replacing = {"replace": {"rules": {"few": {"path": "few", "with": huge}}}}
    config = recipe(huge, mode=mode) if key == "model" else recipe("Net", replacing, mode=mode)
    with pytest.raises(RecipeError, match=f"{key}: the system refused address space") as caught:
        sharded(config)
    assert "overcommit_memory" in str(caught.value)


def test_a_handed_in_model_is_sharded_and_its_optimizer_follows():
    model, config = cases.Net(hidden=6), {"stages": {"init": NORMAL}, "seed": 3}
    twin = cases.Net(hidden=6)
    twin.load_state_dict(model.state_dict())
    twin.noise = model.noise
    optimizer = torch.optim.SGD([{"params": model.up.parameters()}, {"params": [model.few.bias]}])
    sharded(config, model=model, optimizer=optimizer)
    assert_holds_its_rows(model, tensors_of(trainprep.prepare(config, twin).model))
    held = [id(each) for group in optimizer.param_groups for each in group["params"]]
    assert held == list(map(id, (model.up.weight, model.up.bias, model.few.bias)))


def test_an_optimizer_with_state_is_refused():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    with pytest.raises(RecipeError, match="optimizer: it has state"):
        sharded({}, model=model, optimizer=optimizer)


def with_scalar():
    model = nn.Linear(3, 3)
    model.temperature = nn.Parameter(torch.rand(()))
    return model


def test_a_parameter_without_axes_gets_our_message_and_its_advice_works():
    config = recipe({"_target_": f"{HERE}.with_scalar"})
    with pytest.raises(RecipeError, match="without axes: temperature"):
        sharded(config)
    with as_rank(1, 3) as mesh:
        result = trainprep.prepare(
            config, shard=lambda m: fully_shard(m, mesh=mesh, ignored_params={m.temperature})
        )
    assert_holds_its_rows(result.model, tensors_of(trainprep.prepare(config).model))


def test_a_tie_that_the_function_splits_is_reported():
    with as_rank(1, 3) as mesh:
        result = trainprep.prepare(NETS["init"], shard=lambda m: fully_shard(m.head, mesh=mesh))
    assert [(f["check"], f["path"]) for f in helpers.findings(result.manifest)] == [
        ("untied", "embed.weight")
    ]
    assert_holds_its_rows(result.model, tensors_of(trainprep.prepare(NETS["init"]).model))


def test_a_tie_that_the_function_makes_is_refused():
    def shard(model):
        model.down.bias = model.norm.bias

    with pytest.raises(RecipeError, match=r"shard: sharding has tied norm\.bias.* down\.bias"):
        trainprep.prepare(NETS["no init"], shard=shard)


def test_buffers_survive_a_function_that_calls_to_empty():
    def shard(model):
        cases.on_mesh(mesh)(model)
        model.to_empty(device="cpu").noise.fill_(9)

    with as_rank(1, 3) as mesh:
        result = trainprep.prepare(NETS["init"], shard=shard)
    assert_holds_its_rows(result.model, tensors_of(trainprep.prepare(NETS["init"]).model))


def test_a_function_that_shards_nothing_is_reported():
    result = trainprep.prepare(NETS["init"], shard=lambda model: None)
    assert [found["check"] for found in helpers.findings(result.manifest)] == ["not_sharded"]
    assert_holds_its_rows(result.model, tensors_of(trainprep.prepare(NETS["init"]).model))
    assert result.model.head.weight is result.model.embed.weight


def test_a_shortened_llama_with_a_head_needs_no_values():
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 3}
    llama = {"_target_": "transformers.LlamaConfig", "num_attention_heads": 2, **sizes}
    stages = {
        "prune": {"remove": {"path": "layers.*", "count": 1, "by": "even"}},
        "head": {"out_features": 2},
    }
    model = {"_target_": "transformers.LlamaModel", "config": llama}
    config = recipe(model, stages, inputs={"input_ids": IDS["ids"]})
    assert_holds_its_rows(sharded(config).model, tensors_of(trainprep.prepare(config).model))
    stages["prune"]["remove"]["by"] = "influence"
    with pytest.raises(RecipeError, match=r"stages\.prune\.remove\.by: `influence` measures"):
        sharded(config)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["structure", "no init"])
def test_shards_on_a_gpu_have_the_values_of_the_cpu(name):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shard = cases.on_mesh(init_device_mesh("cuda", (1,)))
        model = trainprep.prepare(NETS[name], shard=shard).model
        expected = tensors_of(trainprep.prepare(NETS[name]).model.cuda())
        cases.assert_gathers_to(model, expected)
        model(torch.arange(6, device="cuda").view(2, 3)).sum().backward()
    finally:
        dist.destroy_process_group()
