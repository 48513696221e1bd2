"""What the checks find, put in order and into words."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from trainprep._protocol import Context, Finding, finding
from trainprep._protocol.plan import Severity
from trainprep.core._errors import listing
from trainprep.core._walk import Node
from trainprep.stages._verify.calls import CallStats
from trainprep.stages._verify.survey import Survey

# More findings of one warning than this are folded into the last.
_SHOWN = 3
#: The harm of a layer that computes nothing, or only one feature.
USELESS = 100.0
#: Faults whose harms are within this factor are equally bad.
ALIKE = 2


class Tier(IntEnum):
    """Errors come first, then what points at a cause, then what may only follow from one."""

    NON_FINITE = 0
    ERROR = 1
    CAUSE = 2
    SYMPTOM = 3
    GRADIENT = 4
    COVERAGE = 5


@dataclass
class Fault:
    """What a check found, before it becomes a finding."""

    check: str
    tier: Tier
    #: The layer or tensor to name, and its place in the order of execution.
    node: Node
    place: float
    text: str
    cause: str
    value: float | None = None
    bound: float | list[float] | None = None
    #: The layer or tensor whose weights to trace to a rule, if not `node`.
    weights: Node | None = None
    more: dict[str, Any] = field(default_factory=dict)
    #: It orders the warnings of a tier: how many times too large or too small the weights are.
    #: A plain mistake, such as unwritten memory, has no size, and comes before those that have.
    harm: float = math.inf


def named(node: Node) -> str:
    return node.path or "the model"


def holder(tensor: Node) -> Node:
    """The layer to name for a tensor; the tensor itself where only the root holds it."""
    layers = [node for node in tensor.ancestors() if "parametrizations" not in node.path.split(".")]
    return layers[0] if layers[0].path else tensor


def at_call(
    survey: Survey, call: CallStats, check: str, tier: Tier, text: str, cause: str, *sizes: Any
) -> Fault:
    """A fault of one call. `sizes` are the measured value and its bound."""
    node, feeder = call.layer.node, call.value.layer if call.value else None
    subject = "the output"
    more: dict[str, Any] = {"call": call.index}
    if call.function is not None:
        subject = f"the {call.function} in the forward of {named(node)}"
        more["function"] = call.function
        if feeder is not None and node in feeder.ancestors():  # a function has no path of its own
            node = feeder
    elif len(survey.calls_of[node]) > 1:
        subject += f" of call {call.index}"
    text, (value, bound) = f"{subject} {text}", sizes
    return Fault(check, tier, node, call.place, text, cause, value, bound, feeder, more)


def as_findings(
    faults: Iterable[Fault], survey: Survey, context: Context, on_fail: str
) -> list[Finding]:
    rules = _rules_by_tensor(survey, context)
    findings = []
    for fault in _folded(worst_first(faults)):
        source = fault.weights or fault.node
        tensors = survey.tree.children(source) if source.kind == "module" else [source]
        setters = list(dict.fromkeys(rules[each] for each in tensors if each in rules))
        message = f"{fault.text}. Likely cause: {fault.cause}."
        if setters:
            is_own = fault.node in (source, source if source.kind == "module" else source.owner)
            whose = "Its weights" if is_own else f"The weights of {named(source)}"
            message += f" {whose} were set by {' and '.join(setters)}."
        failed = fault.tier <= Tier.ERROR
        severity: Severity = "error" if failed and on_fail == "error" else "warning"
        details: dict[str, Any] = {"value": fault.value, "bound": fault.bound, "cause": fault.cause}
        details |= {"rule": setters[0] if setters else None, "failed": failed, **fault.more}
        findings.append(finding(fault.check, severity, fault.node.path, message, **details))
    return findings


def worst_first(faults: Iterable[Fault]) -> list[Fault]:
    """By tier, then by harm. Of equally bad faults the earliest leads, as it may cause the rest."""

    def harm(fault: Fault) -> float:
        # Any error dooms the run, and symptoms follow one from another.
        return fault.harm if fault.tier in (Tier.CAUSE, Tier.GRADIENT) else 1

    groups: list[list[Fault]] = []
    for fault in sorted(faults, key=lambda fault: (fault.tier, -harm(fault))):
        worst = groups[-1][0] if groups else None
        if worst and worst.tier == fault.tier and harm(worst) <= ALIKE * harm(fault):
            groups[-1].append(fault)
        else:
            groups.append([fault])
    return [fault for group in groups for fault in sorted(group, key=lambda fault: fault.place)]


def _folded(faults: list[Fault]) -> list[Fault]:
    """One fault for each check and layer, and only a few warnings of each check."""
    kept: dict[tuple[str, Node, Any], Fault] = {}
    for fault in faults:
        kept.setdefault((fault.check, fault.node, fault.more.get("bound_rule")), fault)
    warnings: dict[tuple[str, bool], list[Fault]] = {}
    for fault in kept.values():
        if fault.tier > Tier.ERROR:
            # Weights that are too small say nothing of others that are too large.
            is_large = fault.check == "gain" and (fault.value or 0) > 1
            warnings.setdefault((fault.check, is_large), []).append(fault)
    folded: set[int] = set()
    for alike in warnings.values():
        if rest := alike[_SHOWN:]:
            last, paths = alike[_SHOWN - 1], [fault.node.path for fault in rest]
            last.text += f"; likewise {listing(paths)}"
            last.more["paths"] = [last.node.path, *paths]
            folded.update(map(id, rest))
    return [fault for fault in kept.values() if id(fault) not in folded]


def _rules_by_tensor(survey: Survey, context: Context) -> dict[Node, str]:
    """`stage.rule` of the last rule that wrote each tensor."""
    rules = {}
    for record in context.records:
        if record["effect"] not in ("values", "structure"):
            continue
        for change in record["changes"]:
            node = survey.tree.get(str(change["path"]))
            if node is None or change.get("rule") is None:
                continue
            for each in survey.tree.children(node) if node.kind == "module" else [node]:
                if each.kind != "module":
                    rules[each] = f"{record['name']}.{change['rule']}"
    return rules
