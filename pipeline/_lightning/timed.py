"""The setattr stages with `at`, through one fit.

The optimizers hold from the start all that ever trains. They pass over a parameter without a
gradient, so no group comes late, and schedulers and checkpoints need to know nothing of a thaw.
"""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from trainprep._compat.lightning import wrap_ddp_again
from trainprep._lightning.optimizers import held_by
from trainprep._lightning.session import Session
from trainprep._protocol import finding
from trainprep._run.lock import exclusive
from trainprep._run.optimizer import OptimizerBooks
from trainprep._run.runner import Run
from trainprep._run.shards import is_sharded
from trainprep._run.timed import reach, timed_of, update_records
from trainprep.core._errors import RecipeError, counted, listing, problem
from trainprep.core._random import isolated_rng
from trainprep.core._timed import Timed, all_thawed, timetable
from trainprep.core._walk import Node, Tree, unwrap


class Moments:
    """One session's stages with `at`. Make it after the stages, and before the strategy's setup."""

    def __init__(self, trainer: Any, session: Session, run: Run) -> None:
        self._trainer, self._session, self._run = trainer, session, run
        pairs = timed_of(run.network, run.context.records)
        self.stages = {r["name"]: timed for r, timed in pairs if r["name"] in run.records}
        self._waiting = {name: t for name, t in self.stages.items() if t.reached is None}
        #: The stages of which this fit has said that their moment does not come.
        self._told: set[str] = set()
        #: By stage, what it has thawed since the last step.
        self._thawed: dict[str, list[Node]] = {}

    def __bool__(self) -> bool:
        return bool(self.stages)

    def start(self) -> None:
        """Refuse what could only fail later, and make the changes that wait for nothing."""
        strategy = self._trainer.strategy
        shards = strategy.restore_checkpoint_after_setup or is_sharded(self._run.network)
        for name, timed in self.stages.items():
            if shards and timed.gradients and timed.count:
                text = f"cannot thaw or freeze under {type(strategy).__name__}, in a sharded model."
                hint = "Train in two runs, the second with `stages.build.weights`."
                raise RecipeError(problem(f"stages.{name}.at", text, hint))
            planned = {change["rule"] for change in self._run.records[name]["changes"]}
            if moot := sorted(planned - {change["rule"] for change in timed.changes}):
                text = f"later stages removed all that {listing(map(repr, moot))} would change."
                self._warn(name, "removed", text)
        self._reach([name for name, timed in self._waiting.items() if not timed.count])
        self._check_something_trains()

    def _check_something_trains(self) -> None:
        """The order of epochs and steps among each other is not known, so a mix is let pass."""
        network = Tree(self._run.network)
        parameters = Tree(self._trainer.lightning_module).parameters
        trains = {id(node.value): node.value.requires_grad for node in parameters}
        waiting = sorted(self._waiting.items(), key=lambda each: each[1].count)
        if waiting and not any(trains.values()):
            text = f"nothing trains before {waiting[0][1]}: all is frozen."
            hint = "Leave some parameters out of the stage that freezes them, or add a `head`."
            raise RecipeError(problem(f"stages.{waiting[0][0]}.at", text, hint))
        if len({timed.unit for _, timed in waiting if timed.gradients}) > 1:
            return
        for count in sorted({timed.count for _, timed in waiting if timed.gradients}):
            due = [(name, t) for name, t in waiting if t.count == count and t.gradients]
            for _, timed in due:
                trains |= {id(network[path].value): new for path, new in timed.gradients.items()}
            if not any(trains.values()) and not self._ends_before(due[-1][1]):
                text = f"leaves nothing to train from {due[-1][1]} on."
                raise RecipeError(problem(f"stages.{due[-1][0]}", text, "Freeze less."))

    def make_optimizers(self, make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Stands in for the strategy's `setup_optimizers`."""
        before = Tree(self._trainer.lightning_module)
        with all_thawed(Tree(self._run.network)) as frozen:
            make(*args, **kwargs)
        optimizers = self._trainer.strategy.optimizers
        held = held_by(optimizers)
        if not held or not (left := [node for node in frozen if id(node.value) not in held]):
            return
        network, paths = Tree(self._run.network), {node.path for node in left}
        name = next((n for n, t in self.stages.items() if paths & t.gradients.keys()), None)
        if name is None:
            return
        shown = listing((node.path for node in left), 3)
        if len(optimizers) > 1:
            text = f"none of the optimizers holds {shown}, which will not train after the thaw."
            self._warn(name, "optimizer", f"{text} Add them in configure_optimizers.")
            return
        books = OptimizerBooks(optimizers[0], before)
        with all_thawed(network):
            books.update(before, {node: node.path for node in before.nodes}, {})
        record = self._run.records[name]
        if (line := f"joined the optimizer: {shown}") not in record["summary"]:
            record["summary"] = [*record["summary"], line]
        self._publish()

    def start_training(self) -> None:
        """Say at once which moments lie beyond the Trainer's limits."""
        for name, timed in self._waiting.items():
            if self._ends_before(timed):
                self._never_reached(name, f"training ends before {timed}, which counts from 0")

    def _ends_before(self, timed: Timed) -> bool:
        trainer = self._trainer
        limit = trainer.max_epochs if timed.unit == "epoch" else trainer.max_steps
        return limit is not None and 0 <= limit <= timed.count

    def advance(self) -> None:
        """Before a batch. A new epoch or step begins with no gradients accumulated."""
        if not self._waiting:
            return
        now = {"epoch": self._trainer.current_epoch, "step": self._trainer.global_step}
        ahead = {name: timed.count - now[timed.unit] for name, timed in self._waiting.items()}
        # Those that a resume has passed come first, and the others in the recipe's order.
        due = sorted((name for name in ahead if ahead[name] <= 0), key=ahead.__getitem__)
        if not due:
            return
        before = {node: node.value.requires_grad for node in Tree(self._run.network).parameters}
        self._reach(due)
        if changed := [node for node, old in before.items() if node.value.requires_grad != old]:
            wrap_ddp_again(self._trainer.strategy)  # it syncs only what trained when it wrapped
        for name in due:
            paths = self.stages[name].gradients
            self._thawed[name] = [n for n in changed if n.value.requires_grad and n.path in paths]

    def before_step(self, optimizer: Optimizer) -> None:
        """No probe sees what a step calls, so the first one after a thaw is looked at."""
        if not self._thawed:
            return
        held = held_by([optimizer])
        for name, nodes in list(self._thawed.items()):
            own = [node for node in nodes if id(node.value) in held]
            if own or not nodes:
                del self._thawed[name]
            if own and all(node.value.grad is None for node in own):
                text = f"the first step gave no gradient to {listing([n.path for n in own], 3)}."
                cause = "The forward leaves them out, or runs them under `no_grad` or `detach`."
                self._warn(name, "no_gradient", f"after the thaw, {text} {cause}")

    def _reach(self, names: list[str]) -> None:
        run, trainer = self._run, self._trainer
        with exclusive(), run.recipe.imports(), isolated_rng():
            for name in names:
                timed = self._waiting.pop(name)
                reach(run.network, timed, name, trainer.current_epoch, trainer.global_step)
        # A stage that the network has been through has its record in the earlier run.
        records = [
            *run.records.values(),
            *(run.earlier or {}).get("manifest", {}).get("stages", []),
        ]
        update_records(run.network, [each for each in records if each["name"] not in self._told])
        self._publish()

    def end(self) -> None:
        trainer = self._trainer
        for name, timed in self._waiting.items():
            length = f"{counted(trainer.global_step, 'step')} in "
            length += counted(trainer.current_epoch, "epoch")
            self._never_reached(name, f"training ended before {timed}, after {length}")

    def _never_reached(self, name: str, why: str) -> None:
        if name not in self._told:
            self._told.add(name)
            self._warn(
                name, "never_reached", f"changes nothing: {why}. Lower `at`, or train longer."
            )

    def _warn(self, name: str, check: str, message: str) -> None:
        record, found = self._run.records[name], finding(check, "warning", "", message)
        if found not in record["findings"]:
            record["findings"] = [*record["findings"], found]
        self._publish()

    def _publish(self) -> None:
        self._session.publish(self._trainer, self._run)


def moments_of(trainer: Any, sessions: list[Session]) -> list[Moments]:
    """For each session that trains and has a stage with `at`."""
    runs = [(session, run) for session in sessions if (run := session.training_run)]
    moments = [Moments(trainer, session, run) for session, run in runs]
    known = {id(timed) for each in moments for timed in each.stages.values()}
    for _, run in runs:
        for timed in timetable(unwrap(run.network)).values():
            if timed.reached is None and id(timed) not in known:
                known.add(id(timed))
                rules = listing(dict.fromkeys(repr(change["rule"]) for change in timed.changes))
                message = (
                    f"the model has changes of an earlier recipe ({rules}) that wait for {timed}, "
                    "and this fit does not make them. To have them, add that setattr stage."
                )
                run.warn(run.recipe.steps[0], "not_applied", message)
    return list(filter(None, moments))
