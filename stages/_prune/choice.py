"""Which entries `remove` takes: all that a rule selects, or `count` of them."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from torch import nn

from trainprep._compat.torch import child_table
from trainprep.core import Node, RecipeError, Tree
from trainprep.core._cut.runtime import cuts_of
from trainprep.core._errors import Problems, counted, problem
from trainprep.core._globs import path_matcher
from trainprep.core._walk import join
from trainprep.stages._prune.influence import influence
from trainprep.stages._prune.options import PruneOptions, RemoveRule
from trainprep.stages._prune.recording import size_of
from trainprep.stages._prune.runs import Runs, Survey
from trainprep.stages._prune.stacks import Entry, is_inside

_CONTAINERS = (nn.ModuleList, nn.Sequential)


class Choice:
    """The entries that go, with the influence of those that were measured."""

    def __init__(self, tree: Tree, runs: Runs, options: PruneOptions) -> None:
        self._tree, self._runs, self._batches = tree, runs, options.batches
        self.gone: list[Entry] = []
        self.influence: dict[Entry, float] = {}
        #: Whether `mode=plan` has put an even choice in the place of a measured one.
        self.is_guess = False
        self.has_count = any(rule.count is not None for rule in options.remove)
        rules, problems = options.remove, Problems()
        keys = [f"{runs.key}.{at}" if len(rules) > 1 else runs.key for at in range(len(rules))]
        selected: list[set[Node]] = []
        for rule in rules:
            with problems.collect():
                selected.append(set(rule.layers(tree, runs.key)))
        problems.raise_any()
        named = set[Node]().union(
            *(s for s, r in zip(selected, rules, strict=True) if r.count is None)
        )
        found = [
            _entries(tree, rule, nodes, named if rule.count is None else nodes, runs.key, problems)
            for rule, nodes in zip(rules, selected, strict=True)
        ]
        problems.raise_any()
        #: Every entry of the containers that the rules reach.
        self.entries = [
            (path, name)
            for path in dict.fromkeys(path for entries in found for path, _ in entries)
            for name, module in child_table(tree[path].value).items()
            if module is not None
        ]
        asked = sorted(zip(rules, found, keys, strict=True), key=lambda a: a[0].count is not None)
        for rule, entries, key in asked:
            left = [entry for entry in entries if entry not in self.gone]
            self.gone += left if rule.count is None else self._chosen(rule, left, key)
        self._refuse_all_blocks()
        self._refuse_cut_values()

    def module(self, entry: Entry) -> nn.Module:
        module: nn.Module = self._tree[join(*entry)].value
        return module

    @cached_property
    def survey(self) -> Survey:
        containers = {self.module(entry): entry[0] for entry in self.entries}
        survey = Survey(containers, has_values=not self._runs.context.weightless)
        if not self._runs.run(self._runs.batch, survey):
            survey.keeps_shape.clear()
        return survey

    def _chosen(self, rule: RemoveRule, selected: list[Entry], key: str) -> list[Entry]:
        context, measures = self._runs.context, rule.by in ("influence", "span")
        if not selected:
            return []
        if measures:
            context.require_values(f"{key}.by", f"`{rule.by}` measures the blocks' outputs")
        if measures and not context.has_batches:
            hints = "Add `data`, or `inputs`.", "Or use `by: even`, which needs none."
            raise RecipeError(problem(f"{key}.by", f"`{rule.by}` needs a batch.", *hints))
        able = selected if rule.by == "last" else self._able(selected, measures, key)
        able = [entry for entry in able if entry not in self._in_cuts]
        count = self._count(rule, selected, able, f"{key}.count")
        if measures and not context.dry:
            return self._least(able, count, rule, key)
        self.is_guess |= measures
        if rule.by == "span":
            spans = self._spans(able, count)
            return spans[len(spans) // 2]
        if rule.by == "last":
            return self._first(reversed(able), count)
        spaced = [able[int((step + 0.5) * len(able) / count)] for step in range(count)]
        return self._first([*spaced, *able], count)

    def _able(self, selected: list[Entry], measures: bool, key: str) -> list[Entry]:
        """Without those that change the shape, as the first block of a ResNet's stage does."""
        known = self.survey.keeps_shape
        is_run = measures and not self._runs.context.dry
        able = [entry for entry in selected if known.get(self.module(entry), not is_run)]
        if not able:
            text = (
                "none of the selected blocks is called with a value of the shape that it returns."
            )
            raise RecipeError(problem(key, text, "Name the blocks, or use `by: last`."))
        return able

    def _count(self, rule: RemoveRule, selected: list[Entry], able: list[Entry], key: str) -> int:
        assert rule.count is not None
        is_share = isinstance(rule.count, float)
        count = math.floor(rule.count * len(selected) + 0.5) if is_share else int(rule.count)
        most = len(self._first(able, len(able)))
        while rule.by == "span" and most and not self._spans(able, most):
            most -= 1
        among = counted(len(selected), "selected block")
        if count > most:
            text = f"asks for {count} of {among}, and {most or 'none'} can go."
            why = "One block of each list stays, and so does one that changes the shape."
            raise RecipeError(problem(key, text, why, f"Try `count: {most}`." if most else ""))
        if rule.count and not count:
            raise RecipeError(problem(key, f"{rule.count} of {among} is none.", "Try `count: 1`."))
        return count

    def _first(self, ranked: Iterable[Entry], count: int) -> list[Entry]:
        """The first `count` entries that leave no container empty."""
        left = Counter(entry[0] for entry in self.entries if entry not in self.gone)
        taken: list[Entry] = []
        for entry in dict.fromkeys(ranked):
            if len(taken) < count and left[entry[0]] > 1:
                taken.append(entry)
                left[entry[0]] -= 1
        return taken

    def _spans(self, able: list[Entry], count: int) -> list[list[Entry]]:
        """Each run of `count` neighbours that can go together."""
        starts = range(len(self.entries) - count + 1)
        runs = (self.entries[start : start + count] for start in starts)
        whole = (run for run in runs if set(run) <= set(able) and len(dict(run)) <= 1)
        return [run for run in whole if self._first(run, count) == run]

    def _least(self, able: list[Entry], count: int, rule: RemoveRule, key: str) -> list[Entry]:
        spans = self._spans(able, count) if rule.by == "span" and count else []
        groups = [*([entry] for entry in able), *spans]
        ends = {tuple(run): (self.module(run[0]), self.module(run[-1])) for run in groups}
        found = influence(self._runs, self.survey, [*ends.values()], rule.batches or self._batches)
        scores = {run: found.get(span, math.nan) for run, span in ends.items()}
        if bad := [run[0] for run, score in scores.items() if not math.isfinite(score)]:
            text = f"{join(*bad[0])!r} has no finite output on these batches to measure."
            raise RecipeError(problem(f"{key}.by", text, "Mend the batches, or use `by: even`."))
        self.influence |= {entry: scores[entry,] for entry in able}
        if spans:
            return min(spans, key=lambda run: scores[tuple(run)])
        return self._first(sorted(able, key=self.influence.__getitem__), count)

    def _refuse_all_blocks(self) -> None:
        """A list of heads, or a classifier's layers, may go whole. The model's trunk may not."""
        lists = {node: _repeated_weights(node) for node in self._tree.modules}
        for path, count in Counter(path for path, _ in self.gone).items():
            node = self._tree[path]
            if count < len(node.value) or 2 * lists[node] <= max(lists.values()):
                continue
            is_most = 2 * lists[node] > _weights(self._tree.root.value)
            if is_most or any(map(self.survey.keeps_shape.get, node.value)):
                text = f"would take all {count} blocks of {path or 'the model'!r}."
                hint = f"Add `count` to choose among them: at most `count: {count - 1}`."
                raise RecipeError(problem(self._runs.key, text, hint))

    def _refuse_cut_values(self) -> None:
        for path in (join(*entry) for entry in self.gone if entry in self._in_cuts):
            text = f"a cut fetches or feeds a value in {path!r}, so that cannot go."
            raise RecipeError(problem(self._runs.key, text, "Remove blocks before the cut."))

    @cached_property
    def _in_cuts(self) -> set[Entry]:
        """The entries at which an earlier stage has cut the model."""
        cuts = ((node, cut) for node in self._tree.modules for cut in cuts_of(node.value))
        paths = [
            join(n.path, spec["path"]) for n, cut in cuts for spec in (*cut.fetches, *cut.feeds)
        ]
        return {e for e in self.entries if any(is_inside(f"{p}.", join(*e)) for p in paths)}


def _repeated_weights(node: Node) -> int:
    """The parameters in a container of like layers, or of blocks; 0 for any other module."""
    module = node.value
    if not isinstance(module, _CONTAINERS) or len(module) < 2:
        return 0
    are_blocks = all(entry is not None and child_table(entry) for entry in module)
    return _weights(module) if are_blocks or len(set(map(type, module))) == 1 else 0


def _weights(module: nn.Module) -> int:
    return sum(math.prod(size_of(each.value)) for each in Tree(module).parameters)


def _entries(
    tree: Tree, rule: RemoveRule, selected: set[Node], around: set[Node], key: str, found: Problems
) -> list[Entry]:
    """The outermost selected modules. One that blocks share goes only out of the selected ones."""
    entries: list[tuple[Node, str]] = []
    for node in (node for node in tree.modules if node in selected):
        if any(not around.isdisjoint((owner, *owner.ancestors())) for owner, _ in node.links):
            continue
        matchers = [path_matcher(pattern) for pattern in rule.path]
        links = [(o, n) for o, n in node.links if any(m(join(o.path, n)) for m in matchers)]
        links = links or node.links
        if not links or not all(isinstance(owner.value, _CONTAINERS) for owner, _ in links):
            text = f"{node.path or 'the model'!r} is no entry of a ModuleList or Sequential."
            hint = "To end the model earlier, use `fetch`; to swap a layer, `replace`."
            if isinstance(node.value, _CONTAINERS):
                hint = f"Its own entries are {join(node.path, '*')!r}."
            found.add(key, text, hint)
        else:
            entries += links
    owners = list(dict.fromkeys(owner for owner, _ in entries))
    return [(o.path, name) for o in owners for name in child_table(o.value) if (o, name) in entries]
