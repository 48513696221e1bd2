"""How labels pass through the operators that only move values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainprep.core import tensors_in
from trainprep.stages._narrow.labels import Maps, aligned, along, compact, reshaped, varying
from trainprep.stages._narrow.step import Step

#: Gives the maps of the first output, or a list with those of each output.
Rule = Callable[[Step], Maps | list[Maps]]


def _source(step: Step) -> tuple[Maps, torch.Size]:
    found = step.find(step.args[0])
    return ((), torch.Size()) if found is None else (found.maps, found.shape)


def _view(step: Step) -> Maps:
    maps, shape = _source(step)
    if not step.output.numel():
        return ()
    return tuple(reshaped(labels, shape, step.output.shape) for labels in maps)


def _on_labels(step: Step) -> list[Maps]:
    """Run the operator itself on the labels. No rule is then needed for a fused projection."""
    maps, shape = _source(step)
    operator = getattr(torch.ops.aten, step.name)
    results: list[list[Tensor]] = [[] for _ in tensors_in(step.call.output)]
    for labels in maps:
        pieces = tensors_in(operator(labels.expand(shape), *step.args[1:], **step.kwargs))
        for result, piece in zip(results, pieces, strict=True):
            if piece.numel():
                result.append(piece := compact(piece))
                if piece.numel() < labels.numel():  # each piece must lose the same share
                    step.links.note("piece", piece)
    return [step.alive(result) for result in results]


def _pad(step: Step) -> Maps:
    """Padding around a picture has the picture's channels. Only new channels have no label."""

    def padded(labels: Tensor) -> Tensor:
        sides = [n if labels.shape[-1 - at // 2] > 1 else 0 for at, n in enumerate(step.args[1])]
        return torch.constant_pad_nd(labels, sides)

    return tuple(map(padded, step.maps(step.args[0])))


def _turn(step: Step) -> Maps:
    operator = getattr(torch.ops.aten, step.name)
    return tuple(operator(labels, *step.args[1:]) for labels in _source(step)[0])


def _expand(step: Step) -> Maps:
    return tuple(aligned(labels, step.output.ndim) for labels in _source(step)[0])


def _as_strided(step: Step) -> Maps:
    maps, shape = _source(step)
    if shape == step.output.shape:  # a pooling sets the memory format so
        return maps
    step.pin(maps)
    return ()


def _cat(step: Step) -> Maps:
    ndim = step.output.ndim
    dim = step.argument(1, "dim", 0) % ndim
    parts = [part for part in step.args[0] if part.ndim == ndim and part.shape[dim]]
    found = [step.outermost(step.maps(part), dim) for part in parts]
    across = step.merged((labels for _, rest in found for labels in rest), ndim)
    rows = [row for row, _ in found if row is not None]
    if not rows:
        return across
    shape = list(torch.broadcast_shapes(*(row.narrow(dim, 0, 1).shape for row in rows)))
    pieces = []
    for part, (row, _) in zip(parts, found, strict=True):
        shape[dim] = part.shape[dim]
        if row is not None and list(row.shape) != shape:
            step.pin([row], "which shares them among heads", expected=True)
            row = None
        pieces.append(rows[0].new_zeros(shape) if row is None else row)
    return step.merged((*across, torch.cat(pieces, dim)), ndim)


def _stack(step: Step) -> Maps:
    ndim = step.output.ndim
    maps = step.merged((labels for part in step.args[0] for labels in step.maps(part)), ndim - 1)
    return tuple(labels.unsqueeze(step.argument(1, "dim", 0) % ndim) for labels in maps)


def _indexed_dims(indices: Any) -> list[int]:
    dims: list[int] = []
    at = 0
    for index in indices:
        count = index.ndim if index is not None and index.dtype == torch.bool else 1
        dims += [] if index is None else range(at, at + count)
        at += count
    return dims


def _index(step: Step) -> Maps:
    """Indices are numbers that narrowing would not update, so only other dimensions can shrink."""
    indices = step.args[1]
    maps = step.without(step.maps(step.args[0]), _indexed_dims(indices))

    def first(index: Tensor) -> Tensor:
        is_mask = index.dtype == torch.bool
        return torch.full([1] * index.ndim, is_mask, dtype=index.dtype, device="cpu")

    firsts = [None if index is None else first(index) for index in indices]
    return tuple(torch.ops.aten.index(labels, firsts) for labels in maps)


def picks_matrices(step: Step) -> bool:
    """Whether it takes each token's expert out of a stack, which leaves them weights."""
    if step.name not in ("index", "index_select") or not step.is_weight(stack := step.args[0]):
        return False
    return bool(stack.ndim == 3 and step.output.shape[-2:] == stack.shape[1:])


def _pick(step: Step) -> Maps:
    return step.without(step.maps(step.args[0]), [step.args[1]])


def _put(step: Step) -> Maps:
    target, indices, values = step.args[:3]
    dims = _indexed_dims(indices)
    trailing = target.ndim - 1 - dims[-1]
    written = step.without(step.maps(values), range(max(values.ndim - trailing, 0)))
    written = tuple(labels.reshape(labels.shape[-trailing:]) for labels in written)
    return step.merged((*step.without(step.maps(target), dims), *written), target.ndim)


def _scatter(step: Step) -> Maps:
    target, dim = step.args[:2]
    maps = (*step.maps(target), *step.maps(step.argument(3, "src")))
    return step.merged(step.without(maps, [dim]), target.ndim)


def _masked_scatter(step: Step) -> Maps:
    target, _, source = step.args
    rows = step.without(step.maps(source), range(source.ndim - 1))
    if source.shape[-1] != target.shape[-1]:
        step.pin(rows)
        rows = ()
    return step.merged((*step.maps(target), *(row.flatten() for row in rows)), target.ndim)


def _last_dimension(step: Step) -> Maps:
    source = step.args[0]
    maps = step.without(step.maps(source), range(source.ndim - 1))
    return tuple(along(labels, -1, step.output.ndim) for labels in maps)


def _patches(step: Step) -> Maps:
    source = step.args[0]
    maps = step.without(step.maps(source), [d for d in range(source.ndim) if d != source.ndim - 3])
    each = step.output.shape[-2] // source.shape[-3]
    return tuple(along(m.flatten().repeat_interleave(each), -2, step.output.ndim) for m in maps)


def _regions(step: Step) -> Maps:
    return step.without(step.maps(step.args[0]), [0, 2, 3])


def written_through(step: Step, view: Tensor, base: Tensor, maps: Maps) -> Maps:
    """The maps of `base`, after a view of it got `maps` in place."""
    places = {place: dim for dim, place in enumerate(zip(base.shape, base.stride(), strict=True))}
    moved = []
    for labels in maps:
        whole = [places.get(place) for place in zip(view.shape, view.stride(), strict=True)]
        labels = step.links.fold(labels, [dim for dim, place in enumerate(whole) if place is None])
        dims = [place for dim in varying(labels) if (place := whole[dim]) is not None]
        if dims and dims == sorted(dims):
            moved.append(labels.reshape([n if d in dims else 1 for d, n in enumerate(base.shape)]))
        elif not step.maps(base):
            step.pin([labels], "which writes them into a part of another tensor")
    return step.merged((*step.maps(base), *moved), base.ndim)


_MOVES = "select slice split split_with_sizes unsafe_split unsafe_split_with_sizes unbind roll flip"
_MOVES += " repeat unfold diagonal pixel_shuffle pixel_unshuffle channel_shuffle"
_SCATTERS = "index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce"

RULES: dict[str, Rule] = {
    **dict.fromkeys(("view", "unsafe_view", "reshape_alias", "squeeze", "unsqueeze"), _view),
    **dict.fromkeys(("t", "transpose", "permute"), _turn),
    **dict.fromkeys(_MOVES.split(), _on_labels),
    **dict.fromkeys(_SCATTERS.split(), _scatter),
    **dict.fromkeys(("index", "unsafe_index"), _index),
    **dict.fromkeys(("index_put", "index_put_impl"), _put),
    **dict.fromkeys(("index_select", "gather"), _pick),
    **dict.fromkeys(("roi_align", "roi_pool"), _regions),
    "expand": _expand,
    "constant_pad_nd": _pad,
    "as_strided": _as_strided,
    "cat": _cat,
    "stack": _stack,
    "masked_scatter": _masked_scatter,
    "pack_padded_sequence": _last_dimension,
    "im2col": _patches,
}
