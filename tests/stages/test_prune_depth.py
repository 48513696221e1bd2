"""`remove` on any block: the choice, the renumbering, and what follows it."""

import copy
import json
import sys
import weakref
from collections import OrderedDict

import pytest
import torch
import yaml
from torch import nn

import trainprep
from tests.cuts import cut, pickled
from tests.helpers import command, python
from tests.helpers import record as record_of
from tests.pipeline.test_storage import language_model, run
from tests.stages.test_prune import Net
from tests.zoo import ZOO
from trainprep.stages._prune.plan import Removal
from trainprep.stages._prune.removal import remove

X = torch.randn(4, 5, 8, generator=torch.Generator().manual_seed(0))
GAINS = (1.0, 0.01, 2.0, 0.05, 0.15, 3.0)


class Block(nn.Module):
    def __init__(self, layer_idx, gain=1.0, act=None, residual=True):
        super().__init__()
        self.layer_idx, self.gain, self.residual = layer_idx, gain, residual
        self.linear, self.act = nn.Linear(8, 8), act or nn.Tanh()

    def forward(self, x):
        branch = self.gain * self.act(self.linear(x))
        return x + branch if self.residual else branch


class Tower(nn.Module):
    def __init__(self, step=lambda model, index, block, x: block(x), **options):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.n_layers = step, len(GAINS)
        self.blocks = nn.ModuleList(Block(i, gain, **options) for i, gain in enumerate(GAINS))

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = self.step(self, index, block, x)
        return x


def without(model, *gone):
    x = X
    for index, block in enumerate(model.blocks):
        x = x if index in gone else model.step(model, index, block, x)
    return x


def removed(record):
    return [int(b["path"].rpartition(".")[2]) for b in record["details"]["blocks"] if not b["kept"]]


def checks(record):
    return [found["check"] for found in record["findings"]]


@pytest.mark.parametrize(
    ("rule", "gone"),
    [
        ({"count": 2}, [1, 3]),
        ({"count": 0.5, "by": "influence"}, [1, 3, 4]),
        ({"count": 2, "by": "span"}, [3, 4]),
        ({"count": 2, "by": "even"}, [1, 4]),
        ({"count": 2, "by": "last"}, [4, 5]),
        ({"count": 1, "exclude": "blocks.1"}, [3]),
        ({"count": 0}, []),
        ({"path": ["blocks.0", "blocks.2"], "count": 1.0}, [0, 2]),
    ],
)
def test_which_blocks_go(rule, gone):
    expected = without(model := Tower(), *gone)
    record = cut(model, X, remove={"path": "blocks.*"} | rule)
    assert removed(record) == gone and not record["findings"]
    assert torch.equal(model(X), expected)
    assert [block.layer_idx for block in model.blocks] == list(range(model.n_layers))


def test_influence_is_one_minus_the_cosine_of_a_blocks_own_input_and_output():
    model, x, expected = Tower().double(), X.double(), []
    for block in model.blocks:
        expected.append(1 - torch.cosine_similarity(x, x := block(x), dim=-1).mean().item())
    record = cut(model, X, remove={"type": "Block", "count": 1})
    assert [b["influence"] for b in record["details"]["blocks"]] == pytest.approx(expected)


def test_a_block_whose_residual_is_added_outside_it():
    inside = cut(Tower(), X, remove={"path": "blocks.*", "count": 2})
    model = Tower(lambda m, i, block, x: x + block(x), residual=False)
    outside = cut(model, X, remove={"path": "blocks.*", "count": 2})
    assert outside["details"]["blocks"] == inside["details"]["blocks"] and not outside["findings"]


class Batches:
    """It notes the most batches that were alive at once."""

    drawn = most = 0

    def __iter__(self):
        alive = weakref.WeakSet()
        for index in range(50):
            alive.add(x := X * (index + 1))
            Batches.drawn, Batches.most = index + 1, max(Batches.most, len(alive))
            yield {"x": x}


@pytest.mark.parametrize("where", ["stage", "rule"])
def test_influence_is_summed_over_the_batches_one_at_a_time(where):
    rule, found = {"path": "blocks.*", "count": 1}, []
    prune = (
        {"remove": rule, "batches": 12} if where == "stage" else {"remove": rule | {"batches": 12}}
    )
    recipe = {"data": {"_target_": f"{__name__}.Batches"}, "stages": {"prune": prune}}
    found.append(trainprep.prepare(recipe, Tower()).manifest["stages"][-1])
    found.append(cut(Tower(), torch.cat([X * (index + 1) for index in range(12)]), remove=rule))
    summed, at_once = ([b["influence"] for b in r["details"]["blocks"]] for r in found)
    assert summed == pytest.approx(at_once, rel=1e-4) and Batches.most < 6


@pytest.mark.parametrize(("name", "side"), [("gpt2", "left"), ("llama", "right")])
def test_padding_does_not_change_the_influence(name, side):
    model, ids = ZOO[name].make(), ZOO[name].batch()["input_ids"]
    pad = (9, 0) if side == "left" else (0, 9)
    padded = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    padded = {key: nn.functional.pad(value, pad) for key, value in padded.items()}
    rule = {"path": ["**.h.*", "**.layers.*"][name == "llama"], "count": 1}
    one, other = (
        [b["influence"] for b in cut(copy.deepcopy(model), batch, remove=rule)["details"]["blocks"]]
        for batch in ({"input_ids": ids}, padded)
    )
    assert one == pytest.approx(other, rel=1e-4)


@pytest.mark.parametrize(
    ("rule", "inputs", "message"),
    [
        ({}, X, "all 6 blocks.*\n.*`count: 5`"),
        ({"count": 6}, X, "(?s)remove.count: asks for 6 of 6.*`count: 5`"),
        ({"count": 1.0}, X, "`count: 5`"),
        ({"count": 0.01}, X, "`count: 1`"),
        ({"count": 2.5}, X, "Try 2"),
        ({"count": -1}, X, "no number of blocks"),
        ({"count": True}, X, "no number of blocks"),
        ({"count": 4, "by": "span", "exclude": "blocks.2"}, X, "`count: 3`"),
        ({"by": "even"}, X, "no `count`"),
        ({"count": 1, "by": "influense"}, X, "Did you mean 'influence'"),
        ({"count": 1}, None, "(?s)needs a batch.*`by: even`"),
        ({"count": 1}, X * torch.nan, "no finite output"),
    ],
)
def test_an_impossible_request_names_the_nearest_that_works(rule, inputs, message):
    expected = (model := Tower())(X)
    with pytest.raises(trainprep.RecipeError, match=message):
        cut(model, inputs, remove={"path": "blocks.*"} | rule)
    assert torch.equal(model(X), expected) and model.n_layers == 6


def test_a_block_that_changes_the_shape_stays():
    model, batch = ZOO["resnet18"].make(), ZOO["resnet18"].batch()
    told = r"(?s)layer2.0 changes the shape, from \[\d+, 64.*run with `remove: \['layer2.1'\]`"
    with pytest.raises(trainprep.RecipeError, match=told):
        cut(model, batch, remove="layer2.0")
    cut(model, batch, remove={"type": "BasicBlock", "count": 4})
    stages = model.layer1, model.layer2, model.layer3, model.layer4
    assert [len(stage) for stage in stages] == [1] * 4 and model.layer4[0].downsample


def test_a_layer_of_another_kind_is_not_offered_in_a_blocks_place():
    model = nn.Sequential(nn.ReLU(), nn.Linear(8, 4), nn.Linear(4, 2))
    with pytest.raises(trainprep.RecipeError, match="no longer runs") as caught:
        cut(model, X, remove=1)
    assert "It does run" not in str(caught.value)


def test_blocks_that_share_a_layer():
    expected = without(model := Tower(act=(act := nn.PReLU())), 0, 3)
    record = cut(model, X, remove=["blocks.0", "blocks.3"])
    assert torch.equal(model(X), expected) and all(block.act is act for block in model.blocks)
    assert record["details"]["parameters"] == {"before": 6 * 72 + 1, "after": 4 * 72 + 1}
    model = nn.Sequential(nn.Linear(8, 8), act, nn.Linear(8, 8), act)
    cut(model, X, remove=1)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear, nn.PReLU]


def test_named_entries_keep_their_names_and_nested_ones_are_renumbered():
    inner = nn.Sequential(*map(Block, range(3)))
    outer = nn.Sequential(Block(0), inner)
    model = nn.Sequential(OrderedDict(a=Block(0), b=Block(1), c=outer))
    full, last = copy.deepcopy(model.state_dict()), inner[2]
    record = cut(model, X, remove=["a", "c.0", "c.1.1"])
    assert record["details"]["renames"]["c.1.2"] == "c.0.1" and model.c[0][1] is last
    nn.init.zeros_(last.linear.bias)
    model.load_state_dict(full)
    assert torch.equal(last.linear.bias, full["c.1.2.linear.bias"])


def test_a_list_that_the_forward_indexes_follows():
    model = Tower(lambda m, index, block, x: block(x) if m.on[index] else x)
    model.on, model.mean = [True, True, True, False, True, True], (0.5,) * 3
    expected = without(model, 1)
    assert not cut(model, X, remove="blocks.1")["findings"] and torch.equal(model(X), expected)


def test_a_forward_that_depends_on_a_blocks_place_is_reported():
    model = Tower(lambda m, index, block, x: block(x) if index % 2 else x)
    assert checks(cut(model, X, remove="blocks.1")) == ["renumbered"]
    model = Tower(lambda m, index, block, x: block(x) if block.layer_idx % 2 else x)
    expected = without(model, 1)
    assert checks(cut(model, X, remove="blocks.1")) == ["renumbered"]
    assert torch.equal(model(X), expected)


def test_the_run_says_when_the_blocks_that_stay_are_not_checked():
    assert "takes a batch" in cut(Tower(), None, remove="blocks.1")["unknown"]
    squashed = Tower(lambda m, index, block, x: block(x).tanh())
    record = cut(squashed, X, remove="blocks.1")
    assert "stay in blocks compute as before" in record["unknown"] and not record["findings"]
    assert "stay in" not in cut(Tower(), X, remove="blocks.1").get("unknown", "")


@pytest.mark.parametrize(
    ("norms", "expected"),
    [([], ["renumbered"]), (["norms.2"], ["renumbered"] * 2), (["norms.1"], [])],
)
def test_a_list_that_runs_in_step_with_the_blocks(norms, expected):
    model = Tower(lambda m, index, block, x: m.drops[index](m.norms[index](block(x))))
    model.norms, model.drops, model.spare = (
        nn.ModuleList(layer(size) for _ in GAINS)
        for layer, size in ((nn.LayerNorm, 8), (nn.Dropout, 0.1), (nn.LayerNorm, 8))
    )
    record = cut(model, X, remove=["blocks.1", *norms])
    assert checks(record) == expected
    assert not expected or "Remove norms.1 with" in record["findings"][0]["message"]


@pytest.mark.parametrize("inputs", [X, None])
def test_all_heads_may_go_but_not_all_blocks_of_a_mixed_trunk(inputs):
    model = Net(
        lambda m, x: [y := m.body(x), *(head(y) for head in m.heads)],
        body=nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)),
        heads=nn.ModuleList(nn.Linear(8, 2) for _ in range(2)),
    )
    cut(model, inputs, remove="heads.*")
    assert len(model(X)) == 1
    (model := Tower()).blocks[1] = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(trainprep.RecipeError, match="all 6 blocks"):
        cut(model, inputs, remove="blocks.*")


def test_a_stored_plan_that_takes_all_blocks_is_replayed():
    """Release 0.1.0 made such plans."""
    counts = [{"module": "", "attribute": "n_layers", "old": 6, "new": 0}]
    remove(model := Tower(), Removal(entries={"blocks": list("012345")}, counts=counts))
    assert torch.equal(model(X), X) and model.n_layers == 0
    assert not any(model.load_state_dict(Tower().state_dict()))


@pytest.mark.parametrize("copy_of", [lambda model: model, copy.deepcopy])
def test_full_and_shortened_checkpoints_both_load(copy_of):
    states = [copy.deepcopy((model := Tower()).state_dict())]
    for path in ("blocks.1", "blocks.2"):
        cut(model, None, remove=path)
        states.append(copy.deepcopy(model.state_dict()))
    model = copy_of(model)
    for state in states:
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        model.load_state_dict(state)
        assert torch.equal(model(X), without(Tower(), 1, 3))


def built_from(state, model, folder):
    torch.save(state, folder / "weights.pt")
    recipe = {"stages": {"build": {"weights": str(folder / "weights.pt")}}}
    return trainprep.prepare(recipe, model).manifest["stages"][0]["findings"]


def test_build_renumbers_a_full_file_also_for_layers_added_after_the_removal(tmp_path):
    cut(model := Tower(), None, remove="blocks.1")
    for block in model.blocks:
        block.adapter = nn.Linear(1, 1, bias=False)
    state = {f"blocks.{i}.adapter.weight": torch.full((1, 1), float(i)) for i in range(6)}
    for extra, expected in (({}, ["missing_keys"]), (Tower().state_dict(), [])):
        assert [found["check"] for found in built_from(state | extra, model, tmp_path)] == expected
        assert [block.adapter.weight.item() for block in model.blocks] == [0, 2, 3, 4, 5]


def test_build_cautions_a_model_that_has_forgotten_which_blocks_it_lost(tmp_path):
    full = (model := nn.Sequential(nn.Sequential(*map(Block, range(3))))).state_dict()
    cut(model, None, remove="0.1")
    (found,) = built_from(full, pickled(model), tmp_path)
    assert "more entries in '0'" in found["message"] and "the wrong ones" in found["message"]
    (found,) = built_from(model.state_dict() | {"0.1.extra": X}, model, tmp_path)
    assert "more entries" not in found["message"]


def test_later_stages_loaded_marks_and_the_optimizer_follow(tmp_path):
    model = Tower()
    blocks, optimizer = list(model.blocks), torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    torch.save({"blocks.2.linear.weight": torch.ones(8, 8)}, tmp_path / "one.pt")
    stages = {
        "build": {"weights": str(tmp_path / "one.pt")},
        "prune": {"remove": "blocks.1"},
        "init": {"rules": {"all": {"type": "linear", "param": "weight", "scheme": "zeros"}}},
        "setattr": {"rules": {"one": {"path": "blocks.2", "set": {"requires_grad": False}}}},
    }
    record = trainprep.prepare({"stages": stages}, model, X, optimizer).manifest["stages"][1]
    assert record["details"]["renames"] == {f"blocks.{i}": f"blocks.{i - 1}" for i in range(2, 6)}
    assert [bool(block.linear.weight.any()) for block in model.blocks] == [0, 1, 0, 0, 0]
    assert not blocks[3].linear.weight.requires_grad
    assert set(optimizer.param_groups[0]["params"]) == set(optimizer.state) == {*model.parameters()}


def test_a_cut_before_or_after_follows():
    expected = without(Tower(), 1, 4, 5)
    record = cut(model := Tower(), X, remove="blocks.1", fetch="blocks.2")
    assert torch.equal(model(X), expected)
    assert record["details"]["parameters"] == {"before": 6 * 72, "after": 3 * 72}
    cut(model := Tower(), X, fetch="blocks.3")
    cut(model, X, remove="blocks.1")
    assert torch.equal(model(X), expected)
    with pytest.raises(trainprep.RecipeError, match="a cut fetches or feeds"):
        cut(model, X, remove="blocks.2")
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize("by", ["influence", "span", "even"])
def test_a_plan_has_the_sizes_of_the_real_run(by):
    rule = {"path": "**.layers.*" if by == "influence" else "blocks.*", "count": 1, "by": by}
    recipe = language_model("llama", prune={"remove": rule})
    if by != "influence":
        recipe |= {"model": {"_target_": f"{__name__}.Tower"}, "inputs": {"x": {"shape": [4, 8]}}}
    planned, real = (
        trainprep.prepare(recipe | {"mode": mode}).manifest["stages"][1]
        for mode in ("plan", "prep")
    )
    assert planned["details"]["parameters"] == real["details"]["parameters"]
    assert ("which blocks go" in planned.get("unknown", "")) == (by != "even")
    assert not planned["findings"]


FIT = {
    "defaults": [{"model": "llama_tiny"}, {"data": "tokens"}, {"task": "causal_lm"}],
    "seed": 0,
    "data": {"samples": 40, "length": 8},
    "stages": {"prune": {"remove": {"path": "model.layers.[0-2]", "count": 1}}},
}


@pytest.mark.slow
def test_load_and_a_resume_repeat_the_stored_choice(tmp_path):
    fit = ("mode=fit", "optimizer=adamw", "save.format=pretrained")
    first = run(tmp_path, FIT, *fit, "+trainer.max_epochs=1")
    model, ids = trainprep.load(first, trust=True).eval(), torch.arange(8)[None]
    exported = type(model).from_pretrained(first / "pretrained")
    assert len(model.model.layers) == 3 and torch.equal(exported(ids).logits, model(ids).logits)
    (tmp_path / "next").mkdir()
    checkpoint = next(first.rglob("last.ckpt"))
    second = run(tmp_path / "next", FIT, *fit, "+trainer.max_epochs=2", f"ckpt_path={checkpoint}")
    one, other = (json.loads((folder / "manifest.json").read_text()) for folder in (first, second))
    assert other["training"]["steps"] == 2 * one["training"]["steps"]
    assert record_of(other, "prune")["plan"] == record_of(one, "prune")["plan"]


@pytest.mark.slow
def test_a_sweep_over_the_count(tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(FIT))
    overrides = ("stages.prune.remove.count=0,1,0.6", "hydra.sweep.dir=sweep")
    done = command("recipe.yaml", "-m", *overrides, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    models = (trainprep.load(tmp_path / "sweep" / str(job), trust=True) for job in range(3))
    assert [model.config.num_hidden_layers for model in models] == [4, 3, 2]


@pytest.mark.slow
def test_ranks_whose_data_would_choose_differently_remove_the_same_block(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = python("-m", "tests.stages.depth_ddp_script", cwd=tmp_path, env=loopback, timeout=120)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-4000:]
