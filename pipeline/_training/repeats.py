"""Evaluating each sample once. A DistributedSampler repeats some, so that all ranks get as many."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from trainprep._compat.lightning import with_batch_sampler
from trainprep._training.modules import TaskModule


class _Shortened:
    """A rank's batches without its last sample, which is the repeated one."""

    def __init__(self, batches: BatchSampler) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        for number, batch in enumerate(self._batches, 1):
            # A batch of that sample alone still runs, as a forward may hold collectives.
            yield batch[:-1] if number == len(self) and len(batch) > 1 else batch


class Repeats:
    """Keeps repeated samples out of a task's metrics, and warns where it cannot."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.warnings: list[str] = []

    def leave_out(self, loaders: list[Any]) -> list[Any]:
        """Given the loaders of an evaluation, the ones to use."""
        if isinstance(self._module, TaskModule):
            self._module.repeated_batches = set()
        return [self._without(index, loader) for index, loader in enumerate(loaders)]

    def _without(self, index: int, loader: Any) -> Any:
        if not isinstance(loader, DataLoader):
            return loader
        batches: Any = loader.batch_sampler
        sampler: Any = getattr(batches, "sampler", loader.sampler)
        if not isinstance(sampler, DistributedSampler):
            return loader
        count = len(sampler.dataset)  # type: ignore[arg-type]
        if (extra := sampler.total_size - count) <= 0:
            return loader
        # A module's own `log` would go wrong: Lightning rounds the mean of the ranks' counts down.
        is_plain = batches is None or type(batches) is BatchSampler
        if not (is_plain and isinstance(self._module, TaskModule)):
            text = f"the metrics count {extra:,} of {count:,} samples again, to give each of "
            text += f"{sampler.num_replicas} ranks as many. For exact ones, use trainer.devices=1."
            self.warnings += [] if text in self.warnings else [text]
            return loader
        size = 1 if batches is None else batches.batch_size
        is_dropped = loader.drop_last and len(sampler) % size
        if sampler.rank < sampler.num_replicas - extra or is_dropped:
            return loader
        if (len(sampler) - 1) % size == 0:
            self._module.repeated_batches.add((index, len(loader) - 1))
            return loader
        return with_batch_sampler(loader, _Shortened(batches))
