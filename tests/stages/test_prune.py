"""Fetches, dead weight, `keep` and `unseen`, on models small enough to reason about."""

import copy
import dataclasses
import gc
import json
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprep
from tests.cuts import assert_close, awake, cut, hooked, judge, pickled
from tests.zoo import ZOO
from trainprep._recipe import load_recipe
from trainprep._run.runner import Run
from trainprep.core._cut import CutError, is_placeholder, needs_runtime

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """A model whose forward is `fn(self, x)`, with a Linear under each of `names`."""

    def __init__(self, fn, names="abc", **members):
        super().__init__()
        self.fn = fn
        for name in names:
            self.add_module(name, nn.Linear(8, 8))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.fn(self, x)


def chain(m, x):
    return m.c(m.b(m.a(x)))


def owners(model):
    return sorted({name.rpartition(".")[0] or name for name, _ in model.named_parameters()})


def warned(record):
    return {found["check"]: found for found in record["findings"]}


def test_a_fetch_returns_the_value_and_the_rest_leaves_the_model():
    model = Net(chain)
    expected = model.b(model.a(X))
    record = cut(model, X, fetch="b")
    assert torch.equal(model(X), expected)
    assert list(model.state_dict()) == ["a.weight", "a.bias", "b.weight", "b.bias"]
    assert [(c["path"], c["rule"]) for c in record["changes"]] == [
        ("c.weight", "fetch"),
        ("c.bias", "fetch"),
    ]
    assert is_placeholder(model.c.weight) and model.c.weight.shape == (8, 8)
    assert type(model) is Net and needs_runtime(model)


def test_the_manifest_counts_what_went():
    details = cut(Net(chain), X, fetch="a")["details"]
    assert details["parameters"] == {"before": 3 * 72, "after": 72}
    assert details["bytes"] == {"before": 12 * 72, "after": 4 * 72}
    assert details["flops"] == {"before": 3 * 2 * 6 * 64, "after": 2 * 6 * 64}
    json.dumps(details, allow_nan=False)


@pytest.mark.parametrize(
    ("fetch", "keys"),
    [(["b", "a"], ["b", "a"]), (["a"], ["a"]), ({"late": "b", "same": "b"}, ["late", "same"])],
)
def test_lists_and_aliases_give_a_dict_in_written_order(fetch, keys):
    model = Net(chain)
    cut(model, X, fetch=fetch)
    assert list(model(X)) == keys


def test_a_fetch_is_a_copy_as_produced():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh())
    expected = model[0](X)
    cut(model, X, fetch=[0, 2])
    assert torch.equal(model(X)["0"], expected) and expected.min() < 0


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    rest: dict


def test_structured_values_come_back_as_the_module_returned_them():
    def outer(m, x):
        pair = m.inner(x)
        return m.a(pair.left.zero_() + pair.rest["right"][0].zero_())

    inner = Net(lambda m, x: Pair(m.a(x), {"right": (m.b(x), None)}), "ab")
    model, expected = Net(outer, "a", inner=inner), inner(X)
    cut(model, X, fetch=["inner", "a"])
    got = model(X)["inner"]
    assert type(got) is Pair and got.rest["right"][1] is None
    assert_close([got.left, got.rest], [expected.left, expected.rest])


def test_a_reused_module_needs_its_call_number():
    model = Net(lambda m, x: m.c(m.a(m.b(m.a(x)))))
    with pytest.raises(trainprep.RecipeError, match=r"called 2 times(.|\n)*a:0, a:1"):
        cut(model, X, fetch="a")
    with pytest.raises(trainprep.RecipeError, match="'a:2' does not exist"):
        cut(model, X, fetch="a:2")
    assert owners(judge(model, [{"x": X}], "a:0")[0]) == ["a"]
    assert owners(judge(model, [{"x": X}], ["a:1", "a:0"])[0]) == ["a", "b"]


def test_any_alias_names_a_shared_module():
    model = Net(chain)
    model.twin = model.b
    cut(model, X, fetch="twin")
    assert "twin.weight" in model.state_dict() and "c.weight" not in model.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fetch": "lyers.1"}, r"fetch: Net has no layer 'lyers.1'.\n  Did you mean 'layers.1'"),
        ({"fetch": {"h": "a.weight"}}, r"fetch.h: 'a.weight' is a tensor(.|\n)*mean 'a'"),
        ({"fetch": "layers"}, r"its parts are. Did you mean 'layers.1'"),
        ({"fetch": "b"}, r"'b' never returned a value"),
        ({"fetch": "layers.*"}, r"is a pattern"),
        ({"fetch": "a:x"}, r"names no call"),
        ({"fetch": 1.1}, r"Quote the path"),
        ({"fetch": []}, r"fetch: is empty"),
        ({"fetch": ["a", "a"]}, r"lists 'a' twice"),
        ({"feed_only": True}, r"no `feed`"),
        ({"unseen": "dorp"}, r"Did you mean 'drop'"),
        ({"keep": "nothing"}, r"keep.path: 'nothing' matches no layer"),
        ({"feed": "layers.1", "fetch": "a"}, r"no fetch depends on 'layers.1'"),
        ({"fetch": "x", "feed": "y"}, r"fetch: (.|\n)*feed: "),
    ],
)
def test_mistakes_are_named_and_change_nothing(options, message):
    layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    model = Net(lambda m, x: m.layers[1](m.layers[0](m.a(x))), "ab", layers=layers)
    with pytest.raises(trainprep.RecipeError, match=message):
        cut(model, X, **options)
    assert len(model.state_dict()) == 8 and not needs_runtime(model)


def test_a_cut_needs_an_example_that_runs_in_both_modes():
    with pytest.raises(trainprep.RecipeError, match="needs an example batch"):
        cut(Net(chain), None, fetch="a")
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
    with pytest.raises(trainprep.RecipeError, match="in train mode"):
        cut(model, X[:1], fetch=2)
    cut(model, X[:1], fetch=0)
    assert owners(model) == ["0"]


def test_planning_leaves_no_trace():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    model[2].eval()
    before, random_state = copy.deepcopy(model[:2].state_dict()), torch.get_rng_state()
    cut(model, X, fetch=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, True, False, True]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not model[0]._forward_hooks and not model[0]._forward_pre_hooks


def drop_path(m, x):
    h = m.a(x)
    if m.training:
        mask = h.new_empty(len(h), 1).bernoulli_(0.5)
        mask.div_(m.b.bias.detach().abs().sum())
        h = h * mask
    return m.c(h)


def test_in_place_statements_are_not_dead_code():
    model, record = judge(Net(drop_path), [{"x": X}], "c")
    assert record["changes"] == []
    assert record["details"]["no_gradient"] == ["b.weight", "b.bias"]
    assert owners(model) == ["a", "b", "c"]


def dropping(m, x):
    return m.c(m.b(F.dropout(m.a(x), m.rate, m.training)))


def test_modes_and_attributes_are_not_frozen_in():
    original = Net(dropping, rate=0.5)
    model = copy.deepcopy(original)
    cut(model, X, fetch="b")
    for each in (model, pickled(model)):
        assert not torch.equal(each.train()(X), each(X))
        assert torch.equal(each.eval()(X), original.b(original.a(X)))
        each.rate = 0.0
        assert torch.equal(each.train()(X), original.b(original.a(X)))


@pytest.mark.parametrize("read", ["item", "tolist", "numpy", "nonzero", "branch"])
def test_values_that_python_reads_are_kept(read):
    def forward(m, x):
        gate = m.a(x).sum().detach()
        scale = {
            "item": lambda: gate.item(),
            "tolist": lambda: gate.tolist(),
            "numpy": lambda: float(gate.numpy()),
            "nonzero": lambda: len(gate.expand(3).nonzero()),
            "branch": lambda: 2 if gate > 0 else 3,
        }[read]()
        return m.c(m.b(x * scale))

    model, record = judge(Net(forward), [{"x": X}, {"x": -3 * X[:4]}], "b")
    assert owners(model) == ["a", "b"]
    assert "find_unused_parameters" in warned(record)["no_gradient"]["message"]
    assert model.a.weight.requires_grad


def test_a_mismatch_fails_and_leaves_the_model_untouched():
    def forward(m, x):  # no recorder can see that this depends on the parameters' number
        return m.b(m.a(x) * len(m.c._parameters)), m.c(x)

    model = Net(forward)
    attributes = {name: set(vars(module)) for name, module in model.named_modules()}
    with pytest.raises(trainprep.CheckFailed, match="does not agree") as caught:
        cut(model, X, fetch="b")
    assert caught.value.manifest["stages"][-1]["findings"][0]["check"] == "mismatch"
    assert {name: set(vars(module)) for name, module in model.named_modules()} == attributes
    assert owners(model) == ["a", "b", "c"] and len(model(X)) == 2


def test_a_mismatch_in_tiny_values_and_in_one_mode_counts():
    def forward(m, x):
        return m.b(x) * 1e-20 * (len(m.c._parameters) + 1 if m.training else 1), m.c(x) * 0

    with pytest.raises(trainprep.CheckFailed, match="in train mode"):
        cut(Net(lambda m, x: forward(m, x)[0], "bc"), X)


def wasteful(m, x):
    h = m.a(x)
    m.c(h)
    return m.b(h)


def test_without_a_fetch_only_dead_weight_goes():
    model, record = judge(Net(wasteful), [{"x": X}], None)
    assert owners(model) == ["a", "b"] and not record["findings"]
    assert {change["rule"] for change in record["changes"]} == {"unused"}


def test_a_cut_that_drops_nothing_leaves_a_plain_model():
    model = Net(chain)
    assert cut(model, X)["changes"] == []
    assert not needs_runtime(model) and "forward" not in vars(model)


def test_keep_makes_a_module_stay_and_run_also_after_the_fetch():
    def forward(m, x):
        h = m.a(x)
        m.stats(m.b(h))
        return m.c(h)

    original = Net(forward, stats=nn.BatchNorm1d(8))
    model = copy.deepcopy(original)
    record = cut(model, X, fetch="a", keep="stats")
    assert owners(model) == ["a", "b", "stats"]
    assert torch.equal(model(X), original.a(X))
    original(X)
    assert torch.equal(model.stats.running_mean, original.stats.running_mean)
    assert "stats.weight" in record["details"]["no_gradient"]


def routed(m, x):
    h = m.experts[0 if len(x) > 2 else 1](m.a(x))
    return m.c(m.tail(m.b(h)))


def router():
    tail = Net(lambda m, x: m.a(x), "ab")
    return Net(routed, experts=nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]), tail=tail)


def test_a_branch_that_never_ran_stays_unless_its_part_goes():
    model, record = judge(router(), [{"x": X}, {"x": X[:2]}], "b")
    assert owners(model) == ["a", "b", "experts.0", "experts.1"]
    assert warned(record)["unseen"]["paths"] == ["experts.1"]
    assert trainprep.select(model, path="experts.1")


def test_a_dropped_branch_raises_when_it_is_taken():
    model = router()
    record = cut(model, X, fetch="b", unseen="drop")
    assert owners(model) == ["a", "b", "experts.0"] and not record["findings"]
    with pytest.raises(CutError, match=r"needs the values of 'experts.1.\w+', which the cut"):
        model(X[:2])


def test_a_value_of_one_mode_only():
    def forward(m, x):
        h = m.a(x)
        return (m.b(h), m.c(h)) if m.training else m.c(h)

    model = Net(forward)
    assert "only in train mode" in warned(cut(model, X, fetch=["b", "c"]))["one_mode"]["message"]
    assert list(model.train()(X)) == ["b", "c"] and list(model.eval()(X)) == ["c"]
    cut(model := Net(forward), X, fetch="b")
    with pytest.raises(CutError, match="in eval mode"):
        model.eval()(X)


@pytest.mark.parametrize("rebind", [False, True])
def test_what_updates_a_kept_buffer_is_kept(rebind):
    def forward(m, x):
        out = m.b(x - m.centre)
        update = m.a(x).detach().mean(0)
        if m.training and rebind:
            m.centre = 0.9 * m.centre + update
        elif m.training:
            m.centre.mul_(0.9).add_(update)
        m.c(x)
        return out

    original = Net(forward, centre=nn.Buffer(torch.zeros(8)))
    model, early = copy.deepcopy(original), copy.deepcopy(original)
    cut(model, X)
    assert owners(model) == ["a", "b"]
    assert all(torch.equal(model(X), original(X)) for _ in range(3))
    assert warned(cut(early, X, fetch="b"))["late_update"]["paths"] == ["centre"]


def test_a_tie_keeps_all_its_names_or_none():
    for fetch, names in (("a", ["a.weight", "b.weight", "c.weight"]), ("d", [])):
        model = Net(lambda m, x: chain(m, m.d(x)), "dabc")
        model.b.weight = model.c.weight = model.a.weight
        cut(model, X, fetch=fetch)
        assert [key for key in model.state_dict() if key[2:] == "weight" and key[0] != "d"] == names
        assert model.a.weight is model.c.weight


def test_weights_that_share_a_storage_are_told_apart():
    model, flat = Net(chain), torch.from_numpy(torch.randn(3, 2100, 2100).numpy())
    for layer, block in zip((model.a, model.b, model.c), flat, strict=True):
        layer.weight, layer.bias = nn.Parameter(block), None
    model.fn = lambda m, x: (m.c(x), m.b(m.a(x)))[1]
    cut(model, torch.randn(2, 2100))
    assert owners(model) == ["a", "b"]


def test_a_full_checkpoint_loads_and_only_the_pruned_keys_are_ignored():
    original = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8))
    model = copy.deepcopy(original)
    cut(model, X, fetch=0)
    nn.init.ones_(original[0].weight)
    state = dict(original.state_dict())
    for each in (model, pickled(model), copy.deepcopy(model)):
        assert not any(each.load_state_dict(state))
        assert not any(each.load_state_dict(dict(each.state_dict())))
    assert model[0].weight.eq(1).all() and len(state) == 9
    nn.ModuleDict({"net": model}).load_state_dict({f"net.{k}": v for k, v in state.items()})
    keys = model.load_state_dict({"1.typo": X, "1.bias": X, "0.weight": state["0.weight"]}, False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["0.bias"], ["1.typo"])


def test_an_optimizer_loses_the_dropped_parameters_and_their_memory_is_freed():
    model = Net(chain)
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    moment = optimizer.state[model.a.weight]["exp_avg"]
    dropped = weakref.ref(model.c.weight.untyped_storage())
    gc.disable()
    try:
        cut(model, X, optimizer, fetch="b")
        assert dropped() is None
    finally:
        gc.enable()
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert len(optimizer.state) == 4 and optimizer.state[model.a.weight]["exp_avg"] is moment


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_reparametrized_layers_go_whole(wrap):
    model = Net(chain).eval()
    wrap(model.a), wrap(model.c)
    state = model.state_dict()
    cut(model, X, feed="a", fetch="b")
    assert list(model.state_dict()) == ["b.weight", "b.bias"]
    assert torch.equal(model.train()(X, feed={"a": X}), model.b(X))
    model.load_state_dict(state)
    model.load_state_dict(dict(model.state_dict()))


def test_lazy_layers_stay_lazy_or_go():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(5))
    record = cut(model, X, fetch=1)
    assert record["changes"][0]["shape"] == [5, 4]
    assert model(X).shape == (6, 4) and owners(model) == ["0", "1"]


def test_a_forward_that_differentiates():
    def forces(m, x):
        x = x.detach().requires_grad_()
        m.c(x)
        return m.b(torch.autograd.grad(m.a(x).tanh().sum(), x, create_graph=True)[0])

    original = Net(forces)
    model = copy.deepcopy(original)
    cut(model, X, fetch="b")
    assert owners(model) == ["a", "b"] and torch.equal(model(X), original(X))


def test_selectors_ignore_what_was_dropped():
    model = nn.Sequential(nn.Linear(8, 8), nn.Flatten(), nn.ReLU(), nn.Tanh(), nn.Linear(8, 8))
    cut(model, X, fetch=2)
    assert [node.path for node in trainprep.select(model)] == ["", "0", "1", "2"]
    with pytest.raises(trainprep.RecipeError, match="the cut 'prune' dropped"):
        trainprep.select(model, type="Tanh")
    with pytest.raises(trainprep.RecipeError, match="the cut 'prune' dropped"):
        cut(model, X, fetch=4)


def test_layers_that_are_only_read_stay_selectable():
    entry = ZOO["transformer_encoder"]
    model = entry.make()
    cut(model, entry.batch(), fetch="layers.0.linear1")
    paths = [node.path for node in trainprep.select(model, type="linear")]
    assert paths == ["layers.0.self_attn.out_proj", "layers.0.linear1"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("feed", [None, "layers.0"])
def test_torchs_fused_encoder_does_not_get_around_the_cut(mode, feed):
    entry = ZOO["transformer_encoder"]
    original, batch = awake(entry.make()).eval(), entry.batch(1)
    model = copy.deepcopy(original)
    cut(model, entry.batch(), fetch="layers.1.linear1", feed=feed)
    fed, expected = hooked(original, batch, ["layers.0", "layers.1.linear1"])
    with mode():
        assert_close(model(**batch, **({"feed": {feed: fed}} if feed else {})), expected)


def test_experts_after_the_fetch_go_with_those_that_ran():
    record = cut(model := router(), X, fetch="a")
    assert owners(model) == ["a"] and not record["findings"]


def test_dead_code_may_write_into_a_value_that_has_been_used():
    def forward(m, x):
        h = m.a(x)
        out = m.b(h + 1)
        h += m.c(x)
        h.relu().sum()
        return out

    assert owners(judge(Net(forward), [{"x": X}], None)[0]) == ["a", "b"]


def test_an_input_that_no_fetch_needs_may_be_meta():
    class Towers(Net):
        def forward(self, left, right):
            return self.a(left).relu(), self.b(right)

    record = cut(model := Towers(None, "ab"), (X, X), fetch="b")
    assert record["details"]["needed_inputs"] == ["right"]
    assert torch.equal(model(X.to("meta"), X), model.b(X))


def test_a_stored_plan_is_replayed_without_a_forward():
    options = {"feed": "a", "fetch": {"h": "b"}}
    stored = json.loads(json.dumps(cut(Net(chain), X, **options)))
    model = Net(lambda m, x: pytest.fail("ran a forward"))
    run = Run(load_recipe({"stages": {"prune": options}}, handed_in=True), model)
    run.replay(run.recipe.steps[-1], stored)
    model.fn = chain
    assert owners(model) == ["b"] and torch.equal(model(X, feed={"a": X})["h"], model.b(X))
