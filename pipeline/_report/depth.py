"""What a verify stage measured, as rows and as charts along the model's depth."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainprep._report.charts import Chart, Spot, log_scale, signed_scale
from trainprep._report.formats import finite, number
from trainprep._run.manifest import Record

MAX_ROWS = 3000
_HISTOGRAMS = 12


@dataclass
class Row:
    """One call of a layer, or one parameter's gradient."""

    anchor: str
    name: str
    data: dict[str, Any]
    findings: list[dict[str, Any]] = field(default_factory=list)
    #: The rules that touched it, as `stage.rule`.
    rules: list[str] = field(default_factory=list)

    @property
    def severity(self) -> str:
        severities = {found.get("severity") for found in self.findings}
        return "error" if "error" in severities else "warning" if severities else ""

    def at(self, percentile: str) -> float | None:
        return finite((self.data.get("percentiles") or {}).get(percentile))

    def bound(self, name: str) -> float | None:
        return finite((self.data.get("bounds") or {}).get(name))


def _values(rows: Iterable[Row], *keys: str) -> list[float]:
    return [v for row in rows for key in keys if (v := finite(row.data.get(key))) is not None]


def _bounds(rows: Iterable[Row], *names: str) -> list[float]:
    return [v for row in rows for name in names if (v := row.bound(name)) is not None]


def _at_most(rows: list[Row], count: int) -> list[Row]:
    """Rows with findings first, then an even sample of the others; all in their order."""
    if len(rows) <= count:
        return rows
    chosen = sorted((r for r in rows if r.findings), key=lambda r: r.severity)[: count // 2]
    rest, room = [row for row in rows if not row.findings] or rows, count - len(chosen)
    chosen += [rest[index * (len(rest) - 1) // (room - 1)] for index in range(room)]
    anchors = {row.anchor for row in chosen}
    return [row for row in rows if row.anchor in anchors]


class Depth:
    """One verify record. `touched` gives the rules by the path of a layer or tensor."""

    def __init__(self, record: Record, prefix: str, touched: dict[str, list[str]]) -> None:
        self.name, details = record["name"], record.get("details", {})
        repeated = {layer["path"] for layer in details.get("layers", []) if _is_repeat(layer)}
        self.layers = [
            Row(f"{prefix}l{index}", _layer_name(layer, repeated), layer)
            for index, layer in enumerate(details.get("layers", []))
        ]
        self.gradients = [
            Row(f"{prefix}g{index}", entry["path"], entry)
            for index, entry in enumerate(details.get("gradients", []))
        ]
        self._by_path: dict[str, list[Row]] = defaultdict(list)
        for row in (*self.layers, *self.gradients):
            self._by_path[row.data["path"]].append(row)
            row.rules = [] if "function" in row.data else touched.get(row.data["path"], [])
        for row in self.gradients:
            self._by_path[f"{row.data['path'].rpartition('.')[0]}.*"].append(row)
        for found in record.get("findings", []):
            for row in self.rows_of(found):
                row.findings.append(found)

    def rows_of(self, found: dict[str, Any]) -> list[Row]:
        """The layer's call that a finding is about, and for a gradient's finding its tensors."""
        path = found.get("path") or ""
        rows = [
            row
            for row in self._by_path.get(path, [])
            if row.data.get("function") == found.get("function")
            and found.get("call") in (None, row.data.get("call"))
        ][:1]
        if "grad" in str(found.get("check")):
            named = self._by_path.get(found.get("tensor") or "")
            rows += (named or self._by_path.get(f"{path}.*", []))[:1]
        return rows

    @cached_property
    def listed_layers(self) -> list[Row]:
        return _at_most(self.layers, MAX_ROWS)

    @cached_property
    def listed_gradients(self) -> list[Row]:
        return _at_most(self.gradients, MAX_ROWS)

    @cached_property
    def listed(self) -> set[str]:
        return {row.anchor for row in (*self.listed_layers, *self.listed_gradients)}

    @property
    def histograms(self) -> list[Row]:
        rows = [row for row in self.layers if row.data.get("histogram")]
        main = [row for row in rows if row.findings or row.data.get("main")]
        return _at_most(main if len(main) >= _HISTOGRAMS else rows, _HISTOGRAMS)

    @property
    def ranges(self) -> Chart:
        rows = self.layers
        scale = signed_scale(_values(rows, "min", "max") + _bounds(rows, "min", "max"))
        chart = Chart("Smallest and largest output of each layer", _paths(rows), scale, 220)
        for column, group in self._columns(chart, rows, _describe_layer):
            if values := _values(group, "min", "max"):
                chart.bar(f"bar {_worst(group).severity}", column, min(values), max(values))
            if bulk := [v for row in group for at in ("1", "99") if (v := row.at(at)) is not None]:
                chart.bar(f"bulk {_worst(group).severity}", column, min(bulk), max(bulk))
            if any(row.data.get("non_finite") for row in group):
                chart.dots("dot error", column, [float("inf")])
            for limit in {
                v for row in group for v in map(finite, row.data.get("range") or ()) if v
            }:
                chart.level("own", column, limit)
            for limit in set(_bounds(group, "min", "max")):
                chart.level("bound", column, limit)
        return chart

    @property
    def spreads(self) -> Chart:
        rows = self.layers
        scale = log_scale(_values(rows, "std") + _bounds(rows, "min_std", "max_std"))
        chart = Chart("Standard deviation of each layer's output", _paths(rows), scale, 170)
        for column, group in self._columns(chart, rows, _describe_layer):
            main = _values((row for row in group if row.data.get("main")), "std")
            if any(main):
                chart.line_to("line", column, statistics.median(main))
            chart.dots(
                "dot side", column, _values((r for r in group if not r.data.get("main")), "std")
            )
            chart.dots("dot", column, main)
            for limit in set(_bounds(group, "min_std", "max_std")):
                chart.level("bound", column, limit)
        return chart

    @property
    def sizes(self) -> Chart:
        rows = self.gradients
        scale = log_scale(_values(rows, "size"))
        chart = Chart("Norm of each parameter's gradient", _paths(rows), scale, 170)
        for column, group in self._columns(chart, rows, _describe_gradient):
            sizes = [row.data.get("size") for row in group]
            chart.dots("dot", column, [size for size in _values(group, "size") if size > 0])
            chart.dots("dot side", column, [0.0] if not all(sizes) else [])
            broken = any(isinstance(size, str) for size in sizes)
            chart.dots("dot error", column, [float("inf")] if broken else [])
        return chart

    def _columns(
        self, chart: Chart, rows: list[Row], describe: Callable[[Row], str]
    ) -> Iterable[tuple[int, list[Row]]]:
        """Each column's rows. On the way, the chart gets its flags and its hover texts."""
        for column, span in enumerate(chart.columns):
            group = rows[span.start : span.stop]
            row = _worst(group)
            anchor = row.anchor if row.anchor in self.listed else ""
            others = f"\none of {len(group)} in this column" if len(group) > 1 else ""
            chart.hovers.append(Spot(chart.x(column), describe(row) + others, anchor))
            if row.findings:
                title = f"{row.name}: {row.findings[0].get('message')}"
                chart.flags.append(Spot(chart.x(column), title, anchor, row.severity))
            yield column, group


def _worst(rows: Sequence[Row]) -> Row:
    def weight(row: Row) -> tuple[bool, bool, float]:
        peak = max(map(abs, _values([row], "min", "max", "size")), default=0)
        return row.severity == "error", bool(row.findings), peak

    return max(rows, key=weight)


def _paths(rows: list[Row]) -> list[str]:
    return [row.data["path"] for row in rows]


def _is_repeat(layer: dict[str, Any]) -> bool:
    return bool(layer.get("call")) and "function" not in layer


def _layer_name(layer: dict[str, Any], repeated: set[str]) -> str:
    path = layer["path"] or "(the model)"
    if "function" in layer:
        return f"{layer['function']}() in {path}"
    return f"{path}:{layer.get('call')}" if layer["path"] in repeated else path


def _describe_layer(row: Row) -> str:
    low, high, std = (number(row.data.get(key)) for key in ("min", "max", "std"))
    bulk = (
        "" if row.at("1") is None else f"\n98% in {number(row.at('1'))} to {number(row.at('99'))}"
    )
    return f"{row.name} ({row.data.get('class')})\n{low} to {high}, std {std}{bulk}"


def _describe_gradient(row: Row) -> str:
    return f"{row.name}\n{number(row.data.get('size')) or 'no gradient'}"
