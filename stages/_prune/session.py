"""The conditions under which a model is recorded and compared: repeatable, and leaving no trace."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import EagerDispatchMode
from trainprep.core._batch import Batch
from trainprep.core._trace.fake import fake_forward
from trainprep.core._trace.lazy import lazy_layers
from trainprep.core._trace.probe import probe
from trainprep.core._values import copied
from trainprep.core._walk import Tree
from trainprep.stages._prune.calls import CallLog, without_fused_attention


@contextmanager
def session(model: nn.Module, batch: Batch, training: bool, dry: bool = False) -> Iterator[Batch]:
    """Put `model` in a mode, and yield a copy of `batch` for it. Afterwards all is undone."""
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(without_fused_attention())
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the model will give them itself, when it is really run
        if dry:
            batch = batch.map(undo.enter_context(fake_forward(model)))
            tree = Tree(model)
            model.train(training)
        else:
            tree = undo.enter_context(probe(model, training=training, stay_lazy=True))
        if lazy_layers(tree):
            with torch.no_grad():
                _copy(batch).run(model)
        undo.enter_context(torch.enable_grad())
        yield _copy(batch)


def _copy(batch: Batch) -> Batch:
    """A forward may write to its inputs, also to those inside objects."""
    args, kwargs = copied((batch.args, batch.kwargs))
    return replace(batch, args=args, kwargs=dict(kwargs))


class SavedTensorNeeded(RuntimeError):
    """The forward differentiates something itself, and must be run with its saved tensors."""


def _unpack(_: None) -> Tensor:
    raise SavedTensorNeeded("saved tensor hooks have discarded this tensor")


@contextmanager
def graph_only(enabled: bool) -> Iterator[None]:
    """Build the autograd graph, but keep none of the activations that a backward would need."""
    with ExitStack() as undo:
        if enabled:
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, _unpack))
        yield


def wants_saved_tensors(error: BaseException) -> bool:
    return "saved tensor hooks" in str(error)


class Repeatable(CallLog):
    """Reseeds at every module call and every draw, so that a skipped dropout shifts no other."""

    def entered(self, module: nn.Module) -> None:
        self.reseed()

    def resumed(self) -> None:
        self.reseed()

    def operate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            self.reseed()
            if kwargs.get("generator") is not None:
                kwargs = {**kwargs, "generator": None}
        return op(*args, **kwargs)

    @contextmanager
    def following(self) -> Iterator[None]:
        with super().following(), _Operators(self.operate):
            self.reseed()
            yield


class _Operators(EagerDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, operate: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operate = operate

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a session runs eagerly anyway, and importing Dynamo takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.operate(func, args, kwargs or {})
