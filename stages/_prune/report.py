"""What a cut tells the manifest."""

import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from trainprep._protocol import finding
from trainprep.core import Node, Tree
from trainprep.core._errors import counted, listing
from trainprep.stages._prune.calls import Call
from trainprep.stages._prune.cutter import Cutter, Draft
from trainprep.stages._prune.recording import Recording


def change(node: Node, rule: str, shape: list[int] | None = None) -> dict[str, Any]:
    entry: dict[str, Any] = {"path": node.path, "rule": rule, "dropped": node.kind}
    if node.kind != "module":
        lazy = nn.parameter.is_lazy(node.value)
        entry["shape"] = shape or ([0] if lazy else list(node.value.shape))
    return entry | ({"aliases": list(node.aliases)} if len(node.aliases) > 1 else {})


def totals(tree: Tree, changes: list[dict[str, Any]]) -> dict[str, Any]:
    """The parameters, and the bytes of parameters and buffers, before and after `changes`."""
    gone = {entry["path"]: entry["shape"] for entry in changes if "shape" in entry}
    sums = {"parameters": {"before": 0, "after": 0}, "bytes": {"before": 0, "after": 0}}
    for node in tree.tensors:
        if node.registered:
            own = [0] if nn.parameter.is_lazy(node.value) else node.value.shape
            count = math.prod(gone.get(node.path, own))
            for when in ("before",) if node.path in gone else ("before", "after"):
                sums["parameters"][when] += count if node.kind == "parameter" else 0
                sums["bytes"][when] += count * node.value.dtype.itemsize
    return sums


def total_lines(plan: dict[str, Any]) -> Iterator[str]:
    for name, label in (("parameters", "parameters"), ("bytes", "bytes"), ("flops", "FLOPs")):
        if (total := plan.get(name)) and total["before"]:
            before, after = total["before"], total["after"]
            yield f"{label}: {before:,} -> {after:,} ({1 - after / before:.0%} dropped)"


def describe(cutter: Cutter, draft: Draft) -> dict[str, Any]:
    """The part of a plan that is there to be read."""
    found, shapes = draft.verdict, cutter.seen[0].shapes
    upstream, unseen = 0, set(found.unseen)
    for seen in cutter.seen:
        upstream |= seen.replaced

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
    without_gradient = _without_gradient(cutter, draft)
    return {
        "changes": [change(node, rule(node), shapes[node.path]) for node in found.tensors],
        "findings": list(_warnings(cutter, draft, kept_unseen, without_gradient)),
        "summary": list(_summary(cutter, draft)),
        "flops": _flops(cutter, draft),
        "needed_inputs": draft.needed_inputs,
        "no_gradient": without_gradient,
        "unseen": [node.path for node in found.unseen],
    }


def _inside(node: Node, paths: set[str]) -> bool:
    return any(above.path in paths for above in node.ancestors())


def _flops(cutter: Cutter, draft: Draft) -> dict[str, int]:
    seen, gone = cutter.seen[0], cutter.sources.all & ~draft.needs.sources
    after = sum(count for time, bits, count in seen.flops if time <= seen.stop and not bits & gone)
    return {"before": flops_in(seen), "after": after}


def flops_in(seen: Recording) -> int:
    return sum(count for _, _, count in seen.flops)


def _without_gradient(cutter: Cutter, draft: Draft) -> list[str]:
    seen, dropped = cutter.seen[-1], set(draft.verdict.tensors)
    pairs = (
        (call, cutter.sources.within(call)) for call in seen.calls if "reentrant" in call.notes
    )
    hidden = {call.path for call, bits in pairs if bits & seen.wanted}
    return [
        node.path
        for node in cutter.tree.parameters
        if node.value.requires_grad and node not in dropped
        if node.path not in seen.differentiated and not _inside(node, hidden)
    ]


def _warnings(
    cutter: Cutter, draft: Draft, unseen: list[Node], without_gradient: list[str]
) -> Iterator[dict[str, Any]]:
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
    late = 0
    for seen in cutter.seen:
        for time, target in seen.writes:
            late |= target & draft.needs.sources if time > seen.stop else 0
    if paths := [path for path, bit in cutter.sources.tensors.items() if bit & late]:
        message = (
            f"the original updates {listing(paths)} after the last fetch, where the forward now "
            "ends. Name the module that does so in `keep` if the update matters."
        )
        yield finding("late_update", "warning", paths[0], message, paths=paths)


def _outermost(cutter: Cutter, tensors: list[Node]) -> list[str]:
    """For each tensor, the largest module around it of which nothing ran; else its own path."""
    touched = 0
    for seen in cutter.seen:
        touched |= seen.touched
    active = {call.path for seen in cutter.seen for call in seen.calls}
    active |= {path for path, bit in cutter.sources.tensors.items() if bit & touched}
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
    for use, bits in draft.needs.reasons:
        if kept := [path for path, bit in cutter.sources.tensors.items() if bit & bits]:
            yield f"kept {listing(kept, 3)}: {use} needs values"


def bypass(cutter: Cutter, draft: Draft, name: str) -> str:
    """The way by which an input's values get around the feeds."""
    bit, sources = cutter.sources.inputs[name], cutter.sources
    for seen, needed in zip(cutter.seen, draft.needs.bits, strict=True):
        for call, bits in seen.joins:
            if bits & bit and not bits & ~needed and sources.within(call) & needed:
                via = _source(cutter, seen, call, bits)
                return f"{name} bypasses the feed{via}, and joins it in {call}."
    for use, bits in draft.needs.reasons:
        if bits & bit:
            return f"{name} is read by {use}."
    return f"{name} reaches a fetch, or a kept layer, without passing a feed."


def _source(cutter: Cutter, seen: Recording, join: Call, bits: int) -> str:
    """The module that a bypassing value leaves from: the last before a feed, if there is one."""
    around, fed = set(join.outward()), max(c.end for c in seen.calls if c.key in seen.fed)
    made = [c for c in seen.calls if cutter.sources.bit_of(c) & bits and c not in around]
    if not made:
        return ""
    last = max(made, key=lambda call: (call.index < fed, call.index))
    paths = [call.path for call in last.outward() if call not in around]
    return f" through {paths[-1]!r}" + (f" (from {paths[0]!r})" if len(paths) > 1 else "")
