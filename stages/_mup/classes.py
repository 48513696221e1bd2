"""Each parameter's class and factors, from its shapes in the model and in the base model."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from trainprep._protocol import Finding, finding
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._families import in_family
from trainprep.core._layers.fans import Layout, corrected, is_certain, layout_of
from trainprep.core._walk import Node, Tree
from trainprep.stages._mup.plan import Scaled
from trainprep.stages._mup.wiring import Paths, Wiring


class Side(NamedTuple):
    """The model or its base. Without a batch, the wiring is None."""

    tree: Tree
    wiring: Wiring | None


class Classes:
    def __init__(self, model: Side, base: Side, key: str) -> None:
        self._model, self._base, self._wiring = model, base, model.wiring or Wiring()
        self.findings: list[Finding] = []
        self.summary: list[str] = []
        nodes = [node for node in model.tree.parameters if node.value.is_floating_point()]
        _require_twins(model.tree, base.tree, key)
        #: By path, how many times the base model's inputs and outputs a tensor has.
        self._ratios = {node.path: self._ratios_of(node) for node in nodes}
        #: The constant factors that the forward lacks, by the parameter that takes them.
        self._folded: dict[str, float] = defaultdict(lambda: 1.0)
        self._readouts: set[str] = set()
        for node in nodes:
            self._fold_table(node)
            self._fold_tied_readout(node)
        self._fold_attention()
        self.changes = [self._change(node.path) for node in nodes]

    def _change(self, path: str) -> Scaled:
        m_in, m_out, is_matrix = self._ratios[path]
        if m_in == 1:
            rule = "fixed" if m_out == 1 else "input" if is_matrix else "vector"
            std, adam, sgd, folded = 1.0, 1.0, m_out, 1.0
        elif m_out == 1:  # the input layer's rules, behind a factor of 1 / m
            rule, std, adam, sgd, folded = "readout", 1.0, 1.0, m_in, 1 / m_in
        else:
            rule, std, adam, sgd, folded = "hidden", m_in**-0.5, 1 / m_in, m_out / m_in, 1.0
        folded *= self._folded[path]
        factors = {"std": std * folded, "adam": adam * folded, "eps": 1 / folded}
        factors["sgd"] = sgd * folded**2
        change = Scaled(
            path=path,
            rule="readout" if path in self._readouts else rule,
            **{name: float(f"{factor:.15g}") for name, factor in factors.items()},
        )
        if self._folded[path] != 1 and path in self._wiring.offsets:
            change.offset = self._wiring.offsets[path]
        return change

    def _ratios_of(self, node: Node) -> tuple[float, float, bool]:
        twin = self._base.tree[node.path]
        own, base = _layout(node, self._model.wiring), _layout(twin, self._base.wiring)
        if node.value.shape == twin.value.shape:
            return 1.0, 1.0, False
        if _is_table(node):
            return 1.0, node.value.shape[-1] / twin.value.shape[-1], True
        if own is None or base is None:
            sizes = zip(node.value.shape, twin.value.shape, strict=True)
            grown = [ours / theirs for ours, theirs in sizes if ours != theirs]
            return (grown[-1], grown[-2], True) if len(grown) > 1 else (1.0, grown[0], False)
        (inputs, outputs), (base_inputs, base_outputs) = _sizes(own), _sizes(base)
        return inputs / base_inputs, outputs / base_outputs, True

    def _fold_table(self, node: Node) -> None:
        """Undo a factor on embeddings that grows with the width, as its square root often does."""
        if _is_table(node) and self._model.wiring and self._base.wiring:
            sides = self._model.wiring, self._base.wiring
            own, base = (each.row_scales.get(node.path, math.nan) for each in sides)
            self._folded[node.path] = 1.0 if math.isnan(own / base) else base / own

    def _fold_tied_readout(self, node: Node) -> None:
        """The table has to keep the input layer's rules, so 1 / m goes into the layer before."""
        m, tree = self._ratios[node.path][1], self._model.tree
        is_tied = any(in_family(layer.value, "linear") for layer, _ in node.links)
        if m == 1 or not _is_table(node) or not (is_tied or node.path in self._wiring.inputs):
            return
        paths = self._wiring.inputs.get(node.path) if self._model.wiring else _last_norm(tree)
        if paths is None:  # the readout does not run, as after a cut
            return
        if len(layers := {tree[path].owner for path in paths}) != 1 or node.path in paths:
            message = (
                "is also the readout, whose input muP scales by 1 / width, but no single layer "
                "before it has a gain that could take that factor. Untie the two, or end the "
                "network with a norm that has a gain."
            )
            self.findings.append(finding("mup_readout", "warning", node.path, message))
            return
        # Some models, such as T5, have a part of the factor in their code.
        own, base = (each or Wiring() for each in (self._model.wiring, self._base.wiring))
        present = own.scales.get(node.path, math.nan) / base.scales.get(node.path, math.nan)
        for path in paths - self._readouts:
            self._folded[path] /= (
                m * self._folded[node.path] * (1 if math.isnan(present) else present)
            )
        self._readouts |= paths
        layer = layers.pop()
        self.summary.append(f"the readout is tied, so {layer and layer.path} takes its factor")

    def _fold_attention(self) -> None:
        """Logits must shrink as 1 / head size, where most models have its square root."""
        if self._model.wiring is None or self._base.wiring is None:
            return
        bases = {each.query: each for each in self._base.wiring.attentions}
        folded: dict[str, float] = {}
        missed: list[str] = []
        for own in self._wiring.attentions:
            base = bases.get(own.query, own)
            ratio, present = own.head_size / base.head_size, own.scale / base.scale
            factor = 1 / ratio / (ratio**-0.5 if math.isnan(present) else present)
            if ratio == 1 or math.isclose(factor, 1, rel_tol=1e-4):
                continue
            if own.query == own.key:
                factor **= 0.5
            after = [path for path, paths in self._wiring.inputs.items() if paths == own.value]
            is_fused = own.query == own.value
            shared = own.query & (own.key | own.value)
            if not own.query or shared not in (Paths(), own.query) or (is_fused and not after):
                missed += sorted(own.query or own.key or own.value) or [""]
                continue
            folded |= dict.fromkeys(own.query, factor)
            if is_fused:  # the values shrink too, which the next layer makes up for
                folded |= dict.fromkeys(after, 1 / factor)
        for path, factor in folded.items():
            self._folded[path] *= factor
        if folded:
            self.summary.append(f"the head size changes: {listing(folded, 2)} scale the attention")
        if missed:
            message = (
                "the head size changes with the width, but no parameter scales the attention's "
                "logits alone. Keep the head size, and let the number of heads grow."
            )
            self.findings.append(finding("mup_attention", "warning", missed[0], message))


def _sizes(layout: Layout) -> tuple[float, float]:
    """The inputs of one output, and the number of outputs, in all groups."""
    inputs = layout.fans()[0]
    return inputs, math.prod(layout.single) / inputs


def _is_table(node: Node) -> bool:
    return node.value.ndim == 2 and any(in_family(own.value, "embedding") for own, _ in node.links)


def _layout(node: Node, wiring: Wiring | None) -> Layout | None:
    """None for what is not known to be applied as a matrix, such as a table of positions."""
    layer, shape = node.parent, tuple(node.value.shape)
    if len(shape) < 2 or layer is None:
        return None
    assumed = layout_of(layer, node.name, shape)
    if is_certain(layer, node.name, shape):
        return assumed
    use = wiring.uses.get(node.path) if wiring else None
    return corrected(assumed, use.layout) if use and use.layout else None


def _last_norm(tree: Tree) -> Paths:
    norms = [n.owner for n in tree.parameters if n.owner and in_family(n.owner.value, "norm")]
    return Paths(node.path for node in tree.parameters if node.owner in norms[-1:])


def _require_twins(model: Tree, base: Tree, key: str) -> None:
    both = *model.parameters, *base.parameters
    if lazy := [node.path for node in both if nn.parameter.is_lazy(node.value)]:
        text = f"needs the sizes of the lazy {listing(dict.fromkeys(lazy))}."
        raise RecipeError(problem(key, text, "Add `inputs` or `data`."))
    hint = "It may differ from the model in width only: keep the depth and the layers."
    if lacking := list(_lacking(model, base)):
        raise RecipeError(
            problem(key, f"the base model has nothing like {listing(lacking)}.", hint)
        )
    if extra := list(_lacking(base, model)):
        raise RecipeError(problem(key, f"only the base model has {listing(extra)}.", hint))


def _lacking(tree: Tree, other: Tree) -> Iterator[str]:
    for node in tree.parameters:
        twin = other.get(node.path)
        if node.value.is_floating_point() and (
            twin is None
            or twin.kind == "module"
            or twin.value.ndim != node.value.ndim
            or (node.value.numel() and not twin.value.numel())
        ):
            yield node.path
