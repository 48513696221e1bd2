"""The build stage: construct the model, and load its weights."""

from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from trainprep._protocol import Context, Stage
from trainprep.core._construct.deferred import Deferred
from trainprep.core._construct.holding import postponing_or_held
from trainprep.core._construct.provenance import Provenance
from trainprep.core._construct.weightless import exchange_for_fakes, weightless
from trainprep.core._errors import Problems, RecipeError, counted, listing, problem
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._trace.fake import needs_values
from trainprep.core._trace.lazy import lazy_layers, lazy_shapes, materialise, rehearsal
from trainprep.core._walk import Node, Tree
from trainprep.stages._build import dtypes, trained
from trainprep.stages._build.checkpoints import Checkpoint
from trainprep.stages._build.headers import headers_only
from trainprep.stages._build.held import HeldFills
from trainprep.stages._build.loaders import has_own_loaders
from trainprep.stages._build.notices import modes_kept, unregistered_layers
from trainprep.stages._build.options import BuildOptions
from trainprep.stages._build.renaming import rename
from trainprep.stages._build.resizing import Resizing
from trainprep.stages._build.slices import Slices
from trainprep.stages._build.weights import BuildPlan, give_shapes, load_weights, plan_weights

#: Below this size of the weights, drawing costs less than postponing it.
_WORTH_POSTPONING = 1 << 24


class Build(Stage):
    effect = "values"
    discards_loaded = True
    Options = BuildOptions
    Plan = BuildPlan
    handles_deferred = True
    options: BuildOptions
    #: Also for a driver whose caller constructs the model.
    HeldFills = HeldFills

    def construct(self, context: Context) -> nn.Module:
        """Make the model. The runner calls this before `plan`, unless one was handed in."""
        if context.sharded:
            return self._construct_unread(context)
        if context.dry:
            provenance = Provenance(marks_blanks=False)
            with isolated_rng(context.seed), headers_only(provenance):
                model, context.loaded = weightless(self._make, provenance)
            return model
        provenance, init_is_next = Provenance(marks_blanks=True), _init_is_next(context)
        with ExitStack() as stack:
            stack.enter_context(isolated_rng(context.seed))
            if self.options.defer and (init_is_next or self._file_bytes() >= _WORTH_POSTPONING):
                fills = postponing_or_held(plain_bits=not init_is_next)
                context.deferred = stack.enter_context(fills)
            with provenance:
                model = self._make()
        context.loaded = provenance.loaded_paths(model)
        return model

    def _construct_unread(self, context: Context) -> nn.Module:
        """A plan constructs as the sharded run does, so that it meets the same refusals."""
        fills, plain_bits = HeldFills(), not (self.options.defer and _init_is_next(context))
        with ExitStack() as stack:
            stack.enter_context(isolated_rng(context.seed))
            if context.dry:
                stack.enter_context(headers_only(fills.provenance))
            else:
                context.deferred = fills.deferred
            with fills.holding(plain_bits=plain_bits):
                model = self._make()
        context.loaded = fills.finish(model)
        if context.dry:
            exchange_for_fakes(model, fills.provenance, fills.deferred)
        return model

    def _make(self) -> nn.Module:
        config, dtype = self.context.recipe["model"], self._dtype
        told = dtype and dtypes.told_to_transformers(config, dtype)
        model = self.context.instantiate(told or config, "model")
        if not isinstance(model, nn.Module):
            text = f"gave a {type(model).__name__}, not a torch.nn.Module."
            raise RecipeError(problem("model._target_", text))
        for node in Tree(model, tensors=False).modules:
            if node.owner is None or (node.owner.registered and not node.registered):
                node.value.train()
        model.train()  # a wrapper's own flag
        if dtype and not told:
            dtypes.cast(model, dtype)
        return model

    @property
    def _dtype(self) -> torch.dtype | None:
        return getattr(torch, self.options.dtype) if self.options.dtype else None

    @cached_property
    def _file(self) -> tuple[Checkpoint, dict[str, str]]:
        """The weights under their new names, and the keys that were renamed."""
        context, slices = self.context, None
        if context.sharded and context.weightless:
            slices = Slices(context.deferred or Deferred(held=True))
        checkpoint = Checkpoint(Path(self.options.weights or ""), f"{self.key}.weights", slices)
        return checkpoint, rename(checkpoint, self.options.rename, f"{self.key}.rename")

    def _file_bytes(self) -> int:
        if self.options.weights is not None:
            with suppress(RecipeError):  # planning reports it, and a resume does not read it
                return sum(file.stat().st_size for file in self._file[0].files)
        return 0

    def plan(self, model: nn.Module, context: Context) -> BuildPlan:
        tree, problems, options = Tree(model), Problems(), self.options
        if context.awaits_shards and (lazy := [node.path for node in lazy_layers(tree)]):
            text = f"lazy layers take a forward on real values, before sharding: {listing(lazy)}."
            raise RecipeError(problem("model", text, "Give these layers their input sizes."))
        plan = BuildPlan()
        is_auto = isinstance(options.loaded, str)
        declared: set[str] = set()
        with problems.collect():
            nodes = self._trained(model) if is_auto else self._selected(tree, "loaded")
            declared = {node.path for node in nodes}
        if options.weights is not None:
            with problems.collect():
                plan = self._plan_weights(model, tree, declared, context)
        problems.raise_any()
        if options.dtype is not None:
            plan.summary.append(dtypes.described(tree, options.dtype, context.handed_in))
        if is_auto and (context.dry or not declared):
            why = "needs the weights' values" if context.dry else "found no trained tensor"
            plan.summary.append(f"`loaded: auto` {why}")
        accelerated = context.device is not None and context.device.type != "cpu"
        if accelerated and context.has_batches and lazy_layers(tree):
            with rehearsal(model):  # planning is what finds the device on which the forward runs
                self._materialise(model)
        from_file = {change.path for change in plan.changes}
        earlier = "earlier" if context.handed_in else "by the model's own loader"
        sources = {earlier: context.loaded}
        sources |= (
            {"as measured": declared - context.loaded} if is_auto else {"as declared": declared}
        )
        for source, paths in sources.items():
            plan.summary += _loaded_summary(tree, paths - from_file, source)
        loaded = from_file | declared | context.loaded
        plan.loaded = [node.path for node in tree.tensors if node.path in loaded]
        fresh = [node.path for node in tree.parameters if node.path not in loaded]
        if loaded and fresh:
            plan.summary.append(f"not loaded: {listing(fresh)}")
        plan.findings += unregistered_layers(tree)
        if context.handed_in:
            plan.findings += modes_kept(tree)
        return plan

    def apply(self, model: nn.Module, plan: BuildPlan) -> None:
        context = self.context
        if context.has_batches and lazy_layers(Tree(model)):
            self._materialise(model)
        self.set_dtype(model)
        if self.options.weights is not None:
            if has_own_loaders(model):  # they may have written to the file's tensors
                vars(self).pop("_file", None)
            if context.deferred and not (_init_is_next(context) or context.awaits_shards):
                _draw_the_rest(Tree(model), plan, context.deferred)
            checkpoint = self._file[0]
            slices = None if context.dry else checkpoint.slices
            with slices.loading() if slices else nullcontext():
                load_weights(model, checkpoint, plan, self.options.into, context)
            if slices:
                slices.separate(model)
            del self._file
        tree = Tree(model)
        context.loaded |= {alias for path in plan.loaded for alias in tree[path].aliases}

    def set_dtype(self, model: nn.Module) -> None:
        """Cast a handed-in model. The runner calls this too, if the weights are restored."""
        if self.context.handed_in and self._dtype is not None:
            dtypes.cast(model, self._dtype)

    def _selected(self, tree: Tree, option: str) -> set[Node]:
        problems, nodes = Problems(), set[Node]()
        for selection in getattr(self.options, option):
            with problems.collect():
                nodes.update(s.tensor for s in selection.tensors(tree, f"{self.key}.{option}"))
        problems.raise_any()
        return nodes

    def _trained(self, model: nn.Module) -> set[Node]:
        context = self.context
        context.require_values(f"{self.key}.loaded", "`auto` compares the weights' values")
        if context.dry:
            return set()
        if context.handed_in:
            return trained.by_their_values(Tree(model))
        context.settle()
        with isolated_rng(derive_seed(context.seed, "other")), Provenance(marks_blanks=True):
            other = self._make()
        return trained.whatever_the_seed(model, trained.digests(other))

    def _plan_weights(
        self, model: nn.Module, tree: Tree, declared: set[str], context: Context
    ) -> BuildPlan:
        options, (checkpoint, renamed) = self.options, self._file
        takes_all = any(not selection.model_fields_set for selection in options.resize)
        tokens = (context.recipe.get("processor") or {}).get("add_tokens") or []
        plan = plan_weights(
            tree,
            checkpoint,
            self._lazy_shapes(model) if lazy_layers(tree) else {},
            context,
            key=self.key,
            prefix=options.prefix,
            into=options.into,
            strict=options.strict,
            resizing=Resizing(None if takes_all else self._selected(tree, "resize"), len(tokens)),
            dtypes=dtypes.dtypes_for(tree, self._dtype) if self._dtype else {},
            held=context.loaded | declared,
        )
        plan.renamed = renamed
        plan.summary += [f"renamed {counted(len(renamed), 'key')}"] if renamed else []
        return plan

    def _lazy_shapes(self, model: nn.Module) -> dict[str, list[int]]:
        if not self.context.has_batches:
            return {}
        try:
            return lazy_shapes(model, self.context.example(model, self.key))
        except RecipeError as error:
            if needs_values(error):
                return {}
            raise

    def _materialise(self, model: nn.Module) -> None:
        context = self.context
        if context.dry:
            give_shapes(model, self._lazy_shapes(model), dry=True)
        else:
            context.settle()
            materialise(model, context.example(model, self.key), derive_seed(context.seed, "lazy"))


def _init_is_next(context: Context) -> bool:
    for name, entry in list(context.recipe["stages"].items())[1:2]:
        return str(entry.get("_target_") or entry.get("kind") or name).lower() == "init"
    return False


def _draw_the_rest(tree: Tree, plan: BuildPlan, deferred: Deferred) -> None:
    """The draws need scratch memory, which adds nothing to the peak before the file is loaded."""
    filled = {change.path for change in plan.changes}
    for node in tree.tensors:
        if node.path not in filled:
            deferred.resolve(node.value)


def _loaded_summary(tree: Tree, paths: set[str], source: str) -> list[str]:
    count = sum(node.path in paths for node in tree.tensors)
    return [f"{counted(count, 'tensor')} loaded, {source}"] if count else []
