"""What the checks find, put in order and into words."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

from trainprep._protocol import Context, finding
from trainprep.core._errors import listing
from trainprep.core._walk import Node
from trainprep.stages._verify.calls import Call
from trainprep.stages._verify.survey import Survey

# More findings of one warning than this are folded into the last.
_SHOWN = 3


class Rank(IntEnum):
    """Errors come first, then what points at a cause, then what may only follow from one."""

    NON_FINITE = 0
    ERROR = 1
    CAUSE = 2
    SYMPTOM = 3
    GRADIENT = 4
    COVERAGE = 5


@dataclass
class Fault:
    check: str
    rank: Rank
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


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def named(node: Node) -> str:
    return node.path or "the model"


def holder(tensor: Node) -> Node:
    """The layer to name for a tensor; the tensor itself where only the root holds it."""
    layers = [node for node in tensor.ancestors() if "parametrizations" not in node.path.split(".")]
    return layers[0] if layers[0].path else tensor


def subject(call: Call, survey: Survey) -> str:
    """How a sentence about a call starts."""
    if call.function is not None:
        return f"the {call.function} in the forward of {named(call.layer.node)}"
    several = len(survey.calls_of[call.layer.node]) > 1
    return f"the output of call {call.index}" if several else "the output"


def at_call(
    survey: Survey, call: Call, check: str, rank: Rank, text: str, cause: str, **more: Any
) -> Fault:
    """A fault of one call. A function has no path, so the layer that feeds it is named."""
    node, feeder = call.layer.node, call.value.layer if call.value else None
    if call.function and feeder is not None and node in feeder.ancestors():
        node = feeder
    place, text = survey.places[call], f"{subject(call, survey)} {text}"
    fault = Fault(check, rank, node, place, text, cause, weights=feeder, **more)
    fault.more |= {"call": call.index} | ({"function": call.function} if call.function else {})
    return fault


def worded(
    faults: Iterable[Fault], survey: Survey, context: Context, on_fail: str
) -> list[dict[str, Any]]:
    rules = _rules_by_tensor(survey, context)
    findings = []
    for fault in _folded(sorted(faults, key=lambda fault: (fault.rank, fault.place))):
        source = fault.weights or fault.node
        tensors = survey.tree.children(source) if source.kind == "module" else [source]
        setters = list(dict.fromkeys(rules[each] for each in tensors if each in rules))
        message = f"{fault.text}. Likely cause: {fault.cause}."
        if setters:
            whose = "Its weights" if source is fault.node else f"The weights of {named(source)}"
            message += f" {whose} were set by {' and '.join(setters)}."
        failed = fault.rank <= Rank.ERROR
        severity: Literal["error", "warning"] = "warning"
        if failed and on_fail == "error":
            severity = "error"
        details: dict[str, Any] = {"value": fault.value, "bound": fault.bound, "cause": fault.cause}
        details |= {"rule": setters[0] if setters else None, "failed": failed, **fault.more}
        findings.append(finding(fault.check, severity, fault.node.path, message, **details))
    return findings


def _folded(faults: list[Fault]) -> list[Fault]:
    """One fault for each check and layer, and only a few warnings of each check."""
    kept: dict[tuple[str, Node, Any], Fault] = {}
    for fault in faults:
        kept.setdefault((fault.check, fault.node, fault.more.get("bound_rule")), fault)
    warnings: dict[str, list[Fault]] = {}
    for fault in kept.values():
        if fault.rank > Rank.ERROR:
            warnings.setdefault(fault.check, []).append(fault)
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
        for change in record["changes"] if record["effect"] in ("values", "structure") else ():
            node = survey.tree.get(str(change["path"]))
            if node is None or change.get("rule") is None:
                continue
            for each in survey.tree.children(node) if node.kind == "module" else [node]:
                if each.kind != "module":
                    rules[each] = f"{record['name']}.{change['rule']}"
    return rules
