"""One loss, and each parameter's gradient from it. Run it inside `probing`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import has_values
from trainprep._protocol import Context
from trainprep.core._batch import Batch
from trainprep.core._errors import TrainprepError
from trainprep.core._lockstep import one_pass
from trainprep.core._trace.tracer import Listener, trace
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.shards import held, joined
from trainprep.stages._verify.statistics import measure

# As a gradient scaler does for float16: scale the loss up, and back off on an overflow.
_HALF_SCALES = (1024.0, 1.0, 1 / 1024)


@dataclass
class Backward:
    #: Whose loss it was: "task", "model" or "surrogate". None if the output gave none.
    kind: str | None = "surrogate"
    loss: float | None = None
    #: The norm of each trainable parameter's gradient; None for one that got none.
    sizes: dict[Node, float | None] = field(default_factory=dict)
    half: bool = False
    #: What the task's loss, or the backward pass, raised.
    loss_failure: Exception | None = None
    failure: Exception | None = None


def run_backward(
    tree: Tree, output: Any, batch: Batch, context: Context, half: bool, *listeners: Listener
) -> Backward | None:
    """Take the gradients of a loss of `output`. None if nothing trains.

    The `listeners` are told of the functions that the task's loss calls.
    """
    trainable = [n for n in tree.parameters if n.value.requires_grad and has_values(held(n.value))]
    floats = [each for each in tensors_in(output) if _is_differentiable(each)]
    if not trainable:
        return None
    result = Backward(half=half)
    with torch.enable_grad():
        with trace(nn.Identity(), *listeners):
            loss = loss_of(result, output, batch, context)
        if loss is None and not floats:
            return Backward(kind=None)
        if loss is not None:
            floats = [joined(loss).mean()]
            result.loss = float(floats[0].detach())
            if not math.isfinite(result.loss):
                return result
        ends = [joined(each) for each in floats if each.requires_grad]
        try:
            result.sizes = _sizes(trainable, ends, _HALF_SCALES if half else (1.0,))
        except (TrainprepError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model's own backward function may raise anything
            result.failure = error.with_traceback(None)
    return result


def _is_differentiable(tensor: Tensor) -> bool:
    plain = has_values(held(tensor)) and tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.numel() > 0 and (tensor.is_floating_point() or tensor.is_complex())


def loss_of(result: Backward, output: Any, batch: Batch, context: Context) -> Tensor | None:
    if context.loss is not None:
        try:
            with one_pass(), context.autocast():
                loss = context.loss(output, batch)
        except (TrainprepError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            loss, result.loss_failure = None, error.with_traceback(None)
        if loss is not None:
            result.kind = "task"
            return loss
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, Tensor) and _is_differentiable(own):
        result.kind = "model"
        return own
    if terms := _loss_terms(output):
        result.kind = "model"
        return torch.stack([term.float() for term in terms]).sum()
    return None


def _loss_terms(output: Any) -> list[Tensor]:
    """A dict of nothing but scalars, as a detector returns. Those without a graph are metrics."""
    values = list(output.values()) if isinstance(output, Mapping) else []
    if not all(isinstance(each, Tensor) and each.ndim == 0 for each in values):
        return []
    return [each for each in values if each.requires_grad and each.is_floating_point()]


def _direction(end: Tensor) -> Tensor:
    """A random one of length 1. Behind a norm or a softmax, a sum or a mean has no gradient."""
    return torch.randn_like(end) / math.sqrt(end.numel()) if end.ndim else torch.ones_like(end)


def _sizes(
    trainable: list[Node], ends: list[Tensor], scales: tuple[float, ...]
) -> dict[Node, float | None]:
    directions = [_direction(end) for end in ends]
    for scale in scales:
        for node in trainable:
            node.value.grad = None
        # Not autograd.grad: reentrant checkpoints and reversible layers fill only `.grad`.
        with one_pass():
            torch.autograd.backward(ends, [each * scale for each in directions], len(scales) > 1)
        reached = [node for node in trainable if node.value.grad is not None]
        grads = measure(node.value.grad for node in reached)
        norms = [math.nan if g.non_finite else math.sqrt(g.squares) / scale for g in grads]
        if all(map(math.isfinite, norms)):
            break
    return dict.fromkeys(trainable) | dict(zip(reached, norms, strict=True))
