"""A `datasets.Dataset` that is given as `data`."""

import io
from typing import IO, Any

import torch

from trainprep._data.images import Images
from trainprep._data.samples import Samples
from trainprep._data.texts import Padding
from trainprep.core._errors import RecipeError, listing, problem

_LABELS = ("labels", "label", "targets", "target", "y")
_MODEL_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def label_of(dataset: Any) -> str | None:
    return next((name for name in _LABELS if name in dataset.features), None)


def class_names(dataset: Any) -> list[str] | None:
    """The names of a ClassLabel, for a row or for each of its tokens."""
    kind = dataset.features.get(label_of(dataset))
    names = getattr(getattr(kind, "feature", kind), "names", None)
    return list(names) if names else None


def is_unlabelled(dataset: Any) -> bool:
    """A hub's test split often has -1 for every label."""
    label = label_of(dataset)
    return hasattr(dataset.features.get(label), "names") and dataset.unique(label) == [-1]


def text_columns(dataset: Any) -> list[str]:
    """The texts to tokenize: none, if the dataset has tensors for the model instead."""
    label = label_of(dataset)
    kinds = {name: kind for name, kind in dataset.features.items() if name != label}
    texts = [name for name, kind in kinds.items() if "string" in str(getattr(kind, "dtype", ""))]
    if not texts or any(
        hasattr(kind, "feature") or hasattr(kind, "shape") for kind in kinds.values()
    ):
        return []
    if "text" in texts or len(texts) == 1:
        return ["text"] if "text" in texts else texts
    text = f"has several columns of text: {listing(texts)}."
    hint = "Pick them: `{_target_: trainprep.data.table, train: {_target_: ...}, text: [a, b]}`."
    raise RecipeError(problem("data", text, hint))


def image_column(dataset: Any) -> str | None:
    """The one column of images, in a dataset whose label is a ClassLabel."""
    found = [name for name, kind in dataset.features.items() if type(kind).__name__ == "Image"]
    has_classes = hasattr(dataset.features.get(label_of(dataset)), "names")
    return found[0] if len(found) == 1 and has_classes and not dataset.format["type"] else None


class StoredImages(Images):
    """A dataset's images, decoded as those of a folder are."""

    def __init__(self, dataset: Any, column: str) -> None:
        label = label_of(dataset)
        super().__init__([], torch.tensor(dataset.select_columns(label)[:][label]))
        undecoded = type(dataset.features[column])(decode=False)
        self.dataset = dataset.select_columns(column).cast_column(column, undecoded)
        self.classes, self.is_ordered = class_names(dataset), True

    def file(self, row: int) -> str | IO[bytes]:
        (stored,) = self.dataset[row].values()
        return io.BytesIO(stored["bytes"]) if stored["bytes"] else str(stored["path"])


class Tokenized(Samples):
    """A dataset with `input_ids`, without the columns that are not for the model."""

    def __init__(self, dataset: Any, is_causal: bool) -> None:
        super().__init__(len(dataset), None)
        self._label = None if is_causal and label_of(dataset) == "label" else label_of(dataset)
        self._kept = [n for n in dataset.features if n in _MODEL_INPUTS or n.endswith("_mask")]
        self._kept = [name for name in self._kept if name != "special_tokens_mask"]
        self.dataset = dataset.with_format("torch", [*self._kept, *filter(None, [self._label])])
        self.classes, self.is_ordered = None if is_causal else class_names(dataset), True
        self.padding = Padding(None, is_causal=is_causal)

    def sample(self, row: int) -> dict[str, Any]:
        found = self.dataset[row]
        labels = {"labels": found[self._label]} if self._label else {}
        return {name: found[name] for name in self._kept} | labels

    def collate(self, samples: list[Any]) -> dict[str, Any]:
        return self.padding(samples)
