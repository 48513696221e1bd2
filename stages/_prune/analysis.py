"""From recordings to a verdict: what the fetched values need, and what can go."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from trainprep.core._cut import shapes
from trainprep.core._walk import Node, Tree
from trainprep.stages._prune.calls import NO_OUTLINE, RecordedCall
from trainprep.stages._prune.recording import Recording, Request, Use, droppable, union


@dataclass
class KeepSet:
    """The bits that must stay real: the sources, and with them each recording's calls."""

    sources: int
    bits: list[int]
    #: Dropped modules whose code cannot run without values, with the outline of their output.
    skipped: dict[str, Any] = field(default_factory=dict)
    #: The outermost dropped modules before a feed that have an outline, should they need one.
    skippable: dict[str, Any] = field(default_factory=dict)
    #: The uses that keep something which no fetched value is computed from, and what they added.
    reasons: list[tuple[Use, int]] = field(default_factory=list)


class KeepSolver:
    """Grows the needed set until everything that runs before the stop can run."""

    def __init__(self, tree: Tree, request: Request, seen: list[Recording], skip: bool) -> None:
        self.request, self.sources, self.seen, self.skip = request, request.sources, seen, skip
        bits = self.sources.tensors
        holdings: dict[Node, list[Node]] = {}
        for node in (node for node in tree.tensors if node.path in bits):
            for owner, _ in node.links:  # a tied tensor counts for each of its modules
                holdings.setdefault(owner, []).append(node)
        #: For each module, the bits of its tensors and of its buffers, which stay if any does.
        self.groups: list[tuple[int, int]] = []
        start = 0
        for module, held in holdings.items():
            own = union(bits[node.path] for node in held if droppable(node))
            self.groups.append((own, union(bits[n.path] for n in held if n.kind == "buffer")))
            start |= union(bits[node.path] for node in held if not droppable(node))
            start |= own if module.path in request.keep else 0
        self.kept = KeepSet(start, [self._roots(each) for each in seen])
        #: By path, each call with the place of its recording in `seen`.
        self.calls: dict[str, list[tuple[int, RecordedCall]]] = {}
        for place, each in enumerate(seen):
            for call in each.calls:
                self.calls.setdefault(call.path, []).append((place, call))

    def _roots(self, seen: Recording) -> int:
        """The bits of the fetched values, of the model's own call, and of all that `keep` runs."""
        bit_of, keep = self.sources.bit_of, self.request.keep
        calls = union(self.sources.within(call) for call in seen.calls if call.path in keep)
        operands = union(use.bits for use in seen.uses if bit_of(use.call) & calls) if calls else 0
        return seen.wanted | bit_of(seen.calls[0]) | calls | operands

    def solve(self, given: int = 0) -> KeepSet:
        """`given` are sources to keep in any case."""
        kept, before = self.kept, None
        kept.sources |= given
        while before != (kept.sources, kept.bits):
            before, kept.skipped = (kept.sources, list(kept.bits)), {}
            for place in range(len(self.seen)):
                self._add(place, kept.bits[place])
            for own, buffers in self.groups:
                kept.sources |= buffers if own & kept.sources else 0
            for place, seen in enumerate(self.seen):
                for (time, target), bits in seen.writes.items():
                    if time <= seen.stop and target & kept.sources:
                        self._add(place, bits)
                for use in seen.uses:
                    if use.time <= seen.stop:
                        self._keep_operands(place, use)
        for place, seen in enumerate(self.seen):
            end = 0
            for call in seen.calls:
                if call.index >= end and self._skippable(place, call):
                    kept.skippable[call.path], end = call.outline, call.end
        return kept

    def _add(self, place: int, bits: int) -> None:
        self.kept.bits[place] |= bits
        self.kept.sources |= bits & self.sources.all

    def _keep_operands(self, place: int, use: Use) -> None:
        """Keep what an operation reads, if it cannot do without values and cannot be skipped."""
        lacking = use.bits & self.sources.all & ~self.kept.sources
        if not lacking:
            # It runs on real values anyway. In a call that matters, it may steer that call.
            reads = use.example is None or shapes.READING.intersection(getattr(use.op, "tags", ()))
            if reads and self.sources.within(use.call) & self.kept.bits[place]:
                self._add(place, use.bits)
        elif not shapes.needs_no_values(use.op, use.example):
            around = (call for call in use.call.outward() if self._skippable(place, call))
            if (call := next(around, None)) is not None:
                self.kept.skipped[call.path] = call.outline
            else:
                self.kept.reasons.append((use, lacking))
                self._add(place, use.bits)

    def _skippable(self, place: int, call: RecordedCall) -> bool:
        """Whether a module only leads up to a feed, and a stand-in can do for all of its calls."""
        if not self.skip or call.outline == NO_OUTLINE:
            return False
        if not self.sources.within(call) & self.seen[place].replaced:
            return False
        tapped = {path for path, _ in (*self.request.fetches, *self.sources.feeds)}
        return all(
            other.outline == call.outline
            and not self.sources.within(other) & self.kept.bits[at]
            and not any(c.path in tapped for c in self.seen[at].calls[other.index + 1 : other.end])
            for at, other in self.calls[call.path]
        )


@dataclass
class Verdict:
    #: The tensors to drop, and the modules that no longer compute anything.
    tensors: list[Node]
    modules: list[Node]
    #: The tensors that nothing read while recording, outside the parts that are dropped anyway.
    unseen: list[Node]


def verdict(tree: Tree, request: Request, seen: list[Recording], kept: KeepSet) -> Verdict:
    sources = request.sources
    touched, ran, computing = union(each.touched for each in seen), set[str](), set[str]()
    for each, needed in zip(seen, kept.bits, strict=True):
        ran.update(call.path for call in each.calls)
        computing.update(call.path for call in each.calls if sources.within(call) & needed)
    readers = [node for node in tree.tensors if sources.tensors.get(node.path, 0) & kept.sources]
    # A module that is never called may still lend its weights, as attention's `out_proj` does.
    lending = {o for n in readers if droppable(n) for o, _ in n.links if o.path not in ran}
    active, read = computing | request.keep, ran | set(sources.paths(touched))
    live = _with_ancestors([*lending, *(node for node in tree.modules if node.path in active)])
    used = _with_ancestors(node for node in tree.nodes if node.path in read)

    def in_live_part(node: Node) -> bool:
        """Whether, under any of its names, the nearest module above it that was used is live."""
        above = ((owner, *owner.ancestors()) for owner, _ in node.links)
        return any(next((each for each in line if each in used), None) in live for line in above)

    unseen, dropped = [], []
    for node in tree.tensors:
        bit = sources.tensors.get(node.path, 0)
        if bit and not bit & kept.sources:
            is_unseen = not bit & touched and in_live_part(node)
            if is_unseen:
                unseen.append(node)
            if request.drop_unseen or not is_unseen:
                dropped.append(node)
    spared = set() if request.drop_unseen else _with_ancestors(unseen)
    emptied = _with_ancestors(dropped)
    modules = [
        node
        for node in tree.modules[1:]
        if node not in live and node not in spared and not node.dropped
        if node in used or node in emptied or not in_live_part(node)
        if not isinstance(node.value, torch.jit.ScriptModule)
    ]
    return Verdict(dropped, modules, unseen)


def _with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    return {above for node in nodes for above in (node, *node.ancestors())}
