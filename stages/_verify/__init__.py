"""The verify stage: run the model on a few batches, and say what would doom its training."""

from collections.abc import Iterable

from torch import nn

from trainprep._protocol import Context, Stage, finding
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError
from trainprep.core._lockstep import lockstep
from trainprep.core._timed import all_thawed
from trainprep.core._trace.sharded import holds_shards, resharded
from trainprep.core._walk import Tree
from trainprep.stages._verify import (
    bounds,
    coverage,
    finite,
    gradients,
    inputs,
    leaks,
    objective,
    parameters,
    remedies,
    report,
    scale,
    stuck,
    trained,
    units,
)
from trainprep.stages._verify import weights as weight_checks
from trainprep.stages._verify.findings import as_findings
from trainprep.stages._verify.options import VerifyOptions
from trainprep.stages._verify.rerun import Rerun
from trainprep.stages._verify.survey import Surveyor
from trainprep.stages._verify.turns import shared_batches


class Verify(Stage):
    """Checks outputs, weights and gradients. It leaves no trace on the model."""

    effect = "check"
    Options = VerifyOptions
    Plan = report.VerifyPlan
    options: VerifyOptions

    def plan(self, model: nn.Module, context: Context) -> report.VerifyPlan:
        # Thawed, or what a thaw brings would show only hours later.
        with resharded(Tree(model)) as tree, all_thawed(tree):
            rules = bounds.MatchedRules(tree, self.options.rules, f"{self.key}.rules")
            if not holds_shards(tree):
                return self._check(tree, context, rules)
            with lockstep(same_passes=True):
                return self._check_shards(tree, context, rules)

    def _check_shards(
        self, tree: Tree, context: Context, rules: bounds.MatchedRules
    ) -> report.VerifyPlan:
        batches, rank, parting = shared_batches(tree, context, rules, self.options, self.key)
        whose = f"The batches are those of rank {rank}."
        try:
            plan = self._check(tree, context, rules, batches)
        except RecipeError as error:
            if rank:
                error.args = (*error.args[:-1], error.problems[-1].with_hints(whose))
            raise
        if rank is not None:
            plan.summary.append(f"all ranks ran the batches of rank {rank}, after their own")
        for found in plan.findings if rank else ():
            found.update(message=f"{found['message']} {whose}", rank=rank)  # type: ignore[call-arg]
        if parting is not None:
            text = f"on their own batches, {parting} Training would hang or mix up weights."
            plan.findings.append(finding("sharded", "warning", "", text))
        return plan

    def _check(
        self,
        tree: Tree,
        context: Context,
        rules: bounds.MatchedRules,
        batches: Iterable[Batch] = (),
    ) -> report.VerifyPlan:
        survey = Surveyor(tree, context).run(self.options, self.key, batches)
        faults = [*finite.check(survey), *rules.check(survey), *bounds.own_ranges(survey)]
        faults += units.check(survey)
        faults += trained.without_grown(weight_checks.check(survey, faults), survey, context)
        faults += [*scale.check(survey, faults)]
        faults += [*gradients.check(survey, faults), *coverage.check(survey)]
        faults += [*parameters.check(survey, context), *inputs.check_scale(survey)]
        faults += objective.check(survey)
        checks, rerun = self.options.checks, Rerun(survey, context)
        if "never_trains" in checks:
            faults += stuck.check(survey, rerun, faults)
        if "pad_token" in checks:
            faults += inputs.check_padding(survey, rerun)
        faults += leaks.check(survey, rerun, checks)
        findings = as_findings(faults, survey, context, self.options.on_fail)
        plan = report.plan(survey, rules, self.options.judged(findings))
        plan.unchecked = objective.unchecked(survey, checks)
        plan.summary += filter(None, [plan.unchecked, *self.options.idle(checks)])
        if self.options.fixes and survey.is_sharded:
            plan.summary += remedies.untried(plan.findings)
        elif self.options.fixes:
            remedies.propose(survey, faults, plan.findings, context)
        return plan
