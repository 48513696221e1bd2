"""The weights that a family's rule may be meant for, and does not write."""

from collections import defaultdict
from dataclasses import replace

from trainprep._protocol import Context, Finding, finding
from trainprep.core._errors import counted, listing
from trainprep.core._layers.fans import applied_as
from trainprep.core._select import select_tensors
from trainprep.stages._init.by_use import named_families
from trainprep.stages._init.claims import RuleClaims
from trainprep.stages._init.fitness import misfit
from trainprep.stages._init.layouts import Observed
from trainprep.stages._init.slots import Slot, Slots

#: By weight, the name of each rule that would select it but for its `type`, with a family of that.
Missed = dict[Slot, list[tuple[str, str]]]


def drop_weak_claims(rules: list[RuleClaims], context: Context) -> None:
    """A claim by use yields to a rule that selects the tensor, and goes if it does not fit."""
    selective = [each for each in rules if each.rule.type or each.rule.path or each.rule.param]
    taken = {c.slot.node for each in selective for c in each.claims if not c.by_use}
    for rule in rules:
        weak = [claim for claim in rule.claims if claim.by_use]
        dropped = {claim for claim in weak if claim.slot.node in taken or misfit(claim, context)}
        if len(dropped) < len(rule.claims):
            rule.claims = [claim for claim in rule.claims if claim not in dropped]


def missed_weights(rules: list[RuleClaims], slots: Slots, untouched: set[str]) -> Missed:
    left = [
        slot
        for slot in (slots.strangers if untouched else ())
        if slot.node.path in untouched
        if slots.may_be_weight(slot) or applied_as(slot.layer.value)
    ]
    missed: Missed = defaultdict(list)
    for rule in rules if left else ():
        if families := named_families(rule.rule, slots):
            of_any_type = replace(rule.rule.selector, type=(), optional=True)
            reached = {site.tensor for site in select_tensors(slots.tree, of_any_type)}
            for slot in left:
                if slot.node in reached:
                    missed[slot] += [(rule.name, family) for family in families]
    return missed


def passed_over(missed: Missed, observed: Observed) -> list[Finding]:
    """A warning for each rule whose family's work the model does with such weights."""
    by_rule: dict[tuple[str, str], list[Slot]] = defaultdict(list)
    for slot, rules in missed.items():
        used_as = observed.family_of(slot)
        if meant := [(name, family) for name, family in rules if family == used_as]:
            by_rule[meant[-1]].append(slot)
    return [_warning(name, family, slots) for (name, family), slots in by_rule.items()]


def _warning(rule: str, family: str, slots: list[Slot]) -> Finding:
    paths = list(dict.fromkeys(slot.path for slot in slots))
    names = ", ".join(dict.fromkeys(slot.name.rpartition(".")[2] for slot in slots))
    types = ", ".join(dict.fromkeys(type(slot.layer.value).__name__ for slot in slots))
    text = (
        f"the rule {rule!r} passes over {counted(len(paths), 'weight')} used as in the family "
        f"{family!r}, and covered by no other rule: {listing(paths)}. Add a rule with "
        f"`type: [{types}], param: [{names}]`; `scheme: keep` accepts what is there."
    )
    return finding("passed_over", "warning", paths[0], text, rule=rule, paths=paths)
