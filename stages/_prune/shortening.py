"""Planning `remove`. The blocks that stay must compute as they would with the others skipped."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainprep._protocol import Finding, finding
from trainprep.core import RecipeError, Tree
from trainprep.core._configs import first_line
from trainprep.core._errors import listing, number, problem
from trainprep.core._trace.compare import difference
from trainprep.core._walk import join
from trainprep.stages._prune.choice import Choice
from trainprep.stages._prune.edits import Draft, Drafts
from trainprep.stages._prune.options import PruneOptions
from trainprep.stages._prune.plan import Block, CountEdit, PruneChange, PrunePlan
from trainprep.stages._prune.removal import rehearse, undone
from trainprep.stages._prune.report import change
from trainprep.stages._prune.runs import Runs, Survey, Survivors
from trainprep.stages._prune.stacks import Entry, Stack, Stacks

_MOST_ALTERNATIVES = 4


@dataclass
class _Tried:
    draft: Draft
    #: Why the shortened model does not run; or else how its blocks' outputs have changed.
    failure: str | None = None
    mismatch: str | None = None
    #: The containers whose outputs were compared.
    checked: Collection[str] = ()


def plan_removal(plan: PrunePlan, runs: Runs, options: PruneOptions) -> None:
    """Shorten the model, which the caller will undo, and add to `plan` how to do so again."""
    tree = Tree(runs.model)
    choice = Choice(tree, runs, options)
    stacks, trials = Stacks.of(tree, choice.gone), _Trials(tree, runs, choice)
    tried = trials.best(stacks)
    if tried.failure:
        text = f"the model no longer runs without {listing(stacks.removed)}."
        told = _reshaping(choice) or [found["message"] for found in tried.draft.findings]
        raise RecipeError(problem(runs.key, text, tried.failure, *told, trials.alternative()))
    plan.removal = tried.draft.removal
    unchecked = [each for each in stacks.values() if each.kept and each.path not in tried.checked]
    for stack in (stack for stack in unchecked if stack.shifts):
        plan.findings += _out_of_step(tree, stacks, stack, choice.survey)
    if unknown := _unknown(unchecked, runs):
        plan.unknown = unknown
    rehearse(runs.model, plan.removal)
    plan.findings += tried.draft.findings + _drift(stacks, tried.draft)
    if tried.mismatch:
        message = (
            f"the blocks that stay compute something else than with the others skipped: "
            f"{tried.mismatch}. The forward depends on their places or on their number. If the "
            "model is trained, remove the last blocks, or whole repeats of its pattern."
        )
        plan.findings.append(finding("renumbered", "warning", next(iter(stacks)), message))
    _describe(plan, tree, stacks, choice)


def _reshaping(choice: Choice) -> list[str]:
    shapes = ((join(*e), choice.survey.reshapes.get(choice.module(e))) for e in choice.gone)
    return [f"{path} changes the shape, {change}." for path, change in shapes if change][:1]


def _unknown(unchecked: list[Stack], runs: Runs) -> str | None:
    paths = [stack.path or "the model" for stack in unchecked if stack.shifts or runs.batch is None]
    if not paths or runs.context.dry:
        return None
    reason = "the example does not show what the model would compute with the others skipped"
    reason = reason if runs.context.has_batches else "that takes a batch in `inputs` or `data`"
    reason = "the weights have no values before sharding" if runs.context.awaits_shards else reason
    return f"Whether the blocks that stay in {listing(paths)} compute as before: {reason}."


def _out_of_step(tree: Tree, stacks: Stacks, stack: Stack, survey: Survey) -> Iterator[Finding]:
    """The lists that go with the blocks, as in `zip(convs, norms)`, and lose other entries."""
    between = survey.between.get(stack.path, set())
    for node in (node for node in tree.modules if isinstance(node.value, nn.ModuleList)):
        gone = stacks[node.path].gone if node.path in stacks else frozenset()
        wanted = {child.name for child in tree.children(node)} & stack.gone
        is_alike = 0 <= len(stack.names) - len(node.value) <= 1
        weighty = (entry for entry in node.value if entry in between and entry.state_dict())
        if is_alike and gone != wanted and next(weighty, None) is not None:
            paths = [join(node.path, name) for name in stack.names if name in wanted]
            message = (
                f"the entries of {node.path!r} run between those of {stack.path!r}, which are "
                f"renumbered, so they get other neighbours. Remove {listing(paths)} with them."
            )
            yield finding("renumbered", "warning", node.path, message)


class _Trials:
    def __init__(self, tree: Tree, runs: Runs, choice: Choice) -> None:
        self._tree, self._runs, self._choice = tree, runs, choice

    @contextmanager
    def _shortened(self, draft: Draft) -> Iterator[None]:
        with undone(self._tree):
            rehearse(self._runs.model, draft.removal)
            yield

    def best(self, stacks: Stacks) -> _Tried:
        """The first draft that computes what it should; or else the first that runs."""
        expected, tried = self._expected(stacks), []
        for draft in Drafts(self._tree, stacks, self._runs, is_checked=bool(expected)):
            tried.append(self._tried(draft, expected))
            if not (tried[-1].failure or tried[-1].mismatch):
                break
        best = min(tried, key=lambda each: (bool(each.failure), bool(each.mismatch)))
        best.failure = best.failure or self._generation_failure(best.draft)
        best.checked = expected.keys()
        return best

    def _expected(self, stacks: Stacks) -> dict[str, Any]:
        """By container, the output of its last block that stays. Empty if that is not known."""
        survey, nodes = self._choice.survey, [self._tree[path] for path in stacks.removed]
        is_clear = all(len(node.links) == 1 and survey.can_skip(node.value) for node in nodes)
        if self._runs.context.weightless or not is_clear:
            return {}
        survivors = Survivors(survey, {node.value for node in nodes})
        try:
            self._runs.run(self._runs.batch, survivors)
        except RecipeError:
            return {}
        outputs = survivors.outputs.items()
        return {path: output for path, output in outputs if path in stacks and output is not None}

    def _tried(self, draft: Draft, expected: dict[str, Any]) -> _Tried:
        survivors = Survivors(self._choice.survey, set())
        with self._shortened(draft):
            try:
                self._runs.run(self._runs.batch, survivors)
            except RecipeError as error:
                return _Tried(draft, failure=first_line(error))
        for path, output in expected.items():
            if found := difference(survivors.outputs.get(path), output):
                return _Tried(draft, mismatch=f"the output of {path or 'the model'} {found}")
        return _Tried(draft)

    def _generation_failure(self, draft: Draft) -> str | None:
        """If only the cache is at fault, the draft turns it off."""
        with self._shortened(draft):
            if not (failure := self._runs.generation_failure()):
                return None
            needs_no_cache = not self._runs.generation_failure(use_cache=False)
        if self._runs.generation_failure():
            return None
        if not needs_no_cache:
            return f"`generate` fails with {failure}."
        edit = CountEdit(module="", attribute="generation_config.use_cache", old=True, new=False)
        draft.removal.counts.append(edit)
        message = (
            f"transformers cannot generate with a cache from a model of this shape ({failure}). "
            "`use_cache` is off in its generation config, so it generates, but more slowly."
        )
        draft.findings.append(finding("no_cache", "warning", "", message))
        return None

    def alternative(self) -> str:
        """The nearest request that works: with a neighbour in one block's place, or without it.

        Or the block is spread over several lists, as XLM's is, and they lose the same entries.
        """
        gone, entries = self._choice.gone, self._choice.entries
        shapes = self._choice.survey.keeps_shape
        able = [entry for entry in entries if shapes.get(self._choice.module(entry), True)]
        requests = [[*gone, *beside]] if (beside := self._beside(gone)) else []
        for entry in sorted(gone, key=able.__contains__):
            rest = [other for other in gone if other != entry]
            free = (other for other in able if other not in gone and other[0] == entry[0])
            kind = type(self._choice.module(entry))
            free = (other for other in free if type(self._choice.module(other)) is kind)
            near = sorted(free, key=lambda other: abs(entries.index(other) - entries.index(entry)))
            requests += [[*rest, other] for other in near[: 1 if rest else None]]
            requests += [rest] if rest else []
        for request in requests[:_MOST_ALTERNATIVES]:
            stacks = Stacks.of(self._tree, request)
            if not self.best(stacks).failure:
                return f"It does run with `remove: {stacks.removed}`."
        return ""

    def _beside(self, gone: list[Entry]) -> list[Entry]:
        """The same entries of the owner's other lists, where those are as long."""
        beside = {
            (other.path, name): None
            for node, name in ((self._tree[path], name) for path, name in gone)
            for other in (self._tree.children(node.owner) if node.owner else ())
            if isinstance(other.value, nn.ModuleList) and len(other.value) == len(node.value)
        }
        return [entry for entry in beside if entry not in gone and self._tree.get(join(*entry))]


def _drift(stacks: Stacks, draft: Draft) -> list[Finding]:
    """The example's outputs need not show these: a window matters only on longer inputs."""
    drift = {join(stacks.moved(each.module) or "", each.name): each for each in draft.drift}
    if not drift:
        return []
    path, first = next(iter(drift.items()))
    old, new = (number(v) if type(v) is float else repr(v) for v in (first.old, first.new))
    message = (
        f"`from_pretrained` would not give this model back: {path} is {old}, but the constructor "
        f"takes it from the block's place or from the count, and would make it {new}. It runs as "
        "it is, and `trainprep.load` opens it, but `save.format=pretrained` refuses it."
    )
    return [finding("reload", "warning", path.rpartition(".")[0], message, attributes=list(drift))]


def _describe(plan: PrunePlan, before: Tree, stacks: Stacks, choice: Choice) -> None:
    assert plan.removal is not None
    after, cut = Tree(before.root.value), {rows.path: rows for rows in plan.removal.rows}
    gone = [n for n in before.tensors if n.registered and after.find(n.value) is None]
    holders = {above for node in gone for above in node.ancestors()}
    plan.changes += [change(node, "remove") for node in gone if node.path not in cut]
    for path in (path for path in stacks.removed if before[path] not in holders):
        plan.changes.append(PruneChange(path=path, rule="remove", dropped="module"))
    for path, rows in cut.items():
        old, new = (list(tree[path].value.shape) for tree in (before, after))
        plan.changes.append(PruneChange(path=rows.path, rule="remove", old=old, new=new))
    for edit in plan.removal.counts:
        path = join(edit.module, edit.attribute)
        plan.changes.append(PruneChange(path=path, rule="remove", old=edit.old, new=edit.new))
    paths = [join(*entry) for entry in choice.entries]
    moves = {path: stacks.moved(path) for path in paths if len(before[path].links) == 1}
    moves |= {old: stacks.moved(new) for old, new in plan.removal.handed_on.items()}
    if renames := {old: new for old, new in moves.items() if new and new != old}:
        plan.renames = renames
    if choice.has_count:
        plan.blocks = [
            Block(path=path, influence=choice.influence.get(entry), kept=bool(stacks.moved(path)))
            for path, entry in zip(paths, choice.entries, strict=True)
        ]
    for path, names in stacks.entries.items():
        lengths = f"{len(stacks[path].names)} entries -> {len(stacks[path].kept)}"
        which = f", without {listing(names, 12)}" if plan.blocks and not choice.is_guess else ""
        plan.summary.append(f"{path or 'the model'}: {lengths}{which}")
    for path in plan.removal.handed_on:
        plan.summary.append(f"{path} stays, in the new first block")
    if choice.is_guess:
        plan.unknown = "only a real run can tell which blocks go: these stand in for them."
