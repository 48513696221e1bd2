"""Datasets from your own tables and image folders, and small ones for trying recipes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from trainprep._data.images import read_folders
from trainprep._data.reading import Dialect
from trainprep._data.samples import VAL_FRACTION, check_split, completed
from trainprep._data.tables import Columns, names_in, read_tables
from trainprep._data.texts import Texts
from trainprep._data.tokenizers import give_pad_token, length_limit
from trainprep.core._errors import RecipeError, problem

__all__ = ["Splits", "digits", "image_folder", "images", "table", "tokens"]


@dataclass(frozen=True)
class Splits:
    """Training, validation and test data, each a Dataset or a DataLoader."""

    train: Any
    val: Any = None
    test: Any = None

    @property
    def classes(self) -> list[str] | None:
        """The name of each class index, where the training data has names."""
        names = getattr(self.train, "classes", None)
        return [str(name) for name in names] if isinstance(names, (list, tuple)) else None


def table(
    train: Any,
    val: Any = None,
    test: Any = None,
    *,
    text: str | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    task: str | None = None,
    classes: Sequence[Any] | None = None,
    val_fraction: float = VAL_FRACTION,
    seed: int = 0,
    max_length: int | None = None,
    eos: bool = False,
    tokenizer: Any = None,
    delimiter: str | None = None,
    quote: str | None = None,
    encoding: str | None = None,
    decimal: str = ".",
) -> Splits:
    """Rows of CSV, TSV, JSON Lines or Parquet files, or of `datasets.Dataset`s.

    Args:
        text: a column of text, or a pair of them. By default `text`, if there is one.
        features: columns of numbers. Without a text, all but the label by default.
        label: the column to predict, `label` by default. A regression may have several.
        task: `classification`, `regression` or `causal_lm`. A run passes the recipe's.
        classes: the names of the classes, in the order of their indices.
        val_fraction: the share of `train` to validate on, where there is no `val`.
        seed: decides which rows those are.
        max_length: the most tokens of a row. By default, as many as the model takes.
        eos: whether each text ends in the tokenizer's end-of-text token.
        tokenizer: for use outside a recipe. Batch with `collate_fn=splits.train.collate`.
    """
    check_split(val_fraction, seed)
    columns = Columns(
        names_in(text), names_in(features), names_in(label), task, classes, max_length, eos
    )
    sources = {"train": train, **_given(val=val, test=test)}
    delimiter = "\t" if delimiter == "\\t" else delimiter  # as YAML reads it without double quotes
    parts = read_tables(sources, columns, Dialect(delimiter, quote, encoding, decimal))
    parts = completed(parts, val_fraction, seed)
    for part in parts.values():
        if tokenizer is not None and isinstance(part, Texts):
            give_pad_token(tokenizer)
            part.use(tokenizer, length_limit(tokenizer, None))
    return Splits(**parts)


def image_folder(
    root: Any,
    val: Any = None,
    test: Any = None,
    *,
    classes: Sequence[Any] | None = None,
    val_fraction: float = VAL_FRACTION,
    seed: int = 0,
    size: int | None = None,
    channels: int | None = None,
    transform: Callable[[Any], Any] | None = None,
    check: bool = True,
) -> Splits:
    """Images in a folder for each class: `root/CLASS/`, or `root/train/CLASS/` beside other splits.

    Args:
        val, test: folders of classes that lie elsewhere.
        classes: the names of the classes, in the order of their indices.
        val_fraction: the share of the images to validate on, where no folder is for that.
        seed: decides which images those are.
        size: the height and width for the model, in place of its own.
        channels: 1 for grey or 3 for colour. By default, what the built model takes.
        transform: from a PIL image to a tensor, in place of the model's own.
        check: whether to decode every image first, so that a broken one is found before training.
    """
    check_split(val_fraction, seed)
    if size is not None and (type(size) is not int or size < 1 or transform is not None):
        text = f"should be a number of pixels, and is of no use beside `transform`; got {size!r}."
        raise RecipeError(problem("data.size", text))
    if transform is not None and not callable(transform):
        text = f"should be a transform, or a `_target_` that gives one; got {transform!r:.60}."
        raise RecipeError(problem("data.transform", text))
    if channels not in (None, 1, 3):
        raise RecipeError(problem("data.channels", f"should be 1 or 3, got {channels!r}."))
    parts = read_folders(root, _given(val=val, test=test), classes, check)
    for part in parts.values():
        part.size, part.transform = size, transform
        part.mode = {1: "L", 3: "RGB"}.get(channels or 0)
    return Splits(**completed(dict(parts), val_fraction, seed))


def _given(**sources: Any) -> dict[str, Any]:
    return {split: source for split, source in sources.items() if source is not None}


def digits(flat: bool = True, val_fraction: float = 0.2) -> Splits:
    """1,797 handwritten digits of 8 x 8 pixels, standardised: 64 values, or 1 x 8 x 8.

    This is scikit-learn's copy of the test set of "Optical Recognition of Handwritten Digits", by
    E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
    """
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    pixels, labels = pixels[order].float(), labels[order].long()
    count = _training_count(len(labels), val_fraction)
    pixels = (pixels - pixels[:count].mean()) / pixels[:count].std()
    return _split(val_fraction, pixels if flat else pixels.view(-1, 1, 8, 8), labels)


def images(
    samples: int = 640,
    classes: int = 10,
    channels: int = 3,
    size: int = 32,
    noise: float = 0.7,
    val_fraction: float = 0.2,
    seed: int = 0,
) -> Splits:
    """Labelled images of about unit variance: each class is a coarse pattern under noise."""
    generator = torch.Generator().manual_seed(seed)
    patterns = torch.randn(classes, channels, 4, 4, generator=generator)
    patterns = torch.nn.functional.interpolate(patterns, size=size)
    labels = torch.randint(classes, (samples,), generator=generator)
    pixels = torch.randn(samples, channels, size, size, generator=generator)
    return _split(val_fraction, (patterns[labels] + noise * pixels) / (1 + noise**2) ** 0.5, labels)


def tokens(
    samples: int = 640,
    vocab_size: int = 64,
    length: int = 32,
    noise: float = 0.1,
    val_fraction: float = 0.2,
    seed: int = 0,
) -> Splits:
    """Sequences in which each token has one successor, but for a `noise` share of random ones."""
    generator = torch.Generator().manual_seed(seed)
    successor = torch.randperm(vocab_size, generator=generator)
    ids = torch.randint(vocab_size, (samples, length), generator=generator)
    follows = torch.rand(samples, length, generator=generator) >= noise
    for at in range(1, length):
        ids[:, at] = torch.where(follows[:, at], successor[ids[:, at - 1]], ids[:, at])
    return _split(val_fraction, ids)


def _training_count(samples: int, val_fraction: float) -> int:
    if not 0 <= val_fraction < 1:
        raise ValueError(f"val_fraction must be at least 0 and below 1, got {val_fraction}")
    return samples - int(samples * val_fraction)


def _split(val_fraction: float, *columns: Tensor) -> Splits:
    count = _training_count(len(columns[0]), val_fraction)
    train: Dataset[Any] = TensorDataset(*(column[:count] for column in columns))
    val = TensorDataset(*(column[count:] for column in columns))
    return Splits(train, val if len(val) else None)
