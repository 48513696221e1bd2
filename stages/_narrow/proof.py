"""Accepting groups only if the narrowed model computes what the masked original does."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from trainprep.core import Node
from trainprep.core._configs import first_line
from trainprep.core._trace.snapshot import kept_attributes
from trainprep.stages._narrow.choice import Choice, Request, heads_as_wide_as
from trainprep.stages._narrow.experts import changes_outputs, orders_of
from trainprep.stages._narrow.follower import Follower
from trainprep.stages._narrow.forwards import Forwards
from trainprep.stages._narrow.groups import Coupling, Group
from trainprep.stages._narrow.importance import Importance
from trainprep.stages._narrow.labels import Links, Orders, Pin
from trainprep.stages._narrow.plan import SizeEdit, Slice
from trainprep.stages._narrow.reference import Comparison, Differs, Masked, Sample, differs
from trainprep.stages._narrow.sizes import Settings, Sizes
from trainprep.stages._narrow.step import UNFORESEEN
from trainprep.stages._narrow.surgery import set_sizes, slice_tensors

#: Of other sizes. Each costs a part of a forward.
_MOST_FAILED_TRIALS = 48
_BLIND = Pin(
    "are all zero or not finite on the example batch, so no mistake would show in the check. "
    "Give real or random inputs"
)


class Pass(NamedTuple):
    """One forward that a narrowed model has to get through."""

    training: bool
    #: Whether its values are compared. If not it only has to run, in the model's own precision.
    exact: bool


class _Expected(NamedTuple):
    samples: list[Sample | None]
    results: list[Tensor]
    telling: list[bool]


class Failure(NamedTuple):
    pin: Pin
    #: How far the narrowed model got: through how many passes, and operators of the next.
    progress: tuple[int, int] = (0, 0)
    suspects: tuple[Node, ...] = ()


@dataclass
class Proved:
    requests: list[Request] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)
    sizes: Sizes | None = None
    settings: Settings = field(default_factory=dict)
    expected: list[_Expected | None] = field(default_factory=list)


class Prover:
    def __init__(
        self, coupling: Coupling, forwards: Forwards, importance: Importance, passes: list[Pass]
    ) -> None:
        self._coupling, self._forwards, self._importance = coupling, forwards, importance
        self._passes = passes
        #: The last set of groups that passed the check together.
        self.proved = Proved()
        self.failed: dict[Group, Pin] = {}
        self._incurable: set[str] = set()
        self._spare = _MOST_FAILED_TRIALS
        #: The order of each expert's units, in which they are narrowed and checked.
        self._orders: Orders = {}
        #: The data of the last trial's narrowed tensors, which the search for a config needs again.
        self._sliced: tuple[Proved | None, dict[object, Tensor]] = None, {}

    def settle(self, requests: list[Request], choice: Choice) -> None:
        """Prove all at once. Only if that fails, find those that are to blame."""
        self._order_experts(requests)
        if not requests or self._add(requests) is None:
            return
        asked = {request.group: request for request in requests}
        tied: dict[Group, Group] = {}
        for stream in (group for group in self._coupling.groups if group.kind == "stream"):
            heads = heads_as_wide_as(stream, self._coupling.groups)
            tied |= dict.fromkeys(heads, stream)
            if stream in asked and heads:
                self._add_stream(asked.pop(stream), heads, asked, choice)
        taken = {request.group for request in self.proved.requests}
        self._bisect([request for group, request in asked.items() if group not in taken])
        requested = {request.group for request in requests}
        for group in tied.keys() & self.failed.keys():
            pin, stream = self.failed[group], tied[group]
            hint = "Heads that must fill the residual width go only with it"
            if stream.pin is not None:
                hint += f", and its channels {stream.pin.reason}"
            elif stream not in requested:
                hint += ": `units: [heads, stream]`"
            else:
                continue
            self.failed[group] = pin._replace(reason=f"{pin.reason}. {hint}")

    def _order_experts(self, requests: list[Request]) -> None:
        stacks, importance = self._importance.stacks, self._importance
        ranked = {r.group: r.rule.by for r in requests if r.group in stacks}
        orders = orders_of((stacks[g], importance.of_experts(g, by)) for g, by in ranked.items())
        modes = [each.training for each in self._passes if each.exact]
        if orders and not changes_outputs(self._forwards, ranked, orders, modes):
            self._orders = orders
            importance.ordered |= ranked.keys()

    def _add_stream(
        self, stream: Request, heads: list[Group], asked: dict[Group, Request], choice: Choice
    ) -> None:
        taken = {request.group for request in self.proved.requests}
        own = [asked[group] for group in heads if group in asked and group not in taken]
        failure = self._add([stream, *own])
        if failure is not None and own:
            failure = self._add([stream])
        if failure is not None and taken.isdisjoint(heads):
            tied = choice.with_its_heads(stream, heads)
            failure = failure if tied is None else self._add(tied)
        if failure is not None:
            self.failed[stream.group] = failure.pin

    def _bisect(self, requests: list[Request]) -> None:
        if not requests or (failure := self._add(requests)) is None:
            return
        families: dict[object, list[Request]] = defaultdict(list)
        for request in requests:
            families[re.sub(r"\d+", "", request.group.path), request.group.kind].append(request)
        parts = list(families.values())
        if len(parts) == 1:
            parts = [[request] for request in requests]
        if len(families) == 1 and len(parts) > 2:
            # Repeated blocks fail alike, and to try each would take as many forwards.
            for ends in (parts.pop(0), parts.pop()):
                self._bisect(ends)
            if requests[0].group in self.failed and requests[-1].group in self.failed:
                self.failed |= {part[0].group: self.failed[requests[0].group] for part in parts}
            else:
                self._bisect(requests[1:-1])
        elif len(parts) == 1:
            self.failed[requests[0].group] = failure.pin
        else:
            for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
                self._bisect([request for part in half for request in part])

    def kept(self, request: Request) -> Tensor:
        """For each unit, whether it stays."""
        scores = self._importance.of(request.group, request.rule.by)
        return scores.argsort(descending=True, stable=True).argsort() < request.count

    def _add(self, more: list[Request]) -> Failure | None:
        """Check these together with those proved so far."""
        requests = [*self.proved.requests, *more]
        gone = self._coupling.gone(r.group.units[~self.kept(r)] for r in requests)
        slices = _slices(self._coupling.links, requests, gone, self._orders)
        trial = Proved(requests, slices, settings=self.proved.settings)
        self._sliced = None, {}
        try:
            trial.expected = [self._expected(each, gone) for each in self._passes]
        except UNFORESEEN as error:
            return Failure(Pin(f"cannot be masked for the check ({first_line(error)})"))
        telling = [tells for each in trial.expected if each for tells in each.telling]
        if telling and not any(telling):
            return Failure(_BLIND)
        trial.sizes = sizes = Sizes(self._coupling, requests, trial.slices)
        with self.sliced(trial):
            failure = self.failure(trial, sizes.edits(trial.settings))
            while failure is not None:
                if (better := self._further(trial, sizes, failure)) is failure:
                    return failure
                failure = better
        self.proved = trial
        return None

    def _further(self, trial: Proved, sizes: Sizes, failure: Failure) -> Failure | None:
        """Give `trial` other sizes with which it gets further. If none do, return `failure`."""
        if (symptom := failure.pin.symptom) not in self._incurable:
            for settings in islice(
                sizes.alternatives(trial.settings, failure.suspects), self._spare
            ):
                found = self.failure(trial, sizes.edits(settings))
                if found is None or found.progress > failure.progress:
                    trial.settings = settings
                    return found
                self._spare -= 1
            self._incurable.add(symptom)
        return failure

    def _expected(self, each: Pass, gone: Tensor) -> _Expected | None:
        if not each.exact:
            return None
        follower = Follower(self._coupling.links)
        masked = Masked(follower, gone)
        results = self._forwards.run(follower, masked, training=each.training, orders=self._orders)
        return _Expected(masked.samples, results, masked.telling)

    @contextmanager
    def sliced(self, trial: Proved) -> Iterator[None]:
        if self._sliced[0] is not trial:
            self._sliced = trial, {}
        with kept_attributes(node.value for node in self._coupling.links.tree.modules):
            slice_tensors(self._forwards.model, trial.slices, "", self._sliced[1])
            yield

    def failure(
        self, trial: Proved, edits: list[SizeEdit], passes: int | None = None
    ) -> Failure | None:
        """Run the sliced model with these sizes."""
        with kept_attributes(node.value for node in self._coupling.links.tree.modules):
            set_sizes(self._forwards.model, edits)
            for number, (each, expected) in enumerate(
                zip(self._passes[:passes], trial.expected, strict=False)
            ):
                seen = Comparison(None if expected is None else expected.samples)
                if (what := self._fault(each, expected, seen)) is not None:
                    where = " in ".join(
                        filter(None, [seen.operator and f"`{seen.operator}`", seen.place])
                    )
                    pin = Pin(
                        f"fail the check: without them, {where or 'the model'} {what}",
                        seen.operator,
                    )
                    suspects = filter(None, map(self._coupling.links.tree.find, seen.suspects))
                    return Failure(pin, (number, seen.passed), tuple(suspects))
        return None

    def _fault(self, each: Pass, expected: _Expected | None, seen: Comparison) -> str | None:
        try:
            results = self._forwards.run(seen, training=each.training, exact=each.exact)
        except Differs as error:
            return str(error)
        except UNFORESEEN as error:  # the batch's RecipeError is a ValueError
            return f"raises {first_line(error)}"
        found = None if expected is None else differs(results, expected.results)
        return None if found is None else f"gives an output that {found}"


def _slices(links: Links, requests: list[Request], gone: Tensor, orders: Orders) -> list[Slice]:
    rules = {axis: request.name for request in requests for axis in request.group.axes}
    slices = []
    for axis in (axis for own in links.axes.values() for axis in own if axis in rules):
        stay = (~gone[axis.span]).nonzero()[:, 0]
        kept = (orders[axis][:, stay] if axis in orders else stay).tolist()
        path, rule = axis.node.path, rules[axis]
        slices.append(
            Slice(path=path, rule=rule, axis=axis.axis, kept=kept, old=axis.size, new=len(stay))
        )
    return slices
