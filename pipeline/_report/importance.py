"""What the shrinking stages found each block, unit and weight to be worth, and what they kept."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainprep._report.formats import finite, number
from trainprep._run.manifest import Record

_MOST_BARS, _MOST_UNITS, _MOST_GROUPS = 600, 48, 240
# An axis is logarithmic where the top is so many times the median. It spans 4 decades at most.
_OUTLIER, _DEPTH = 8, 1e-4
#: The least height of a bar, in percent, so that one of no importance still shows its colour.
_STUB = 3


class Item(NamedTuple):
    name: str
    value: float | None
    kept: bool = True


class Bar(NamedTuple):
    title: str
    height: float
    kept: bool


@dataclass
class Figure:
    caption: str
    note: str
    bars: list[Bar]
    #: The labels of the axis' ends.
    top: str
    bottom: str
    is_log: bool = False
    #: What to write below each bar, where there is room.
    ticks: Sequence[str] = ()
    is_wide: bool = True


def figures_of(record: Record) -> list[Figure]:
    draw = {"prune": _blocks, "narrow": _groups, "sparsify": _weights}.get(record.get("kind", ""))
    return list(draw(record)) if draw else []


def _blocks(record: Record) -> Iterator[Figure]:
    stacks: dict[str, list[Item]] = {}
    for block in record.get("details", {}).get("blocks") or ():
        item = Item(block["path"], finite(block.get("influence")), block["kept"])
        stacks.setdefault(item.name.rpartition(".")[0], []).append(item)
    for path, items in stacks.items():
        is_measured = any(item.value is not None for item in items)
        note = f"{sum(item.kept for item in items)} of {len(items)} blocks kept"
        figure = _figure(path, f"{note}; their influence" if is_measured else note, items)
        figure.ticks = [item.name.rpartition(".")[2] for item in items[:48] if len(items) <= 48]
        yield figure


def _groups(record: Record) -> Iterator[Figure]:
    groups = [group for group in record.get("details", {}).get("groups", ()) if group["importance"]]
    for group in groups[:: math.ceil(len(groups) / _MOST_GROUPS) or 1]:
        note = f"{group['units']} {group['before']} → {group['after']}, by {group['by']}"
        figure = _figure(group["path"], note, _units(group))
        figure.is_wide = False
        yield figure


def _units(group: dict[str, Any]) -> list[Item]:
    """A few units in their order. Of many, an even sample from the most important to the least."""
    kept, scores = set(group["kept"]), map(finite, group["importance"])
    items = [Item(f"unit {at}", score, at in kept) for at, score in enumerate(scores)]
    if len(items) <= _MOST_UNITS:
        return items
    items.sort(key=lambda item: -(item.value or 0))
    return [items[at * (len(items) - 1) // (_MOST_UNITS - 1)] for at in range(_MOST_UNITS)]


def _weights(record: Record) -> Iterator[Figure]:
    rules: dict[str, list[dict[str, Any]]] = {}
    for change in record.get("changes", ()):
        rules.setdefault(change["rule"], []).append(change)
    for rule, changes in rules.items():
        scores = [Item(change["path"], finite(change.get("importance"))) for change in changes]
        if any(item.value for item in scores):
            yield _figure(rule, "each weight's mean score", scores)
        shares = [(each["path"], 100 * (1 - each["zeros"] / each["size"])) for each in changes]
        bars = [Bar(f"{path}: {share:.1f}% kept", round(share, 1), True) for path, share in shares]
        yield Figure(rule, "the share of each weight that is kept", _thinned(bars), "100%", "0")


def _thinned(bars: list[Bar]) -> list[Bar]:
    return bars[:: math.ceil(len(bars) / _MOST_BARS)]


def _figure(caption: str, note: str, items: list[Item]) -> Figure:
    values = sorted(item.value for item in items if item.value and item.value > 0)
    top = values[-1] if values else 0.0
    is_log = bool(values) and top > _OUTLIER * values[len(values) // 2]
    bottom = max(values[0], top * _DEPTH) if is_log else 0.0

    def bar(item: Item) -> Bar:
        value = max(item.value or 0.0, bottom)
        if is_log:
            share = math.log(value / bottom) / math.log(top / bottom)
        else:
            share = value / top if top else 1.0
        facts = filter(None, (number(item.value), "" if item.kept else "dropped"))
        title = f"{item.name}: {', '.join(facts) or 'kept'}"
        return Bar(title, round(_STUB + (100 - _STUB) * share, 1), item.kept)

    ends = (number(top), number(bottom)) if values else ("", "")
    return Figure(caption or "the model", note, _thinned(list(map(bar, items))), *ends, is_log)
