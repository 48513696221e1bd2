"""`save.format`: what another library opens gives the outputs of the trained model."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

import trainprep
from tests.pipeline.data_parts import reviews, saved, write_csv, write_images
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
from trainprep._protocol import Context
from trainprep._storage.exporting import Export
from trainprep._storage.merge import merged
from trainprep.core._batch import Batch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def adapter_config(run):
    return json.loads((run.directory / "adapter/adapter_config.json").read_text())


@pytest.fixture
def pictures(tmp_path):
    root = write_images(tmp_path / "pictures", count=4)
    return {"_target_": "trainprep.data.image_folder", "root": root}


def test_an_adapter_holds_a_new_classifier_and_pooler(tmp_path):
    base = saved(tmp_path / "m", "bert", "ForMaskedLM") | {"num_labels": 3}
    base["_target_"] = f"transformers.AutoModel{CLASSIFIER}.from_pretrained"
    run = Result(
        tmp_path, fit(tmp_path, model=wrapped(base, ["query"], task_type="SEQ_CLS")), ADAPTER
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


def in_bfloat16(folder, layers=1, spread=0.2, **options):
    saved(folder, "llama", "ForCausalLM", num_hidden_layers=layers, initializer_range=spread)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    base.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options))
    return base


def merging(model):
    job = Export(model, Context(0, {}, None))
    return job, merged(job)


def test_a_merge_leaves_the_trained_model_as_it_is(tmp_path):
    base = in_bfloat16(tmp_path, use_dora=True)
    before = {key: value.clone() for key, value in base.state_dict().items()}
    _, copy = merging(base)
    torch.testing.assert_close(base.state_dict(), before, atol=0, rtol=0)
    assert copy.lm_head.weight.data_ptr() == base.lm_head.weight.data_ptr()
    copy.save_pretrained(tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors").exists()


@pytest.mark.parametrize(("alpha", "is_rounded"), [(8, False), (0.005, True)])
def test_a_merge_into_bfloat16_says_when_rounding_eats_the_update(alpha, is_rounded, tmp_path):
    model = in_bfloat16(tmp_path, lora_alpha=alpha)
    job, copy = merging(model)
    assert ("merge_rounding" in job.warnings) == is_rounded
    assert_same(copy, model, atol=0.05, rtol=0)


def test_a_right_merge_passes_however_far_rounding_moves_the_outputs(tmp_path):
    model = in_bfloat16(tmp_path, layers=12, spread=1.0)
    got, expected = merging(model)[1].eval()(**model.dummy_inputs), model(**model.dummy_inputs)
    assert (got.logits - expected.logits).abs().max() > 0.2 * expected.logits.abs().max()


def test_a_slightly_wrong_merge_is_refused_in_bfloat16(tmp_path):
    model = in_bfloat16(tmp_path, lora_alpha=0.1)
    model.disable_adapters()  # PEFT merges them all the same
    with pytest.raises(trainprep.RecipeError, match=r"once merged, \S+q_proj computes other"):
        merging(model)


class ReadsItsWeight(torch.nn.Module):
    """The adapter of `inner` never runs, but a merge would change what is read."""

    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(8, 8)

    def forward(self, x):
        return x @ self.inner.weight


def test_a_merge_that_changes_more_than_its_layer_is_refused():
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["inner"], init_lora_weights=False, lora_alpha=2)
    job = Export(peft.get_peft_model(ReadsItsWeight().bfloat16(), config), Context(0, {}, None))
    job.batch = lambda _: Batch((PIXELS.bfloat16(),))
    with pytest.raises(trainprep.RecipeError, match="the merged model computes other"):
        merged(job)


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


def test_a_pipeline_gives_a_regressions_own_numbers_and_names(tmp_path):
    before = {"id2label": {0: "no", 1: "yes"}, "problem_type": "single_label_classification"}
    recipe = fit(tmp_path, "regression", model=saved(tmp_path / "m", "bert", CLASSIFIER, **before))
    (tmp_path / "t.csv").write_text("text,low,high\n" + "the film was,-3,7\n" * 12)
    run = Result(tmp_path, recipe, PRETRAINED, "+data.label=[low,high]")
    low, high = trained(run)(IDS[:1, :3]).logits[0].tolist()
    score = transformers.pipeline("text-classification", str(run.directory / "pretrained"))
    found = {each["label"]: each["score"] for each in score("the film was", top_k=None)}
    assert found == pytest.approx({"low": low, "high": high}, abs=1e-4)


def test_a_pipeline_has_the_runs_loss_on_long_and_short_pairs(tmp_path):
    before = {"num_labels": 3, "problem_type": "multi_label_classification"}
    model = saved(tmp_path / "m", "gpt2", CLASSIFIER, **before)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "m", padding_side="left")
    tokens.save_pretrained(tmp_path / "m")
    rows = [(text, "film", label) for text, label in reviews(8)]
    file = write_csv(tmp_path / "pairs.csv", rows, ("a", "b", "label"))
    recipe = fit(tmp_path, model=model)
    recipe["data"] |= {"train": file, "val": file, "text": ["a", "b"], "max_length": 4}
    run = Result(tmp_path, recipe, PRETRAINED)
    classify = transformers.pipeline("text-classification", str(run.directory / "pretrained"))
    pairs = [{"text": a, "text_pair": b} for a, b, _ in rows]
    for size in (1, 8):
        found = classify(pairs, top_k=None, truncation=True, batch_size=size)
        right = zip(found, rows, strict=True)
        scores = [e["score"] for each, row in right for e in each if e["label"] == row[2]]
        loss = -torch.tensor(scores).log().mean().item()
        assert loss == pytest.approx(run.metrics["val_loss"], abs=1e-4)


def test_a_fit_keeps_its_weights_if_the_export_fails_at_the_end(tmp_path):
    late = {"at": {"step": 1}, "rules": {"all": {"type": "norm", "set": {"eps": 0.5}}}}
    model = saved(tmp_path / "m", "bert", CLASSIFIER, num_labels=3)
    recipe = fit(tmp_path, model=model, stages={"setattr": late})
    run = Result(tmp_path, recipe, PRETRAINED, "save.weights=false")
    assert "weights are in model.safetensors" in run.mistake
    assert not (run.directory / "pretrained").exists()
    last = trainprep.load(run.directory / "checkpoints/last.ckpt", trust=True).eval()
    assert_same(trainprep.load(run.directory, trust=True), last)


def test_an_export_says_that_it_lacks_the_runs_image_processor(tmp_path, pictures):
    pytest.importorskip("timm", "1.0.16")
    saved(tmp_path / "m", "vit", "ForImageClassification")
    sizes = {"depths": [1], "hidden_sizes": [4], "embedding_size": 4, "num_labels": 3}
    unnamed = {"_target_": "transformers.ResNetForImageClassification"}
    unnamed["config"] = {"_target_": "transformers.ResNetConfig", **sizes}
    run = Result(tmp_path, {"model": unnamed, "data": pictures}, PRETRAINED)
    assert "no image processor" in warned(run)["export_transform"]
    model = {"_target_": "timm.create_model", "model_name": "test_resnet", "num_classes": 3}
    recipe = {"model": model, "data": pictures, "processor": {"name": str(tmp_path / "m")}}
    assert "processor.name" in warned(Result(tmp_path, recipe, PRETRAINED))["export_transform"]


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
