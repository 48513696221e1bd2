"""A config after `remove` describes the model, or the run says that it does not."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn

import trainprep
from tests.cuts import awake, cut
from tests.pipeline.test_storage import TOKENS, run
from tests.stages.test_prune_depth import checks

IDS = {"input_ids": torch.randint(3, 60, (2, 8), generator=torch.Generator().manual_seed(0))}
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 4, "vocab_size": 100}
TEXT = SIZES | {"intermediate_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
MOE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 4}
PER_LAYER = {"vocab_size_per_layer_input": 100, "hidden_size_per_layer_input": 4}
SLIDING, FULL = "sliding_attention", "full_attention"


def build(name, **options):
    if (cls := getattr(transformers, name, None)) is None:
        pytest.skip(f"this version of transformers has no {name}")
    torch.manual_seed(0)
    return awake(cls(cls.config_class(**options))).eval()


def skipping(model, path, batch):
    """The outputs of a copy in which a block returns its input."""

    def skip(block, args, output):
        return (args[0], *output[1:]) if isinstance(output, tuple) else args[0]

    model = copy.deepcopy(model)
    model.get_submodule(path).register_forward_hook(skip)
    return model(**batch)[0]


def reloaded(model, folder):
    model.save_pretrained(folder)
    again, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return again


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "index", "blocks", "options"),
    [
        ("GPT2LMHeadModel", 0, "transformer.h", SIZES),
        ("Qwen3MoeForCausalLM", 1, "model.layers", LLAMA | MOE | {"mlp_only_layers": [1, 2]}),
        (
            "Gemma2ForCausalLM",
            1,
            "model.layers",
            LLAMA | {"sliding_window": 3, "layer_types": [SLIDING, FULL, FULL, SLIDING]},
        ),
        (
            "MiniCPM3ForCausalLM",
            3,
            "model.layers",
            TEXT | {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8},
        ),
        ("LongformerModel", 1, "encoder.layer", TEXT | {"attention_window": [4, 8, 16, 8]}),
        (
            "NemotronHForCausalLM",
            1,
            "model.layers",
            LLAMA | MAMBA | {"layers_block_type": ["mamba", "attention", "mamba", "attention"]},
        ),
        (
            "Gemma4ForCausalLM",
            1,
            "model.layers",
            LLAMA | PER_LAYER | {"global_head_dim": 32, "layer_types": [SLIDING] * 2 + [FULL] * 2},
        ),
        (
            "GPTNeoForCausalLM",
            1,
            "transformer.h",
            {"hidden_size": 32, "num_heads": 2, "num_layers": 4, "vocab_size": 100}
            | {"window_size": 3, "attention_types": [[["global", "local"], 2]]},
        ),
        (
            "T5ForConditionalGeneration",
            0,
            "decoder.block",
            {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 4, "num_heads": 2}
            | {"vocab_size": 100, "decoder_start_token_id": 0},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value[0].isupper() else "",
)
def test_the_blocks_that_stay_compute_the_same_also_after_a_reload(
    name, blocks, options, index, tmp_path
):
    model = build(name, **options)
    batch = IDS | ({"decoder_input_ids": IDS["input_ids"]} if name.startswith("T5") else {})
    expected, full = skipping(model, f"{blocks}.{index}", batch), copy.deepcopy(model.state_dict())
    record = cut(model, batch, remove=f"{blocks}.{index}")
    assert not record["findings"] and "config" not in record.get("unknown", "")
    for each in (model, reloaded(model, tmp_path)):
        torch.testing.assert_close(each(**batch)[0], expected)
    if not name.startswith("Gemma4"):  # its embeddings have lost a block's columns
        model.load_state_dict(full)
        torch.testing.assert_close(model(**batch)[0], expected)
    if model.can_generate():
        steps = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        cached, uncached = (model.generate(**IDS, **steps, use_cache=on) for on in (True, False))
        torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("index", "outputs"), [(1, [2, 3]), (3, [3])])
def test_a_backbones_outputs_follow_their_blocks(index, outputs, tmp_path):
    model = build(
        "DINOv3ViTBackbone",
        **SIZES,
        image_size=32,
        num_register_tokens=1,
        out_features=["stage3", "stage4"],
    )
    batch = {"pixel_values": torch.randn(1, 3, 32, 32)}
    assert not cut(model, batch, remove=f"**.layer.{index}")["findings"]
    again = reloaded(model, tmp_path)
    assert again.out_features == model.out_features == [f"stage{n}" for n in outputs]
    torch.testing.assert_close(again(**batch).feature_maps, model(**batch).feature_maps)


def test_a_list_of_any_name_follows_and_one_that_is_as_long_by_chance_does_not():
    lists = {"notes": list("abcd"), "eos_token_id": [2, 3, 4, 5], "probe_layers": [0, 1, 3]}
    cut(model := build("LlamaForCausalLM", **LLAMA | lists), None, remove="model.layers.1")
    assert [getattr(model.config, name) for name in lists] == [list("acd"), [2, 3, 4, 5], [0, 2]]
    convs = {"conv_dim": [8] * 4, "conv_stride": [2] * 4, "conv_kernel": [3] * 4}
    model = build("Wav2Vec2Model", **TEXT, **convs, num_conv_pos_embedding_groups=2)
    record = cut(model, {"input_values": torch.randn(1, 400)}, remove="encoder.layers.1")
    assert not record["findings"] and list(model.config.conv_stride) == [2] * 4


def test_a_list_of_indices_follows_though_some_are_past_the_last_block():
    lists = {"probe_layers": [1, 3, 8], "probe_indexes": [2, 5, 8, 11]}
    cut(model := build("LlamaForCausalLM", **LLAMA | lists), None, remove="model.layers.1")
    assert [getattr(model.config, name) for name in lists] == [[2, 7], [2, 8, 11]]
    sizes = {"image_size": 64, "window_size": 2, "mlp_dim": 16, "output_channels": 8}
    model = build("SamVisionModel", **SIZES, **sizes, global_attn_indexes=[2, 5, 8, 11])
    assert not cut(model, None, remove="vision_encoder.layers.1")["findings"]
    assert model.config.global_attn_indexes == [1, 4, 7, 10]  # as its constructor reads them


def test_a_tensor_with_a_part_between_each_two_blocks_loses_one(tmp_path):
    model = build("YolosModel", **TEXT, image_size=[32, 32], num_detection_tokens=2)
    batch = {"pixel_values": torch.randn(1, 3, 32, 32)}
    (path,) = (name for name in model.state_dict() if name.endswith("mid_position_embeddings"))
    parts = model.get_parameter(path)
    assert not cut(model, batch, remove="encoder.layer.1")["findings"]
    assert torch.equal(model.get_parameter(path), parts[[0, 2]])
    torch.testing.assert_close(reloaded(model, tmp_path)(**batch)[0], model(**batch)[0])


def test_a_block_that_is_spread_over_several_lists_goes_as_the_refusal_says(tmp_path):
    model = build("XLMModel", emb_dim=32, n_heads=2, n_layers=3, vocab_size=100)
    entries = [f"{name}.1" for name in ("ffns", "attentions", "layer_norm1", "layer_norm2")]
    with pytest.raises(trainprep.RecipeError, match=re.escape(f"run with `remove: {entries}`")):
        cut(model, IDS, remove="ffns.1")
    assert not cut(model, IDS, remove=entries)["findings"]
    torch.testing.assert_close(reloaded(model, tmp_path)(**IDS)[0], model(**IDS)[0])


def scaled_gpt2():
    pytest.importorskip("transformers", minversion="5")  # 4 stores no scale that could go stale
    return build("GPT2LMHeadModel", **SIZES, scale_attn_by_inverse_layer_idx=True)


def japanese():
    return build("GPTNeoXJapaneseForCausalLM", **SIZES, bos_token_id=1, eos_token_id=2)


class Windowed(transformers.MistralForCausalLM):
    """Every other block has a window, which is longer than the example."""

    def __init__(self, config):
        super().__init__(config)
        for index, block in enumerate(self.model.layers):
            block.window = 64 if index % 2 else None
            block.register_forward_pre_hook(lambda m, args: (args[0][:, : m.window], *args[1:]))


def windowed():
    return Windowed(transformers.MistralConfig(**LLAMA)).eval()


@pytest.mark.parametrize(
    ("make", "block", "reason"),
    [
        (scaled_gpt2, "transformer.h.1", "transformer.h.1.attn.scaling"),
        (japanese, "gpt_neox_japanese.layers.3", "dense_bias"),
        (windowed, "model.layers.1", "model.layers.1.window"),
    ],
)
def test_what_no_config_describes_is_a_finding_and_is_refused_before_training(
    make, block, reason, tmp_path, capsys
):
    (found,) = cut(model := make(), IDS, remove=block)["findings"]
    assert found["check"] == "reload" and reason in found["message"]
    recipe = {
        "defaults": [{"data": "tokens"}, {"task": "causal_lm"}, {"optimizer": "sgd"}],
        "model": {"_target_": f"{__name__}.{make.__name__}"},
        "inputs": TOKENS,
        "stages": {"prune": {"remove": block}},
    }
    folder = run(tmp_path, recipe, "mode=fit", "save.format=pretrained", status=2)
    assert reason in capsys.readouterr().err and not [*folder.rglob("*.ckpt")]
    assert model.generate(**IDS, max_new_tokens=2).shape == (2, 10)


def test_a_factor_that_is_named_like_an_index_keeps_its_value():
    class Scaled(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            for index, block in enumerate(self.layers):
                block.mlp.add_idx = 2 * index + 1
                block.mlp.register_forward_hook(lambda mlp, args, output: output / mlp.add_idx)

    model = Scaled(transformers.LlamaConfig(**LLAMA)).eval()
    expected = skipping(model, "layers.1", IDS)
    assert checks(cut(model, IDS, remove="layers.1")) == ["reload"]
    assert torch.equal(model(**IDS)[0], expected)


def test_a_narrowed_gemma_whose_embedding_scale_comes_from_the_width_is_reported():
    rule = {"path": "model", "keep": 0.75, "units": "stream"}
    model = build("GemmaForCausalLM", **LLAMA)
    result = trainprep.prepare({"stages": {"narrow": {"rules": {"width": rule}}}}, model, IDS)
    found = {*checks(result.manifest["stages"][-1])}
    if transformers.__version__.startswith("4."):  # its forward takes the scale from the config
        assert model.config.hidden_size == 32 and "config" in found
        return
    again = type(model)(model.config).eval()
    again.load_state_dict(model.state_dict())
    differs = not torch.allclose(again(**IDS).logits, model(**IDS).logits, atol=1e-5)
    assert differs == bool({"reload", "config"} & found)


def test_attention_keeps_the_scale_of_its_old_index():
    expected = skipping(model := scaled_gpt2(), "transformer.h.1", IDS)
    cut(model, IDS, remove="transformer.h.1")
    assert torch.equal(model(**IDS).logits, expected)


def test_a_hybrid_without_its_attention_generates_or_is_refused(tmp_path):
    kinds = ["conv", FULL, "conv", FULL]
    model = build("Lfm2ForCausalLM", **LLAMA, layer_types=kinds)
    try:
        cut(model, IDS, remove=["model.layers.1", "model.layers.3"])
    except trainprep.RecipeError as error:
        assert "It does run with `remove: ['model.layers." in str(error)
        assert model.config.layer_types == kinds
    assert reloaded(model, tmp_path).generate(**IDS, max_new_tokens=2).shape == (2, 10)


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 5])
def test_gemma_3n_loses_a_blocks_embeddings_with_it(index, tmp_path):
    options = {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "laurel_rank": 4}
    options |= {"layer_types": [SLIDING, FULL] * 3, "activation_sparsity_pattern": [0.0] * 6}
    model = build("Gemma3nForCausalLM", **LLAMA | PER_LAYER | options)
    expected = skipping(model, f"model.layers.{index}", IDS)
    assert not cut(model, IDS, remove=f"model.layers.{index}")["findings"]
    again = reloaded(model, tmp_path)
    torch.testing.assert_close(again(**IDS).logits, expected)
    assert again.generate(**IDS, max_new_tokens=2).shape == (2, 10)


class Misdescribe(trainprep.Stage):
    """It leaves every shape right."""

    effect = "structure"

    def plan(self, model, context):
        return {}

    def apply(self, model, plan):
        config = getattr(model, "inner", model).config
        config.rope_parameters = config.rope_parameters | {"rope_theta": 2.0}


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = build("LlamaModel", **LLAMA, initializer_range=0.2)

    def forward(self, input_ids):
        return self.inner(input_ids).last_hidden_state


@pytest.mark.parametrize("batch", [IDS, None])
@pytest.mark.parametrize("make", [Wrapper, lambda: Wrapper().inner])
def test_the_config_of_any_stage_is_judged_by_its_outputs(make, batch):
    pytest.importorskip("transformers", minversion="5")
    recipe = {"stages": {"own": {"_target_": f"{__name__}.Misdescribe"}}}
    (found,) = trainprep.prepare(recipe, make(), batch).manifest["stages"][-1]["findings"]
    assert found["check"] == "reload" and "computes other outputs" in found["message"]


@pytest.mark.parametrize(
    "make",
    [
        Wrapper,
        lambda: Wrapper().to(torch.bfloat16),
        lambda: build("LlamaModel", **LLAMA, attn_implementation="eager").half(),
        lambda: transformers.BertModel(transformers.BertConfig(**TEXT), add_pooling_layer=False),
    ],
)
def test_a_healthy_model_has_no_finding(make):
    assert checks(cut(make(), IDS, remove="re:.*layers?[.]1")) == []
