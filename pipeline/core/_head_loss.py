"""The loss that a head gives to transformers' Trainer, chosen as that library's own heads do."""

import torch
from torch import Tensor
from torch.nn import functional as F

from trainprep.core._errors import TrainprepError

_IGNORED = -100


def summed_loss(scores: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """The sum over all labels but those of -100. `scores` have their outputs last."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    labels, width = labels.to(scores.device), scores.shape[-1]
    one_each = labels.shape in (scores.shape[:-1], (*scores.shape[:-1], 1))
    if one_each and width > 1 and not labels.is_floating_point():
        return F.cross_entropy(scores.flatten(0, -2), labels.flatten().long(), reduction="sum")
    if labels.shape != scores.shape and not (one_each and width == 1):
        raise TrainprepError(
            f"the head gives {list(scores.shape)}, and `labels` are {labels.dtype} of shape "
            f"{list(labels.shape)}. It needs integer classes, or a value for each of its outputs."
        )
    scored = labels.reshape(scores.shape) != _IGNORED
    scores, values = scores[scored], labels.reshape(scores.shape)[scored].to(scores.dtype)
    if problem_type == "regression" or (width == 1 and problem_type is None):
        return F.mse_loss(scores, values, reduction="sum")
    if ((values < 0) | (values > 1)).any():
        raise TrainprepError(
            "the head reads `labels` as a yes or no for each output, but some are not within 0 "
            'and 1. For a regression, set `model.config.problem_type = "regression"`.'
        )
    return F.binary_cross_entropy_with_logits(scores, values, reduction="sum")
