"""The build stage: construct the model, and load its weights."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from torch import nn

from trainprep._protocol import Context, Options, PathName, Selectors, Stage
from trainprep.core._errors import Problems, RecipeError, counted, listing, problem
from trainprep.core._trace.fake import needs_values
from trainprep.core._trace.lazy import lazy_layers, lazy_shapes, materialise, rehearsal
from trainprep.core._construct.postpone import postponing
from trainprep.core._construct.provenance import Provenance
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._walk import Tree
from trainprep.core._construct.weightless import weightless
from trainprep.stages._build.checkpoints import Checkpoint, locate
from trainprep.stages._build.headers import headers_only
from trainprep.stages._build.notices import modes_kept, unregistered_layers
from trainprep.stages._build.weights import BuildPlan, give_shapes, load_weights, plan_weights


def _existing(path: str) -> str:
    locate(path)
    return path


def _all_or_none(value: Any) -> Any:
    return ([{}] if value else []) if isinstance(value, bool) else value


class BuildOptions(Options):
    weights: Annotated[str, AfterValidator(_existing)] | None = None
    """A safetensors file or index, a torch state dict, a Lightning checkpoint, or their folder."""
    prefix: PathName | None = None
    """The part of the file that is the model, such as `net`. By default, the part that fits."""
    into: PathName = ""
    """The layer that the file's weights are for, such as `backbone`. By default, the model."""
    strict: bool = False
    """Whether missing, unexpected and misshapen keys are errors instead of warnings."""
    loaded: Annotated[Selectors, BeforeValidator(_all_or_none)] = Field(default=[])
    """Further tensors that hold trained values, which init must keep. `true` means all."""
    defer: bool = True
    """Whether to skip the constructor's draws for tensors that init overwrites."""

    @model_validator(mode="after")
    def _needs_weights(self) -> Self:
        if self.weights is None and (self.prefix or self.into):
            raise ValueError("has `prefix` or `into`, but no `weights`.\nName the file to load.")
        return self


class Build(Stage):
    effect = "values"
    discards_loaded = True
    Options = BuildOptions
    Plan = BuildPlan
    handles_deferred = True
    options: BuildOptions

    def construct(self, context: Context) -> nn.Module:
        """Make the model. The runner calls this before `plan`, unless one was handed in."""

        def make() -> nn.Module:
            model = context.instantiate(context.recipe["model"], "model")
            if not isinstance(model, nn.Module):
                text = f"gave a {type(model).__name__}, not a torch.nn.Module."
                raise RecipeError(problem("model._target_", text))
            for node in Tree(model, tensors=False).modules:
                if node.owner is None or (node.owner.registered and not node.registered):
                    node.value.train()
            model.train()  # a wrapper's own flag
            return model

        provenance = Provenance(marks_blanks=not context.dry)
        with ExitStack() as stack:
            stack.enter_context(isolated_rng(context.seed))
            if context.dry:
                stack.enter_context(headers_only(provenance))
                model, context.loaded = weightless(make, provenance)
                return model
            if self.options.defer and _init_is_next(context):
                context.deferred = stack.enter_context(postponing())
            with provenance:
                model = make()
        context.loaded = provenance.loaded_paths(model)
        return model

    def plan(self, model: nn.Module, context: Context) -> BuildPlan:
        tree, problems = Tree(model), Problems()
        plan = BuildPlan()
        declared: set[str] = set()
        for selection in self.options.loaded:
            with problems.collect():
                sites = selection.tensors(tree, f"{self.key}.loaded")
                declared.update(site.tensor.path for site in sites)
        if self.options.weights is not None:
            with problems.collect():
                plan = self._plan_weights(model, tree, Path(self.options.weights))
        problems.raise_any()
        accelerated = context.device is not None and context.device.type != "cpu"
        if accelerated and context.has_batches and lazy_layers(tree):
            with rehearsal(model):  # planning is what finds the device on which the forward runs
                self._materialise(model)
        from_file = {change.path for change in plan.changes}
        earlier = "earlier" if context.handed_in else "by the model's own loader"
        sources = {earlier: context.loaded, "as declared": declared}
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
        if self.options.weights is not None:
            checkpoint = Checkpoint(Path(self.options.weights), f"{self.key}.weights")
            load_weights(model, checkpoint, plan, self.options.into, context)
        tree = Tree(model)
        context.loaded |= {alias for path in plan.loaded for alias in tree[path].aliases}

    def _plan_weights(self, model: nn.Module, tree: Tree, path: Path) -> BuildPlan:
        options = self.options
        return plan_weights(
            tree,
            Checkpoint(path, f"{self.key}.weights"),
            self._lazy_shapes(model) if lazy_layers(tree) else {},
            self.context,
            key=self.key,
            prefix=options.prefix,
            into=options.into,
            strict=options.strict,
        )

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


def _loaded_summary(tree: Tree, paths: set[str], source: str) -> list[str]:
    count = sum(node.path in paths for node in tree.tensors)
    return [f"{counted(count, 'tensor')} loaded, {source}"] if count else []
