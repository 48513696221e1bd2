"""A model from `prepare` under transformers' Trainer."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import trainprep
from tests.pipeline.data_parts import saved
from tests.pipeline.export_parts import IDS, lora

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

ROWS = torch.randint(3, 12, (4, 5), generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0, 2, 1, 2])
HEAD = {"head": {"out_features": 3}}


def prepared(folder, kind, auto, stages, **config):
    recipe = {"model": saved(folder / "m", kind, auto, **config), "seed": 0}
    model = trainprep.prepare(recipe | {"stages": {"build": {}, **stages}}, inputs=IDS).model
    return without_dropout(model)


def without_dropout(model):
    rule = {"set": {"dropout_rates": 0}, "optional": True}
    return trainprep.prepare({"stages": {"setattr": {"rules": {"off": rule}}}}, model, IDS).model


def trainer(folder, model, labels, column="labels", **options):
    rows = [{"input_ids": ids, column: label} for ids, label in zip(ROWS, labels, strict=True)]
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
    plain |= {"lr_scheduler_type": "constant", "use_cpu": True, "report_to": []}
    plain |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    plain |= {"disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(str(folder / "out"), **plain | options)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def assert_steps_by(loss, folder, model, labels, **options):
    """Two batches of unequal size make the step of SGD that `loss` of all rows makes."""
    twin = copy.deepcopy(model).train()
    expected = loss(twin(ROWS), labels)
    expected.backward()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    result = trainer(folder, model, labels, **options).train()
    assert result.training_loss == pytest.approx(expected.item(), rel=1e-4)
    assert_close(model.state_dict(), twin.state_dict())


def by_token(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    ("kind", "auto", "stages", "labels", "loss"),
    [
        ("bert", "", HEAD, CLASSES, F.cross_entropy),
        ("llama", "ForCausalLM", HEAD, CLASSES, F.cross_entropy),
        ("bert", "", {"prune": {"fetch": "encoder.layer.0"}, **HEAD}, CLASSES, F.cross_entropy),
        ("bert", "", HEAD, torch.eye(4)[:, :3], F.binary_cross_entropy_with_logits),
        ("bert", "", {"head": {"out_features": 1}}, CLASSES[:, None] * 1.5, F.mse_loss),
        (
            "bert",
            "",
            {"head": {"out_features": 3, "pool": "none"}},
            (ROWS % 3).masked_fill(ROWS > 8, -100),
            by_token,
        ),
    ],
)
def test_a_head_trains_by_the_mean_loss_of_all_labels(kind, auto, stages, labels, loss, tmp_path):
    assert_steps_by(loss, tmp_path, prepared(tmp_path, kind, auto, stages), labels)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 4)

    def forward(self, input_ids):
        return self.embed(input_ids)


def test_a_head_on_a_model_of_your_own_trains(tmp_path):
    model = trainprep.prepare({"stages": HEAD}, Bag(), IDS).model
    assert_steps_by(F.cross_entropy, tmp_path, model, CLASSES, column="label")
    assert trainer(tmp_path, model, CLASSES, "label").predict(
        [{"input_ids": ids, "label": 0} for ids in ROWS]
    ).predictions == pytest.approx(model(ROWS).detach().numpy())


def test_a_head_trains_by_the_trainers_own_loss(tmp_path):
    model = prepared(tmp_path, "bert", "", HEAD)
    smoothed = partial(F.cross_entropy, label_smoothing=0.2)
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    options |= {"label_names": ["labels"], "label_smoothing_factor": 0.2}
    assert_steps_by(smoothed, tmp_path, model, CLASSES, **options)
    decoder = prepared(tmp_path, "llama", "ForCausalLM", HEAD)
    with pytest.raises(trainprep.TrainprepError, match="shift its labels"):
        trainer(tmp_path, decoder, CLASSES, **options).train()


def test_a_head_evaluates_and_resumes(tmp_path):
    model = prepared(tmp_path, "bert", "", {**HEAD, "lora": lora("**.query")})
    fresh, options = copy.deepcopy(model), {"label_names": ["labels"], "max_steps": 2}
    first = trainer(tmp_path, model, CLASSES, save_strategy="steps", save_steps=1, **options)
    first.train()
    expected = F.cross_entropy(model.eval()(ROWS), CLASSES).item()
    assert first.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    trainer(tmp_path, fresh, CLASSES, **options).train(str(tmp_path / "out/checkpoint-1"))
    assert_close(fresh.state_dict(), model.state_dict())


def test_any_other_call_with_labels_gets_the_heads_tensor(tmp_path):
    model = prepared(tmp_path, "bert", "", HEAD).eval()
    assert_close(model(ROWS, labels=CLASSES), model(ROWS))


@pytest.mark.parametrize(
    ("labels", "words"), [(CLASSES.float(), "integer classes"), (ROWS[:, :3] / 2, "problem_type")]
)
def test_labels_that_suit_no_loss_are_refused(labels, words, tmp_path):
    model = trainprep.prepare({"stages": HEAD}, Bag(), IDS).model
    with pytest.raises(trainprep.TrainprepError, match=words):
        trainer(tmp_path, model, labels, label_names=["labels"]).train()


def test_adapters_train_by_the_models_own_loss(tmp_path):
    model = prepared(tmp_path, "llama", "ForCausalLM", {"lora": lora("**.q_proj")})

    def next_token(output, labels):
        return by_token(output.logits[:, :-1], labels[:, 1:])

    labels = ROWS.clone()
    labels[:, 0] = -100  # transformers 4 would count it, though nothing predicts it
    assert_steps_by(next_token, tmp_path, model, labels)
