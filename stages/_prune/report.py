"""What a cut tells the manifest."""

import math
from collections.abc import Iterable, Iterator

from trainprep._protocol import Finding, finding
from trainprep.core import Node, Tree
from trainprep.core._errors import counted, listing, number
from trainprep.stages._prune.calls import RecordedCall
from trainprep.stages._prune.cutter import Cutter, Draft
from trainprep.stages._prune.plan import PruneChange, PrunePlan, Total
from trainprep.stages._prune.recording import Recording, size_of, union


def change(node: Node, rule: str, shape: list[int] | None = None) -> PruneChange:
    entry = PruneChange(path=node.path, rule=rule, dropped=node.kind)
    if node.kind != "module":
        entry.shape = shape or size_of(node.value)
    if len(node.aliases) > 1:
        entry.aliases = list(node.aliases)
    return entry


def sizes(tree: Tree, dropped: Iterable[PruneChange] = ()) -> tuple[Total, Total]:
    """The parameters, and the bytes of parameters and buffers, with and without the `dropped`."""
    gone = {entry.path: entry.shape for entry in dropped if entry.shape is not None}
    parameters, memory = Total(before=0, after=0), Total(before=0, after=0)
    for node in tree.tensors:
        if node.registered:
            count = math.prod(gone.get(node.path, size_of(node.value)))
            trained = count if node.kind == "parameter" else 0
            for total, size in ((parameters, trained), (memory, count * node.value.dtype.itemsize)):
                total["before"] += size
                total["after"] += 0 if node.path in gone else size
    return parameters, memory


def add_totals(plan: PrunePlan, first: tuple[Total, Total], last: tuple[Total, Total]) -> None:
    """Report the `sizes` before the stage's first step and after its last."""
    plan.parameters, plan.bytes = (
        Total(before=start["before"], after=end["after"])
        for start, end in zip(first, last, strict=True)
    )
    totals = {"parameters": plan.parameters, "bytes": plan.bytes, "FLOPs": plan.flops}
    plan.metrics = {name.lower(): total["after"] for name, total in totals.items() if total}
    for name, counts in totals.items():
        if counts and counts["before"]:
            before, after = counts["before"], counts["after"]
            share = f"{1 - after / before:.0%} dropped"
            plan.summary.append(f"{name}: {number(before)} -> {number(after)} ({share})")


def describe(plan: PrunePlan, cutter: Cutter, draft: Draft) -> None:
    """Add what is there to be read of an accepted cut."""
    found, first = draft.verdict, cutter.seen[0]
    upstream, unseen = union(seen.replaced for seen in cutter.seen), set(found.unseen)

    def rule(node: Node) -> str:
        if node in unseen:
            return "unseen"
        if cutter.sources.tensors[node.path] & upstream or _inside(node, before_feeds):
            return "feed"
        return "fetch" if cutter.fetches else "unused"

    before_feeds = {
        call.path
        for seen in cutter.seen
        for call in seen.calls
        if cutter.sources.bit_of(call) & seen.replaced
    } & set(draft.cut["modules"])
    kept_unseen = [] if cutter.request.drop_unseen else found.unseen
    plan.changes += [change(node, rule(node), first.shapes[node.path]) for node in found.tensors]
    plan.needed_inputs, plan.no_gradient = draft.needed_inputs, _without_gradient(cutter, draft)
    plan.unseen = [node.path for node in found.unseen]
    plan.findings += _warnings(cutter, draft, kept_unseen, plan.no_gradient)
    plan.summary += _summary(cutter, draft)
    gone = cutter.sources.all & ~draft.kept.sources
    left = (count for time, bits, count in first.flops if time <= first.stop and not bits & gone)
    before = plan.flops["before"] if plan.flops else first.total_flops  # `remove` comes first
    plan.flops = Total(before=before, after=sum(left))


def _inside(node: Node, paths: set[str]) -> bool:
    return any(above.path in paths for above in node.ancestors())


def _without_gradient(cutter: Cutter, draft: Draft) -> list[str]:
    seen, dropped = cutter.seen[-1], set(draft.verdict.tensors)
    within = cutter.sources.within
    hidden = {call.path for call in seen.calls if call.reentrant and within(call) & seen.wanted}
    return [
        node.path
        for node in cutter.tree.parameters
        if node.value.requires_grad and node not in dropped
        if node.path not in seen.differentiated and not _inside(node, hidden)
    ]


def _warnings(
    cutter: Cutter, draft: Draft, unseen: list[Node], without_gradient: list[str]
) -> Iterator[Finding]:
    if paths := _outermost(cutter, [node for node in unseen if node.kind == "parameter"]):
        message = (
            f"{listing(paths)} never ran on the example batch, and stayed because other data may "
            "need it. Set `unseen: drop` if none does."
        )
        yield finding("unseen", "warning", paths[0], message, paths=paths)
    if paths := without_gradient:
        message = (
            f"{counted(len(paths), 'kept parameter')} got no gradient: {listing(paths)}. DDP fails "
            "on that at its second step. Freeze them with setattr (`requires_grad: false`), "
            "fetch a value that trains them, or use `find_unused_parameters`."
        )
        yield finding("no_gradient", "warning", paths[0], message, paths=paths)
    for value in cutter.fetches:
        if len(modes := [seen.mode for seen in cutter.seen if value.key in seen.fetched]) == 1:
            alone = len(cutter.seen) == 1
            other = "calling the model raises" if alone else "the result lacks it"
            message = f"{value.written!r} runs only in {modes[0]} mode. In the other, {other}."
            yield finding("one_mode", "warning", value.path, message)
    late = union(bits for seen in cutter.seen for time, bits in seen.writes if time > seen.stop)
    if paths := cutter.sources.paths(late & draft.kept.sources):
        message = (
            f"the original updates {listing(paths)} after the last fetch, where the forward now "
            "ends. Name the module that does so in `keep` if the update matters."
        )
        yield finding("late_update", "warning", paths[0], message, paths=paths)


def _outermost(cutter: Cutter, tensors: list[Node]) -> list[str]:
    """For each tensor, the largest module around it of which nothing ran; else its own path."""
    active = {call.path for seen in cutter.seen for call in seen.calls}
    active |= set(cutter.sources.paths(union(seen.touched for seen in cutter.seen)))
    active |= {above.path for path in active for above in cutter.tree[path].ancestors()}
    idle = ([n.path for n in (t, *t.ancestors()) if n.path not in active] for t in tensors)
    return list(dict.fromkeys(paths[-1] for paths in idle))


def _summary(cutter: Cutter, draft: Draft) -> Iterator[str]:
    if cutter.fetches:
        yield f"returns {listing(value.written for value in cutter.fetches)}"
    if cutter.feeds:
        needed = listing(draft.needed_inputs) or "none"
        yield f"fed at {listing(v.written for v in cutter.feeds)}; inputs still needed: {needed}"
        yield from filter(None, (bypass(cutter, draft, name) for name in draft.needed_inputs))
        yield "later stages get random features where a batch brings none"
    for use, bits in draft.kept.reasons:
        if kept := cutter.sources.paths(bits):
            yield f"kept {listing(kept, 3)}: {use} needs values"


def bypass(cutter: Cutter, draft: Draft, name: str) -> str:
    """The way by which an input's values get around the feeds."""
    bit, sources = cutter.sources.inputs[name], cutter.sources
    for seen, needed in zip(cutter.seen, draft.kept.bits, strict=True):
        for call, bits in seen.joins:
            if bits & bit and not bits & ~needed and sources.within(call) & needed:
                via = _source(cutter, seen, call, bits)
                return f"{name} bypasses the feed{via}, and joins it in {call}."
    for use, bits in draft.kept.reasons:
        if bits & bit:
            return f"{name} is read by {use}."
    return f"{name} reaches a fetch, or a kept layer, without passing a feed."


def _source(cutter: Cutter, seen: Recording, join: RecordedCall, bits: int) -> str:
    """The module that a bypassing value leaves from: the last before a feed, if there is one."""
    around, fed = set(join.outward()), max(c.end for c in seen.calls if c.key in seen.fed)
    made = [c for c in seen.calls if cutter.sources.bit_of(c) & bits and c not in around]
    if not made:
        return ""
    last = max(made, key=lambda call: (call.index < fed, call.index))
    paths = [call.path for call in last.outward() if call not in around]
    return f" through {paths[-1]!r}" + (f" (from {paths[0]!r})" if len(paths) > 1 else "")
