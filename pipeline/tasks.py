"""What `mode=fit` trains for: a loss and some metrics, from a network's output and its batch."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainprep._compat.torch import has_values
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError, did_you_mean, listing, problem
from trainprep.core._values import members_of, tensors_in

__all__ = ["CausalLM", "Classification", "Regression", "Task"]

_PREDICTIONS = ("logits", "out", "output", "prediction")


class Task(nn.Module):
    """Subclass this and define `loss`. `batch` has forward's `args` and `kwargs`, and `target`.

    Args:
        output: the key or index of the prediction, where the network returns several values.
    """

    def __init__(self, output: str | int | None = None) -> None:
        super().__init__()
        self.output = output

    def loss(self, output: Any, batch: Batch) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define loss(output, batch)")

    def metrics(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Means over the batch, by name. They are logged as `train_NAME`, `val_NAME` and so on."""
        return {}

    def batch_weight(self, output: Any, batch: Batch) -> Tensor | float:
        """How many terms the loss and the metrics are means of. By default, the batch's rows."""
        return next((len(each) for each in batch.tensors() if each.ndim), 1)

    def prediction(self, output: Any) -> Tensor:
        """What `output` names; else `logits` or the like; else the first tensor but a scalar."""
        named = _named_members(output)
        if self.output is not None:
            output = _member(output, self.output, named)
        else:
            output = next((named[k] for k in _PREDICTIONS if named.get(k) is not None), output)
        for each in tensors_in(output):
            if each.ndim:
                return each.float() if each.dtype in (torch.float16, torch.bfloat16) else each
        if isinstance(output, Tensor):  # a batch of one, squeezed
            return output[None]
        text = f"the model returned a {type(output).__name__} with no tensor to compare."
        raise RecipeError(problem("task", text))

    def target(self, batch: Batch) -> Tensor:
        if isinstance(batch.target, Tensor):
            return batch.target
        found = "no target" if batch.target is None else f"a {type(batch.target).__name__}"
        hint = "Give (input, target) pairs, or name the target's key: `batch: {target: label}`."
        text = f"{type(self).__name__} needs a tensor as its target, and the batch has {found}."
        raise RecipeError(problem("batch.target", text, hint))


class Classification(Task):
    """Cross-entropy and accuracy.

    Logits are (batch, classes), with more axes after or before the classes for pixels or tokens.
    Targets are class indices, or probabilities of the logits' shape. One logit means two classes,
    and with `multilabel` each logit is a yes or no of its own. Where the model returns a `loss`
    itself, as transformers' do when given `labels`, that is used, unless an option changes it.

    Args:
        class_axis: where the logits have their classes. By default the target tells, by its shape
            or by the axis along which it sums to 1. Where both fit, three axes are tokens, with
            the classes last, and more are pixels, with the classes second.
    """

    class_axis: int | None = None

    def __init__(
        self,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        output: str | int | None = None,
        multilabel: bool = False,
        class_axis: int | None = None,
    ) -> None:
        super().__init__(output)
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
        self.label_smoothing, self.ignore_index = label_smoothing, ignore_index
        self.multilabel, self.class_axis = multilabel, class_axis
        self._plain = (label_smoothing, ignore_index, output, multilabel) == (0, -100, None, False)
        self._plain &= class_axis is None

    def loss(self, output: Any, batch: Batch) -> Tensor:
        own = output.get("loss") if self._plain and isinstance(output, Mapping) else None
        if isinstance(own, Tensor) and not own.ndim:  # it may have further terms, as for experts
            if not isinstance(batch.target, Tensor):
                return own
            # A mean over no labels is NaN, though its gradient is zero.
            is_unlabelled = (self._scored(batch.target) == self.ignore_index).all()
            return own.masked_fill(own.isnan() & is_unlabelled, 0)
        logits, target = self._rows(output, batch)
        if target.ndim == 1:
            self._check_labels(target, logits.shape[1], batch.on_host)
        total = F.cross_entropy(
            logits,
            target,
            ignore_index=-100 if target.ndim > 1 else self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction="sum",
        )
        return total / self._count(target)

    def _scored(self, labels: Tensor) -> Tensor:
        """The labels that a model's own loss reads."""
        return labels

    def _check_labels(self, labels: Tensor, classes: int, on_host: Batch | None) -> None:
        """CUDA would end in a device-side assert that names nothing, and MPS would say nothing."""

        def stray(values: Tensor) -> Tensor:
            values = values.long()
            return ((values < 0) | (values >= classes)) & (values != self.ignore_index)

        if on_host is not None and not labels.is_cpu:
            # Reading `labels` waits for the device. Without a target, they are input tokens.
            sources = on_host.tensors() if on_host.target is None else tensors_in(on_host.target)
            if not any(stray(each).any() for each in sources):
                return
        if not has_values(labels) or not (wrong := stray(labels)).any():
            return
        found = labels[wrong].cpu().unique().tolist()
        text = f"the model gives {classes} classes, but labels include {listing(map(str, found))}."
        hint = f"Labels count from 0 to {classes - 1}: number them so, or widen the last layer."
        odd = found[0] if found[0] < 0 else found[-1]
        skip = f"If {odd} marks what has no label, write task.ignore_index={odd}."
        raise RecipeError(problem("task", text, hint, skip))

    def metrics(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        logits, target = self._rows(output, batch)
        hits = logits.argmax(1) == (target.argmax(1) if target.ndim > 1 else target)
        return {"accuracy": hits.sum() / self._count(target)}

    def batch_weight(self, output: Any, batch: Batch) -> Tensor | float:
        try:
            target = self._rows(output, batch)[1]
            return len(target) if target.ndim > 1 else (target != self.ignore_index).sum()
        except (RecipeError, AttributeError, TypeError):  # a subclass reads in a way of its own
            return super().batch_weight(output, batch)

    def _count(self, target: Tensor) -> Tensor | int:
        """At least 1, so that a batch of nothing but padding gives 0 and not NaN."""
        return len(target) if target.ndim > 1 else (target != self.ignore_index).sum().clamp(min=1)

    def _rows(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits as (rows, classes), with a target for each row."""
        logits, target = self.prediction(output), self.target(batch)
        axes = self._class_axes(logits)
        if logits.numel() == target.numel():
            axis = None if self.multilabel else _axis_of_probabilities(logits, target, axes)
            if axis is not None:
                rows = [each.movedim(axis, -1).flatten(0, -2) for each in (logits, target)]
                return rows[0], rows[1].to(logits.dtype)
            if self.multilabel or not axes or any(logits.shape[axis] == 1 for axis in axes):
                logits, target = logits.reshape(-1, 1), target.reshape(-1, 1)
                logits = torch.cat([torch.zeros_like(logits), logits], 1)
                soft = target.is_floating_point()
                return logits, torch.cat([1 - target, target], 1) if soft else target[:, 0].long()
        for axis in axes:
            moved = logits.movedim(axis, -1)
            columns = [target.squeeze(at) for at in (1, axis) if target.ndim == logits.ndim]
            if any(moved.shape[:-1] == each.shape for each in (target, *columns)):
                return moved.flatten(0, -2), target.flatten().long()
        raise _mismatch(logits, target)

    def _class_axes(self, logits: Tensor) -> tuple[int, ...]:
        """The axes that may hold the classes, the likelier first."""
        if self.class_axis is None:
            return {1: (), 2: (1,), 3: (-1, 1)}.get(logits.ndim, (1, -1))
        if not -logits.ndim <= self.class_axis < logits.ndim:
            text = f"is {self.class_axis}, but the output is {list(logits.shape)}."
            raise RecipeError(problem("task.class_axis", text, "Write 1, or -1 for the last axis."))
        return (self.class_axis,)


def _axis_of_probabilities(logits: Tensor, target: Tensor, axes: tuple[int, ...]) -> int | None:
    """The class axis of a target that has the logits' shape. None if each logit stands alone."""
    wide = [axis for axis in axes if logits.shape[axis] > 1]
    if logits.shape != target.shape or not wide:
        return None
    has_single_logit = len(wide) < len(axes)
    if len(axes) > 1 and has_values(target):
        sums = {axis: target.sum(axis, dtype=torch.float32) for axis in wide}
        ones = {axis: (total - 1).abs() < 0.02 for axis, total in sums.items()}
        fitting = [axis for axis in wide if ones[axis].all()]
        if not fitting and not has_single_logit:  # padding has no class
            fitting = [axis for axis in wide if (ones[axis] | (sums[axis] == 0)).all()]
        # One channel of pixels is a mask, even where it marks one pixel in each row.
        if fitting and not (logits.ndim > 3 and logits.shape[1] == 1):
            return fitting[0]
    return None if has_single_logit else wide[0]


class CausalLM(Classification):
    """Next-token cross-entropy and accuracy, on logits of (batch, tokens, vocabulary).

    Without a target, the input's own tokens are predicted, except where `attention_mask` is 0.

    Args:
        shift: whether the target is aligned with the input, as transformers' `labels` are. By
            default it is taken to be, unless it equals the input moved by one token.
    """

    def __init__(
        self,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        shift: bool | None = None,
        output: str | int | None = None,
    ) -> None:
        super().__init__(label_smoothing, ignore_index, output)
        self.shift = shift
        self._plain &= shift is None

    def _rows(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = self.prediction(output)
        integers = (each for each in batch.tensors() if not each.is_floating_point())
        ids = batch.kwargs.get("input_ids", next(integers, None))
        if batch.target is None and ids is not None:
            target, mask = ids.long(), batch.kwargs.get("attention_mask")
            if isinstance(mask, Tensor) and mask.shape == target.shape:
                real = mask.bool() & mask.bool().roll(1, -1)  # nor is a token predicted from a pad
                target = target.masked_fill(~real, self.ignore_index)
            target = self._next(target)
        else:
            target = self._following(self.target(batch).long(), ids)
        if logits.shape[:-1] != target.shape:
            raise _mismatch(logits, target)
        return logits.flatten(0, -2), target.flatten()

    def _scored(self, labels: Tensor) -> Tensor:
        return labels[..., 1:]

    def _next(self, tokens: Tensor) -> Tensor:
        return F.pad(tokens[..., 1:], (0, 1), value=self.ignore_index)

    def _following(self, target: Tensor, ids: Tensor | None) -> Tensor:
        if self.shift is not None or ids is None or ids.shape != target.shape:
            return target if self.shift is False else self._next(target)
        ignored = target == self.ignore_index
        aligned = ((target == ids) | ignored).all()
        moved = ((target == self._next(ids.long())) | ignored)[..., :-1].all()
        return torch.where(moved & ~aligned, target, self._next(target))


class Regression(Task):
    """The mean squared error, or the `l1` or `huber` loss, and the mean absolute error."""

    def __init__(self, loss: str = "mse", output: str | int | None = None) -> None:
        super().__init__(output)
        losses = {"mse": F.mse_loss, "l1": F.l1_loss, "huber": F.huber_loss}
        if loss not in losses:
            raise ValueError(f"{loss!r} is no loss. {did_you_mean(loss, losses)}")
        self._loss: Any = losses[loss]

    def loss(self, output: Any, batch: Batch) -> Tensor:
        loss: Tensor = self._loss(*self._pair(output, batch))
        return loss

    def metrics(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        return {"mae": F.l1_loss(*self._pair(output, batch))}

    def batch_weight(self, output: Any, batch: Batch) -> Tensor | float:
        is_plain = isinstance(batch.target, Tensor)
        return batch.target.numel() if is_plain else super().batch_weight(output, batch)

    def _pair(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Of one shape: (8, 1) against (8,) would broadcast, and train towards the mean."""
        prediction, target = self.prediction(output), self.target(batch)
        if prediction.squeeze().shape != target.squeeze().shape:
            raise _mismatch(prediction, target)
        return prediction, target.reshape(prediction.shape).to(prediction.dtype)


def _named_members(output: Any) -> Mapping[Any, Any]:
    """A mapping's entries, or an object's attributes."""
    if isinstance(output, Mapping):
        return output
    return {} if isinstance(output, (Tensor, list, tuple)) else dict(members_of(output))


def _member(output: Any, name: str | int, named: Mapping[Any, Any]) -> Any:
    if name in named:
        return named[name]
    if name in getattr(output, "_fields", ()):
        return getattr(output, str(name))
    if not isinstance(output, Tensor):
        with suppress(KeyError, IndexError, TypeError):
            return output[name]
    text = f"the model returned a {type(output).__name__} that has no {name!r}."
    raise RecipeError(problem("task.output", text, did_you_mean(str(name), map(str, named))))


def _mismatch(prediction: Tensor, target: Tensor) -> RecipeError:
    text = f"the output {list(prediction.shape)} does not fit the target {list(target.shape)}."
    head = "Use a model with a head for this task or, as after a cut, add a `head` stage."
    hint = "Of several outputs, choose one with `task.output`."
    return RecipeError(problem("task", text, head, hint))
