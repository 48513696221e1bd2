"""Watching a fit: for divergence, and for the stages that have a monitor.

Callbacks cannot drop a step, get the loss only scaled, and miss checkpoints that have only weights.
So for the length of the fit, the strategy's methods are wrapped.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from trainprep._compat.lightning import intercept, wrapped
from trainprep._lightning import reporting
from trainprep._lightning.divergence import Divergence
from trainprep._lightning.loop import TrainerLoop
from trainprep._lightning.session import Session
from trainprep._protocol import Finding
from trainprep._protocol.monitor import REFUSALS, Monitor, Monitoring
from trainprep._run.manifest import add_to_record, new_record
from trainprep._run.runner import Run, raise_findings
from trainprep.core._errors import CheckFailed, TrainprepError

#: A checkpoint's key for the monitors' states.
STATES = "trainprep_monitors"


class _DroppedStep(Exception):
    """Leaves an optimizer's step from its closure, before the optimizer or a scaler has acted."""


class FitWatch:
    """One session's watch over one fit, from the first batch until `close`."""

    def __init__(self, trainer: Any, session: Session, run: Run, states: dict[str, Any]) -> None:
        self._trainer, self._session, self._run = trainer, session, run
        self._divergence = Divergence(trainer, run.network, run.ranks)
        self._monitors: dict[str, Monitor] = {}
        loop = TrainerLoop(trainer, run, session.claim)
        for step in session.monitored:
            stage = step.create()
            assert isinstance(stage, Monitoring)
            monitor = self._monitors[step.name] = stage.monitor(loop)
            if (state := states.get(self._key(step.name))) is not None:
                monitor.load_state_dict(state)
        self._start, self._checkpoint = time.perf_counter(), None
        self._error: CheckFailed | None = None
        self._is_spoiled = self._is_due = False
        #: Whether an optimizer such as LBFGS is evaluating the same batch again.
        self._repeats = False
        self._patches = ExitStack()
        self._wrap("training_step", self._training_step)
        self._wrap("validation_step", self._explained)
        self._wrap("backward", self._backward)
        self._wrap("save_checkpoint", self._save_checkpoint)
        if self._monitors:
            self._wrap("optimizer_step", self._optimizer_step)

    def _key(self, name: str) -> str:
        return f"{self._session.root}:{name}"

    def _wrap(self, name: str, handler: Callable[..., Any]) -> None:
        watched: Callable[..., Any] = partial(self._unless_tuning, handler)
        if name in ("backward", "optimizer_step"):
            watched = torch.compiler.disable(watched)  # a compiled manual step calls these two
        self._patches.enter_context(wrapped(self._trainer.strategy, name, watched))

    def _unless_tuning(self, handler: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A search for a rate diverges on purpose. It sets the Trainer's callbacks aside."""
        if any(getattr(each, "session", None) is self._session for each in self._trainer.callbacks):
            return handler(method, *args, **kwargs)
        return method(*args, **kwargs)

    def close(self) -> None:
        self._patches.close()
        if self._error is None:
            self._record()
        elif self._is_spoiled:
            # Callbacks after ours may save on the exception, until the strategy hears of it.
            self._patches.enter_context(wrapped(self._trainer, "save_checkpoint", _refuse))
            for saver in self._trainer.checkpoint_callbacks:
                self._patches.enter_context(wrapped(saver, "on_exception", _refuse))
            intercept(self._trainer.strategy, "on_exception", self._after_callbacks)

    def _after_callbacks(self, on_exception: Any, exception: BaseException) -> None:
        self._patches.close()
        on_exception(exception)

    def _training_step(self, training_step: Any, *arguments: Any) -> Any:
        if self._monitors and not self._repeats:
            for monitor in self._monitors.values():
                monitor.start_batch(arguments)
            self._stop_at_error()
        return self._explained(self._taking_errors, training_step, *arguments)

    def _taking_errors(self, training_step: Any, *arguments: Any) -> Any:
        try:
            return training_step(*arguments)
        except (TrainprepError, torch.OutOfMemoryError):
            raise
        except REFUSALS as error:
            # Other ranks are on their way to the backward, and would wait for this one.
            is_free = self._trainer.world_size == 1 and not self._repeats
            if not (is_free and any(each.takes_error(error) for each in self._monitors.values())):
                raise
            self._stop_at_error()
            return None

    def _explained(self, step: Any, *arguments: Any) -> Any:
        """Losses and samplers may raise on the NaN that spoiled weights give them."""
        try:
            return step(*arguments)
        except (TrainprepError, _DroppedStep):
            raise
        except REFUSALS as error:
            try:
                found = self._divergence.in_tensors()
            except RuntimeError:  # after a failed assertion, a GPU can no longer be read
                raise error from None
            if found is None:
                raise
            self._stop(found)

    def _backward(self, backward: Any, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._repeats:
            self._divergence.see_loss(closure_loss)
            for monitor in self._monitors.values():
                # Lightning has divided it by the number of batches in a step.
                whole = closure_loss.detach().mean() * self._trainer.accumulate_grad_batches
                monitor.see_loss(whole)
        return backward(closure_loss, *args, **kwargs)

    def _optimizer_step(
        self, step: Any, optimizer: Any, closure: Any, *args: Any, **kw: Any
    ) -> Any:
        def judged() -> Any:
            loss = closure()
            if not self._repeats:
                self._judge(optimizer)
                self._repeats = True
            return loss

        try:
            return step(optimizer, judged, *args, **kw)
        except _DroppedStep:
            optimizer.zero_grad()
            return None
        finally:
            self._repeats = False

    def _judge(self, optimizer: torch.optim.Optimizer) -> None:
        trainer = self._trainer
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = scaler.get_scale() if scaler is not None and scaler.is_enabled() else None
        index = next((at for at, each in enumerate(trainer.optimizers) if each is optimizer), 0)
        allowed = [each.allows_step(index, optimizer, scale) for each in self._monitors.values()]
        self._stop_at_error()
        if not all(allowed):
            raise _DroppedStep

    def end_batch(self) -> None:
        had_fault = [monitor.end_batch() for monitor in self._monitors.values()]
        if any(had_fault):
            self._log_findings()
        self._is_due |= self._divergence.end_batch() or any(had_fault)
        # In the middle of a step, a monitor may yet put spoiled buffers back.
        if self._is_due and not any(each.is_in_step for each in self._monitors.values()):
            self._is_due = False
            self.check()

    def check(self, at_end: bool = False) -> None:
        """End the fit if it has diverged. All ranks must call it together."""
        if found := self._divergence.check(at_end):
            self._stop(found)

    def end_fit(self) -> None:
        for monitor in self._monitors.values():
            monitor.end_fit()
        self._stop_at_error()
        self.check(at_end=True)
        self._record()

    def _save_checkpoint(self, save: Any, checkpoint: Any, filepath: Any, **options: Any) -> None:
        self.check()
        for name, monitor in self._monitors.items():
            if "optimizer_states" in checkpoint:
                checkpoint.setdefault(STATES, {})[self._key(name)] = monitor.state_dict()
        save(checkpoint, filepath, **options)
        self._checkpoint = filepath

    def _stop_at_error(self) -> None:
        found = (each for monitor in self._monitors.values() for each in monitor.findings)
        if any(each["severity"] == "error" for each in found):
            self._stop(None)

    def _stop(self, divergence: Finding | None) -> NoReturn:
        """End the fit as failed. A divergence goes to the first monitor, or to a record `fit`."""
        run, trainer = self._run, self._trainer
        if divergence is not None:
            self._is_spoiled = True
            if self._checkpoint is not None:
                divergence["message"] += f" The last good checkpoint is {self._checkpoint}."
            if self._monitors:
                next(iter(self._monitors.values())).findings.append(divergence)
            else:
                divergence["message"] += " Add the stage `guard` to find the batch and the layer."
        records = self._record()
        if divergence is not None and not self._monitors:
            records = [new_record("fit", "fit", "check")]
            add_to_record(records[0], {"findings": [divergence]})
            records[0].update(status="failed", seconds=self._seconds)
            run.add_record(records[0])
        if self._session.given is not None:
            run.annotate(
                "training", {"steps": trainer.global_step, "epochs": trainer.current_epoch}
            )
        try:
            for record in records:
                raise_findings(record)
        except CheckFailed as error:
            self._error = error
            run.fail(error)
            self._session.manifest = run.manifest
            self._session.write_files(trainer)  # a spawned worker gets no `on_exception`
            raise
        raise AssertionError("a fit stops only for an error")

    @property
    def _seconds(self) -> float:
        return round(time.perf_counter() - self._start, 4)

    def _record(self) -> list[dict[str, Any]]:
        """Bring the monitors' records, and the session's manifest, up to date."""
        records = []
        for name, monitor in self._monitors.items():
            record = self._run.records[name]
            record.update(new_record(name, record["kind"], record["effect"]))
            add_to_record(record, {**monitor.outcome(), "findings": monitor.findings})
            failed = any(each["severity"] == "error" for each in monitor.findings)
            record.update(status="failed" if failed else "passed", seconds=self._seconds)
            records.append(record)
        if records:
            self._session.manifest = self._run.manifest
            self._log_findings()
        return records

    def _log_findings(self) -> None:
        if self._trainer.is_global_zero and self._session.given is None:
            for name, monitor in self._monitors.items():
                warnings = [each for each in monitor.findings if each["severity"] != "error"]
                record = {"name": name, "status": "passed", "findings": warnings}
                reporting.log_findings({"stages": [record]}, self._session.told)


def _refuse(*args: Any, **kwargs: Any) -> None:
    """Stands in for whatever would save a fit that has diverged."""


def _accepts_non_finite(session: Session) -> bool:
    """Whether a user's own fit goes on past a check that found NaN or inf, by `on_fail: warn`."""
    if session.given is not None or session.training_run is None:
        return False
    records = session.training_run.records.values()
    return any(found.get("check") == "finite" for each in records for found in each["findings"])


def start_watches(trainer: Any, sessions: list[Session], states: dict[str, Any]) -> list[FitWatch]:
    """One for each session with a monitor. Without any, one is enough to see a divergence."""
    watches: list[FitWatch] = []
    with ExitStack() as undo:
        for session in sorted(sessions, key=lambda each: not each.monitored):
            if (run := session.training_run) is None:
                continue
            if session.monitored or not (watches or any(map(_accepts_non_finite, sessions))):
                watches.append(FitWatch(trainer, session, run, states))
                undo.callback(watches[-1].close)
        undo.pop_all()
    return watches
