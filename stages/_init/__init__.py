"""The init stage: draw the weights that rules select."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Context, Stage
from trainprep.core._errors import Problems, RecipeError
from trainprep.core._random import derive_seed
from trainprep.core._trace.fake import fake_forward, needs_values
from trainprep.core._trace.lazy import (
    lazy_layers,
    lazy_shapes,
    materialise,
    materialise_shapes,
    rehearsal,
)
from trainprep.core._trace.probe import probe
from trainprep.core._walk import Tree
from trainprep.stages._init.functions import function_of
from trainprep.stages._init.options import InitOptions
from trainprep.stages._init.plan import InitPlan
from trainprep.stages._init.planning import Planner
from trainprep.stages._init.tensor import init_tensor
from trainprep.stages._init.writing import Writer

__all__ = ["Init", "init_tensor"]


class Init(Stage):
    effect = "values"
    discards_loaded = True
    Options = InitOptions
    Plan = InitPlan
    handles_deferred = True

    options: InitOptions

    def plan(self, model: nn.Module, context: Context) -> InitPlan:
        self._functions()
        tree = Tree(model)
        if not (context.has_batches and lazy_layers(tree)):
            return self._planned(tree)
        lazy = [node.path for node in tree.tensors if nn.parameter.is_lazy(node.value)]
        if context.dry:  # for good, since no apply follows and later stages need the shapes
            materialise_shapes(model, lazy_shapes(model, context.example(model, self.key)))
            return self._planned(Tree(model), lazy)
        with rehearsal(model):
            self._materialise(model)
            return self._planned(Tree(model), lazy)

    def apply(self, model: nn.Module, plan: InitPlan) -> InitPlan:
        if plan.materialised is not None:
            self._materialise(model)
        return Writer(model, self._functions(), self.context, self.key).write(plan.changes)

    def _planned(self, tree: Tree, lazy: list[str] | None = None) -> InitPlan:
        plan = Planner(tree, self.options, self.context, self.key).plan
        if lazy:
            sized = [path for path in lazy if not nn.parameter.is_lazy(tree[path].value)]
            plan.materialised = {path: list(tree[path].value.shape) for path in sized}
        if rule := next((c.rule for c in plan.changes if c.scheme == "lsuv"), None):
            self._try_batch(tree.root.value, f"{self.key}.rules.{rule}.scheme")
        if self.context.dry:
            for change in plan.changes:
                for path in change.stored_paths or [change.path]:
                    self.context.loaded.difference_update(tree[path].aliases)
        return plan

    def _functions(self) -> dict[str, Callable[..., Any]]:
        functions, problems = {}, Problems()
        for name, rule in self.options.rules.items():
            if isinstance(rule.scheme, dict):
                with problems.collect():
                    key = f"{self.key}.rules.{name}.scheme"
                    functions[name] = function_of(rule.scheme, self.context, key)
        problems.raise_any()
        return functions

    def _materialise(self, model: nn.Module) -> None:
        self.context.settle()
        batch = self.context.example(model, self.key)
        materialise(model, batch, derive_seed(self.context.seed, "lazy"))

    def _try_batch(self, model: nn.Module, key: str) -> None:
        """lsuv measures after it has drawn, which is too late to find that the batch is wrong."""
        self.context.require_values(key, "`lsuv` measures the outputs of the drawn weights")
        if not self.context.dry:
            batch = next(self.context.batches(model, 1, key))
            self.context.settle()
            with probe(model), torch.no_grad():
                batch.run(model)
            return
        batch = self.context.example(model, key)
        try:
            with fake_forward(model) as fake:
                batch.map(fake).run(model)
        except RecipeError as error:
            if not needs_values(error):
                raise
