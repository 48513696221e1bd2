"""From an alarm and a replay of its batch to the layer and the operation that are to blame."""

import math
from dataclasses import dataclass, field
from typing import Any

from trainprep.core._errors import number
from trainprep.core._finite import non_finite
from trainprep.core._trace.sharded import own_class
from trainprep.core._values import tensors_in
from trainprep.core._walk import Tree
from trainprep.stages._verify import bounds, finite
from trainprep.stages._verify.findings import Fault, Tier, holder, named
from trainprep.stages._verify.guard.replay import Replayed
from trainprep.stages._verify.guard.samples import Sample

# A layer's output has jumped at so many times the greatest magnitude that was last measured.
_JUMP = 4


@dataclass
class Alarm:
    """What is wrong with a step. It holds plain data, for other ranks and for a file."""

    check: str
    text: str
    path: str = ""
    cause: str | None = None
    #: Further keys of the finding.
    more: dict[str, Any] = field(default_factory=dict)

    def explained(self, text: str, path: str, cause: str, **more: Any) -> "Alarm":
        return Alarm(self.check, f"{self.text}: {text}", path, cause, {**self.more, **more})


def broken_rules(
    replayed: Replayed, rules: dict[str, Any], key: str
) -> tuple[list[Alarm], list[Alarm]]:
    """The bounds that a batch breaks, and the rules that had nothing to measure in it."""
    survey = replayed.survey
    faults = [*bounds.MatchedRules(survey.tree, rules, key).check(survey)]
    faults += bounds.own_ranges(survey)
    # A non-finite output is judged by what it does to the loss and the gradients.
    kept = [fault for fault in faults if not math.isnan(fault.value or 0)]
    alarms = [_as_alarm(fault) for fault in sorted(kept, key=lambda fault: fault.place)]
    unobserved = [alarm for alarm in alarms if alarm.check == "unobserved"]
    return [alarm for alarm in alarms if alarm.check != "unobserved"], unobserved


def _as_alarm(fault: Fault) -> Alarm:
    more = {"value": fault.value, "bound": fault.bound, **fault.more}
    return Alarm(fault.check, fault.text, fault.node.path, fault.cause, more)


def explain(
    alarm: Alarm, replayed: Replayed, sample: Sample, usual: dict[str, list[float]]
) -> Alarm | None:
    """The alarm with its culprit. None if the replay shows none. `usual` are the layers' ranges."""
    if alarm.check == "spike" or "tensor" in alarm.more:
        return _jump(alarm, replayed, usual)
    if replayed.has_raised:
        return _in_layer(alarm, replayed)
    if all(map(math.isfinite, replayed.gradients.values())):
        return None
    return (
        _in_layer(alarm, replayed)
        or _in_loss(alarm, replayed, sample)
        or _in_backward(alarm, replayed)
    )


def _in_layer(alarm: Alarm, replayed: Replayed) -> Alarm | None:
    survey, origin = replayed.survey, replayed.survey.origin
    if origin is None or (
        origin.kind == "operation" and not origin.name and origin.node is survey.tree.root
    ):
        return None
    fault = next(each for each in finite.check(survey) if each.tier is Tier.NON_FINITE)
    more = dict(fault.more)
    if origin.kind == "operation":
        more["operation"] = origin.name or None
    path = origin.node.path if origin.kind == "input" else fault.node.path
    return alarm.explained(fault.text, path, fault.cause, **more)


def _in_loss(alarm: Alarm, replayed: Replayed, sample: Sample) -> Alarm | None:
    if (origin := replayed.loss_origin) is None:
        return None
    if not origin.name and (given := non_finite(tensors_in(sample.arguments))):
        at, what = next(iter(given.items()))
        return alarm.explained(
            f"tensor {at} of the batch holds {what}", "", "missing values in the data"
        )
    text = (
        f"after the layers, {origin.name or 'a tensor from outside the step'} gives {origin.what}"
    )
    return alarm.explained(
        text, origin.node.path, finite.cause_of(origin), operation=origin.name or None
    )


def _in_backward(alarm: Alarm, replayed: Replayed) -> Alarm:
    if replayed.backward_fault is None:
        first = next(node for node, norm in replayed.gradients.items() if math.isinf(norm))
        text = f"no operation gives NaN or inf, but the gradient of {first.path} has no finite norm"
        return alarm.explained(
            text, holder(first).path, "gradients that explode, or a hook on them"
        )
    layer, name, what = replayed.backward_fault
    text = f"the backward of {name} in {named(layer)} turns finite gradients into {what}"
    cause = "a point where its slope is infinite, such as a root at zero, or an overflow"
    return alarm.explained(text, layer.path, cause, operation=name, backward=True)


def _jump(alarm: Alarm, replayed: Replayed, usual: dict[str, list[float]]) -> Alarm | None:
    """The first layer whose output is far larger than when it was last measured."""
    for call in replayed.survey.calls:
        node = call.layer.node
        before = max(map(abs, usual.get(node.path, [0.0])))
        if call.function is None and call.all_outputs.peak > _JUMP * before > 0:
            name = own_class(node.value).__name__
            text = (
                f"the output of {named(node)} ({name}) is the first to jump, "
                f"from at most {number(before)} to {number(call.all_outputs.peak)}"
            )
            cause = "outliers in the batch, or weights that a high rate has blown up"
            return alarm.explained(text, node.path, cause, operation=name)
    return None


def without_culprit(alarm: Alarm, replayed: Replayed) -> Alarm:
    """What can be said where no replay shows a culprit."""
    if alarm.check == "spike" and replayed.gradients:
        largest = max(replayed.gradients, key=replayed.gradients.__getitem__)
        text = f"no layer's output has jumped, and {largest.path} has the largest gradient"
        return alarm.explained(text, holder(largest).path, "targets that are wrong or far off")
    if "tensor" in alarm.more:
        return alarm
    cause = "state that changes between forwards, or an overflow that only compiled code has"
    return alarm.explained("a second run of the batch was finite", alarm.path, cause)


def in_buffer(path: str, what: str, network: Tree) -> Alarm:
    node = network.get(path)
    layer = path if node is None else holder(node).path
    cause = "values so large that their statistics overflow"
    return Alarm("finite", f"the buffer {path} holds {what}", layer, cause, {"tensor": path})
