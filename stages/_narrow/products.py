"""How labels pass through matrix products, convolutions, look-ups and attention."""

from typing import NamedTuple

from torch import Tensor

from trainprep.core._layers.products import PRODUCTS
from trainprep.stages._narrow.labels import Maps, aligned, along, varying
from trainprep.stages._narrow.moves import Rule
from trainprep.stages._narrow.step import Step, differs_along


class Reading(NamedTuple):
    """A weight sums over the channels of a signal."""

    #: Which of the operator's arguments the signal is, and the dimension of its channels.
    position: int
    dim: int
    #: The labels of the weight's columns, as a row. None if they cannot shrink.
    columns: Tensor | None


def is_attention(name: str) -> bool:
    """Each device has kernels of its own."""
    return name.startswith("scaled_dot_product")


def reading_of(step: Step) -> Reading | None:
    if step.name == "convolution":
        if step.args[8] > 1:
            return Reading(0, 1, None)
        return Reading(0, 1, _row(step, step.maps(step.args[1]), 0 if step.args[6] else 1))
    if step.name not in PRODUCTS:
        return None
    left = PRODUCTS[step.name]
    if min(step.args[left].ndim, step.args[left + 1].ndim) < 2:
        return None
    if step.is_weight(step.args[left + 1]):
        return Reading(left, -1, _row(step, step.maps(step.args[left + 1]), -2))
    if step.is_weight(step.args[left]):
        return Reading(left + 1, -2, _row(step, step.maps(step.args[left]), -1))
    return None


def _per_channel(step: Step, signal: Tensor) -> Maps:
    """A convolution mixes positions, so their labels go together, as after a pixel shuffle."""
    maps = step.maps(signal)
    return step.folded(maps, range(2, signal.ndim)) if step.name == "convolution" else maps


def _row(step: Step, maps: Maps, dim: int) -> Tensor | None:
    """The labels along `dim`, if they are the same all over the tensor."""
    labels, _ = step.outermost(maps, dim)
    return labels.flatten() if labels is not None and len(varying(labels)) == 1 else None


def _read(step: Step, reading: Reading) -> None:
    """Join a weight's columns to the channels that they take."""
    signal, columns = step.args[reading.position], reading.columns
    channels, _ = step.outermost(_per_channel(step, signal), reading.dim)
    fixed = "with an input or a constant of their size"
    if channels is not None and columns is not None and len(varying(channels)) == 1:
        step.links.join(columns, channels.flatten())
        step.links.note("read", columns)
        if not step.links.closed:
            step.pin([columns[channels.flatten() == 0]], fixed, expected=True)
        return
    if channels is not None:
        step.folded([channels], [reading.dim])
    if columns is not None and (channels is not None or differs_along(signal, reading.dim)):
        step.pin([columns], fixed, expected=True)


def _make(step: Step, labels: Tensor | None) -> None:
    if labels is not None and not step.links.closed:
        step.links.made.append((labels, step.layer))


def _product(step: Step) -> Maps:
    at, ndim = PRODUCTS[step.name], step.output.ndim
    left, right = step.args[at : at + 2]
    if min(left.ndim, right.ndim) < 2 or left.ndim > ndim or step.name == "addbmm":
        step.pin(labels for tensor in step.tensors for labels in step.maps(tensor))
        return ()
    maps = [step.maps(left), step.maps(right)]
    if right.ndim > ndim:  # stacked experts, of which each row of the signal meets one
        maps[1] = tuple(labels[0] for labels in step.without(maps[1], [0]))
        for labels in maps[1]:
            step.links.note("aligned", labels)
    reading = reading_of(step)
    if reading is not None:
        _read(step, reading)
        signal = reading.position - at
        _make(step, step.outermost(maps[1 - signal], reading.dim)[0])
    for side, summed in enumerate((-1, -2)):
        if reading is not None and reading.columns is not None:
            maps[side] = tuple(m for m in maps[side] if m.numel() > m.shape[summed])
        maps[side] = step.folded(maps[side], [summed])
    if reading is None and ndim > 2:
        for labels in (*maps[0], *maps[1]):
            if labels.shape[0] > 1:
                _note_heads(step, labels, step.output.shape[-1])
    added = step.maps(step.args[0]) if at else ()
    return step.merged((*maps[0], *maps[1], *added), ndim)


def _note_heads(step: Step, labels: Tensor, width: int) -> None:
    step.links.note("head", labels)
    if width > 1 and not step.links.closed:
        step.links.head_widths.append((labels, width))


def _convolution(step: Step) -> Maps:
    signal, kernel, bias = step.args[:3]
    ndim, transposed, groups = signal.ndim, step.args[6], step.args[8]
    batch = step.outermost(_per_channel(step, signal), 1)[1]
    step.without(step.maps(kernel), range(2, ndim))
    if groups == 1:
        reading = reading_of(step)
        assert reading is not None
        _read(step, reading)
        rows = _row(step, step.maps(kernel), int(transposed))
    else:
        rows = _whole_groups(step, groups)
    _make(step, None if groups > 1 and not step.is_weight(kernel) else rows)
    outputs = [*([] if rows is None else [rows]), *step.maps(bias)]
    return step.merged((*batch, *(along(labels, 1, ndim) for labels in outputs)), ndim)


def _whole_groups(step: Step, groups: int) -> Tensor | None:
    """A grouped convolution loses whole groups, and a depthwise one single channels."""
    signal, kernel = step.args[:2]
    step.without(step.maps(kernel), [1])
    channels, rows = _row(step, _per_channel(step, signal), 1), _row(step, step.maps(kernel), 0)
    if channels is None:
        maps = (*step.maps(signal), *step.maps(kernel))
        step.pin(maps, "with an input or a constant of their size", expected=True)
        return None
    top = step.links.fold(channels.view(groups, -1), [1])
    if rows is not None:
        step.links.join(top, rows.view(groups, -1))
        step.pin([rows.view(groups, -1)[top[:, 0] == 0]], "with an input", expected=True)
        top = rows.view(groups, -1)[:, :1]
    return top.flatten().repeat_interleave(step.output.shape[1] // groups)


def _embedding(step: Step) -> Maps:
    table = step.args[0]
    maps = step.without(step.maps(table), [0])
    for labels in maps if step.is_weight(table) else ():
        _make(step, labels)
    return tuple(along(labels, -1, step.output.ndim) for labels in maps)


def attention(step: Step) -> Maps:
    ndim, heads = step.output.ndim, step.output.shape[-3]
    maps = []
    for tensor in step.tensors:
        for labels in step.maps(tensor):
            if any(tensor is operand for operand in step.args[:3]):
                _note_heads(step, labels, step.args[2].shape[-1])
            labels = step.links.fold(aligned(labels, ndim), [-2, -1])
            if 1 < labels.shape[-3] < heads:  # several query heads share a key head
                labels = labels.repeat_interleave(heads // labels.shape[-3], -3)
            maps.append(labels)
    return step.merged(step.alive(maps), ndim)


def _neighbours(step: Step) -> Maps:
    """A graph's sparse matrix mixes the rows, and leaves the channels as they are."""
    return step.folded(step.maps(step.args[2]), [0])


def _matrices(step: Step) -> Maps:
    maps = (labels for tensor in step.tensors for labels in step.maps(tensor))
    return step.merged(step.folded(maps, [-2, -1]), step.output.ndim)


RULES: dict[str, Rule] = {
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("linalg_solve_triangular", "linalg_inv_ex"), _matrices),
    "sparse_addmm": _neighbours,
    "convolution": _convolution,
    "embedding": _embedding,
    "embedding_bag": _embedding,
    "embedding_bag_forward_only": _embedding,
}
