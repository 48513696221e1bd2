"""The one runner behind `prepare`, the callbacks and the command."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainprep import _data
from trainprep._manifest import (
    Manifest,
    Record,
    add_to_record,
    count_parameters,
    describe_error,
    errors_of,
    new_manifest,
    new_record,
)
from trainprep._plain import decoded, encoded, plain
from trainprep._protocol import Context, Stage, finding
from trainprep._recipe import Recipe, Step
from trainprep._recipe.inputs import random_batches
from trainprep._recipe.recipe import with_seed
from trainprep._recipe.resolve import redacted, unredacted
from trainprep._targets import instantiate
from trainprep.core._errors import CheckFailed, RecipeError, TrainprepError, listing, problem
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._walk import unwrap

#: Computes a value on one rank and gives it to all, errors included.
Share = Callable[[Callable[[], Any]], Any]

REPLAYED = ("structure", "attributes")


class Run:
    """One pass of a recipe over one model, a stage at a time.

    Call `execute`, `replay` or `skip` for each of `recipe.steps` in order, then `finish`. The
    manifest is complete at every moment, also after an error.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module | None = None,
        inputs: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        dry: bool = False,
        share: Share = lambda compute: compute(),
    ) -> None:
        seed = recipe.settings.seed
        seed = share(torch.initial_seed) if seed is None else seed
        self.recipe, self.share = with_seed(recipe, seed), share
        #: None until build has constructed it. A handed-in model keeps its wrappers.
        self.model = model
        self._manifest = new_manifest("plan" if dry else recipe.settings.mode, seed)
        self.records = {s.name: new_record(s.name, s.kind, s.effect) for s in recipe.steps}
        self._manifest["stages"] = list(self.records.values())
        self.context = Context(
            seed, self.recipe.data, instantiate, model is not None, dry, optimizer=optimizer
        )
        if inputs is not None:
            self.context.inputs = lambda: [_data.handed_batch(inputs)]
        elif recipe.inputs:
            self.context.inputs = lambda: random_batches(recipe.inputs, seed)
        if recipe.settings.data is not None:
            self.context.data = lambda: _data.loader_batches(self._loader, recipe.settings.batch)

    @functools.cached_property
    def data(self) -> Any:
        """What the recipe's `data` constructs, made on first use."""
        assert self.recipe.settings.data is not None
        with self.recipe.imports(), isolated_rng(derive_seed(self.context.seed, "data")):
            return instantiate(self.recipe.settings.data, "data")

    @functools.cached_property
    def _loader(self) -> Any:
        return _data.train_loader(self.data, self.recipe.settings.batch)

    @property
    def manifest(self) -> Manifest:
        """The manifest so far, without the values of environment variables."""
        manifest: Manifest = redacted(self._manifest, self.recipe.environment)
        return manifest

    def execute(self, step: Step) -> Record:
        """Plan a stage and apply it. Raises CheckFailed if it finds an error."""
        if self.context.dry and step.effect == "check":
            return self.skip(step, "needs the weights' values")
        with self._running(step) as (stage, model, record):
            plan = self.share(lambda: _planned(stage, model, self.context))
            add_to_record(record, plan)
            if step.kind == "verify":
                record["findings"] += self._changed_later(step)
            _raise_findings(record)
            if step.effect in REPLAYED:
                record["plan"] = encoded(plan)
            if not self.context.dry or step.effect in REPLAYED or step.kind == "build":
                _apply(stage, model, plan, record)
        return record

    def replay(self, step: Step, stored: Record) -> Record:
        """Apply the plan in a stage's stored record, without planning and without a forward."""
        with self._running(step) as (stage, model, record):
            record.update(stored)
            stage.apply(model, decoded(unredacted(stored["plan"], stage.key)))
        return record

    def skip(self, step: Step, reason: str) -> Record:
        record = self.records[step.name]
        record.update(new_record(step.name, step.kind, step.effect), summary=[reason])
        return record

    def finish(self) -> Manifest:
        self.context.settle()
        self._manifest["status"] = "passed"
        self._count()
        return self.manifest

    def add_metrics(self, metrics: dict[str, float]) -> None:
        """Record numbers that belong to the whole run, such as training's."""
        add_to_record(self._manifest, {"metrics": metrics})

    def fail(self, error: BaseException) -> None:
        """Record the error that ends the run, and give the manifest to it."""
        failed = isinstance(error, CheckFailed)
        self._manifest["status"] = "failed" if failed else "error"
        if isinstance(error, RecipeError) and error.manifest is None:
            error.args = tuple(map(self.recipe.document.located, error.problems))
        if not failed:
            self._manifest["error"] = describe_error(error)
        self._count()
        if isinstance(error, TrainprepError):
            error.manifest = self.manifest

    @contextmanager
    def _running(self, step: Step) -> Iterator[tuple[Stage, nn.Module, Record]]:
        record, context, start = self.records[step.name], self.context, time.perf_counter()
        record.update(new_record(step.name, step.kind, step.effect))
        try:
            with self.recipe.imports(), isolated_rng(derive_seed(context.seed, "stage", step.name)):
                if not step.cls.handles_deferred:
                    context.settle()
                stage = step.create()
                stage.context = context
                if self.model is None:
                    self.model = stage.construct(context)  # type: ignore[attr-defined]
                yield stage, unwrap(self.model), record
        except BaseException as error:
            record["status"] = "failed" if isinstance(error, CheckFailed) else "error"
            record["seconds"] = round(time.perf_counter() - start, 4)
            if not isinstance(error, TrainprepError):
                error.add_note(f"Raised in the stage {step.name!r}.")
            context.settle()
            self.fail(error)
            raise
        record["status"], record["seconds"] = "passed", round(time.perf_counter() - start, 4)
        context.records.append(record)
        if step.kind == "build":
            self._count()

    def _count(self) -> None:
        if self.model is not None:
            total, trainable = count_parameters(self.model)
            counts = self._manifest["parameters"]
            counts.update(before=counts.get("before", total), after=total, trainable=trainable)
            self._manifest["model"] = self._manifest["model"] or type(unwrap(self.model)).__name__

    def _changed_later(self, verify: Step) -> list[dict[str, Any]]:
        later = self.recipe.steps[self.recipe.steps.index(verify) + 1 :]
        changing = [step.name for step in later if step.effect != "check"]
        if not changing or any(step.kind == "verify" for step in later):
            return []
        message = (
            f"the model changes after the last verify, in {listing(map(repr, changing))}, so what "
            f"trains is not what was checked. Add `before: {verify.name}` there."
        )
        return [finding("stale_verify", "warning", "", message)]


def _planned(stage: Stage, model: nn.Module, context: Context) -> Any:
    plan = stage.plan(model, context)
    try:
        return plain(plan)
    except TypeError as error:
        hint = "Refer to layers and tensors by path, so that the plan can be stored."
        raise TrainprepError(problem(stage.key, f"in its plan, {error}.", hint)) from None


def _apply(stage: Stage, model: nn.Module, plan: Any, record: Record) -> None:
    outcome: object = stage.apply(model, plan)
    if isinstance(outcome, nn.Module) and outcome is not model:
        hint = "A stage changes the model in place."
        raise TrainprepError(problem(stage.key, "its apply returned another module.", hint))
    if isinstance(outcome, dict):
        add_to_record(record, outcome)
        _raise_findings(record)


def _raise_findings(record: Record) -> None:
    if errors := errors_of(record):
        lines = [f"{found.get('path') or 'the model'}: {found.get('message')}" for found in errors]
        more = [f"... and {len(lines) - 5} more, in the manifest."] if len(lines) > 5 else []
        raise CheckFailed(problem(f"stages.{record['name']}", "failed.", *lines[:5], *more))
