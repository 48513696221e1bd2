"""Making a model, for a moment, what a run with further overrides would have made of it.

Nothing is constructed again. A new stage comes after all others that change the model, so it is
simply applied. An edited rule writes anew what it wrote and no later stage did, which equals a new
run only if those later stages do not depend on it. Where that is not certain, there is no trial.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from trainprep._protocol import Context, Stage
from trainprep._recipe import Recipe, Step
from trainprep._run.manifest import Record, errors_of, passed
from trainprep._run.plans import plain_plan, typed_plan
from trainprep._run.ranks import Group, Ranks
from trainprep.core._lockstep import lockstep
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._trace.probe import probe
from trainprep.core._walk import Tree, join

#: A trial holds a copy of the tensors that it writes, up to this many bytes.
MAX_BYTES = 2 << 30
#: Init's warnings of values that must not be lost.
_PRECIOUS = ("pretrained", "twin")
#: Settings of an init rule that look at more of the model than the tensors that they write.
_MODEL_WIDE = {"activation": "auto", "scheme": "lsuv", "scale": "residual", "only_last": True}


class Untried(Exception):
    """The overrides cannot be tried on this model, or they failed."""


def on_every_rank(ranks: Ranks, work: Callable[[], Any]) -> list[Any]:
    """Each rank's result. If any rank fails, all raise Untried, and so stay in step."""
    try:
        with lockstep() if isinstance(ranks, Group) else nullcontext():
            result = work()
    except Exception as error:  # a trial runs the user's code, and must not end the run
        raise Untried(repr(error)) from error
    return ranks.exchange(result)


class Trial:
    """Runs stages on a model that has been through `done`, the steps with these `records`."""

    def __init__(
        self,
        model: nn.Module,
        context: Context,
        ranks: Ranks,
        done: list[Step],
        records: dict[str, Record],
    ) -> None:
        self._model, self._ranks, self._done, self._records = model, ranks, done, records
        self._start = self._context = context

    @contextmanager
    def under(self, recipe: Recipe) -> Iterator[None]:
        """In the block, the model is as `recipe` would leave it for the check that is running."""
        start, done = self._start, {step.name: step for step in self._done[1:]}
        self._context = replace(
            start,
            recipe=recipe.data,
            records=list(start.records),
            loaded=set(start.loaded),
            remedies=None,
            progress=Context.progress,
        )
        self._bytes = 0
        with probe(self._model, stay_lazy=True):
            for step in recipe.steps:
                if step.name not in self._records:
                    self._apply(step, lambda changes: changes)
                elif step.name in done and step.options != done[step.name].options:
                    self._redo(done[step.name], step)
            yield

    def findings(self, check: Step) -> list[list[dict[str, Any]]]:
        """What a check finds on each rank."""
        return on_every_rank(self._ranks, lambda: self._planned(check)[1].get("findings", []))

    def _planned(self, step: Step) -> tuple[Stage, Any]:
        stage = step.create()
        stage.context = self._context
        with isolated_rng(derive_seed(self._context.seed, "stage", step.name)):
            return stage, plain_plan(stage, self._model, self._context)

    def _apply(self, step: Step, choose: Callable[[list[Any]], list[Any]]) -> None:
        stage = step.create()
        stage.context = self._context
        plan = on_every_rank(self._ranks, lambda: self._planned(step)[1])[0]
        plan = {"findings": [], **plan, "changes": choose(plan.get("changes", []))}
        if errors_of(plan) or any(found["check"] in _PRECIOUS for found in plan["findings"]):
            raise Untried(f"{step.name} has objections")

        def write() -> None:
            self._set_aside(plan["changes"])
            stage.apply(self._model, typed_plan(stage, plan))

        on_every_rank(self._ranks, write)
        record = {"name": step.name, "kind": step.kind, "effect": step.effect, "details": {}}
        self._context.records.append({**record, **plan})

    def _set_aside(self, changes: list[dict[str, Any]]) -> None:
        """Give the tensors memory of their own: a probe shares the large ones that are mapped."""
        tree = Tree(self._model)
        paths = {path for c in changes for path in c.get("stored") or [_target(c)]}
        nodes = {node for node in map(tree.get, paths) if node and node.kind != "module"}
        self._bytes += sum(node.value.nbytes for node in nodes)
        if self._bytes > MAX_BYTES:
            raise Untried("it would copy too much")
        if any(not self._context.loaded.isdisjoint(node.aliases) for node in nodes):
            raise Untried("it would write over loaded values")
        for node in nodes:
            node.value.data = node.value.data.clone()

    def _redo(self, old: Step, new: Step) -> None:
        """Apply the edited rules of a stage to what they had won."""
        before, after = old.options["rules"], new.options["rules"]
        rules = {name: rule for name, rule in after.items() if rule != before.get(name)}
        later = self._done[self._done.index(old) + 1 :]
        if not self._can_redo(old, rules, later):
            raise Untried(f"later stages depend on {old.name}")
        tree = Tree(self._model)
        taken = {_target(c) for step in later for c in self._changes(step) if step.kind != "prune"}
        won = {(c["rule"], _target(c)): c for c in self._changes(old) if c["rule"] in rules}
        if any(_is_inside(target, taken) for _, target in won):
            raise Untried(f"a later stage has replaced what {old.name} wrote")
        wanted = {
            (rule, target)
            for (rule, target), change in won.items()
            if target not in taken and not getattr(tree.get(change["path"]), "dropped", None)
        }

        def choose(changes: list[Any]) -> list[Any]:
            chosen = [change for change in changes if (change["rule"], _target(change)) in wanted]
            if len(chosen) != len(wanted):
                raise Untried("the edited rules leave values that only a new model would have")
            return chosen

        rules = {name: {**rule, "optional": True} for name, rule in rules.items()}
        self._apply(replace(new, options={"rules": rules}), choose)

    def _changes(self, step: Step) -> list[dict[str, Any]]:
        changes: list[dict[str, Any]] = self._records[step.name]["changes"]
        return changes

    def _can_redo(self, step: Step, rules: dict[str, Any], later: list[Step]) -> bool:
        if not all(passed(self._records[each.name]) for each in (step, *later)):
            return False
        if step.kind != "init":
            return all(each.kind == "setattr" for each in (step, *later))
        # Lsuv and a user's function may read any weight, and a function its own old values.
        drawn = (c for each in (step, *later) if each.kind == "init" for c in self._changes(each))
        if any(c["scheme"] == "lsuv" or "." in c["scheme"] for c in drawn):
            return False
        wide = any(rule.get(k) == v for rule in rules.values() for k, v in _MODEL_WIDE.items())
        return all(
            each.kind == "init" or (not wide and _ignores_values(each)) for each in later
        ) and not (later and any(rule.get("scheme") == "lsuv" for rule in rules.values()))


def _ignores_values(step: Step) -> bool:
    """Whether the stage does the same to any weights, and leaves their paths as they are."""
    if step.kind == "prune":
        return not step.options.get("remove")
    return step.kind in ("setattr", "head", "replace")


def _target(change: dict[str, Any]) -> str:
    return join(change["path"], change.get("attribute", ""))


def _is_inside(path: str, layers: set[str]) -> bool:
    names = path.split(".")
    return any(".".join(names[:count]) in layers for count in range(1, len(names)))
