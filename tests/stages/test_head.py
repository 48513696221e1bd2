import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import trainprep
from tests.helpers import findings, record
from tests.stages.test_setattr import replayed
from tests.zoo import ZOO
from trainprep import RecipeError


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)

    def forward(self, input_ids, attention_mask=None):
        return torch.tensor(0.0), self.embed(input_ids)


class Through(nn.Module):
    def __init__(self, layer, after):
        super().__init__()
        self.layer, self.after = layer, after

    def forward(self, x):
        return self.after(self.layer(x))


class Doubling(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


def recipe(fetch=None, **options):
    cut = {"prune": {"fetch": fetch}} if fetch else {}
    return {"seed": 0, "stages": {**cut, "head": {"out_features": 3, **options}}}


def headed(model, inputs, **options):
    return trainprep.prepare(recipe(**options), model, inputs).model


def channels_last(x):
    return x.permute(0, 2, 3, 1)


def channels_first(x):
    return x.permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("body", "shape", "pool", "expected"),
    [
        (nn.Conv2d(3, 5, 1), (2, 3, 6, 7), "spatial_mean", lambda y: y.mean((2, 3))),
        (nn.Conv2d(3, 6, 1), (2, 3, 6, 6), "auto", lambda y: y.mean((2, 3))),
        (nn.Conv1d(3, 5, 1), (2, 3, 5), "auto", lambda y: y.mean(2)),
        (nn.Conv3d(3, 5, 1), (2, 3, 2, 2, 2), "spatial_mean", lambda y: y.mean((2, 3, 4))),
        (nn.Linear(3, 5), (2, 6, 7, 3), "spatial_mean", lambda y: y.mean((1, 2))),
        (nn.Linear(3, 6), (2, 6, 6, 3), "spatial_mean", lambda y: y.mean((1, 2))),
        (
            Through(nn.Conv2d(3, 6, 1), channels_last),
            (2, 3, 6, 6),
            "auto",
            lambda y: y.mean((1, 2)),
        ),
        (Through(nn.Linear(3, 6), channels_first), (2, 6, 6, 3), "auto", lambda y: y.mean((2, 3))),
        (nn.Linear(3, 5), (2, 5, 3), "token_mean", lambda y: y.mean(1)),
        (nn.Linear(3, 5), (2, 4, 3), "first_token", lambda y: y[:, 0]),
        (nn.Linear(3, 5), (2, 4, 3), "Last_Token", lambda y: y[:, -1]),
        (nn.Linear(3, 5), (2, 4, 3), "none", lambda y: y),
        (nn.Linear(3, 5), (2, 4, 3), "None", lambda y: y),
        (nn.Linear(3, 5), (2, 4, 3), "flatten", lambda y: y.flatten(1)),
        (nn.Linear(3, 5), (2, 3), "auto", lambda y: y),
        (nn.AdaptiveAvgPool2d(1), (2, 5, 3, 3), "none", lambda y: y.flatten(1)),
        (nn.LSTM(3, 5), (4, 2, 3), "last_token", lambda y: y[0][-1]),
        (nn.GRU(3, 5, batch_first=True), (4, 2, 3), "last_token", lambda y: y[0][:, -1]),
        (nn.TransformerEncoderLayer(4, 2, 8), (5, 2, 4), "auto", lambda y: y.mean(0)),
    ],
)
def test_pools_and_layouts(body, shape, pool, expected):
    x, body = torch.randn(shape), copy.deepcopy(body).eval()
    features = expected(body(x))
    model = headed(body, x, pool=pool)
    assert model.task_head.in_features == features.shape[-1]
    assert_close(model(x), model.task_head(features))


def test_no_pool_on_a_map_gives_a_map():
    x = torch.randn(2, 3, 6, 7)
    assert headed(nn.Conv2d(3, 5, 1), x, pool="none")(x).shape == (2, 3, 6, 7)


@pytest.mark.parametrize("pool", ["token_mean", "first_token", "last_token"])
def test_padding_on_either_side_changes_nothing(pool):
    ids = torch.tensor([[1, 2, 3]])
    model = headed(Tokens(), ids, pool=pool)
    model.embed.weight.data[0] = torch.nan
    padded = torch.tensor([[1, 2, 3, 0, 0], [0, 0, 1, 2, 3]])
    assert_close(model(padded, padded != 0), model(ids).expand(2, -1))
    assert_close(model(padded, attention_mask=padded.sign()), model(ids).expand(2, -1))
    with pytest.raises(trainprep.TrainprepError, match="mask: false"):
        model(padded, ids)


def test_torchs_padding_mask_means_the_opposite():
    entry = ZOO["transformer_encoder"]
    model, batch = headed(entry.make(), entry.batch()).eval(), entry.batch(1)
    assert_close(model(**batch)[1], model(batch["src"][1:2, :-5])[0])


@pytest.mark.parametrize("cls", [nn.Sequential, Doubling])
def test_a_container_runs_its_head_once_and_last(cls):
    x = torch.randn(2, 3, 4, 4)
    body = cls(nn.Conv2d(3, 5, 1), nn.ReLU())
    features, calls = body(x).mean((2, 3)), []
    model = headed(body, x)
    expected = model.task_head(features)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    model.task_head.register_forward_hook(lambda *_: calls.append(1))
    assert_close(model(x), expected)
    assert calls == [1]


def test_the_result_is_a_normal_module():
    ids, body = torch.tensor([[1, 2, 0], [3, 4, 5]]), Tokens().double()
    signature, optimizer = inspect.signature(body.forward), torch.optim.SGD(body.parameters())
    result = trainprep.prepare(recipe(), body, ids, optimizer)
    model = result.model
    assert (type(model), inspect.signature(model.forward)) == (Tokens, signature)
    assert list(model.state_dict()) == ["embed.weight", "task_head.weight", "task_head.bias"]
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    fresh = replayed(recipe(), result.manifest, Tokens().double())
    fresh.embed.load_state_dict(model.embed.state_dict())
    expected = model(ids, ids)
    assert expected.dtype == torch.float64
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(ids, ids), expected)
    assert_close(torch.export.export(model, (ids, ids)).module()(ids, ids), expected)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh]
    nn.init.zeros_(model.task_head.weight)
    for each in copies:
        assert_close(each.forward(ids, ids), expected)


def test_a_model_compiled_before_gets_its_head():
    x = torch.randn(2, 4)
    compiled = torch.compile(Through(nn.Linear(4, 5), torch.tanh), backend="eager")
    assert compiled(x).shape == (2, 5)
    assert headed(compiled, x)(x).shape == (2, 3)


def test_output_picks_a_part():
    def body():
        return Through(nn.Linear(4, 6), lambda y: {"wide": y, "more": [None, y[:, :2]]})

    x = torch.randn(2, 4)
    result = trainprep.prepare(recipe(), body(), x)
    assert result.model.task_head.in_features == 6
    assert [found["check"] for found in findings(result.manifest)] == ["unused_output"]
    assert headed(body(), x, output="more.1").task_head.in_features == 2
    with pytest.raises(RecipeError, match="Did you mean 'wide'"):
        headed(body(), x, output="wid")


def test_a_model_output_with_a_loss():
    batch = ZOO["gpt2"].batch()
    model = headed(ZOO["gpt2"].make(), {**batch, "labels": batch["input_ids"]}).eval()
    assert_close(model(**batch, return_dict=False), model(**batch))


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((2, 4), {"pool": "spatial_mean"}, r"head\.pool: (?s:.*)pool: none"),
        ((2, 3, 3, 4), {"pool": "first_token"}, "spatial_mean"),
        ((2, 4), {"pool": "token_man"}, "token_mean"),
        ((2, 4), {"out_features": 0}, "out_features"),
        ((2, 3, 4), {"mask": "keep"}, r"head\.mask"),
        ((4,), {}, "no floating tensor"),
        ((2, 5), {}, "failed on this batch"),
        (None, {}, "needs an example batch"),
    ],
)
def test_mistakes_leave_the_model_untouched(shape, options, words):
    model = nn.Linear(4, 4)
    with pytest.raises(RecipeError, match=words):
        headed(model, shape and torch.ones(shape), **options)
    assert not hasattr(model, "task_head")


def test_a_second_head_is_refused():
    x = torch.ones(2, 4)
    with pytest.raises(RecipeError, match="already has"):
        headed(headed(nn.Linear(4, 4), x), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fetch", "width"),
    [
        ("resnet18", "layer1", 64),
        ("googlenet", "inception4e", 832),
        ("swin_t", "features.3", 192),
        ("convnext_atto", "stages.2.blocks.1", 160),
        ("levit_128s", "stages.1.blocks.1", 256),
        ("vit_tiny", "blocks.1", 192),
        ("bert", "bert.encoder.layer.1", 32),
        ("llama", "model.layers.1", 32),
        ("t5", "decoder.block.1", 32),
        ("t5", "encoder.block.1", 32),
        ("whisper", "model.encoder.layers.1", 32),
        ("lstm", "layers.1", 32),
    ],
)
def test_a_cut_model_trains_through_its_head(name, fetch, width):
    entry = ZOO[name]
    result = trainprep.prepare(recipe(fetch), entry.make(), entry.batch())
    assert result.model.task_head.in_features == width
    assert record(result.manifest, "head")["findings"] == []
    logits = result.model(**entry.batch(1))
    assert logits.shape == (3, 3)
    logits.sum().backward()
    assert result.model.task_head.weight.grad.any()


def test_padding_does_not_reach_a_cut_berts_logits():
    entry = ZOO["bert"]
    model = headed(entry.make(), entry.batch(), fetch="bert.encoder.layer.1").eval()
    batch = entry.batch(1)
    assert_close(model(**batch)[0], model(batch["input_ids"][:1, :-5])[0])


@pytest.mark.parametrize("cut_first", [True, False])
def test_a_cut_and_a_head_compose_in_either_order(cut_first):
    x = torch.randn(2, 4)
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 6))
    features = model[0](x) if cut_first else model(x)
    stages = [("prune", {"fetch": "0"} if cut_first else {}), ("head", {"out_features": 3})]
    trainprep.prepare({"stages": dict(stages if cut_first else stages[::-1])}, model, x)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_close(each(x), model.task_head(features))


def test_later_stages_see_the_head():
    source = recipe()
    source["stages"]["init"] = {"rules": {"head": {"path": "task_head", "scheme": "ones"}}}
    source["stages"]["verify"] = {"rules": {"logits": {"path": "task_head", "max": -100}}}
    model = nn.Sequential(nn.Conv2d(3, 5, 1))
    with pytest.raises(trainprep.CheckFailed, match="task_head"):
        trainprep.prepare(source, model, torch.randn(2, 3, 4, 4))
    assert model.task_head.weight.eq(1).all()


def test_an_output_of_another_width_names_the_cause():
    model = headed(nn.Sequential(nn.Conv1d(1, 1, 1), nn.Flatten()), torch.ones(2, 1, 6))
    with pytest.raises(RuntimeError) as caught:
        model(torch.ones(2, 1, 9))
    assert "sized for 6 features on the example batch, and this call gives 9" in str(caught.value)
