"""`activation: auto`: the activation that consumes each weight's output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trainprep._protocol import Context
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError
from trainprep.core._trace.fake import fake_forward, needs_values
from trainprep.core._trace.probe import probe
from trainprep.core._walk import Tree
from trainprep.stages._init.consumers import Consumer, Consumers
from trainprep.stages._init.slots import Slot


class Choices:
    """The activation of each of these slots, traced on fake tensors wherever that is enough."""

    def __init__(self, tree: Tree, slots: list[Slot], context: Context, key: str) -> None:
        self._tree, self._context, self._seen = tree, context, Consumers()
        self._paths = {slot.node.path for slot in slots}
        #: Whether a forward that would have told more needs the weights' values.
        self.incomplete = False
        if slots:
            self._trace(context.example(tree.root.value, key))

    def _trace(self, batch: Batch) -> None:
        """Train mode comes first, as it also runs auxiliary heads. One mode that runs is enough."""
        failed = self._attempts(batch, (True, False), fake=True)
        if self._context.dry:
            self.incomplete = any(map(needs_values, failed.values()))
        elif failed and not self._paths <= self._seen.used:
            self._context.settle()
            failed = self._attempts(batch, tuple(failed), fake=False)
        if len(failed) == 2 and not self.incomplete:
            raise failed[True]

    def _attempts(
        self, batch: Batch, modes: tuple[bool, ...], fake: bool
    ) -> dict[bool, RecipeError]:
        model, failed = self._tree.root.value, {}
        for training in modes:
            if self._paths <= self._seen.used:
                break
            try:
                with _running(model, batch, fake) as ready:
                    model.train(training)
                    with self._seen.watching(model, self._paths):
                        ready.run(model)
            except RecipeError as error:
                failed[training] = error
        return failed

    def was_seen(self, slot: Slot) -> bool:
        return slot.node.path in self._seen.used or slot.node.path in self._seen.found

    def settings_for(self, slot: Slot) -> dict[str, Any]:
        """`activation`, and `negative_slope` where it has one."""
        layer = slot.layer.value
        if isinstance(layer, (nn.RNN, nn.RNNCell)):
            return {"activation": layer.nonlinearity}
        consumer = self._seen.found.get(slot.node.path)
        if consumer is None:
            return {"activation": "linear"}
        slope = self._slope(consumer)
        name = {"activation": consumer.activation.name}
        return name if slope is None else {**name, "negative_slope": slope}

    def _slope(self, consumer: Consumer) -> float | None:
        if consumer.slope_path is None:
            return consumer.activation.slope
        holder = self._tree[consumer.slope_path]
        if self._context.dry:
            return round(abs(getattr(holder.parent, "init", 0.25)), 6)
        if self._context.deferred is not None:
            self._context.deferred.resolve(holder.value)
        # The gain depends on the mean square of the channels' slopes.
        return round(float(holder.value.detach().cpu().double().square().mean().sqrt()), 6)


@contextmanager
def _running(model: nn.Module, batch: Batch, fake: bool) -> Iterator[Batch]:
    if fake:
        with fake_forward(model) as faked:
            yield batch.map(faked)
    else:
        with probe(model):
            yield batch.to()
