"""Reporting the loaded values that a stage dropped or overwrote."""

from contextlib import suppress
from typing import NamedTuple

from torch import nn

from trainprep._protocol import Finding, Stage, finding
from trainprep.core._errors import RecipeError, counted, listing
from trainprep.core._trace.order import order_of
from trainprep.core._walk import Node, Tree


class Loss(NamedTuple):
    """Loaded values of one tensor that the model no longer has."""

    #: The tensor, as the model had it before the stage.
    node: Node
    values: int
    #: Whether they left the model. If not, others were written over them.
    dropped: bool


def size_of(node: Node) -> int:
    return 0 if nn.parameter.is_lazy(node.value) else int(node.value.numel())


def totals(losses: list[Loss]) -> dict[str, int]:
    """A record's `lost`."""
    dropped = sum(loss.values for loss in losses if loss.dropped)
    return {"dropped": dropped, "overwritten": sum(loss.values for loss in losses) - dropped}


def lost_weights(stage: Stage, before: Tree, losses: list[Loss]) -> list[Finding]:
    """A warning, unless the stage is meant to discard them or they are an old classifier's."""
    if stage.discards_loaded or not any(map(_is_weight, losses)):
        return []
    last = _last_layers(stage, before, losses)
    inner = [loss for loss in losses if loss.node.owner not in last]
    return [_warning(stage, inner)] if any(map(_is_weight, inner)) else []


def _is_weight(loss: Loss) -> bool:
    """Unlike running statistics, which training soon makes again."""
    return loss.node.kind == "parameter" or loss.node.name == "weight"


def _last_layers(stage: Stage, before: Tree, losses: list[Loss]) -> set[Node | None]:
    """The layers whose output goes into no other with parameters, or else the last registered."""
    model, context = before.root.value, stage.context
    layers = {loss.node.owner for loss in losses if loss.node.owner is not None}
    order, after = None, Tree(model)
    # A block may have taken a layer's place, or a layer that of a block.
    places = {layer: after.get(layer.path) for layer in layers}
    if context.has_batches and not context.weightless:
        holders = [*places.values(), *(node.owner for node in after.parameters)]
        paths = [node.path for node in holders if node is not None]
        with suppress(RecipeError):
            order = order_of(model, context.example(model, stage.key), paths)
    last = {node.owner for node in before.parameters[-1:]}
    for layer, place in places.items():
        if order is not None and place is not None and place.path in order.ran:
            last.discard(layer)
            if place.path not in order.hidden and not _holds_layers(before, layer):
                last.add(layer)
    return last


def _holds_layers(tree: Tree, layer: Node) -> bool:
    return any(child.kind == "module" for child in tree.children(layer))


def _warning(stage: Stage, losses: list[Loss]) -> Finding:
    verbs = dict.fromkeys("drops" if loss.dropped else "overwrites" for loss in losses)
    count, paths = sum(loss.values for loss in losses), [loss.node.path for loss in losses]
    message = (
        f"the stage {' and '.join(verbs)} {counted(count, 'loaded value')}: {listing(paths, 3)}. "
        f"{stage.keeping_loaded}"
    )
    return finding("lost_weights", "warning", paths[0], message, values=count, paths=paths)
