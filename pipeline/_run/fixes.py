"""Trying the remedies that a check proposed, and noting on its findings those that worked."""

import functools
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainprep._protocol import Context
from trainprep._protocol.remedy import Remedy
from trainprep._recipe import Recipe, Step
from trainprep._recipe.amend import amended, overrides_for
from trainprep._run import history
from trainprep._run.manifest import Record
from trainprep._run.ranks import Ranks
from trainprep._run.shards import is_sharded
from trainprep._run.trial import Trial, Untried, on_every_rank

#: How often the checks run again, at most.
MAX_TRIALS = 8

_Found = dict[str, Any]
#: A check and a path. The value is whether the finding counts as an error.
_Faults = dict[tuple[str, str], bool]


@dataclass
class _Outcome:
    remedy: Remedy
    overrides: list[str]
    left: _Faults
    new: set[tuple[str, str]]

    def mends(self, found: _Found) -> bool:
        """One warning in place of another is no gain, and neither is the same fault elsewhere."""
        check = found["check"]
        gone = check in self.remedy.checks and _faults([found]).keys().isdisjoint(self.left)
        traded = any(check == other or not _has_failed(found) for other, _ in self.new)
        return gone and not traded

    @property
    def cost(self) -> tuple[int, int, int]:
        return sum(self.left.values()), len(self.new), len(self.left)


class Search:
    """The search for one check's fixes. Every rank runs it, as a forward may hold collectives."""

    def __init__(
        self,
        recipe: Recipe,
        check: Step,
        model: nn.Module,
        context: Context,
        ranks: Ranks,
        records: dict[str, Record],
    ) -> None:
        self._recipe, self._check, self._model, self._ranks = recipe, check, model, ranks
        self._findings: list[_Found] = records[check.name]["findings"]
        groups = itertools.groupby(recipe.steps, lambda step: step.effect == "check")
        #: The checks that see the same model. A fix goes before them all, and must suit them all.
        self._row = next(row for _, steps in groups if check in (row := list(steps)))
        done = recipe.steps[: recipe.steps.index(self._row[0])]
        self._trial = Trial(model, context, ranks, done, records)
        self._handed_in = context.handed_in
        self._outcomes: list[_Outcome] = []
        self._seen: list[list[str]] = []
        self._trials = 0

    def run(self, remedies: list[Remedy], findings: Iterable[_Found]) -> None:
        """Give `fix` and `fix_note` to the record's findings. `findings` are those of all ranks."""
        # A fit writes no values over trained weights, and a resume needs what trained before.
        if history.is_trained(self._model) or is_sharded(self._model):
            return
        self._before = _faults(findings)
        for remedy in remedies:
            if self._trials < MAX_TRIALS - 1 and any(
                self._is_open(f, remedy) for f in self._findings
            ):
                self._try(remedy)
        chosen = {id(best): best.remedy for best in map(self._best, self._findings) if best}
        if len(chosen) > 1:  # one command for all faults is worth more than one for each
            self._try(functools.reduce(operator.add, chosen.values()))
        for found in self._findings:
            if best := self._best(found):
                found.update(fix=list(best.overrides), fix_note=best.remedy.note)

    def _best(self, found: _Found) -> _Outcome | None:
        mending = (outcome for outcome in self._outcomes if outcome.mends(found))
        return min(mending, key=lambda outcome: outcome.cost, default=None)

    def _is_open(self, found: _Found, remedy: Remedy) -> bool:
        if found["check"] not in remedy.checks:
            return False
        best = self._best(found)
        return best is None or bool(best.new)

    def _try(self, remedy: Remedy) -> None:
        overrides = overrides_for(remedy, self._recipe, self._row[0].name, self._handed_in)
        if overrides in self._seen:
            return
        self._seen.append(overrides)
        try:
            left = self._measure(overrides)
        except Untried:
            return
        if not any(failed and not self._before.get(fault) for fault, failed in left.items()):
            self._outcomes.append(_Outcome(remedy, overrides, left, left.keys() - self._before))

    def _measure(self, overrides: list[str]) -> _Faults:
        """What the check finds under the overrides, if the checks beside it find no new error."""
        made: list[Recipe] = []
        on_every_rank(self._ranks, lambda: made.append(self._amended(overrides)))
        with self._trial.under(made[0]):
            self._trials += 1
            left = self._faults_of(self._check)
            others = [s for s in self._row if s.kind == "verify" and s is not self._check]
            errors = [(step, self._errors_of(step)) for step in others]
        for step, found in errors:
            if found:
                with self._trial.under(self._recipe):
                    if found - self._errors_of(step):
                        raise Untried(f"{step.name} would fail")
        return left

    def _faults_of(self, check: Step) -> _Faults:
        return _faults(itertools.chain(*self._trial.findings(check)))

    def _errors_of(self, check: Step) -> set[tuple[str, str]]:
        return {fault for fault, failed in self._faults_of(check).items() if failed}

    def _amended(self, overrides: list[str]) -> Recipe:
        """Through an interpolation, an override may reach further than a trial can follow."""
        old, new = self._recipe, amended(self._recipe, overrides)
        names = [step.name for step in old.steps]
        known = [step for step in new.steps if step.name in names]
        first = names.index(self._row[0].name)
        same = all(new.data[key] == old.data[key] for key in new.data.keys() - {"stages", "seed"})
        same &= [step.name for step in known] == names and new.steps[:first] == known[:first]
        if not same or new.steps[first - len(names) :] != old.steps[first:]:
            raise Untried("the overrides change more than they name")
        return new


def _has_failed(found: _Found) -> bool:
    return found["severity"] == "error" or bool(found.get("failed"))


def _faults(findings: Iterable[_Found]) -> _Faults:
    faults: _Faults = {}
    for found in findings:
        for path in (found["path"], *found.get("paths", ())):
            key = found["check"], path
            faults[key] = faults.get(key, False) or _has_failed(found)
    return faults
