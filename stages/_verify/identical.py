"""Layers whose units all have the same weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from trainprep.core._layers.fans import Layout
from trainprep.core._shards import is_dtensor
from trainprep.core._walk import Node
from trainprep.stages._verify.findings import USELESS, Fault
from trainprep.stages._verify.matrices import Matrix, at_tensor
from trainprep.stages._verify.shards import joined, values_at
from trainprep.stages._verify.statistics import numbers
from trainprep.stages._verify.survey import Survey

#: Views a weight with its units first.
_View = Callable[[Tensor], Tensor]
# So many values of a sharded weight's first and last unit tell whether it is worth gathering.
_GLIMPSE = 256


def check(survey: Survey, matrices: list[Matrix]) -> Iterator[Fault]:
    rows: dict[Node, tuple[Node, float, _View]] = {
        m.tensor: (m.layer, m.rms, partial(_units, m.layout, axis))
        for m in matrices
        if (axis := m.layout.unit_axis) is not None
    }
    for node, seen in survey.weights.items():
        if isinstance(node.parent, nn.Embedding) and node.name == "weight" and seen.rms > 0:
            if seen.mean == 1 and _is_factor(survey, node):  # a conditional norm's scales
                continue
            rows[node] = node.links[0][0], seen.rms, partial(_entries, node.parent.padding_idx)
    for node in _suspects({node: row[2] for node, row in rows.items() if node.value.requires_grad}):
        layer, rms, view = rows[node]
        use = survey.use_of(node)
        # Zeros at the end of a branch or of the model part at once: each unit has its own gradient.
        # A condition's path, as adaLN's, is such a branch to the other inputs.
        in_branch = use not in survey.main or any(
            use not in path for path in survey.flow.main_paths
        )
        if rms == 0 and (in_branch or survey.is_last(use)):
            continue
        units = view(joined(node.value.detach()))
        if bool((units == units[:1]).all()):
            text = f"makes all {len(units):,} units identical, so they compute one feature"
            cause = "a constant initialisation; use a random scheme"
            fault = at_tensor(survey, "identical", node, layer, text, cause, 1, len(units))
            yield replace(fault, harm=USELESS)


def _units(layout: Layout, axis: int, weight: Tensor) -> Tensor:
    return layout.arranged(weight).movedim(axis, 0)


def _entries(padding: int | None, table: Tensor) -> Tensor:
    return table if padding is None else max(table[:padding], table[padding + 1 :], key=len)


def _suspects(views: dict[Node, _View]) -> list[Node]:
    """The weights whose first and last units look alike."""
    alike, places = {}, {}
    for node, view in views.items():
        is_shard = is_dtensor(node.value)
        units = view(torch.empty(node.value.shape, device="meta") if is_shard else node.value.data)
        if len(units) > 1 and is_shard:
            places[node] = node.value, torch.cat([_places(units[0]), _places(units[-1])])
        elif len(units) > 1:
            alike[node] = (units[0] == units[-1]).all()
    for node, values in zip(places, values_at(list(places.values())), strict=True):
        alike[node] = torch.eq(*values.chunk(2)).all()
    found = dict(zip(alike, numbers(list(alike.values())), strict=True))
    return [node for node in views if found.get(node)]


def _places(view: Tensor) -> Tensor:
    """Where a view's first values lie in the contiguous tensor that it is a view of."""
    rest = torch.arange(min(view.numel(), _GLIMPSE), device="cpu")
    places = torch.full_like(rest, int(view.storage_offset()))
    for size, stride in zip(view.shape, view.stride(), strict=True):
        places, rest = places + rest % size * stride, rest // size
    return places


def _is_factor(survey: Survey, table: Node) -> bool:
    """Whether the rows that are looked up multiply the signal."""
    uses = survey.flow.uses.get(id(table.value), [])
    rows = set(uses)
    for value in survey.flow.values:
        if len(value.parents) == 1 and value.parents[0] in rows and not value.has_weights:
            rows.add(value)
        elif value.product and not rows.isdisjoint(value.parents):
            return True
    return any(use.product for use in uses)
