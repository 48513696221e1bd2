"""`activation: auto`: the activation that consumes each weight's output."""

from functools import partial
from typing import Any

from torch import nn

from trainprep._protocol import Context
from trainprep.core._batch import Batch
from trainprep.core._walk import Tree
from trainprep.stages._init.consumers import Consumer, Consumers
from trainprep.stages._init.forwards import observe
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
        model, seen, paths = self._tree.root.value, self._seen, self._paths
        watching = partial(seen.watching, model, paths)
        outcome = observe(model, batch, self._context, watching, lambda: paths <= seen.used)
        if outcome.error is not None:
            raise outcome.error
        self.incomplete = outcome.incomplete

    def is_unknown(self, slot: Slot) -> bool:
        """Whether a formula that depends on other tensors takes the weight's output."""
        return self._seen.formulas.get(slot.node.path, ...) is None

    def was_seen(self, slot: Slot) -> bool:
        return slot.node.path in self._seen.used or slot.node.path in self._seen.found

    def settings_for(self, slot: Slot) -> dict[str, Any]:
        """`activation`, with `negative_slope` or a measured `gain` where it has one."""
        layer = slot.layer.value
        if isinstance(layer, (nn.RNN, nn.RNNCell)):
            return {"activation": layer.nonlinearity}
        consumer = self._seen.found.get(slot.node.path)
        if spelled := self._seen.formulas.get(slot.node.path):
            consumer = Consumer(spelled)
        if consumer is None:
            return {"activation": "linear"}
        if consumer.activation.measured_gain is not None:
            return {"activation": consumer.activation.name, "gain": consumer.activation.gain}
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
