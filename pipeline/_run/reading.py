"""One forward in eval mode, and what it tells of a model: its FLOPs and its loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import has_values
from trainprep._protocol import Context
from trainprep._run.ranks import is_distributed
from trainprep.core._batch import Batch
from trainprep.core._errors import TrainprepError
from trainprep.core._random import derive_seed
from trainprep.core._trace.flops import flops_of
from trainprep.core._trace.ordinary import with_ordinary_tensors
from trainprep.core._trace.probe import probe
from trainprep.core._trace.tracer import FunctionCall, Listener, trace
from trainprep.core._values import map_tensors, tensors_in
from trainprep.core._walk import Node, Tree
from trainprep.tasks import CausalLM

_Guess = Callable[[Tensor, Tensor], Tensor]
#: For each of torch's losses, what a model that knows nothing would give it.
_GUESSES: dict[str, _Guess] = {
    **dict.fromkeys(
        ("cross_entropy", "binary_cross_entropy_with_logits"), lambda x, _: torch.zeros_like(x)
    ),
    **dict.fromkeys(
        ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
        lambda x, target: torch.zeros_like(x) + target.float().mean(),
    ),
    "nll_loss": lambda x, _: torch.zeros_like(x).log_softmax(min(x.ndim - 1, 1)),
    "binary_cross_entropy": lambda x, _: torch.full_like(x, 0.5),
}


@dataclass
class Reading:
    flops: int | None = None
    loss: float | None = None
    #: The loss of a model that has learned nothing.
    random: float | None = None
    #: Why there is no loss.
    gap: str = ""
    #: The last weight matrix that the forward read, and the shapes that it returned.
    last: Node | None = None
    shapes: tuple[tuple[int, ...], ...] = ()


class _Forward(Listener):
    def __init__(self, tree: Tree) -> None:
        self._matrices = {id(node.value): node for node in tree.parameters if node.value.ndim > 1}
        self.flops = 0
        self.last: Node | None = None

    def leave_operator(self, call: FunctionCall) -> None:
        self.flops += flops_of(call.function, call.args, call.kwargs, call.output)
        for argument in call.args:
            self.last = self._matrices.get(id(argument), self.last)


class _Alone(Listener):
    """Only one rank measures, so a collective would wait for the others for ever."""

    def enter_operator(self, call: FunctionCall) -> None:
        is_collective = "c10d" in getattr(call.function, "namespace", "")
        if is_collective and is_distributed() and torch.distributed.get_world_size() > 1:
            raise TrainprepError("it waits for other processes, and only one measures")


class _Terms(Listener):
    """Sums what the loss functions give, and what they would give for a blind guess."""

    def __init__(self) -> None:
        self.real = self.guessed = 0.0

    def leave_function(self, call: FunctionCall) -> None:
        if call.name not in _GUESSES or call.output.ndim or not has_values(call.output):
            return  # the caller may go on to mask or weigh a loss that is not reduced
        given = dict(zip(("input", "target"), call.args, strict=False)) | call.kwargs
        output, target = given.pop("input"), given.pop("target")
        guess = _GUESSES[call.name](output, target)
        self.real += float(call.output)
        self.guessed += float(call.function(guess, target, *call.args[2:], **given))


def read(model: nn.Module, batch: Batch, context: Context, with_loss: bool) -> Reading:
    """Raises what the forward raises. A loss that fails becomes the reading's `gap`."""
    seed, terms, own = derive_seed(context.seed, "cost"), _Terms(), Tree(model)
    with (
        with_ordinary_tensors(model),
        probe(model, seed=seed, training=False, stay_lazy=True) as tree,
        torch.no_grad(),
    ):
        forward = _Forward(tree)
        with trace(model, _Alone(), forward, terms):
            output = batch.run(model)
        shapes = tuple(tuple(each.shape) for each in tensors_in(output) if not each.is_nested)
        last = own.get(forward.last.path) if forward.last else None  # and not its stand-in
        reading = Reading(forward.flops, last=last, shapes=tuple(filter(None, shapes))[:1])
        if with_loss:
            try:
                _add_loss(reading, lambda out: _loss(model, out, batch, context), output, terms)
            except Exception as error:  # a task may raise anything, and a measure ends no run
                reading.gap = reason(error)
    return reading


def reason(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0].rstrip(".")
    return first if isinstance(error, TrainprepError) else f"{type(error).__name__}: {first}"


def _add_loss(
    reading: Reading, loss_of: Callable[[Any], float | None], output: Any, terms: _Terms
) -> None:
    with trace(nn.Identity(), _Alone(), terms):
        reading.loss = loss = loss_of(output)
    if loss is None:
        reading.gap = "there is no `task` with a target, and the model returns no `loss`"
    elif terms.real > 0:
        reading.random = loss * terms.guessed / terms.real
    elif terms.guessed > 0:
        reading.random = terms.guessed
    elif _own_loss(output) is None:
        reading.random = loss_of(map_tensors(torch.zeros_like, output))


def _loss(model: nn.Module, output: Any, batch: Batch, context: Context) -> float | None:
    loss = context.loss(output, batch) if context.loss else None
    if loss is None:
        loss = _own_loss(output)
    if loss is None and batch.target is None and _predicts_tokens(model):
        loss = CausalLM().loss(output, batch)
    return None if loss is None else float(loss.float().mean())


def _own_loss(output: Any) -> Tensor | None:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if own is None and isinstance(output, Tensor) and not output.ndim:
        own = output
    return own if isinstance(own, Tensor) else None


def _predicts_tokens(model: Any) -> bool:
    """Whether it is one of transformers' causal language models, whose input is its target."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return bool(generates and not model.config.is_encoder_decoder)
