"""A rule's keys, and the edits that it asks for."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator
from torch import Tensor, nn

from trainprep._protocol import Rule
from trainprep._protocol.context import Instantiate
from trainprep.core._errors import Problems, RecipeError, did_you_mean, listing, nearest, problem
from trainprep.core._select import Selector, select_layers, select_tensors, with_insides
from trainprep.core._walk import DROPPED, Node, Tree, join
from trainprep.stages._setattr import rates
from trainprep.stages._setattr.edits import Edit, holder_of, made
from trainprep.stages._setattr.values import (
    MISSING,
    USE_REPLACE,
    Refusal,
    check,
    coerced,
    current,
    flag,
    is_target,
)

_OWN_PATH = "{path}"
_FLAGS = ("requires_grad", "training")


def _checked(attributes: dict[str, Any]) -> dict[str, Any]:
    if not attributes:
        raise ValueError("is empty.\nName an attribute, as in `set: {requires_grad: false}`.")
    for name, value in attributes.items():
        if not all(step and not step.startswith("__") for step in name.split(".")):
            raise ValueError(f"{name!r} is not the name of an attribute.")
        try:
            if name in _FLAGS:
                attributes[name] = flag(value)
            elif name == rates.ALL_RATES:
                attributes[name] = rates.probability(value)
        except Refusal as refusal:
            raise ValueError(f"`{name}` {refusal.args[0]}") from None
    return attributes


class SetRule(Rule):
    set: Annotated[dict[str, Any], AfterValidator(_checked)]
    """New values by attribute name. Dots reach nested ones; `{path}` is the layer's own path."""
    always: bool = False
    """Whether to also set the attributes on selected layers that lack them."""
    last: bool = False
    """Whether to take only the last of the selected layers, such as a model's classifier."""

    @model_validator(mode="after")
    def _tensors_take_requires_grad(self) -> "SetRule":
        if self.param and (others := [name for name in self.set if name != "requires_grad"]):
            raise ValueError(
                f"`param` selects tensors, which take `requires_grad` but not {listing(others)}.\n"
                "Select layers by `type` or `path`, in a rule of their own."
            )
        return self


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
                    for node in _layers_within(tree, selector, key)
                ]
            elif attribute == rates.ALL_RATES:
                layers = _layers_within(tree, selector, key)
                edits += rates.edits(layers, name, value, where, rule.optional)
            elif layers := select_layers(tree, selector, key):
                if is_target(value):
                    made(value, instantiate, where)
                edits += _attribute(layers, name, rule.always, attribute, value, where)
    problems.raise_any()
    return edits


def _reached_layers(tree: Tree, selector: Selector) -> set[Node]:
    """As `eval()` does, a block that `type` names takes its layers along."""
    layers = select_layers(tree, replace(selector, exclude=(), optional=True))
    found = with_insides(tree, layers) if selector.type else set(layers)
    return found.difference(*(_reached_layers(tree, inner) for inner in selector.exclude))


def _layers_within(tree: Tree, selector: Selector, key: str) -> list[Node]:
    select_layers(tree, selector, key)
    reached = _reached_layers(tree, selector)
    return [node for node in tree.modules if node in reached and not node.dropped]


def _reached_tensors(tree: Tree, selector: Selector) -> set[Node]:
    own = replace(selector, exclude=(), optional=True)
    found = {site.tensor for site in select_tensors(tree, own)}
    if selector.type and not selector.param:
        layers = _reached_layers(tree, own)
        found.update(t for t in tree.tensors if any(layer in layers for layer, _ in t.links))
    return found.difference(*(_reached_tensors(tree, inner) for inner in selector.exclude))


def _gradients(tree: Tree, selector: Selector, name: str, key: str, value: bool) -> list[Edit]:
    try:
        select_tensors(tree, selector, key)
    except RecipeError as error:  # a block without tensors of its own is no mistake here
        if wrong := [each for each in error.problems if each.code != "selects_nothing"]:
            raise RecipeError(*wrong) from None
    reached = _reached_tensors(tree, selector)
    edits = [
        Edit(node.path, name, "requires_grad", node.value, node.value.requires_grad, value)
        for node in tree.tensors
        if node in reached and node.kind == "parameter" and not node.dropped
        if node.value.is_floating_point() or node.value.is_complex()
    ]
    if edits or selector.optional:
        return edits
    regex = any(entry.startswith("re:") for entry in selector.path)
    raise RecipeError(
        problem(
            f"{key}.set.requires_grad",
            "the rule reaches no parameter.",
            "A `re:` path takes nothing below its matches; a plain path does." if regex else "",
            "Add `optional: true` if the rule may match nothing.",
        )
    )


def _leaves(layers: list[Node], attribute: str, value: Any) -> Iterator[tuple[str, Any]]:
    """`config: {use_cache: false}`, as the command line spells it, is `config.use_cache`."""
    if value == {"path": None}:  # YAML's reading of an unquoted {path}
        value = _OWN_PATH
    if isinstance(value, Mapping) and value and not is_target(value):
        held = (current(holder_of(n.value, attribute), attribute.split(".")[-1]) for n in layers)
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
    stem, _, name = attribute.rpartition(".")
    holders = [holder_of(node.value, attribute) for node in layers]
    holders = [holder for holder in holders if holder is not MISSING]
    classes = listing(dict.fromkeys(type(node.value).__name__ for node in layers), 3)
    if any(current(holder, name) is not MISSING for holder in holders):
        text = f"{attribute!r} is a part of the selected layers ({classes}), not a setting."
        return problem(key, text, USE_REPLACE)
    if not holders and _lacking(layers, stem):
        return _absent(layers, stem, key)
    if not holders:
        return problem(key, f"{stem!r} has no attributes in the selected layers ({classes}).")
    samples = {type(holder): holder for holder in holders}.values()
    names = [each for holder in samples for each in _settings(holder)]
    names += [] if stem else [*_FLAGS, rates.ALL_RATES]
    hint = did_you_mean(name, names) if nearest(name, names) or len(samples) == 1 else ""
    text = f"none of the selected layers ({classes}) has {attribute!r}."
    return problem(key, text, hint, "Add `always: true` to create the attribute.")


def _lacking(layers: list[Node], attribute: str) -> bool:
    name = attribute.rpartition(".")[2]
    return all(current(holder_of(node.value, attribute), name) is MISSING for node in layers)


def _settings(holder: Any) -> list[str]:
    names = holder if isinstance(holder, Mapping) else dir(holder)
    public = (str(name) for name in names if not str(name).startswith("_"))
    return [
        name
        for name in public
        if not callable(getattr(type(holder), name, None)) and not hasattr(nn.Module, name)
    ]
