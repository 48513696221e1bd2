"""The curves of the command's fit. Numbers stay on the device, and are read many steps at once."""

from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from trainprep._compat.lightning import wrapped
from trainprep._lightning.loop import TrainerLoop
from trainprep._protocol.monitor import Monitoring
from trainprep._run.runner import Run
from trainprep._training.packages import Callback
from trainprep.core._curves import Curves, named_for
from trainprep.core._finite import fetched, squared_norms

#: A checkpoint's key.
CURVES = "trainprep_curves"
#: Batches between two reads, and the most metrics to follow.
_INTERVAL, _METRICS = 50, 64


class Recorder(Callback):
    """Follows the logged metrics and, unless a guard does, each step's loss, norm and rate."""

    def __init__(self, run: Run) -> None:
        self._run, self._patches = run, ExitStack()
        self.has_started = False
        self._curves, self._metrics = Curves(), Curves()
        self._unread: list[tuple[Curves, str, int, Tensor]] = []
        self._losses: list[Tensor] = []
        self._batches = 0
        self._logged: dict[str, Any] = {}
        #: Each metric's latest tensor, and the step of its latest point.
        self._tensors: dict[str, Tensor] = {}
        self._steps: dict[str, int] = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._trainer, self._loop = trainer, TrainerLoop(trainer, self._run, None)
        # Lightning keeps this dict up to date. To ask for it again may wait for the device.
        self._logged, self.has_started = trainer.callback_metrics, True
        if not any(issubclass(step.cls, Monitoring) for step in self._run.recipe.steps):
            # A callback gets losses scaled, and gradients too if the optimizer is fused.
            for name, handler in (("backward", self._backward), ("optimizer_step", self._step)):
                handler = torch.compiler.disable(handler)
                self._patches.enter_context(wrapped(trainer.strategy, name, handler))

    def close(self) -> None:
        self._patches.close()

    def _backward(self, backward: Any, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._losses.append(closure_loss.detach().mean())
        return backward(closure_loss, *args, **kwargs)

    def _step(self, step: Any, optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        is_first = True  # LBFGS evaluates one batch many times

        def measured() -> Any:
            nonlocal is_first
            loss = closure()
            if is_first:
                self._measure(optimizer)
            is_first, self._losses = False, []
            return loss

        return step(optimizer, measured, *args, **kwargs)

    def _measure(self, optimizer: torch.optim.Optimizer) -> None:
        trainer, groups = self._trainer, optimizer.param_groups
        values = {}
        if self._losses:  # Lightning has divided each by the number of batches in a step
            values["loss"] = _total(self._losses) * (self._loop.accumulation / len(self._losses))
        held = (each.grad for group in groups for each in group["params"])
        if not self._loop.is_sharded and (squares := squared_norms(held)):
            norm = _total(squares).sqrt()
            if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
                norm = norm / scaler.scale(torch.ones_like(norm))  # `get_scale` would wait
            values["gradient_norm"] = norm
        index = next((at for at, each in enumerate(trainer.optimizers) if each is optimizer), 0)
        if isinstance(rate := groups[0].get("lr"), Tensor):
            values["lr"] = rate.detach().clone().reshape(())
        elif rate is not None:
            self._curves.add(named_for(index, "lr"), self._loop.step, float(rate))
        for name, value in values.items():
            self._unread.append((self._curves, named_for(index, name), self._loop.step, value))

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        self._take_metrics()
        self._batches += 1
        if self._batches % _INTERVAL == 0:
            self._read()

    def _take_metrics(self) -> None:
        """A metric stays among Lightning's until it is logged again, as another tensor."""
        for name, value in self._logged.items():
            if value is self._tensors.get(name) or not self._follows(name, value):
                continue
            self._tensors[name], step = value, self._loop.step
            if self._steps.get(name) != step:
                self._steps[name] = step
                self._unread.append((self._metrics, name, step, value.detach().reshape(())))

    def _follows(self, name: str, value: Any) -> bool:
        # What is logged by step and by epoch also comes without a suffix, as a mix of the two.
        is_repeat = name == "step_loss" or f"{name}_step" in self._logged
        is_number = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
        return is_number and not is_repeat and (name in self._steps or len(self._steps) < _METRICS)

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        numbers = fetched([value for *_, value in unread])
        for (curves, name, step, _), number in zip(unread, numbers, strict=True):
            curves.add(name, step, number)

    def stored(self) -> dict[str, Any]:
        """The manifest's form, however the fit has ended."""
        with suppress(RuntimeError):  # after a failed assertion, a GPU can no longer be read
            self._take_metrics()
            self._read()
        return {**self._curves.series(), "metrics": self._metrics.series()}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._take_metrics()
        self._read()
        checkpoint[CURVES] = [asdict(self._curves), asdict(self._metrics), dict(self._steps)]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if CURVES in checkpoint:
            curves, metrics, self._steps = checkpoint[CURVES]
            self._curves, self._metrics = Curves(**curves), Curves(**metrics)


def _total(scalars: list[Tensor]) -> Tensor:
    return torch.stack([each.to(scalars[0].device) for each in scalars]).sum(dtype=torch.float32)
