"""What an operator returns, worked out from shapes alone."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainprep._compat.torch import (
    is_accelerator_only,
    meta_kernel_lacks_values,
    without_modes,
    written_tensors,
)
from trainprep.core._random import isolated_rng

aten = torch.ops.aten

#: They read only their argument's metadata. `empty_like` is left out on purpose: dropout draws
#: its mask into one, which would be drawn in vain for a value that nobody needs.
FACTORIES = frozenset(
    {
        aten.zeros_like.default,
        aten.ones_like.default,
        aten.full_like.default,
        aten.rand_like.default,
        aten.randn_like.default,
        aten.randint_like.default,
        aten.randint_like.low_dtype,
        aten.new_zeros.default,
        aten.new_ones.default,
        aten.new_full.default,
        aten.new_empty.default,
        aten.new_empty_strided.default,
    }
)
#: In place of a `signature`: the operator is known to need no values.
HARMLESS = ()
READING = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_META = torch.device("meta")


class Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Same(NamedTuple):
    """An output that is the operator's tensor argument of this `number`, with a new `shape`."""

    number: int
    shape: Shape


def shape_of(tensor: Tensor) -> Shape:
    return Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def contiguous(size: Any, dtype: torch.dtype) -> Shape:
    stride, step = [], 1
    for length in reversed(size):
        stride.append(step)
        step *= max(length, 1)
    return Shape(tuple(size), tuple(reversed(stride)), dtype)


def operands(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """An operator's tensor arguments. Unlike `tensors_in`, this opens no symbolic size."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += operands(value, {})
    return found


def masks_of(op: Any, args: Any) -> list[Tensor]:
    """The boolean masks in `x[mask]`: the result's shape needs their values, but not x's."""
    if op is not aten.index.Tensor:
        return []
    return [index for index in args[1] if index is not None and index.dtype == torch.bool]


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return shape_of(value)
    if isinstance(value, (list, tuple)):
        return (list, tuple(map(_frozen, value)))
    if isinstance(value, torch.Generator):
        return (type(None), None)
    return (type(value), _META if isinstance(value, torch.device) else value)


def signature(args: Any, kwargs: dict[str, Any]) -> Any:
    """A call's arguments without their values: hashable, and holding no tensor."""
    return _frozen(args), tuple((name, _frozen(value)) for name, value in kwargs.items())


def _thawed(frozen: Any, device: torch.device) -> Any:
    if isinstance(frozen, Shape):
        tensor = torch.empty_strided(frozen.size, frozen.stride, dtype=frozen.dtype, device=device)
        return tensor if tensor.is_meta else tensor.zero_()
    kind, value = frozen
    return [_thawed(item, device) for item in value] if kind is list else value


def _described(output: Any, targets: dict[int, int]) -> Any:
    if isinstance(output, Tensor):
        shape = shape_of(output)
        return Same(targets[id(output)], shape) if id(output) in targets else shape
    if isinstance(output, (list, tuple)):
        items = [_described(item, targets) for item in output]
        return items if isinstance(output, list) else tuple(items)
    return output


@lru_cache(maxsize=1 << 14)  # meta kernels are in Python, and cost more than small real ones
def outcome(op: Any, call: Any) -> Any:
    """The output of `op` for a `signature`, with a Shape or a Same for each tensor.

    Raises if the operator needs values.
    """
    try:
        return _outcome_on(_META, op, call)
    except NotImplementedError:
        # Many fused kernels, such as GRUCell's on CUDA, have no meta kernel. They run on zeros.
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or not is_accelerator_only(op) or not READING.isdisjoint(op.tags):
            raise
    with without_modes(), isolated_rng():
        return _outcome_on(accelerator, op, call)


def _outcome_on(device: torch.device, op: Any, call: Any) -> Any:
    with without_modes(), torch.inference_mode(False), torch.no_grad():
        args = _thawed(call[0], device)
        kwargs = {name: _thawed(value, device) for name, value in call[1]}
        changed = set(map(id, written_tensors(op, args, kwargs)))
        numbered = enumerate(operands(args, kwargs))
        targets = {id(tensor): number for number, tensor in numbered if id(tensor) in changed}
        return _described(op(*args, **kwargs), targets)


def is_about_values(op: Any, error: Exception) -> bool:
    """Whether `outcome` failed for want of values, and not for shapes that do not fit."""
    return meta_kernel_lacks_values(error) or not READING.isdisjoint(op.tags)


def needs_no_values(op: Any, call: Any) -> bool:
    """Whether `op` runs on placeholders, given a `signature`, `HARMLESS`, or None for no."""
    if call is None or call == HARMLESS:
        return call is not None
    try:
        outcome(op, call)
    except Exception:
        return False
    return True
