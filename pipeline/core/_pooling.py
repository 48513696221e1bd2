"""The part of a task head that lives on in the model. Pickled models hold these classes."""

import inspect
import threading
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.transformers import ask_for_label_count, trainer_shifts_labels
from trainprep.core._errors import TrainprepError
from trainprep.core._forwards import WrappedForward
from trainprep.core._head_loss import summed_loss

HEAD = "task_head"

_thread = threading.local()


@dataclass(frozen=True)
class Pooling:
    #: spatial_mean, token_mean, first_token, last_token, flatten or none.
    pool: str
    #: channels_first, channels_last or sequence_first.
    layout: str
    #: The dotted keys of the part of the output to read; None for its first batch of features.
    output: str | None = None
    #: The argument of forward that holds the mask, and its place among the positional ones.
    mask: str | None = None
    mask_position: int | None = None
    #: Whether the mask is true at padding, as torch's are, and not at tokens.
    mask_marks_padding: bool = False


class AppendedLinear(nn.Linear):
    """A head in a model that runs all of its children, as Sequential does. It sits that out."""

    def __call__(self, features: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "waiting", None) is self:
            return features
        return super().__call__(features, *args, **kwargs)


class HeadForward(WrappedForward):
    """The model's own forward, then the pooling, then `task_head`.

    transformers' Trainer passes `labels` with their count, and gets a loss. Any other caller gets
    the head's tensor.
    """

    #: Whether the model's own forward can be given `labels`. Earlier pickles lack the attribute.
    passes_labels = True

    def __init__(self, module: nn.Module, pooling: Pooling) -> None:
        super().__init__(module)
        self.pooling = pooling
        own = inspect.signature(self.__wrapped__).parameters.values()
        self.passes_labels = any(p.name == "labels" or p.kind is p.VAR_KEYWORD for p in own)
        ask_for_label_count(module)

    @property
    def __signature__(self) -> inspect.Signature:
        """A model of transformers gains `labels`, as the Trainer drops a column not named here."""
        own = inspect.signature(self.__wrapped__)
        if "labels" in own.parameters or not hasattr(self.module, "save_pretrained"):
            return own
        labels = inspect.Parameter("labels", inspect.Parameter.KEYWORD_ONLY, default=None)
        return own.replace(
            parameters=sorted([*own.parameters.values(), labels], key=lambda each: each.kind)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        count, labels = kwargs.pop("num_items_in_batch", None), kwargs.get("labels")
        if count is not None or not self.passes_labels:
            kwargs.pop("labels", None)
        scores = result = self._scores(args, kwargs)
        if self.pooling.pool == "none" and self.pooling.layout != "channels_last":
            is_map = self.pooling.layout == "channels_first"
            result = scores.movedim(-1, 1) if is_map else scores.movedim(0, 1)
        if count is None:
            return result
        if labels is None:  # the Trainer has kept them, for a loss of its own
            if trainer_shifts_labels(self.module):
                raise TrainprepError(
                    f"a head on {type(self.module).__name__} takes no `label_smoothing_factor` or "
                    "`compute_loss_func`, as the Trainer's smoothing would shift its labels. Put "
                    "the head on the model that AutoModel gives."
                )
            return {"logits": result}
        problem_type = getattr(getattr(self.module, "config", None), "problem_type", None)
        total = summed_loss(scores, labels, problem_type)
        return {"loss": total / torch.as_tensor(count).clamp(min=1).to(total), "logits": result}

    def _scores(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        head, pooling = getattr(self.module, HEAD), self.pooling
        if isinstance(head, AppendedLinear):
            outer, _thread.waiting = getattr(_thread, "waiting", None), head
            try:
                output = self.run_inner(*args, **kwargs)
            finally:
                _thread.waiting = outer
        else:
            output = self.run_inner(*args, **kwargs)
        features = features_of(output, pooling.output)
        if features is None:
            raise TrainprepError(f"{HEAD} found no features in the model's output.")
        if isinstance(head, nn.Linear):  # some models give their output in full precision
            features = features.to(head.weight.dtype)
        features = pooled(features, pooling, mask_of(pooling, args, kwargs))
        try:
            return head(features)
        except RuntimeError as error:
            if isinstance(head, nn.Linear) and features.shape[-1] != head.in_features:
                raise RuntimeError(
                    f"{HEAD} was sized for {head.in_features} features on the example batch, and "
                    f"this call gives {features.shape[-1]}. Choose an `output` or a `pool` whose "
                    "width is fixed, or cut the model at such a layer with `prune`."
                ) from error
            raise


def parts_of(output: Any) -> dict[str, Any]:
    """The members of a tuple, list, mapping or dataclass, by key."""
    if isinstance(output, Mapping):
        return {str(key): value for key, value in output.items()}
    if isinstance(output, (list, tuple)):
        names = getattr(output, "_fields", None) or range(len(output))
        return {str(name): value for name, value in zip(names, output, strict=True)}
    return dict(vars(output)) if is_dataclass(output) else {}


def features_of(output: Any, key: str | None = None) -> Tensor | None:
    """The first floating tensor with a batch and features, at `key` of the output."""
    if isinstance(output, Tensor):
        return output if not key and output.ndim > 1 and output.is_floating_point() else None
    parts = parts_of(output)
    if key and key.isdecimal() and key not in parts and int(key) < len(parts):
        return features_of(list(parts.values())[int(key)])
    for name, part in parts.items():
        if not key or key == name or key.startswith(f"{name}."):
            found = features_of(part, key[len(name) + 1 :] if key else None)
            if found is not None:
                return found
    return None


def mask_of(pooling: Pooling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Which tokens of this call are real, if the call says."""
    if pooling.mask is None:
        return None
    mask: Tensor | None = kwargs.get(pooling.mask)
    if mask is None and pooling.mask_position is not None and pooling.mask_position < len(args):
        mask = args[pooling.mask_position]
    if mask is None and args and isinstance(args[0], Mapping):
        mask = args[0].get(pooling.mask)
    if mask is None:
        return None
    return mask == 0 if pooling.mask_marks_padding else mask != 0


def pooled(features: Tensor, pooling: Pooling, mask: Tensor | None = None) -> Tensor:
    """What the linear layer reads: the batch first, the features last."""
    if pooling.pool == "flatten" and pooling.layout != "sequence_first":
        return features.flatten(1)
    if pooling.layout == "channels_first":
        features = features.movedim(1, -1)
    elif pooling.layout == "sequence_first":
        features = features.movedim(0, 1)
    if pooling.pool in ("none", "flatten"):
        return features if pooling.pool == "none" else features.flatten(1)
    tokens = features.flatten(1, -2)
    if mask is not None:
        return _masked(tokens, pooling, mask.to(tokens.device))
    if pooling.pool in ("first_token", "last_token"):
        return tokens[:, 0 if pooling.pool == "first_token" else -1]
    return tokens.mean(1)


def _masked(tokens: Tensor, pooling: Pooling, mask: Tensor) -> Tensor:
    if mask.shape != tokens.shape[:2]:
        raise TrainprepError(
            f"{HEAD} pools tokens of shape {list(tokens.shape)}, but {pooling.mask} has shape "
            f"{list(mask.shape)}. Give the head stage another `mask`, or `mask: false`."
        )
    if pooling.pool in ("first_token", "last_token"):
        # Padding may be on either side. argmax gives the first of equal values.
        counts = mask.cumsum(1) if pooling.pool == "last_token" else mask.long()
        index = counts.argmax(1)[:, None, None].expand(-1, 1, tokens.shape[2])
        return tokens.gather(1, index).squeeze(1)
    # Not a product, as padding may hold NaN; and a sum in half precision may overflow.
    wide = torch.promote_types(tokens.dtype, torch.float32)
    total = torch.where(mask[..., None], tokens, 0).sum(1, dtype=wide)
    return (total / mask.sum(1, keepdim=True).clamp(min=1)).to(tokens.dtype)
