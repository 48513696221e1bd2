"""Plain data: what recipes, plans and manifests are made of."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from trainprep._protocol.plan import PlanPart

_FLOAT = "$float"
_SCALARS = frozenset({bool, int, float, str, type(None)})


def _is_indices(data: Any) -> bool:
    """A plan may list a million indices, which need no look one by one."""
    return type(data) is list and {int}.issuperset(map(type, data))


def entries_of(data: dict[Any, Any] | list[Any]) -> Iterable[tuple[Any, Any]]:
    """Each value with its key or index."""
    return data.items() if isinstance(data, dict) else enumerate(data)


def map_leaves(data: Any, fn: Callable[[Any], Any]) -> Any:
    """A copy of nested mappings and sequences, as dicts and lists, with `fn` on each leaf.

    A list that holds only integers is copied as it is.
    """
    if type(data) in _SCALARS:
        return fn(data)
    if _is_indices(data):
        return data.copy()
    data = data.stored() if isinstance(data, PlanPart) else data
    if isinstance(data, Mapping):
        return {key: map_leaves(value, fn) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [map_leaves(value, fn) for value in data]
    return fn(data)


def _plain_leaf(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, PurePath):
        return str(value)
    for base in (int, float, str):  # such as NumPy's float64, or an enum of strings
        if isinstance(value, base):
            return getattr(value, "value", None) or base(value)
    if getattr(value, "ndim", None) == 0:
        return value.item()
    raise TypeError(f"a {type(value).__name__} is not plain data")


def plain(data: Any) -> Any:
    """`data` as dicts, lists, numbers, strings and None. Raises TypeError for anything else."""
    return map_leaves(data, _plain_leaf)


def _non_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def strict(data: Any) -> Any:
    """Plain data that strict JSON can hold: infinities and NaN become "inf" and "nan"."""
    if type(data) in _SCALARS and not _non_finite(data):
        return data
    if _is_indices(data):
        return data.copy()
    data = data.stored() if isinstance(data, PlanPart) else data
    if isinstance(data, Mapping):
        return {str(key): strict(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [strict(value) for value in data]
    value = _plain_leaf(data)
    return str(value) if _non_finite(value) else value


def encoded(plan: Any) -> Any:
    """A plan as strict JSON from which `decoded` gets its floats back."""
    return strict(map_leaves(plan, lambda v: {_FLOAT: str(v)} if _non_finite(v) else v))


def decoded(data: Any) -> Any:
    if isinstance(data, dict):
        if data.keys() == {_FLOAT}:
            return float(data[_FLOAT])
        return {key: decoded(value) for key, value in data.items()}
    if _is_indices(data):
        return data.copy()
    return [decoded(value) for value in data] if isinstance(data, list) else data


def escaped(data: Any) -> Any:
    """Resolved data, guarded so that OmegaConf does not resolve a literal `${` in it again."""

    def escape(value: Any) -> Any:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return map_leaves(data, escape)
