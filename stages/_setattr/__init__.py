"""The `setattr` stage: set attributes of layers and of their parameters."""

from collections.abc import Iterator

from torch import nn

from trainprep._protocol import Context, Finding, Plan, Stage, finding
from trainprep.core._errors import Problems, RecipeError, counted, listing, number
from trainprep.core._passed_over import described, passed_over
from trainprep.core._trace.lazy import lazy_layers
from trainprep.core._walk import Tree, join
from trainprep.stages._setattr import rates
from trainprep.stages._setattr.edits import Edit, Setting, describe, write
from trainprep.stages._setattr.last import check_last
from trainprep.stages._setattr.options import SetAttrOptions, SetRule
from trainprep.stages._setattr.rules import edits_of
from trainprep.stages._setattr.trials import Trials


class SetAttrPlan(Plan):
    changes: list[Setting]  # type: ignore[assignment]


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
        if context.has_batches and not context.dry and not lazy_layers(tree):
            trials = Trials(model, context, self.key)
            findings += [*trials.breaks_forward(changes), *trials.inplace_changes_output(changes)]
            if any(map(rates.switches_all_off, rules.values())):
                findings += trials.still_random(changes)
        summary = [f"later rules override all of {name!r}" for name in overridden]
        summary += _frozen(tree, edits)
        misplaced, unknown = check_last(tree, rules, context, self.key)
        plan = SetAttrPlan(changes=changes, findings=findings + misplaced, summary=summary)
        if unknown:
            plan.unknown = unknown
        return plan

    def apply(self, model: nn.Module, plan: SetAttrPlan) -> None:
        write(model, plan.changes, self.context.instantiate, self.key)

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


def _frozen(tree: Tree, edits: list[Edit]) -> list[str]:
    """The summary's lines on `requires_grad`."""
    wanted = {id(edit.holder): edit.new for edit in edits if edit.name == "requires_grad"}
    if not wanted:
        return []
    sized = [node for node in tree.parameters if not nn.parameter.is_lazy(node.value)]
    train = [node for node in sized if wanted.get(id(node.value), node.value.requires_grad)]
    count, total = (sum(node.value.numel() for node in nodes) for nodes in (train, sized))
    tied = [
        f"{node.path} is tied, so this also holds for {listing(node.aliases[1:])}"
        for node in sized
        if id(node.value) in wanted and len(node.links) > 1
    ]
    return [f"{number(count)} of {counted(total, 'parameter')} will train", *tied[:3]]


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
