"""The mup stage: scale init and rates with the width, so that a tuned rate carries over."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import nn

from trainprep._protocol import Context, Finding, Stage, finding
from trainprep._protocol.variant import Values, Variant
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError, counted, listing, problem
from trainprep.core._mup import Factors, by_factors, kind_of
from trainprep.core._random import derive_seed
from trainprep.core._timed import ever_trainable
from trainprep.core._walk import Tree
from trainprep.stages._mup.classes import Classes, Side
from trainprep.stages._mup.coordinates import Training, faults, fitted
from trainprep.stages._mup.options import CoordinateCheck, MupOptions
from trainprep.stages._mup.plan import MupPlan, Scaled
from trainprep.stages._mup.values import Weights, set_multipliers
from trainprep.stages._mup.wiring import wiring_of

_NO_EFFECT = "Use the key in `model`, as in `width: ${vars.width}`, or override `model.` itself."


class Mup(Stage):
    effect = "values"
    Options = MupOptions
    Plan = MupPlan
    handles_deferred = True

    options: MupOptions

    def plan(self, model: nn.Module, context: Context) -> MupPlan:
        plan, check = MupPlan(treat_as=self.options.treat_as), self.options.coordinate_check
        if self.options.scale:
            self._plan_scaling(model, plan)
        else:
            plan.summary.append("`scale: false`: the model and the rates stay as they are")
        if check is not None and context.dry:
            plan.summary.append("the coordinate check needs the weights' values")
        elif check is not None:
            with torch.inference_mode(False), torch.enable_grad():
                self._check(check, plan)
        return plan

    def apply(self, model: nn.Module, plan: MupPlan) -> None:
        Weights(Tree(model), self.context.deferred).multiply(plan.changes)

    def _variant(self, overrides: Sequence[str], key: str, values: Values, seed: int) -> Variant:
        assert self.context.variant is not None
        if values == "pending":
            with suppress(RecipeError):  # a stage such as narrow may have to measure weights
                return self.context.variant(overrides, f"{self.key}.{key}", values, seed)
            values = "drawn"
        return self.context.variant(overrides, f"{self.key}.{key}", values, seed)

    @cached_property
    def _base(self) -> Variant:
        values: Values = "none" if self.context.dry else "pending"
        return self._variant(self.options.base, "base", values, self.context.seed)

    @cached_property
    def _base_side(self) -> Side:
        base, context = self._base, self.context
        side = self._side(base.model, base.batch, None)
        if side.wiring is None and context.has_batches and not context.dry:
            base = self._variant(self.options.base, "base", "drawn", context.seed)
            return self._side(base.model, base.batch, lambda: None)
        return side

    @cached_property
    def _base_weights(self) -> Weights:
        return Weights(Tree(self._base.model), self._base.deferred)

    def _side(
        self, model: nn.Module, batch: Callable[[], Batch], settle: Callable[[], None] | None
    ) -> Side:
        return Side(
            Tree(model), wiring_of(model, batch(), settle) if self.context.has_batches else None
        )

    def _plan_scaling(self, model: nn.Module, plan: MupPlan) -> None:
        context, key, tree = self.context, f"{self.key}.base", Tree(model)
        if _shapes(tree) != _shapes(Tree(self._base.model)):
            settle = None if context.weightless else context.settle
            side = self._side(model, lambda: context.example(model, key), settle)
            classes = Classes(side, self._base_side, key)
            if side.wiring is None or self._base_side.wiring is None:
                plan.unknown = (
                    "No forward could be traced, so a head size that grows is not seen, and a tied "
                    "readout is taken to follow the last norm."
                    + ("" if context.has_batches else " Add `inputs` or `data`.")
                )
            plan.findings += self._later_inits()
        elif self._base.differs:
            raise RecipeError(problem(key, "changes the shape of no parameter.", _NO_EFFECT))
        else:
            classes = Classes(Side(tree, None), Side(tree, None), key)
            plan.changes, plan.summary = classes.changes, ["at the base width: nothing changes"]
            return
        plan.changes, counts = classes.changes, Counter(c.rule for c in classes.changes)
        plan.summary += [", ".join(f"{count:,} {name}" for name, count in counts.items())]
        plan.summary += classes.summary
        plan.findings += classes.findings
        self._plan_values(tree, plan)

    def _plan_values(self, tree: Tree, plan: MupPlan) -> None:
        context = self.context
        fresh = [change for change in plan.changes if change.path not in context.loaded]
        if kept := len(plan.changes) - len(fresh):
            plan.summary += [f"{counted(kept, 'loaded tensor')} not rescaled: only the rates are"]
        if context.dry:
            return
        unexplained = set_multipliers(fresh, Weights(tree, context.deferred), self._base_weights)
        drawn = {c["path"] for r in context.records if r["kind"] == "init" for c in r["changes"]}
        if context.handed_in and (strange := [c.path for c in unexplained if c.path not in drawn]):
            for change in fresh:
                change.multiplied = change.multiplied if change.path in drawn else None
            message = (
                f"{listing(strange, 3)} do not look drawn as the base model's are, so the weights "
                "that were handed in are not rescaled: only the rates are. If they are trained, "
                "set `stages.build.loaded: true`; if not, draw them with an init stage."
            )
            plan.findings.append(finding("mup_values", "warning", strange[0], message))
        count = sum(change.multiplied not in (None, 1) for change in fresh)
        plan.summary += [f"rescaled {counted(count, 'tensor')}"] if fresh else []

    def _later_inits(self) -> list[Finding]:
        entries = list(self.context.recipe["stages"].items())
        later = entries[[name for name, _ in entries].index(self.name) + 1 :]
        inits = [name for name, entry in later if str(entry.get("kind") or name).lower() == "init"]
        text = f"{listing(inits)} runs later, and what it draws is not scaled. "
        return [finding("mup_order", "warning", "", f"{text}Add `after: {n}`.") for n in inits[-1:]]

    def _check(self, check: CoordinateCheck, plan: MupPlan) -> None:
        context, key = self.context, f"{self.key}.coordinate_check"
        training, runs, growing = Training(context, check.steps, key), [], self._growing(check)
        for value in context.progress(check.values, "coordinate check", len(check.values)):
            runs.append(list[dict[str, float]]())
            changes: list[Scaled] = []
            for seed in (derive_seed(context.seed, "width", at) for at in range(check.seeds)):
                variant = self._at(check, value, "drawn", seed)
                tree = Tree(variant.model)
                if self.options.scale:
                    changes = changes or self._classes_of(variant, key)
                    weights = Weights(tree, None)
                    set_multipliers(changes, weights, self._base_weights)
                    weights.multiply(changes)
                # In 16 bits, a few small steps are lost in rounding.
                is_half = any(node.value.dtype.itemsize == 2 for node in tree.parameters)
                variant.model.to(context.device, torch.float32 if is_half else None)
                tree = Tree(variant.model)
                optimizer = self._optimizer(variant, tree, changes, growing)
                runs[-1].append(training.changes(tree, variant.batch(), optimizer, seed))
        plan.coordinate_check = result = fitted(check, runs)
        advice = "Without `scale: false`, muP scales it."
        if self.options.scale:
            advice = "See its class in the changes, and any factor in its code that has the width."
        plan.findings += faults(result, runs, advice)
        if result.layers:
            worst = max(result.layers, key=lambda layer: layer.slope)
            plan.metrics["slope"] = worst.slope
            plan.summary.append(
                f"coordinate check of {counted(len(result.layers), 'layer')}"
                f"{'' if training.has_own_loss else ', on random targets'}: "
                f"the steepest slope is {worst.slope:z.2f}, of {worst.path or 'the output'}"
            )

    def _growing(self, check: CoordinateCheck) -> set[str]:
        """Only these train: the steady change of a readout's bias would hide its matrix's."""
        first, second = (
            _shapes(Tree(self._at(check, value, "pending", self.context.seed).model))
            for value in (check.values[0], check.values[-1])
        )
        if not (paths := {path for path, shape in first.items() if shape != second.get(path)}):
            text = f"{check.key} changes the shape of no parameter."
            raise RecipeError(problem(f"{self.key}.coordinate_check.key", text, _NO_EFFECT))
        return paths

    def _at(self, check: CoordinateCheck, width: int, values: Values, seed: int) -> Variant:
        return self._variant([f"{check.key}={width}"], "coordinate_check", values, seed)

    def _classes_of(self, variant: Variant, key: str) -> list[Scaled]:
        side = self._side(variant.model, variant.batch, lambda: None)
        return Classes(side, self._base_side, key).changes

    def _optimizer(
        self, variant: Variant, tree: Tree, changes: list[Scaled], growing: set[str]
    ) -> torch.optim.Optimizer:
        if not (parameters := [n.value for n in ever_trainable(tree) if n.path in growing]):
            text = "has nothing to train: all that grows with the width is frozen."
            raise RecipeError(problem(f"{self.key}.coordinate_check", text))
        optimizer = variant.optimizer([{"params": parameters}])
        cls = type(optimizer)
        if (kind := kind_of(cls) or self.options.treat_as) is None:
            return optimizer
        factors = {id(tree[c.path].value): Factors.of(dict(c), cls, kind) for c in changes}
        members, given = by_factors(parameters, factors), optimizer.param_groups[0]
        return variant.optimizer([{"params": own, **f.scaled(given)} for f, own in members.items()])


def _shapes(tree: Tree) -> dict[str, torch.Size | None]:
    is_lazy = nn.parameter.is_lazy
    return {n.path: None if is_lazy(n.value) else n.value.shape for n in tree.parameters}
