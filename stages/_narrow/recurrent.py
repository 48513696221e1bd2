"""The labels of torch's RNN, GRU and LSTM, whose operators differ from device to device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core import FunctionCall, ModuleCall, tensors_in
from trainprep.stages._narrow.labels import Links, Maps, Pin, along, varying

MapsOf = Callable[[Any], Maps]


def is_inside_rnn(call: FunctionCall) -> bool:
    return call.parent is not None and isinstance(call.parent.module, nn.RNNBase)


def floats_in(value: Any) -> list[Tensor]:
    """Without the lengths and the order that a packed sequence also has."""
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def cells_of(rnn: Any) -> Iterator[dict[str, Tensor]]:
    """The tensors of each layer and direction, by names such as `weight_ih`, in `h_n`'s order."""
    names = ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")
    for layer in range(rnn.num_layers):
        for suffix in ("", "_reverse")[: 1 + rnn.bidirectional]:
            found = {name: getattr(rnn, f"{name}_l{layer}{suffix}", None) for name in names}
            yield {name: tensor for name, tensor in found.items() if tensor is not None}


def row_of(maps_of: MapsOf, tensor: Tensor, dim: int) -> Tensor:
    """The labels along one dimension, with zeros if it has none of its own."""
    rows = (labels for labels in maps_of(tensor) if varying(labels) == [dim % tensor.ndim])
    return next(rows, torch.zeros(tensor.shape[dim], dtype=torch.long, device="cpu")).flatten()


def follow_rnn(call: ModuleCall, links: Links, maps_of: MapsOf) -> list[tuple[Tensor, Maps]]:
    """Link the layer's weights. Returns its outputs, each with its maps."""
    rnn: Any = call.module
    signal, *given = floats_in((call.args, call.kwargs))
    fixed = Pin(f"go into {call.path or 'the model'} with an input of their size", None, True)

    def read(weight: Tensor, channels: Tensor) -> None:
        columns = row_of(maps_of, weight, 1)
        links.join(columns, channels)
        links.note("read", columns)
        links.pin([columns[channels == 0]], fixed)

    links.pin((m for m in maps_of(signal) if varying(m) != [signal.ndim - 1]), fixed)
    channels, directions = row_of(maps_of, signal, -1), 1 + rnn.bidirectional
    states, memories = [], []
    for cell in cells_of(rnn):
        read(cell["weight_ih"], channels)
        gates = [row_of(maps_of, t, 0) for name, t in cell.items() if name != "weight_hr"]
        state = memory = links.fold(torch.cat(gates).view(-1, rnn.hidden_size), [0]).flatten()
        made = gates[:2]
        if "weight_hr" in cell:
            read(cell["weight_hr"], memory)
            made.append(state := row_of(maps_of, cell["weight_hr"], 0))
        read(cell["weight_hh"], state)
        if not links.closed:
            links.made += [(labels, links.tree.find(rnn)) for labels in made]
        states.append(state)
        memories.append(memory)
        if len(states) % directions == 0:
            channels = torch.cat(states[-directions:])
    output, *last = floats_in(call.output)
    results: list[tuple[Tensor, Maps]] = [(output, (along(channels, -1, output.ndim),))]
    for index, (tensor, rows) in enumerate(zip(last, (states, memories), strict=False)):
        labels = torch.stack(rows).view(len(rows), *[1] * (tensor.ndim - 2), -1)
        for start in maps_of(given[index]) if index < len(given) else ():
            if start.shape[-1] > 1:
                links.join(start, labels)
            else:
                links.pin([start], fixed)
        results.append((tensor, (labels,)))
    return results
