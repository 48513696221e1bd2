"""Weights files beside PEFT's adapters and added tokens."""

import copy

import peft
import pytest
import torch

from tests.helpers import record
from tests.pipeline.test_own_files import VOCABULARY
from tests.pipeline.test_own_files import saved as with_tokenizer
from tests.stages.test_build_adapting import checks, language, language_model
from tests.stages.test_build_weights import build, saved
from trainprep import RecipeError, prepare

IDS = torch.tensor([[3, 9, 5]])


def base(**options):
    return language_model("llama", **{"layers": 2, **options})


def adapted(model=None, trained=False, name="default", **options):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], **options)
    model = peft.get_peft_model(model or base(), config, adapter_name=name)
    for each in model.parameters() if trained else ():
        if each.requires_grad:
            each.data.normal_()
    return model


def agree(first, second):
    torch.testing.assert_close(first.eval()(IDS).logits, second.eval()(IDS).logits)


@pytest.mark.parametrize("wrapped", [True, False])
def test_plain_weights_fill_the_layers_under_adapters(wrapped, tmp_path):
    old, model = base(), adapted()
    model = model if wrapped else model.get_base_model()
    result = build(model, weights=saved(old.state_dict(), tmp_path), strict=True)
    agree(model, old)
    assert not any("lora" in path for path in record(result.manifest, "build")["details"]["loaded"])


@pytest.mark.parametrize("inner", ["file", "model", None])
def test_adapted_weights_fill_an_adapted_model(inner, tmp_path):
    old, model = adapted(trained=True), adapted()
    state = (old.get_base_model() if inner == "file" else old).state_dict()
    given = model.get_base_model() if inner == "model" else model
    build(given, weights=saved(state, tmp_path), strict=True)
    agree(model, old)


@pytest.mark.parametrize("whole", [True, False])
def test_adapters_are_never_dropped_into_a_plain_model(whole, tmp_path):
    old = adapted(trained=True)
    state = old.state_dict() if whole else peft.get_peft_model_state_dict(old)
    with pytest.raises(RecipeError, match=r"(?s)adapters that the model lacks.*merge_and_unload"):
        build(spec=language(kind="llama", layers=2), weights=saved(state, tmp_path))


def test_the_refusals_rename_loads_the_base(tmp_path):
    plain, model = base(), base()
    weights = saved(adapted(copy.deepcopy(plain), trained=True).state_dict(), tmp_path)
    rule = {r"\.(base_layer|token_adapter|original_module)": ""}
    assert checks(build(model, weights=weights, rename=rule)) == ["unexpected_keys"]
    agree(model, plain)


def adapted_base():
    return adapted()


def test_adapters_alone_need_a_trained_base(tmp_path):
    plain = base()
    old, model = adapted(copy.deepcopy(plain), trained=True), adapted(plain)
    old.save_pretrained(tmp_path)
    build(model, weights=tmp_path, strict=True)
    agree(model, old)
    with pytest.raises(RecipeError, match="would stay random"):
        build(spec={"_target_": f"{__name__}.adapted_base"}, weights=tmp_path)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"name": "mine"}])
def test_all_that_peft_saved_of_an_adapter_is_loaded(options, tmp_path):
    plain = base()
    old, model = adapted(copy.deepcopy(plain), True, **options), adapted(plain, **options)
    old.save_pretrained(tmp_path)
    build(model, weights=tmp_path / options.get("name", ""), strict=True)
    agree(model, old)


def test_an_adapter_of_another_scale_is_warned_of(tmp_path):
    adapted(trained=True, lora_alpha=32).save_pretrained(tmp_path)
    result = build(adapted(), weights=tmp_path)
    (warning,) = record(result.manifest, "build")["findings"]
    assert "lora_alpha (32 in the file, 8 in the model)" in warning["message"]


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {}])
def test_a_base_is_not_changed_under_adapters_that_rest_on_it(options, tmp_path):
    model = adapted(**options)
    if not options:
        model.merge_adapter()
    with pytest.raises(RecipeError, match="add the adapters afterwards"):
        build(model, weights=saved(base().state_dict(), tmp_path))


@pytest.mark.parametrize("file", [base, adapted])
@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("model", [base, adapted])
def test_a_file_without_the_last_block_is_warned_of(file, model, loaded, tmp_path):
    if (file, model) == (adapted, base):
        model = lambda: adapted().get_base_model()  # noqa: E731
    state = {key: value for key, value in file().state_dict().items() if ".1." not in key}
    result = build(model(), weights=saved(state, tmp_path), loaded=loaded, resize=True)
    assert checks(result) == ["missing_keys"]
    missing = record(result.manifest, "build")["details"]["missing"]
    assert all(".1." in path for path in missing) and len(missing) == (11 if file is adapted else 9)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(("in_file", "in_model"), [(0, 0), (2, 0), (0, 2), (2, 2)])
def test_added_tokens_take_the_old_or_the_grown_table(kind, in_file, in_model, tmp_path):
    known = len(VOCABULARY)
    with_tokenizer(tmp_path / "m", "gpt2", "ForCausalLM", False)
    old = language_model(kind, known + in_file).eval()
    recipe = {"model": language(kind=kind, vocab_size=known + in_model)}
    recipe["processor"] = {"name": str(tmp_path / "m"), "add_tokens": ["<a>", "<b>"]}
    recipe["stages"] = {"build": {"weights": saved(old.state_dict(), tmp_path), "strict": True}}
    model = prepare(recipe).model.eval()
    before, after = old(IDS).logits, model(IDS).logits
    assert after.shape[-1] == model.config.vocab_size == known + 2
    torch.testing.assert_close(after[..., : known + in_file], before)
    if not in_file:
        torch.testing.assert_close(after[..., -1], before.mean(-1))
    assert prepare(recipe | {"mode": "plan"}).manifest["status"] == "passed"


def test_a_head_that_the_file_lacks_has_its_values_before_it_grows(tmp_path):
    with_tokenizer(tmp_path / "m", "gpt2", "ForCausalLM", False)
    state = base(vocab_size=len(VOCABULARY) + 1).state_dict()
    del state["lm_head.weight"]
    init = {"rules": {"norms": {"type": "norm", "scheme": "ones", "optional": True}}}
    recipe = {"model": language(kind="llama", layers=2, vocab_size=len(VOCABULARY))}
    recipe["processor"] = {"name": str(tmp_path / "m"), "add_tokens": ["<a>"]}
    recipe["stages"] = {"build": {"weights": saved(state, tmp_path)}, "init": init}
    assert 0.01 < prepare(recipe).model.lm_head.weight.std() < 0.03
