"""Texts, tokenized once and padded a batch at a time."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from trainprep._data.samples import Samples, TargetApart
from trainprep.core._errors import RecipeError, TrainprepError, problem

#: The label that no loss counts.
IGNORED = -100
_CHUNK = 1024


@dataclass(frozen=True)
class Padding:
    """Stacks tokenized samples of different lengths."""

    pad_id: int | None
    side: str = "right"
    #: Whether the tokens are their own labels, where the samples have none.
    is_causal: bool = False
    #: The keys to leave out, as the model does not take them.
    without: Collection[str] = ()

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        columns = {key: [torch.as_tensor(each[key]) for each in samples] for key in samples[0]}
        ids = columns["input_ids"]
        if self.pad_id is None and len(set(map(len, ids))) > 1:
            text = "has rows of different lengths, and the model has no pad_token_id."
            raise RecipeError(problem("data", text, "Add `processor: {}`, which sets one."))
        columns.setdefault("attention_mask", [torch.ones_like(each) for each in ids])
        batch = {key: self._stacked(key, values) for key, values in columns.items()}
        if self.is_causal and "labels" not in batch:
            # By the mask, not by the id: the pad token is often the end-of-text token too.
            real = batch["attention_mask"].bool()
            batch["labels"] = batch["input_ids"].masked_fill(~real, IGNORED)
        batch = {key: value for key, value in batch.items() if key not in self.without}
        has_token_labels = "labels" in batch and batch["labels"].ndim > 1
        return batch if has_token_labels and self.is_causal else TargetApart(batch)

    def _stacked(self, key: str, values: list[Tensor]) -> Tensor:
        if not values[0].ndim:
            stacked: Tensor = default_collate(values)
            return stacked
        fill = {"input_ids": self.pad_id or 0, "labels": IGNORED}.get(key, 0)
        return pad_sequence(values, True, fill, "right" if self.is_causal else self.side)


class Encoded:
    """The texts of a source and, once there is a tokenizer, their tokens end to end."""

    def __init__(self, columns: list[list[str]], max_length: int | None, eos: bool) -> None:
        self.columns, self.max_length, self.eos = columns, max_length, eos
        self.tokens: dict[str, Tensor] = {}
        self.starts = torch.zeros(1, dtype=torch.int64)
        self.truncated = torch.zeros(0, dtype=torch.bool)

    def encode(self, tokenizer: Any, limit: int | None) -> None:
        self.max_length = limit = self.max_length or limit
        if self.eos and tokenizer.eos_token is None:
            raise RecipeError(problem("data.eos", "is set, but the tokenizer has no eos_token."))
        pieces: dict[str, list[Any]] = {}
        lengths, truncated = [0], []
        for start in range(0, len(self.columns[0]), _CHUNK):
            chunk = [column[start : start + _CHUNK] for column in self.columns]
            if self.eos:
                chunk[-1] = [text + tokenizer.eos_token for text in chunk[-1]]
            encoded = _tokenized(tokenizer, chunk, limit)
            sizes = [len(ids) for ids in encoded["input_ids"]]
            lengths += sizes
            truncated += [start + at for at in _truncated(tokenizer, chunk, sizes, limit)]
            for key, rows in encoded.items():
                flat = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
                pieces.setdefault(key, []).append(flat)
        _tokenized(tokenizer, [["a"]], None)  # or the tokenizer would be saved with our limit
        self.tokens = {key: torch.from_numpy(np.concatenate(part)) for key, part in pieces.items()}
        self.starts = torch.tensor(lengths).cumsum(0)
        self.truncated = torch.zeros(len(lengths) - 1, dtype=torch.bool)
        self.truncated[truncated] = True
        self.columns = []


def _tokenized(tokenizer: Any, columns: list[list[str]], limit: int | None) -> Any:
    truncation = {"truncation": limit is not None, "max_length": limit}
    return tokenizer(*columns, **truncation, padding=False, return_attention_mask=False)


def _truncated(
    tokenizer: Any, columns: list[list[str]], sizes: list[int], limit: int | None
) -> list[int]:
    """The rows that fill the limit, and would take a further token."""
    full = [at for at, size in enumerate(sizes) if size == limit]
    if limit is None or not full:
        return []
    longer = _tokenized(tokenizer, [[column[at] for at in full] for column in columns], limit + 1)
    return [at for at, ids in zip(full, longer["input_ids"], strict=True) if len(ids) > limit]


class Texts(Samples):
    """A text or a pair of them in each row. Without labels they are for a language model."""

    def __init__(self, source: Encoded, labels: Tensor | None) -> None:
        super().__init__(len(source.columns[0]), labels)
        self.source = source
        self.padding: Padding | None = None

    def use(self, tokenizer: Any, limit: int | None, without: Collection[str] = ()) -> None:
        if not self.source.tokens:
            self.source.encode(tokenizer, limit)
        is_causal = self.labels is None
        self.padding = Padding(tokenizer.pad_token_id, tokenizer.padding_side, is_causal, without)

    @property
    def truncated(self) -> int:
        return int(self.source.truncated[self.rows].sum())

    def sample(self, row: int) -> dict[str, Tensor]:
        if self.padding is None:
            hint = "Outside a recipe, pass `tokenizer=` to trainprep.data.table."
            raise TrainprepError(problem("data", "has no tokenizer yet.", hint))
        start, end = self.source.starts[row : row + 2].tolist()
        sample = {key: flat[start:end].long() for key, flat in self.source.tokens.items()}
        return sample if self.labels is None else sample | {"labels": self.labels[row]}

    def collate(self, samples: list[Any]) -> dict[str, Any]:
        assert self.padding is not None
        return self.padding(samples)
