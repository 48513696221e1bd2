"""The verify stage: run the model on a few batches, and say what would doom its training."""

from torch import nn

from trainprep._protocol import Context, Stage
from trainprep.core._timed import all_thawed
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


class Verify(Stage):
    """Checks outputs, weights and gradients. It leaves no trace on the model."""

    effect = "check"
    Options = VerifyOptions
    Plan = report.VerifyPlan
    options: VerifyOptions

    def plan(self, model: nn.Module, context: Context) -> report.VerifyPlan:
        with all_thawed(tree := Tree(model)):  # or what a thaw brings would show only hours later
            return self._check(tree, context)

    def _check(self, tree: Tree, context: Context) -> report.VerifyPlan:
        rules = bounds.MatchedRules(tree, self.options.rules, f"{self.key}.rules")
        survey = Surveyor(tree, context).run(self.options, self.key)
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
        if self.options.fixes:
            remedies.propose(survey, faults, plan.findings, context)
        return plan
