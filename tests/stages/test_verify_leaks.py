"""`future_leak`, `batch_mixing` and `pad_token`."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.stages.verify_models import Net
from tests.stages.verify_runs import checked, loader

LEAKS = ("future_leak", "batch_mixing", "pad_token")
CAUSAL = {"_target_": "trainprep.tasks.CausalLM"}
TINY = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"intermediate_size": 48}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaks(model, inputs=None, **recipe):
    return [each for each in checked(model, inputs, **recipe) if each[1] in LEAKS]


def tokens(rows=4, length=12):
    return torch.randint(3, 50, (rows, length))


def passes(model, inputs, **recipe):
    calls = []
    model.register_forward_hook(lambda *call: calls.append(None))
    assert leaks(model, inputs, **recipe) == []
    return len(calls)


def encoder(batch_first):
    return nn.TransformerEncoderLayer(32, 2, 48, batch_first=batch_first)


def language_model(*layers):
    return nn.Sequential(nn.Embedding(50, 32), *layers, nn.Linear(32, 50))


def over_time(layer, trim=0):
    def forward(net, x):
        return net.layer(x.transpose(1, 2))[..., : -trim or None].transpose(1, 2)

    return Net(forward, layer=layer)


def causal_conv():
    return over_time(nn.Conv1d(32, 32, 3, padding=2), trim=2)


class Experts(nn.Module):
    """Each takes the best-scoring tokens of the whole batch that it has room for."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.3)) for _ in range(4)
        )

    def forward(self, x):
        flat = x.flatten(0, 1)
        gates, picks = self.router(flat).softmax(-1).max(-1)
        out = flat.clone()
        for at, expert in enumerate(self.experts):
            rows = (picks == at).nonzero()[:, 0]
            rows = rows[gates[rows].argsort(descending=True)[:6]]
            out = out.index_add(0, rows, expert(flat[rows]) * gates[rows, None])
        return out.view_as(x)


@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
def test_a_bidirectional_model_fails_under_causal_lm(precision):
    model = transformers.BertLMHeadModel(transformers.BertConfig(**TINY)).to(precision)
    found = leaks(model, {"input_ids": tokens()}, task=CAUSAL)
    assert found == [("error", "future_leak", "bert.encoder.layer.0.attention.self")]


def test_a_model_with_its_own_loss_needs_no_task():
    model, ids = transformers.BertLMHeadModel(transformers.BertConfig(**TINY)), tokens()
    assert leaks(model, {"input_ids": ids, "labels": ids})[0][:2] == ("error", "future_leak")
    masked = transformers.BertForMaskedLM(transformers.BertConfig(**TINY))
    assert leaks(masked, {"input_ids": ids, "labels": ids}) == []


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: over_time(nn.Conv1d(32, 32, 3, padding=1)), ("error", "2.layer")),
        (lambda: over_time(nn.BatchNorm1d(32)), ("warning", "2.layer")),
        (lambda: Net(lambda net, x: net.out(x.flip(1) + x), out=nn.Linear(32, 32)), ("error", "2")),
    ],
)
def test_the_first_layer_that_leaks_is_named(make, expected):
    model = language_model(causal_conv(), make(), causal_conv())
    assert leaks(model, tokens(), task=CAUSAL) == [(expected[0], "future_leak", expected[1])]


def test_a_target_that_is_the_next_token_tells_the_objective():
    ids = tokens(8, 13)
    data = loader(ids[:, :-1], ids[:, 1:])
    assert leaks(language_model(encoder(True)), data=data) == [
        ("error", "future_leak", "1.self_attn")
    ]
    assert leaks(language_model(encoder(True)), data=loader(ids, tokens(8, 13))) == []


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_decoder_is_cleared_by_one_more_forward(side):
    config = transformers.LlamaConfig(**TINY, attention_dropout=0.2, attn_implementation="eager")
    mask = torch.arange(12) < torch.tensor([12, 5, 4, 6])[:, None]
    mask = mask.flip(1) if side == "left" else mask
    batch = {"input_ids": tokens() * mask, "attention_mask": mask.long()}
    assert passes(transformers.LlamaForCausalLM(config), batch, task=CAUSAL) == 2


def test_an_encoder_may_read_ahead():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1)
    model, ids = transformers.T5ForConditionalGeneration(config), tokens()
    assert leaks(model, {"input_ids": ids, "decoder_input_ids": ids}, task=CAUSAL) == []


def test_experts_with_a_capacity_and_dropout_pass_and_hide_no_leak():
    assert leaks(language_model(causal_conv(), Experts(), Experts()), tokens(), task=CAUSAL) == []
    found = leaks(language_model(Experts(), encoder(True)), tokens(), task=CAUSAL)
    assert found == [("error", "future_leak", "2.self_attn")]


def pooled(layer):
    def forward(net, x):
        mixed = net.layer(x)
        return net.head((mixed[0] if isinstance(mixed, tuple) else mixed).mean(1))

    return Net(forward, layer=layer, head=nn.Linear(32, 3))


@pytest.mark.parametrize(
    ("make", "path"),
    [(lambda: encoder(False), "layer.self_attn"), (lambda: nn.GRU(32, 32), "layer")],
)
@pytest.mark.parametrize("shape", [(2, 6, 32), (6, 6, 32)])
def test_a_sequence_first_layer_on_batch_first_data(make, path, shape):
    assert leaks(pooled(make()), torch.randn(shape)) == [("warning", "batch_mixing", path)]


def test_a_sequence_first_model_on_its_own_layout_passes():
    assert leaks(encoder(False), torch.randn(12, 8, 32)) == []
    assert leaks(encoder(False), torch.randn(8, 1, 32)) == []
    both = (torch.randn(6, 6, 32), torch.randn(6, 6, 32))
    assert leaks(nn.Transformer(32, 2, 1, 1, 48), both) == []
    last = Net(lambda net, x: net.rnn(x)[0][-1], rnn=nn.LSTM(32, 32))
    assert leaks(last, torch.randn(6, 6, 32)) == []


def test_a_loader_or_positions_tell_which_axis_holds_the_samples():
    expected = [("warning", "batch_mixing", "layer.self_attn")]
    model = Net(lambda net, x: net.layer(x), layer=encoder(False))
    assert leaks(model, data=loader(torch.randn(8, 6, 32), torch.zeros(8))) == expected
    model = Net(lambda net, x: net.layer(x + net.at), layer=encoder(False), at=torch.randn(6, 32))
    assert leaks(model, torch.randn(4, 6, 32)) == expected


@pytest.mark.parametrize("wrap", [lambda model: model, torch.jit.script])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_batch_norm_passes(wrap):
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 3))
    assert leaks(nn.Sequential(wrap(model)), torch.randn(8, 32)) == []


def test_batch_norm_hides_no_other_mixing():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 8), nn.Softmax(0))
    assert leaks(model, torch.randn(8, 32)) == [("warning", "batch_mixing", "3")]


def test_noise_that_shifts_from_one_sample_to_the_next_passes_and_hides_nothing():
    def unpadded(net, ids):
        out = torch.zeros(*ids.shape, 32)
        out[ids != 0] = net.embed(ids[ids != 0])
        return out

    embed = Net(unpadded, embed=nn.Sequential(nn.Embedding(50, 32), nn.Dropout()))
    ids = tokens() * (torch.arange(12) < torch.tensor([12, 4, 7, 9])[:, None])
    assert leaks(nn.Sequential(embed, nn.Linear(32, 50)), ids, task=CAUSAL) == []
    assert leaks(nn.Sequential(embed, pooled(encoder(False))), ids) == [
        ("warning", "batch_mixing", "1.layer.self_attn")
    ]
    assert leaks(nn.Sequential(nn.Linear(32, 32), nn.RReLU()), torch.randn(8, 32)) == []


def test_a_quantiser_that_observes_the_batch_passes():
    model = nn.Sequential(nn.Linear(32, 32), torch.ao.quantization.FakeQuantize(), nn.Linear(32, 3))
    assert leaks(model, torch.randn(8, 32)) == []


def test_a_contrastive_model_passes_and_attention_across_the_batch_does_not():
    def contrast(net, a, b):
        return F.normalize(net.a(a)) @ F.normalize(net.b(b)).T

    def attend(net, x):
        return net.b((net.a(x) @ x.T / 6).softmax(-1) @ x)

    members, pair = {"a": nn.Linear(32, 32), "b": nn.Linear(32, 32)}, torch.randn(2, 8, 32).unbind()
    data = loader(torch.randn(8, 32), torch.zeros(8), size=4)
    assert leaks(Net(lambda net, x: contrast(net, x, -x), **members), data=data) == []
    assert leaks(Net(lambda net, a, b: contrast(net, a, b).T, **members), pair) == []
    assert leaks(Net(attend, **members), data=data) == [("warning", "batch_mixing", "")]


def test_a_graph_or_a_single_sequence_has_no_samples():
    assert leaks(encoder(False), torch.randn(8, 32)) == []
    model = Net(lambda net, x: net.layer(x[:, None]), layer=encoder(False))
    assert leaks(model, torch.randn(8, 32)) == [("warning", "batch_mixing", "layer.self_attn")]
    model = Net(lambda net, x, edges: net.layer(edges @ x), layer=nn.Linear(32, 3))
    assert leaks(model, (torch.randn(8, 32), torch.rand(8, 8))) == []


def test_ignored_checks_take_no_pass():
    options = {"verify": {"ignore": ["batch_mixing"]}}
    assert passes(pooled(encoder(False)), torch.randn(4, 6, 32), stages=options) == 1


@pytest.mark.parametrize(
    ("pad", "rows", "expected"),
    [(2, 4, [("warning", "pad_token", "")]), (None, 1, [("warning", "pad_token", "")]), (0, 4, [])],
)
def test_a_decoder_classifier_pools_by_the_id_of_its_config(pad, rows, expected):
    mask = torch.arange(12) < torch.tensor([7, 12, 4, 6])[:rows, None]
    batch = {"input_ids": tokens(rows) * mask, "attention_mask": mask.long()}
    config = transformers.LlamaConfig(**TINY, pad_token_id=pad)
    assert leaks(transformers.LlamaForSequenceClassification(config), batch) == expected
    config = transformers.BertConfig(**TINY, pad_token_id=pad)
    assert leaks(transformers.BertForSequenceClassification(config), batch) == []
