import dataclasses
import types

import pytest
import torch
from torch.nn import functional as F

from trainprep import RecipeError, data
from trainprep.core import Batch
from trainprep.tasks import CausalLM, Classification, Regression


def loss_of(task, output, target):
    return task.loss(output, Batch(target=target)).item()


@pytest.mark.parametrize(
    ("logits", "target", "axis"),
    [
        ((6, 3), (6,), 1),
        ((2, 3, 4, 4), (2, 4, 4), 1),
        ((2, 5, 3), (2, 5), 2),
        ((2, 3, 5), (2, 5), 1),
    ],
)
def test_classification_finds_the_class_axis(logits, target, axis):
    logits, target = torch.randn(logits), torch.randint(3, target)
    target.view(-1)[0] = -100
    expected = F.cross_entropy(logits.movedim(axis, 1), target)
    assert loss_of(Classification(), logits, target) == pytest.approx(expected.item())
    accuracy = (logits.argmax(axis) == target).sum() / (target.numel() - 1)
    assert Classification().metrics(logits, Batch(target=target))["accuracy"] == accuracy


def test_classification_takes_probabilities_columns_and_one_logit():
    logits, labels = torch.randn(6, 3), torch.randint(3, (6,))
    expected = pytest.approx(F.cross_entropy(logits, labels).item())
    for target in (F.one_hot(labels, 3).float(), labels[:, None], labels.int(), labels.float()):
        assert loss_of(Classification(), logits, target) == expected
    for target in (labels % 2, labels % 2.0):
        expected = F.binary_cross_entropy_with_logits(logits[:, 0], target.float()).item()
        assert loss_of(Classification(), logits[:, :1], target) == pytest.approx(expected)


def test_several_labels_for_a_sample_are_scored_one_by_one():
    logits, target = torch.randn(6, 3), torch.randint(2, (6, 3)).float()
    expected = F.binary_cross_entropy_with_logits(logits, target).item()
    assert loss_of(Classification(multilabel=True), logits, target) == pytest.approx(expected)


def test_a_batch_of_padding_has_no_loss():
    assert loss_of(Classification(), torch.randn(2, 3), torch.tensor([-100, -100])) == 0


def test_regression_never_broadcasts():
    values = torch.randn(6)
    assert loss_of(Regression(), values[:, None], values) == 0
    assert loss_of(Regression("l1"), values + 2, values) == pytest.approx(2)
    with pytest.raises(RecipeError, match=r"\[6, 6\] does not fit the target \[6\]"):
        loss_of(Regression(), torch.randn(6, 6), values)


def test_a_missing_target_or_output_is_named():
    with pytest.raises(RecipeError, match=r"batch\.target: "):
        loss_of(Regression(), torch.randn(6), None)
    with pytest.raises(RecipeError, match=r"(?s)task.output: .*'scores'"):
        loss_of(Regression(output="score"), {"scores": torch.randn(6)}, torch.randn(6))


def test_causal_lm_agrees_with_transformers_on_every_form_of_batch():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes))
    ids, mask = torch.randint(20, (3, 8)), torch.ones(3, 8, dtype=torch.long)
    whole = model(ids, labels=ids)
    for batch in (Batch((ids,)), Batch((ids,), target=ids), Batch((ids.float(),), target=ids)):
        assert CausalLM().loss(whole, batch).item() == pytest.approx(whole.loss.item())
    moved = Batch((ids[:, :-1],), target=ids[:, 1:])
    assert CausalLM().loss(moved.run(model), moved).item() == pytest.approx(whole.loss.item())
    mask[0, 5:] = 0
    padded = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
    batch = Batch(kwargs={"input_ids": ids, "attention_mask": mask})
    assert CausalLM().loss(padded.logits, batch).item() == pytest.approx(padded.loss.item())


def test_a_models_own_loss_is_used_unless_an_option_changes_it():
    logits, target = torch.randn(6, 3), torch.randint(3, (6,))
    output = {"loss": torch.tensor(7.0), "logits": logits}
    assert loss_of(Classification(), output, target) == 7
    smoothed = F.cross_entropy(logits, target, label_smoothing=0.1).item()
    assert loss_of(Classification(label_smoothing=0.1), output, target) == pytest.approx(smoothed)


@pytest.mark.parametrize("make", [data.digits, data.images, data.tokens])
def test_packaged_data_is_the_same_under_any_seed_and_its_splits_are_apart(make):
    first = make()
    torch.manual_seed(1)
    assert torch.equal(first.val.tensors[0], make().val.tensors[0])
    train, val = ({x.numpy().tobytes() for x in s.tensors[0]} for s in (first.train, first.val))
    assert len(train & val) < 0.1 * len(val)  # a token sequence without noise may recur
    assert make(val_fraction=0).val is None


@pytest.mark.parametrize("slots", [False, True])
def test_the_prediction_is_found_by_name_in_any_object(slots):
    output = dataclasses.make_dataclass("Output", ["hidden", "logits"], slots=slots)
    hidden, logits = torch.randn(4, 8), torch.randn(4, 3)
    for value in (output(hidden, logits), types.SimpleNamespace(hidden=hidden, logits=logits)):
        assert Classification().prediction(value) is logits
        assert Classification(output="hidden").prediction(value) is hidden
        with pytest.raises(RecipeError, match="Did you mean 'hidden'"):
            Classification(output="hiden").prediction(value)


@pytest.mark.parametrize("label", [255, -1])
@pytest.mark.parametrize("classes", [1, 3])
def test_a_label_out_of_range_is_named_with_ignore_index(label, classes):
    logits, target = torch.randn(3, classes), torch.tensor([0, 1, label])
    with pytest.raises(RecipeError, match=rf"include {label}\.[\s\S]*task.ignore_index={label}"):
        loss_of(Classification(), logits, target)
    skipping = loss_of(Classification(ignore_index=label), logits, target)
    assert skipping == pytest.approx(loss_of(Classification(), logits[:2], target[:2]))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2, 5, 7), 2),
        ((2, 7, 5), 1),
        ((4, 5, 5), 1),
        ((4, 5, 5), 2),
        ((4, 1, 7), 2),
        ((4, 7, 1), 1),
        ((2, 3, 4, 4), 1),
        ((2, 4, 4, 3), 3),
        ((4, 3, 1, 1), 1),
    ],
)
def test_one_hot_targets_give_what_indices_give(shape, axis):
    torch.manual_seed(0)
    logits, task = torch.randn(shape), Classification()
    labels = torch.randint(shape[axis], logits.sum(axis).shape)
    one_hot = F.one_hot(labels, shape[axis]).movedim(-1, axis)
    expected = pytest.approx(F.cross_entropy(logits.movedim(axis, 1), labels).item())
    assert loss_of(task, logits, one_hot) == loss_of(task, logits, one_hot.float()) == expected
    accuracy = task.metrics(logits, Batch(target=one_hot))["accuracy"]
    assert accuracy == (logits.argmax(axis) == labels).float().mean()
    for target in (labels, labels.unsqueeze(axis), one_hot):
        assert loss_of(Classification(class_axis=axis), logits, target) == expected


@pytest.mark.parametrize("shape", [(4, 6, 1), (4, 1, 6), (4, 1, 3, 3), (4, 3, 3, 1)])
def test_one_logit_for_each_token_or_pixel_means_two_classes(shape):
    torch.manual_seed(0)
    logits, target = torch.randn(shape), torch.randint(2, shape)
    expected = pytest.approx(F.binary_cross_entropy_with_logits(logits, target.float()).item())
    for each in (target, target.squeeze(), target.float()):
        assert loss_of(Classification(), logits, each) == expected
