"""Which layers come last in a forward, by where their outputs go."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainprep.core._batch import Batch
from trainprep.core._construct.watcher import memory_of
from trainprep.core._errors import RecipeError
from trainprep.core._trace.probe import probe
from trainprep.core._trace.tracer import FunctionCall, Listener, ModuleCall, trace
from trainprep.core._values import tensors_in


class Order(Listener):
    """Follows the outputs of some layers, given by path. A model with two heads has two ends."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        #: The layers that ran, in the order of their last calls.
        self.ran: dict[str, None] = {}
        #: Those whose output went into another of the layers.
        self.hidden: set[str] = set()
        #: The ids of the parameters that an operator read, also without a call of their layer.
        self.used: set[int] = set()
        self._sources: Any = WeakIdKeyDictionary()

    def _sources_of(self, value: Any) -> set[str]:
        found = (self._sources.get(memory_of(tensor), ()) for tensor in tensors_in(value))
        return set[str]().union(*found) - self.hidden

    def enter_module(self, call: ModuleCall) -> None:
        if call.path in self._paths:
            self.hidden |= self._sources_of((call.args, call.kwargs))

    def leave_module(self, call: ModuleCall) -> None:
        if call.path in self._paths:
            self.ran.pop(call.path, None)
            self.ran[call.path] = None
            self.hidden.discard(call.path)
            for tensor in tensors_in(call.output):
                self._sources[memory_of(tensor)] = self._sources_of(tensor) | {call.path}

    def leave_operator(self, call: FunctionCall) -> None:
        inputs = tensors_in((call.args, call.kwargs))
        self.used.update(id(tensor) for tensor in inputs if isinstance(tensor, nn.Parameter))
        if sources := self._sources_of(inputs):
            for tensor in tensors_in(call.output):
                self._sources[memory_of(tensor)] = sources


def order_of(model: nn.Module, batch: Batch, paths: list[str]) -> Order | None:
    """None if the batch does not run. Train mode comes first, as it also runs auxiliary heads."""
    for training in (True, False):
        order = Order(paths)
        try:
            with (
                probe(model, training=training, stay_lazy=True),
                torch.no_grad(),
                trace(model, order),
            ):
                batch.to().run(model)
        except RecipeError:
            continue
        return order
    return None
