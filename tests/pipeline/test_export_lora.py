"""What the `lora` stage and its neighbours leave in an export."""

import pytest
import torch

from tests.helpers import findings
from tests.pipeline.data_parts import saved
from tests.pipeline.export_parts import (
    ADAPTER,
    CLASSIFIER,
    IDS,
    PRETRAINED,
    assert_same,
    fit,
    lora,
    thaw,
    trained,
    warned,
)
from tests.pipeline.training_parts import Result

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


LORA = {"lora": lora("**.q_proj")}


def opened(run):
    """The exported language model, as its own library opens it."""
    assert run.status == 0, run.job().get("error")
    if run.job()["export"]["format"] == "adapter":
        return peft.AutoPeftModelForCausalLM.from_pretrained(run.directory / "adapter")
    return transformers.AutoModelForCausalLM.from_pretrained(run.directory / "pretrained")


def language_fit(folder, stages, text="the <a> film <a>", **config):
    model = saved(folder / "m", "llama", "ForCausalLM", **config)
    recipe = fit(folder, "causal_lm", model=model, stages=stages)
    (folder / "t.csv").write_text("text\n" + f"{text}\n" * 18)
    return recipe


@pytest.mark.parametrize(
    ("form", "tied", "stages"),
    [
        (ADAPTER, False, {}),
        (ADAPTER, True, {"thaw": thaw("**", at={"step": 1})}),
        (PRETRAINED, True, {}),
    ],
)
def test_added_tokens_keep_what_they_learnt(form, tied, stages, tmp_path):
    recipe = language_fit(tmp_path, LORA | stages, tie_word_embeddings=tied)
    run = Result(tmp_path, recipe | {"processor": {"add_tokens": ["<a>"]}}, form)
    model, folder = opened(run), run.directory / run.job()["export"]["format"]
    ids = transformers.AutoTokenizer.from_pretrained(folder)("the <a> film").input_ids
    assert ids == [3, 12, 4]
    assert_same(model, trained(run), torch.tensor([ids]))


@pytest.mark.parametrize("form", [ADAPTER, PRETRAINED])
def test_zeros_hold_or_are_said_to_be_lost(form, tmp_path):
    rule = {"path": ["**.q_proj", "**.up_proj"], "amount": 0.5}
    run = Result(
        tmp_path, language_fit(tmp_path, {"sparsify": {"rules": {"half": rule}}} | LORA), form
    )
    model = opened(run)
    assert_same(model, trained(run))
    block = (model.get_base_model() if form == ADAPTER else model).model.layers[0]
    zeros = [
        float((m.weight == 0).float().mean()) for m in (block.mlp.up_proj, block.self_attn.q_proj)
    ]
    assert zeros == [0.5, 0.5 if form == ADAPTER else 0]
    assert ("q_proj" in warned(run).get("zeros_lost", "")) == (form == PRETRAINED)
    assert ("merge_fills_in" in {f["check"] for f in findings(run.job())}) == (form == PRETRAINED)


@pytest.mark.parametrize("form", [ADAPTER, PRETRAINED])
def test_a_fit_in_true_bfloat16_is_exported(form, tmp_path):
    text = "the film was great dull both " * 18
    recipe = language_fit(tmp_path, LORA, text, num_hidden_layers=2, max_position_embeddings=128)
    run = Result(tmp_path, recipe, form, "+trainer.precision=bf16-true")
    got, expected = (each.eval()(IDS).logits.float() for each in (opened(run), trained(run)))
    torch.testing.assert_close(got, expected, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ({"head": {"out_features": 3}}, "PEFT cannot open it alone"),
        ({"prune": {"remove": "**.layer.1"}}, "without the work of 'prune'"),
    ],
)
def test_what_no_adapter_can_hold_is_refused_before_training(stage, words, tmp_path):
    model = saved(tmp_path / "m", "bert", CLASSIFIER, num_labels=3, num_hidden_layers=2)
    recipe = fit(tmp_path, model=model, stages=stage | {"lora": lora("**.query")})
    run = Result(tmp_path, recipe, ADAPTER)
    assert words in run.mistake and "training" not in run.job()
