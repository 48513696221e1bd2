"""Comparing a weights file with a model, and loading it."""

from contextlib import ExitStack
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from trainprep._compat.torch import load_pre_hooks
from trainprep._protocol import Context, Finding, Plan, finding
from trainprep.core._construct.weightless import weightless
from trainprep.core._cut.surgery import IgnoreKeys
from trainprep.core._errors import RecipeError, counted, did_you_mean, listing, problem
from trainprep.core._trace.lazy import lazy_layers, materialise_shapes
from trainprep.core._walk import Node, Tree, join
from trainprep.stages._build import loaders
from trainprep.stages._build.adapters import Adapters, entangled, other_scales
from trainprep.stages._build.checkpoints import Checkpoint
from trainprep.stages._build.comparison import OPTIONAL, Comparison, Load
from trainprep.stages._build.loaders import Arrivals, Source
from trainprep.stages._build.pages import Pages
from trainprep.stages._build.prefixes import (
    ambiguous,
    common_starts,
    dotted,
    fitting_prefixes,
    longer_lists,
    numbered_children,
    stated_start,
    uncompiled,
)
from trainprep.stages._build.resizing import Resizing, grow, methods_for
from trainprep.stages._build.values import scaled

#: By kind of mismatch: the finding's name, what it counts, the rest of its head, and its advice.
_FINDINGS = {
    "missing": ("missing_keys", "missing key", ", which {} lacks", ""),
    "unexpected": ("unexpected_keys", "unexpected key", " in {}, which the model lacks", ""),
    "misshapen": ("misshapen_keys", "misshapen key", " in {}, left unloaded", ""),
    "tied": ("tied_keys", "tied tensor", " whose names differ in {}; the first counts", ""),
    "non_finite": (
        "non_finite_weights",
        "tensor",
        " with NaN or infinite values in {}",
        " The run that saved it may have diverged: take an earlier checkpoint.",
    ),
    "overflowing": (
        "overflowing_weights",
        "tensor",
        " in {} with values that the model's dtype cannot hold",
        " Use bfloat16 or float32.",
    ),
    "rescaled": (
        "adapter_scale",
        "setting",
        " with which {} was trained, and the model's adapters differ",
        " They act more or less strongly than they did: give the model the file's settings.",
    ),
    "unscaled": (
        "unscaled_weights",
        "fp8 tensor",
        " in {} without a scale, loaded as stored",
        " Unless the file is a plain cast, each is off by its scale: take the file that has them.",
    ),
}


class BuildPlan(Plan):
    changes: list[Load] = Field(default_factory=list)  # type: ignore[assignment]
    #: The paths or keys of each kind of mismatch, and the keys of what a cut dropped.
    missing: list[str] = Field(default_factory=list)
    unexpected: list[str] = Field(default_factory=list)
    misshapen: list[str] = Field(default_factory=list)
    ignored: list[str] = Field(default_factory=list)
    #: What is stripped from the file's keys.
    prefix: str = ""
    #: The start of the file's keys that are loaded, and what takes its place.
    exchange: tuple[str, str] = ("", "")
    #: Whether a file without version numbers is taken for an old one.
    old: bool = False
    #: The new name of each key that `rename` changed.
    renamed: dict[str, str] = Field(default_factory=dict)
    #: By path, the file's shape of each tensor that has another in the model.
    shapes: dict[str, list[int]] = Field(default_factory=dict)
    #: The rows to which the vocabulary grows, for a file that has the added tokens.
    rows: int | None = None
    #: Every tensor that holds loaded values after the stage.
    loaded: list[str] = Field(default_factory=list)


def plan_weights(
    tree: Tree,
    checkpoint: Checkpoint,
    lazy_shapes: dict[str, list[int]],
    context: Context,
    *,
    key: str,
    prefix: str | None,
    into: str,
    strict: bool,
    resizing: Resizing,
    dtypes: dict[Node, torch.dtype],
    held: set[str],
) -> BuildPlan:
    """A change for each tensor that the file fills, and a finding for each kind of mismatch.

    Args:
        dtypes: those that tensors are about to get.
        held: the paths that hold trained values without the file.
    """
    scope = _scope(tree, into, f"{key}.into")
    layer = tree[scope.removesuffix(".")].value
    has_loaders = loaders.has_own_loaders(layer)
    if has_loaders:
        _ready_for_loaders(checkpoint, context)
    state = {uncompiled(k): v for k, v in layer.state_dict(keep_vars=True).items()}
    part = Tree(layer) if scope else tree
    dropped = _dropped_keys(part)
    source, arrivals = _align(layer, checkpoint, state, dropped, prefix, key, has_loaders)
    start, adapters = source.start, source.adapters
    held = {path.removeprefix(scope) for path in held if path.startswith(scope)}
    is_known = bool(held) or not context.handed_in
    adapters.check(source.keys, held if is_known else None, entangled(part), f"{key}.weights")
    absent = adapters.not_expected(source.keys, held if is_known else state)
    pages = _pages(checkpoint, has_loaders)
    found = Comparison(tree, scope, state, source, arrivals, pages, dtypes, absent)
    found.compare(lazy_shapes, context)
    if adapters.layers:
        for name, detail in other_scales(part, checkpoint.path, f"{key}.weights").items():
            found.add("rescaled", name, detail)
    methods, rows = found.resize(resizing, context)
    ignored = _sort_the_rest(found, start if prefix is not None else checkpoint.root, dropped)
    warnings = [_finding(kind, found.mismatches[kind], checkpoint) for kind in found.mismatches]
    numbered = []
    if "unexpected" in found.mismatches or not found.changes:
        numbered = numbered_children(layer, state, checkpoint, len(found.changes))
    if not found.changes and (numbered or "misshapen" not in found.mismatches):
        raise _nothing_fits(layer, checkpoint, state, key, numbered)
    for warning in warnings:
        if warning["check"] == "unexpected_keys":
            left = source.keys if arrivals.unexpected is None else sorted(arrivals.unexpected)
            causes = numbered or longer_lists(left, state)
            warning["message"] = " ".join([warning["message"], *causes])
        if warning["check"] == "misshapen_keys":
            if fitting := [path for path in found.mismatches["misshapen"] if path in methods]:
                warning["message"] += f" `resize: true` adapts {listing(fitting, 3)}."
            elif any(resizing.takes(tree[path]) for path in found.others if path not in methods):
                warning["message"] += " `resize` has no method for these."
    if warnings and (strict or not found.changes):
        hint = "Without `strict`, this is a warning, and all that fits is loaded."
        hint = hint if found.changes else "Nothing is left to load."
        raise RecipeError(*(problem(f"{key}.weights", w["message"], hint) for w in warnings))
    stripped = start.removeprefix(checkpoint.root)
    summary = [f"{counted(len(found.changes), 'tensor')} loaded, from {checkpoint.path}"]
    summary += [f"stripped the prefix {stripped!r}"] if stripped else []
    summary += [f"ignored {counted(len(ignored), 'pruned key')}"] if ignored else []
    if scales := sum(change.scale is not None for change in found.changes):
        summary.append(f"applied the scales of {counted(scales, 'fp8 tensor')}")
    for how in dict.fromkeys(change.resize for change in found.changes if change.resize):
        paths = [change.path for change in found.changes if change.resize == how]
        summary.append(f"resized {listing(paths, 3)}: {how}")
    summary += [f"the vocabulary grows to the file's {rows:,} rows"] if rows else []
    whole = [change.path for change in found.changes if change.resize or change.scale]
    if whole and checkpoint.slices:
        summary.append(f"read whole and then cut, one at a time: {listing(whole, 3)}")
    if adapters.layers and absent == set(adapters.layers):
        summary.append("the file has no adapters, so the model's stay as they are")
    plan = BuildPlan(changes=found.changes, findings=warnings, summary=summary, prefix=stripped)
    plan.missing, plan.unexpected, plan.misshapen = (
        list(found.mismatches.get(kind, ())) for kind in ("missing", "unexpected", "misshapen")
    )
    plan.ignored, plan.exchange, plan.old = ignored, (start, source.added), source.old
    plan.shapes, plan.rows = found.shapes, rows
    return plan


def _ready_for_loaders(checkpoint: Checkpoint, context: Context) -> None:
    """A layer's own loader may read any tensor, and write to the file's."""
    checkpoint.make_writable()
    if not context.awaits_shards:
        context.settle()


def _pages(checkpoint: Checkpoint, has_loaders: bool) -> Pages:
    """A layer's own loader may write to the file's tensors, and then their pages must stay."""
    return checkpoint.slices or Pages(() if has_loaders else checkpoint.files)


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
    layer: nn.Module,
    checkpoint: Checkpoint,
    state: dict[str, Any],
    dropped: set[str],
    prefix: str | None,
    key: str,
    has_loaders: bool,
) -> tuple[Source, Arrivals]:
    """The part of the file that fills most of the layer, and what arrives from it."""
    start = checkpoint.root if prefix is None else stated_start(checkpoint, prefix, f"{key}.prefix")
    keys = checkpoint.below(start)
    # A transformers base model's file fits the same model under a head.
    base = getattr(layer, "base_model_prefix", "")
    adapters, fits = Adapters(state), []
    known = (*state, *dropped, *adapters.spellings)
    for added in dict.fromkeys(["", dotted(base if isinstance(base, str) else "")]):
        names = {name[len(added) :] for name in known if name.startswith(added)}
        if prefix is None:
            fits.append((*fitting_prefixes(keys, names), added))
        else:
            fits.append((sum(uncompiled(name) in names for name in keys), [""], added))
    most, prefixes, added = max(fits, key=lambda fit: fit[0])
    source = Source(checkpoint, adapters, start + "".join(prefixes[:1]), added)
    if has_loaders:
        # Keys that a loader renames fit under no prefix by name, so others are tried too.
        others = common_starts(keys) if prefix is None else [""]
        exchanges = [(source.start, added), *((start + other, "") for other in others)]
        ages = [False] if checkpoint.versions else [False, True]
        exchanges = list(dict.fromkeys(exchanges))
        sources = [Source(checkpoint, adapters, *each, old) for each in exchanges for old in ages]
        source, arrivals = _best_rehearsed(layer, sources, key)
        if (source.start, source.added) != exchanges[0]:
            return source, arrivals
    else:
        arrivals = loaders.by_name(source, state)
    if len(prefixes) > 1:
        if numbered := numbered_children(layer, state, checkpoint, most):
            raise _nothing_fits(layer, checkpoint, state, key, numbered)
        raise ambiguous(checkpoint, prefixes, f"{key}.weights")
    return source, arrivals


def _best_rehearsed(layer: nn.Module, sources: list[Source], key: str) -> tuple[Source, Arrivals]:
    tried, errors = [], []
    for source in sources:
        try:
            arrivals = loaders.rehearse(layer, source)
        except Exception as error:  # the model's own code
            errors.append(error)
            continue
        tried.append((source, arrivals))
        if arrivals.missing == set() and arrivals.unexpected == set():
            break
    best = max(tried, key=lambda each: len(each[1].written | set(each[1].values)), default=None)
    if best is None or (errors and not (best[1].values or best[1].written)):
        name, cause = type(layer).__name__, f"{type(errors[0]).__name__}: {errors[0]}"
        text = f"{name}'s own load_state_dict fails on {sources[0].checkpoint.path}."
        hints = [cause]
        for place, kind in sources[0].checkpoint.objects.items():
            if isinstance(errors[0], KeyError) and place.endswith(str(*errors[0].args[:1])):
                hints.append(f"That key holds a pickled {kind}, whose code is never run.")
        raise RecipeError(problem(f"{key}.weights", text, *hints[:2])) from errors[0]
    return best


def _sort_the_rest(found: Comparison, visible: str, dropped: set[str]) -> list[str]:
    """Add the keys that nothing takes to the mismatches, and return those that a cut dropped."""
    source, reported = found.source, found.arrivals.unexpected
    names = {key: name for name, key in source.keys.items()}
    taken = {key for change in found.changes for key in (change.key, change.scale)}
    ignored = []
    for rest in source.checkpoint.below(visible):
        name = names.get(visible + rest)
        unexpected = name not in found.state if reported is None else name in reported
        if name in dropped:
            ignored.append(rest)
        elif visible + rest in taken or rest.endswith(OPTIONAL):
            continue
        elif name is None or unexpected:
            found.add("unexpected", rest)
    plain = {uncompiled(key.removeprefix(source.start)) for key in source.checkpoint.plain}
    for name in sorted((reported or set()) - source.keys.keys() - dropped):  # a loader's new name
        if name.removeprefix(source.added) not in plain and not name.endswith(OPTIONAL):
            found.add("unexpected", name)
    return ignored


def _finding(kind: str, described: dict[str, str], checkpoint: Checkpoint) -> Finding:
    check, noun, rest, advice = _FINDINGS[kind]
    head = counted(len(described), noun) + rest.format(checkpoint.path.name)
    message = f"{head}: {listing(described.values(), 8)}.{advice}"
    return finding(check, "warning", next(iter(described)), message, paths=[*described])


def _nothing_fits(
    layer: nn.Module, checkpoint: Checkpoint, state: dict[str, Any], key: str, causes: list[str]
) -> RecipeError:
    keys = checkpoint.below(checkpoint.root)
    _, layers = fitting_prefixes(state, set(keys))
    hints = [f"The file has {listing(keys, 3)}.", f"The model has {listing(state, 3) or 'none'}."]
    if causes:
        hints += causes
    elif layers and layers[0]:
        hints.append(f"If it is for one layer, say so: `into: {layers[0].removesuffix('.')}`.")
    if not causes and isinstance(layer, nn.Sequential) and not any(k[:1].isdigit() for k in keys):
        hints.append(
            "If the model is `nn.Sequential(*other.children())`, its layers have lost their names: "
            "load the file into the other model, and shorten that with a prune stage."
        )
    text = f"no key of {checkpoint.path} fits {type(layer).__name__}."
    return RecipeError(problem(f"{key}.weights", text, *hints))


def load_weights(
    model: nn.Module, checkpoint: Checkpoint, plan: BuildPlan, into: str, context: Context
) -> None:
    """Copy the planned keys into the model's own tensors, so that ties and optimizers hold."""
    entries, scope = checkpoint.entries, dotted(into)
    if lazy_layers(tree := Tree(model)):
        values = {change.path: entries.get(change.key) for change in plan.changes}
        shapes = {path: value.shape for path, value in values.items() if isinstance(value, Tensor)}
        give_shapes(model, shapes, context.dry)
        tree = Tree(model)
    if context.dry:
        return
    methods = methods_for(tree, plan.shapes)
    if plan.rows is not None:
        paths = [each.path for each in plan.changes if each.path in methods and not each.resize]
        grow(model, plan.rows, paths, context)
        tree = Tree(model)
    layer = tree[scope.removesuffix(".")].value
    if has_loaders := loaders.has_own_loaders(layer):
        _ready_for_loaders(checkpoint, context)
    changes = {change.name or change.path: change for change in plan.changes}
    pages = _pages(checkpoint, has_loaders)

    def planned(name: str, own: Tensor | None, value: Any) -> Any:
        change = changes.get(scope + name)
        if change is None:
            return own
        next(steps, None)
        if change.resize and own is not None and (write := methods[change.path].write):
            write(own.detach(), value.detach().to(own.device))
            return own
        if change.scale is not None:
            return scaled(value, entries[change.scale])
        if own is not None and own.layout != value.layout:
            return value.to_sparse(layout=own.layout)
        if own is not None and pages.copy(value, into=own):
            return own
        return value

    with ExitStack() as stack:
        for change in plan.changes:
            if context.deferred and not context.awaits_shards and (node := tree.get(change.path)):
                if change.resize:  # it writes in parts
                    context.deferred.resolve(node.value)
                stack.enter_context(context.deferred.overwriting(node.value))
        names = {name.removeprefix(scope) for name in changes}
        adapters = Adapters(dict.fromkeys(map(uncompiled, layer.state_dict(keep_vars=True))))
        # torch leads the loop over the tensors, so each that it asks for takes one step.
        steps = iter(context.progress(plan.changes, "loading"))
        stack.callback(list, steps)
        loaders.load(layer, Source(checkpoint, adapters, *plan.exchange, plan.old), names, planned)


def give_shapes(model: nn.Module, shapes: dict[str, Any], dry: bool) -> None:
    """Materialise lazy tensors without values; in a plan, as fake tensors."""

    def shaped() -> nn.Module:
        materialise_shapes(model, shapes)
        return model

    if dry:
        weightless(shaped)
    else:
        shaped()
