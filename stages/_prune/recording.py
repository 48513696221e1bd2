"""What one forward of the original model showed."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import nn

from trainprep.core import Batch, Node, Tree, tensors_in
from trainprep.core._cut.arguments import positional_names
from trainprep.stages._prune.calls import Key, RecordedCall


def union(sets: Iterable[int]) -> int:
    """The union of sets of bits."""
    return reduce(operator.or_, sets, 0)


def named_inputs(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The arguments that hold tensors, by name."""
    names = positional_names(model.forward, len(batch.args))
    named = {**dict(zip(names, batch.args, strict=True)), **batch.kwargs}
    return {name: value for name, value in named.items() if tensors_in(value)}


def size_of(tensor: torch.Tensor) -> list[int]:
    """A tensor's shape as a plan stores it. A lazy tensor counts as empty."""
    return [0] if nn.parameter.is_lazy(tensor) else list(tensor.shape)


def droppable(node: Node) -> bool:
    """Whether a placeholder can take this tensor's place."""
    scripted = isinstance(node.parent, torch.jit.ScriptModule)
    return node.kind != "tensor" and "." not in node.name and not scripted


class Sources:
    """A bit for everything that values can come from: tensors, inputs and feeds.

    The bits above these stand for module calls, and each recording numbers its own.
    """

    def __init__(self, tree: Tree, inputs: Iterable[str], feeds: Iterable[Key] = ()) -> None:
        self.count = 0
        self.tensors = self._numbered(node.path for node in tree.tensors if not node.dropped)
        self.inputs = self._numbered(inputs)
        self.feeds = self._numbered(sorted(feeds))
        self.all = (1 << self.count) - 1
        self.any_input, self.any_feed = sum(self.inputs.values()), sum(self.feeds.values())

    def _numbered(self, names: Iterable[Any]) -> dict[Any, int]:
        bits = {name: 1 << place for place, name in enumerate(names, self.count)}
        self.count += len(bits)
        return bits

    def paths(self, bits: int) -> list[str]:
        """The paths of the model's tensors among `bits`."""
        return [path for path, bit in self.tensors.items() if bit & bits]

    def bit_of(self, call: RecordedCall) -> int:
        return 1 << self.count + call.index

    def within(self, call: RecordedCall) -> int:
        """The bits of `call` and of every call inside it."""
        return (1 << self.count + max(call.end, call.index + 1)) - self.bit_of(call)


@dataclass(frozen=True)
class Request:
    """The cut that is wanted, whose feeds are in `sources`. No fetch means the model's output."""

    sources: Sources
    fetches: frozenset[Key] = frozenset()
    #: The paths of the modules that must go on running.
    keep: frozenset[str] = frozenset()
    drop_unseen: bool = False


@dataclass
class Use:
    """All calls of one operator within one module call. Its `op` is a string for a Python read."""

    op: Any
    call: RecordedCall
    #: The number of fetched and kept calls that had returned by then.
    time: int
    #: One call's arguments, to try the operator without values; None if it is known to need them.
    example: Any
    bits: int = 0

    def __str__(self) -> str:
        what = "item() or a branch" if "_local_scalar_dense" in str(self.op) else self.op
        return f"{what} in {self.call}"


@dataclass
class Recording:
    training: bool
    seed: int
    #: False if the forward needs the tensors that autograd saves.
    graph_only: bool
    calls: list[RecordedCall] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    #: (time, sources written to) -> where the written values came from.
    writes: dict[tuple[int, int], int] = field(default_factory=dict)
    #: (time, bits, count) for each operation that has FLOPs.
    flops: list[tuple[int, int, int]] = field(default_factory=list)
    #: The sources that any operator read.
    touched: int = 0
    #: What the fetched values came from, and what the fed ones would have come from.
    wanted: int = 0
    replaced: int = 0
    #: The calls that the cut must wait for, in the order in which they returned.
    awaited: list[RecordedCall] = field(default_factory=list)
    #: The time of the last operation that the cut model runs.
    stop: int = 0
    #: Copies of the fetched values (None holds the model's own output), and of the fed ones.
    fetched: dict[Key | None, Any] = field(default_factory=dict)
    fed: dict[Key, Any] = field(default_factory=dict)
    #: (call, bits) where a value that came from the inputs alone met one that came from a feed.
    joins: list[tuple[RecordedCall, int]] = field(default_factory=list)
    #: The paths of the parameters that a backward from the fetched values reaches.
    differentiated: set[str] = field(default_factory=set)
    #: The paths of the modules whose `parameters()` the forward asked for.
    listed: set[str] = field(default_factory=set)
    #: By path, the shapes of the model's tensors, also of lazy ones.
    shapes: dict[str, list[int]] = field(default_factory=dict)

    @property
    def mode(self) -> str:
        return "train" if self.training else "eval"

    @property
    def total_flops(self) -> int:
        return sum(count for _, _, count in self.flops)
