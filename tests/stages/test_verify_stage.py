"""Rules, options, the record, and what verify copes with."""

import cProfile
import json
import math
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import trainprep
from tests.faults import verified
from tests.helpers import findings, record
from tests.stages.verify_models import Net, first, found, layers, mlp
from trainprep._protocol import Context
from trainprep._protocol.plain import plain
from trainprep.core import Batch
from trainprep.stages._verify import Verify

X = torch.randn(64, 32, generator=torch.Generator().manual_seed(1))


def planned(model, batches, options=None, **context):
    """The stage's plan on these batches, under a context with these fields."""
    context = Context(0, {}, None, data=lambda: (Batch((x,)) for x in batches), **context)
    return plain(Verify(**{"batches": len(batches), **(options or {})}).plan(model, context))


def test_statistics_stream_over_all_batches():
    model, batches = mlp(2), [X, X[:7] * 5 + 1, X[:20] - 3]
    seen = planned(model, batches)["layers"][0]
    values = model[0](torch.cat(batches)).detach()
    assert [seen["min"], seen["max"]] == pytest.approx(torch.stack(values.aminmax()).tolist())
    assert seen["mean"] == pytest.approx(values.mean().item(), 1e-4)
    assert seen["std"] == pytest.approx(values.std(correction=0).item(), 1e-4)
    assert len(seen["histogram"]["counts"]) == 16 and sum(seen["histogram"]["counts"]) > 400


def test_a_unit_is_dead_only_if_it_is_in_every_batch():
    batches = [torch.tensor([[1.0, -1, -1, -1]]), torch.tensor([[-1.0, 1, -1, -1]])]
    assert planned(nn.ReLU(), batches)["layers"][0]["dead"] == 0.5


def test_a_fault_in_a_later_batch_is_found():
    plan = planned(mlp(), [X, X, X.where(X < 3, math.nan), X])
    assert [each["check"] for each in plan["findings"]] == ["finite"] and plan["batches"] == 3


def test_an_output_is_read_before_an_in_place_activation_changes_it():
    seen = layers(nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True)), X)
    assert seen["0"]["min"] < 0 == seen["1"]["min"]


def test_every_call_and_function_has_an_entry():
    model = Net(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(32, 32))
    seen = verified(model, X)["details"]["layers"]
    entries = [(each["path"], each["class"], each["call"]) for each in seen]
    assert entries == [("a", "Linear", 0), ("", "tanh", 0), ("a", "Linear", 1), ("", "Net", 0)]


def test_the_main_path_runs_along_the_skip_connection():
    block = Net(lambda m, x: x + m.side(x), side=mlp(2))
    seen = layers(nn.Sequential(mlp(1), block, nn.Linear(32, 2)), X)
    assert [path for path, each in seen.items() if each["main"]] == ["0.0", "0", "1", "2", ""]


def test_no_activation_is_kept():
    model, outputs, alive = mlp(4), [], []
    model[0].register_forward_hook(lambda m, args, output: outputs.append(weakref.ref(output)))
    model[6].register_forward_hook(lambda *_: alive.append(outputs[-1]() is not None))
    planned(model, [X, X], {"backward": False})
    assert alive == [False, False]


def test_no_single_value_is_read_back():
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.append(str(func))
            return func(*args, **(kwargs or {}))

    operations, model = [], mlp(6, nn.Tanh)
    with Reads():
        planned(model, [X])
    assert "aten.amax.default" in operations
    assert not [name for name in operations if "_local_scalar" in name or "nonzero" in name]


@pytest.mark.parametrize(
    ("bound", "passing", "failing"),
    [
        ("min", -1, -0.9),
        ("max", 1, 0.9),
        ("min_std", 0.5, 0.9),
        ("max_std", 0.9, 0.5),
        ("max_dead", 0.25, 0.2),
        ("max_saturated", 0.5, 0.4),
    ],
)
def test_each_bound(bound, passing, failing):
    model, x = nn.Sequential(nn.Hardtanh()), torch.tensor([[-2, 0, 0.5, 2]])
    assert found(model, x, rules={"r": {"path": "0", bound: passing}}) == []
    finding = first(model, x, rules={"r": {"path": "0", bound: failing}})
    assert (finding["check"], finding["severity"], finding["path"]) == (bound, "error", "0")
    assert finding["bound"] == failing and f"{failing} of the rule 'r'" in finding["message"]


def test_the_later_rule_wins_for_each_bound():
    rules = {"all": {"max": 0.1, "min": -0.1}, "first": {"path": "0", "max": 100}}
    assert layers(mlp(2), X, rules=rules)["0"]["bounds"] == {"max": 100, "min": -0.1}
    assert [check for _, check, path in found(mlp(2), X, rules=rules) if path == "0"] == ["min"]


def test_the_activation_family_takes_functions_too():
    model = Net(lambda m, x: F.relu(m.a(x)), a=nn.Linear(32, 32))
    rules = {"acts": {"type": "activation", "max": 0.1}}
    assert found(model, X, rules=rules) == [("error", "max", "a")]
    with pytest.raises(trainprep.RecipeError, match=r"rules\.acts\.type: 'activation' matches no"):
        verified(model.a, X, rules=rules)


def test_a_rule_that_observed_nothing_fails():
    model, path = nn.TransformerEncoderLayer(32, 4, 64), "self_attn.out_proj"
    assert found(model, X) == [("warning", "unobserved", path)]
    assert found(model, X, rules={"r": {"path": path, "max": 9}})[0] == (
        "error",
        "unobserved",
        path,
    )
    assert found(mlp(), X, rules={"r": {"type": "conv", "max": 9, "optional": True}}) == []
    assert found(mlp(), X, rules={"r": {"max_saturated": 0.5}}) == [("warning", "unobserved", "0")]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"batches": 0}, r"stages\.verify\.batches"),
        ({"on_fail": "ignore"}, r"on_fail: 'ignore' is not known"),
        ({"rules": {"r": {"min": 2, "max": 1}}}, r"rules\.r: `min` is above `max`"),
        ({"rules": {"r": {"max_dead": 50}}}, r"rules\.r\.max_dead"),
        ({"rules": {"r": {"param": "weight", "max": 1}}}, "`param` names tensors"),
        ({"rules": {"r": {"type": "Relu6", "max": 1}}}, r"rules\.r\.type: 'Relu6' matches no"),
    ],
)
def test_mistakes_name_their_key(options, text):
    with pytest.raises(trainprep.RecipeError, match=text):
        verified(mlp(), X, **options)


def test_it_needs_a_batch():
    with pytest.raises(trainprep.RecipeError, match="needs an example batch"):
        verified(mlp(), None)


def test_on_fail_warn_reports_and_goes_on():
    model = mlp()
    model[0].bias.data[0] = math.nan
    checked = verified(model, X, on_fail="warn")
    assert checked["status"] == "passed" and checked["findings"][0]["severity"] == "warning"
    assert checked["findings"][0]["failed"] and checked["metrics"]["errors"] == 1
    json.dumps(checked, allow_nan=False)


def test_a_finding_names_the_rule_that_set_the_weights():
    rules = {
        "all": {"scheme": "kaiming_normal"},
        "cold": {"path": "2", "scheme": "keep", "bias": -50},
    }
    with pytest.raises(trainprep.CheckFailed, match=r"weights of 2 were set by .*init\.cold") as e:
        trainprep.prepare({"stages": {"init": {"rules": rules}, "verify": {}}}, mlp(), X)
    assert findings(e.value.manifest, "error")[0].keys() >= {"value", "bound", "cause", "rule"}


def test_a_later_change_is_warned_of():
    stages = {"verify": {}, "init": {"rules": {"all": {"scheme": "zeros"}}}}
    manifest = trainprep.prepare({"stages": stages}, mlp(), X).manifest
    assert [each["check"] for each in record(manifest, "verify")["findings"]] == ["stale_verify"]


@pytest.mark.parametrize(
    "precision", [{"dtype": torch.float16}, {"autocast": lambda: torch.autocast("cpu", torch.half)}]
)
def test_it_runs_in_the_trainers_precision(precision):
    model = mlp()
    assert planned(model, [X], **precision)["findings"] == []
    model[2].weight.data *= 3e5
    assert planned(model, [X])["findings"][0]["check"] != "finite"
    finding = planned(model, [X], **precision)["findings"][0]
    assert (finding["check"], finding["path"]) == ("finite", "2")
    assert model[2].weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda output, batch: output.square().mean(), []),
        (lambda output, batch: None, []),
        (lambda output, batch: output.log().mean(), [("error", "finite")]),
        (lambda output, batch: output.mean().detach(), [("error", "no_gradient")] * 2),
        (lambda output, batch: output.mean() * 1e-14, [("warning", "gradient_vanishing")]),
        (lambda output, batch: output.logits, [("warning", "backward")]),
    ],
)
def test_the_tasks_loss_is_used(loss, expected):
    plan = planned(mlp(2), [X], loss=loss)
    assert [(each["severity"], each["check"]) for each in plan["findings"]] == expected


def slope(m, x):
    x = x.requires_grad_()
    return m.net(x) + torch.autograd.grad(m.net(x).sum(), x, create_graph=True)[0]


def retried(m, x):
    try:
        return m.net(x[:, :3])
    except RuntimeError:
        return m.net(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(mlp()),
        lambda: nn.Sequential(torch.jit.trace(mlp(), X), nn.ReLU(), mlp()),
        lambda: torch.compile(mlp(), backend="eager"),
        lambda: torch.fx.symbolic_trace(mlp()),
        lambda: nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(2)),
        lambda: mlp().requires_grad_(False),
        lambda: Net(slope, net=mlp(activation=nn.Tanh)),
        lambda: Net(retried, net=mlp()),
        lambda: Net(lambda m, x: torch.vmap(m.net)(x), net=mlp()),
        lambda: Net(lambda m, x: m.net(x).argmax(1), net=mlp()),
        lambda: Net(lambda m, x: m.net(x).tolist(), net=mlp()),
        lambda: Net(lambda m, x: m.net(x)[:0], net=mlp()),
        lambda: Net(lambda m, x: torch.fft.rfft(m.net(x)), net=mlp()),
        lambda: Net(lambda m, x: torch.distributions.Normal(m.net(x), 1), net=mlp()),
        lambda: Net(lambda m, x: m.table(x.argmax(1)), table=nn.Embedding(32, 4, sparse=True)),
        lambda: Net(lambda m, x: m.rnn(nn.utils.rnn.pack_sequence([x, x[:5]])), rnn=nn.GRU(32, 8)),
    ],
)
def test_unusual_models_pass(make):
    plan = planned(make(), [X, X[:9]])
    assert [each for each in plan["findings"] if each["check"] != "unobserved"] == []
    assert plan["layers"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_checked_whatever_the_callers_mode(mode):
    model = mlp()
    with mode():
        gradients = verified(model, X.clone())["details"]["gradients"]
    assert gradients and all(each["size"] for each in gradients)


def test_inputs_inside_a_custom_object_are_followed_from_the_first_layer():
    class Graph:
        x = X

    model = Net(lambda m, graph: m.net(graph.x), net=mlp())
    model.net[2].bias.data.fill_(-100)
    assert found(model, Graph()) == [("error", "dead", "net.3")]


@dataclass
class Record:
    x: torch.Tensor
    loss: object = None
    notes: dict = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor
    loss: object = None
    notes: dict = field(default_factory=dict)


class Plain:
    def __init__(self, x, loss=None):
        self.x, self.loss, self.notes = x, loss, {}


@pytest.mark.parametrize("cls", [Record, Slotted, Plain])
def test_what_a_forward_writes_to_an_input_object_does_not_reach_the_caller(cls):
    def fn(m, inputs):
        assert not inputs[0].notes
        inputs[0].notes["seen"] = True
        object.__setattr__(inputs[0], "loss", 1)
        return m.net(inputs[0].x.mul_(2))

    given = cls(X.clone())
    assert found(Net(fn, net=mlp()), [given]) == []
    assert given.x.equal(X) and given.loss is None and given.notes == {}


@pytest.mark.parametrize("cls", [Record, Slotted, Plain])
@pytest.mark.parametrize("own_loss", [False, True])
def test_an_object_as_output_is_checked_as_a_dict_is(cls, own_loss):
    def checked(pack):
        def fn(m, x):
            y = m.a(x) + m.b(x).detach()
            return pack(x=y, loss=y.square().mean() if own_loss else None)

        torch.manual_seed(0)
        return planned(Net(fn, a=mlp(), b=mlp(1)), [X])

    plan = checked(cls)
    assert [(each["check"], each["path"]) for each in plan["findings"]] == [("no_gradient", "b.0")]
    assert plan["loss"] == ("model" if own_loss else "surrogate")
    assert plan == checked(dict)


def test_an_output_without_floats_says_that_no_gradient_was_checked():
    plan = planned(Net(lambda m, x: m.net(x).argmax(1), net=mlp()), [X])
    assert plan["summary"][-1].startswith("checked no gradients") and plan["loss"] is None


def test_rules_with_exact_paths_cost_about_linear_time():
    def steps(count):
        names = [f"of{count:04}_{at:04}" for at in range(2 * count)]  # no pattern is cached
        model = nn.Sequential(OrderedDict((name, nn.Identity()) for name in names))
        rules = {name: {"path": name, "max": 9} for name in names[::2]}
        with cProfile.Profile() as profile:
            plan = planned(model, [X[:2]], {"rules": rules})
        assert [bool(each["bounds"]) for each in plan["layers"][:-1]] == [True, False] * count
        return sum(entry.callcount for entry in profile.getstats())

    steps(1)  # pydantic builds its validators on first use
    assert steps(1000) < 12 * steps(100)  # not 10, as 1,000 patterns overflow the cache of `re`


def test_transposed_experts_have_the_fan_in_that_init_gives_them():
    def fn(m, x):
        return torch.einsum("bi,eio->bo", x.repeat(1, 32), m.up_proj)

    weight = nn.Parameter(torch.randn(4, 1024, 2))
    finding = first(Net(fn, up_proj=weight, num_experts=4, is_transposed=True), X)
    assert finding["check"] == "gain" and "a fan-in of 1,024" in finding["message"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_tensor_outside_the_model_keeps_its_gradient(reentrant):
    scale = torch.ones((), requires_grad=True)
    scale.grad = before = torch.tensor(5.0)

    def fn(m, x):
        return checkpoint(lambda h: m.b(h) * scale, m.a(x), use_reentrant=reentrant)

    plan = planned(Net(fn, a=mlp(1), b=mlp(1)), [X], loss=lambda y, batch: (y * scale).mean())
    assert len(plan["gradients"]) == 4 and all(each["size"] for each in plan["gradients"])
    assert scale.grad is before and before == 5


@pytest.mark.gpu
def test_on_a_gpu_the_forward_never_waits_and_agrees_with_the_cpu():
    model = mlp(6, nn.Tanh)
    expected = [each["std"] for each in planned(model, [X])["layers"]]
    model.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    model.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    seen = planned(model, [X], device=torch.device("cuda"))["layers"]
    assert [each["std"] for each in seen] == pytest.approx(expected, rel=1e-3)
