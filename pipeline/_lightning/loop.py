"""A Trainer's fit, as the stages that watch it may use it."""

import itertools
import shlex
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainprep._compat.lightning import optimizer_wrappers, wrapped
from trainprep._run.runner import Run
from trainprep._run.shards import is_sharded
from trainprep._storage.atomic import replacing
from trainprep._storage.claim import Claim
from trainprep._storage.contents import RECIPE
from trainprep.core._trace.snapshot import Snapshot


class TrainerLoop:
    """The protocol's `Loop` for a Trainer. Only under the command is there a `claim`."""

    def __init__(self, trainer: Any, run: Run, claim: Claim | None) -> None:
        self._trainer, self._run, self._claim = trainer, run, claim
        self.module, self.network = trainer.lightning_module, run.network
        self.rank = run.ranks.rank
        self.is_sharded = trainer.strategy.restore_checkpoint_after_setup or is_sharded(self.module)

    @property
    def step(self) -> int:
        return int(self._trainer.global_step)

    @property
    def accumulation(self) -> int:
        return int(self._trainer.accumulate_grad_batches)

    def exchange(self, value: Any) -> list[Any]:
        return self._run.ranks.exchange(value)

    def rehearse(
        self, arguments: tuple[Any, ...], backward: Callable[[Tensor], None]
    ) -> Tensor | None:
        trainer, module = self._trainer, self.module
        with ExitStack() as undo:
            undo.enter_context(wrapped(module, "log", _nothing))
            for logger in trainer.loggers:
                undo.enter_context(wrapped(logger, "log_metrics", _nothing))
            if not module.automatic_optimization:
                undo.enter_context(
                    wrapped(module, "manual_backward", lambda _, loss, *a, **kw: backward(loss))
                )
                undo.enter_context(wrapped(module, "clip_gradients", _nothing))
                for optimizer in (*trainer.optimizers, *optimizer_wrappers(trainer)):
                    undo.enter_context(wrapped(optimizer, "step", _only_closure))
            for config in trainer.lr_scheduler_configs:
                undo.enter_context(wrapped(config.scheduler, "step", _nothing))
            undo.enter_context(
                Snapshot(g for each in trainer.optimizers for g in each.param_groups)
            )
            with trainer.precision_plugin.train_step_context():
                output = module.training_step(*arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        return loss if module.automatic_optimization else None

    def save(self, stage: str, content: dict[str, Any]) -> dict[str, str]:
        root = Path(self._trainer.default_root_dir).absolute()
        if self._claim is not None:
            self._claim.take_over()  # which frees the names of an earlier run's files
        stem = f"step_{content['step']}"
        stem += f"_rank_{self._trainer.global_rank}" if self._trainer.world_size > 1 else ""
        names = (f"{stem}_v{count}.pt" if count else f"{stem}.pt" for count in itertools.count())
        file = next(path for name in names if not (path := root / "guard" / name).exists())
        if self._claim is not None:
            self._claim.path_for(file.relative_to(root).as_posix())
        with replacing(file) as scratch:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(content, scratch)
        override = f'++stages.{stage}.replay="{file.as_posix()}"'  # a sweep's folder may hold a `=`
        if self._claim is None:
            return {"batch": str(file), "override": override}
        command = shlex.join(["trainprep", str(root / RECIPE), override])
        return {"batch": str(file), "override": override, "command": command}


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _only_closure(step: Any, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
    return None if closure is None else closure()
