"""Example batches, from what a caller hands in or from the recipe's `data`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from trainprep._recipe.training import BatchLayout
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError, did_you_mean, problem


def handed_batch(inputs: Any) -> Batch:
    """A tensor, a tuple of positional arguments, or a dict of keyword arguments."""
    if isinstance(inputs, Mapping):
        return Batch(kwargs=dict(inputs))
    return Batch(args=inputs if isinstance(inputs, tuple) else (inputs,))


def split_batch(raw: Any, layout: BatchLayout) -> Batch:
    """Take a loader's batch apart into forward's arguments and the target."""
    target = None if layout.target is None else _pick(raw, layout.target, "batch.target")
    if layout.inputs is not None:
        kwargs = {
            name: _pick(raw, at, f"batch.inputs.{name}") for name, at in layout.inputs.items()
        }
        return Batch(kwargs=kwargs, target=target, key="data")
    if isinstance(raw, Mapping):
        kwargs = {name: value for name, value in raw.items() if name != layout.target}
        return Batch(kwargs=kwargs, target=target, key="data")
    if isinstance(raw, (list, tuple)):
        if layout.target is None and len(raw) > 1:
            target = raw[1]
        return Batch(args=(raw[0],), target=target, key="data")
    return Batch(args=(raw,), key="data")


def _pick(raw: Any, at: str | int, key: str) -> Any:
    try:
        return raw[at]
    except (KeyError, IndexError, TypeError):
        names = list(raw) if isinstance(raw, Mapping) else range(len(raw))
        hint = did_you_mean(str(at), map(str, names))
        raise RecipeError(problem(key, f"the batch has no {at!r}.", hint)) from None


def train_loader(data: Any, layout: BatchLayout) -> Iterable[Any]:
    """The training batches of a LightningDataModule, DataLoader or Dataset."""
    if hasattr(data, "train_dataloader"):
        data.prepare_data()
        data.setup("fit")
        data = data.train_dataloader()
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=layout.size)
    if not isinstance(data, Iterable):
        text = f"gave a {type(data).__name__}, not a LightningDataModule, DataLoader or Dataset."
        raise RecipeError(problem("data._target_", text))
    return data


def loader_batches(loader: Iterable[Any], layout: BatchLayout) -> Iterator[Batch]:
    return (split_batch(raw, layout) for raw in loader)
