"""One recipe and one network, through all the calls of a Trainer."""

import hashlib
import multiprocessing.context
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainprep._compat.lightning import is_model_parallel, overrides
from trainprep._lightning import batches, devices, files, fsdp, optimizers, reporting
from trainprep._lightning.placement import placements
from trainprep._lightning.sync_batchnorm import warn_of_unconverted
from trainprep._protocol.monitor import Monitoring
from trainprep._recipe import Recipe, Step
from trainprep._recipe.recipe import importing_from, with_seed
from trainprep._run import history
from trainprep._run.bypassed import bypassed_in
from trainprep._run.history import Saved
from trainprep._run.lock import exclusive
from trainprep._run.manifest import Manifest, passed
from trainprep._run.mup import warn_of_optimizers
from trainprep._run.network import find_network, network_at
from trainprep._run.ranks import Group, current_ranks
from trainprep._run.runner import Run
from trainprep._run.schedule import Schedule
from trainprep._run.shards import is_sharded
from trainprep._run.task import make_task
from trainprep._run.timed import catch_up
from trainprep._storage.claim import Claim
from trainprep._storage.loading import runs_in
from trainprep.core._construct.deferred import Deferred
from trainprep.core._errors import RecipeError, TrainprepError, problem
from trainprep.core._random import isolated_rng
from trainprep.core._walk import Node, Tree, unwrap


class Session:
    """What the callbacks of one recipe share. Each call of the Trainer gets a Run of its own."""

    def __init__(
        self,
        recipe: Recipe,
        root: str,
        inputs: Any = None,
        loss: Callable[..., Any] | None = None,
        given: Run | None = None,
    ) -> None:
        self.recipe, self.root, self.inputs, self.loss = recipe, root, inputs, loss
        #: The command's run, whose owner reports on it.
        self.given = given
        #: The command's folder.
        self.claim: Claim | None = None
        self.digest = hashlib.blake2b(ascii(recipe.stored).encode(), digest_size=4).hexdigest()
        #: The same in every process's copy.
        self.token = uuid.uuid4().hex
        self.manifest: Manifest | None = None
        self.saved: Saved | None = None
        #: Whether the Trainer's last call was a fit.
        self.fitted = False
        #: Whether `shard.blocks` sharded the network, and not the module.
        self.shards_blocks = False
        #: For the command to look at the network while a forward can still be traced.
        self.before_sharding: Callable[[], object] = tuple
        #: The held fills and the loaded paths of a network that `configure_model` has just made.
        self.constructed: tuple[Deferred, set[str]] | None = None
        self._launch_seed: int | None = None
        #: What sets the names of its files apart from those of the Trainer's other recipes.
        self.label = ""
        #: The hash of the manifest in those files. A run changes its manifest in place.
        self._written: int | None = None
        #: The findings that have been logged.
        self.told: set[str] = set()
        #: The run of the fit that is under way, and its stages that watch training.
        self.training_run: Run | None = None
        self.monitored: list[Step] = []
        self._forget_call()

    def _forget_call(self) -> None:
        self._run: Run | None = None
        self._checks: list[Step] = []
        self._step = 0
        self._before: list[Node] = []
        self._prepared: tuple[nn.Module, int] | None = None
        #: A run whose network is next in line for sharding, and whether a restore follows.
        self._to_shard: tuple[Run, bool] | None = None
        self._until_step: tuple[Run, list[Node]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        state.update(_run=None, _checks=[], _before=[], _prepared=None, _until_step=None)
        state.update(training_run=None, monitored=[], _to_shard=None)
        if multiprocessing.context.get_spawning_popen() is not None:
            state.update(_launch_seed=torch.initial_seed())  # a spawned worker starts with another
        # A user's stage may live beside the recipe, where only we would look for it.
        return {**state, "recipe": (self.recipe.document.folder, pickle.dumps(self.recipe))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        folder, recipe = state["recipe"]
        with importing_from(folder, Path.cwd()):
            vars(self).update(state, recipe=pickle.loads(recipe))

    def before_user_code(self, module: nn.Module) -> None:
        """Give every tensor its values, as the module's own hooks may read any."""
        if self.given and (overrides(module, "setup") or overrides(module, "configure_model")):
            self.given.settle()

    def is_built(self, module: nn.Module) -> bool:
        """Whether the network has its layers, so that stages can run on it."""
        if self.given is not None and self.given.model is None:
            return True  # it will be, by the build stage
        network = find_network(module, self.root)
        return network is not None and bool(Tree(network).parameters)

    @exclusive()
    def enter(
        self, trainer: Any, stages: set[str], checkpoint: dict[str, Any] | None, sharding: bool
    ) -> None:
        """Do all that must precede the restore and the optimizers."""
        self._forget_call()
        if self.given is not None and self.saved is not None:
            return
        module, self.fitted = trainer.lightning_module, trainer.state.fn == "fit"
        stored = runs_in(checkpoint or {}).get(self.root)
        run = self._run = self.given or self._new_run(trainer, stored)
        run.ranks = run.ranks if isinstance(run.ranks, Group) else current_ranks()
        if self.constructed is not None:
            (run.context.deferred, loaded), self.constructed = self.constructed, None
            run.context.loaded |= loaded
            run.context.sharded = True
        devices.describe_training(run.context, trainer)
        run.context.trains = self.fitted and (not self.given or run.recipe.settings.mode == "fit")
        self.training_run = run if run.context.trains else None
        steps = (step for step in run.recipe.steps if step.name in stages)
        self.monitored = [step for step in steps if issubclass(step.cls, Monitoring)]
        run.placements = placements(trainer, run)
        self._step = (checkpoint or {}).get("global_step", trainer.global_step)
        # The command's test without a checkpoint is of the model as all stages leave it.
        in_full = self.fitted or (self.given is not None and checkpoint is None)
        schedule = Schedule(run, stages, in_full, checkpoint is not None, stored)
        if run.model is not None:
            self._before = Tree(run.model).parameters
        with self._recording(trainer, run):
            whole_later = self.fitted and not devices.may_shard(trainer)
            # These weights are in shards by the time that there is anything to check.
            is_late = checkpoint is not None or (run.model is not None and is_sharded(run.model))
            is_late &= is_model_parallel(trainer.strategy)
            self._checks = schedule.carry_out(whole_later or is_late or run.context.sharded)
            if stored is not None:
                self._catch_up(run, stored)
            if checkpoint is not None:
                run.context.loaded = history.paths_of(Tree(run.network).tensors)
            if not self.fitted and not run.context.sharded:
                run.finish()
        if schedule.trained:
            history.mark_trained(run.network)
        if self.given is not None and find_network(module, self.root) is not unwrap(run.network):
            parent, _, name = self.root.rpartition(".")
            setattr(module.get_submodule(parent), name, run.model)
        if sharding:
            run.count()
            self._prepared = run.network, _size(run.network)
            is_whole = not (run.context.sharded or is_sharded(run.network))
            if trainer.world_size > 1 and self.fitted and is_whole:
                devices.copy_from_first_rank(run.network, trainer.strategy.root_device)
        if not self.fitted and not run.context.sharded:
            self._forget_call()
        if sharding and not is_sharded(run.network):
            self._to_shard = run, checkpoint is not None

    @contextmanager
    def sharding(self, trainer: Any) -> Iterator[None]:
        """Around `configure_model`. Where that is not the module's own, `shard.blocks` is."""
        if self._to_shard is None:
            yield
            return
        (run, restoring), self._to_shard = self._to_shard, None
        is_ours = self.given is not None and run.context.sharded
        is_ours |= not overrides(trainer.lightning_module, "configure_model")
        with self._recording(trainer, run):
            self.before_sharding()
            trace = partial(bypassed_in, unwrap(run.network), run.context)
            bypassed = run.ranks.from_first(trace) if is_ours else set()
            with run.sharding(trainer.strategy.root_device, values=not restoring):
                yield
                if is_ours and not is_sharded(run.network):
                    fsdp.shard_blocks(trainer, run, bypassed)
                    self.shards_blocks = True
            if run.context.sharded and not self.fitted:
                for step in self._checks:
                    run.execute(step)
                run.finish()
                self._forget_call()

    def _catch_up(self, run: Run, stored: Saved) -> None:
        for timed in catch_up(run.network, stored):
            if self.fitted or not timed.is_for_training:
                message = (
                    f"the checkpoint is from before {timed}, but this copy of the model keeps the "
                    "changes that were made then. Restore it into a freshly constructed model."
                )
                run.warn(run.recipe.steps[0], "resume", message)

    def _new_run(self, trainer: Any, stored: Saved | None) -> Run:
        module, recipe = trainer.lightning_module, self.recipe
        network, ranks = network_at(module, self.root), current_ranks()
        if recipe.settings.seed is None:
            seed = stored["manifest"]["seed"] if stored else self._launch_seed
            recipe = with_seed(
                recipe, ranks.from_first(torch.initial_seed) if seed is None else seed
            )
        run = Run(recipe, network, self.inputs, optimizers.early_optimizer(module))
        with recipe.imports(), isolated_rng():
            make_task(run)
        if loss := self.loss:
            run.context.loss = lambda output, batch: loss(output, batch.target)
        if self.inputs is None:
            batches.use_host_batches(trainer, run)
        return run

    def check_unchanged(self, module: nn.Module) -> None:
        """Refuse a `configure_model` that built on after stages which had to come before it."""
        if self._prepared is None:
            return
        (network, size), now = self._prepared, network_at(module, self.root)
        if Tree(now, tensors=False).find(network) is None or _size(network) > size:
            text = "configure_model added layers after the stages, which run before any sharding."
            hint = (
                "Construct all of the network at `root` in one place: in `__init__`, in `setup`, "
                "or in `configure_model` before its first call that shards."
            )
            raise RecipeError(problem("root", text, hint))

    def start_fit(self, trainer: Any) -> None:
        """Run the last checks, on the weights, device and precision that will train."""
        if (run := self._run) is None:
            return
        run.context.placed, run.context.optimizers = True, list(trainer.optimizers)
        try:
            with self._recording(trainer, run):
                for step in self._checks:
                    run.execute(step)
                warn_of_unconverted(trainer, run)
                warn_of_optimizers(run, trainer.optimizers)
                if self.given is None and not devices.may_shard(trainer):
                    optimizers.check_optimizers(trainer, run, self._before)
                    optimizers.check_references(trainer.lightning_module, run, self._before)
                run.finish()
            history.mark_trained(run.network)
            new = optimizers.added(run.network, self._before) if self._before else []
        finally:
            self._forget_call()
        if new and not devices.may_shard(trainer):
            self._until_step = run, new

    def before_step(self, trainer: Any, optimizer: torch.optim.Optimizer) -> None:
        """At the first step, see that training uses the layers that stages added."""
        if self._until_step is None:
            return
        (run, new), self._until_step = self._until_step, None
        optimizers.check_gradients(optimizer, run, new)
        self.manifest = run.manifest
        if trainer.is_global_zero and self.given is None:
            reporting.log_findings(self.manifest, self.told)

    @contextmanager
    def _recording(self, trainer: Any, run: Run) -> Iterator[None]:
        """Keep and report what the block did to the run, also if it failed."""
        waiting = [name for name, record in run.records.items() if record["status"] == "skipped"]
        try:
            yield
        except TrainprepError as error:
            if error.manifest is None:
                run.fail(error)
            if isinstance(error, RecipeError):
                batches.explain(error, run, self.root)
            raise
        finally:
            self._keep(run)
            if trainer.is_global_zero and self.fitted:
                ran = (run.records[name] for name in waiting)
                checks = [record for record in ran if record["effect"] == "check"]
                reporting.log_metrics(trainer, checks, self._step)
            if trainer.is_global_zero and self.given is None:
                reporting.log_findings(run.manifest, self.told)
            # A run that has yet to end counts as an error, but names none.
            if self.manifest and (self.manifest["status"] != "error" or "error" in self.manifest):
                self.write_files(trainer)

    def write_files(self, trainer: Any) -> None:
        """Bring a fit's manifest and report in the Trainer's log folder up to date."""
        if not (self.fitted and self.manifest and trainer.is_global_zero and self.given is None):
            return
        if (state := hash(repr(self.manifest))) != self._written:
            self._written = state
            files.write_files(trainer, self.manifest, self.recipe, self.label, self.told)

    def publish(self, trainer: Any, run: Run) -> None:
        """Have the manifest, later checkpoints and the log say what has happened in training."""
        self._keep(run)
        if trainer.is_global_zero and self.given is None:
            reporting.log_findings(run.manifest, self.told)

    def _keep(self, run: Run) -> None:
        if self.fitted or self.manifest is None:
            self.manifest = run.manifest
        if run.model is not None:
            self.saved = run.saved
            run.remember()

    @exclusive()
    def adopt(self, module: nn.Module, saved: Saved, manifest: Manifest, fitted: bool) -> None:
        """Take over what other processes did. After a fit, their weights are loaded next."""
        self.saved, self.manifest, self._written = saved, manifest, hash(repr(manifest))
        network = find_network(module, self.root)
        if not fitted or network is None or not self.is_built(module):
            return
        run = Run(with_seed(self.recipe, manifest["seed"]), network)
        stages = {record["name"] for record in manifest["stages"] if passed(record)}
        try:
            Schedule(run, stages, False, True, saved).carry_out(checks_wait=False)
        except TrainprepError:
            if overrides(module, "setup") or overrides(module, "configure_model"):
                return  # only the workers built all of it, and Lightning returns no such weights
            raise
        catch_up(network, saved)
        history.remember(network, saved, run.context.loaded)
        history.mark_trained(network)


def _size(network: nn.Module) -> int:
    parameters = (node.value for node in Tree(network).parameters)
    return sum(each.numel() for each in parameters if not nn.parameter.is_lazy(each))
