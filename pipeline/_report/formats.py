"""A manifest's values, as the pages and the terminal show them."""

import math
import re
from collections.abc import Iterable
from typing import Any

from trainprep.core import _errors

_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")


def finite(value: Any) -> float | None:
    """The number, or None for anything that cannot be drawn, such as null and "nan"."""
    return float(value) if type(value) in (int, float) and math.isfinite(value) else None


def number(value: Any, absent: str = "") -> str:
    """A number to four digits. Anything else, such as "nan", stays as it is."""
    if value is None:
        return absent
    return _errors.number(value, 4) if type(value) in (int, float) else str(value)


def share(value: Any) -> str:
    value = finite(value)
    return "" if not value else "<1%" if value < 0.005 else f"{value:.0%}"


def text(value: Any, limit: int = 300) -> str:
    """Any plain value on one line, as a recipe would write it."""
    if isinstance(value, dict):
        written = "{" + ", ".join(f"{key}: {text(item)}" for key, item in value.items()) + "}"
    elif isinstance(value, list):
        written = "[" + ", ".join(map(text, value[:limit])) + "]"
    elif value is None or isinstance(value, bool):
        written = "null" if value is None else str(value).lower()
    else:
        written = str(value) if type(value) is int else number(value)
    return written if len(written) <= limit else written[: limit - 1] + "…"


def folded(paths: Iterable[str]) -> list[tuple[str, int]]:
    """Paths that differ only in their indices, as one pattern with their count."""
    groups: dict[str, list[str]] = {}
    for path in dict.fromkeys(paths):
        groups.setdefault(_INDEX.sub("*", path), []).append(path)
    return [(_pattern(group), len(group)) for group in groups.values()]


def _pattern(paths: list[str]) -> str:
    columns = zip(*(_INDEX.findall(path) for path in paths), strict=False)
    spans = iter(map(_span, columns))
    return _INDEX.sub(lambda match: next(spans, match[0]), paths[0])


def _span(indices: tuple[str, ...]) -> str:
    ordered = sorted(set(indices), key=lambda index: (len(index), index))
    if len(ordered) == 1:
        return ordered[0]
    numbers = [int(index[-18:]) for index in ordered]
    if len(ordered) > 2 and numbers[-1] - numbers[0] == len(ordered) - 1:
        return f"{{{ordered[0]}..{ordered[-1]}}}"
    shown = ordered if len(ordered) <= 4 else [*ordered[:2], "…", ordered[-1]]
    return "{" + ",".join(shown) + "}"
