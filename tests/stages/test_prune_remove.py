"""`remove`."""

import copy
import gc
import pickle
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import trainprep
from tests.cuts import cut
from tests.stages.test_prune import Net, X, chain, owners
from tests.zoo import LLAMA, ZOO, hub
from trainprep.core._cut import needs_runtime


def stack():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh())


def test_remove_leaves_a_plain_model_and_needs_no_batch():
    original = stack()
    model = copy.deepcopy(original)
    optimizer = torch.optim.SGD(model.parameters())
    record = cut(model, None, optimizer, remove=[2, 3])
    assert len(model) == 2 and torch.equal(model(X), original[:2](X))
    assert [change["path"] for change in record["changes"]] == ["2.weight", "2.bias", "3"]
    assert len(optimizer.param_groups[0]["params"]) == 2
    assert not any(copy.deepcopy(model).load_state_dict(original.state_dict()))
    assert not needs_runtime(model) and b"trainprep." not in pickle.dumps(model)
    pickle.loads(pickle.dumps(model)).load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("remove", "message"),
    [
        ("body", r"Its own entries are 'body.\*'"),
        ("a", "no entry of a ModuleList or Sequential"),
        ("body.9", "matches no layer"),
        ("narrow.1", "no longer runs"),
    ],
)
def test_what_cannot_be_removed(remove, message):
    narrow = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 8))
    model = Net(lambda m, x: chain(m, m.narrow(m.body(x))), body=stack(), narrow=narrow)
    expected = model(X)
    with pytest.raises(trainprep.RecipeError, match=message):
        cut(model, X, remove=remove)
    assert torch.equal(model(X), expected)


def test_remove_together_with_a_feed():
    record = cut(model := stack(), X, remove=3, feed=1)
    assert owners(model) == ["2"] and torch.equal(model(X, feed={"1": X}), model[2](X))
    assert record["details"]["flops"] == {"before": 2 * 768, "after": 768}


def test_a_modules_own_count_follows():
    cut(model := ZOO["transformer_encoder"].make(), None, remove="layers.2")
    assert model.num_layers == 2


MODELS = {
    **{name: ZOO[name].make for name in ("gpt2", "llama", "distilbert", "t5", "whisper")},
    "qwen": hub("Qwen3ForCausalLM", "Qwen3Config", head_dim=8, **LLAMA),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "remove"),
    [
        ("gpt2", "re:transformer.h.[12]"),
        ("llama", "model.layers.2"),
        ("qwen", "model.layers.2"),
        ("distilbert", "distilbert.transformer.layer.2"),
        ("t5", "decoder.block.2"),
        ("t5", "encoder.block.2"),
        ("t5", ["encoder.block.2", "re:decoder.block.[12]"]),
        ("whisper", "model.decoder.layers.2"),
    ],
)
def test_a_shortened_language_model_trains_generates_and_reloads(name, remove, tmp_path):
    model, batch = MODELS[name]().eval(), ZOO.get(name, ZOO["llama"]).batch()
    config, settings = model.config, model.config.to_dict()
    record = cut(model, batch, remove=remove)
    # transformers sizes T5's cache by the encoder's depth, in any model that it builds.
    expected = ["no_cache"] if remove == "encoder.block.2" else []
    assert [found["check"] for found in record["findings"]] == expected
    assert config.to_dict() == settings
    assert record["details"]["flops"]["after"] < record["details"]["flops"]["before"]
    model.save_pretrained(tmp_path)
    reloaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reloaded(**batch).logits, model(**batch).logits)
    if name not in ("distilbert", "whisper"):
        generate = {"inputs": batch["input_ids"], "max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(**generate), reloaded.generate(**generate))
    model.train()(**batch).logits.square().sum().backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("copy_of", [lambda model: model, copy.deepcopy])
def test_an_entry_that_takes_a_removed_ones_place_is_loaded(copy_of, tmp_path):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    full = copy.deepcopy(model.state_dict())
    cut(model, None, remove=["3", "4"])
    model = copy_of(model).append(nn.Linear(8, 8))
    assert not any(model.load_state_dict(model.state_dict()))
    assert not any(model.load_state_dict(full)) and torch.equal(model[3].bias, full["3.bias"])
    nn.init.zeros_(model[3].bias)
    torch.save(full, file := tmp_path / "full.pt")
    trainprep.prepare({"stages": {"build": {"weights": str(file), "strict": True}}}, model)
    assert torch.equal(model[3].bias, full["3.bias"])


def test_a_shortened_model_is_freed_without_a_collection():
    model = stack()
    cut(model, None, remove=[2, 3])
    gc.collect()
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None


def test_a_config_that_is_not_edited_stays_the_callers_own():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    for index, layer in enumerate(model):
        layer.layer_idx = index
    model.config = config = SimpleNamespace(lock=threading.Lock())  # which cannot be copied
    trainprep.prepare({"stages": {"prune": {"remove": "1"}}}, model, torch.randn(2, 4))
    assert model.config is config and model[1].layer_idx == 1
