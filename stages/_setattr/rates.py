"""Dropout rates, wherever layers keep them: as `p`, as plain numbers, in a config, in code."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainprep._protocol import Finding, finding
from trainprep.core._errors import Problem, RecipeError, counted, listing, number, problem
from trainprep.core._families import in_family
from trainprep.core._forwards import EvalForward, is_wrapped_by
from trainprep.core._layers.code import reads_of
from trainprep.core._select import select_layers
from trainprep.core._walk import Node, Tree, join
from trainprep.stages._setattr.edits import HARD_CODED, Edit
from trainprep.stages._setattr.options import ALL_RATES, SetRule

_RATE = re.compile(r"drop|stochastic_depth")
_OWN_RATE = ("p", "prob", "rate")
_REMEDY = f"`set: {{{ALL_RATES}: ...}}` without `type` reaches them, as does `+stage=no_dropout`."


def _is_rate(value: Any) -> bool:
    return (isinstance(value, float) and 0 <= value <= 1) or (type(value) is int and value == 0)


def _rates(node: Node, rule: str, new: float) -> list[Edit]:
    layer = node.value
    reads = reads_of(layer)
    own = _OWN_RATE if in_family(layer, "dropout") else ()
    found = [
        Edit(node.path, rule, name, layer, old, new)
        for name, old in vars(layer).items()
        if _is_rate(old) and (name in own or _RATE.search(name))
    ]
    if (config := vars(layer).get("config")) is not None:
        found += [
            Edit(node.path, rule, name, config, old, new)
            for name in reads.attributes
            if name.startswith("config.") and _RATE.search(name)
            if _is_rate(old := getattr(config, name.removeprefix("config."), None))
        ]
    if reads.dropouts and not found and not is_wrapped_by(layer, EvalForward):
        found.append(Edit(node.path, rule, HARD_CODED, layer, "on", "off"))
    return found


def _can_stop(edit: Edit) -> bool:
    """Whether the layer reads its mode for its dropout calls and for nothing else."""
    reads = reads_of(edit.holder)
    return reads.attributes["training"] == reads.dropouts


def edits(layers: list[Node], rule: str, new: float, key: str, optional: bool) -> list[Edit]:
    found = [
        edit
        for node in layers
        for edit in _rates(node, rule, new)
        if edit.attribute != HARD_CODED or (new == 0 and _can_stop(edit))
    ]
    if not found and not optional:
        hint = "Add `optional: true` if the rule may match nothing."
        raise RecipeError(problem(key, "none of the selected layers has a dropout rate.", hint))
    return found


def switches_all_off(rule: SetRule) -> bool:
    return rule.set.get(ALL_RATES) == 0 and not (rule.type or rule.path or rule.exclude)


def _in_use(tree: Tree, rule: SetRule) -> list[Edit]:
    """The rates above zero that some forward reads, in the part of the model that a rule covers."""
    types = rule.selector.type if ALL_RATES in rule.set else ()
    selector = replace(rule.selector, type=types, param=(), optional=True)
    return [
        edit
        for node in select_layers(tree, selector)
        for edit in _rates(node, "", 0.0)
        if edit.old
        and (edit.name == HARD_CODED or edit.attribute in reads_of(node.value).attributes)
    ]


def _named(rates: list[Edit]) -> str:
    return listing(
        f"a rate in the code of {edit.path or 'the model'}"
        if edit.attribute == HARD_CODED
        else f"{join(edit.path, edit.attribute)} = {number(edit.old)}"
        for edit in rates
    )


def _aims_at_dropout(rule: SetRule) -> bool:
    return "p" in rule.set and any("dropout" in entry.lower() for entry in rule.type)


def missed(tree: Tree, rules: dict[str, SetRule], done: list[Edit]) -> Iterator[Finding]:
    """Warn of the rates that rules about dropout leave as they are."""
    edited = {edit.identity for edit in done}
    set_p = {e.rule for e in done if e.attribute == "p" and in_family(e.holder, "dropout")}
    for name, rule in rules.items():
        if rule.last or not (name in set_p or _aims_at_dropout(rule) or ALL_RATES in rule.set):
            continue
        unique = {e.identity: e for e in _in_use(tree, rule) if e.identity not in edited}
        if left := list(unique.values()):
            remedy = "Make each an attribute of its layer." if ALL_RATES in rule.set else _REMEDY
            count = counted(len(left), "dropout rate")
            message = f"rule {name!r} misses {count}: {_named(left)}. {remedy}"
            yield finding("missed_dropout", "warning", left[0].path, message, rule=name)


def with_hint(mistake: Problem, tree: Tree, rule: SetRule) -> Problem:
    """Say where the rates are, to a rule that looked for Dropout layers and found none."""
    if _aims_at_dropout(rule) and mistake.code == "no_match" and (found := _in_use(tree, rule)):
        return mistake.with_hints(f"Its dropout rates are elsewhere: {_named(found)}.", _REMEDY)
    return mistake
