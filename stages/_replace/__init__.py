"""The `replace` stage: swap layers for newly constructed ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from trainprep._protocol import (
    Change,
    Context,
    Finding,
    Plan,
    PlanPart,
    Stage,
    finding,
)
from trainprep.core import Node, Tree, in_family, probe, select_layers
from trainprep.core._adapters import adapted_layers
from trainprep.core._construct.provenance import Provenance
from trainprep.core._construct.weightless import weightless
from trainprep.core._errors import Problems, RecipeError, counted, did_you_mean, listing, problem
from trainprep.core._passed_over import described, passed_over
from trainprep.core._pooling import AppendedLinear
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._resize import Resize
from trainprep.core._select import spared_adapters
from trainprep.core._trace.lazy import lazy_layers
from trainprep.core._walk import join
from trainprep.stages._replace.options import ReplaceOptions, ReplaceRule
from trainprep.stages._replace.swap import Placer, carry, carry_resized, swap


class StoredRule(PlanPart):
    with_: Annotated[dict[str, Any], Field(alias="with")]
    from_old: dict[str, str]
    carry: bool | Literal["resize"]


class Replacement(Change):
    rule: str
    #: The names of the two layers' classes.
    old: str = ""
    new: str = ""


class ReplacePlan(Plan):
    changes: list[Replacement]  # type: ignore[assignment]
    rules: dict[str, StoredRule]
    seed: int


@dataclass(frozen=True)
class _Swap:
    node: Node
    rule: str
    new: nn.Module
    #: The names, in the new layer, of the tensors that came from the old one.
    carried: list[str]
    #: Those of the tensors that its constructor took from a checkpoint.
    loaded: set[str]
    #: By name, how each carried tensor of another shape was adapted.
    resized: dict[str, Resize] = field(default_factory=dict)

    @property
    def wraps(self) -> bool:
        return Tree(self.new, tensors=False).find(self.node.value) is not None


class Replace(Stage):
    effect = "structure"
    keeping_loaded = (
        "`carry_weights: true` keeps those whose name and shape the new layer has, and a wrapper "
        "that takes the old layer through `from_old` keeps them all."
    )
    Options = ReplaceOptions
    Plan = ReplacePlan
    options: ReplaceOptions

    def plan(self, model: nn.Module, context: Context) -> ReplacePlan:
        tree = Tree(model)
        rules = {
            name: StoredRule(with_=rule.with_, from_old=rule.from_old, carry=rule.carry_weights)
            for name, rule in self.options.rules.items()
        }
        changes = [Replacement(path=n.path, rule=rule) for n, rule in self._chosen(tree).items()]
        plan = ReplacePlan(changes=changes, rules=rules, seed=context.seed)
        # A constructor may write to what `from_old` hands it, and the trial swaps layers.
        with context.computing(), nullcontext() if context.dry else probe(model):
            swaps = self._construct(tree, plan)
            plan.findings = [found for each in swaps for found in _untied(tree, each, swaps)]
            plan.findings += _lost_activations(swaps)
            plan.findings += _passed_over(tree, self.options.rules, swaps)
            if swaps and context.has_batches and not context.weightless:
                plan.findings += self._trial(model, swaps)
        for change, each in zip(plan.changes, swaps, strict=True):
            change.old, change.new = type(each.node.value).__name__, type(each.new).__name__
        plan.summary = [_carried(*pair) for pair in _by_carrying_rule(swaps, plan).items()]
        plan.summary += [
            f"resized {join(each.node.path, name)}: {method.how}"
            for each in swaps
            for name, method in each.resized.items()
        ]
        return plan

    def apply(self, model: nn.Module, plan: ReplacePlan) -> None:
        for each in self._construct(Tree(model), plan):
            swap(each.node, each.node.value, each.new)
            self.context.carried |= {join(each.node.path, name) for name in each.loaded}
            resized = {join(each.node.path, name): how for name, how in each.resized.items()}
            self.context.carried |= resized.keys() & self.context.loaded
            self.context.condensed |= {path for path, how in resized.items() if not how.drops}

    def _chosen(self, tree: Tree) -> dict[Node, str]:
        """The outermost of the selected layers, each with the last rule that selects it."""
        problems, chosen, matches = Problems(), dict[Node, str](), {}
        for name, rule in self.options.rules.items():
            with problems.collect():
                matches[name] = _matches(tree, rule, f"{self.key}.rules.{name}")
                chosen |= dict.fromkeys(matches[name], name)
        outermost = {n: chosen[n] for n in _outermost([n for n in tree.modules if n in chosen])}
        for name, nodes in matches.items():
            hidden = nodes and not any(node in outermost for node in nodes)
            if hidden and not self.options.rules[name].optional:
                text = f"selects only layers inside what other rules replace, as {nodes[0].path}."
                hint = "To change the new layers, put this rule in a later `replace` stage."
                problems.add(f"{self.key}.rules.{name}", text, hint)
        problems.raise_any()
        return outermost

    def _construct(self, tree: Tree, plan: ReplacePlan) -> list[_Swap]:
        """Every new layer, ready to go in. Each rule's first mistake is reported."""
        problems, swaps, failed = Problems(), [], set()
        self._factories: dict[str, Callable[..., Any]] = {}
        self._placer = Placer(tree)
        for change in plan.changes:
            node, name = tree[change.path], change.rule
            if name in failed:
                continue
            try:
                swaps.append(self._new_layer(tree, node, name, plan))
            except RecipeError as error:
                failed.add(name)
                where = f"While replacing {node.path} ({type(node.value).__name__})."
                problems.found += [each.with_hints(where) for each in error.problems]
        resizing = [each for each in swaps if plan.rules[each.rule].carry == "resize"]
        adapted = carry_resized([(each.node, each.new) for each in resizing])
        for each, resized in zip(resizing, adapted, strict=True):
            each.resized.update(resized)
            each.carried.extend(resized)
        for name, own in _by_carrying_rule(swaps, plan).items():
            if own and name not in failed and not any(each.carried or each.wraps for each in own):
                text = "no tensor of the new layers has the name and shape of an old one."
                hint = "Leave the key out, and the old layers' values are dropped."
                fits = "`resize` adapts only vocabularies, input channels and position tables."
                problems.add(f"{self.key}.rules.{name}.carry_weights", text, hint, fits)
        problems.raise_any()
        return swaps

    def _new_layer(self, tree: Tree, node: Node, name: str, plan: ReplacePlan) -> _Swap:
        rule, key = plan.rules[name], f"{self.key}.rules.{name}"
        arguments = {
            argument: _read(node.value, attribute, argument, f"{key}.from_old.{argument}")
            for argument, attribute in rule.from_old.items()
        }

        def make() -> nn.Module:
            with isolated_rng(derive_seed(plan.seed, "replace", node.path)):
                new = self._call(rule.with_, f"{key}.with", arguments)
            if not isinstance(new, nn.Module):
                text = f"should make a torch.nn.Module, got {type(new).__name__}."
                raise RecipeError(problem(f"{key}.with", text))
            return new

        if self.context.dry:
            new, loaded = weightless(make)
        else:
            with Provenance(marks_blanks=True) as provenance:
                new = make()
            loaded = provenance.loaded_paths(new)
        self._placer.match(node, new)
        carried = carry(node.value, new) if rule.carry else []
        own = {n.path for n in Tree(new).tensors if tree.find(n.value) is None} - set(carried)
        return _Swap(node, name, new, carried, own & loaded)

    def _call(self, target: dict[str, Any], key: str, arguments: dict[str, Any]) -> Any:
        """Hydra takes milliseconds to read a target, so a flat one is read once for all layers."""
        if not any(isinstance(value, (dict, list)) for value in target.values()):
            if key not in self._factories:
                self._factories[key] = self.context.instantiate({**target, "_partial_": True}, key)
            with suppress(Exception):  # the call below words the failure
                return self._factories[key](**arguments)
        return self.context.instantiate(target, key, **arguments)

    def _trial(self, model: nn.Module, swaps: list[_Swap]) -> list[Finding]:
        """Warn if the model runs on the example batch now, and would not afterwards."""
        if any(lazy_layers(Tree(layer)) for layer in (model, *(each.new for each in swaps))):
            return []
        with ExitStack() as undo:
            for each in swaps:
                undo.callback(swap, each.node, each.new, each.node.value)
                swap(each.node, each.node.value, each.new)
            error = self._failure(model)
        if error is None or self._failure(model) is not None:
            return []
        message = f"the model no longer runs on the example batch: {error}"
        return [finding("breaks_forward", "warning", swaps[0].node.path, message)]

    def _failure(self, model: nn.Module) -> str | None:
        error = self.context.try_forward(lambda: self._error(model))
        return None if error is None else str(error.__cause__ or error)

    def _error(self, model: nn.Module) -> RecipeError | None:
        batch = self.context.example(model, self.key)
        try:
            with probe(model, training=False), torch.no_grad():
                batch.run(model)
        except RecipeError as error:
            return error
        return None


def _passed_over(tree: Tree, rules: dict[str, ReplaceRule], swaps: list[_Swap]) -> list[Finding]:
    """Weights such as stacked experts, whose layers a family's rule leaves in place."""
    swapped, findings = {each.node for each in swaps}, []
    for name, rule in rules.items():
        sites = passed_over(tree, rule.selector)
        if left := [site for site in sites if swapped.isdisjoint(site.tensor.ancestors())]:
            message = (
                f"the rule {name!r} {described(left)[0]}. Swap their layers in another rule, or "
                "`exclude` them. `type` with a class name takes only that class, without a warning."
            )
            paths = [site.path for site in left]
            findings.append(
                finding("passed_over", "warning", paths[0], message, rule=name, paths=paths)
            )
    return findings


def _matches(tree: Tree, rule: ReplaceRule, key: str) -> list[Node]:
    selector = rule.selector
    found = select_layers(tree, selector, key)
    if selector.exclude:  # a block cannot go without taking an excluded layer along
        spared = set(select_layers(tree, replace(selector, exclude=(), optional=True))) - set(found)
        holders = {above for node in spared for above in node.ancestors()}
        found = [node for node in found if node not in holders]
        if not found and not selector.optional:
            raise RecipeError(problem(key, "selects only blocks that hold excluded layers."))
    if tree.root in found:
        hint = "Select layers inside it by `type` or `path`; `model` names the model itself."
        raise RecipeError(problem(key, "selects the whole model.", hint))
    if any(isinstance(node.value, AppendedLinear) for node in found):
        hint = "Exclude it, and change the head stage's `out_features` instead."
        raise RecipeError(problem(key, "cannot replace `task_head` in a container model.", hint))
    return _outside_adapters(tree, rule, _outermost(found), key)


def _outside_adapters(tree: Tree, rule: ReplaceRule, found: list[Node], key: str) -> list[Node]:
    """An adapter is made for its layer. A rule that spells out PEFT's paths gets its way."""
    parts = spared_adapters(tree, rule.selector)
    if not parts or any("base_layer" in entry for entry in rule.path):
        return found
    adapted, kept = set(adapted_layers(tree)), [node for node in found if node not in parts]
    hit = [node.path for node in kept if node in adapted or node.owner in adapted]
    if hit or (found and not kept and not rule.optional):
        text = f"selects layers with adapters: {listing(hit or [n.path for n in found], 3)}."
        hint = "Replace them before the adapters are added, or leave them out with `exclude`."
        raise RecipeError(problem(key, text, hint))
    return kept


def _outermost(nodes: list[Node]) -> list[Node]:
    """The nodes that the model reaches, by some alias, without passing through another of them."""
    paths = {alias for node in nodes for alias in node.aliases}

    def is_inside(path: str) -> bool:
        return any(path[:end] in paths for end, letter in enumerate(path) if letter == ".")

    return [node for node in nodes if not all(map(is_inside, node.aliases))]


def _read(layer: nn.Module, attribute: str, argument: str, key: str) -> Any:
    """The value for a constructor's `argument` that `from_old` takes from the old layer."""
    if attribute == "self":
        return layer
    value: Any = layer
    for name in attribute.split("."):
        if name.isdecimal() and isinstance(value, (list, tuple)) and int(name) < len(value):
            value = value[int(name)]
        elif hasattr(value, name):
            value = getattr(value, name)
        else:
            names = [n for n in dir(value) if not n.startswith("_") and not hasattr(nn.Module, n)]
            text = f"{type(value).__name__} has no attribute {name!r}."
            raise RecipeError(problem(key, text, did_you_mean(name, names)))
    # Constructors ask whether to have a bias, and layers answer with the tensor or None.
    if "bias" in argument and (value is None or isinstance(value, Tensor)):
        return value is not None
    return value


def _carried(rule: str, swaps: list[_Swap]) -> str:
    fresh = [
        join(each.node.path, node.path)
        for each in swaps
        if not each.wraps
        for node in Tree(each.new).parameters
        if node.path not in each.carried
    ]
    count = counted(sum(len(each.carried) for each in swaps), "tensor")
    return f"{rule} carries {count} over" + (f"; new are {listing(fresh)}" if fresh else "")


def _by_carrying_rule(swaps: list[_Swap], plan: ReplacePlan) -> dict[str, list[_Swap]]:
    found: dict[str, list[_Swap]] = {name: [] for name, rule in plan.rules.items() if rule.carry}
    for each in swaps:
        if each.rule in found:
            found[each.rule].append(each)
    return found


def _untied(tree: Tree, each: _Swap, swaps: list[_Swap]) -> Iterator[Finding]:
    new, inside = Tree(each.new), tuple(f"{alias}." for alias in each.node.aliases)
    for tensor in Tree(each.node.value).parameters:
        others = [a for a in tree.node_of(tensor.value).aliases if not a.startswith(inside)]
        if tensor.path in each.resized:
            shared = {join(other.node.path, name) for other in swaps for name in other.resized}
            others = [alias for alias in others if alias not in shared]
        if others and new.find(tensor.value) is None:
            message = (
                f"its {tensor.path} was tied to {listing(others)}, and the new layer's is not. "
                "`carry_weights: true` keeps a tie where the shapes agree."
            )
            yield finding("untied", "warning", each.node.path, message, rule=each.rule)


def _lost_activations(swaps: list[_Swap]) -> list[Finding]:
    """timm fuses the activation into its norm layers."""
    lost = [
        each
        for each in swaps
        if in_family(each.node.value, "norm")
        if _activates(each.node.value) and not _activates(each.new)
    ]
    if not lost:
        return []
    old, new = type(lost[0].node.value).__name__, type(lost[0].new).__name__
    message = (
        f"{old} also applies an activation and {new} does not, in {counted(len(lost), 'layer')}."
    )
    return [finding("lost_activation", "warning", lost[0].node.path, message, rule=lost[0].rule)]


def _activates(layer: nn.Module) -> bool:
    return any(in_family(node.value, "activation") for node in Tree(layer, tensors=False).modules)
