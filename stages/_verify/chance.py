"""Layers that one batch leaves out and another will reach: experts, and those under LayerDrop."""

from torch import nn

from trainprep.core._trace.sharded import own_class
from trainprep.core._walk import Node
from trainprep.stages._verify.survey import Survey


def is_left_out_by_chance(survey: Survey, node: Node) -> bool:
    """Whether the first batch happened to skip a layer that holds this layer or tensor."""
    for each in (node, *node.ancestors()):
        if calls := survey.calls_of.get(each):
            return all(call.key not in survey.first_calls for call in calls)
        if each.kind == "module" and not _is_list(each) and _is_one_of_a_choice(survey, each):
            return True
    return False


def _is_one_of_a_choice(survey: Survey, layer: Node) -> bool:
    """Whether it is in a list of layers, among which a forward picks by lot or by the data."""
    if (group := layer.owner) is None or not _is_list(group):
        return False
    chooser = next((each for each in group.ancestors() if not _is_list(each)), None)
    if chooser in survey.flow.draws_lots:
        return True
    routes = group in survey.flow.routes or chooser in survey.flow.routes
    members = (each for each in survey.tree.children(group) if each.kind == "module")
    kind = own_class(layer.value)
    alike = (each for each in members if own_class(each.value) is kind)
    return routes and any(each in survey.calls_of for each in alike)


def _is_list(node: Node) -> bool:
    return isinstance(node.value, (nn.ModuleList, nn.ModuleDict))
