"""narrow on the libraries' models, and through the rest of a run."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from torchvision.models import SwinTransformer

import trainprep
from benchmarks import _narrowed
from tests.helpers import command, record
from tests.stages.narrow_helpers import ALL, count, narrow, warnings_of
from tests.zoo import LLAMA, ZOO
from trainprep import RecipeError
from trainprep._cli import main


def made(name):
    torch.manual_seed(0)
    return _narrowed.unblinded(ZOO[name].make())


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_shrinks_to_its_masked_original(name):
    original = made(name)
    units = "inner" if name in ("swin_t", "transformer_encoder") else ALL
    model, stage = _narrowed.narrowed(original, ZOO[name].batch(), units=units, by="magnitude")
    assert "stays_whole" not in warnings_of(stage)
    _narrowed.judge(original, model, stage["changes"], ZOO[name].batch(1))


def test_the_judge_sees_mixed_heads():
    original, batch = made("bert"), ZOO["bert"].batch()
    model, stage = _narrowed.narrowed(original, batch, units="heads")
    values = model.bert.encoder.layer[0].attention.self.value
    values.weight.data = values.weight.data.roll(4, 0)
    with pytest.raises(_narrowed.Wrong, match="off by"):
        _narrowed.judge(original, model, stage["changes"], batch)


def test_swin_loses_heads_with_its_streams():
    torch.manual_seed(0)
    original = SwinTransformer([2, 2], 12, [2, 1], [3, 6], [3, 3], num_classes=3).eval()
    model, stage = _narrowed.narrowed(original, torch.randn(2, 3, 14, 14), units=ALL)
    first, last = model.features[1][1].attn, model.features[3][0].attn
    assert (first.num_heads, first.proj.in_features, last.num_heads) == (2, 8, 4)
    assert first.relative_position_bias_table.shape[1] == 2
    _narrowed.judge(original, model, stage["changes"], {"x": torch.randn(1, 3, 20, 20)})


@pytest.mark.parametrize(
    ("name", "units", "config"),
    [
        ("llama", ALL, {"hidden_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}),
        ("mixtral", ["inner", "heads"], {"intermediate_size": 48, "head_dim": 8}),
        ("gpt2", "inner", {"n_inner": 96, "n_embd": 32}),
        ("gpt2", ["heads", "stream"], {"n_inner": 128, "n_embd": 24, "n_head": 3}),
        ("t5", "heads", {"num_heads": 3, "d_kv": 8, "d_model": 32}),
    ],
)
def test_the_config_builds_the_narrowed_model(name, units, config):
    model, batch = made(name), ZOO[name].batch()
    shared = model.config
    before = shared.to_dict()
    assert narrow(model, batch, units=units)["findings"] == []
    assert {key: getattr(model.config, key) for key in config} == config
    assert shared.to_dict() == before
    rebuilt = type(model)(copy.deepcopy(model.config)).eval()
    rebuilt.load_state_dict(model.state_dict())
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True}
    ours, theirs = (
        each.generate(batch["input_ids"], return_dict_in_generate=True, **options).logits
        for each in (model, rebuilt)
    )
    torch.testing.assert_close(ours, theirs)


def test_modules_have_the_numbers_of_one_built_at_the_new_size():
    model = made("bert")
    narrow(model, ZOO["bert"].batch(), units=ALL)

    def numbers(model):
        members = ((path, vars(layer).items()) for path, layer in model.named_modules())
        return {(path, k): v for path, items in members for k, v in items if type(v) is int}

    assert numbers(model) == numbers(type(model)(model.config))


def test_widths_that_no_config_describes_are_a_warning():
    model = made("llama")
    found = warnings_of(narrow(model, ZOO["llama"].batch(), path="model.layers.1"))
    assert "no config describes" in found["config"]


def of_type(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **LLAMA | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def test_a_width_for_which_the_config_has_no_number_is_a_warning():
    found = warnings_of(narrow(of_type("bloom"), ZOO["llama"].batch()))
    assert "dense_h_to_4h" in found["config"]


def test_a_config_with_values_for_single_layers_follows():
    if not hasattr(transformers.PretrainedConfig, "per_layer_config"):
        pytest.skip("this version has none")
    sizes = {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 128}
    model = of_type("gemma4_text", **sizes, attention_k_eq_v=True, num_global_key_value_heads=1)
    narrow(model, ZOO["llama"].batch(), units=["inner", "heads"], by="magnitude")
    assert model.config.intermediate_size == model.model.layers[0].mlp.up_proj.out_features == 48


def test_a_scale_that_comes_from_the_width_is_a_warning():
    record = narrow(of_type("gemma", head_dim=8), ZOO["llama"].batch(), units="stream")
    if transformers.__version__.startswith("4."):  # its forward reads the config at each call
        assert "computes with a width from the config" in warnings_of(record)["config"]
    else:
        assert "computes other outputs" in warnings_of(record)["reload"]


def test_a_config_that_a_wrapper_holds_too_follows():
    class Wrapper(torch.nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net, self.config = net, net.config

        def forward(self, tokens):
            return self.net(tokens).logits

    model = Wrapper(made("llama"))
    assert narrow(model, torch.arange(8)[None])["findings"] == []
    assert model.config is model.net.config
    assert model.config.intermediate_size == 48


def test_heads_are_counted_in_query_heads():
    model = made("llama")
    with pytest.raises(RecipeError, match="`keep: 2` or `keep: 4`"):
        narrow(model, ZOO["llama"].batch(), units="heads", keep=3)
    narrow(model, ZOO["llama"].batch(), units="heads", keep=2)
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.out_features, attention.k_proj.out_features) == (16, 8)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_one_key_head_stays_while_its_query_heads_go(kernel):
    config = transformers.LlamaConfig(**LLAMA | {"num_key_value_heads": 1})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=kernel)
    narrow(model, ZOO["llama"].batch(1), units="heads", keep=2)
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.out_features, attention.k_proj.out_features) == (16, 8)
    assert (attention.num_key_value_groups, model.config.num_attention_heads) == (2, 2)


def test_stacked_experts_keep_a_width_that_their_kernel_takes():
    pytest.importorskip("transformers", minversion="5")  # 4 has a module for each expert
    model = made("mixtral").bfloat16()
    narrow(model, ZOO["mixtral"].batch(), keep=0.7)
    assert model.model.layers[0].mlp.experts.down_proj.shape == (4, 32, 48)


def test_without_a_batch_only_weights_can_rank():
    model = made("llama")
    with pytest.raises(RecipeError, match=r"(?s)all.by: `activation` needs a batch.*magnitude"):
        narrow(model, None)
    narrow(model, None, by="magnitude")
    assert model.config.intermediate_size == 48


def padded(batch, side):
    """With three more tokens in each row, which the mask hides."""
    fills = {"input_ids": 77, "attention_mask": 0, "labels": -100}
    pad = torch.nn.functional.pad
    return {k: pad(v, side, value=fills[k]) if k in fills else v for k, v in batch.items()}


@pytest.mark.parametrize(
    ("name", "by"), [("mixtral", "activation"), ("t5", "activation"), ("llama", "gradient")]
)
def test_padding_does_not_change_the_importance(name, by):
    batch = ZOO[name].batch(1)
    if by == "gradient":
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    plain, wider = (
        narrow(made(name), each, by=by)["details"]["groups"]
        for each in (batch, padded(batch, (2, 1)))
    )
    assert wider == plain


def test_the_narrowed_model_needs_nothing_of_trainprep():
    model = made("gpt2")
    narrow(model, ZOO["gpt2"].batch(), units=ALL)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    assert b"trainprep." not in pickle.dumps(model)


RECIPE = """
defaults: [{model: llama_tiny}, {data: tokens}, {task: causal_lm}, {optimizer: adamw}]
seed: 0
trainer: {max_steps: 2, limit_val_batches: 0}
stages:
  narrow: {batches: 1, rules: {all: {keep: 0.5, units: [inner, heads, stream]}}}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(RECIPE)

    def run(folder, *overrides, status=0):
        assert main(["recipe.yaml", f"hydra.run.dir={folder}", *overrides]) == status
        return json.loads((tmp_path / folder / "manifest.json").read_text())

    return run


def test_a_plan_has_the_sizes_of_the_run(run):
    planned, real = run("planned", "mode=plan"), run("real")
    assert planned["parameters"] == real["parameters"]
    assert planned["parameters"]["after"] < planned["parameters"]["before"] / 2
    assert "which units stay" in record(planned, "narrow")["unknown"]


def test_a_fit_is_loaded_resumed_and_exported(run):
    first = run("first", "mode=fit", "save.format=pretrained")
    loaded = trainprep.load("first", trust=True).eval()
    exported = transformers.AutoModelForCausalLM.from_pretrained("first/pretrained")
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(exported(tokens).logits, loaded(tokens).logits)
    assert count(exported) == first["parameters"]["after"]
    run("second", "mode=fit", "ckpt_path=first/checkpoints/last.ckpt", "trainer.max_steps=3")
    assert count(trainprep.load("second", trust=True)) == count(loaded)


def test_an_export_that_cannot_reload_is_refused_before_training(run, tmp_path):
    only = ["+stages.narrow.rules.all.path=model.layers.0.mlp"]
    only += ["stages.narrow.rules.all.units=inner"]
    run("out", "mode=fit", "save.format=pretrained", *only, status=2)
    assert not list(tmp_path.glob("out/**/*.ckpt"))


def test_loaded_weights_stay_loaded(tmp_path):
    model = made("llama")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    stages = {
        "build": {"weights": str(tmp_path / "weights.pt")},
        "narrow": {"rules": {"all": {"keep": 0.5}}},
        "init": {"rules": {"all": {"type": "linear", "scheme": "zeros", "optional": True}}},
    }
    result = trainprep.prepare({"stages": stages}, made("llama"), ZOO["llama"].batch())
    change, weights = record(result.manifest, "narrow")["changes"][0], model.state_dict()
    new = result.model.state_dict()[change["path"]]
    assert torch.equal(new, weights[change["path"]][change["kept"]])


@pytest.mark.slow
def test_two_ranks_train_the_same_narrowed_model(run, tmp_path):
    overrides = ["mode=fit", "trainer.accelerator=cpu", "trainer.devices=2", "trainer.strategy=ddp"]
    overrides += ["hydra.run.dir=out", "+stages.narrow.rules.all.by=random"]
    done = command("recipe.yaml", *(f"++{o.lstrip('+')}" for o in overrides), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert count(trainprep.load("out", trust=True)) == run("one")["parameters"]["after"]
