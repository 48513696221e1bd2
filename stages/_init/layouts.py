"""What the example batch shows of the weights whose layer does not tell how it applies them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from trainprep._protocol import Context
from trainprep.core._errors import RecipeError
from trainprep.core._layers.fans import applied_as, corrected
from trainprep.core._layers.products import Use, Uses
from trainprep.core._trace.tracer import trace
from trainprep.core._walk import Tree
from trainprep.stages._init.by_use import guessed_family
from trainprep.stages._init.claims import Claim
from trainprep.stages._init.forwards import observe
from trainprep.stages._init.schemes import needs_matrix
from trainprep.stages._init.slots import Slot, Slots


def needs_measuring(claim: Claim) -> bool:
    """Whether the claim's values may depend on a layout that is only assumed."""
    scheme = claim.settings["scheme"]
    reads_layout = needs_matrix(scheme) or not isinstance(scheme, str)
    return reads_layout and not claim.slot.has_certain_layout


class Observed:
    """Traces the model for these slots, if there are any and the run has a batch.

    A batch that does not run is no error here, as it may suit only what a later stage makes.
    """

    def __init__(self, slots: Slots, wanted: list[Slot], context: Context, key: str) -> None:
        self._slots, self._model = slots, slots.tree.root.value
        self._uses: dict[str, Use] = {}
        self._ran = False
        #: Whether a forward that would have told more needs the weights' values.
        self.incomplete = False
        paths = {slot.node.path for slot in wanted}

        def has_seen_all() -> bool:
            return self._ran or paths <= self._uses.keys()

        if paths and context.has_batches:
            with suppress(RecipeError):
                batch = context.example(self._model, key)
                outcome = observe(self._model, batch, context, self._watching, has_seen_all)
                self.incomplete = outcome.incomplete

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with trace(self._model, Uses(Tree(self._model), self._uses)), torch.no_grad():
            yield
        self._ran = True

    def with_layout(self, claim: Claim) -> Claim:
        slot, use = claim.slot, self._uses.get(claim.slot.node.path)
        if use is None or use.layout is None or not needs_measuring(claim):
            return claim
        layout = corrected(slot.layout, use.layout)
        return (
            claim if layout == slot.layout else replace(claim, slot=replace(slot, measured=layout))
        )

    def is_guessed(self, claim: Claim) -> bool:
        """Whether a built-in scheme's values rest on a layout that nothing has shown."""
        slot, settings = claim.slot, claim.settings
        if not isinstance(settings["scheme"], str) or not needs_measuring(claim):
            return False
        if use := self._uses.get(slot.node.path):
            return use.layout is None and use.family != "embedding"
        is_applied = self._slots.may_be_weight(slot) and applied_as(slot.layer.value)
        if not is_applied and (self._ran or not self._slots.is_weight(slot)):
            return False
        shape = slot.tensor.shape
        one_sided = settings.get("fan_mode", "fan_avg") != "fan_avg"
        return len(shape) > 2 or (one_sided and shape[0] != shape[1])

    def family_of(self, slot: Slot) -> str | None:
        """The family whose work the model does with a matrix."""
        if use := self._uses.get(slot.node.path):
            return use.family
        # A weight that this batch left out may still be applied, but its layer's code would say so.
        if self._ran and not (self._slots.is_weight(slot) and applied_as(slot.layer.value)):
            return guessed_family(slot, self._slots) if slot.has_certain_layout else None
        return guessed_family(slot, self._slots)
