"""The `replace` stage: swap layers for newly constructed ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor, nn

from trainprep._protocol import Context, Options, Rule, Rules, Stage, Target, finding
from trainprep.core._errors import Problems, RecipeError, counted, did_you_mean, listing, problem
from trainprep.core._families import in_family
from trainprep.core._pooling import AppendedLinear
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._select import select_layers
from trainprep.core._trace.probe import probe
from trainprep.core._walk import Node, Tree, join
from trainprep.stages._replace.swap import carry, constructed, settle_in, swap

_SELF = "self"


def _layer(value: Any) -> Any:
    if isinstance(value, dict):  # Hydra's users mark what is called later as partial
        return {key: item for key, item in value.items() if key != "_partial_"}
    return {"_target_": value} if isinstance(value, str) else value


def _same_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return {name: name for name in names}
    return value


_Layer = Annotated[Target, BeforeValidator(_layer, json_schema_input_type=dict[str, Any] | str)]
_Arguments = Annotated[
    dict[str, str],
    BeforeValidator(_same_names, json_schema_input_type=dict[str, str] | list[str] | str),
]


class ReplaceRule(Rule):
    with_: _Layer = Field(alias="with")
    """The new layer: a `_target_` and its arguments, or just the class's dotted path."""
    from_old: _Arguments = {}  # noqa: RUF012 - pydantic copies defaults
    """Arguments to fill from the old layer, as `{argument: attribute}`. `self` is the layer."""
    carry_weights: bool = False
    """Whether the new layer takes over the old one's tensors of the same name and shape."""

    @model_validator(mode="after")
    def _one_source(self) -> "ReplaceRule":
        if twice := [name for name in self.from_old if name in self.with_]:
            raise ValueError(f"{listing(twice)} is in both `with` and `from_old`.\nKeep one.")
        return self


class ReplaceOptions(Options):
    rules: Rules[ReplaceRule] = {}  # noqa: RUF012 - pydantic copies defaults
    """What to swap, by the rule's name. Where rules select the same layer, the later wins."""


@dataclass(frozen=True)
class _Swap:
    node: Node
    rule: str
    new: nn.Module
    #: The names, in the new layer, of the tensors that came from the old one.
    carried: list[str]
    #: Those of the tensors that its constructor took from a checkpoint.
    loaded: set[str]


class Replace(Stage):
    effect = "structure"
    Options = ReplaceOptions
    options: ReplaceOptions

    def plan(self, model: nn.Module, context: Context) -> dict[str, Any]:
        tree = Tree(model)
        rules = {
            name: {"with": rule.with_, "from_old": rule.from_old, "carry": rule.carry_weights}
            for name, rule in self.options.rules.items()
        }
        changes = [{"path": node.path, "rule": rule} for node, rule in self._chosen(tree).items()]
        plan: dict[str, Any] = {"changes": changes, "rules": rules, "seed": context.seed}
        # A constructor may write to what `from_old` hands it, and the trial swaps layers.
        with nullcontext() if context.dry else probe(model):
            swaps = self._construct(tree, plan)
            findings = [found for each in swaps for found in _untied(tree, each)]
            findings += _lost_activations(swaps)
            if swaps and context.has_batches and not context.dry:
                findings += self._trial(model, swaps, context)
        for change, each in zip(changes, swaps, strict=True):
            change |= {"old": type(each.node.value).__name__, "new": type(each.new).__name__}
        return {**plan, "findings": findings, "summary": list(_carried(swaps, rules))}

    def apply(self, model: nn.Module, plan: dict[str, Any]) -> None:
        tree, loaded = Tree(model), self.context.loaded
        swaps = self._construct(tree, plan)
        for each in swaps:
            swap(model, each.node, each.node.value, each.new)
            self.context.carried |= {join(each.node.path, name) for name in each.carried} & loaded
            self.context.carried |= {join(each.node.path, name) for name in each.loaded}

    def _chosen(self, tree: Tree) -> dict[Node, str]:
        """The outermost of the selected layers, each with the last rule that selects it."""
        problems, chosen, matches = Problems(), dict[Node, str](), {}
        for name, rule in self.options.rules.items():
            with problems.collect():
                matches[name] = _matches(tree, rule, f"{self.key}.rules.{name}")
                chosen |= dict.fromkeys(matches[name], name)
        outermost = _outermost([node for node in tree.modules if node in chosen])
        for name, nodes in matches.items():
            if nodes and not self.options.rules[name].optional and set(nodes).isdisjoint(outermost):
                text = f"selects only layers inside what other rules replace, as {nodes[0].path}."
                hint = "To change the new layers, put this rule in a later `replace` stage."
                problems.add(f"{self.key}.rules.{name}", text, hint)
        problems.raise_any()
        return {node: chosen[node] for node in outermost}

    def _construct(self, tree: Tree, plan: dict[str, Any]) -> list[_Swap]:
        """Every new layer, ready to go in. Each rule's first mistake is reported."""
        problems, swaps, failed = Problems(), [], set()
        self._factories: dict[str, Callable[..., Any]] = {}
        for change in plan["changes"]:
            node, name = tree[change["path"]], change["rule"]
            if name in failed:
                continue
            try:
                swaps.append(self._new_layer(tree, node, name, plan))
            except RecipeError as error:
                failed.add(name)
                where = f"While replacing {node.path} ({type(node.value).__name__})."
                problems.found += [each.with_hints(where) for each in error.problems]
        for name in {each.rule for each in swaps if plan["rules"][each.rule]["carry"]} - failed:
            if not any(each.carried or _wraps(each) for each in swaps if each.rule == name):
                text = "no tensor of the new layers has the name and shape of an old one."
                problems.add(f"{self.key}.rules.{name}.carry_weights", text, "Leave the key out.")
        problems.raise_any()
        return swaps

    def _new_layer(self, tree: Tree, node: Node, name: str, plan: dict[str, Any]) -> _Swap:
        rule, key = plan["rules"][name], f"{self.key}.rules.{name}"
        arguments = {
            argument: _read(node.value, attribute, argument, f"{key}.from_old.{argument}")
            for argument, attribute in rule["from_old"].items()
        }

        def make() -> nn.Module:
            with isolated_rng(derive_seed(plan["seed"], "replace", node.path)):
                new = self._call(rule["with"], f"{key}.with", arguments)
            if not isinstance(new, nn.Module):
                text = f"should make a torch.nn.Module, got {type(new).__name__}."
                raise RecipeError(problem(f"{key}.with", text))
            return new

        new, loaded = constructed(make, dry=self.context.dry)
        settle_in(tree, node, new)
        carried = carry(node.value, new) if rule["carry"] else []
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

    def _trial(self, model: nn.Module, swaps: list[_Swap], context: Context) -> list[Any]:
        """Warn if the model runs on the example batch now, and would not afterwards."""
        layers = [model, *(each.new for each in swaps)]
        if any(nn.parameter.is_lazy(n.value) for layer in layers for n in Tree(layer).tensors):
            return []
        with ExitStack() as undo:
            for each in swaps:
                undo.callback(swap, model, each.node, each.new, each.node.value)
                swap(model, each.node, each.node.value, each.new)
            error = self._failure(model, context)
        if error is None or self._failure(model, context) is not None:
            return []
        message = f"the model no longer runs on the example batch: {error}"
        return [finding("breaks_forward", "warning", swaps[0].node.path, message)]

    def _failure(self, model: nn.Module, context: Context) -> str | None:
        batch = context.example(model, self.key)
        try:
            with probe(model, training=False), torch.no_grad():
                batch.run(model)
        except RecipeError as error:
            return str(error.__cause__ or error)
        return None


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
    return _outermost(found)


def _outermost(nodes: list[Node]) -> list[Node]:
    """The nodes that the model reaches, by some alias, without passing through another of them."""
    paths = {alias for node in nodes for alias in node.aliases}

    def is_inside(path: str) -> bool:
        return any(path[:end] in paths for end, letter in enumerate(path) if letter == ".")

    return [node for node in nodes if not all(map(is_inside, node.aliases))]


def _read(layer: nn.Module, attribute: str, argument: str, key: str) -> Any:
    value: Any = layer
    for name in attribute.split(".") if attribute != _SELF else []:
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


def _wraps(each: _Swap) -> bool:
    return Tree(each.new, tensors=False).find(each.node.value) is not None


def _carried(swaps: list[_Swap], rules: dict[str, Any]) -> Iterator[str]:
    for name in (name for name, rule in rules.items() if rule["carry"]):
        own = [each for each in swaps if each.rule == name]
        fresh = [
            join(each.node.path, node.path)
            for each in own
            for node in Tree(each.new).parameters
            if node.path not in each.carried and not _wraps(each)
        ]
        count = counted(sum(len(each.carried) for each in own), "tensor")
        yield f"{name} carries {count} over" + (f"; new are {listing(fresh)}" if fresh else "")


def _untied(tree: Tree, each: _Swap) -> Iterator[dict[str, Any]]:
    new, inside = Tree(each.new), tuple(f"{alias}." for alias in each.node.aliases)
    for tensor in Tree(each.node.value).parameters:
        others = [a for a in tree.node_of(tensor.value).aliases if not a.startswith(inside)]
        if others and new.find(tensor.value) is None:
            message = (
                f"its {tensor.path} was tied to {listing(others)}, and the new layer's is not. "
                "`carry_weights: true` keeps a tie where the shapes agree."
            )
            yield finding("untied", "warning", each.node.path, message, rule=each.rule)


def _lost_activations(swaps: list[_Swap]) -> list[dict[str, Any]]:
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
