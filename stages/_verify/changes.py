"""Changes to a batch that must leave one part of the output as it was."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from trainprep._compat.torch import has_values
from trainprep.core._batch import Batch
from trainprep.stages._verify.survey import Survey


@dataclass(frozen=True)
class Change:
    #: The input's place among the batch's tensors, and what is written to a copy of it.
    at: int
    write: Callable[[Tensor], object]
    #: The part of the prediction that must stay.
    kept: Callable[[Tensor], Tensor]
    #: In a layer's output, that part lies at `indices` of an axis of `size`.
    size: int
    indices: list[int]

    def applied(self, batch: Batch) -> Batch:
        copy = batch.to()
        self.write(copy.tensors()[self.at])
        return copy


@dataclass(frozen=True)
class Sequence:
    """Tokens of which each is trained to predict the next, and where to look among them."""

    at: int
    time_axis: int
    row: int
    #: The first that is scored, and the last before the change.
    positions: list[int]
    #: Whether a loss or a target showed that. If not, only the model's name says so.
    is_certain: bool


def inputs_of(batch: Batch) -> dict[int, Tensor]:
    """The dense tensors but for scalars, by their place."""
    return {
        at: each
        for at, each in enumerate(batch.tensors())
        if has_values(each) and not each.is_nested and each.layout == torch.strided and each.ndim
    }


def main_input(batch: Batch) -> int | None:
    """The largest input that is no mask and no target."""
    named = [v for k, v in batch.kwargs.items() if any(w in k for w in ("mask", "label", "target"))]
    inputs = {
        at: each.numel()
        for at, each in inputs_of(batch).items()
        if each.dtype != torch.bool and not any(each is other for other in named)
    }
    return max(inputs, key=inputs.__getitem__, default=None)


def other_samples(at: int, size: int, row: int, axis: int = 0, output_axis: int = 0) -> Change:
    """Make every sample a copy of one, which is valid input wherever that one is."""

    def write(tensor: Tensor) -> None:
        tensor.copy_(tensor.narrow(axis, row, 1).clone())

    return Change(at, write, lambda output: output.select(output_axis, row), size, [row])


def later_tokens(survey: Survey, sequence: Sequence) -> Change:
    """Replace each later token with another of its row."""
    ids, row, positions = survey.batch.tensors()[sequence.at], sequence.row, sequence.positions
    tokens = ids.movedim(sequence.time_axis, 1)[row]
    seen = tokens.unique()
    one, other = seen[(len(seen) - 1) // 2 :][:2]  # special tokens have the ids at either end

    def write(tensor: Tensor) -> None:
        later = tensor.movedim(sequence.time_axis, 1)[row, positions[-1] + 1 :]
        later.copy_(torch.where(later == one, other, one))

    def kept(output: Tensor) -> Tensor:
        if (per_token := _per_token(output, ids)) is None:
            return output
        return per_token.movedim(sequence.time_axis, 1)[row, positions]

    return Change(sequence.at, write, kept, len(tokens), positions)


def _per_token(output: Tensor, ids: Tensor) -> Tensor | None:
    """The output with the axes of `ids` first."""
    if output.ndim == 3 and output.shape[:2] != ids.shape:
        output = output.movedim(1, 2)
    elif output.ndim == 2 and len(output) == ids.numel():
        output = output.unflatten(0, ids.shape)
    return output if output.ndim > 2 and output.shape[:2] == ids.shape else None


def next_token_sequence(survey: Survey) -> Sequence | None:
    """Where the model learns to predict its own input, as the labels of its loss show."""
    batch, candidates = survey.batch, per_token_inputs(survey)
    targets = [each for each in (*survey.losses.labels, batch.target) if isinstance(each, Tensor)]
    for at, ids in reversed(candidates):  # a decoder's input follows its encoder's
        for axis, scored in ((a, _scored(ids, t, a)) for t in targets for a in (1, 0)):
            if scored is not None:
                return _chosen(batch, at, axis, scored, is_certain=True)
    model = type(survey.tree.root.value).__name__
    if candidates and model.endswith("CausalLM") and not survey.losses.labels:
        at, ids = candidates[0]
        return _chosen(batch, at, 1, torch.ones_like(ids[:, 1:], dtype=torch.bool), False)
    return None


def per_token_inputs(survey: Survey) -> list[tuple[int, Tensor]]:
    """The inputs of tokens, each of which has an output of its own."""
    if (output := survey.prediction) is None:
        return []
    return [(at, ids) for at, ids in _token_inputs(survey) if _per_token(output, ids) is not None]


def _token_inputs(survey: Survey) -> Iterator[tuple[int, Tensor]]:
    """An encoder reads all of its input on purpose."""
    kwargs, config = survey.batch.kwargs, vars(survey.tree.root.value).get("config")
    has_encoder = "decoder_input_ids" in kwargs or getattr(config, "is_encoder_decoder", False)
    others = [v for k, v in kwargs.items() if "mask" in k or "label" in k or "target" in k]
    for at, ids in inputs_of(survey.batch).items():
        if ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32):
            continue
        is_read_ahead = has_encoder and ids is not kwargs.get("decoder_input_ids")
        if not is_read_ahead and not any(ids is other for other in others):
            yield at, ids


def _scored(ids: Tensor, target: Tensor, axis: int) -> Tensor | None:
    """By row and position, where `target` is the next token. None if it is something else."""
    length, rows = ids.shape[axis], ids.shape[1 - axis]
    if length < 3 or target.numel() not in (length * rows, (length - 1) * rows):
        return None
    labels = target.reshape((rows, -1) if axis else (-1, rows)).movedim(axis, 1)[:, : length - 1]
    tokens, scored = ids.movedim(axis, 1), labels >= 0
    is_next, is_same = (labels.to(ids.device) == part for part in (tokens[:, 1:], tokens[:, :-1]))
    return scored if (is_next | ~scored).all() and (scored & ~is_same).sum() > 1 else None


def _chosen(batch: Batch, at: int, axis: int, scored: Tensor, is_certain: bool) -> Sequence | None:
    """A place amid real tokens. Padding may attend to anything, and repeats itself."""
    ids = batch.tensors()[at]
    tokens = ids.movedim(axis, 1)
    usable = scored & (tokens[:, 1:] != tokens[:, :-1])
    mask = batch.kwargs.get("decoder_attention_mask", batch.kwargs.get("attention_mask"))
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        usable &= mask.movedim(axis, 1)[:, :-1] != 0
    counts = F.pad(usable.sum(1)[1:], (1, 0)).tolist()  # a first sample has none before it to read
    row = max(range(len(counts)), key=counts.__getitem__)
    if not (positions := usable[row].nonzero().flatten().tolist()):
        return None
    # The last token of a block would hide a leak that stays within blocks.
    inner = [each for each in positions if each % 2 == 0] or positions
    return Sequence(at, axis, row, [positions[0], inner[len(inner) // 2]], is_certain)
