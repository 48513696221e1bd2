"""What the datasets made from users' files share: labels, class names and the validation split."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from trainprep.core._errors import RecipeError, listing, problem

VAL_FRACTION = 0.1


class TargetApart(dict[str, Any]):
    """A batch whose `labels` are for the task alone, so that forward need not take them."""


@dataclass
class Notes:
    """What the run says of its data and its processor."""

    summary: list[str] = field(default_factory=list)
    #: Each message by the name of its check.
    warnings: dict[str, str] = field(default_factory=dict)
    #: Keys for the manifest's `data`.
    record: dict[str, Any] = field(default_factory=dict)


class Samples(Dataset[Any]):
    """Some rows of a source. A validation split shares the source with the training one."""

    def __init__(self, count: int, labels: Tensor | None) -> None:
        #: The source's rows that belong to this split.
        self.rows = torch.arange(count)
        #: A class index or a number for each of the source's rows.
        self.labels = labels
        #: The name of each class index. None where the labels are numbers.
        self.classes: list[str] | None = None
        #: Whether the order of `classes` is the user's, which nothing may change.
        self.is_ordered = False
        self.notes = Notes()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.sample(int(self.rows[index]))

    def sample(self, row: int) -> Any:
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> Any:
        """The `collate_fn` for a DataLoader."""
        return default_collate(samples)

    def renumber(self, classes: Sequence[str]) -> None:
        """Number the classes as in `classes`, which has them all."""
        assert self.classes is not None and self.labels is not None
        self.labels = indices(self.classes, classes)[self.labels]
        self.classes = list(classes)

    def taking(self, positions: Tensor) -> Self:
        part = copy.copy(self)
        part.rows, part.notes = self.rows[positions], Notes()
        return part


class Features(Samples):
    """Pairs of a vector of numbers and its label."""

    def __init__(self, values: Tensor, labels: Tensor) -> None:
        super().__init__(len(values), labels)
        self.values = values

    def sample(self, row: int) -> tuple[Tensor, Tensor]:
        assert self.labels is not None
        return self.values[row], self.labels[row]


def indices(names: Iterable[str], classes: Sequence[str]) -> Tensor:
    index = {name: at for at, name in enumerate(classes)}
    return torch.tensor([index[name] for name in names], dtype=torch.int64)


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by their value, so that the label 10 is class 10. Other names as Python sorts."""
    names = sorted(set(names))
    try:
        return sorted(names, key=float)
    except ValueError:
        return names


def listed_classes(classes: Any) -> list[str]:
    """The option `classes`, checked."""
    names = [str(name) for name in classes] if isinstance(classes, (list, tuple)) else []
    if len(names) < 2 or len(set(names)) < len(names):
        text = f"should list two or more names, each once, got {classes!r:.80}."
        raise RecipeError(problem("data.classes", text))
    return names


def check_split(fraction: Any, seed: Any) -> None:
    if not isinstance(seed, int):
        raise RecipeError(problem("data.seed", f"should be a whole number, got {seed!r}."))
    if not isinstance(fraction, (int, float)) or not 0 <= fraction < 1:
        text = f"must be at least 0 and below 1, got {fraction!r}."
        raise RecipeError(problem("data.val_fraction", text))


def completed(parts: dict[str, Samples], fraction: float, seed: int) -> dict[str, Samples]:
    """The splits, with one for validation cut from `train` if there is none."""
    whole = parts["train"]
    if "val" not in parts and fraction:
        held = _held_out(whole, fraction, seed)
        if held.any():
            parts = {**parts, "train": whole.taking(~held), "val": whole.taking(held)}
            parts["train"].notes = whole.notes
        else:
            text = f"val_fraction={fraction} leaves no row for validation, so there is none."
            whole.notes.warnings["no_validation"] = text
    if whole.classes is not None and whole.labels is not None:
        counts = whole.labels.bincount(minlength=len(whole.classes)).tolist()
        if unseen := [repr(name) for name, n in zip(whole.classes, counts, strict=True) if not n]:
            text = f"the training data has no sample of the class {listing(unseen)}."
            whole.notes.warnings["unseen_class"] = text
    return parts


def _held_out(samples: Samples, fraction: float, seed: int) -> Tensor:
    """A mask with the same share of each class, which leaves every class a sample to train on."""
    count = len(samples)
    has_classes = samples.classes is not None and samples.labels is not None
    groups: Any = samples.labels if has_classes else torch.zeros(count, dtype=torch.int64)
    sizes = groups.bincount()
    exact = sizes.double() * fraction
    quota = (exact + 1e-9).floor().long()
    # The rows that rounding down leaves over go to the classes that lost the most by it.
    loss = (exact - quota).masked_fill(quota + 1 >= sizes, -1)
    first = loss.argsort(descending=True, stable=True)[: round(count * fraction) - int(quota.sum())]
    quota[first[loss[first] > 0]] += 1
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    order = order[groups[order].argsort(stable=True)]
    rank = torch.arange(count) - (sizes.cumsum(0) - sizes)[groups[order]]
    held = torch.zeros(count, dtype=torch.bool)
    held[order] = rank < quota[groups[order]]
    return held
