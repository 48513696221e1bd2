"""The tensors that init can write, as their layers know them, and the role of each."""

import re
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from trainprep.core._families import family_test, in_family
from trainprep.core._layers.fans import Layout, is_certain, layout_of, stacks_experts
from trainprep.core._passed_over import OTHER_NAME, WEIGHT_NAME
from trainprep.core._select import Selector, Site, select_tensors
from trainprep.core._walk import Node, Tree, join
from trainprep.stages._init.reparam import Reparam, reparams_of

_BIAS = re.compile(r"bias(_[ih]h.*)?|.*_bias")
_WITH_WEIGHTS = ("linear", "conv", "deconv", "embedding", "rnn", "norm")


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor of one layer. A tied tensor has a slot in each of its layers."""

    layer: Node
    name: str
    #: What holds the values: the tensor, or the tensors that `reparam` computes it from.
    stored: tuple[Node, ...]
    reparam: Reparam | None = None
    #: The layout that a forward showed, where that is not the one that the layer suggests.
    measured: Layout | None = None

    @property
    def node(self) -> Node:
        """What is drawn into. Slots of a tie have the same."""
        return self.stored[-1]

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.node.value
        return tensor

    @property
    def alias(self) -> str:
        return join(self.layer.path, self.name)

    @property
    def path(self) -> str:
        """The canonical path."""
        return self.alias if self.reparam else self.node.path

    @property
    def layout(self) -> Layout:
        return self.measured or layout_of(self.layer.value, self.name, tuple(self.tensor.shape))

    @property
    def has_certain_layout(self) -> bool:
        if nn.parameter.is_lazy(self.tensor) or self.in_norm:
            return True
        return is_certain(self.layer.value, self.name, tuple(self.tensor.shape))

    @cached_property
    def in_norm(self) -> bool:
        return in_family(self.layer.value, "norm")

    @property
    def learned(self) -> bool:
        """A parameter, or what a frozen norm keeps as a buffer in its place."""
        return self.node.kind == "parameter" or (self.name in ("weight", "bias") and self.in_norm)


class Slots:
    """Every slot of a model."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.order = {layer: index for index, layer in enumerate(tree.modules)}
        self.by_layer: dict[Node, list[Slot]] = {}
        self.by_tensor: dict[Node, list[Slot]] = {}
        self._by_site: dict[tuple[Node, Node, str], Slot] = {}
        self._computed: dict[Node, list[Slot]] = {}
        for site in select_tensors(tree, Selector(optional=True)):
            if not _inside_parametrization(site.layer):
                self._add(site)

    def of(self, site: Site) -> Slot | None:
        """None for the inner state of a parametrization."""
        return self._by_site.get((site.layer, site.tensor, site.name))

    def _add(self, site: Site) -> None:
        layer = site.layer
        if layer not in self._computed:
            self._computed[layer] = [
                Slot(layer, name, tuple(map(self.tree.node_of, reparam.stored)), reparam)
                for name, reparam in reparams_of(layer.value).items()
            ]
        computed = (
            s for s in self._computed[layer] if site.tensor in s.stored or s.name == site.name
        )
        slot = next(computed, None) or Slot(layer, site.name, (site.tensor,))
        self._by_site[layer, site.tensor, site.name] = slot
        if slot not in self.by_tensor.get(slot.node, ()):
            self.by_layer.setdefault(layer, []).append(slot)
            self.by_tensor.setdefault(slot.node, []).append(slot)

    def at(self, alias: str) -> Slot:
        """The slot with this `alias`, or else the stored tensor at that path."""
        if alias in self._by_alias:
            return self._by_alias[alias]
        return raw_slot(self.tree[alias])

    @cached_property
    def _by_alias(self) -> dict[str, Slot]:
        return {slot.alias: slot for slots in self.by_layer.values() for slot in slots}

    def is_weight(self, slot: Slot) -> bool:
        """Whether a rule on the layer writes this, as opposed to a token or a layer scale."""
        if not slot.learned or self.is_bias(slot):
            return False
        if WEIGHT_NAME.search(slot.name):
            return True
        if slot.in_norm:
            return slot.name in ("gamma", "scale", "g")
        # A layer written by hand, such as a stack of experts, names its matrices freely.
        if not (_is_matrix(slot) and self.may_be_weight(slot)):
            return False
        return slot.layer not in self._blocks or slot.layout.stacked

    def may_be_weight(self, slot: Slot) -> bool:
        """Whether the name leaves that open, unlike a token's or a table of positions'."""
        return bool(WEIGHT_NAME.search(slot.name)) or not OTHER_NAME.search(slot.name)

    @cached_property
    def strangers(self) -> dict[Slot, None]:
        """The matrices of the layers whose class is in no family of layers with weights."""
        tests = [family_test(family) for family in _WITH_WEIGHTS]
        layers = (layer for layer in self.by_layer if not any(test(layer.value) for test in tests))
        slots = (slot for layer in layers for slot in self.by_layer[layer])
        return {s: None for s in slots if s.learned and _is_matrix(s) and not self.is_bias(s)}

    @cached_property
    def _blocks(self) -> set[Node | None]:
        """The modules with a child that holds anything."""
        return {node.owner.owner for node in self.tree.nodes if node.owner is not None}

    def is_bias(self, slot: Slot) -> bool:
        if not slot.learned:
            return False
        if slot.name == "bias" or (slot.name == "beta" and slot.in_norm):
            return True
        if not _BIAS.fullmatch(slot.name):
            return False
        # Unlike a table of attention biases, a layer's bias has one value for each output.
        stacked = stacks_experts(slot.layer.value)
        return nn.parameter.is_lazy(slot.tensor) or slot.tensor.ndim <= 1 + stacked


def _is_matrix(slot: Slot) -> bool:
    if nn.parameter.is_lazy(slot.tensor):
        return False
    shape = slot.tensor.shape
    return sum(size > 1 for size in shape) > 1 or (slot.name == "weight" and len(shape) == 2)


def raw_slot(node: Node) -> Slot:
    """A tensor that a reparametrization stores, taken as it is."""
    assert node.owner is not None
    return Slot(node.owner, node.name, (node,))


def _inside_parametrization(layer: Node) -> bool:
    owner = layer.owner
    return owner is not None and isinstance(owner.value, nn.utils.parametrize.ParametrizationList)
