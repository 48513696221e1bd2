"""What the plan says of each group."""

from collections import Counter, defaultdict
from collections.abc import Collection

from trainprep._protocol import finding
from trainprep.core._errors import counted, listing
from trainprep.stages._narrow.choice import Choice, Request
from trainprep.stages._narrow.groups import Group
from trainprep.stages._narrow.importance import Importance
from trainprep.stages._narrow.labels import Links, Pin
from trainprep.stages._narrow.plan import Narrowed, NarrowPlan, Whole
from trainprep.stages._narrow.proof import Prover

_NOUNS = {"inner": "inner channels", "heads": "heads", "stream": "stream channels"}
_MOST_LINES = 6


def describe_narrowed(plan: NarrowPlan, prover: Prover, importance: Importance, dry: bool) -> None:
    for request in prover.proved.requests:
        group, by = request.group, request.rule.by
        scores = importance.of(group, by).flatten().tolist()
        narrowed = Narrowed(
            path=group.path,
            rule=request.name,
            units=group.kind,
            by=by,
            before=group.size * group.counted,
            after=request.count * group.counted,
            importance=None if dry else [float(f"{score:.4g}") for score in scores],
            kept=prover.kept(request).flatten().nonzero()[:, 0].tolist(),
        )
        plan.groups.append(narrowed)
    if importance.counts_padding:
        plan.summary.append("the forward fails without its padding, so the importance includes it")
    sizes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for each in plan.groups:
        sizes[each.rule, each.units][f"{each.before} -> {each.after}"] += 1
    for (rule, units), own in sizes.items():
        plan.summary.append(
            f"{rule}: {_NOUNS[units]} {listing(own, 4)}, in {counted(own.total(), 'group')}"
        )


def describe_experts(
    plan: NarrowPlan, prover: Prover, importance: Importance, stacks: Collection[Group], dry: bool
) -> None:
    """Say where stacked experts all keep the same indices, and how many go by their weights."""
    apart = importance.ordered & {request.group for request in prover.proved.requests}
    if count := sum(importance.unmeasured.get(group, 0) for group in apart):
        plan.summary.append(
            f"`magnitude` ranks the units of {counted(count, 'expert')} without a measure"
        )
    shared = (r for r in prover.proved.requests if r.group not in importance.ordered)
    firsts = {r.name: r for r in reversed(list(shared)) if r.group in stacks}
    for name, request in firsts.items():
        same = f"the stacked experts of {request.group.path or 'the model'} keep the same indices"
        if not request.rule.per_expert:
            plan.summary.append(f"{name}: {same}. With `per_expert: true` each keeps its own best")
        elif not dry:
            message = f"{same}, as the outputs change if each has its units in another order."
            plan.findings.append(finding("per_expert", "warning", request.group.path, message))


def describe_whole(plan: NarrowPlan, requests: list[Request], prover: Prover) -> None:
    """What a user would expect to stay whole is a warning only if its rule did nothing else."""
    narrowed = {request.group for request in prover.proved.requests}
    active = {request.name for request in prover.proved.requests}
    alike: dict[object, list[Whole]] = defaultdict(list)
    for request in requests:
        group, rule = request.group, request.rule
        is_all = rule.keep == (1.0 if isinstance(rule.keep, float) else group.size * group.counted)
        if group in narrowed or is_all:
            continue
        rounding = Pin(f"all stay, as that is the nearest to `keep: {rule.keep}`", expected=True)
        pin = group.pin or prover.failed.get(group) or rounding
        whole = Whole(
            path=group.path,
            rule=request.name,
            units=group.kind,
            reason=pin.reason,
            operator=pin.operator,
        )
        plan.whole.append(whole)
        warns = not pin.expected or (request.name not in active and not rule.optional)
        symptom = pin.operator or pin.symptom
        alike[warns, request.name, group.kind, symptom].append(whole)
    lines = []
    for (warns, *_), (first, *others) in alike.items():  # type: ignore[misc]
        more = f" So do those of {counted(len(others), 'more layer')}." if others else ""
        nouns = f"the {_NOUNS[first.units]} of {first.path or 'the model'}"
        message = f"{nouns} stay whole: they {first.reason}.{more}"
        if warns:
            paths = [each.path for each in (first, *others)]
            extra = {"paths": paths, "rule": first.rule, "operator": first.operator}
            plan.findings.append(finding("stays_whole", "warning", first.path, message, **extra))
        elif first.operator is not None:
            lines.append(f"{first.rule}: {message}")
    plan.summary += lines[:_MOST_LINES]


def describe_unused(plan: NarrowPlan, links: Links, choice: Choice) -> None:
    selected = set().union(*choice.selected.values())
    weights = (n for n in links.axes if n.kind == "parameter" and n.value.ndim > 1)
    layers = (n.owner for n in weights if n not in links.used and n.owner in selected)
    if paths := list(dict.fromkeys(layer.path or "the model" for layer in layers if layer)):
        message = (
            f"the example batch does not use the weights of {listing(paths, 3)}, so they stay "
            "whole. Give a batch that reaches them, or leave them out with `exclude`."
        )
        plan.findings.append(finding("not_run", "warning", paths[0], message, paths=paths))
