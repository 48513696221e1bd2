"""What each stage costs a model that holds trained weights: parameters, FLOPs and loss."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from trainprep._protocol import Context, Finding, finding
from trainprep._recipe import Step
from trainprep._run.losses import Loss, size_of
from trainprep._run.manifest import Record, add_to_record, count_parameters
from trainprep._run.placements import Placement, first_that_works
from trainprep._run.ranks import Ranks
from trainprep._run.reading import Reading, read, reason
from trainprep.core._batch import Batch
from trainprep.core._errors import number
from trainprep.core._trace.probe import placement
from trainprep.core._walk import Tree

#: A loss nears that of a random model once it has gone this share of the way there.
_NEAR = 0.75
#: A model has something to lose if its loss is below this share of a random one's.
_LEARNED = 0.8


class Before(NamedTuple):
    parameters: int
    reading: Reading
    #: Where the batches came from.
    sources: object


def shrinks(step: Step) -> bool:
    """Whether the stage ranks weights, which makes sense only of trained ones."""
    return step.kind in ("narrow", "sparsify") or (
        step.kind == "prune" and bool(step.options.get("remove"))
    )


class Meter:
    """Reads the model between stages. Every rank makes the same calls, and rank 0 runs forwards.

    Args:
        real_inputs: whether `context.inputs` is a caller's batch, rather than random values.
    """

    def __init__(self, context: Context, real_inputs: bool) -> None:
        self._context, self._real_inputs = context, real_inputs
        #: The reading after the last stage, for as long as the model is as that left it.
        self._last: Reading | None = None
        #: The batch of each source, so that a loader is started once.
        self._batches: dict[object, Batch] = {}
        self._best = math.inf
        #: What the model returns since it lost its output layer.
        self._headless: object = None
        #: Whether a stage has put other batches in the place of the real ones.
        self._is_fed = False

    def forget(self) -> None:
        """The model has changed unseen, or will be read no more."""
        self._last, self._batches = None, {}

    def before(self, model: nn.Module, ranks: Ranks, placements: list[Placement]) -> Before:
        reading, self._last = self._last or self._reading(model, ranks, placements), None
        return Before(count_parameters(Tree(model))[0], reading, self._sources())

    def after(
        self,
        model: nn.Module,
        ranks: Ranks,
        placements: list[Placement],
        before: Before,
        record: Record,
        losses: list[Loss],
    ) -> None:
        """Add the cost to the record. What a stage has reported of itself stays."""
        self._is_fed |= before.sources != self._sources()
        old, new = before.reading, self._reading(model, ranks, placements)
        if self._lost_its_head(old, new):
            self._headless = new.shapes
        if new.shapes == self._headless:
            new = replace(new, loss=None, random=None, gap="the model has no output layer")
        self._last = new
        numbers = {
            "parameters_before": before.parameters,
            "parameters": count_parameters(Tree(model))[0],
            "flops_before": old.flops,
            "flops": new.flops,
            "loss_before": old.loss,
            "loss_after": new.loss,
            "loss_random": new.random,
        }
        known = {name: value for name, value in numbers.items() if value is not None}
        cost: dict[str, Any] = {"metrics": known | record["metrics"]}
        if self._has_new_head(new, record, losses):
            self._best = math.inf
        else:
            cost["findings"] = self._warnings(old, new)
        if gap := new.gap or old.gap:
            when = "" if new.gap and old.gap else " after the stage" if new.gap else " before it"
            cost["unknown"] = f"the loss{when} was not measured: {gap}."
        add_to_record(record, ranks.from_first(lambda: cost))

    def _sources(self) -> object:
        return self._context.data, self._context.inputs

    def _reading(self, model: nn.Module, ranks: Ranks, placements: list[Placement]) -> Reading:
        context = self._context
        deferred = context.deferred
        if context.awaits_shards:
            return Reading(gap="the weights have no values before sharding")
        if deferred and any(deferred.is_pending(node.value) for node in Tree(model).tensors):
            return Reading(gap="some weights wait for their first values")
        try:
            scored, example = self._draw(model)  # on every rank, as a loader may hold a barrier
            if ranks.rank:
                return Reading()
            work = partial(self._measured, model, scored, example)
            reading: Reading = first_that_works(placements, work)[0]
        except Exception as error:  # it runs the user's code, and a measure must not end the run
            return Reading(gap="" if context.dry else reason(error))
        return reading

    def _draw(self, model: nn.Module) -> tuple[Batch | None, Batch | None]:
        """The batch for the loss, and the example batch, on which all stages count FLOPs."""
        context, scored, example = self._context, None, None
        real = context.data or (context.inputs if self._real_inputs else None)
        if real is not None and not context.dry and not self._is_fed:
            if real not in self._batches:
                self._batches[real] = next(context.batches(model, 1, "data"))
            scored = self._batches[real]
        if context.has_batches:
            is_same = scored is not None and real is (context.inputs or context.data)
            example = scored if is_same else context.example(model, "inputs")
        return scored, example

    def _measured(self, model: nn.Module, scored: Batch | None, example: Batch | None) -> Reading:
        context, place = self._context, placement(model)
        if scored is None:
            reading = read(model, example.to(*place), context, False) if example else Reading()
            gap = "the model takes other inputs" if self._is_fed else "it needs real `data`"
            return replace(reading, gap="" if context.dry else gap)
        reading = read(model, scored.to(*place), context, True)
        if example is not None and _shapes(example) != _shapes(scored):
            reading.flops = None
            with suppress(Exception):
                reading.flops = read(model, example.to(*place), context, False).flops
        return reading

    def _lost_its_head(self, old: Reading, new: Reading) -> bool:
        """A task may well compute a loss of inner features, but that would mean nothing."""
        if old.last is None or new.last is None or old.shapes == new.shapes:
            return False
        is_inner = new.last.value is not old.last.value and new.last.path != old.last.path
        return is_inner and (new.flops or 0) < (old.flops or 0) and self._is_loaded(new)

    def _is_loaded(self, reading: Reading) -> bool:
        loaded = self._context.loaded
        return reading.last is None or not loaded or not loaded.isdisjoint(reading.last.aliases)

    def _has_new_head(self, new: Reading, record: Record, losses: list[Loss]) -> bool:
        """Whether the last layer starts anew, so that a random model's loss is to be expected."""
        if new.last is None or not self._is_loaded(new):
            return new.last is not None
        lost_more = any(found.get("check") == "lost_weights" for found in record["findings"])
        own = (loss for loss in losses if loss.node.value is new.last.value)
        return not lost_more and any(loss.values >= size_of(loss.node) for loss in own)

    def _warnings(self, old: Reading, new: Reading) -> list[Finding]:
        """Judged against the run's best loss, so that several small steps add up."""
        if old.loss is None or new.loss is None or not math.isfinite(old.loss):
            return []
        self._best = min(self._best, old.loss)
        rise = f"the loss went from {number(old.loss)} to {number(new.loss)}"
        if not math.isfinite(new.loss):
            text = f"{rise}. Add `verify` after this stage to find the layer."
        elif new.random is None or not 0 <= self._best < _LEARNED * new.random:
            return []
        elif old.loss < self._best + _NEAR * (new.random - self._best) <= new.loss:
            text = (
                f"{rise}, and a random model has {number(new.random)}: little of what the weights "
                "had learned still shows. Change less of the model, or train it to recover."
            )
        else:
            return []
        return [finding("loss_near_random", "warning", "", text)]


def _shapes(batch: Batch) -> list[Any]:
    return [tensor.shape for tensor in batch.tensors()]
