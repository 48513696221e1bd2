"""The sparsify stage: set the weights that matter least to zero, and hold them there."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from trainprep._protocol import Context, Finding, Stage, finding
from trainprep.core import Node, RecipeError, Tree
from trainprep.core._errors import counted, listing, number, problem
from trainprep.core._sparse import Sparsity, hold_zeros
from trainprep.core._trace.ordinary import with_ordinary_tensors
from trainprep.stages._sparsify.options import SparsifyOptions
from trainprep.stages._sparsify.plan import Ranking, Region, SparsifyPlan, Zeros
from trainprep.stages._sparsify.scores import dropped, group_size, scores_of, shared_out
from trainprep.stages._sparsify.targets import Target, fitting, measure_layouts, select
from trainprep.stages._sparsify.wanda import measure_inputs

#: A layer that a global rule leaves less of than this is as good as cut.
_NEARLY_NOTHING = 0.01
#: Earlier zeros are worth a warning once they add this share of a weight to its `amount`.
_SURPLUS = 0.1


class Sparsify(Stage):
    effect = "structure"
    discards_loaded = True
    Options = SparsifyOptions
    Plan = SparsifyPlan
    options: SparsifyOptions

    def plan(self, model: nn.Module, context: Context) -> SparsifyPlan:
        context.require_values(self.key, "sparsify ranks the weights by their values")
        with with_ordinary_tensors(model) as tree:
            return self._plan(model, tree, context)

    def _plan(self, model: nn.Module, tree: Tree, context: Context) -> SparsifyPlan:
        plan = SparsifyPlan(changes=[], findings=[], summary=[])
        targets, plan.findings = select(tree, self.options.rules, context, self.key)
        measure_layouts(model, targets, context, self.key)
        targets, findings = fitting(targets, self.key)
        plan.findings += findings
        if context.dry:
            plan.unknown = "only a real run can tell which weights become zero."
            plan.changes = [_change(t, _ranking(t, [])) for t in targets]
        else:
            targets = _with_values(targets, plan)
            plan.rankings = self._rankings(model, targets, plan)
            plan.changes = [self._measured(t, plan.rankings[t.node.path]) for t in targets]
            plan.findings += [*_emptied(targets, plan), *_surplus(targets, plan)]
        _add_totals(plan, tree)
        return plan

    def apply(self, model: nn.Module, plan: SparsifyPlan) -> None:
        tree = Tree(model)
        nodes = [tree[change.path] for change in plan.changes]
        for node, change in zip(nodes, plan.changes, strict=True):
            if (ranking := plan.rankings.get(change.path)) is not None:
                with torch.inference_mode(node.value.is_inference()), torch.no_grad():
                    node.value.masked_fill_(dropped(node.value, ranking), 0)
            if not self.context.dry:
                hold_zeros(node, Sparsity(change.zeros / change.size, change.block))

    def _rankings(
        self, model: nn.Module, targets: list[Target], plan: SparsifyPlan
    ) -> dict[str, Ranking]:
        regions: dict[Node, list[Region]] = {}
        if weighed := [target.node for target in targets if target.by == "wanda"]:
            batches = self.options.batches
            regions, padded = measure_inputs(model, weighed, self.context, batches, self.key)
            if padded:
                plan.summary.append("the forward fails without its padding, so wanda includes it")
        if unseen := [t for t in targets if t.by == "wanda" and t.node not in regions]:
            plan.findings.append(_unseen(unseen))
            for target in unseen:
                target.by = "magnitude"
        rankings = {t.node.path: _ranking(t, regions.get(t.node, [])) for t in targets}
        pools: dict[tuple[str, str], list[Target]] = defaultdict(list)
        for target in targets:
            if target.rule.scope == "global" and target.rule.amount:
                pools[target.name, target.by].append(target)
        for pool in pools.values():
            _pool(pool, [rankings[target.node.path] for target in pool])
        return rankings

    def _measured(self, target: Target, ranking: Ranking) -> Zeros:
        weight, change = target.node.value.detach(), _change(target, ranking)
        importance = float(scores_of(weight, ranking).mean())
        if not math.isfinite(importance):
            text = f"{target.site.path} or its inputs are not finite, so nothing ranks its values."
            raise RecipeError(problem(self.key, text, "Run `verify` first to find the cause."))
        change.importance = float(f"{importance:.4g}")
        if int(weight.count_nonzero()) < change.size:
            change.zeros = int((dropped(weight, ranking) | (weight == 0)).count_nonzero())
        return change


def _ranking(target: Target, regions: list[Region]) -> Ranking:
    """Wanda compares the weights of one output, whose inputs differ only by their sizes."""
    ranking = Ranking(layout=target.layout, groups="matrix", count=0, regions=regions)
    ranking.stride = list(target.node.value.stride())
    if block := target.rule.block:
        ranking.groups, ranking.count = block[1], block[1] - block[0]
        return ranking
    if target.by == "wanda" and math.prod(target.layout.single) > target.layout.outputs:
        ranking.groups = "row"
    size = group_size(ranking)
    ranking.count = min(round((target.rule.amount or 0) * size), size - 1)
    return ranking


def _pool(targets: list[Target], rankings: list[Ranking]) -> None:
    """Rank the values of all the targets together. Each keeps at least one."""
    weights = [target.node.value for target in targets]
    total = round((targets[0].rule.amount or 0) * sum(weight.numel() for weight in weights))
    counts = shared_out(lambda: map(scores_of, weights, rankings), total)
    for weight, ranking, count in zip(weights, rankings, counts, strict=True):
        ranking.groups, ranking.count = "tensor", min(count, weight.numel() - 1)


def _change(target: Target, ranking: Ranking) -> Zeros:
    size = target.node.value.numel()
    zeros = size // group_size(ranking) * ranking.count
    path, by, block = target.node.path, target.by, target.rule.block
    return Zeros(path=path, rule=target.name, by=by, size=size, zeros=zeros, block=block)


def _with_values(targets: list[Target], plan: SparsifyPlan) -> list[Target]:
    blank = {target.node for target in targets if not target.node.value.any()}
    if paths := [target.site.path for target in targets if target.node in blank]:
        message = (
            f"nothing ranks the values of {listing(paths, 3)}, which are all zero, so they will "
            "train as dense weights. To accept that, leave them out with `exclude`."
        )
        plan.findings.append(finding("stays_dense", "warning", paths[0], message, paths=paths))
    return [target for target in targets if target.node not in blank]


def _unseen(targets: list[Target]) -> Finding:
    paths = [target.site.path for target in targets]
    message = (
        f"wanda saw no input of {listing(paths, 3)}, so magnitude decided there. Give data that "
        "reaches them; for a table, add a rule with `by: magnitude`."
    )
    return finding("no_inputs", "warning", paths[0], message, paths=paths)


def _emptied(targets: list[Target], plan: SparsifyPlan) -> Iterator[Finding]:
    paths = [
        change.path
        for target, change in zip(targets, plan.changes, strict=True)
        if target.rule.scope == "global" and (target.rule.amount or 0) < 1 - _NEARLY_NOTHING
        if change.size - change.zeros <= max(_NEARLY_NOTHING * change.size, 1)
    ]
    if paths:
        message = (
            f"`scope: global` leaves next to nothing of {listing(paths, 3)}, whose scores are on "
            "a smaller scale than the others'. Use `scope: layer`, or a rule of their own."
        )
        yield finding("emptied", "warning", paths[0], message, paths=paths)


def _surplus(targets: list[Target], plan: SparsifyPlan) -> Iterator[Finding]:
    shares = {
        change.path: change.zeros / change.size
        for target, change in zip(targets, plan.changes, strict=True)
        if target.rule.amount
        if change.zeros - _change(target, plan.rankings[change.path]).zeros > _SURPLUS * change.size
    }
    if paths := list(shares):
        names = listing((f"{path} ({share:.0%})" for path, share in shares.items()), 3)
        message = (
            f"more zeros than `amount` asks for will never train in {names}, as the earlier ones "
            "are held too. If those are an init, leave the weight out with `exclude`."
        )
        yield finding("more_zeros", "warning", paths[0], message, paths=paths)


def _add_totals(plan: SparsifyPlan, tree: Tree) -> None:
    by_rule: dict[str | None, list[Zeros]] = defaultdict(list)
    for change in plan.changes:
        by_rule[change.rule].append(change)
    for name, changes in by_rule.items():
        zeros, size = sum(c.zeros for c in changes), sum(c.size for c in changes)
        by = " and ".join(dict.fromkeys(change.by for change in changes))
        tensors = counted(len(changes), "weight tensor")
        plan.summary.append(f"{name}: {zeros / size:.1%} zeros in {tensors}, by {by}")
    zeros, size = sum(c.zeros for c in plan.changes), sum(c.size for c in plan.changes)
    sized = (node.value for node in tree.parameters if not nn.parameter.is_lazy(node.value))
    share = zeros / max(sum(each.numel() for each in sized), 1)
    plan.summary.append(f"{number(zeros)} zeros are held: {share:.1%} of the parameters")
    plan.metrics = {"zeros": zeros, "sparsity": zeros / max(size, 1)}
