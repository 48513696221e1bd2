"""The one moment of a Trainer's start at which stages may change the network.

It lies after the module's `setup` and `configure_model`, which may build the network, and before
the restore, the move to the device and the optimizers. Lightning has no hook there, so the window
is the strategy's next step: loading a checkpoint, or else its `setup`. That also tells a resume
from a first fit. Where `configure_model` may shard the network, the window comes before it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from trainprep._compat import lightning
from trainprep._lightning import checkpoints, devices, optimizer_state, shard_folders
from trainprep._lightning.construction import Construction
from trainprep._lightning.session import Session
from trainprep._lightning.shard_steps import ShardSteps
from trainprep._lightning.sync_batchnorm import SyncInPlace
from trainprep._lightning.timed import Moments, moments_of
from trainprep._run.network import network_at
from trainprep.core._walk import Tree

_AVERAGING = {"WeightAveraging", "StochasticWeightAveraging"}


class Window:
    """Has the sessions enter at that moment, in one call of a Trainer."""

    def __init__(self, trainer: Any, stages: dict[Session, set[str]]) -> None:
        self.trainer, self._stages, self._waiting = trainer, stages, list(stages)
        self._hooks = ExitStack()
        self._dtype = torch.get_default_dtype()
        #: The stages with `at`, in a fit.
        self.moments: list[Moments] = []
        self.shard_steps: ShardSteps | None = None
        strategy, module = trainer.strategy, trainer.lightning_module
        for session in stages:
            session.before_user_code(module)
        self._intercept(strategy, "setup", self._before_setup)
        if not strategy.restore_checkpoint_after_setup:
            self._intercept(strategy, "load_checkpoint", self._after_loading)
        if devices.may_shard(trainer):
            self._intercept(module, "setup", self._before_sharding)

    @property
    def sessions(self) -> list[Session]:
        return list(self._stages)

    def close(self) -> None:
        self._hooks.close()

    def abort(self) -> None:
        """Lightning next moves the module to the CPU. On meta that raises, and hides our error."""
        self.close()
        module = self.trainer.lightning_module
        if any(node.registered and node.value.is_meta for node in Tree(module).tensors):
            self._intercept(module, "cpu", lambda cpu: module)

    def _intercept(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        lightning.intercept(owner, name, handler)
        self._hooks.callback(lightning.stop_intercepting, owner, name)

    def _before_sharding(self, setup: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for run in filter(None, (session.given for session in self._stages)):
                stack.enter_context(run.context.computing())
            setup(*args, **kwargs)
        module = self.trainer.lightning_module
        built = [session for session in self._waiting if session.is_built(module)]
        self._open(built, self._coming_checkpoint(), sharding=True)
        if lightning.is_model_parallel(self.trainer.strategy):
            self._intercept(module, "configure_model", partial(self._shard, built))

    def _shard(self, sessions: list[Session], configure: Callable[[], None]) -> None:
        # Lightning has made the precision's dtype the default, which the stages never see.
        with devices.default_dtype(self._dtype) as inner, ExitStack() as stack:
            for session in sessions:
                stack.enter_context(session.sharding(self.trainer))

            def run_stages() -> None:
                late = list(self._waiting)
                with devices.default_dtype(self._dtype):
                    self._open(late, self._coming_checkpoint(), sharding=True)
                    stack.enter_context(late[0].sharding(self.trainer))

            with devices.default_dtype(inner):
                if sessions or len(self._waiting) != 1:
                    configure()
                else:
                    module = self.trainer.lightning_module
                    Construction(module, self._waiting[0], run_stages).run(configure)

    def _after_loading(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = shard_folders.read_whole(self.trainer.strategy, load, *args, **kwargs)
        self._open(self._waiting, checkpoint)
        devices.widen_for_restore(self.trainer)
        return checkpoint

    def _before_setup(self, setup: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.close()
        late = self.trainer.strategy.restore_checkpoint_after_setup
        self._open(self._waiting, self._coming_checkpoint() if late else None)
        for session in self._stages:
            session.check_unchanged(self.trainer.lightning_module)
        if lightning.is_model_parallel(self.trainer.strategy):
            networks = [network_at(self.trainer.lightning_module, s.root) for s in self._stages]
            devices.materialise_others(self.trainer, networks)
        lightning.replace_batchnorm_sync(self.trainer.strategy, SyncInPlace())
        self.moments = moments_of(self.trainer, self.sessions)
        for moments in self.moments:
            moments.start()
            self._wrap("setup_optimizers", moments.make_optimizers)
        if lightning.is_model_parallel(self.trainer.strategy):
            self._hooks.enter_context(lightning.restoring_optimizers(self.trainer))
        if not late or lightning.is_model_parallel(self.trainer.strategy):
            self._wrap("load_optimizer_state_dict", self._restore_optimizers)
        with lightning.as_configured(self.trainer):
            setup(*args, **kwargs)
        if lightning.is_model_parallel(self.trainer.strategy):
            by_recipe = any(session.shards_blocks for session in self._stages)
            self.shard_steps = ShardSteps(self.trainer, by_recipe)
            self._hooks.enter_context(self.shard_steps.installed())

    def _wrap(self, name: str, handler: Callable[..., Any]) -> None:
        self._hooks.enter_context(lightning.wrapped(self.trainer.strategy, name, handler))

    def _restore_optimizers(self, restore: Callable[..., None], checkpoint: dict[str, Any]) -> None:
        optimizer_state.match_by_name(self.trainer, checkpoint, self.sessions)
        restore(checkpoint)

    def start_fit(self) -> None:
        """The module's `on_fit_start` follows the callbacks', and may move or make tensors.

        Shards are restored later still.
        """
        trainer = self.trainer
        restores = lightning.is_model_parallel(trainer.strategy) and bool(
            lightning.coming_checkpoint_path(trainer)
        )
        if restores or lightning.overrides(trainer.lightning_module, "on_fit_start"):
            self._intercept(*lightning.step_after_fit_start(self.trainer), self._after_fit_start)
        else:
            self._start_sessions()

    def _after_fit_start(self, proceed: Callable[[], None]) -> None:
        self._start_sessions()
        proceed()

    def _start_sessions(self) -> None:
        for session in self._stages:
            session.start_fit(self.trainer)

    def _open(
        self, sessions: list[Session], checkpoint: dict[str, Any] | None, sharding: bool = False
    ) -> None:
        self._waiting = [session for session in self._waiting if session not in sessions]
        module = self.trainer.lightning_module
        if checkpoint is not None:
            checkpoints.check_structures(checkpoint, sessions, module)
        for session in sessions:
            session.enter(self.trainer, self._stages[session], checkpoint, sharding)
        if sessions:
            self._copy_again(module)

    def _copy_again(self, module: Any) -> None:
        """Callbacks that average weights copied the module in their `setup`, before the stages."""
        for callback in self.trainer.callbacks:
            if _AVERAGING & {cls.__name__ for cls in type(callback).__mro__}:
                callback.setup(self.trainer, module, self.trainer.state.fn)

    def _coming_checkpoint(self) -> dict[str, Any] | None:
        """What a checkpoint that is restored only later says of its run."""
        path = lightning.coming_checkpoint_path(self.trainer)
        return checkpoints.read_ahead(path) if path else None
