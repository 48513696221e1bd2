import copy

import pytest
import torch
from torch import nn

from tests.zoo import ZOO
from trainprep import RecipeError
from trainprep.core import Batch, Tree
from trainprep.core._construct.postpone import postponing
from trainprep.core._construct.programs import Place
from trainprep.core._construct.weightless import weightless
from trainprep.core._trace.fake import fake_forward, is_fake, needs_values

OUTSIDE = torch.zeros(3)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.rnn = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 4)
        self.tables = {"seen": [torch.zeros(4)]}

    def forward(self, x):
        self.tables["seen"][0].add_(1)
        OUTSIDE.add_(1)
        self.last = x
        return self.rnn(self.norm(self.fc(x)) + torch.randn(4))[0]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_forward_and_backward_leave_no_trace():
    model, x = Restless(), torch.ones(2, 4)
    before, tensors = copy.deepcopy(model.state_dict()), [n.value for n in Tree(model).tensors]
    state = torch.get_rng_state()
    with fake_forward(model) as fake:
        assert fake(tensors[0]) is model.fc.weight
        output = model(fake(x))
        output.sum().backward()
        model.eval()
    assert is_fake(output) and output.shape == (2, 4)
    assert [id(node.value) for node in Tree(model).tensors] == list(map(id, tensors))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not OUTSIDE.any() and not model.tables["seen"][0].any()
    assert model.training and model.fc.weight.grad is None and not hasattr(model, "last")
    assert torch.equal(state, torch.get_rng_state())
    assert not is_fake(copy.deepcopy(model.rnn)(x)[0]) and not is_fake(model.rnn(x)[0])


def test_pending_fills_stay_pending():
    with postponing() as deferred:
        model = Restless()
    with fake_forward(model) as fake:
        model(fake(torch.ones(2, 4)))
    assert all(map(deferred.is_pending, model.parameters()))


def test_lazy_layers_stay_lazy():
    model, x = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), torch.ones(2, 5)
    with fake_forward(model) as fake:
        assert model(fake(x)).shape == (2, 3)
    assert type(model[0]) is nn.LazyLinear and model[1].has_uninitialized_params()
    assert model(torch.randn(4, 7)).isfinite().all()


NEED_VALUES = [
    lambda x: x if x.sum() > 0 else -x,
    lambda x: torch.equal(x, x),
    lambda x: x.numpy(),
    lambda x: f"{x.sum():.2f}",
    lambda x: f"{x.sum().item():.2f}",
    lambda x: {x.long().sum().item(): 1},
    lambda x: nn.functional.interpolate(x[None], size=x.long().sum().item()),
    lambda x: torch.nested.as_nested_tensor([x, x[:1]]),
]
MISTAKES = [
    nn.Linear(3, 3),
    lambda x: x.pixel_values,
    lambda x: x + "a",
    lambda x: nn.functional.conv2d(x, None),
    lambda x: torch.ops.aten.view.default(x, "a"),
]


@pytest.mark.parametrize("function", NEED_VALUES + MISTAKES)
def test_failures_are_told_apart_and_print_nothing(function, capfd):
    model, unknown = Calling(function), function in NEED_VALUES
    batch = Batch((torch.ones(2, 4),))
    with pytest.raises(RecipeError) as caught, fake_forward(model) as fake:
        batch.map(fake).run(model)
    assert needs_values(caught.value) is unknown
    assert capfd.readouterr() == ("", "")


def describe(model):
    return [
        (node.aliases, node.kind, node.value.shape, node.value.dtype, node.value.requires_grad)
        for node in Tree(model).tensors
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_weightless_zoo_models_are_complete_and_run(name):
    model, loaded = weightless(ZOO[name].make)
    assert describe(model) == describe(ZOO[name].make())
    assert all(map(is_fake, model.parameters())) and not loaded
    try:
        with fake_forward(model) as fake, torch.no_grad():
            Batch(kwargs=ZOO[name].batch()).map(fake).run(model)
    except RecipeError as error:
        assert name == "fasterrcnn" and needs_values(error)
    else:
        assert name != "fasterrcnn"


class Vast(nn.Module):
    """Each of its matrices would take 4 TB."""

    def __init__(self, width=1 << 20):
        super().__init__()
        rates = [rate.item() for rate in torch.linspace(0, 0.5, 3)]
        self.drops = nn.ModuleList(map(nn.Dropout, rates))
        self.embed, self.out = nn.Embedding(width, width, 0), nn.Linear(width, width)
        self.out.weight = self.embed.weight
        self.twin = copy.deepcopy(self.out).to(torch.bfloat16)
        self.table = nn.Parameter(torch.randn(width, width).tril() * 0.1)
        nn.init.trunc_normal_(self.table)
        self.clip = nn.Parameter(torch.full((), 6.0))
        self.register_buffer("kept", (torch.ones(5) * 2).cumsum(0))
        self.register_buffer("pairs", torch.ones(300, 300).triu().nonzero())

    def forward(self, ids):
        return self.out(self.embed(ids).clamp(max=self.clip) @ self.table)


def test_weightless_keeps_ties_buffers_and_numbers():
    model, _ = weightless(Vast)
    assert model.out.weight is model.embed.weight and model.twin.weight.dtype == torch.bfloat16
    assert [drop.p for drop in model.drops] == [0, 0.25, 0.5]
    assert model.kept.tolist() == [2, 4, 6, 8, 10] and model.pairs.shape == (45150, 2)
    assert model.clip.item() == 6
    with fake_forward(model) as fake:
        output = model(fake(torch.zeros(2, dtype=torch.long)))
        output.sum().backward()
    assert output.shape == (2, 1 << 20) and model.table.grad is None


def test_what_outlives_a_weightless_constructor_has_values():
    cache = []
    weightless(lambda: cache.append(torch.ones(100)) or nn.Linear(2, 2))
    assert cache[0].eq(1).all()


def test_weightless_draws_no_small_weights_either():
    with torch.profiler.profile(record_shapes=True) as profile:
        weightless(lambda: nn.Sequential(nn.Linear(30, 20), nn.LSTM(20, 20)))
    ran = [e for e in profile.events() if e.name == "aten::uniform_" and not e.cpu_children]
    assert {tuple(event.input_shapes[0]) for event in ran} == {(1,)}


def test_repeated_ops_give_the_real_layout_and_aliasing():
    def work(x):
        part = x.t()[1:]
        return [part, part * 2, part.contiguous(), part.half(), x.long() * 1, x.long() * 1.0, x[0]]

    def described(x):
        return [
            (Place.of(t), t.requires_grad, t.device, t.untyped_storage() is x.untyped_storage())
            for t in work(x)
        ]

    inputs = [torch.ones(3, 4), torch.ones(3, 4, requires_grad=True), torch.ones(4, 4)[1:]]
    expected = list(map(described, inputs))
    with fake_forward(nn.Identity()) as fake:
        assert [described(fake(x)) for x in inputs * 2] == expected * 2


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(4, 4), lambda: nn.Linear(4, 4, False), lambda: nn.Conv1d(4, 4, 1)]
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bfloat16])
def test_an_input_of_the_wrong_dtype_fails_as_in_a_real_forward(make, dtype):
    model, batch = make(), Batch((torch.ones(4, 4, dtype=dtype),))
    with pytest.raises(RecipeError):
        batch.run(model)
    with pytest.raises(RecipeError, match="dtype") as caught, fake_forward(model) as fake:
        batch.map(fake).run(model)
    assert not needs_values(caught.value)
    if dtype.is_floating_point:
        with fake_forward(model) as fake, torch.autocast("cpu"):
            assert batch.map(fake).run(model).dtype == dtype
