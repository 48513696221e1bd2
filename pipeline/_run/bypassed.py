"""The modules whose weights a forward uses without calling them. FSDP gathers only at a call."""

from contextlib import suppress

import torch
from torch import nn

from trainprep._protocol import Context
from trainprep._run.network import network_as_forward
from trainprep.core import FunctionCall, Listener, tensors_in, trace
from trainprep.core._errors import RecipeError
from trainprep.core._trace.fake import fake_forward
from trainprep.core._walk import Node, Tree


def bypassed_in(network: nn.Module, context: Context) -> set[str]:
    """Their paths, as far as a forward without values gets. It is empty without a batch."""
    if not context.has_batches:
        return set()
    tree, found = Tree(network), set[str]()
    with suppress(RecipeError), network_as_forward(network):
        batch = context.example(network, "shard.blocks")
        with fake_forward(network) as fake:
            uses = _Uses({id(fake(node.value)): node for node in tree.parameters}, found)
            with torch.no_grad(), context.autocast(), trace(network, uses):
                batch.map(fake).run(network)
    return found


class _Uses(Listener):
    def __init__(self, parameters: dict[int, Node], found: set[str]) -> None:
        self._parameters, self._found = parameters, found

    def leave_operator(self, call: FunctionCall) -> None:
        used = [self._parameters.get(id(each)) for each in tensors_in((call.args, call.kwargs))]
        if not any(used) or not tensors_in(call.output):  # asking for its device is no use
            return
        running, inner = set(), call.parent
        while inner is not None:
            running.add(inner.path)
            inner = inner.parent
        for node in filter(None, used):
            self._found |= {each.path for each in node.ancestors()} - running
