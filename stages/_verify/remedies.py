"""What an expert would try against the findings, the smallest change first.

These are proposals. The runner tries them, and offers only those that work.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from trainprep._protocol import Context, Finding
from trainprep._protocol.remedy import Remedy
from trainprep.core._errors import counted, listing
from trainprep.core._walk import Node, join
from trainprep.stages._verify.findings import Fault
from trainprep.stages._verify.redraws import Redraws
from trainprep.stages._verify.survey import Survey
from trainprep.stages._verify.suspects import Suspects, tensors_selector

_DEPTH = {"vanishing", "exploding", "gradient_vanishing", "gradient_exploding"}
_UNITS = {"dead", "saturated"}
_SIGNAL = _DEPTH | _UNITS | {"gain", "identical", "bias", "no_gradient", "never_trains"}
_FROZEN = {"never_trains", "frozen_random"}
#: These may follow from a fault of the signal, and then go with it.
_MENDED = frozenset(_SIGNAL | {"finite", "headroom", "gradient_finite", "first_loss"})
_FACTOR = re.compile(r"scal(e|ing)|factor|gain|gate|alpha|gamma|mult|weight|coef")
_USUAL_DROPOUT = 0.1


def untried(findings: list[Finding]) -> list[str]:
    """A line for the summary of a sharded model, on which nothing is proposed."""
    if all(found["check"] not in _SIGNAL | _FROZEN for found in findings):
        return []
    return ["tried no fixes: a trial writes whole tensors, and the weights are in shards"]


def propose(survey: Survey, faults: list[Fault], findings: list[Finding], context: Context) -> None:
    """Add remedies to the context, if the runner asks for any."""
    checks = {found["check"] for found in findings}
    if context.remedies is None or checks.isdisjoint(_SIGNAL | _FROZEN):
        return
    faults = [fault for fault in faults if fault.check in checks]
    suspects = Suspects(survey, faults, context)
    remedies = list(_unfreezing(survey, context, _to_unfreeze(survey, suspects, faults)))
    if not checks.isdisjoint({"dead", "vanishing", "gradient_vanishing", "no_gradient"}):
        remedies += _factors(survey, context)
    remedies += _freezing(survey, faults)
    remedies += _drawing(survey, faults, suspects, Redraws(survey, suspects, context, _MENDED))
    context.remedies += filter(None, remedies)


def _drawing(
    survey: Survey, faults: list[Fault], suspects: Suspects, redraws: Redraws
) -> Iterator[Remedy]:
    checks = {fault.check for fault in faults}
    named, matrices = suspects.named(), suspects.matrices() - redraws.chosen_heads()
    # Where most weights are off, the findings name only those beyond a bound.
    is_local = len(named & matrices) <= len(matrices) / 2 or len(matrices) < 3
    if stuck := set(suspects.stuck()) & suspects.roles.keys():
        for zeros in (suspects.first_factors() & stuck, stuck):
            yield from redraws.of(named | zeros, "kaiming_normal")
    if is_local:
        yield from redraws.of(named, "kaiming_normal")
        if "gain" in checks:
            yield from redraws.like_the_others(named)
    elif redraws.are_from_rules(named):
        yield from redraws.corrections(named, "kaiming_normal")
    if any(_is_zero_gradient(survey, fault) for fault in faults):
        for more in (suspects.zeros(), matrices):
            yield from redraws.of(named | more, "kaiming_normal")
    if checks & _UNITS and is_local and not checks & _DEPTH:
        yield from redraws.of(named | suspects.feeders(), "kaiming_normal")
    if checks & (_DEPTH | _UNITS) or not is_local:
        for scheme in ("kaiming_normal", "orthogonal", "lsuv"):
            yield from redraws.of(named | matrices, scheme)
    if not is_local:
        yield from redraws.of(named, "kaiming_normal")


def _is_zero_gradient(survey: Survey, fault: Fault) -> bool:
    sizes = survey.backward.sizes if survey.backward else {}
    tensor = fault.weights
    return fault.check == "no_gradient" and tensor is not None and sizes.get(tensor) == 0


def _to_unfreeze(survey: Survey, suspects: Suspects, faults: list[Fault]) -> Iterator[list[Node]]:
    """Frozen zeros that hold others in place; new layers that were frozen with the loaded ones."""
    yield [n for n in suspects.stuck() if n.kind == "parameter" and not n.value.requires_grad]
    random = (fault for fault in faults if fault.check == "frozen_random")
    layers = {survey.tree[path].owner for fault in random for path in fault.more.get("paths", ())}
    yield [n for n in survey.tree.parameters if n.owner in layers and not n.value.requires_grad]


def _unfreezing(survey: Survey, context: Context, sets: Iterable[list[Node]]) -> Iterator[Remedy]:
    checks, train = frozenset(_FROZEN | {"no_gradient"}), {"set": {"requires_grad": True}}
    for chosen in filter(None, sets):
        note = f"unfreezes {_tensors(chosen)}"
        yield Remedy(checks, note, edits=dict.fromkeys(_freezers(context, chosen), train))
        selector = tensors_selector(survey.tree, chosen)
        yield Remedy(checks, note, rules={("setattr", "unfreeze"): selector | train})


def _freezers(context: Context, tensors: list[Node]) -> list[tuple[str, str]]:
    """The recipe's rules that froze these tensors and no others, if they did."""
    froze = {
        change["path"]: rule
        for rule, change in _settings(context)
        if change["attribute"] == "requires_grad" and not change["new"]
    }
    paths = {node.path for node in tensors}
    rules = list(dict.fromkeys(rule for path, rule in froze.items() if path in paths))
    return rules if {path for path, rule in froze.items() if rule in rules} == paths else []


def _settings(context: Context) -> Iterator[tuple[tuple[str, str], dict[str, Any]]]:
    for record in context.records:
        for change in record["changes"] if record["kind"] == "setattr" else ():
            yield (record["name"], change["rule"]), change


def _freezing(survey: Survey, faults: list[Fault]) -> Iterator[Remedy]:
    """For a side branch that the loss does not use. To freeze more would only hide a fault."""
    sizes = survey.backward.sizes if survey.backward else {}
    idle = [node for node, size in sizes.items() if size is None]
    named = {
        p for fault in faults if fault.check == "no_gradient" for p in fault.more.get("paths", ())
    }
    idle = [n for n in idle if n.path in named and survey.use_of(n) not in survey.main]
    idle = [node for node in idle if not _feeds_output(survey, node)]
    if idle and any(sizes.values()):
        rule = tensors_selector(survey.tree, idle) | {"set": {"requires_grad": False}}
        note = f"freezes {_tensors(idle)}, which the loss does not reach"
        yield Remedy(frozenset({"no_gradient"}), note, rules={("setattr", "unused"): rule})


def _feeds_output(survey: Survey, tensor: Node) -> bool:
    """Whether the main path takes in what the tensor computes, as it does behind a detach."""
    if (use := survey.use_of(tensor)) is None:
        return False
    reached = {use}
    for value in survey.flow.values:
        if not reached.isdisjoint(value.parents):
            reached.add(value)
    return not reached.isdisjoint(survey.main)


def _factors(survey: Survey, context: Context) -> Iterator[Remedy]:
    """Factors of zero and dropout rates of 1, in the recipe's own rules and then in the layers."""
    blocking = {
        (layer.node.path, name): new
        for layer in survey.layers.values()
        for name, value in vars(layer.node.value).items()
        if (new := _opened(name, value, layer.families)) is not None
    }
    edits: dict[tuple[str, str], dict[str, Any]] = {}
    for rule, change in _settings(context):
        path, name, old = change["path"], change["attribute"], change["old"]
        if (path, name) in blocking:
            written = context.recipe["stages"].get(rule[0], {}).get("rules", {}).get(rule[1], {})
            key = name if name in written.get("set", {}) else "dropout_rates"
            new = (
                old if type(old) in (int, float) and old != change["new"] else blocking[path, name]
            )
            edits.setdefault(rule, {"set": {}})["set"][key] = new
    if edits:
        values = (f"{key} to {new}" for keys in edits.values() for key, new in keys["set"].items())
        yield Remedy(_MENDED, f"sets {listing(values)}", edits=edits)
    for name, _ in Counter(name for _, name in blocking).most_common(2):
        chosen = {path: new for (path, each), new in blocking.items() if each == name}
        new = next(iter(chosen.values()))
        # A plain path would also take the layers below it.
        regex = "|".join(path.replace(".", "[.]") for path in chosen)
        keys = {"path": f"re:{regex}", "set": {name: new}}
        note = f"sets {listing(join(path, name) for path in chosen)} to {new}"
        yield Remedy(_MENDED, note, rules={("setattr", name): keys})


def _opened(name: str, value: Any, families: list[str]) -> float | None:
    """A working value for an attribute that lets nothing through; None for any other."""
    if type(value) not in (int, float) or name.startswith("_"):
        return None
    if "dropout" in families:
        return _USUAL_DROPOUT if value == 1 and name in ("p", "drop_prob") else None
    return 1.0 if value == 0 and _FACTOR.search(name) else None


def _tensors(tensors: list[Node]) -> str:
    if len(tensors) > 3:
        return counted(len(tensors), "tensor")
    return listing(node.path for node in tensors)
