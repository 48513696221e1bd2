"""The `setattr` stage: set attributes of layers and of their parameters."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from trainprep._protocol import Context, Finding, Plan, Stage, finding
from trainprep._protocol.context import Instantiate
from trainprep.core._errors import Problems, RecipeError, counted, listing, number
from trainprep.core._passed_over import described, passed_over
from trainprep.core._timed import Timed, add_timed, timetable
from trainprep.core._trace.lazy import lazy_layers
from trainprep.core._walk import Tree, join
from trainprep.stages._setattr import rates
from trainprep.stages._setattr.edits import Edit, Setting, describe, write
from trainprep.stages._setattr.last import check_last
from trainprep.stages._setattr.options import Moment, SetAttrOptions, SetRule
from trainprep.stages._setattr.rules import edits_of
from trainprep.stages._setattr.trials import Trials


class SetAttrPlan(Plan):
    changes: list[Setting]  # type: ignore[assignment]
    #: `{epoch: N}` or `{step: N}`, if the changes wait for that, and what they go by until then.
    at: dict[str, int] | None = None
    key: str | None = None


class SetAttr(Stage):
    effect = "attributes"
    discards_loaded = True
    Options = SetAttrOptions
    Plan = SetAttrPlan
    options: SetAttrOptions

    def plan(self, model: nn.Module, context: Context) -> SetAttrPlan:
        tree, rules = Tree(model), self.options.rules
        edits, overridden = self._edits(tree, context)
        changes = [describe(edit) for edit in edits]
        findings = [*_stale_copies(tree, edits), *rates.missed(tree, rules, edits)]
        findings += _passed_over(tree, rules, edits)
        if context.has_batches and not context.weightless and not lazy_layers(tree):
            trials = Trials(model, context, self.key)
            findings += [*trials.breaks_forward(changes), *trials.inplace_changes_output(changes)]
            if any(map(rates.switches_all_off, rules.values())):
                findings += trials.still_random(changes)
        summary = [f"later rules override all of {name!r}" for name in overridden]
        summary += _frozen(tree, edits, self.options.at)
        misplaced, unknown = check_last(tree, rules, context, self.key)
        plan = SetAttrPlan(changes=changes, findings=findings + misplaced, summary=summary)
        if unknown:
            plan.unknown = unknown
        if self.options.at is not None:
            self._postpone(plan, self.options.at.model_dump(exclude_none=True), context)
        return plan

    def _postpone(self, plan: SetAttrPlan, at: dict[str, int], context: Context) -> None:
        ((unit, count),) = at.items()
        plan.at = at
        plan.key = hashlib.blake2b(ascii([at, plan.changes]).encode(), digest_size=6).hexdigest()
        plan.summary.insert(0, f"takes effect after {counted(count, unit)}")
        evaluates = context.handed_in and context.device is not None
        if not (context.dry or context.trains or evaluates):
            message = (
                f"nothing was changed: `at` waits for {unit} {count} of a Trainer, and this run "
                "trains nothing. Use `mode=fit`, or give this recipe to `trainprep.callbacks`. "
                "In a loop of your own, call `prepare` at that moment, without `at`."
            )
            plan.findings.append(finding("not_applied", "warning", "", message))

    def apply(self, model: nn.Module, plan: SetAttrPlan) -> None:
        if plan.at is None or plan.key is None:
            write(model, plan.changes, self.context.instantiate, self.key)
        else:
            ((unit, count),) = plan.at.items()
            add_timed(model, Timed(plan.key, unit, count, [c.stored() for c in plan.changes]))

    @staticmethod
    def write_stored(
        model: nn.Module, changes: list[dict[str, Any]], instantiate: Instantiate, key: str
    ) -> ExitStack:
        """Make the changes that `apply` postponed. Closing the result takes them back."""
        return write(model, list(map(Setting.model_validate, changes)), instantiate, key)

    def _edits(self, tree: Tree, context: Context) -> tuple[list[Edit], list[str]]:
        """The edits that win, and the names of the rules that are left with none."""
        problems, winners, matched = Problems(), dict[tuple[int, str], Edit](), []
        for name, rule in self.options.rules.items():
            key = f"{self.key}.rules.{name}"
            try:
                edits = edits_of(tree, rule, name, key, context.instantiate)
            except RecipeError as error:
                problems.found += [rates.with_hint(each, tree, rule) for each in error.problems]
                continue
            if edits:
                matched.append(name)
            for edit in edits:
                if edit.identity in winners and winners[edit.identity].rule != name:
                    del winners[edit.identity]
                winners.setdefault(edit.identity, edit)
        problems.raise_any()
        winning = {edit.rule for edit in winners.values()}
        return list(winners.values()), [name for name in matched if name not in winning]


def _frozen(tree: Tree, edits: list[Edit], at: Moment | None) -> list[str]:
    """The summary's lines on `requires_grad`."""
    wanted = {id(edit.holder): edit.new for edit in edits if edit.name == "requires_grad"}
    if not wanted:
        return []
    sized = [node for node in tree.parameters if not nn.parameter.is_lazy(node.value)]
    then = _trainable_by(tree, at) | wanted
    train = [node for node in sized if then.get(id(node.value), node.value.requires_grad)]
    count, total = (sum(node.value.numel() for node in nodes) for nodes in (train, sized))
    tied = [
        f"{node.path} is tied, so this also holds for {listing(node.aliases[1:])}"
        for node in sized
        if id(node.value) in wanted and len(node.links) > 1
    ]
    return [f"{number(count)} of {counted(total, 'parameter')} will train", *tied[:3]]


def _trainable_by(tree: Tree, at: Moment | None) -> dict[int, bool]:
    """The `requires_grad` that earlier stages with `at` will have set, by the parameter's id."""
    return {
        id(node.value): new
        for timed in sorted(timetable(tree.root.value).values(), key=lambda each: each.count)
        if (count := getattr(at, timed.unit, None)) is not None and timed.count <= count
        for path, new in timed.gradients.items()
        if (node := tree.get(path))
    }


def _passed_over(tree: Tree, rules: dict[str, SetRule], edits: list[Edit]) -> Iterator[Finding]:
    """Weights such as stacked experts, which a family's rule leaves frozen or trainable."""
    edited = {id(edit.holder) for edit in edits if edit.name == "requires_grad"}
    for name, rule in rules.items():
        if "requires_grad" not in rule.set or rule.last:
            continue
        left = [
            site
            for site in passed_over(tree, rule.selector)
            if id(site.tensor.value) not in edited
            if site.tensor.value.requires_grad != rule.set["requires_grad"]
        ]
        if left:
            text, keys = described(left)
            message = f"the rule {name!r} {text}. Add a rule with `{keys}`, or `exclude` them."
            paths = [site.path for site in left]
            yield finding("passed_over", "warning", paths[0], message, rule=name, paths=paths)


def _stale_copies(tree: Tree, edits: list[Edit]) -> Iterator[Finding]:
    """Layers copy values out of their config when they are built, and never look again."""
    edited = {edit.identity for edit in edits}
    for edit in edits:
        if edit.attribute != f"config.{edit.name}" or edit.old == edit.new:
            continue
        copies = [
            node.path
            for node in tree.modules
            if vars(node.value).get("config") is edit.holder
            and type(vars(node.value).get(edit.name)) in (bool, int, float, str)
            and vars(node.value)[edit.name] == edit.old
            and (id(node.value), edit.name) not in edited
        ]
        if copies:
            names = listing(join(path, edit.name) for path in copies)
            message = (
                f"rule {edit.rule!r} sets {edit.attribute}, but layers keep copies that stay "
                f"{edit.old!r}: {names}. Set `{edit.name}` as well."
            )
            yield finding(
                "stale_copy",
                "warning",
                copies[0],
                message,
                rule=edit.rule,
                attribute=edit.attribute,
            )
