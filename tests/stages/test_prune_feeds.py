"""Feeds, and `feed_only`."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainprep
from tests.cuts import assert_close, cut, hooked, judge, pickled, tensors
from tests.stages.test_prune import Net, X, chain, owners
from tests.zoo import ZOO
from trainprep.core._cut import CutError

H = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))


def test_a_feed_drops_what_only_produced_it():
    model, record = judge(Net(chain), [{"x": X}, {"x": X[:3]}], None, "b")
    assert owners(model) == ["c"] and record["details"]["needed_inputs"] == []
    assert {change["rule"] for change in record["changes"]} == {"feed"}
    for x in (X, X.to("meta")):
        assert torch.equal(model(x, feed={"b": H}), model.c(H))


def test_a_fed_tensor_is_not_overwritten_and_gets_its_gradient():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))
    cut(model, X, feed=0)
    fed = H.clone().requires_grad_()
    model(X, feed={"0": fed}).sum().backward()
    assert torch.equal(fed, H) and fed.grad.any()


def test_a_value_both_fed_and_fetched_comes_back_as_fed():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))
    cut(model, X, feed={"h": 0}, fetch=[0, 2])
    assert torch.equal(model(X, feed={"h": H})["0"], H)


def test_several_feeds_and_calls_of_a_reused_module():
    def forward(m, x):
        return m.c(m.a(m.a(x)) + m.b(x))

    model = Net(forward)
    cut(model, X, feed=["a:0", "b"])
    assert owners(model) == ["a", "c"]
    assert torch.equal(model(X.to("meta"), feed={"a:0": H, "b": X}), model.c(model.a(H) + X))


def test_a_feed_may_be_the_whole_tuple():
    entry = ZOO["lstm"]
    original, batch = entry.make().eval(), entry.batch()
    model = copy.deepcopy(original)
    cut(model, batch, feed="layers.0")
    fed, expected = hooked(original, batch, ["layers.0", None])
    assert_close([model(**batch, feed={"layers.0": v}) for v in (fed, fed[0])], [expected] * 2)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (None, r"got no feed.\n.*feed=\{'b': ...\}"),
        (H, "got a Tensor as `feed`"),
        ({}, "the feed 'b' is missing"),
        ({"b": H, "bb": H}, "no feed 'bb'"),
        ({"b": H[:2]}, r"has the shape \[2, 8\], but .* \[6, 8\]"),
        ({"b": [1.0]}, "is a list, not a tensor"),
        ({"b": None}, "needs the values of"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(feed, message):
    cut(model := Net(chain), X, feed="b")
    with pytest.raises(CutError, match=message):
        model(X, feed=feed)


def skipping(m, x):
    early = m.a(x)
    return m.c(m.b(early) + early)


def test_a_skip_connection_around_the_feed():
    model, record = judge(Net(skipping), [{"x": X}], "c", "b")
    assert owners(model) == ["a", "c"] and record["details"]["needed_inputs"] == ["x"]
    with pytest.raises(CutError, match="needs the values of the input 'x'"):
        model(X.to("meta"), feed={"b": H})
    with pytest.raises(trainprep.RecipeError, match=r"input 'x'(.|\n)*bypasses .* through 'a'"):
        cut(model := Net(skipping), X, feed="b", feed_only=True)
    assert owners(model) == ["a", "b", "c"]


def looped(m, x):
    out = torch.zeros(x.shape, dtype=x.dtype)
    for row in range(len(x)):
        out[row] = m.a(x[row])
    return m.c(m.b(out.relu()) + (out if len(x) == 2 else 0))


def test_a_buffer_that_only_the_dropped_part_fills():
    model, _ = judge(Net(looped), [{"x": X}], None, "b")
    assert owners(model) == ["c"]
    with pytest.raises(CutError, match="needs the values of"):
        model(X[:2], feed={"b": H[:2]})


def test_an_input_that_the_dropped_part_writes_to():
    model = Net(lambda m, x: m.c(m.b(x.add_(m.a.bias))))
    cut(model, X, feed="b")
    given = X.clone()
    assert torch.equal(model(given, feed={"b": H}), model.c(H)) and torch.equal(given, X)


def experts(m, x):
    out, choice = torch.zeros_like(x), m.c(x)[:, 0] > 0
    for layer, rows in ((m.a, choice.nonzero()[:, 0]), (m.b, (~choice).nonzero()[:, 0])):
        if len(rows):
            out.index_add_(0, rows, layer(x[rows]))
    return out


@pytest.mark.parametrize("feed", ["1", "2"])
def test_routing_before_the_feed_keeps_nothing(feed):
    original = nn.Sequential(nn.Linear(8, 8), Net(experts), Net(experts), nn.Linear(8, 8))
    model, record = judge(original, [{"input": X}, {"input": H[:5]}], None, feed)
    assert min(owners(model)) > feed + "~" and record["details"]["needed_inputs"] == []


def test_a_module_that_leaves_a_note_of_what_it_read_is_not_skipped():
    def noting(m, x):
        m.scale = round(m.a(x).sum().item())
        return m.b(x)

    original = Net(lambda m, x: m.a(m.first(x) * m.first.scale), "a", first=Net(noting, "ab"))
    model, _ = judge(original, [{"x": X}, {"x": 9 * H}], None, "first")
    assert owners(model) == ["a", "first.a"]


def test_a_dropped_module_may_read_its_first_parameter():
    stem = Net(lambda m, x: m.a(x.to(next(m.parameters()).dtype)), "a")
    model, _ = judge(Net(lambda m, x: m.a(m.stem(x)), "a", stem=stem), [{"x": X}], None, "stem")
    assert owners(model) == ["a"] and not list(model.stem.parameters())


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4))
        self.body = nn.Sequential(nn.Conv2d(4, 5, 3, 1, 1), nn.BatchNorm2d(5))

    def forward(self, image, scale=1.0):
        return F.interpolate(self.body(self.stem(image) * scale), image.shape[-2:])


def test_feed_only_takes_cached_features_of_any_size():
    original = Segmenter()
    model = copy.deepcopy(original)
    inputs = {"image": torch.randn(2, 3, 8, 8), "scale": 2.0}
    cut(model, inputs, feed="stem", fetch="body", feed_only=True)
    features = torch.randn(5, 4, 7, 3)
    expected = original.body(features * 2)
    for got in (model(features), model(stem=features), pickled(model)(feed={"stem": features})):
        assert torch.equal(got, expected)
    assert model.double()(features.double()).dtype == torch.float64
    assert list(inspect.signature(model.forward).parameters) == ["stem"]
    with pytest.raises(CutError, match=r"should have the shape \[any, 4, any, any\]"):
        model(inputs["image"])


def test_feed_only_is_refused_where_the_inputs_shape_is_needed():
    with pytest.raises(trainprep.RecipeError, match="the shape of the input 'image' is still"):
        cut(Segmenter(), torch.randn(2, 3, 8, 8), feed="stem", feed_only=True)


def test_feed_only_with_several_feeds():
    model = Net(lambda m, x: m.c(m.a(x) - m.b(x)).view(len(x), 2, 4))
    cut(model, X, feed={"left": "a", "right": "b"}, feed_only=True)
    assert torch.equal(model(X[:3], right=H[:3]), model.c(X[:3] - H[:3]).view(3, 2, 4))


def test_feed_only_on_a_language_model_takes_positions_from_the_features():
    entry, options = ZOO["llama"], {"feed": "model.layers.0", "feed_only": True}
    original = entry.make().eval()
    with pytest.raises(trainprep.RecipeError, match="values of the input 'attention_mask'"):
        cut(original, entry.batch(), **options)
    model, batch = copy.deepcopy(original), {"input_ids": entry.batch(1)["input_ids"]}
    cut(model, {"input_ids": entry.batch()["input_ids"]}, **options)
    fed, expected = hooked(original, batch, ["model.layers.0", None])
    assert_close(model(tensors(fed)[0]).logits, expected.logits)


def test_a_second_cut():
    def five():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))

    whole = five()
    cut(model := five(), X, fetch=3)
    cut(model, X, feed=0, fetch=3)
    assert torch.equal(model(X, feed={"0": H}), whole[1:4](H))
    cut(model, {"input": X, "feed": {"0": H}}, feed=1, fetch=2)
    assert owners(model) == ["2"]
    assert torch.equal(pickled(model)(X, feed={"1": H}), whole[2](H))

    stages = {"a": {"feed": 0}, "b": {"fetch": 3}, "c": {"feed": 1, "feed_only": True}}
    stages = {name: {"kind": "prune", **options} for name, options in stages.items()}
    model = trainprep.prepare({"stages": stages}, five(), X).model
    assert torch.equal(model(H[:2]), whole[2:4](H[:2]))


def features(count):
    return torch.utils.data.TensorDataset(torch.randn(count, 4, 5, 5), torch.zeros(count))


def images(count):
    return torch.utils.data.TensorDataset(torch.randn(count, 3, 12, 12), torch.zeros(count))


@pytest.mark.parametrize(
    ("feed_only", "data"),
    [(False, None), (False, "images"), (True, None), (True, "images"), (True, "features")],
)
def test_later_stages_get_batches_that_the_cut_model_takes(feed_only, data):
    recipe = {
        "inputs": {"image": {"shape": [4, 3, 8, 8]}},
        "data": data and {"_target_": f"{__name__}.{data}", "count": 6},
        "stages": {
            "prune": {"feed": "stem", "fetch": "body", "feed_only": feed_only},
            "head": {"out_features": 3},
            "init": {
                "rules": {"all": {"type": "conv", "scheme": "kaiming_normal", "activation": "auto"}}
            },
            "verify": {},
        },
    }
    result = trainprep.prepare(recipe, Segmenter())
    verify = result.manifest["stages"][-1]
    seen = {layer["path"] for layer in verify["details"]["layers"]}
    assert {"body", "task_head"} <= seen and "stem.0" not in seen and not verify["findings"]
    fed = torch.randn(2, 4, 4, 4)
    got = (
        result.model(fed)
        if feed_only
        else result.model(torch.randn(2, 3, 8, 8), feed={"stem": fed})
    )
    assert got.shape == (2, 3)


def test_a_dropped_block_may_read_values_on_a_path_that_was_not_recorded():
    def guarded(m, x):
        h = m.a(x)
        return h.clamp(-9, 9) if h.dtype == torch.float64 and not h.isfinite().all() else h

    original = nn.Sequential(Net(guarded, "a"), Net(guarded, "a"), nn.Linear(8, 8))
    assert owners(judge(original, [{"input": X}], None, "1")[0]) == ["2"]


def test_an_input_that_is_read_unseen_stays_needed():
    model = Net(lambda m, x: m.b(m.a(x)) * (type(x) is torch.Tensor), "ab")
    assert cut(model, X, feed="a")["details"]["needed_inputs"] == ["x"]
    assert torch.equal(model(X, feed={"a": H}), model.b(H))


def test_packed_sequences_before_the_feed():
    def encode(m, x):
        lengths = torch.arange(len(x), 0, -1).clamp(max=2)
        packed = nn.utils.rnn.pack_padded_sequence(m.a(x).expand(2, -1, -1), lengths)
        return m.rnn(packed)[1][0]

    encoder = Net(encode, "a", rnn=nn.GRU(8, 4))
    original = nn.Sequential(encoder, nn.Linear(4, 2))
    assert owners(judge(original, [{"input": X}, {"input": X[:3]}], None, "0")[0]) == ["1"]
