"""The settings that must follow a model's new shape: editing them, and finding the right ones.

Names cannot tell an encoder's number from a decoder's, so a stage lets the constructor try values.
"""

import copy
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from trainprep.core._configs import is_config
from trainprep.core._walk import Tree

#: New values by dotted attribute.
Settings = dict[str, Any]
#: transformers shows this field as a view, and saves it as a dict by layer.
OVERRIDES = "per_layer_config"


def holds_settings(value: Any) -> bool:
    """A transformers config, or the dataclass or namespace that a model of one's own has."""
    is_record = hasattr(value, "__dataclass_fields__") or "Namespace" in type(value).__name__
    is_data = hasattr(value, "__dict__") and not isinstance(value, (nn.Module, type))
    return is_data and (is_record or is_config(value))


def get_dotted(start: Any, attribute: str) -> Any:
    *steps, name = attribute.split(".")
    holder = reduce(getattr, steps, start)
    if name == OVERRIDES:
        return holder.to_dict().get(name)
    own = getattr(holder, "__dict__", {})  # a config refuses to tell what some layers override
    return own[name] if name in own else getattr(holder, name, None)


def set_dotted(start: Any, attribute: str, value: Any) -> None:
    """The attribute keeps its type, though a plan stores only JSON's. It may be frozen."""
    *steps, name = attribute.split(".")
    holder, old = reduce(getattr, steps, start), get_dotted(start, attribute)
    if isinstance(old, (tuple, set)) and isinstance(value, list):
        value = next(kind for kind in (torch.Size, tuple, set) if isinstance(old, kind))(value)
    elif isinstance(old, dict) and any(type(key) is int for key in old):
        value = {int(key): each for key, each in value.items()}
    if is_config(holder):  # it has properties, and checks the type
        setattr(holder, name, value)
    else:
        vars(holder)[name] = value


def edited(start: Any, settings: Settings) -> Any:
    """A copy with these settings."""
    start = copy.deepcopy(start)
    for attribute, value in settings.items():
        set_dotted(start, attribute, value)
    return start


def own_configs(tree: Tree, edits: Iterable[tuple[str, str]]) -> None:
    """Copy the configs that edits, each a module's path and a dotted attribute, would reach.

    Another model may have been built from the same ones. transformers' all go, as they nest.
    """
    ways = ((tree[path].value, attribute.partition(".")) for path, attribute in edits)
    reached = {id(vars(module).get(name)) for module, (name, dot, _) in ways if dot}
    copies: dict[int, Any] = {}
    tables = [vars(node.value) for node in tree.modules] if reached else []
    for name, value in (item for own in tables for item in own.items()):
        is_needed = is_config(value) or (id(value) in reached and holds_settings(value))
        if name == "generation_config" or (name.endswith("config") and is_needed):
            copy.deepcopy(value, copies)
    for own in tables:
        for name, value in own.items():
            if id(value) in copies and (name == "generation_config" or holds_settings(value)):
                own[name] = copies[id(value)]


class Trial(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def faults(self) -> tuple[float, ...]:
        """What the constructor gets wrong with the settings, counted, the gravest kind first."""


_Trial = TypeVar("_Trial", bound=Trial)


def improved(
    start: Any,
    best: _Trial,
    moves: Callable[[_Trial], Iterable[tuple[str, Any]]],
    tried: Callable[[Settings], _Trial],
    most: int,
) -> _Trial:
    """Change one setting of `start` at a time, for as long as that helps, in `most` trials."""
    before = None
    while best is not before:
        before = best
        for name, value in moves(best):
            if not any(best.faults) or most <= 0:
                return best
            if value != best.settings.get(name, get_dotted(start, name)):
                most -= 1
                best = min(best, tried(best.settings | {name: value}), key=lambda each: each.faults)
    return best
