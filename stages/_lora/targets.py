"""Which layers get an adapter, and which parameters train in full."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from trainprep._protocol import Context, Finding, finding
from trainprep.core import Node, RecipeError, Tree, in_family, select_layers
from trainprep.core._construct.provenance import has_loaders_mark, loaded_layers
from trainprep.core._errors import Problems, counted, listing, problem
from trainprep.core._layers.fans import is_transposed_linear
from trainprep.core._passed_over import described, passed_over
from trainprep.stages._lora.options import LoraOptions

_ADAPTABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)
_KINDS = "linear layers, convolutions and embeddings"


class Reason(NamedTuple):
    """Why a selected layer gets no adapter."""

    text: str
    advice: str
    #: The name of the warning. Without one, a line of the summary is enough.
    check: str | None = None


_NEW = Reason(
    "they hold no loaded weights, and train in full",
    "If they are trained, say so with `stages.build.loaded`.",
)
_ASKED = Reason("`train` takes them, so they train in full", "Take them out of `train`.")
_BYPASSED = Reason(
    "the forward uses their weights without calling them, so an adapter would never run",
    "Leave them out with `exclude`, or train them in full with `train`.",
    "not_adapted",
)
_ATTENTION = Reason(
    "PEFT's adapter for nn.MultiheadAttention rewrites the frozen weights in every forward",
    "Leave them out with `exclude`, or train them in full with `train`.",
    "not_adapted",
)
_SHARED = Reason(
    "the model holds them in several places or in a plain container, and PEFT swaps only one child",
    "Leave them out with `exclude`, or train them in full with `train`.",
    "not_adapted",
)


def _is_adaptable(layer: nn.Module) -> bool:
    return isinstance(layer, (*_ADAPTABLE, nn.MultiheadAttention)) or is_transposed_linear(layer)


class Targets:
    """What the stage's rules come to on one model. Raises RecipeError for a rule without effect."""

    def __init__(
        self, tree: Tree, options: LoraOptions, context: Context, key: str, bypassed: set[nn.Module]
    ) -> None:
        self._tree, self._key, self._bypassed = tree, key, bypassed
        self.findings: list[Finding] = []
        self.summary: list[str] = []
        problems, selected = Problems(), dict[str, list[Node]]()
        self._asked: set[Node] = set()
        for name in options.rules:
            with problems.collect():
                selected[name] = self._selected(options, name)
        for selection in options.train:
            with problems.collect():
                self._asked.update(s.tensor for s in selection.tensors(tree, f"{key}.train"))
        problems.raise_any()
        loaded = _loaded(tree, context)
        #: Whether the loaded marks tell the base from the layers that are new.
        self.knows_base = any(
            not loaded.isdisjoint(self._weights(layer))
            for own in selected.values()
            for layer in own
        )
        self._new = set(tree.parameters) - loaded if self.knows_base else _added(tree, context)
        #: The name of each adapted layer's rule, in the model's order.
        self.rules: dict[Node, str] = {}
        for name, layers in selected.items():
            with problems.collect():
                self.rules |= dict.fromkeys(self._fit(name, layers, options), name)
        problems.raise_any()
        self.rules = {node: self.rules[node] for node in tree.modules if node in self.rules}
        if not self.rules:
            raise RecipeError(problem(key, "adapts no layer, as its rules are optional and empty."))
        self.trained = [
            node
            for node in tree.parameters
            if node.value.is_floating_point() and not node.dropped
            if node in self._asked or (node in self._new and node.value.requires_grad)
        ]

    def _weights(self, layer: Node) -> list[Node]:
        own = Tree(layer.value).parameters
        return [self._tree.node_of(node.value) for node in own if "bias" not in node.name]

    def _selected(self, options: LoraOptions, name: str) -> list[Node]:
        rule, key = options.rules[name], f"{self._key}.rules.{name}"
        taken = select_layers(self._tree, rule.selector, key, blocks=True)
        layers = [node for node in taken if _is_adaptable(node.value) and node.owner is not None]
        if taken and not layers and not rule.optional:
            classes = listing(dict.fromkeys(type(node.value).__name__ for node in taken), 4)
            text = f"selects only {classes}, and adapters are for {_KINDS}."
            raise RecipeError(problem(key, text, "To train other layers in full, use `train`."))
        others = [n.path for n in taken if n not in layers and _has_matrix(self._tree, n)]
        missed = [s for s in passed_over(self._tree, rule.selector) if s.layer not in taken]
        if others:
            message = f"the rule {name!r} takes {listing(others, 3)}, but PEFT adapts only {_KINDS}"
            message += ". They stay frozen, unless `train` takes them."
            self.findings.append(
                finding("not_adapted", "warning", others[0], message, paths=others)
            )
        if missed:
            text, keys = described(missed)
            message = f"the rule {name!r} {text}. They stay frozen, unless `train` has {{{keys}}}."
            self.findings.append(finding("passed_over", "warning", missed[0].path, message))
        return layers

    def _reason(self, layer: Node) -> Reason | None:
        weights = self._weights(layer)
        if weights and self._asked.issuperset(weights):
            return _ASKED
        if weights and all(node in self._new and node.value.requires_grad for node in weights):
            return _NEW
        if any(isinstance(each, nn.MultiheadAttention) for each in (layer.value, layer.parent)):
            return _ATTENTION
        if len(layer.links) > 1 or not layer.registered:
            return _SHARED
        return _BYPASSED if layer.value in self._bypassed else None

    def _fit(self, name: str, layers: list[Node], options: LoraOptions) -> list[Node]:
        by_reason: dict[Reason | None, list[Node]] = {}
        for layer in layers:
            by_reason.setdefault(self._reason(layer), []).append(layer)
        fit = by_reason.pop(None, [])
        for reason, left in by_reason.items():
            assert reason is not None
            paths = [node.path for node in left]
            text = f"gives no adapter to {counted(len(paths), 'layer')} ({listing(paths, 3)}): "
            text += f"{reason.text}."
            if not fit and not options.rules[name].optional:
                raise RecipeError(problem(f"{self._key}.rules.{name}", text, reason.advice))
            if reason.check:
                message = f"the rule {name!r} {text} {reason.advice}"
                self.findings.append(
                    finding(reason.check, "warning", paths[0], message, paths=paths)
                )
            else:
                self.summary.append(f"{name} {text}")
        return fit


def _has_matrix(tree: Tree, layer: Node) -> bool:
    """Whether it is a layer of weights, and not a norm or a block with a table of positions."""
    if any(in_family(layer.value, family) for family in ("linear", "deconv", "embedding", "rnn")):
        return True
    own = tree.children(layer)
    is_leaf = all(node.kind != "module" or in_family(node.value, "activation") for node in own)
    matrices = (n for n in own if n.kind == "parameter" and n.value.squeeze().ndim > 1)
    return is_leaf and any(matrices) and not in_family(layer.value, "norm")


def _loaded(tree: Tree, context: Context) -> set[Node]:
    """A model that was handed in has only the marks that `from_pretrained` left on it."""
    loaded = {node for node in tree.parameters if node.path in context.loaded}
    if context.handed_in:
        marked = {node for node in tree.parameters if has_loaders_mark(node.value)}
        layers = {id(each) for node in tree.modules for each in loaded_layers(node.value)}
        loaded |= marked or {node for node in tree.parameters if id(node.parent) in layers}
    return loaded


def _added(tree: Tree, context: Context) -> set[Node]:
    """The parameters of the layers that `head` and `replace` have put into the model."""
    records = (record for record in context.records if record["kind"] in ("head", "replace"))
    layers = (tree.get(change["path"]) for record in records for change in record["changes"])
    return set(_parameters_in(tree, filter(None, layers)))


def _parameters_in(tree: Tree, layers: Iterable[Node]) -> list[Node]:
    return [tree.node_of(node.value) for layer in layers for node in Tree(layer.value).parameters]
