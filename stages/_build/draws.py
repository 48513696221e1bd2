"""Skipping the constructor's draws where a weights file overwrites them all."""

from torch import nn

from trainprep.core._construct.deferred import Deferred
from trainprep.core._walk import Tree
from trainprep.stages._build.weights import BuildPlan

#: Below this size of the weights, drawing costs less than finding out whether it is needed.
WORTH_SKIPPING = 1 << 24


def are_overwritten(model: nn.Module, deferred: Deferred, plan: BuildPlan) -> bool:
    """Whether no postponed draw will show, so that the model has the plain constructor's bits."""
    tree = Tree(model)
    nodes = (tree.get(change.path) for change in plan.changes if change.resize is None)
    return deferred.draws_only_into(node.value for node in nodes if node is not None)
