"""The narrow stage: fewer hidden units, channels and heads, and a narrower residual stream."""

from contextlib import suppress

import torch
from torch import nn

from trainprep._protocol import Context, Stage
from trainprep.core import Batch, RecipeError, Tree
from trainprep.core._adapters import adapted_layers
from trainprep.core._configs import dummy_batch
from trainprep.core._errors import problem
from trainprep.core._trace.fake import needs_values
from trainprep.core._trace.ordinary import with_ordinary_tensors
from trainprep.stages._narrow.choice import Choice, Request
from trainprep.stages._narrow.config import with_true_config
from trainprep.stages._narrow.experts import Stack, stack_of
from trainprep.stages._narrow.follower import Escapes, Follower
from trainprep.stages._narrow.forwards import Forwards
from trainprep.stages._narrow.groups import Coupling
from trainprep.stages._narrow.importance import Importance
from trainprep.stages._narrow.labels import OUTPUT, Links
from trainprep.stages._narrow.options import NarrowOptions
from trainprep.stages._narrow.plan import NarrowPlan
from trainprep.stages._narrow.proof import Pass, Prover
from trainprep.stages._narrow.report import (
    describe_experts,
    describe_narrowed,
    describe_unused,
    describe_whole,
)
from trainprep.stages._narrow.surgery import set_sizes, slice_tensors


class Narrow(Stage):
    effect = "structure"
    discards_loaded = True
    Options = NarrowOptions
    Plan = NarrowPlan

    def plan(self, model: nn.Module, context: Context) -> NarrowPlan:
        context.require_values(self.key, "narrow ranks units by the weights' values")
        with with_ordinary_tensors(model) as tree:
            return self._plan(model, tree, context)

    def _plan(self, model: nn.Module, tree: Tree, context: Context) -> NarrowPlan:
        plan = NarrowPlan(changes=[], findings=[], summary=[], sizes=[], groups=[], whole=[])
        self._refuse_unfit(tree)
        choice = Choice(tree, self.options.rules, self.key)
        forwards = Forwards(model, tree, self._example(model, context), context.dry)
        links = Links(tree)
        try:
            passes = _follow(links, forwards)
        except RecipeError as error:
            if not (context.dry and needs_values(error)):
                raise
            plan.unknown = "the forward depends on values, so only a real run can tell what goes."
            return plan
        coupling = Coupling(links)
        requests = choice.requests(coupling.groups)
        stacks = {r.group: stack for r in requests if (stack := _stack(r, coupling))}
        own = {r.group for r in requests if r.rule.per_expert and not context.dry}
        apart = {group: stack for group, stack in stacks.items() if group in own}
        importance = Importance(coupling, forwards, context, self.key, self.options.batches, apart)
        prover = Prover(coupling, forwards, importance, passes)
        prover.settle([request for request in requests if request.shrinks], choice)
        plan.changes = prover.proved.slices
        plan.sizes, plan.findings = with_true_config(prover)
        describe_narrowed(plan, prover, importance, context.dry)
        describe_experts(plan, prover, importance, stacks, context.dry)
        describe_whole(plan, requests, prover)
        describe_unused(plan, links, choice)
        if context.dry:
            plan.unknown = "only a real run can tell which units stay, and check their values."
        return plan

    @torch.inference_mode(False)  # new weights made there could not train
    def apply(self, model: nn.Module, plan: NarrowPlan) -> None:
        tree = Tree(model, tensors=False)
        for edit in plan.sizes:
            tree[edit.module]  # a plan for another model must fail before it changes any
        slice_tensors(model, plan.changes, self.key)
        set_sizes(model, plan.sizes)

    def _refuse_unfit(self, tree: Tree) -> None:
        if adapted := adapted_layers(tree):
            text = f"cannot narrow a model with adapters, as at {adapted[0].path}."
            hint = "Narrow it before the adapters are added, or merge them first."
            raise RecipeError(problem(self.key, text, hint))
        if isinstance(tree.root.value, torch.jit.ScriptModule):
            text = "cannot narrow a TorchScript model, whose sizes are compiled in."
            hint = "Narrow the `nn.Module` that it was made from, and script or trace the result."
            raise RecipeError(problem(self.key, text, hint))

    def _example(self, model: nn.Module, context: Context) -> Batch:
        """transformers' models bring a batch that shows the coupling, but not what matters."""
        if context.has_batches:
            return context.example(model, self.key)
        hint = "Add `data`, or `inputs`, such as `inputs: {x: {shape: [8, 3, 64, 64]}}`."
        if (batch := dummy_batch(model)) is None:
            text = "needs an example batch, to find the channels that go together."
            raise RecipeError(problem(self.key, text, hint))
        for name, rule in self.options.rules.items():
            if rule.by in ("activation", "gradient"):
                key, other = f"{self.key}.rules.{name}.by", "Or use `by: magnitude`."
                raise RecipeError(problem(key, f"`{rule.by}` needs a batch.", hint, other))
        return batch


def _stack(request: Request, coupling: Coupling) -> Stack | None:
    is_ranked = request.shrinks and request.rule.by != "random"
    return stack_of(request.group, coupling) if is_ranked else None


def _follow(links: Links, forwards: Forwards) -> list[Pass]:
    """Link the labels in both modes. Returns the forwards that a narrowed model must pass."""

    def run(training: bool) -> None:
        follower = Follower(links, forwards.dry)
        for result in forwards.run(follower, Escapes(follower), training=training):
            links.pin(follower.maps(result), OUTPUT)

    try:
        run(training=False)
    except RecipeError:
        if not forwards.is_half:
            raise
        forwards.converts_all = True
        run(training=False)
    passes = [Pass(training=False, exact=not forwards.dry)]
    in_eval = len(links.used)
    if forwards.has_train_mode:
        with suppress(RecipeError):  # training may need targets that the batch lacks
            run(training=True)
            passes.append(Pass(training=True, exact=len(links.used) > in_eval and not forwards.dry))
    if forwards.is_half and all(each.exact for each in passes):
        passes.append(Pass(training=False, exact=False))
    return passes
