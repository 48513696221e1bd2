"""The weights that the rules take, and how the forward applies each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from trainprep._compat.torch import has_values, parameter_table
from trainprep._protocol import Context, Finding, finding
from trainprep.core import RecipeError, Site, Tree, in_family, probe, trace
from trainprep.core._errors import Problems, counted, listing, problem
from trainprep.core._layers.fans import Layout, corrected, is_certain, layout_of
from trainprep.core._layers.products import Use, Uses
from trainprep.core._passed_over import OTHER_NAME, WEIGHT_NAME, passed_over
from trainprep.core._select import spared_adapters
from trainprep.core._trace.fake import is_fake, needs_values
from trainprep.core._walk import Node, join
from trainprep.stages._sparsify.options import SparsifyRule


@dataclass
class Target:
    site: Site
    name: str
    rule: SparsifyRule
    by: str
    layout: Layout

    @property
    def node(self) -> Node:
        return self.site.tensor

    @property
    def inputs(self) -> int:
        """How many inputs an output has, at one position of a kernel."""
        layout = self.layout
        return layout.single[0] // layout.groups if layout.transposed else layout.single[1]


def select(
    tree: Tree, rules: dict[str, SparsifyRule], context: Context, key: str
) -> tuple[list[Target], list[Finding]]:
    problems, targets, layers = Problems(), dict[Node, Target](), set[Node]()
    for name, rule in rules.items():
        with problems.collect():
            by = rule.by or ("wanda" if context.data and rule.amount != 0 else "magnitude")
            if by == "wanda" and not context.has_batches:
                hint = "Add `data`, or use `by: magnitude`."
                raise RecipeError(problem(f"{key}.rules.{name}.by", "`wanda` needs a batch.", hint))
            for site in _weights(tree, rule, f"{key}.rules.{name}"):
                layout = layout_of(site.layer.value, site.name, tuple(site.tensor.value.shape))
                targets[site.tensor] = Target(site, name, rule, by, layout)
                layers.add(site.layer)
    problems.raise_any()
    return list(targets.values()), list(_ties(targets, layers))


def _weights(tree: Tree, rule: SparsifyRule, key: str) -> list[Site]:
    """A family also takes what other layers apply as it does, such as stacked experts."""
    sites = list(filter(_is_weight, [*rule.tensors(tree, key), *passed_over(tree, rule.selector)]))
    adapters = spared_adapters(tree, rule.selector)
    sites = [site for site in sites if site.tensor not in adapters]
    if not sites and not rule.optional:
        hint = "Biases and norms stay dense. Name a matrix that has an unusual name in `param`."
        raise RecipeError(problem(key, "selects no weight with two axes or more.", hint))
    if computed := [s.path for s in sites if s.name not in parameter_table(s.layer.value)]:
        text = f"cannot make {listing(dict.fromkeys(computed), 3)} sparse: the layer computes it."
        hint = (
            "Leave it out with `exclude`, or first make it a plain weight, with "
            "torch.nn.utils.prune.remove or parametrize.remove_parametrizations."
        )
        raise RecipeError(problem(key, text, hint))
    if packed := [s.path for s in sites if not _is_dense(s.tensor.value)]:
        text = f"cannot make {listing(packed, 3)} sparse: it is not a dense tensor of floats."
        raise RecipeError(problem(key, text, "Sparsify before quantising, or use `exclude`."))
    return sites


def _is_weight(site: Site) -> bool:
    tensor = site.tensor.value
    if site.tensor.kind != "parameter" or not site.tensor.registered:
        return False
    if nn.parameter.is_lazy(tensor):
        return bool(WEIGHT_NAME.search(site.name))
    if tensor.ndim < 2 or tensor.numel() < 2:
        return False
    if site.named:
        return True
    is_matrix = sum(size > 1 for size in tensor.shape) > 1 and not OTHER_NAME.search(site.name)
    is_weight = is_matrix or bool(WEIGHT_NAME.search(site.name))
    return is_weight and not in_family(site.layer.value, "norm")


def _is_dense(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
        return False
    return tensor.layout == torch.strided and (has_values(tensor) or is_fake(tensor))


def _ties(targets: dict[Node, Target], layers: set[Node]) -> Iterator[Finding]:
    for node, target in targets.items():
        if others := [join(layer.path, name) for layer, name in node.links if layer not in layers]:
            is_table = any(in_family(layer.value, "embedding") for layer, _ in node.links)
            whose = "the embedding" if is_table and not _is_table(target) else "that"
            message = (
                f"is tied to {listing(others)}, so {whose} gets the zeros too. To spare both, add "
                f"`exclude: {target.site.layer.path}`. If that is meant, select both."
            )
            yield finding("tied", "warning", target.site.path, message, paths=others)


def _is_table(target: Target) -> bool:
    return in_family(target.site.layer.value, "embedding")


def measure_layouts(model: nn.Module, targets: list[Target], context: Context, key: str) -> None:
    """Where a layer's class does not tell which axis has the inputs, a forward does."""
    unsure = [
        target
        for target in targets
        if target.rule.pattern or target.by == "wanda"
        if not is_certain(target.site.layer.value, target.site.name, target.layout.shape)
    ]
    uses: dict[str, Use] = {}
    if unsure and context.has_batches:
        batch = context.example(model, key)
        try:
            with probe(model, training=False) as tree, torch.no_grad():
                listener = Uses(tree, uses)
                with trace(model, listener):
                    batch.run(model)
        except RecipeError as error:
            if not (context.dry and needs_values(error)):
                raise
    unknown: dict[str, list[str]] = defaultdict(list)
    for target in unsure:
        if (use := uses.get(target.node.path)) and use.layout:
            target.layout = corrected(target.layout, use.layout)
        elif target.rule.pattern and not (context.dry and context.has_batches):
            unknown[target.name].append(target.site.path)
    problems = Problems()
    for name, paths in unknown.items():
        text = f"cannot tell which axis holds the inputs of {listing(paths, 3)}."
        hint = "Give `inputs` or `data` on which the forward uses it, or `exclude` it."
        problems.add(f"{key}.rules.{name}.pattern", text, hint)
    problems.raise_any()


def fitting(targets: list[Target], key: str) -> tuple[list[Target], list[Finding]]:
    """Without the weights whose inputs a pattern does not divide."""
    kept, findings, odd = list[Target](), list[Finding](), defaultdict[str, list[Target]](list)
    for target in targets:
        is_odd = target.rule.block is not None and target.inputs % target.rule.block[1]
        (odd[target.name] if is_odd else kept).append(target)
    for name, left in odd.items():
        paths, rule = [target.site.path for target in left], left[0].rule
        sizes = listing((f"{t.site.path} has {counted(t.inputs, 'input')}" for t in left), 3)
        text = f"{rule.pattern} does not divide the inputs of every weight: {sizes}."
        if not rule.optional and all(target.name != name for target in kept):
            hint = "Use a pattern whose M divides them, or `amount`."
            raise RecipeError(problem(f"{key}.rules.{name}.pattern", text, hint))
        message = f"{text} These stay dense. To accept that, leave them out with `exclude`."
        findings.append(finding("stays_dense", "warning", paths[0], message, paths=paths))
    return kept, findings
