"""The recipe's `data`, as the DataModule that a Trainer takes."""

from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trainprep._compat.lightning import overrides
from trainprep._recipe.training import BatchLayout
from trainprep._run.batches import as_splits, collate_for, is_dataset
from trainprep._run.runner import Run
from trainprep._training.packages import LightningDataModule, bound, package_of
from trainprep.core._errors import RecipeError, problem
from trainprep.core._random import derive_seed


def datamodule_for(data: Any, run: Run, package: str) -> Any:
    if data is None or package_of(data) == package:
        return data
    if hasattr(data, "train_dataloader"):
        return bound(Delegate, package)(data)
    splits = as_splits(data)
    # A one-shot iterator is read through the stand-in that example batches come from.
    train = splits.train if is_dataset(splits.train) else run.loader
    tested = [("test", splits.test)] if run.recipe.settings.mode == "test" else []
    for key, part in (("training", train), ("validation", splits.val), *tested):
        if is_dataset(part) and not isinstance(part, IterableDataset) and not len(part):
            raise RecipeError(problem("data", f"has no {key} samples."))
    layout = run.recipe.settings.batch
    return bound(Loaders, package)(train, splits.val, layout, run.context.seed, splits.test)


class Loaders(LightningDataModule):
    """Batches Datasets, in an order that depends on the seed and the epoch alone."""

    def __init__(
        self, train: Any, val: Any, layout: BatchLayout, seed: int, test: Any = None
    ) -> None:
        super().__init__()
        self.train, self.val, self.layout, self.seed = train, val, layout, seed
        self.test = test
        #: The step's batch as the loader gave it.
        self.on_host: Any = None

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        self.on_host = batch
        return batch

    def train_dataloader(self) -> Any:
        if not is_dataset(self.train):
            return self.train
        if isinstance(self.train, IterableDataset):
            return self._batched(self.train)
        assert self.trainer is not None
        (ranks, rank), seed = self._share(), derive_seed(self.seed, "order")
        sampler: DistributedSampler[Any] = DistributedSampler(
            self.train, ranks, rank, self.layout.shuffle, seed
        )
        sampler.set_epoch(self.trainer.current_epoch)
        # BatchNorm cannot train on a last batch of one sample.
        lone = self.layout.size > 1 and len(sampler) > 1 and len(sampler) % self.layout.size == 1
        return self._batched(self.train, sampler=sampler, drop_last=lone)

    def _share(self) -> tuple[int, int]:
        """The number of parts of the data, and this rank's. Tensor-parallel ranks have the same."""
        assert self.trainer is not None
        given = self.trainer.distributed_sampler_kwargs or {}
        return given.get("num_replicas", self.trainer.world_size), given.get(
            "rank", self.trainer.global_rank
        )

    def val_dataloader(self) -> Any:
        return self._in_order(self.val)

    def test_dataloader(self) -> Any:
        return self._in_order(self.test)

    def _in_order(self, part: Any) -> Any:
        if part is None:
            return []
        return self._batched(part) if is_dataset(part) else part

    def _batched(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        assert self.trainer is not None
        # With a generator of its own, starting an epoch takes nothing from the model's stream.
        seed = derive_seed(self.seed, "workers", self._share()[1], self.trainer.current_epoch)
        return DataLoader(
            dataset,
            batch_size=self.layout.size,
            collate_fn=collate_for(dataset),
            num_workers=self.layout.workers,
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
            generator=torch.Generator().manual_seed(seed),
            **options,
        )


class Delegate(LightningDataModule):
    """Stands for a DataModule of Lightning's other package, or for a plain class like one."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def _call(self, hook: str, default: Any, *args: Any) -> Any:
        return getattr(self.inner, hook)(*args) if overrides(self.inner, hook) else default

    def prepare_data(self) -> None:
        self._call("prepare_data", None)

    def setup(self, stage: str) -> None:
        self.inner.trainer = self.trainer
        self._call("setup", None, stage)

    def teardown(self, stage: str) -> None:
        self._call("teardown", None, stage)

    def train_dataloader(self) -> Any:
        return self.inner.train_dataloader()

    def val_dataloader(self) -> Any:
        return self._call("val_dataloader", [])

    def test_dataloader(self) -> Any:
        return self._call("test_dataloader", [])

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self._call("on_before_batch_transfer", batch, batch, dataloader_idx)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self._call("on_after_batch_transfer", batch, batch, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._call("state_dict", {}))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._call("load_state_dict", None, state_dict)
