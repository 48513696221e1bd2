"""narrow on small models of our own: what goes, what stays whole, and what is refused."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import trainprep
from tests.stages.narrow_helpers import ALL, count, narrow, warnings_of, zeroed
from trainprep import RecipeError


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """The given layers, with a function for a forward."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3))


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def gated(m, x):
    gate, value = m.up(x).chunk(2, -1)
    return m.down(F.silu(gate) * value)


def halves(m, x):
    one, other = m.up(x).chunk(2, -1)
    return m.down(torch.cat([one.relu(), other.tanh()], -1))


def filled(m, x):
    rows = x.new_zeros(len(x), m.up.out_features)
    for index, row in enumerate(x):
        rows[index] = m.up(row)
    return m.down(rows)


def neighbours(m, x):
    return m.down(torch.sparse.mm(torch.eye(len(x)).flip(0).to_sparse(), m.up(x.to_sparse())))


def stepped(m, x):
    state = None
    for _ in range(3):
        state = m.cell(x, state)
    return m.down(state[0])


def packed(m, x):
    rows = nn.utils.rnn.pack_padded_sequence(x, [5] * (len(x) - 1) + [2], batch_first=True)
    return m.down(nn.utils.rnn.pad_packed_sequence(m.rnn(rows)[0])[0])


def recurrent(rnn, width):
    def run(m, x):
        return m.down(m.rnn(x)[0])

    return Net(run, rnn=rnn, down=nn.Linear(width, 3))


def last_states(m, x):
    return m.down(torch.cat(list(m.rnn(x)[1][-2:]), -1))


def masked_layer():
    model = mlp()
    prune.l1_unstructured(model[0], "weight", 0.3)
    model[0].weight = model[0].weight.detach()
    return model


ROWS, PICTURES, STEPS = (4, 6), (2, 3, 6, 6), (3, 5, 6)
#: A model, its input's shape, and some of its sizes after `keep: 0.75`.
SHRINKS = {
    "mlp": (mlp, ROWS, {"0.out_features": 12, "2.in_features": 12, "4.in_features": 6}),
    "masked": (masked_layer, ROWS, {"0.out_features": 12}),
    "fused gate": (
        lambda: Net(gated, up=nn.Linear(6, 32), down=nn.Linear(16, 3)),
        ROWS,
        {"up.out_features": 24, "down.in_features": 12},
    ),
    "halves": (
        lambda: Net(halves, up=nn.Linear(6, 32), down=nn.Linear(32, 3)),
        ROWS,
        {"up.out_features": 24},
    ),
    "maxout": (
        lambda: Net(
            lambda m, x: m.b(m.a(x).unflatten(1, (-1, 2)).max(2)[0]),
            a=nn.Linear(6, 16),
            b=nn.Linear(8, 3),
        ),
        ROWS,
        {"a.out_features": 12},
    ),
    "graph": (
        lambda: Net(neighbours, up=nn.Linear(6, 8), down=nn.Linear(8, 3)),
        ROWS,
        {"up.out_features": 6},
    ),
    "written in place": (
        lambda: Net(filled, up=nn.Linear(6, 8), down=nn.Linear(8, 3)),
        ROWS,
        {"up.out_features": 6},
    ),
    "flattened": (
        lambda: nn.Sequential(conv(3, 8), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 3)),
        PICTURES,
        {"0.out_channels": 6, "1.num_features": 6, "3.in_features": 216},
    ),
    "unflattened": (
        lambda: nn.Sequential(nn.Linear(6, 32), nn.Unflatten(1, (8, 2, 2)), conv(8, 3)),
        ROWS,
        {"0.out_features": 24, "1.unflattened_size": (6, 2, 2)},
    ),
    "shuffled": (
        lambda: nn.Sequential(conv(3, 16), nn.PixelShuffle(2), nn.MaxPool2d(3), conv(4, 3)),
        PICTURES,
        {"0.out_channels": 12},
    ),
    "depthwise": (
        lambda: nn.Sequential(conv(3, 8), conv(8, 16, groups=8), nn.PReLU(16), conv(16, 3)),
        PICTURES,
        {"1.groups": 6, "1.in_channels": 6, "1.out_channels": 12, "2.num_parameters": 12},
    ),
    "grouped": (
        lambda: nn.Sequential(conv(3, 8), conv(8, 8, groups=4), nn.GroupNorm(4, 8), conv(8, 3)),
        PICTURES,
        {"1.groups": 3, "2.num_groups": 3, "2.num_channels": 6},
    ),
    "transposed": (
        lambda: nn.Sequential(conv(3, 8), nn.ConvTranspose2d(8, 4, 2, 2), conv(4, 3)),
        PICTURES,
        {"1.in_channels": 6, "1.out_channels": 3},
    ),
    "concatenated": (
        lambda: Net(
            lambda m, x: m.c(torch.cat([x, m.a(x), m.b(x)], 1)),
            a=conv(3, 4),
            b=conv(3, 8),
            c=conv(15, 2),
        ),
        PICTURES,
        {"a.out_channels": 3, "b.out_channels": 6, "c.in_channels": 12},
    ),
    "lstm": (
        lambda: recurrent(nn.LSTM(6, 8, 2, bidirectional=True, dropout=0.5), 16),
        STEPS,
        {"rnn.hidden_size": 6, "rnn.input_size": 6, "down.in_features": 12},
    ),
    "gru states": (
        lambda: Net(last_states, rnn=nn.GRU(6, 8, 2, bidirectional=True), down=nn.Linear(16, 3)),
        STEPS,
        {"rnn.hidden_size": 6},
    ),
    "projected lstm": (
        lambda: recurrent(nn.LSTM(6, 16, proj_size=4), 4),
        STEPS,
        {"rnn.hidden_size": 12, "rnn.proj_size": 3},
    ),
    "packed": (
        lambda: Net(packed, rnn=nn.LSTM(6, 8), down=nn.Linear(8, 3)),
        STEPS,
        {"rnn.hidden_size": 6},
    ),
    "cell": (
        lambda: Net(stepped, cell=nn.LSTMCell(6, 8), down=nn.Linear(8, 3)),
        ROWS,
        {"cell.hidden_size": 6},
    ),
}


def size(model, dotted):
    path, _, name = dotted.rpartition(".")
    return getattr(model.get_submodule(path), name)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", SHRINKS)
def test_the_narrowed_model_is_the_original_without_its_dropped_units(name):
    make, shape, sizes = SHRINKS[name]
    original = make().eval()
    model = copy.deepcopy(original)
    record = narrow(model, torch.randn(shape))
    assert record["findings"] == []
    assert {dotted: size(model, dotted) for dotted in sizes} == sizes
    other = torch.randn(shape[0] + 1, *shape[1:])
    torch.testing.assert_close(model(other), zeroed(original, record["changes"])(other))
    model.train()(other).sum().backward()


@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.RMSNorm(8), nn.GroupNorm(1, 8)])
def test_a_norm_takes_its_statistics_over_the_kept_channels(norm):
    model, x = nn.Sequential(nn.Linear(6, 8), norm, nn.Linear(8, 3)), torch.randn(ROWS)
    assert narrow(model, x)["findings"] == []
    assert norm.weight.shape == (6,)
    assert getattr(norm, "normalized_shape", None) == (6,) or norm.num_channels == 6
    assert model(x).shape == (4, 3)


@pytest.mark.parametrize("by", ["activation", "gradient", "magnitude"])
def test_the_units_that_matter_least_go(by):
    model = Net(lambda m, x: m.b(m.a(x)).square().mean(), a=nn.Linear(6, 8), b=nn.Linear(8, 3))
    with torch.no_grad():
        for tensor in (model.a.weight, model.a.bias, model.b.weight.T):
            tensor[[1, 6]] *= 1e-3
    (group,) = narrow(model.requires_grad_(False), torch.randn(ROWS), by=by)["details"]["groups"]
    assert group["kept"] == [0, 2, 3, 4, 5, 7]
    assert (group["before"], group["after"], len(group["importance"])) == (8, 6, 8)


def rows(batches):
    """Input `n` is zero except in batch `n`."""
    return [(torch.eye(4)[[index]] * (index + 1), torch.zeros(1)) for index in range(batches)]


def loader():
    return torch.utils.data.DataLoader(rows(4), batch_size=None)


@pytest.mark.parametrize(("batches", "kept"), [(2, [0, 1]), (3, [1, 2]), (50, [2, 3])])
def test_importance_is_summed_over_the_batches(batches, kept):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2))
    nn.init.eye_(model[0].weight), nn.init.ones_(model[1].weight)
    stage = {"batches": batches, "rules": {"all": {"keep": 2}}}
    recipe = {"data": {"_target_": f"{__name__}.loader"}, "stages": {"narrow": stage}}
    assert trainprep.prepare(recipe, model).manifest["stages"][-1]["changes"][0]["kept"] == kept


def between(function):
    def run(m, x):
        return m.c(m.b(function(m.a(x))).relu())

    return Net(run, a=nn.Linear(6, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda h: h.renorm(2, 0, 0.1), "renorm"),
        (lambda h: h.softmax(-1), "softmax"),
        (lambda h: h.cumsum(-1), "cumsum"),
        (lambda h: h * torch.arange(8.0), "mul"),
        (lambda h: h.view(4, 8), "view"),
        (lambda h: h / h.shape[-1], "addmm"),
        (lambda h: h + h.roll(1, -1), None),
        (lambda h: torch.from_numpy(h.detach().numpy()), "numpy"),
    ],
)
def test_what_cannot_be_proved_stays_whole_and_the_rest_shrinks(function, operator):
    model = between(function)
    record = narrow(model, torch.randn(ROWS))
    assert (model.a.out_features, model.b.out_features) == (8, 6)
    whole = next(each for each in record["details"]["whole"] if each["path"] == "a")
    assert whole["operator"] == operator
    told = [*record["summary"], *warnings_of(record).values()]
    assert operator is None or any(f"`{operator}`" in line for line in told)


def test_a_mistake_behind_a_gain_of_zero_is_seen():
    def run(m, x):
        hidden = m.a(x)
        return x + m.b(hidden / hidden.shape[-1])

    model = Net(run, a=nn.Linear(6, 8), b=nn.Linear(8, 6))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert "fail the check" in warnings_of(narrow(model, torch.randn(ROWS)))["stays_whole"]
    assert model.a.out_features == 8
    assert not any(parameter.any() for parameter in model.parameters())


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_a_batch_on_which_no_mistake_would_show_proves_nothing(fill):
    layers = {"a": nn.Linear(6, 8, bias=False), "b": nn.Linear(8, 3)}
    model = Net(lambda m, x: m.b((hidden := m.a(x)) / hidden.shape[-1]), **layers)
    record = narrow(model, torch.full(ROWS, fill), path="a", by="magnitude")
    assert "all zero or not finite" in warnings_of(record)["stays_whole"]
    assert model.a.out_features == 8


def test_zeros_do_as_a_batch_where_biases_give_values():
    model = mlp()
    assert narrow(model, torch.zeros(ROWS))["findings"] == []
    assert model[0].out_features == 12


def test_the_number_of_outputs_stays_where_it_equals_a_hidden_width():
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16))
    model.action_dim = model.hidden_dim = 16
    narrow(model, torch.randn(ROWS))
    assert (model.hidden_dim, model.action_dim) == (12, 16)


class TwoHeads(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.body, self.head, self.aux = nn.Linear(6, 8), nn.Linear(8, 3), nn.Linear(8, 2)
        self.second = second

    def forward(self, x, extra=False):
        hidden = self.body(x)
        runs = self.training if self.second == "in training" else extra
        return (self.head(hidden), self.aux(hidden)) if runs else self.head(hidden)


def test_a_head_that_runs_only_in_training_shrinks_too():
    model = TwoHeads("in training").eval()
    assert narrow(model, torch.randn(ROWS))["findings"] == []
    assert (model.aux.in_features, model.training) == (6, False)


def test_channels_stay_whole_near_a_layer_that_did_not_run():
    model = TwoHeads("on request")
    found = warnings_of(narrow(model, torch.randn(ROWS), path="body"))
    assert "may go into aux.weight" in found["stays_whole"]
    assert len(model(torch.randn(ROWS), extra=True)) == 2


def test_a_rule_takes_what_its_layers_make():
    model = mlp()
    narrow(model, torch.randn(ROWS), path="2", keep=5)
    assert (model[0].out_features, model[2].out_features) == (16, 5)
    narrow(model, torch.randn(ROWS), exclude="2", keep=0.6, round_to=4)
    assert (model[0].out_features, model[2].out_features) == (8, 5)


def test_the_later_rule_counts_and_a_share_of_one_changes_nothing():
    model, rules = mlp(), {"all": {"keep": 0.5}, "first": {"path": "0", "keep": 1.0}}
    result = trainprep.prepare({"stages": {"narrow": {"rules": rules}}}, model, torch.randn(ROWS))
    assert (model[0].out_features, model[2].out_features) == (16, 4)
    assert result.manifest["stages"][-1]["findings"] == []


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"keep": 0}, "keep: 0 would leave nothing.*`keep: 1`"),
        ({"keep": -0.5}, "would leave nothing"),
        ({"keep": 1.5}, "neither a share nor a whole number"),
        ({"keep": True}, "expected a number"),
        ({"keep": 12}, "as 2 has only 8 channels.*`keep: 8`"),
        ({"keep": 6, "round_to": 4}, "a multiple of 4.*`keep: 4` or `keep: 8`"),
        ({"units": "heads"}, "no `heads` units.*`units: inner`"),
        ({"units": "head"}, "Did you mean 'heads'"),
        ({"path": "1"}, "make no `inner` units"),
        ({"by": "gradient"}, "needs a loss"),
    ],
)
def test_an_impossible_request_is_refused_and_the_model_is_untouched(rule, message):
    model = mlp()
    before = pickle.dumps(model.state_dict()), repr(model)
    with pytest.raises(RecipeError, match=f"(?s){message}"):
        narrow(model, torch.randn(ROWS), **rule)
    assert repr(model) == before[1]
    torch.testing.assert_close(model.state_dict(), pickle.loads(before[0]), rtol=0, atol=0)


def test_a_model_narrowed_in_inference_mode_trains():
    model, x = mlp(), torch.randn(ROWS)
    with torch.inference_mode():
        narrow(model, x)
    model(x).sum().backward()
    assert model[0].weight.grad.shape == (12, 6)


@pytest.mark.parametrize("by", ["activation", "gradient"])
def test_a_model_built_in_inference_mode_shrinks_as_any_other(by):
    class Loss(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    def made():
        torch.manual_seed(0)
        return Loss(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)), torch.randn(4, 6)

    expected = narrow(*made(), by=by)
    with torch.inference_mode():
        model, x = made()
    got = narrow(model, x, by=by)
    assert model[1].num_features == 6
    assert (got["changes"], got["metrics"]) == (expected["changes"], expected["metrics"])


def test_a_weight_norm_is_taken_over_the_kept_columns():
    model = mlp()
    for layer in model[::2]:
        nn.utils.parametrizations.weight_norm(layer)
    assert narrow(model, torch.randn(ROWS))["findings"] == []
    assert model[2].weight.shape == (model[2].out_features, model[2].in_features) == (6, 12)


def test_it_needs_a_batch():
    with pytest.raises(RecipeError, match=r"(?s)needs an example batch.*`inputs"):
        narrow(mlp(), None)


def test_frozen_stays_frozen_and_the_optimizer_follows():
    model, x = mlp(), torch.randn(ROWS)
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[2:].parameters())
    loss = model(x).sum()  # its graph is still alive below
    loss.backward(), optimizer.step()
    narrow(model, x, optimizer=optimizer)
    assert set(optimizer.param_groups[0]["params"]) == set(model[2:].parameters())
    before = copy.deepcopy(model.state_dict())
    optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()
    moved = {name[0] for name, new in model.state_dict().items() if not new.equal(before[name])}
    assert moved == {"2", "4"}


@pytest.mark.parametrize("through_data", [False, True])
def test_ties_stay_tied(through_data):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Tanh(), nn.Linear(8, 10))
    if through_data:
        model[2].weight.data = model[0].weight.data
    else:
        model[2].weight = model[0].weight
    narrow(model, torch.arange(5))
    assert model[0].weight.data_ptr() == model[2].weight.data_ptr()
    assert (model[0].weight is model[2].weight) != through_data
    assert (model[0].embedding_dim, model[2].in_features, model[2].out_features) == (6, 6, 10)


def encoder():
    block = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    return Net(
        lambda m, x: m.out(m.blocks(m.table(x), src_key_padding_mask=x == 0)),
        table=nn.Embedding(10, 16),
        blocks=nn.TransformerEncoder(block, 2),
        out=nn.Linear(16, 3),
    )


TOKENS = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]])


@pytest.mark.parametrize("units", [ALL, "stream"])
def test_the_heads_of_multihead_attention_go_with_the_stream(units):
    model = encoder()
    assert narrow(model, TOKENS, units=units)["findings"] == []
    attention, fresh = model.blocks.layers[1].self_attn, nn.MultiheadAttention(12, 3)
    for name in ("embed_dim", "kdim", "vdim", "num_heads", "head_dim"):
        assert getattr(attention, name) == getattr(fresh, name)
    with torch.no_grad():  # torch's fast path takes only even numbers of heads
        fast = model.eval()(TOKENS)
    torch.testing.assert_close(fast, model(TOKENS))


def test_multihead_attention_says_what_it_needs():
    model = encoder()
    before = count(model)
    assert "[heads, stream]" in warnings_of(narrow(model, TOKENS, units="heads"))["stays_whole"]
    with pytest.raises(RecipeError, match="`keep: 8` or `keep: 12`"):
        narrow(model, TOKENS, units="stream", keep=10)
    assert count(model) == before


@pytest.mark.parametrize("units", [ALL, "heads"])
def test_heads_that_fill_a_stream_which_stays_whole_say_so_once(units):
    (found,) = narrow(encoder().blocks, torch.randn(2, 3, 16), units=units)["findings"]
    assert found["paths"] == ["layers.0.self_attn", "layers.1.self_attn"]
    assert "go only with it, and its channels are the model's output" in found["message"]


def test_half_precision_hides_no_mistake_and_suits_an_lstm():
    model = between(lambda h: h * (1 + h.shape[-1] / 1000)).bfloat16()
    narrow(model, torch.randn(ROWS))
    assert (model.a.out_features, model.b.out_features) == (8, 6)
    model = recurrent(nn.LSTM(6, 8), 8).bfloat16()
    narrow(model, torch.randn(STEPS))
    assert model.rnn.hidden_size == 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_dtype_and_the_memory_format_stay(dtype):
    model = nn.Sequential(conv(3, 8), conv(8, 3)).to(dtype, memory_format=torch.channels_last)
    assert narrow(model, torch.randn(PICTURES))["findings"] == []
    assert (model[1].weight.shape[1], model[1].weight.dtype) == (6, dtype)
    assert model[1].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_torchscript_is_named_as_the_reason():
    x = torch.randn(ROWS)
    for model in (torch.jit.script(mlp()), torch.jit.trace(mlp(), x)):
        with pytest.raises(RecipeError, match="cannot narrow a TorchScript model"):
            narrow(model, x)
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6), torch.jit.script(mlp()))
    assert "2.0, a TorchScript layer" in warnings_of(narrow(model, x))["stays_whole"]
    assert (model[0].out_features, model[1].out_features) == (6, 6)


class Buffered(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 2))
        self.register_buffer("gain", torch.arange(1.0, 9))

    def forward(self, x):
        return self[3](self[2](self[1](self[0](x))) * self.gain)


def test_a_plan_narrows_buffers_as_the_run_does():
    recipe = {
        "model": {"_target_": Buffered},
        "inputs": {"x": {"shape": [4, 6]}},
        "stages": {"narrow": {"rules": {"all": {"keep": 0.5}}}},
    }
    for mode in ({"mode": "plan"}, {}):
        result = trainprep.prepare(recipe | mode)
        assert result.manifest["stages"][-1]["findings"] == []
        assert result.model[1].running_mean.shape == result.model.gain.shape == (4,)
