"""What is known of a model's layers before any forward."""

from trainprep.core._families import family_names, family_test
from trainprep.core._layers.curves import module_activation
from trainprep.core._layers.ranges import output_range
from trainprep.core._trace.tracer import FunctionCall, ModuleCall
from trainprep.core._walk import Node, Tree


class Layer:
    def __init__(self, node: Node, members: list[Node], families: list[str]) -> None:
        self.node, self.families, self.range = node, families, output_range(node.value)
        self.leaf = all(m.kind != "module" or m.name == "parametrizations" for m in members)
        self.has_parameters = any(member.kind == "parameter" for member in members)
        #: Whether its output is its input times a matrix or a kernel.
        self.multiplies = not {"conv", "deconv", "linear"}.isdisjoint(families)
        named = module_activation(node.value)
        custom = "activation" in families or (self.leaf and self.range is not None)
        #: Its name as an activation; "custom" for one that is known only by its family or range.
        self.activation = named.name if named else "custom" if custom else None
        #: If so, the functional activations in its forward are only part of how it computes.
        self.is_activation_module = self.activation is not None


class Layers(dict[int, Layer]):
    """By their ids, a model's modules, but for dropped ones and those that compute a weight."""

    def __init__(self, tree: Tree) -> None:
        tests = {family: family_test(family) for family in family_names()}
        for node in tree.modules:
            above = (node, *node.ancestors()) if "parametrizations" in node.path else ()
            makes_weights = any(each.name == "parametrizations" for each in above)
            if node is tree.root or not (node.dropped or makes_weights):
                families = [family for family, test in tests.items() if test(node.value)]
                self[id(node.value)] = Layer(node, tree.children(node), families)
        self._root = self[id(tree.root.value)]

    def of(self, call: ModuleCall) -> Layer | None:
        return self.get(id(call.node.value))

    def around(self, call: FunctionCall) -> tuple[Layer, int]:
        """The innermost layer in whose forward a function runs, and which call of it that is."""
        parent = call.parent
        while parent is not None:
            if (layer := self.of(parent)) is not None:
                return layer, parent.number
            parent = parent.parent
        return self._root, 0
