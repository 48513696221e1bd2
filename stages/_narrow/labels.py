"""Channel labels, and the record of which of them can only go together.

Each index of each axis of the model's tensors has a label, a number from 1. A tensor in the forward
has any number of *maps*: tensors of labels that broadcast to its shape, with 0 for none. A value
goes away if one of its labels does.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from trainprep.core import Node, Tree
from trainprep.core._trace.fake import is_fake

Maps = tuple[Tensor, ...]
Role = Literal["read", "head", "stream", "piece", "aligned"]


class Axis(NamedTuple):
    """One axis of one of the model's tensors. Its labels run from `start`."""

    node: Node
    axis: int
    start: int
    size: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)


#: For an axis of stacked experts, a row for each expert with its indices in a new order.
Orders = dict[Axis, Tensor]


def picked(stack: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Each entry of the stack with its own row of `indices` along `axis`."""
    shape = [1] * stack.ndim
    shape[0], shape[axis] = indices.shape
    sizes = (*stack.shape[:axis], -1, *stack.shape[axis + 1 :])
    return stack.gather(axis, indices.to(stack.device).view(shape).expand(sizes))


class Pin(NamedTuple):
    """Why channels stay whole."""

    #: The end of a sentence that starts with the channels.
    reason: str
    operator: str | None = None
    #: Whether a user would expect it, as of a model's outputs.
    expected: bool = False

    @property
    def symptom(self) -> str:
        """The reason as it is in each of several repeated blocks."""
        return re.sub(r"\.\d+", "", self.reason)


OUTPUT = Pin("are the model's output", expected=True)


def varying(labels: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(labels.shape) if size > 1]


def compact(labels: Tensor) -> Tensor:
    """The same map, with size 1 on each dimension along which it repeats."""
    for dim in varying(labels):
        if labels.stride(dim) == 0:
            labels = labels.narrow(dim, 0, 1)
    for dim in varying(labels):
        first = labels.narrow(dim, 0, 1)
        if torch.equal(first.expand_as(labels), labels):
            labels = first
    return labels.contiguous()


def along(labels: Tensor, dim: int, ndim: int) -> Tensor:
    """A row of labels as a map that varies along `dim`."""
    shape = [1] * ndim
    shape[dim] = -1
    return labels.reshape(shape)


def aligned(labels: Tensor, ndim: int) -> Tensor:
    """With dimensions put in front, as broadcasting does."""
    return labels if labels.ndim == ndim else labels[(None,) * (ndim - labels.ndim)]


def reshaped(labels: Tensor, old: torch.Size, new: torch.Size) -> Tensor:
    """The map after a reshape. Only the dimensions that merge with a labelled one take memory."""
    source: list[int] = []
    target: list[int] = []
    start = end = 0
    while start < len(old) or end < len(new):
        stop, last, have, want = start, end, 1, 1
        while (stop, last) == (start, end) or have != want:
            if stop < len(old) and (have <= want or last == len(new)):
                have, stop = have * old[stop], stop + 1
            else:
                want, last = want * new[last], last + 1
        is_labelled = any(size > 1 for size in labels.shape[start:stop])
        source += old[start:stop] if is_labelled else [1] * (stop - start)
        target += new[end:last] if is_labelled else [1] * (last - end)
        start, end = stop, last
    result = labels.expand(source).reshape(target)
    return result if len(varying(result)) <= 1 else compact(result)


class Links:
    """What forwards showed of the labels. Once it is `closed`, it only computes maps."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.closed, self.count = tree, False, 1
        self.axes: dict[Node, list[Axis]] = {}
        self.edges: list[Tensor] = []
        self.pins: list[tuple[Tensor, Pin]] = []
        self.roles: dict[Role, list[Tensor]] = defaultdict(list)
        #: The labels of each weight's outputs, with the layer that was running.
        self.made: list[tuple[Tensor, Node | None]] = []
        #: The labels of heads, each with a width. The last, from the values, is that of a head.
        self.head_widths: list[tuple[Tensor, int]] = []
        #: The maps that each module's own code had in hand.
        self.seen: dict[Node, dict[int, Tensor]] = defaultdict(dict)
        #: The tensors that an operator took, and the modules that ran.
        self.used: set[Node] = set()
        twins: dict[object, list[Axis]] = {}
        keys = {node: memory_key(node.value) for node in filter(_can_shrink, tree.tensors)}
        # Of labels that meet, the highest goes on. That must be a weight's, not its mask's.
        for node in sorted(keys, key=lambda node: (node.kind == "parameter", node.value.numel())):
            if keys[node] not in twins:
                twins[keys[node]] = list(self._new_axes(node))
        for node, key in keys.items():
            self.axes[node] = [axis._replace(node=node) for axis in twins[key]]

    def _new_axes(self, node: Node) -> Iterable[Axis]:
        for axis, size in enumerate(node.value.shape):
            if size > 1:
                yield Axis(node, axis, self.count, size)
                self.count += size

    def own_maps(self, node: Node) -> Maps:
        rows = ((torch.arange(a.start, a.span.stop, device="cpu"), a.axis) for a in self.axes[node])
        return tuple(along(row, axis, node.value.ndim) for row, axis in rows)

    def join(self, one: Tensor, other: Tensor) -> Tensor:
        """Labels that meet go together. Returns a map that stands for both."""
        if one is other:
            return one
        if not self.closed:
            self.edges.append(torch.stack(torch.broadcast_tensors(one, other)).view(2, -1))
        return torch.maximum(one, other)

    def fold(self, labels: Tensor, dims: Iterable[int]) -> Tensor:
        """All labels along `dims` go together, as those of one head do."""
        dims = [dim for dim in dims if labels.shape[dim] > 1]
        if not dims:
            return labels
        top = labels.amax(dims, keepdim=True)
        if not self.closed:
            self.join(labels, top)
        return top

    def pin(self, maps: Iterable[Tensor], pin: Pin) -> None:
        if not self.closed:
            self.pins += [(labels, pin) for labels in maps]

    def note(self, role: Role, labels: Tensor) -> None:
        if not self.closed:
            self.roles[role].append(labels)

    def classes(self) -> Tensor:
        """For each label, the lowest of those that it goes with."""
        root = torch.arange(self.count, device="cpu")
        edges = torch.cat([root.new_zeros(2, 0), *self.edges], 1)
        one, other = edges[:, (edges[0] > 0) & (edges[1] > 0)]
        while (apart := one != other).any():
            one, other = one[apart], other[apart]
            root.scatter_reduce_(0, torch.maximum(one, other), torch.minimum(one, other), "amin")
            while not torch.equal(higher := root[root], root):
                root = higher
            one, other = root[one], root[other]
        return root


def _can_shrink(node: Node) -> bool:
    tensor = node.value
    if node.dropped or nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return False
    is_plain = type(tensor) in (Tensor, nn.Parameter) or is_fake(tensor)
    return is_plain and tensor.layout == torch.strided and tensor.is_floating_point()


def memory_key(tensor: Tensor) -> object:
    """The same for two tensors that are tied through their `.data`."""
    if is_fake(tensor) or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
