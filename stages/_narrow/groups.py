"""From linked labels to groups: units that the same layers make and read, of which any can go."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from trainprep._compat.torch import ConvBase
from trainprep.core import Node
from trainprep.stages._narrow.labels import Axis, Links, Pin

Kind = Literal["inner", "heads", "stream"]


@dataclass(eq=False)
class Group:
    #: The path of the first layer that makes its channels.
    path: str
    kind: Kind
    #: The class of each unit, in rows that must stay equally long, as the halves of a `chunk`.
    units: Tensor
    #: The axes that shrink with it, each with the number of its indices that one unit has.
    axes: dict[Axis, int]
    made: set[Axis]
    read: set[Axis]
    #: The layers that make its channels.
    layers: set[Node]
    #: How many channels go with one unit of each row, and what `keep` counts them as.
    channels: int
    counted: int
    pin: Pin | None
    #: What a kernel needs the channels to be a multiple of.
    multiple: int = 1
    #: The modules whose own code handles its channels.
    seen: set[Node] = field(default_factory=set)

    @property
    def size(self) -> int:
        return self.units.shape[1]


class Coupling:
    """The groups of a model, in the order of its forward."""

    def __init__(self, links: Links) -> None:
        links.closed = True
        self.links, self.root = links, links.classes()
        self._by_start: dict[int, list[Axis]] = defaultdict(list)
        for axis in (axis for own in links.axes.values() for axis in own):
            self._by_start[axis.start].append(axis)
        self._starts = torch.tensor([0, *sorted(self._by_start)], device="cpu")
        self._pins = self._first_pins()
        self._is_read = self._flags(links.roles["read"])
        self._is_made = self._flags(labels for labels, _ in links.made)
        self._kinds = {
            role: self._classes(links.roles[role]) for role in ("head", "stream", "aligned")
        }
        self._head_width = torch.ones_like(self.root)
        for labels, width in links.head_widths:
            self._head_width[self.root[labels.flatten()]] = width
        self.groups = self._groups()
        self._note_seen()
        self._pin_near_unused()

    def gone(self, classes: Iterable[Tensor]) -> Tensor:
        """For each label, whether it goes with these classes."""
        return self._flags(classes)[self.root]

    def _flags(self, maps: Iterable[Tensor]) -> Tensor:
        flags = torch.zeros_like(self.root, dtype=torch.bool)
        flags[torch.cat([self.root[:0], *(labels.flatten() for labels in maps)])] = True
        flags[0] = False
        return flags

    def _classes(self, maps: Iterable[Tensor]) -> Tensor:
        return self._flags([self.root[self._flags(maps)]])

    def _first_pins(self) -> Tensor:
        """For each class, the index of the pin that best explains it, or -1."""
        first, pins = torch.full_like(self.root, -1), self.links.pins
        # Later entries win. The forward's outputs have no operator, and say the most.
        order = sorted(range(len(pins)), key=lambda at: (pins[at][1].operator is None, -at))
        for at in order:
            first[self.root[pins[at][0].flatten()]] = at
        return first

    def _signatures(self) -> Tensor:
        """For each class, a hash of the axes and the pieces in which it has labels."""
        axes = [axis for own in self.links.axes.values() for axis in own]
        pieces = self.links.roles["piece"]
        generator = torch.Generator().manual_seed(0)
        count = len(axes) + len(pieces)
        hashes = torch.randint(1 << 40, (count,), generator=generator, device="cpu")
        own = torch.zeros_like(self.root)
        for axis, value in zip(axes, hashes.tolist(), strict=False):
            own[axis.span] = value
        for labels, value in zip(pieces, hashes[len(axes) :].tolist(), strict=True):
            own[labels.flatten()] += value
        return (self._pins >= 0).long().index_add_(0, self.root, own)

    def _groups(self) -> list[Group]:
        classes = self._classes([self._is_made.nonzero()]).nonzero()[:, 0]
        signatures, order = self._signatures()[classes].sort(stable=True)
        rows = classes[order].split(signatures.unique_consecutive(return_counts=True)[1].tolist())
        members = self._members([int(row[0]) for row in rows])
        makers = self._makers()
        self._places = {axis: place for place, axis in enumerate(makers)}
        alike: dict[object, list[Group]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: int(row[0])):
            if (group := self._group(row, members[int(row[0])], makers)) is not None:
                alike[frozenset(group.layers), group.kind, group.size, group.pin].append(group)
        groups = map(_stacked, alike.values())
        return sorted(groups, key=lambda group: min(self._places[axis] for axis in group.made))

    def _axes_at(self, labels: Tensor) -> list[list[Axis]]:
        """The axis of each label; several where tensors share their memory."""
        starts = self._starts[torch.bucketize(labels, self._starts, right=True) - 1]
        return [self._by_start[start] for start in starts.tolist()]

    def _members(self, classes: list[int]) -> dict[int, Counter[Axis]]:
        labels = self.gone([torch.tensor(classes, dtype=torch.long, device="cpu")]).nonzero()[:, 0]
        members: dict[int, Counter[Axis]] = defaultdict(Counter)
        for root, axes in zip(self.root[labels].tolist(), self._axes_at(labels), strict=True):
            members[root].update(axes)
        return members

    def _makers(self) -> dict[Axis, list[Node]]:
        """The parameters' output axes, each with its layers. Of tied ones, only that which ran."""
        makers: dict[Axis, list[Node]] = {}
        for labels, running in self.links.made:
            ends = torch.stack(labels.flatten().aminmax())
            for axis in (axis for axes in self._axes_at(ends) for axis in axes):
                if axis.node.kind == "parameter":
                    owners = [owner for owner, _ in axis.node.links]
                    found = [running] if running is not None and running in owners else owners
                    makers.setdefault(axis, []).extend(found)
        return makers

    def _group(
        self, row: Tensor, axes: Counter[Axis], makers: dict[Axis, list[Node]]
    ) -> Group | None:
        unit = int(row[0])
        made = [axis for axis in axes if axis in makers]
        if not made:
            return None
        read = {axis for axis in axes if self._is_read[axis.span].any()}
        is_sum = self._kinds["stream"][unit] and (len(made) > 1 or self._pins[unit] >= 0)
        kind: Kind = "stream" if is_sum else "inner"
        channels = counted = min(axes[axis] for axis in (*made, *read))
        if self._kinds["head"][unit]:
            kind, channels = "heads", max((axes[axis] for axis in read), default=channels)
            counted = max(channels // int(self._head_width[unit]), 1)
        pin = self.links.pins[at][1] if (at := int(self._pins[unit])) >= 0 else None
        holders = (owner for axis in axes for owner, _ in axis.node.links)
        scripted = next((n for n in holders if isinstance(n.value, torch.jit.ScriptModule)), None)
        if pin is None and scripted is not None:
            pin = Pin(
                f"pass through {scripted.path}, a TorchScript layer whose sizes are compiled in. "
                "Narrow the model before you script or trace a part of it"
            )
        if pin is None and not read:
            pin = Pin("go into no layer with weights", expected=True)
        if pin is None and len(row) == 1:
            pin = Pin("can only go all together", expected=True)
        # The product of stacked experts takes only rows of a multiple of 16 bytes.
        multiple = 16 // made[0].node.value.element_size() if self._kinds["aligned"][unit] else 1
        layers = {layer for axis in made for layer in makers[axis]}
        path = makers[min(made, key=self._places.__getitem__)][0].path
        return Group(
            path,
            kind,
            row[None],
            dict(axes),
            set(made),
            read,
            layers,
            channels,
            counted,
            pin,
            multiple,
        )

    def _note_seen(self) -> None:
        number = torch.full_like(self.root, -1)
        for at, group in enumerate(self.groups):
            number[group.units] = at
            group.seen |= {owner for axis in group.axes for owner, _ in axis.node.links}
        number = number[self.root]
        found: dict[int, list[int]] = {}
        for module, maps in self.links.seen.items():
            for key, labels in maps.items():
                if key not in found:
                    found[key] = [at for at in number[labels].unique().tolist() if at >= 0]
                for at in found[key]:
                    self.groups[at].seen.add(module)

    def _pin_near_unused(self) -> None:
        """No forward shows what a layer that did not run would read, so none can prove it right."""
        used = self.links.used
        unused: dict[Node | None, list[Node]] = defaultdict(list)
        for node in self.links.axes:
            if node not in used and node.kind != "tensor":
                for owner, _ in node.links:
                    caller = next((n for n in (owner, *owner.ancestors()) if n in used), None)
                    unused[caller].append(node)
        for group in self.groups:
            near = (node for module in unused if module in group.seen for node in unused[module])
            if group.pin is None and (found := next((n for n in near if _fits(n, group)), None)):
                reason = f"may go into {found.path}, which the example batch does not use"
                group.pin = Pin(reason)


def _fits(node: Node, group: Group) -> bool:
    sizes = {axis.size for axis in group.axes} | {group.size * group.counted}
    if isinstance(node.parent, (nn.Linear, ConvBase)) and node.value.ndim > 1:
        sizes |= {node.value.shape[1]} if node.value.shape[1] >= min(sizes) else set()
    return not sizes.isdisjoint(node.value.shape)


def _stacked(parts: list[Group]) -> Group:
    """One group of those that the same layers make in the same number."""
    group, *others = parts
    shares_rows = sum(part.made == group.made for part in parts)
    group.units = torch.cat([part.units for part in parts])
    group.channels, group.counted = group.channels * shares_rows, group.counted * shares_rows
    for part in others:
        group.axes = part.axes | group.axes
        group.made, group.read = group.made | part.made, group.read | part.read
    return group
