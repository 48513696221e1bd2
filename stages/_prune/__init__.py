"""The prune stage: keep what computes the fetched values from the fed ones, and drop the rest."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from trainprep._protocol import Context, Stage, finding
from trainprep.core import RecipeError, Tree
from trainprep.core._cut.surgery import make_cut
from trainprep.core._errors import problem
from trainprep.core._trace.fake import needs_values
from trainprep.stages._prune.batches import feed_batches
from trainprep.stages._prune.cutter import Cutter
from trainprep.stages._prune.entries import edits_undone
from trainprep.stages._prune.features import make_feed_only
from trainprep.stages._prune.options import PruneOptions
from trainprep.stages._prune.recorder import record
from trainprep.stages._prune.recording import Request, Sources, named_inputs
from trainprep.stages._prune.removal import plan_removal, remove
from trainprep.stages._prune.report import describe, flops_in, total_lines, totals


class Prune(Stage):
    effect = "structure"
    Options = PruneOptions

    def plan(self, model: nn.Module, context: Context) -> dict[str, Any]:
        plan: dict[str, Any] = {
            "changes": [],
            "findings": [],
            "summary": [],
            "removal": None,
            "cut": None,
        }
        tree = Tree(model)
        with ExitStack() as undo:
            if self.options.remove:
                undo.enter_context(edits_undone(model))
                _merge(plan, self._plan_removal(model, context))
            if self.options.cuts:
                before = plan.get("flops")
                _merge(plan, self._plan_cut(model, context))
                if before and "flops" in plan:
                    plan["flops"]["before"] = before["before"]
        if "unknown" not in plan:
            plan |= totals(tree, plan["changes"])
            plan["summary"] += total_lines(plan)
            names = [name for name in ("parameters", "bytes", "flops") if name in plan]
            plan["metrics"] = {name: plan[name]["after"] for name in names}
        return plan

    def apply(self, model: nn.Module, plan: dict[str, Any]) -> None:
        if plan["removal"]:
            remove(model, plan["removal"])
        if plan["cut"]:
            make_cut(model, plan["cut"])
        self.adapt_context(plan)

    def adapt_context(self, plan: dict[str, Any]) -> None:
        """Give later stages batches that the cut model accepts."""
        if plan["cut"] and plan["cut"]["feeds"]:
            feed_batches(self.context, plan["cut"])

    def _plan_removal(self, model: nn.Module, context: Context) -> dict[str, Any]:
        key = f"{self.key}.remove"
        if not context.has_batches:
            return plan_removal(model, self.options.remove, key)
        before = _flops(model, context, key)
        plan = plan_removal(model, self.options.remove, key)
        try:
            after = _flops(model, context, key)
        except RecipeError as error:
            text = "the model no longer runs without these entries."
            cause = [line.strip() for line in str(error).splitlines()[1:2]]
            raise RecipeError(problem(key, text, *cause)) from error
        known = before is not None and after is not None
        return plan | ({"flops": {"before": before, "after": after}} if known else {})

    def _plan_cut(self, model: nn.Module, context: Context) -> dict[str, Any]:
        cutter = Cutter(model, self.options, context, self.name)
        try:
            cutter.observe()
        except RecipeError as error:
            if not (context.dry and needs_values(error)):
                raise
            unknown = (
                "the forward depends on values, so only a real run can tell what the cut drops."
            )
            return {"cut": cutter.bare_cut(), "unknown": unknown}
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
            return {"findings": [finding("mismatch", "error", path, message)], "changes": []}
        return {"cut": draft.cut, **describe(cutter, draft)}


def _merge(plan: dict[str, Any], part: dict[str, Any]) -> None:
    for key, value in part.items():
        plan[key] = plan[key] + value if key in ("changes", "findings", "summary") else value


def _flops(model: nn.Module, context: Context, key: str) -> int | None:
    """Run the example batch, and count. None if that takes values which `mode=plan` lacks."""
    batch = context.example(model, key)
    request = Request(frozenset(), frozenset(), frozenset(), drop_unseen=False)
    sources = Sources(Tree(model), named_inputs(model, batch), ())
    try:
        return flops_in(record(model, batch, request, sources, training=False, dry=context.dry))
    except RecipeError as error:
        if context.dry and needs_values(error):
            return None
        raise
