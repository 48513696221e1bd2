"""Layers whose units all have the same weights."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from trainprep.core._walk import Node
from trainprep.stages._verify.findings import USELESS, Fault
from trainprep.stages._verify.matrices import Matrix, at_tensor
from trainprep.stages._verify.statistics import numbers
from trainprep.stages._verify.survey import Survey


def check(survey: Survey, matrices: list[Matrix]) -> Iterator[Fault]:
    rows = {
        m.tensor: (m.layer, m.rms, m.layout.arranged(m.tensor.value.detach()).movedim(axis, 0))
        for m in matrices
        if (axis := m.layout.unit_axis) is not None
    }
    for node, seen in survey.weights.items():
        if isinstance(node.parent, nn.Embedding) and node.name == "weight" and seen.rms > 0:
            if seen.mean == 1 and _is_factor(survey, node):  # a conditional norm's scales
                continue
            table = node.value.detach()
            if (padding := node.parent.padding_idx) is not None:
                table = max(table[:padding], table[padding + 1 :], key=len)
            rows[node] = node.links[0][0], seen.rms, table
    rows = {node: row for node, row in rows.items() if node.value.requires_grad and len(row[2]) > 1}
    suspects = numbers([(units[0] == units[-1]).all() for _, _, units in rows.values()])
    for (node, (layer, rms, units)), suspect in zip(rows.items(), suspects, strict=True):
        use = survey.use_of(node)
        # Zeros at the end of a branch or of the model part at once: each unit has its own gradient.
        # A condition's path, as adaLN's, is such a branch to the other inputs.
        in_branch = use not in survey.main or any(
            use not in path for path in survey.flow.main_paths
        )
        harmless = rms == 0 and (in_branch or survey.is_last(use))
        if suspect and not harmless and bool((units == units[:1]).all()):
            text = f"makes all {len(units):,} units identical, so they compute one feature"
            cause = "a constant initialisation; use a random scheme"
            fault = at_tensor(survey, "identical", node, layer, text, cause, 1, len(units))
            yield replace(fault, harm=USELESS)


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
