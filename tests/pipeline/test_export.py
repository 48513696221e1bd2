"""`save.format`: what another library opens gives the outputs of the trained model."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

import trainprep
from tests.pipeline.data_parts import saved, write_images
from tests.pipeline.export_parts import (
    ADAPTER,
    CLASSIFIER,
    IDS,
    NET,
    PIXELS,
    PRETRAINED,
    Net,
    assert_same,
    fit,
    thaw,
    trained,
    warned,
    wrapped,
)
from tests.pipeline.training_parts import Result

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def adapter_config(run):
    return json.loads((run.directory / "adapter/adapter_config.json").read_text())


@pytest.fixture
def pictures(tmp_path):
    root = write_images(tmp_path / "pictures", count=4)
    return {"_target_": "trainprep.data.image_folder", "root": root}


@pytest.mark.parametrize("task_type", ["SEQ_CLS", None])
def test_an_adapter_holds_a_new_classifier_and_pooler(task_type, tmp_path):
    base = saved(tmp_path / "m", "bert", "ForMaskedLM") | {"num_labels": 3}
    base["_target_"] = f"transformers.AutoModel{CLASSIFIER}.from_pretrained"
    run = Result(
        tmp_path, fit(tmp_path, model=wrapped(base, ["query"], task_type=task_type)), ADAPTER
    )
    model, folder = trained(run), run.directory / "adapter"
    opened = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    assert_same(opened, model)
    assert {"bert.pooler", "classifier"} <= set(adapter_config(run)["modules_to_save"])
    assert not any("embeddings" in key for key in load_file(folder / "adapter_model.safetensors"))
    assert "2: mixed" in (folder / "README.md").read_text()
    assert transformers.AutoTokenizer.from_pretrained(folder).pad_token_id == 1
    assert "large_adapter" not in warned(run)


def test_an_adapter_holds_statistics_and_thawed_tensors(tmp_path, pictures):
    stages = {"thaw": thaw("**.model.fc", "**.out.base_layer")}
    stages["thaw"]["rules"]["scale"] = {"param": "scale", "set": {"requires_grad": True}}
    recipe = fit(tmp_path, model=wrapped(NET, ["out"]), data=pictures, stages=stages)
    run = Result(tmp_path, recipe, ADAPTER)
    model = trained(run)
    assert_same(peft.PeftModel.from_pretrained(Net(), run.directory / "adapter"), model, PIXELS)
    assert adapter_config(run)["modules_to_save"] == ["norm"]
    stored = {key.rpartition(".")[0] for key in run.job()["export"]["base_tensors"]}
    assert stored == {"", "fc", "norm", "block.out.base_layer"}


def test_an_adapter_on_a_random_base_says_that_it_holds_the_base(tmp_path):
    model = {"_target_": "torch.nn.Sequential"}
    model["_args_"] = [{"_target_": "torch.nn.Linear", "_args_": [4, 4]}]
    recipe = {"model": wrapped(model, ["0"]), "inputs": {"input": {"shape": [2, 4]}}}
    run = Result(tmp_path, recipe, ADAPTER)
    assert "100% of the base" in warned(run)["large_adapter"]
    base = torch.nn.Sequential(torch.nn.Linear(4, 4))
    opened = peft.PeftModel.from_pretrained(base, run.directory / "adapter")
    assert_same(opened, trained(run), torch.ones(2, 4))


def test_an_adapter_without_adapters_is_refused_before_the_model_is_built(tmp_path):
    run = Result(tmp_path, {"model": {"_target_": "torchvision.models.resnet18"}}, ADAPTER)
    assert "has no adapters" in run.mistake and not run.job()["stages"]
    assert "has no adapters" in Result(tmp_path, {"model": NET}, ADAPTER).mistake


def test_a_base_that_pads_otherwise_is_refused_with_the_override(tmp_path):
    base = saved(tmp_path / "m", "gpt2", CLASSIFIER, pad=False, num_labels=3)
    recipe = fit(tmp_path, model=wrapped(base, ["c_attn"], fan_in_fan_out=True))
    run = Result(tmp_path, recipe, ADAPTER)
    override = shlex.split(run.mistake.partition("Write: ")[2].splitlines()[0])
    assert "training" not in run.job()
    assert Result(tmp_path, recipe, ADAPTER, *override).metrics


@pytest.mark.parametrize(
    ("kind", "auto", "target", "tied"),
    [
        ("gpt2", "ForCausalLM", "lm_head", False),
        ("gpt2", "ForCausalLM", "wte", False),
        ("gpt2", "ForCausalLM", "c_fc", True),
        ("bert", "ForMaskedLM", "decoder", False),
    ],
)
def test_a_merge_into_one_of_two_tied_layers_spares_the_other(kind, auto, target, tied, tmp_path):
    base = saved(tmp_path / "m", kind, auto)
    run = Result(tmp_path, {"model": wrapped(base, [target], init_lora_weights=False)}, PRETRAINED)
    model, cls = trained(run), getattr(transformers, f"AutoModel{auto}")
    opened, original = (
        cls.from_pretrained(p) for p in (run.directory / "pretrained", tmp_path / "m")
    )
    assert_same(opened, model)
    table, head = opened.get_input_embeddings().weight, opened.get_output_embeddings().weight
    assert (table is head) == opened.config.tie_word_embeddings == tied
    assert torch.equal(head if target == "wte" else table, original.get_input_embeddings().weight)


def test_a_merge_leaves_the_trained_model_as_it_is(tmp_path):
    from trainprep._protocol import Context
    from trainprep._storage.exporting import Export
    from trainprep._storage.merge import merged

    saved(tmp_path, "llama", "ForCausalLM")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
    base.add_adapter(config)
    before = {key: value.clone() for key, value in base.state_dict().items()}
    copy = merged(Export(base, Context(0, {}, None)))
    torch.testing.assert_close(base.state_dict(), before, atol=0, rtol=0)
    assert copy.lm_head.weight.data_ptr() == base.lm_head.weight.data_ptr()
    copy.save_pretrained(tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors").exists()


@pytest.mark.parametrize(("alpha", "is_rounded"), [(8, False), (0.005, True)])
def test_a_merge_into_bfloat16_says_when_rounding_eats_the_update(alpha, is_rounded, tmp_path):
    base = saved(tmp_path / "m", "llama", "ForCausalLM") | {"dtype": "bfloat16"}
    model = wrapped(base, ["v_proj"], init_lora_weights=False, lora_alpha=alpha)
    run = Result(tmp_path, {"model": model}, PRETRAINED)
    assert ("merge_rounding" in warned(run)) == is_rounded
    opened = transformers.AutoModelForCausalLM.from_pretrained(
        run.directory / "pretrained", dtype="auto"
    )
    assert_same(opened, trained(run), atol=0.05, rtol=0)


def test_a_learnt_prompt_is_saved_but_not_merged(tmp_path):
    base = saved(tmp_path / "m", "llama", "ForCausalLM")
    model = wrapped(base, None, "PromptTuningConfig", num_virtual_tokens=2, task_type="CAUSAL_LM")
    del model["peft_config"]["target_modules"]
    assert "save.format=adapter" in Result(tmp_path, {"model": model}, PRETRAINED).mistake
    run = Result(tmp_path, {"model": model}, ADAPTER)
    assert_same(
        peft.AutoPeftModelForCausalLM.from_pretrained(run.directory / "adapter"), trained(run)
    )


def test_a_recipe_without_a_processor_exports_the_models_own(tmp_path):
    run = Result(tmp_path, {"model": saved(tmp_path / "m", "gpt2", "ForCausalLM")}, PRETRAINED)
    write = transformers.pipeline("text-generation", str(run.directory / "pretrained"))
    assert write("the film", max_new_tokens=1)[0]["generated_text"].startswith("the film")


def test_a_pipeline_gives_a_regressions_own_numbers(tmp_path):
    recipe = fit(
        tmp_path, "regression", model=saved(tmp_path / "m", "bert", CLASSIFIER, num_labels=1)
    )
    (tmp_path / "t.csv").write_text("text,label\n" + "the film was,7\n" * 12)
    run = Result(tmp_path, recipe, PRETRAINED)
    expected = trained(run)(IDS[:1, :3]).logits.item()
    score = transformers.pipeline("text-classification", str(run.directory / "pretrained"))
    assert score("the film was")[0]["score"] == pytest.approx(expected, abs=1e-4)


def test_timm_and_a_pipeline_open_a_timm_model(tmp_path, pictures):
    timm = pytest.importorskip("timm", "1.0.16")
    from PIL import Image

    model = {"_target_": "timm.create_model", "model_name": "test_vit", "num_classes": 3}
    model |= {"img_size": 16, "depth": 1}
    run = Result(tmp_path, fit(tmp_path, model=wrapped(model, ["qkv"]), data=pictures), PRETRAINED)
    model, folder = trained(run), run.directory / "pretrained"
    opened = timm.create_model(f"local-dir:{folder}", pretrained=True)
    image = Image.open(tmp_path / "pictures/red/0.png")
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(opened))(image)[None]
    assert_same(opened, model, pixels)
    found = transformers.pipeline("image-classification", str(folder))(image)
    expected = dict(
        zip(["blue", "green", "red"], model(pixels)[0].softmax(0).tolist(), strict=True)
    )
    assert {each["label"]: each["score"] for each in found} == pytest.approx(expected, abs=1e-4)


def test_a_reused_folder_keeps_its_adapter_and_spares_anothers(tmp_path):
    recipe = {"model": wrapped(NET, ["out"]), "inputs": {"x": {"shape": [2, 3, 8, 8]}}}
    run = Result(tmp_path, recipe, ADAPTER)
    assert_same(trainprep.load(run.directory / "adapter", trust=True), trained(run), PIXELS)
    run.directory.with_suffix(".yaml").unlink()
    again = Result(tmp_path, recipe)
    assert again.status == 0 and not (again.directory / "adapter").exists()
    assert (again.directory / "earlier/adapter/adapter_model.safetensors").exists()
    (tmp_path / "run1/adapter").mkdir(parents=True)
    (tmp_path / "run1/adapter/mine.txt").write_text("mine")
    assert Result(tmp_path, recipe, ADAPTER).status == 2
    assert (tmp_path / "run1/adapter/mine.txt").read_text() == "mine"
