"""The edits that a rule asks for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trainprep._protocol.context import Instantiate
from trainprep.core._errors import Problems, RecipeError, did_you_mean, listing, nearest, problem
from trainprep.core._select import Selector, select_layers, select_tensors
from trainprep.core._walk import DROPPED, Node, Tree, join
from trainprep.stages._setattr import rates
from trainprep.stages._setattr.edits import Edit, holder_of, made
from trainprep.stages._setattr.options import ALL_RATES, FLAGS, SetRule
from trainprep.stages._setattr.values import (
    MISSING,
    USE_REPLACE,
    check,
    coerced,
    current,
    is_target,
)
from trainprep.stages._setattr.words import Refusal

_OWN_PATH = "{path}"


def edits_of(
    tree: Tree, rule: SetRule, name: str, key: str, instantiate: Instantiate
) -> list[Edit]:
    problems, edits, selector = Problems(), [], rule.selector
    if rule.last:
        layers = select_layers(tree, replace(selector, param=()), key)
        if not layers:
            return []
        selector = replace(selector, path=(f"re:{re.escape(layers[-1].path)}",))
    for attribute, value in rule.set.items():
        where = f"{key}.set.{attribute}"
        with problems.collect():
            if attribute == "requires_grad":
                edits += _gradients(tree, selector, name, key, value)
            elif attribute == "training":
                edits += [
                    Edit(node.path, name, attribute, node.value, node.value.training, value)
                    for node in select_layers(tree, selector, key, blocks=True)
                ]
            elif attribute == ALL_RATES:
                layers = select_layers(tree, selector, key, blocks=True)
                edits += rates.edits(layers, name, value, where, rule.optional)
            elif layers := select_layers(tree, selector, key):
                if is_target(value):
                    made(value, instantiate, where)
                edits += _attribute(layers, name, rule.always, attribute, value, where)
    problems.raise_any()
    return edits


def _gradients(tree: Tree, selector: Selector, name: str, key: str, value: bool) -> list[Edit]:
    try:
        sites = select_tensors(tree, selector, key, blocks=not selector.param)
    except RecipeError as error:
        if not error.has("selects_nothing"):  # which is explained below
            raise
        sites = []
    edits = [
        Edit(node.path, name, "requires_grad", node.value, node.value.requires_grad, value)
        for node in dict.fromkeys(site.tensor for site in sites)
        if node.kind == "parameter"
        if node.value.is_floating_point() or node.value.is_complex()
    ]
    if edits or selector.optional:
        return edits
    hints = ["Add `optional: true` if the rule may match nothing."]
    if any(entry.startswith("re:") for entry in selector.path):
        hints.insert(0, "A `re:` path takes nothing below its matches; a plain path does.")
    raise RecipeError(problem(f"{key}.set.requires_grad", "the rule reaches no parameter.", *hints))


def _leaves(layers: list[Node], attribute: str, value: Any) -> Iterator[tuple[str, Any]]:
    """`config: {use_cache: false}`, as the command line spells it, is `config.use_cache`."""
    if value == {"path": None}:  # YAML's reading of an unquoted {path}
        value = _OWN_PATH
    if isinstance(value, Mapping) and value and not is_target(value):
        held = _held(layers, attribute)
        if any(old is not MISSING and old is not None and type(old) is not dict for old in held):
            for name, inner in value.items():
                yield from _leaves(layers, f"{attribute}.{name}", inner)
            return
    yield attribute, value


def _attribute(
    layers: list[Node], rule: str, always: bool, attribute: str, value: Any, key: str
) -> list[Edit]:
    edits: list[Edit] = []
    for dotted, leaf in _leaves(layers, attribute, value):
        where = key.removesuffix(attribute) + dotted
        found = [_edit(node, rule, always, dotted, leaf, where) for node in layers]
        if not any(found):
            raise RecipeError(_absent(layers, dotted, where))
        edits += filter(None, found)
    return edits


def _edit(node: Node, rule: str, always: bool, attribute: str, value: Any, key: str) -> Edit | None:
    holder, name = holder_of(node.value, attribute), attribute.rpartition(".")[2]
    if holder is MISSING:
        return None
    old = current(holder, name)
    if (old is MISSING or _is_part(holder, name, old)) and not always:
        return None
    if isinstance(value, str):
        value = value.replace(_OWN_PATH, node.path)
    try:
        if _is_part(holder, name, old):
            raise Refusal("is a part of the layer, not a setting.", USE_REPLACE)
        new = coerced(value, old)
        check(node.value, holder, name, old, new)
    except Refusal as refusal:
        text = f"{join(node.path, attribute)} ({type(node.value).__name__}) {refusal.args[0]}"
        raise RecipeError(problem(key, text, *refusal.args[1:])) from None
    return Edit(node.path, rule, attribute, holder, old, new)


def _is_part(holder: Any, name: str, old: Any) -> bool:
    """Whether the name is a sublayer's, or that of a tensor which the layer was built without."""
    if old is None and isinstance(holder, nn.Module):
        return name not in vars(holder) and not hasattr(type(holder), name)
    return isinstance(old, nn.Module) or (isinstance(old, Tensor) and DROPPED in vars(old))


def _absent(layers: list[Node], attribute: str, key: str) -> str:
    """The mistake of setting an attribute that none of the layers has."""
    stem, _, name = attribute.rpartition(".")
    holders = [holder_of(node.value, attribute) for node in layers]
    holders = [holder for holder in holders if holder is not MISSING]
    classes = listing(dict.fromkeys(type(node.value).__name__ for node in layers), 3)
    if any(current(holder, name) is not MISSING for holder in holders):
        text = f"{attribute!r} is a part of the selected layers ({classes}), not a setting."
        return problem(key, text, USE_REPLACE)
    if not holders and all(old is MISSING for old in _held(layers, stem)):
        return _absent(layers, stem, key)
    if not holders:
        return problem(key, f"{stem!r} has no attributes in the selected layers ({classes}).")
    samples = {type(holder): holder for holder in holders}.values()
    names = [each for holder in samples for each in _settings(holder)]
    names += [] if stem else [*FLAGS, ALL_RATES]
    hint = did_you_mean(name, names) if nearest(name, names) or len(samples) == 1 else ""
    text = f"none of the selected layers ({classes}) has {attribute!r}."
    return problem(key, text, hint, "Add `always: true` to create the attribute.")


def _held(layers: list[Node], attribute: str) -> Iterator[Any]:
    """Each layer's present value of a dotted attribute, or MISSING."""
    name = attribute.rpartition(".")[2]
    return (current(holder_of(node.value, attribute), name) for node in layers)


def _settings(holder: Any) -> list[str]:
    names = holder if isinstance(holder, Mapping) else dir(holder)
    public = (str(name) for name in names if not str(name).startswith("_"))
    return [
        name
        for name in public
        if not callable(getattr(type(holder), name, None)) and not hasattr(nn.Module, name)
    ]
