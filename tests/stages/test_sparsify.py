"""Which weights sparsify sets to zero, and what it refuses."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import trainprep
from tests.helpers import findings, record
from trainprep import RecipeError


def sparsify(model, inputs=None, *, later=(), **rule):
    stages = {"sparsify": {"rules": {"all": rule}}, **dict(later)}
    return trainprep.prepare({"stages": stages}, model, inputs).manifest


def mlp():
    return nn.Sequential(
        nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)
    )


def checks(manifest):
    return [found["check"] for found in findings(manifest)]


def is_two_of_four(weight, axis):
    return bool(((weight == 0).movedim(axis, -1).reshape(-1, 4).sum(1) == 2).all())


def lowest_of_rows(scores, count):
    return torch.zeros_like(scores).scatter(1, scores.argsort(1)[:, :count], 1).bool()


def language_model(kind, **config):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 40}
    config = transformers.AutoConfig.for_model(kind, **sizes, **config)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama(**config):
    return language_model("llama", intermediate_size=32, **config)


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_magnitude_chooses_what_torch_does(scope):
    model = mlp()
    theirs = copy.deepcopy(model)
    weights = [(layer, "weight") for layer in theirs[::2]]
    for pool in [weights] if scope == "global" else [[each] for each in weights]:
        prune.global_unstructured(pool, prune.L1Unstructured, amount=0.6)
    manifest = sparsify(model, type="linear", amount=0.6, scope=scope)
    for ours, other in zip(model[::2], theirs[::2], strict=True):
        assert torch.equal(ours.weight, other.weight) and torch.equal(ours.bias, other.bias)
    zeros = [int((layer.weight == 0).sum()) for layer in model[::2]]
    assert [change["zeros"] for change in record(manifest, "sparsify")["changes"]] == zeros
    assert list(model.state_dict()) == list(mlp().state_dict())


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_equal_values_lose_just_the_amount(scope):
    model = mlp().bfloat16()
    for layer in model[::2]:
        layer.weight.data = layer.weight.sign() * (1 + (torch.rand(layer.weight.shape) > 0.7))
    sparsify(model, amount=0.25, scope=scope)
    assert sum(int((layer.weight == 0).sum()) for layer in model[::2]) == 448 // 4


def scaled_batches():
    generator = torch.Generator().manual_seed(0)
    rows = [
        torch.randn(5, 8, generator=generator) * torch.randn(8, generator=generator) for _ in "abcd"
    ]
    return torch.utils.data.DataLoader(rows, batch_size=None)


def test_wanda_is_the_default_with_data_and_sums_over_the_batches():
    model = mlp()
    x = torch.cat(list(scaled_batches())[:3])
    scores = [model[i].weight.abs() * model[:i](x).norm(dim=0) for i in (0, 2)]
    stage = {"rules": {"all": {"path": ["0", "2"], "amount": 0.5}}, "batches": 3}
    recipe = {"data": {"_target_": f"{__name__}.scaled_batches"}, "stages": {"sparsify": stage}}
    stored = record(trainprep.prepare(recipe, model).manifest, "sparsify")
    for layer, score in zip(model[:3:2], scores, strict=True):
        assert torch.equal(layer.weight == 0, lowest_of_rows(score, layer.in_features // 2))
    assert len(json.dumps([stored["plan"], stored["details"]])) < 600


@pytest.mark.parametrize("side", ["left", "right"])
def test_wanda_chooses_alike_with_and_without_padding(side):
    model, ids = llama(), torch.randint(1, 40, (3, 6))
    padded, pad = copy.deepcopy(model), (5, 0) if side == "left" else (0, 5)
    wide = nn.functional.pad(ids, pad)
    rule = {"type": "linear", "amount": 0.5, "by": "wanda"}
    sparsify(model, {"input_ids": ids}, **rule)
    sparsify(padded, {"input_ids": wide, "attention_mask": (wide > 0).long()}, **rule)
    assert all(map(torch.equal, model.parameters(), padded.parameters()))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_convolution_is_ranked_and_patterned_along_its_input_channels(kind, groups):
    layer, x = kind(8, 6, 3, groups=groups), torch.randn(2, 8, 5, 5)
    x[:, [0, 3, 5, 6]] *= 1e-6
    sparsify(layer, x, pattern="2:4", by="wanda")
    assert is_two_of_four(layer.weight, 0 if layer.transposed else 1)
    x.requires_grad_()
    layer(x).square().sum().backward()
    assert (x.grad.abs().sum((0, 2, 3)) == 0).nonzero().flatten().tolist() == [0, 3, 5, 6]


def test_conv1d_has_its_inputs_first():
    model = language_model("gpt2")
    sparsify(model, type="linear", exclude="lm_head", pattern="2:4")
    block = model.transformer.h[0]
    assert is_two_of_four(block.attn.c_attn.weight, 0) and is_two_of_four(
        block.attn.c_proj.weight, 0
    )
    assert model.transformer.wte.weight.all()


@pytest.mark.parametrize("way", ["eager", "grouped_mm"])
def test_each_expert_of_a_stack_is_ranked_by_its_own_tokens(way):
    sizes = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 3}
    model = language_model("mixtral", **sizes)
    if not any(name.endswith("experts.gate_up_proj") for name in model.state_dict()):
        pytest.skip("needs a transformers that stacks its experts")
    experts, ids, seen = model.model.layers[0].mlp.experts, torch.randint(40, (2, 12)), []
    model.set_experts_implementation(way)
    with experts.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        model(ids)
    norms = [seen[0][(seen[1] == expert).any(1)].norm(dim=0) for expert in range(3)]
    scores = (experts.gate_up_proj.abs() * torch.stack(norms)[:, None]).flatten(0, 1)
    assert checks(sparsify(model, ids, type="linear", amount=0.5, by="wanda")) == []
    assert torch.equal(experts.gate_up_proj.flatten(0, 1) == 0, lowest_of_rows(scores, 8))


class Turned(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return x @ self.kernel


def test_the_forward_tells_the_axis_of_a_layer_of_ones_own():
    model = Turned()
    with pytest.raises(RecipeError, match="cannot tell which axis holds the inputs of kernel"):
        sparsify(model, pattern="2:4")
    sparsify(model, torch.randn(2, 8), pattern="2:4")
    assert is_two_of_four(model.kernel, 0)


def test_the_slices_of_a_fused_projection_have_their_own_inputs():
    attention = nn.MultiheadAttention(8, 2)
    query, memory = torch.randn(3, 2, 8), torch.randn(5, 2, 8)
    query[..., :4] *= 1e-6
    memory[..., 4:] *= 1e-6
    sparsify(attention, (query, memory, memory), type="linear", amount=0.5, by="wanda")
    zeros = attention.in_proj_weight == 0
    assert zeros[:8, :4].all() and zeros[8:, 4:].all() and zeros.sum() == 96


@pytest.mark.parametrize("kind", ["lstm", "encoder"])
def test_wanda_sees_into_layers_that_torch_fuses(kind):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.LSTM(8, 8, 2) if kind == "lstm" else encoder, torch.randn(3, 5, 8)
    x[..., :4] *= 1e-6
    assert checks(sparsify(model, x, amount=0.5, by="wanda")) == []
    assert not next(model.parameters())[:, :4].any() and torch.backends.mkldnn.enabled


def test_a_tied_head_says_that_the_embedding_is_hit_too():
    model = llama(tie_word_embeddings=True)
    (found,) = findings(sparsify(model, type="linear", amount=0.5))
    assert found["check"] == "tied" and "the embedding gets the zeros" in found["message"]
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_what_a_rule_cannot_do_as_asked_is_said():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    ids = torch.arange(9)
    assert checks(sparsify(copy.deepcopy(model), ids, amount=0.5, by="wanda")) == ["no_inputs"]
    assert checks(sparsify(copy.deepcopy(model), type="linear", pattern="2:4")) == ["stays_dense"]
    model[2].weight.data *= 1e-6
    assert checks(sparsify(copy.deepcopy(model), amount=0.3, scope="global")) == ["emptied"]
    model[2].weight.data.zero_()
    assert checks(sparsify(model, amount=0.5)) == ["stays_dense"]


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ({}, "needs `amount` or `pattern`"),
        ({"amount": 0.5, "pattern": "2:4"}, "has both"),
        ({"amount": 50}, "write 0.5"),
        ({"amount": 1}, "below 1"),
        ({"pattern": 124}, "with the quotes"),
        ({"pattern": "4:4"}, "less than M"),
        ({"pattern": "2:5"}, "does not divide"),
        ({"pattern": "2:4", "scope": "global"}, "same share of every layer"),
        ({"amount": 0.5, "by": "wanda"}, "needs a batch"),
        ({"amount": 0.5, "param": "bias"}, "selects no weight"),
    ],
)
def test_a_mistake_is_refused_and_the_model_is_untouched(rule, text):
    model = mlp()
    with pytest.raises(RecipeError, match=f"(?s)stages.sparsify.rules.all.*{text}"):
        sparsify(model, **rule)
    assert all(parameter.all() for parameter in model.parameters())


@pytest.mark.parametrize(
    "wrap", [lambda m: prune.identity(m, "weight"), parametrizations.weight_norm]
)
@pytest.mark.parametrize("keys", [{"type": "linear"}, {"param": "weight"}])
def test_a_computed_weight_is_refused(wrap, keys):
    model = mlp()
    wrap(model[2])
    with pytest.raises(RecipeError, match=r"cannot make 2\.weight sparse"):
        sparsify(model, amount=0.5, **keys)
    sparsify(model, amount=0.5, exclude="2", **keys)


@pytest.mark.parametrize(
    "keys", [{"param": "weight"}, {"path": "0.weight"}, {"path": "0.weight_orig"}]
)
def test_freezing_reaches_the_weight_behind_torchs_mask(keys):
    model = mlp()
    prune.l1_unstructured(model[0], "weight", 0.5)
    rules = {"frozen": {**keys, "set": {"requires_grad": False}}}
    trainprep.prepare({"stages": {"setattr": {"rules": rules}}}, model)
    assert not model[0].weight_orig.requires_grad and model[0].bias.requires_grad


def test_a_plan_counts_the_zeros_without_weights():
    stage = {"rules": {"all": {"type": "linear", "pattern": "2:4"}}}
    recipe = {
        "mode": "plan",
        "model": {"_target_": f"{__name__}.mlp"},
        "stages": {"sparsify": stage},
    }
    planned = record(trainprep.prepare(recipe).manifest, "sparsify")
    assert planned["metrics"] == {"zeros": 224, "sparsity": 0.5}
