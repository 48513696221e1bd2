"""Which stages run in this call of a Trainer, which are replayed, and which are left out.

Structure and attributes are applied once to each network. Values are written only at the first
fit, and never over weights that were trained or are about to be restored.
"""

from trainprep._recipe import Step
from trainprep._recipe.targets import targets_in
from trainprep._run.history import Past, Saved, applied
from trainprep._run.manifest import Record, passed
from trainprep._run.plans import REPLAYED
from trainprep._run.runner import Run
from trainprep._run.shards import is_sharded
from trainprep.core._errors import RecipeError, listing, problem


class Schedule:
    """One pass over the stages of a run.

    Args:
        stages: the names of the stages whose callbacks the Trainer has.
        restoring: whether a checkpoint's weights will be loaded next.
        stored: that checkpoint's run, if it has one for this network.
    """

    def __init__(
        self, run: Run, stages: set[str], fitting: bool, restoring: bool, stored: Saved | None
    ) -> None:
        self.run, self._fitting, self._restoring = run, fitting, restoring
        recipe, on_network, self._stored = run.recipe, Past(run.earlier), Past(stored)
        self._has_stored = stored is not None
        if stored is not None:
            run.feed.saved = stored["manifest"].get("data", {})
        self._steps = [s for s in recipe.steps if s.name in stages or s.kind == "build"]
        wanted = {step.name: applied(recipe.stored, step.name, step.kind) for step in self._steps}
        self._earlier = {name: on_network.take(stage) for name, stage in wanted.items()}
        self._saved = {name: self._stored.take(stage) for name, stage in wanted.items()}
        #: Whether all of the network's weights are, or are about to be, trained ones.
        self.trained = restoring or run.started_trained
        self._grew = False

    def carry_out(self, checks_wait: bool) -> list[Step]:
        """Returns the checks that are left for the start of training, if `checks_wait`."""
        run = self.run
        for step in run.recipe.steps:
            if step.name not in self._earlier:
                run.skip(step, "its callback is not in the Trainer")
        waiting = []
        for index, step in enumerate(self._steps):
            later = [each for each in self._steps[index + 1 :] if each.effect != "check"]
            if passed(run.records[step.name]):
                continue
            if step.effect != "check":
                self._change(step, later)
            elif self._fitting and checks_wait and not later:
                waiting.append(step)
            else:
                self._check(step, later)
        run.settle()
        self._note_dropped_attributes()
        return waiting

    def _is_done(self, step: Step) -> bool:
        return passed(self._earlier[step.name])

    def _change(self, step: Step, later: list[Step]) -> None:
        earlier, saved = self._earlier[step.name], self._saved[step.name]
        if passed(earlier):
            self.run.inherit(step, earlier, "the network has been through it", repeated=True)
        elif step.effect not in REPLAYED:
            self._write_values(step, later)
        elif passed(saved):
            self._replay(step, saved)
        else:
            self.run.execute(step)
            self._grew |= step.effect == "structure"
            if self._has_stored:
                self.run.warn(step, "resume", "the checkpoint was saved without this setting.")

    def _replay(self, step: Step, saved: Record) -> None:
        named = {str(t) for _, t in targets_in([step.options, self.run.recipe.stored["stages"]])}
        if foreign := [str(t) for _, t in targets_in(saved["plan"]) if str(t) not in named]:
            text = f"the checkpoint would run {listing(foreign)}, which the recipe does not name."
            raise RecipeError(problem(f"stages.{step.name}", text))
        self.run.replay(step, saved)

    def _write_values(self, step: Step, later: list[Step]) -> None:
        run, saved = self.run, self._saved[step.name]
        if run.model is None and self._restoring:
            run.construct()
        elif step.kind == "build" and (self._restoring or not self._fitting):
            run.set_dtype()
        if self._restoring and saved is not None:
            run.inherit(step, saved, "the checkpoint's weights are kept", repeated=False)
        elif self._restoring:
            run.skip(step, "the checkpoint's weights are kept")
        elif not self._fitting:
            run.skip(step, "weights are written only at the first fit")
        elif self.trained and not self._grew:
            run.skip(step, "the network's trained weights are kept")
            if self._earlier[step.name] is None and (step.options or step.kind != "build"):
                advice = "To run it all the same, call trainprep.prepare."
                run.warn(step, "trained", f"did not run, as the network is trained. {advice}")
        else:
            self._execute_values(step, later)

    def _execute_values(self, step: Step, later: list[Step]) -> None:
        ahead = [repr(s.name) for s in later if s.effect == "structure" and self._is_done(s)]
        if not ahead or (step.kind == "build" and not step.options):
            self.run.execute(step)
            return
        message = (
            f"runs after {listing(ahead)}, which came earlier than this fit, as for an evaluation. "
            "To keep the recipe's order, call trainprep.prepare before the Trainer."
        )
        try:
            self.run.execute(step)
        except RecipeError as error:
            error.args = (*error.args, problem(f"stages.{step.name}", message))
            raise
        self.run.warn(step, "order", message)

    def _check(self, step: Step, later: list[Step]) -> None:
        run = self.run
        if not self._fitting:
            run.skip(step, "checks run only before a fit")
        elif any(map(self._is_done, later)):
            run.skip(step, "later stages have changed the network")
        elif later and self._restoring:
            run.skip(step, "the weights at this point are about to be replaced")
        elif self._restoring or (run.earlier is not None and is_sharded(run.network)):
            run.skip(step, "the weights are in shards")
            run.warn(step, "sharded", "did not run: it cannot read this strategy's shards.")
        else:
            run.execute(step)

    def _note_dropped_attributes(self) -> None:
        kept = [stage for stage, _ in Past(self.run.earlier).left]
        for stage, record in self._stored.left:
            if record["effect"] == "attributes" and stage not in kept:
                message = (
                    f"the checkpoint's stage {record['name']!r} is no longer applied as saved."
                )
                self.run.warn(self._steps[0], "resume", message)
