"""Small datasets for trying recipes, and a way to pair training data with validation data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

__all__ = ["Splits", "digits", "images", "tokens"]


@dataclass(frozen=True)
class Splits:
    """Training and validation data, each a Dataset or a DataLoader."""

    train: Any
    val: Any = None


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
