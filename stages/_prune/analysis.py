"""From recordings to a verdict: what the fetched values need, and what can go."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from trainprep.core._cut import shapes
from trainprep.core._walk import Node, Tree
from trainprep.stages._prune.calls import Call
from trainprep.stages._prune.recording import Recording, Request, Sources, Use, droppable


@dataclass
class Needs:
    """The bits that must stay real: the sources, and with them each recording's calls."""

    sources: int
    bits: list[int]
    #: Dropped modules whose code cannot run without values, with the outline of their output.
    skipped: dict[str, Any] = field(default_factory=dict)
    #: The outermost dropped modules before a feed that have an outline, should they need one.
    skippable: dict[str, Any] = field(default_factory=dict)
    #: The uses that keep something which no fetched value is computed from, and what they added.
    reasons: list[tuple[Use, int]] = field(default_factory=list)


class Closure:
    """Grows the needed set until everything that runs before the stop can run."""

    def __init__(
        self, tree: Tree, request: Request, sources: Sources, seen: list[Recording], skip: bool
    ) -> None:
        self.request, self.sources, self.seen, self.skip = request, sources, seen, skip
        bits = sources.tensors
        self.groups: list[tuple[int, int]] = []
        start = 0
        for module, held in _holdings(tree).items():
            held = [node for node in held if node.path in bits]
            own = sum({bits[node.path] for node in held if droppable(node)})
            self.groups.append((own, sum({bits[n.path] for n in held if n.kind == "buffer"})))
            start |= sum({bits[node.path] for node in held if not droppable(node)})
            start |= own if module.path in request.keep else 0
        self.needs = Needs(start, [self._roots(each) for each in seen])
        self.calls: dict[str, list[tuple[int, Call]]] = {}
        for place, each in enumerate(seen):
            for call in each.calls:
                self.calls.setdefault(call.path, []).append((place, call))

    def _roots(self, seen: Recording) -> int:
        bits, keep = seen.wanted | self.sources.bit_of(seen.calls[0]), self.request.keep
        kept = 0
        for call in seen.calls:
            kept |= self.sources.within(call) if call.path in keep else 0
        for use in seen.uses if kept else ():
            bits |= use.bits if self.sources.bit_of(use.call) & kept else 0
        return bits | kept

    def solve(self, given: int = 0) -> Needs:
        """`given` are sources to keep in any case."""
        needs, before = self.needs, None
        needs.sources |= given
        while before != (needs.sources, needs.bits):
            before, needs.skipped = (needs.sources, list(needs.bits)), {}
            for place in range(len(self.seen)):
                self._add(place, needs.bits[place])
            for own, buffers in self.groups:
                needs.sources |= buffers if own & needs.sources else 0
            for place, seen in enumerate(self.seen):
                for (time, target), bits in seen.writes.items():
                    if time <= seen.stop and target & needs.sources:
                        self._add(place, bits)
                for use in seen.uses:
                    if use.time <= seen.stop:
                        self._serve(place, use)
        for place, seen in enumerate(self.seen):
            end = 0
            for call in seen.calls:
                if call.index >= end and self._skippable(place, call):
                    needs.skippable[call.path], end = call.notes["outline"], call.end
        return needs

    def _add(self, place: int, bits: int) -> None:
        self.needs.bits[place] |= bits
        self.needs.sources |= bits & self.sources.all

    def _serve(self, place: int, use: Use) -> None:
        """Keep what an operation reads, if it cannot do without values and cannot be skipped."""
        lacking = use.bits & self.sources.all & ~self.needs.sources
        if not lacking:
            # It runs on real values anyway. In a call that matters, it may steer that call.
            reads = use.example is None or shapes.READING.intersection(getattr(use.op, "tags", ()))
            if reads and self.sources.within(use.call) & self.needs.bits[place]:
                self._add(place, use.bits)
        elif not shapes.needs_no_values(use.op, use.example):
            around = (call for call in use.call.outward() if self._skippable(place, call))
            if (call := next(around, None)) is not None:
                self.needs.skipped[call.path] = call.notes["outline"]
            else:
                self.needs.reasons.append((use, lacking))
                self._add(place, use.bits)

    def _skippable(self, place: int, call: Call) -> bool:
        """Whether a module only leads up to a feed, and a stand-in can do for all of its calls."""
        outline = call.notes.get("outline", "")
        if not self.skip or outline == "":
            return False
        if not self.sources.within(call) & self.seen[place].replaced:
            return False
        tapped = {path for path, _ in self.request.fetches | self.request.feeds}
        return all(
            other.notes.get("outline", "") == outline
            and not self.sources.within(other) & self.needs.bits[at]
            and not any(c.path in tapped for c in self.seen[at].calls[other.index + 1 : other.end])
            for at, other in self.calls[call.path]
        )


def _holdings(tree: Tree) -> dict[Node, list[Node]]:
    """Each module's own tensors, tied ones under each of their modules."""
    held: dict[Node, list[Node]] = {}
    for node in tree.tensors:
        for owner, _ in node.links:
            held.setdefault(owner, []).append(node)
    return held


@dataclass
class Verdict:
    #: The tensors to drop, and the modules that no longer compute anything.
    tensors: list[Node]
    modules: list[Node]
    #: The tensors that nothing read while recording, outside the parts that are dropped anyway.
    unseen: list[Node]


def verdict(
    tree: Tree, request: Request, sources: Sources, seen: list[Recording], needs: Needs
) -> Verdict:
    touched, ran, computing = 0, set[str](), set[str]()
    for each, needed in zip(seen, needs.bits, strict=True):
        touched |= each.touched
        ran.update(call.path for call in each.calls)
        computing.update(call.path for call in each.calls if sources.within(call) & needed)
    readers = [node for node in tree.tensors if sources.tensors.get(node.path, 0) & needs.sources]
    # A module that is never called may still lend its weights, as attention's `out_proj` does.
    lending = {o for n in readers if droppable(n) for o, _ in n.links if o.path not in ran}
    live = _with_ancestors(
        {n for n in tree.modules if n.path in computing | request.keep} | lending
    )
    used = {
        above
        for node in (*tree.modules, *tree.tensors)
        if node.path in ran or sources.tensors.get(node.path, 0) & touched
        for above in _with_ancestors({node})
    }

    def in_live_part(node: Node) -> bool:
        return any(map(live.__contains__, _nearest(node, used)))

    unseen, dropped = [], []
    for node in tree.tensors:
        bit = sources.tensors.get(node.path, 0)
        if bit and not bit & needs.sources:
            is_unseen = not bit & touched and in_live_part(node)
            unseen += [node] if is_unseen else []
            dropped += [node] if request.drop_unseen or not is_unseen else []
    spared = set() if request.drop_unseen else _with_ancestors(set(unseen))
    emptied = _with_ancestors(set(dropped))
    modules = [
        node
        for node in tree.modules[1:]
        if node not in live and node not in spared and not node.dropped
        if node in used or node in emptied or not in_live_part(node)
        if not isinstance(node.value, torch.jit.ScriptModule)
    ]
    return Verdict(dropped, modules, unseen)


def _with_ancestors(nodes: set[Node]) -> set[Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        for owner, _ in pending.pop().links[:1]:
            if owner not in found:
                found.add(owner)
                pending.append(owner)
    return found


def _nearest(node: Node, used: set[Node]) -> Iterator[Node]:
    """Under each of its names, the nearest module above `node` of which something ran."""
    for owner, _ in node.links:
        yield from islice((above for above in (owner, *owner.ancestors()) if above in used), 1)
