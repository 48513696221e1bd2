"""The prune stage: keep what computes the fetched values from the fed ones, and drop the rest."""

from contextlib import nullcontext

from torch import nn

from trainprep._protocol import Context, Stage, finding
from trainprep.core import RecipeError, Tree
from trainprep.core._cut.surgery import make_cut
from trainprep.core._trace.fake import needs_values
from trainprep.core._trace.ordinary import with_ordinary_tensors
from trainprep.stages._prune.batches import feed_batches
from trainprep.stages._prune.cutter import Cutter
from trainprep.stages._prune.features import make_feed_only
from trainprep.stages._prune.options import PruneOptions
from trainprep.stages._prune.plan import PrunePlan, Total
from trainprep.stages._prune.recorder import record
from trainprep.stages._prune.recording import Request, Sources, named_inputs
from trainprep.stages._prune.removal import remove, undone
from trainprep.stages._prune.report import add_totals, describe, sizes
from trainprep.stages._prune.runs import Runs
from trainprep.stages._prune.shortening import plan_removal


class Prune(Stage):
    effect = "structure"
    discards_loaded = True
    Options = PruneOptions
    Plan = PrunePlan

    def plan(self, model: nn.Module, context: Context) -> PrunePlan:
        with with_ordinary_tensors(model) as tree:
            return self._plan(model, tree, context)

    def _plan(self, model: nn.Module, tree: Tree, context: Context) -> PrunePlan:
        plan = PrunePlan(changes=[], findings=[], summary=[], removal=None, cut=None)
        first = None
        # The cut is planned on the shortened model.
        with undone(tree) if self.options.remove else nullcontext():
            if self.options.remove:
                first = sizes(tree)
                self._plan_removal(plan, model, context)
                tree = Tree(model)
            removed = len(plan.changes)
            if not self.options.cuts or self._plan_cut(plan, model, context):
                last = sizes(tree, plan.changes[removed:])
                add_totals(plan, first or last, last)
        return plan

    def apply(self, model: nn.Module, plan: PrunePlan) -> None:
        if plan.removal:
            remove(model, plan.removal)
        if plan.cut:
            make_cut(model, plan.cut)
        self.adapt_context(plan)

    def adapt_context(self, plan: PrunePlan) -> None:
        """Give later stages batches that the cut model accepts."""
        if plan.cut and plan.cut["feeds"]:
            feed_batches(self.context, plan.cut)

    def _plan_removal(self, plan: PrunePlan, model: nn.Module, context: Context) -> None:
        key = f"{self.key}.remove"
        before = _flops(model, context, key)
        plan_removal(plan, Runs(model, context, key), self.options)
        after = _flops(model, context, key)
        if before is not None and after is not None:
            plan.flops = Total(before=before, after=after)

    def _plan_cut(self, plan: PrunePlan, model: nn.Module, context: Context) -> bool:
        """Returns whether it is known what the cut drops."""
        cutter = Cutter(model, self.options, context, self.name)
        try:
            cutter.observe()
        except RecipeError as error:
            if not (context.dry and needs_values(error)):
                raise
            plan.cut = cutter.bare_cut()
            plan.unknown = (
                "the forward depends on values, so only a real run can tell what the cut drops."
            )
            return False
        draft, mismatch = cutter.accepted()
        if self.options.feed_only and not mismatch:
            make_feed_only(cutter, draft)
            mismatch = cutter.mismatch(draft, cutter.batch, cutter.seen)
        if mismatch:
            message = (
                f"the cut does not agree with the original: {mismatch.rstrip('.')}. "
                "Values that pass outside PyTorch's operators cannot be followed: name the layers "
                "that make them in `keep`. A forward must also repeat itself when seeded."
            )
            path = next((value.path for value in cutter.fetches), "")
            plan.findings.append(finding("mismatch", "error", path, message))
        else:
            plan.cut = draft.cut
            describe(plan, cutter, draft)
            if context.awaits_shards:
                plan.unknown = "Whether the cut gives the original's outputs: that needs values."
        return True


def _flops(model: nn.Module, context: Context, key: str) -> int | None:
    """Run the example batch, and count. None without one, or without values that it takes."""
    if not context.has_batches:
        return None
    batch = context.example(model, key)
    request = Request(Sources(Tree(model), named_inputs(model, batch)))
    try:
        return record(model, batch, request, training=False, dry=context.weightless).total_flops
    except RecipeError as error:
        if context.weightless and needs_values(error):
            return None
        raise
