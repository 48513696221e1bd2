"""Weights outside the classes of a family, which a forward applies as that family's layers do."""

from dataclasses import replace

from torch import nn

from trainprep.core._families import family_test, has_class, in_family
from trainprep.core._layers.fans import applied_as
from trainprep.core._passed_over import WEIGHT_FAMILIES
from trainprep.core._select import Selector, select_tensors
from trainprep.core._walk import Node
from trainprep.stages._init.options import InitRule
from trainprep.stages._init.slots import Slot, Slots


def named_families(rule: InitRule, slots: Slots) -> list[str]:
    """The families of weight layers that a rule with a scheme names. `Linear` may be a class."""
    words = [entry for entry in rule.selector.type if isinstance(entry, str)]
    words = [word for word in words if word.lower() in WEIGHT_FAMILIES]
    if rule.scheme in (None, "keep") or rule.param:
        return []

    def is_class(word: str) -> bool:
        return word not in WEIGHT_FAMILIES and any(
            has_class(n.value, word) for n in slots.tree.modules
        )

    return [word.lower() for word in words if not is_class(word)]


def widened(rule: InitRule, slots: Slots) -> tuple[Selector, set[Node]]:
    """The rule's selector with the layers that only act as its families, and those layers.

    Where further layers would change the values of the others, none is added.
    """
    selector, families = rule.selector, named_families(rule, slots)
    if not families or rule.only_last or rule.scale == "residual" or rule.scheme == "lsuv":
        return selector, set()
    acting = {
        slot.layer
        for slot in slots.strangers
        if slots.is_weight(slot) and applied_as(slot.layer.value) in families
        if slot.tensor.requires_grad
    }
    if not acting:
        return selector, set()
    own = select_tensors(slots.tree, replace(selector, optional=True))
    # A family without a layer of its classes would be refused.
    types = [t for t in selector.type if t not in families or _has_member(slots, str(t))]
    classes = dict.fromkeys(type(layer.value) for layer in sorted(acting, key=lambda n: n.path))
    added = {node for node in slots.tree.modules if isinstance(node.value, tuple(classes))}
    return replace(selector, type=(*types, *classes)), added - {site.layer for site in own}


def _has_member(slots: Slots, family: str) -> bool:
    return any(map(family_test(family), (node.value for node in slots.tree.modules)))


def guessed_family(slot: Slot, slots: Slots) -> str | None:
    """What a matrix is likely applied as, where no forward has shown it."""
    layer = slot.layer.value
    if isinstance(layer, nn.MultiheadAttention):
        return "linear" if slots.is_weight(slot) else None
    if not slots.may_be_weight(slot):
        return None
    if family := applied_as(layer):
        return family
    if not slots.is_weight(slot) or in_family(layer, "activation"):
        return None
    return "linear" if slot.tensor.ndim <= 3 else "conv"
