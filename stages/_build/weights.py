"""Comparing a weights file with a model, and loading it."""

from trainprep._compat.torch import loads_in_its_own_way, with_versions
from trainprep._compat.torch import load_pre_hooks
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainprep._protocol import Change, Context, Finding, Plan, finding
from trainprep.core._cut.surgery import IgnoreKeys
from trainprep.core._errors import RecipeError, counted, did_you_mean, listing, problem
from trainprep.core._trace.lazy import lazy_layers, materialise_shapes
from trainprep.core._walk import Node, Tree, join
from trainprep.core._construct.weightless import weightless
from trainprep.stages._build.checkpoints import Checkpoint
from trainprep.stages._build.prefixes import (
    ambiguous,
    dotted,
    fitting_prefixes,
    stated_start,
    uncompiled,
)

# torch adds and drops this counter itself when a file is older or a norm is frozen.
_OPTIONAL = "num_batches_tracked"


class Load(Change):
    #: The file's key for the tensor.
    key: str


class BuildPlan(Plan):
    changes: list[Load] = Field(default_factory=list)  # type: ignore[assignment]
    #: The paths or keys of each kind of mismatch, and the keys of what a cut dropped.
    missing: list[str] = Field(default_factory=list)
    unexpected: list[str] = Field(default_factory=list)
    misshapen: list[str] = Field(default_factory=list)
    ignored: list[str] = Field(default_factory=list)
    #: What is stripped from the file's keys.
    prefix: str = ""
    #: Every tensor that holds loaded values after the stage.
    loaded: list[str] = Field(default_factory=list)


@dataclass
class _Comparison:
    changes: list[Load] = field(default_factory=list)
    #: By kind of mismatch, the description of each path or key.
    mismatches: dict[str, dict[str, str]] = field(default_factory=dict)
    #: Keys of what a cut dropped.
    ignored: list[str] = field(default_factory=list)

    def add(self, kind: str, path: str, detail: str = "") -> None:
        self.mismatches.setdefault(kind, {})[path] = f"{path} ({detail})" if detail else path


def plan_weights(
    tree: Tree,
    checkpoint: Checkpoint,
    lazy_shapes: dict[str, list[int]],
    *,
    key: str,
    prefix: str | None,
    into: str,
    strict: bool,
    dry: bool,
) -> BuildPlan:
    """A change for each tensor that the file fills, and a finding for each kind of mismatch."""
    scope = _scope(tree, into, f"{key}.into")
    state = {uncompiled(k): v for k, v in tree.root.value.state_dict(keep_vars=True).items()}
    state = {name: value for name, value in state.items() if name.startswith(scope)}
    dropped = _dropped_keys(tree)
    start, added = _align(tree, checkpoint, {*state, *dropped}, prefix, scope, key)
    offered = {added + uncompiled(rest): start + rest for rest in checkpoint.below(start)}
    found = _compare(tree, state, offered, checkpoint, lazy_shapes, dry)
    visible = start if prefix is not None else checkpoint.root
    names = {source: name for name, source in offered.items()}
    for rest in checkpoint.below(visible):
        name = names.get(visible + rest)
        if name in dropped:
            found.ignored.append(rest)
        elif name not in state and not rest.endswith(_OPTIONAL):
            found.add("unexpected", rest)
    warnings = [_finding(kind, found.mismatches[kind], checkpoint) for kind in found.mismatches]
    if not found.changes and "misshapen" not in found.mismatches:
        raise _nothing_fits(tree, checkpoint, state, key)
    if warnings and (strict or not found.changes):
        hint = "Without `strict`, the rest is loaded."
        hint = hint if found.changes else "Nothing is left to load."
        raise RecipeError(*(problem(f"{key}.weights", w["message"], hint) for w in warnings))
    stripped = start.removeprefix(checkpoint.root)
    summary = [f"{counted(len(found.changes), 'tensor')} loaded, from {checkpoint.path}"]
    summary += [f"stripped the prefix {stripped!r}"] if stripped else []
    summary += [f"ignored {counted(len(found.ignored), 'pruned key')}"] if found.ignored else []
    plan = BuildPlan(changes=found.changes, findings=warnings, summary=summary, prefix=stripped)
    plan.missing, plan.unexpected, plan.misshapen = (
        list(found.mismatches.get(kind, ())) for kind in ("missing", "unexpected", "misshapen")
    )
    plan.ignored = found.ignored
    return plan


def _scope(tree: Tree, into: str, key: str) -> str:
    node = tree.get(into.removesuffix("."))
    if node is None or node.kind != "module":
        text = f"{type(tree.root.value).__name__} has no layer {into!r}."
        raise RecipeError(
            problem(key, text, did_you_mean(into, (n.path for n in tree.modules[1:])))
        )
    return dotted(into)


def _dropped_keys(tree: Tree) -> set[str]:
    """The keys that a cut took out of the model, as placeholders or with removed entries."""
    keys = {alias for node in tree.tensors if node.dropped for alias in node.aliases}
    for node in tree.modules:
        for wrapped in load_pre_hooks(node.value).values():
            if isinstance(hook := getattr(wrapped, "hook", wrapped), IgnoreKeys):
                keys.update(join(alias, name) for alias in node.aliases for name in hook.absent)
    return keys


def _align(
    tree: Tree, checkpoint: Checkpoint, wanted: set[str], prefix: str | None, scope: str, key: str
) -> tuple[str, str]:
    """What to strip from the file's keys, and what to put in its place."""
    start = checkpoint.root if prefix is None else stated_start(checkpoint, prefix, f"{key}.prefix")
    keys = checkpoint.below(start)
    # A transformers base model's file fits the same model under a head.
    base = getattr(tree[scope.removesuffix(".")].value, "base_model_prefix", "")
    fits = []
    for added in dict.fromkeys([scope, scope + dotted(base if isinstance(base, str) else "")]):
        names = {name[len(added) :] for name in wanted if name.startswith(added)}
        if prefix is None:
            fits.append((*fitting_prefixes(keys, names), added))
        else:
            fits.append((sum(uncompiled(name) in names for name in keys), [""], added))
    _, prefixes, added = max(fits, key=lambda fit: fit[0])
    if len(prefixes) > 1:
        raise ambiguous(checkpoint, prefixes, f"{key}.weights")
    return start + "".join(prefixes), added


def _compare(
    tree: Tree,
    state: dict[str, Any],
    offered: dict[str, str],
    checkpoint: Checkpoint,
    lazy_shapes: dict[str, list[int]],
    dry: bool,
) -> _Comparison:
    found = _Comparison()
    groups: dict[Node | str, list[str]] = {}
    for name in state:
        node = tree.get(name)
        groups.setdefault(node if node and node.kind != "module" else name, []).append(name)
    for holder, names in groups.items():
        path = holder if isinstance(holder, str) else holder.path
        sources = [offered[name] for name in names if name in offered]
        if not sources:
            if not path.endswith(_OPTIONAL):
                found.add("missing", path)
            continue
        values = [checkpoint.entries[source] for source in sources]
        if misfit := _misfit(path, state[names[0]], values[0], lazy_shapes.get(path)):
            found.add("misshapen", path, misfit)
            continue
        if not dry and not all(_same(values[0], other) for other in values[1:]):
            found.add("tied", path, f"also {listing(name for name in names if name != path)}")
        found.changes.append(Load(path=path, rule="weights", key=sources[0]))
    return found


def _misfit(path: str, own: Any, given: Any, lazy_shape: list[int] | None) -> str:
    if path.endswith("_extra_state") or not isinstance(own, Tensor):
        return ""
    if given.is_meta:
        return "saved from the meta device, without values"
    shape = lazy_shape if is_lazy(own) else list(own.shape)
    if shape is not None and shape != list(given.shape) and (shape, given.shape) != ([], (1,)):
        return f"{list(given.shape)} in the file, {shape} in the model"
    if isinstance(own, nn.Parameter) and own.is_floating_point() != given.is_floating_point():
        return f"{given.dtype} in the file, {own.dtype} in the model"
    return ""


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return first.is_set_to(second) or torch.equal(first, second)


def _finding(kind: str, described: dict[str, str], checkpoint: Checkpoint) -> Finding:
    count, name = len(described), checkpoint.path.name
    heads = {
        "missing": f"{counted(count, 'missing key')}, which {name} lacks",
        "unexpected": f"{counted(count, 'unexpected key')} in {name}, which the model lacks",
        "misshapen": f"{counted(count, 'misshapen key')} in {name}, left unloaded",
        "tied": f"{counted(count, 'tied tensor')} whose names differ in {name}; the first counts",
    }
    message = f"{heads[kind]}: {listing(described.values(), 8)}."
    return finding(f"{kind}_keys", "warning", next(iter(described)), message, paths=[*described])


def _nothing_fits(
    tree: Tree, checkpoint: Checkpoint, state: dict[str, Any], key: str
) -> RecipeError:
    keys = checkpoint.below(checkpoint.root)
    _, layers = fitting_prefixes(state, set(keys))
    hints = [f"The file has {listing(keys, 3)}.", f"The model has {listing(state, 3) or 'none'}."]
    if layers and layers[0]:
        hints.append(f"If it is for one layer, say so: `into: {layers[0].removesuffix('.')}`.")
    text = f"no key of {checkpoint.path} fits {type(tree.root.value).__name__}."
    return RecipeError(problem(f"{key}.weights", text, *hints))


def load_weights(
    model: nn.Module, checkpoint: Checkpoint, changes: list[Load], context: Context
) -> None:
    """Copy the planned keys into the model's own tensors, so that ties and optimizers hold."""
    values = {change.path: checkpoint.entries[change.key] for change in changes}
    if lazy_layers(Tree(model)):
        shapes = {path: value.shape for path, value in values.items() if isinstance(value, Tensor)}
        give_shapes(model, shapes, context.dry)
    if context.dry:
        return
    tree = Tree(model)
    if any(loads_in_its_own_way(node.value) for node in tree.modules):  # it may read any tensor
        context.settle()
    own = model.state_dict(keep_vars=True)
    state = with_versions({k: values[uncompiled(k)] for k in own if uncompiled(k) in values}, own)
    with ExitStack() as stack:
        for node in tree.tensors:
            if context.deferred is not None and node.path in values:
                stack.enter_context(context.deferred.overwriting(node.value))
        model.load_state_dict(state, strict=False)


def give_shapes(model: nn.Module, shapes: dict[str, Any], dry: bool) -> None:
    """Materialise lazy tensors without values; in a plan, as fake tensors."""

    def shaped() -> nn.Module:
        materialise_shapes(model, shapes)
        return model

    if dry:
        weightless(shaped)
    else:
        shaped()
