"""Example batches, from what a caller hands in or from the recipe's `data`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainprep._data.samples import Samples, TargetApart
from trainprep._recipe.training import BatchLayout
from trainprep._run.peek import peek, rewindable
from trainprep.core._batch import Batch
from trainprep.core._errors import Problems, RecipeError, did_you_mean, problem
from trainprep.data import Splits

#: The keys of a dict batch that hold the target, where `batch.target` does not say.
TARGET_NAMES = ("labels", "label", "targets", "target", "y")


def handed_batch(inputs: Any) -> Batch:
    """A tensor, a tuple of positional arguments, or a dict of keyword arguments."""
    if isinstance(inputs, Mapping):
        return Batch(kwargs=dict(inputs))
    return Batch(args=inputs if isinstance(inputs, tuple) else (inputs,))


def split_batch(raw: Any, layout: BatchLayout) -> Batch:
    """Take a loader's batch apart into forward's arguments and the target."""
    target = _target(raw, layout)
    if layout.inputs is not None:
        return Batch(kwargs=_pick(raw, layout.inputs, "batch.inputs"), target=target, key="data")
    if isinstance(raw, Mapping):
        apart = (layout.target, "labels" if isinstance(raw, TargetApart) else None)
        kwargs = {name: value for name, value in raw.items() if name not in apart}
        return Batch(kwargs=kwargs, target=target, key="data")
    return Batch(
        args=(raw[0] if isinstance(raw, (list, tuple)) else raw,), target=target, key="data"
    )


def _target(raw: Any, layout: BatchLayout) -> Any:
    if layout.target is not None:
        return _pick(raw, layout.target, "batch.target")
    if isinstance(raw, Mapping):
        return next((raw[name] for name in TARGET_NAMES if name in raw), None)
    if isinstance(raw, (list, tuple)):
        taken = [0] if layout.inputs is None else _picked(layout.inputs)
        return next((item for index, item in enumerate(raw) if index not in taken), None)
    return None


def _picked(at: Any) -> list[Any]:
    """The keys and indices that `batch.inputs` names."""
    return [key for each in at.values() for key in _picked(each)] if isinstance(at, dict) else [at]


def _pick(raw: Any, at: Any, key: str) -> Any:
    if isinstance(at, dict):
        return {name: _pick(raw, inner, f"{key}.{name}") for name, inner in at.items()}
    if isinstance(raw, Mapping):
        if at in raw:
            return raw[at]
        hint = did_you_mean(str(at), map(str, raw))
    elif isinstance(at, str) and not at.removeprefix("-").isdecimal():
        if at in getattr(raw, "_fields", getattr(raw, "__dict__", ())):
            return getattr(raw, at)
        hint = f"It is a {type(raw).__name__}, which has no keys; a tuple takes an index from 0."
    else:
        items = raw if isinstance(raw, (list, tuple)) else [raw]
        if -len(items) <= int(at) < len(items):
            return items[int(at)]
        hint = f"Its indices go from 0 to {len(items) - 1}."
    raise RecipeError(problem(key, f"the batch has no {at!r}.", hint))


def is_dataset(data: Any) -> bool:
    """Whether `data` gives samples, not batches. Hugging Face's datasets have no torch base."""
    if isinstance(data, Dataset):
        return True
    if isinstance(data, list):
        return not any(isinstance(item, DataLoader) for item in data[:1])
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexed and (hasattr(data, "features") or not isinstance(data, Iterable))


def as_splits(data: Any) -> Splits:
    """The training and validation parts of anything but a DataModule."""
    if isinstance(data, Mapping) and "train" in data:
        return Splits(data["train"], data.get("val", data.get("validation")), data.get("test"))
    return data if isinstance(data, Splits) else Splits(data)


def check_source(data: Any, layout: BatchLayout) -> None:
    """Refuse what cannot give batches, and `batch` keys that would have no effect on it."""
    problems = Problems()
    source = data if hasattr(data, "train_dataloader") else as_splits(data).train
    name = type(source).__name__
    if is_dataset(source):
        return
    if not hasattr(source, "train_dataloader") and (
        not isinstance(source, Iterable) or isinstance(source, str)
    ):
        text = f"gave a {name}, not a LightningDataModule, DataLoader or Dataset."
        raise RecipeError(problem("data._target_", text))
    for key in sorted(layout.model_fields_set & {"size", "workers", "shuffle"}):
        text = f"applies to a Dataset, but `data` is a {name}, which makes its own batches."
        problems.add(f"batch.{key}", text, f"Set it under `data`, and write batch.{key}=null.")
    problems.raise_any()


def train_loader(data: Any, layout: BatchLayout, testing: bool = False) -> Iterable[Any]:
    """The training batches of a LightningDataModule, DataLoader or Dataset, for `loader_batches`.

    A DataModule that a Trainer holds has been set up by that Trainer, but if that is `testing`,
    not for a fit.
    """
    check_source(data, layout)
    if hasattr(data, "train_dataloader"):
        if is_alone := getattr(data, "trainer", None) is None:
            getattr(data, "prepare_data", lambda: None)()
        if is_alone or testing:
            getattr(data, "setup", lambda stage: None)("fit")
        return rewindable(data.train_dataloader())
    source = as_splits(data).train
    if not is_dataset(source):
        return rewindable(source)
    # Shuffled as training is: data sorted by class would give a batch of one class.
    shuffle = layout.shuffle and not isinstance(source, IterableDataset) and len(source) > 0
    return DataLoader(
        source, batch_size=layout.size, shuffle=shuffle, collate_fn=collate_for(source)
    )


def collate_for(dataset: Any) -> Any:
    """The `collate_fn` that a dataset needs. None is torch's own."""
    return dataset.collate if isinstance(dataset, Samples) else None


def loader_batches(loader: Iterable[Any], layout: BatchLayout) -> Iterator[Batch]:
    """The loader's batches. It then gives its owner just what it would have without this call."""
    return (sized(split_batch(raw, layout), loader) for raw in peek(loader))


def sized(batch: Batch, loader: Any) -> Batch:
    """The batch with its loader's batch size, which tells the axis that holds the samples."""
    return replace(batch, samples=getattr(loader, "batch_size", None))
