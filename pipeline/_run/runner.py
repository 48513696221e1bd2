"""The one runner behind `prepare`, the callbacks and the command."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Context, Finding, Plan, Stage, finding
from trainprep._protocol.plain import encoded, strict
from trainprep._recipe import Recipe, Step
from trainprep._recipe.inputs import random_batches
from trainprep._recipe.recipe import with_seed
from trainprep._recipe.secrets import redacted
from trainprep._recipe.targets import instantiate
from trainprep._run import batches, history
from trainprep._run.advice import advice, with_new_fix
from trainprep._run.attributes import Attributes
from trainprep._run.books import Books
from trainprep._run.cost import Meter, shrinks
from trainprep._run.feed import Feed
from trainprep._run.fixes import Search
from trainprep._run.lock import exclusive
from trainprep._run.losses import Loss, lost_weights, size_of, totals
from trainprep._run.manifest import (
    Manifest,
    Record,
    add_to_record,
    count_parameters,
    describe_error,
    errors_of,
    new_manifest,
    new_record,
    passed,
)
from trainprep._run.network import network_as_forward
from trainprep._run.order import suggest_reordering
from trainprep._run.placements import Placement, first_that_works, tried_in_each
from trainprep._run.plans import REPLAYED, apply_plan, lasting, plain_plan, stored_plan, typed_plan
from trainprep._run.ranks import Group, Ranks
from trainprep._run.reload import Reloads
from trainprep._run.sharding import Sharding, too_early, without_values
from trainprep._run.shards import is_flattened, refuse_without_values
from trainprep._run.sources import make_data
from trainprep._run.timed import note_reached, previewed
from trainprep._run.unscaled import unscaled
from trainprep._run.variants import Variants
from trainprep._run.zeros import lost_zeros, unheld_zeros
from trainprep.core._errors import CheckFailed, RecipeError, TrainprepError, listing, problem
from trainprep.core._lockstep import lockstep
from trainprep.core._random import derive_seed, isolated_rng, random_state, set_random_state
from trainprep.core._trace.sharded import holds_shards, is_gathered_from_outside
from trainprep.core._walk import Tree, unwrap


class Run:
    """One pass of a recipe over one model, a stage at a time.

    Call `execute`, `replay`, `inherit` or `skip` for each of `recipe.steps` in order, then
    `finish`. The manifest is complete at every moment, also after an error. The run reads the
    model's history as it starts, and adds to it as it finishes or fails.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module | None = None,
        inputs: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        dry: bool = False,
    ) -> None:
        seed = recipe.settings.seed
        seed = torch.initial_seed() if seed is None else seed
        self.recipe = with_seed(recipe, seed)
        #: The processes that make the same calls on this run. Rank 0 plans for all of them.
        self.ranks = Ranks()
        #: Where the model is put for a stage: in the first of these in which its forward runs.
        self.placements: list[Placement] = [nullcontext]
        #: Is called with each stage's record as the stage ends without an error.
        self.on_stage: Callable[[Record], None] | None = None
        #: What a handed-in model remembers of its earlier preparation.
        self.earlier = None if model is None else history.remembered(model)
        self._inherited: dict[str, Record] = {}
        self._repeated: set[str] = set()
        self._variants = Variants()
        self._examined = False
        #: After a replay, the weights' values are still to be restored.
        self._has_replayed = False
        #: What the last check found, on any rank.
        self._findings_of_ranks: list[dict[str, Any]] = []
        #: The history that this run last left on the model.
        self._left: history.Saved | None = None
        #: None until build has constructed it. A handed-in model keeps its wrappers.
        self.model = model
        self._manifest = new_manifest("plan" if dry else recipe.settings.mode, seed)
        self.records = {s.name: new_record(s.name, s.kind, s.effect) for s in recipe.steps}
        self._manifest["stages"] = list(self.records.values())
        self.context = Context(
            seed, self.recipe.data, instantiate, model is not None, dry, optimizer=optimizer
        )
        self.context.try_forward = lambda trial: tried_in_each(self.placements, trial)
        if inputs is not None:
            self.context.inputs = lambda: [batches.handed_batch(inputs)]
        elif recipe.inputs:
            self.context.inputs = lambda: random_batches(recipe.inputs, seed)
        if recipe.settings.data is not None:
            self.context.data = lambda: batches.loader_batches(self.loader, recipe.settings.batch)
        self.feed = Feed(self.recipe, self.context, self._manifest, lambda: self.data)
        self._meter = Meter(self.context, real_inputs=inputs is not None)
        #: Whether all parameters of the handed-in model are trained ones.
        self.started_trained = False
        self._trained: set[str] = set()
        if model is not None:
            self._read_history(model)
        self._loaded_at_start = set(self.context.loaded)

    def _read_history(self, model: nn.Module) -> None:
        """Trained tensors count as loaded. In a wholly trained model, from a structure stage on.

        Until then an init has nothing else to draw, and so can only mean to start anew.
        """
        tree = Tree(model)
        self._trained = history.trained_paths(tree)
        if self._trained:
            self.started_trained = all(node.path in self._trained for node in tree.parameters)
        self.context.loaded |= history.loaded_paths(tree)
        if not self.started_trained:
            self.context.loaded |= self._trained

    @functools.cached_property
    def data(self) -> Any:
        """What the recipe's `data` constructs, made on first use."""
        with self.recipe.imports(), isolated_rng(derive_seed(self.context.seed, "data")):
            return make_data(self.recipe, self.feed.saved)

    @functools.cached_property
    def loader(self) -> Any:
        """The training batches of `data`, from which example batches are read."""
        if self.model is not None:
            self.feed.join(unwrap(self.model))
        settings = self.recipe.settings
        return batches.train_loader(self.data, settings.batch, settings.mode == "test")

    @property
    def network(self) -> nn.Module:
        """`model`, for callers that come after build."""
        assert self.model is not None
        return self.model

    @property
    def manifest(self) -> Manifest:
        """The manifest so far, without the values of environment variables."""
        manifest: Manifest = redacted(self._manifest, self.recipe.environment)
        return manifest

    @property
    def saved(self) -> history.Saved:
        """How the model came to be as it is, through this run and earlier ones, as plain data."""
        manifest = self.manifest
        of_stages = manifest["stages"][: len(self.records)]
        stages = [self._inherited.get(record["name"], record) for record in of_stages]
        manifest = {**manifest, "stages": stages}
        saved = history.saved_run(self.recipe.stored, manifest, self.earlier, self._repeated)
        if self.earlier is not None:
            note_reached(self.network, saved["manifest"]["stages"])
        return saved

    def execute(self, step: Step) -> Record:
        """Plan a stage and apply it. Raises CheckFailed if it finds an error."""
        if self.context.dry and step.effect == "check":
            if self.context.sharded and step.kind == "verify" and self._changing_after(step):
                with self._running(step):
                    raise too_early(step)
            return self.skip(step, "needs the weights' values")
        if step.kind == "verify" and is_gathered_from_outside(Tree(self.network)):
            record = self.skip(step, "the network cannot run alone")
            text = "did not run: only the forward of a module around the network gathers its "
            self.warn(step, "sharded", f"{text}weights. Call `fully_shard` on the network too.")
            return record
        with self._running(step) as (stage, model, record), self._with_forward(step, model, record):
            if not (self._examined or (step.effect == "check" and holds_shards(Tree(model)))):
                refuse_without_values(model)
                self._examined = True
            if (step.effect == "structure" or step.kind == "mup") and self.started_trained:
                self.context.loaded |= self._trained
                self._trained = set()
            later = self.recipe.steps[self.recipe.steps.index(step) :]
            if all(each.effect == "check" for each in later):
                self.feed.check_head(model)
            self.context.read, loaded = None, set(self.context.loaded)
            self.context.remedies = []
            with self._variants.offered(self, step):
                plan, placement = self._agreed_plan(stage, model)
            add_to_record(record, lasting(plan))
            if step.kind == "verify" and record["findings"]:
                self._find_fixes(step, model)
            if step.kind == "verify":
                record["findings"] += stage.options.judged(self._stale_verify(step))
            raise_findings(record)
            if step.effect in REPLAYED:
                record["plan"] = encoded(lasting(plan))
            if not self.context.dry or step.effect in REPLAYED or step.kind == "build":
                with (
                    self._costed(step, model, record, loaded) as lost,
                    self.placements[placement](),
                ):
                    lost += self._apply_and_measure(stage, model, plan, record)
            elif planned := loaded - self.context.loaded:
                count = sum(size_of(n) for n in Tree(model).tensors if n.path in planned)
                record["lost"] = {"dropped": 0, "overwritten": count}
        return self._ended(record)

    def _ended(self, record: Record) -> Record:
        if self.on_stage is not None:
            self.on_stage(redacted(record, self.recipe.environment))
        return record

    @contextmanager
    def _costed(
        self, step: Step, model: nn.Module, record: Record, loaded: set[str]
    ) -> Iterator[list[Loss]]:
        """Record what the block costs a trained model. The block adds the values that it lost."""
        losses: list[Loss] = []
        is_postponed = step.kind == "setattr" and "at" in record["details"]
        if step.effect == "check" or step.kind == "build" or is_postponed:
            yield losses
            return
        is_trained = bool(loaded or self._trained) or (self.context.handed_in and shrinks(step))
        if not self.ranks.from_first(lambda: is_trained):
            self._meter.forget()
            yield losses
            return
        before = self._meter.before(model, self.ranks, self.placements)
        yield losses
        later = self.recipe.steps[self.recipe.steps.index(step) + 1 :]
        if not (later and later[0].cls.handles_deferred):
            self.settle()
        self._meter.after(model, self.ranks, self.placements, before, record, losses)

    def _apply_and_measure(
        self, stage: Stage, model: nn.Module, plan: Any, record: Record
    ) -> list[Loss]:
        """Apply a new plan, and record what came of it, whatever the stage says of itself."""
        changes_layers = stage.effect != "check" and not stage.handles_deferred
        books = Books(model, self.context)
        attributes = Attributes(stage, books.before) if changes_layers else None
        reloads = Reloads(stage, books.before) if stage.effect == "structure" else None
        outcome = apply_plan(stage, books, plan, record)
        add_to_record(record, outcome if isinstance(outcome, (dict, Plan)) else None)
        add_to_record(record, {"findings": unscaled(stage.name, books.drawn, self.context.records)})
        raise_findings(record)
        if books.losses:
            record["lost"] = totals(books.losses)

        can_read = stage.effect != "check" and not self.context.awaits_shards
        filled = lost_zeros(model) if can_read and not self._has_replayed else []

        def measure() -> list[dict[str, Any]]:
            lost = {"findings": lost_weights(stage, books.before, books.losses) + filled}
            with previewed(model, record):
                return [lost, *(each.report(record) for each in (attributes, reloads) if each)]

        for measured in self.ranks.from_first(measure):
            add_to_record(record, measured)
        return books.losses

    @contextmanager
    def _with_forward(self, step: Step, model: nn.Module, record: Record) -> Iterator[None]:
        """Lend a forward to a LightningModule that the recipe constructed without one.

        A caller who hands one in can name its network, and a cut or a head needs the real forward.
        """
        if self.context.handed_in or step.effect in REPLAYED:
            yield
            return
        with network_as_forward(model) as notes:
            yield
        record["summary"] = [*record["summary"], *notes]

    def _agreed_plan(self, stage: Stage, model: nn.Module) -> Any:
        """The plan, and the index of the placement in which to apply it."""
        planning = functools.partial(plain_plan, stage, model, self.context)
        if stage.effect != "check":
            agreed = self.ranks.from_first(lambda: first_that_works(self.placements, planning))
            if self.context.sharded:  # planning may have drawn, and nothing evens the weights out
                set_random_state(self.ranks.from_first(random_state))
            return agreed
        # Every rank runs a check, as the forward may hold collectives, and any may fail it.
        waits = self.records[stage.name]["kind"] == "verify" and isinstance(self.ranks, Group)
        with lockstep() if waits else nullcontext():
            plan = first_that_works(self.placements, planning)[0]
        plans = self.ranks.exchange(plan)
        found = (plan.get("findings", []) for plan in plans if isinstance(plan, dict))
        self._findings_of_ranks = [each for of_rank in found for each in of_rank]
        failing = (p for p in plans if isinstance(p, dict) and "findings" in p and errors_of(p))
        return next(failing, plans[0]), 0

    def _find_fixes(self, step: Step, model: nn.Module) -> None:
        proposed = self.ranks.exchange(self.context.remedies)
        if remedies := [remedy for of_rank in proposed for remedy in of_rank]:
            search = Search(self.recipe, step, model, self.context, self.ranks, self.records)
            search.run(remedies, self._findings_of_ranks)

    @contextmanager
    def sharding(
        self, device: torch.device | None = None, *, values: bool = True
    ) -> Iterator[None]:
        """Wrap the code that shards the model. After it, each rank has its own shards' values.

        Enter it once, on every rank, after the last stage that changes the model.

        Args:
            device: where the shards and the buffers go. By default, the device of the shards' mesh.
            values: False leaves the parameters unwritten, for a checkpoint to fill.
        """
        build, start = self.records[self.recipe.steps[0].name], time.perf_counter()
        self._meter.forget()
        try:
            with exclusive():
                self.feed.check_head(unwrap(self.network))
                step = Sharding(unwrap(self.network), self.context)
                with step.explained():
                    yield
                report = step.finish(device, values)
            add_to_record(build, self.ranks.exchange(report)[0])
            build["seconds"] = round(build["seconds"] + time.perf_counter() - start, 4)
        except BaseException as error:
            self.ranks.abort(error)
            self.fail(error)
            raise
        self._examined = True

    def construct(self) -> None:
        """Construct the model without the rest of build, for weights that come from elsewhere."""
        build = self.recipe.steps[0]
        with self._running(build):
            self.settle()

    def settle(self) -> None:
        """Run the pending fills, unless they wait for the shards."""
        if not self.context.awaits_shards:
            self.context.settle()

    def set_dtype(self) -> None:
        """Give a handed-in model build's `dtype`, where the rest of build does not run."""
        build: Any = self.recipe.steps[0].create()
        build.context = self.context
        if self.model is not None:
            build.set_dtype(unwrap(self.model))

    def replay(self, step: Step, stored: Record) -> Record:
        """Apply the plan in a stage's stored record, without planning and without a forward."""
        with self._running(step) as (stage, model, record):
            record.update(stored, name=step.name)
            self._meter.forget()
            self._has_replayed = True
            apply_plan(stage, Books(model, self.context), stored_plan(stage, stored), record)
        return self._ended(record)

    def inherit(self, step: Step, stored: Record, reason: str, *, repeated: bool) -> Record:
        """Skip a stage whose work the model has: from `earlier` if `repeated`, else restored."""
        stored = {**stored, "name": step.name}
        self.context.records.append(stored)
        if "plan" in stored and step.cls.adapt_context is not Stage.adapt_context:
            with self.recipe.imports():
                stage = step.create()
            stage.context = self.context
            stage.adapt_context(typed_plan(stage, stored_plan(stage, stored)))
        if repeated:
            self._repeated.add(step.name)
        else:
            self._inherited[step.name] = stored
        record = self.skip(step, reason)
        if step.kind == "mup" and passed(stored) and not repeated:  # its factors still apply
            record.update(stored, findings=[])
        return record

    def skip(self, step: Step, reason: str) -> Record:
        record = self.records[step.name]
        record.update(new_record(step.name, step.kind, step.effect), summary=[reason])
        if step.kind == "build" and self.model is not None:
            self.feed.equip(unwrap(self.model))
        return self._ended(record)

    def warn(self, step: Step, check: str, message: str) -> None:
        record = self.records[step.name]
        record["findings"] = [*record["findings"], finding(check, "warning", "", message)]

    def finish(self) -> Manifest:
        self.context.settle()
        if self.model is not None:
            self.feed.check_head(unwrap(self.model))
        self.feed.report(self.records[self.recipe.steps[0].name])
        self._meter.forget()
        if self.context.trains or self.context.optimizer is not None:
            build = self.records[self.recipe.steps[0].name]
            build["findings"] = build["findings"] + unheld_zeros(self.network, self.context.loaded)
        self._manifest["status"] = "passed"
        self.count()
        self._remember_changes()
        return self.manifest

    def remember(self) -> None:
        """Leave the run so far on the model, unless another run has added to it since we did."""
        if self.model is None or self.context.dry:
            return
        if self._left is None or self._left is history.remembered(self.model):
            history.remember(self.model, self.saved, self.context.loaded)
            self._left = history.remembered(self.model)

    def _remember_changes(self) -> None:
        """A run that only looked at a handed-in model leaves no trace on it."""
        build, *others = self.records.values()
        changed = any(passed(record) and record["effect"] != "check" for record in others)
        changed |= passed(build) and bool(build["changes"])
        changed |= self.context.loaded != self._loaded_at_start
        if changed or self._left is not None or not self.context.handed_in:
            self.remember()

    def add_metrics(self, metrics: dict[str, float]) -> None:
        """Record numbers that belong to the whole run, such as training's."""
        add_to_record(self._manifest, {"metrics": metrics})

    def add_record(self, record: Record) -> None:
        """List, after the stages, what failed outside any of them."""
        self._manifest["stages"].append(record)

    def annotate(self, key: str, value: Any) -> None:
        """Add a top-level key to the manifest."""
        self._manifest[key] = strict(value)

    def fail(self, error: BaseException) -> None:
        """Record the error that ends the run, and give the manifest to it."""
        self.feed.report(self.records[self.recipe.steps[0].name])
        failed = isinstance(error, CheckFailed)
        self._manifest["status"] = "failed" if failed else "error"
        if isinstance(error, RecipeError) and error.manifest is None:
            error.args = tuple(map(self.recipe.document.located, error.problems))
        if not failed:
            self._manifest["error"] = describe_error(error)
        self.count()
        self._remember_changes()
        if isinstance(error, TrainprepError):
            error.manifest = self.manifest

    @contextmanager
    def _running(self, step: Step) -> Iterator[tuple[Stage, nn.Module, Record]]:
        record, context, start = self.records[step.name], self.context, time.perf_counter()
        record.update(new_record(step.name, step.kind, step.effect))
        seed = derive_seed(context.seed, "stage", step.name)
        try:
            with exclusive(), self.recipe.imports(), isolated_rng(seed):
                if not step.cls.handles_deferred:
                    self.settle()
                stage = step.create()
                stage.context = context
                if self.model is None:
                    self.model = stage.construct(context)  # type: ignore[attr-defined]
                    context.loaded |= history.loaded_paths(Tree(self.model))
                with without_values(step, context):
                    yield stage, unwrap(self.model), record
                    if step.kind == "build":
                        self.feed.equip(unwrap(self.model))
            self.ranks.exchange()
        except BaseException as error:
            suggest_reordering(error, step, list(self.recipe.steps))
            self.ranks.abort(error)
            record["status"] = "failed" if isinstance(error, CheckFailed) else "error"
            record["seconds"] = round(time.perf_counter() - start, 4)
            if not isinstance(error, TrainprepError):
                error.add_note(f"Raised in the stage {step.name!r}.")
            self.settle()
            self.fail(error)
            raise
        record["status"], record["seconds"] = "passed", round(time.perf_counter() - start, 4)
        context.records.append(record)
        if step.kind == "build":
            self.count()

    def count(self) -> None:
        """Note the numbers of parameters, while the model still has them whole."""
        if self.model is not None and not is_flattened(tree := Tree(self.model)):
            total, trainable = count_parameters(tree)
            counts = self._manifest["parameters"]
            counts.update(before=counts.get("before", total), after=total, trainable=trainable)
            self._manifest["model"] = self._manifest["model"] or type(unwrap(self.model)).__name__

    def _changing_after(self, check: Step) -> list[str]:
        later = self.recipe.steps[self.recipe.steps.index(check) + 1 :]
        return [step.name for step in later if step.effect != "check"]

    def _stale_verify(self, verify: Step) -> list[Finding]:
        """A warning if stages change the model after the last verify."""
        later = self.recipe.steps[self.recipe.steps.index(verify) + 1 :]
        changing = self._changing_after(verify)
        if not changing or any(step.kind == "verify" for step in later):
            return []
        message = (
            f"the model changes after the last verify, in {listing(map(repr, changing))}, so what "
            f"trains is not what was checked. Add `before: {verify.name}` there."
        )
        return [finding("stale_verify", "warning", "", message)]


def raise_findings(record: Record) -> None:
    if errors := errors_of(record):
        lines = [f"{found.get('path') or 'the model'}: {found.get('message')}" for found in errors]
        more = [f"... and {len(lines) - 5} more, in the manifest."] if len(lines) > 5 else []
        more += [advice(found) for found in with_new_fix(errors)]
        raise CheckFailed(problem(f"stages.{record['name']}", "failed.", *lines[:5], *more))
