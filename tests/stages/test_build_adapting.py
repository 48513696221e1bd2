"""Weights that differ from the model in their names, shapes or type."""

import copy

import numpy as np
import pytest
import pytorch_lightning as pl
import timm
import torch
import transformers
from timm.layers import resample_abs_pos_embed, resize_rel_pos_bias_table
from timm.models import adapt_input_conv
from torch import nn

import trainprep
from tests.helpers import record
from tests.stages.test_build import Net, same
from tests.stages.test_build_weights import ZERO, as_safetensors, build, saved, under
from trainprep import RecipeError, prepare
from trainprep.stages import _build

HERE = "tests.stages.test_build_adapting"
VIT = {"_target_": "timm.create_model", "model_name": "vit_tiny_patch16_224", "depth": 1}
VIT |= {"embed_dim": 12, "img_size": 64, "num_classes": 5}


def vit(**changes):
    return timm.create_model(**{k: v for k, v in (VIT | changes).items() if k != "_target_"})


def language_model(kind="gpt2", vocab_size=20, positions=8, layers=1, **more):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, **more}
    sizes |= {"max_position_embeddings": positions, "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, bos_token_id=0, eos_token_id=0, **sizes
    )
    is_masked = kind.endswith(("bert", "berta"))
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    return auto.from_config(config)


def language(**options):
    return {"_target_": f"{HERE}.language_model", **options}


def checks(result):
    return [each["check"] for each in record(result.manifest, "build")["findings"]]


def summary(result, stage="build"):
    return "\n".join(record(result.manifest, stage)["summary"])


@pytest.mark.parametrize("form", [dict, lambda rules: [list(each) for each in rules.items()]])
def test_renames_apply_in_order_below_a_checkpoints_root(form, tmp_path):
    trained = Net()
    state = {key.replace("body.", "trunk.l"): v for key, v in under("module.", trained).items()}
    rules = {r"trunk\.": "body.", r"body\.l(\d)": r"body.\1"}
    result = build(weights=saved({"state_dict": state}, tmp_path), rename=form(rules), strict=True)
    same(result.model, trained)
    renamed = record(result.manifest, "build")["details"]["renamed"]
    assert renamed["module.trunk.l0.weight"] == "module.body.0.weight"


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        ({"^body": "x"}, "Without `\\^` it matches module.body"),
        ({"bias": "weight"}, "the same name"),
        ({"(": ""}, "not a valid rule"),
        ({"(body)": "$1"}, "names a group with"),
        ({"body": None}, "to remove what matches"),
    ],
)
def test_a_wrong_rename_is_refused(rules, said, tmp_path):
    with pytest.raises(RecipeError, match=f"(?s)stages.build.rename.*{said}"):
        build(weights=saved(under("module.", Net()), tmp_path), rename=rules)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize("rows", [17, 24])
def test_a_resized_vocabulary_keeps_the_logits_of_its_tokens(kind, rows, tmp_path):
    old, ids = language_model(kind).eval(), torch.tensor([[3, 9, 16]])
    options = {"weights": saved(old.state_dict(), tmp_path), "resize": True, "strict": True}
    options |= {"spec": language(kind=kind, vocab_size=rows), "init": ZERO}
    result = build(**options)
    before, after = old(ids).logits, result.model.eval()(ids).logits
    torch.testing.assert_close(after[..., : min(rows, 20)], before[..., :rows])
    if rows > 20:
        torch.testing.assert_close(after[..., -1], before.mean(-1))
    assert summary(build(mode="plan", **options)) == summary(result)


@pytest.mark.parametrize(("kind", "first"), [("gpt2", 0), ("roberta", 2)])
def test_more_positions_repeat_the_trained_ones(kind, first, tmp_path):
    old, ids = language_model(kind).eval(), torch.tensor([[3, 9, 16]])
    weights = saved(old.state_dict(), tmp_path)
    new = build(spec=language(kind=kind, positions=19), weights=weights, resize=True).model.eval()
    torch.testing.assert_close(new(ids).logits, old(ids).logits)
    (table,) = (each for each in new.parameters() if len(each) == 19)
    assert torch.equal(table[8 : 16 - first], table[first:8])


@pytest.mark.parametrize("channels", [1, 5])
def test_channels_and_a_grid_are_adapted_as_by_timm(channels, tmp_path):
    old = vit()
    spec = VIT | {"in_chans": channels, "img_size": [96, 32], "num_classes": 3}
    result = build(spec=spec, weights=as_safetensors(old, tmp_path), resize=True)
    stem = adapt_input_conv(channels, old.patch_embed.proj.weight.detach())
    torch.testing.assert_close(result.model.patch_embed.proj.weight, stem)
    grid = resample_abs_pos_embed(old.pos_embed, [6, 2])
    torch.testing.assert_close(result.model.pos_embed, grid)
    (warning,) = record(result.manifest, "build")["findings"]
    assert warning["paths"] == ["head.weight", "head.bias"] and "no method" in warning["message"]


def resized(old, new, tmp_path):
    for parameter in old.parameters():
        parameter.requires_grad and parameter.data.normal_()
    return build(new.eval(), weights=saved(old.eval().state_dict(), tmp_path), resize=True)


def test_class_and_register_tokens_keep_their_positions(tmp_path):
    old, new = vit(reg_tokens=4), vit(reg_tokens=4, img_size=96)
    resized(old, new, tmp_path)
    grid = resample_abs_pos_embed(old.pos_embed, [6, 6], num_prefix_tokens=5)
    torch.testing.assert_close(new.pos_embed, grid)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("extra", [0, 3])
@pytest.mark.parametrize("window", [(12, 12), (4, 4), (9, 40)])
def test_relative_positions_are_adapted_as_by_timm(extra, window, tmp_path):
    layer = timm.models.beit.Attention if extra else timm.models.swin_transformer.WindowAttention
    old, new = (layer(8, num_heads=2, window_size=size) for size in [(7, 7), window])
    resized(old, new, tmp_path)
    before, after = (each.relative_position_bias_table.detach() for each in (old, new))
    expected = resize_rel_pos_bias_table(before, window, after.shape)
    torch.testing.assert_close(after, expected, atol=2e-3, rtol=0)


def test_transformers_beit_gives_what_it_gives_for_a_larger_image(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "use_relative_position_bias": True}
    configs = (transformers.BeitConfig(image_size=size, **sizes) for size in (64, 96))
    old, new = (transformers.BeitModel(config).double() for config in configs)
    resized(old, new, tmp_path)
    image = torch.randn(1, 3, 96, 96, dtype=torch.float64)
    torch.testing.assert_close(new(image)[0], old(image)[0])


def test_a_classifier_does_not_follow_the_sentence_types(tmp_path):
    config = language_model("bert").config.to_dict()
    del config["id2label"], config["label2id"]
    configs = (config | {"type_vocab_size": n, "num_labels": n} for n in (2, 3))
    bert = transformers.BertForSequenceClassification
    result = resized(*(bert(bert.config_class(**each)) for each in configs), tmp_path)
    misshapen = record(result.manifest, "build")["details"]["misshapen"]
    assert misshapen == ["classifier.weight", "classifier.bias"]


def test_the_bins_of_a_spectrum_are_not_repeated(tmp_path):
    old, new = (nn.Sequential(nn.Conv1d(bins, 96, 3)) for bins in (80, 128))
    details = record(resized(old, new, tmp_path).manifest, "build")["details"]
    assert details["misshapen"] == ["0.weight"]


@pytest.mark.parametrize("computed", [False, True])
def test_a_frozen_table_grows_by_its_formula_or_by_its_trained_rows(computed, tmp_path):
    old, new = (language_model(positions=n).requires_grad_(False) for n in (8, 12))
    waves = torch.arange(96.0).reshape(12, 8).sin()
    if computed:
        old.transformer.wpe.weight.copy_(waves[:8].bfloat16())
        new.transformer.wpe.weight.copy_(waves)
    resized(old, new, tmp_path)
    expected = waves[8:] if computed else old.transformer.wpe.weight[:4]
    assert torch.equal(new.transformer.wpe.weight[8:], expected)


def test_resize_takes_only_what_it_selects(tmp_path):
    options = {"spec": VIT | {"in_chans": 1, "img_size": 32}}
    result = build(weights=as_safetensors(vit(), tmp_path), resize="patch_embed", **options)
    (warning,) = record(result.manifest, "build")["findings"]
    assert warning["paths"] == ["pos_embed"] and "`resize: true` adapts" in warning["message"]
    with pytest.raises(RecipeError, match=r"stages\.build\.resize"):
        build(weights=tmp_path, resize="stem", **options)


def test_replace_adapts_a_stem_and_it_stays_loaded(tmp_path):
    old = vit()
    stem = {"_target_": "torch.nn.Conv2d", "in_channels": 1}
    rule = {"path": "patch_embed.proj", "with": stem, "carry_weights": "resize"}
    rule["from_old"] = ["out_channels", "kernel_size", "stride"]
    stages = {
        "build": {"weights": as_safetensors(old, tmp_path)},
        "replace": {"rules": {"a": rule}},
    }
    stages["init"] = {"rules": {"all": {"type": "conv", "scheme": "zeros", "optional": True}}}
    result = prepare({"model": VIT, "stages": stages})
    grey = torch.randn(2, 1, 64, 64)
    torch.testing.assert_close(result.model(grey), old(grey.expand(-1, 3, -1, -1)))
    assert "resized patch_embed.proj.weight: input channels: summed" in summary(result, "replace")
    assert record(result.manifest, "replace")["findings"] == []
    planned = prepare({"mode": "plan", "model": VIT, "stages": stages})
    assert record(planned.manifest, "init")["changes"] == []


@pytest.mark.parametrize("both", [True, False])
def test_replace_ties_a_grown_table_and_head_again(both):
    model, ids = language_model().eval(), torch.tensor([[3, 9]])
    before = model(ids).logits
    table = {"_target_": "torch.nn.Embedding", "num_embeddings": 24, "embedding_dim": 8}
    head = {"_target_": "torch.nn.Linear", "in_features": 8, "out_features": 24, "bias": False}
    layers = {"transformer.wte": table} | ({"lm_head": head} if both else {})
    rules = {
        f"rule{at}": {"path": path, "with": layer, "carry_weights": "resize"}
        for at, (path, layer) in enumerate(layers.items())
    }
    result = prepare({"stages": {"replace": {"rules": rules}}}, model)
    torch.testing.assert_close(model(ids).logits[..., :20], before)
    assert (model.lm_head.weight is model.transformer.wte.weight) == both
    found = [each["check"] for each in record(result.manifest, "replace")["findings"]]
    assert ("untied" in found) != both


@pytest.mark.parametrize("handed_in", [False, True])
def test_dtype_keeps_ties_and_rotary_frequencies(handed_in, tmp_path):
    options = {"kind": "llama", "tie_word_embeddings": True}
    old = language_model(**options)
    weights, given = saved(old.state_dict(), tmp_path), handed_in and language_model(**options)
    model = build(given or None, spec=language(**options), weights=weights, dtype="bf16").model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, old.lm_head.weight.bfloat16())
    assert torch.equal(model.model.rotary_emb.inv_freq, old.model.rotary_emb.inv_freq)
    assert model(torch.tensor([[1, 2]])).logits.dtype == model.config.dtype == torch.bfloat16


def test_dtype_widens_a_pretrained_model_which_stays_loaded(tmp_path):
    language_model().bfloat16().save_pretrained(tmp_path)
    spec = {"_target_": "transformers.AutoModelForCausalLM.from_pretrained"}
    spec["pretrained_model_name_or_path"] = str(tmp_path)
    assert "kept in float32: model.rotary_emb" in summary(
        build(spec=language(kind="llama"), mode="plan", dtype="half")
    )
    for mode in ("prep", "plan"):
        result = build(spec=spec, mode=mode, dtype="float32", init=ZERO)
        assert "dtype float32" in summary(result) and "kept" not in summary(result)
        assert record(result.manifest, "init")["changes"] == []


def test_values_too_large_for_the_dtype_are_found_before_the_cast(tmp_path):
    old, model = Net(), Net()
    old.head.weight.data.fill_(1e6)
    with pytest.raises(RecipeError, match="dtype cannot hold"):
        build(model, weights=as_safetensors(old, tmp_path), dtype="float16", strict=True)
    assert model.head.weight.dtype == torch.float32


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_a_handed_in_model_is_cast_on_a_resume_too(tmp_path):
    batches = torch.utils.data.DataLoader(torch.ones(2, 2, dtype=torch.float64))
    for epochs, resumed in [(1, None), (2, tmp_path / "last.ckpt")]:
        callbacks = trainprep.callbacks({"stages": {"build": {"dtype": "float64"}}}, root="net")
        quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        module, trainer = Module(), pl.Trainer(callbacks=callbacks, max_epochs=epochs, **quiet)
        trainer.fit(module, batches, ckpt_path=resumed)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        assert module.net.weight.dtype == torch.float64 and trainer.global_step == 2 * epochs


def from_numpy(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model[0].weight.data.copy_(torch.from_numpy(np.load(path)))
    model[0].bias.data.zero_()
    return model


def test_auto_finds_what_does_not_depend_on_the_seed(tmp_path):
    np.save(tmp_path / "w.npy", np.arange(16, dtype="float32").reshape(4, 4))
    spec = {"_target_": f"{HERE}.from_numpy", "path": str(tmp_path / "w.npy")}
    result = build(spec=spec, loaded="auto", init=ZERO)
    assert record(result.manifest, "build")["details"]["loaded"] == ["0.weight", "0.bias"]
    assert result.model[0].weight.sum() == 120 and not result.model[1].weight.any()


def test_auto_tells_a_handed_in_models_trained_layers_from_its_new_head():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(64, 32)
    assert "found no trained tensor" in summary(build(model, loaded="auto"))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), (x[:, :8].sum(1) > 0).long()).backward()
        optimizer.step()
    model[2] = nn.Linear(32, 8)
    loaded = record(build(model, loaded="auto").manifest, "build")["details"]["loaded"]
    assert loaded == ["0.weight", "0.bias"]


def test_auto_keeps_a_matrix_whose_like_in_the_other_blocks_is_trained():
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(4)))
    for layer in (model[0], model[2]):
        layer.weight.data += 0.1 * torch.randn(128, 1) * torch.randn(128)
    loaded = record(build(model, loaded="auto").manifest, "build")["details"]["loaded"]
    assert loaded == ["0.weight", "1.weight", "2.weight"]


def test_auto_measures_a_layer_that_lost_the_mark_of_transformers(tmp_path):
    pytest.importorskip("transformers", minversion="5")  # 4 leaves no mark on what it loaded
    model = language_model("llama", hidden_size=32)
    model.lm_head.weight.data += 0.1 * torch.randn(20, 1) * torch.randn(32)
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    model.lm_head = copy.deepcopy(model.lm_head)
    assert "not loaded" not in summary(build(model, loaded="auto"))


CONSTRUCTED = []


def counted_net(extra=None):
    CONSTRUCTED.append(extra)
    model = nn.Sequential(nn.Linear(64, 2048), nn.BatchNorm1d(2048))
    makers = {"noise": lambda: torch.randn(9), "order": lambda: torch.randperm(9)}
    makers["read"] = lambda: torch.full((9,), torch.randn(9).sum().item())
    if extra == "head":
        model.append(nn.Linear(2048, 2))
    elif extra:
        model.register_buffer("extra", makers[extra](), persistent=False)
    return model


@pytest.mark.parametrize("extra", [None, "head", "noise", "order", "read"])
def test_a_large_file_leaves_the_plain_bits_of_one_construction(extra, tmp_path, monkeypatch):
    monkeypatch.setattr(_build, "_WORTH_POSTPONING", 0)
    spec = {"_target_": f"{HERE}.counted_net", "extra": extra}
    options = {"spec": spec, "weights": as_safetensors(counted_net(), tmp_path)}
    plain = build(defer=False, **options).model
    CONSTRUCTED.clear()
    model = build(**options).model
    assert len(CONSTRUCTED) == 1
    (tmp_path / "model.safetensors").write_bytes(b"")  # the model does not depend on the file
    same(model, plain)
    assert all(map(torch.equal, model.buffers(), plain.buffers()))
