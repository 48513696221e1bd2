"""Taking the padding out of a batch, so that a measure over it is that of its real tokens.

Rows are cut, not masked: inside a model, tokens are transposed, flattened and sorted by expert, and
no mask could follow them there.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainprep.core._values import map_tensors

_DECODER = re.compile(r"decoder_|tgt")
_TARGETS = ("labels", "label", "targets", "target", "y")
_IGNORED = -100
#: By side (whether it is the decoder's), whether each position of each row is real.
_Masks = dict[bool, Tensor]


def without_padding(named: dict[str, Any], has_decoder: bool) -> Iterator[dict[str, Any]]:
    """A forward's arguments and its `target`, in parts whose rows have the same real positions."""
    has_decoder = has_decoder or any(map(_DECODER.match, named))
    masks = _masks(named, has_decoder)
    if all(mask.all() for mask in masks.values()) or len(set(map(len, masks.values()))) > 1:
        yield named
        return
    alike: dict[object, list[int]] = defaultdict(list)
    for row, real in enumerate(zip(*(mask.tolist() for mask in masks.values()), strict=True)):
        if all(map(any, real)):
            alike[tuple(map(tuple, real))].append(row)
    for rows in alike.values():
        part = {}
        for name, value in named.items():
            side = bool(_DECODER.match(name)) or (has_decoder and name in _TARGETS)
            part[name] = map_tensors(partial(_cut, masks, side, rows, name), value)
        yield part


def _masks(named: dict[str, Any], has_decoder: bool) -> _Masks:
    masks: _Masks = {}
    for name, value in named.items():
        if not isinstance(value, Tensor) or value.ndim != 2:
            continue
        if name.endswith("attention_mask") and value.ge(0).all():
            masks.setdefault(bool(_DECODER.match(name)), value.cpu() != 0)
        elif name.endswith("key_padding_mask"):  # torch's is true, or -inf, at the padding
            masks.setdefault(bool(_DECODER.match(name)), value.cpu() == 0)
    labels = named.get("labels")
    if has_decoder and isinstance(labels, Tensor) and labels.ndim == 2:
        masks.setdefault(True, labels.cpu().ne(_IGNORED).flip(1).cumsum(1).flip(1) > 0)
    return masks


def _cut(masks: _Masks, side: bool, rows: list[int], name: str, tensor: Tensor) -> Tensor:
    count, mask = len(next(iter(masks.values()))), masks.get(side)
    picked = torch.tensor(rows, device=tensor.device)
    if mask is not None:
        real, length = mask[rows[0]].to(tensor.device), mask.shape[1]
        is_square = name.endswith("mask") and not name.endswith(("attention_mask", "padding_mask"))
        if is_square and tensor.shape == (length, length):
            return tensor[real][:, real]
        if tensor.shape[:2] == (count, length):
            return tensor[picked][:, real]
        if tensor.shape[:2] == (length, count):
            return tensor[real][:, picked]
        if tensor.shape[:2] == (1, length):
            return tensor[:, real]
        if tensor.ndim == 3 and (len(tensor), tensor.shape[2]) == (count, length):
            return tensor[picked][..., real]
    if tensor.ndim and len(tensor) == count:
        return tensor[picked]
    return tensor[:, picked] if tensor.ndim == 3 and tensor.shape[1] == count else tensor
