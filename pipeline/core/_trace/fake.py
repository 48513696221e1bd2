"""Fake tensors: shapes, dtypes and devices without values."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import (
    FAKE_LOGGERS,
    FakeTensor,
    FakeTensorMode,
    buffer_table,
    dispatches,
    grouped_mm,
    is_mutable,
    is_plain_operator,
    lacked_values,
    no_dispatch,
    no_torch_function,
    parameter_table,
)
from trainprep._compat.transformers import masks_unread
from trainprep.core._random import isolated_rng
from trainprep.core._trace.shape_memo import ShapeMemo
from trainprep.core._trace.snapshot import kept_attributes
from trainprep.core._values import map_tensors, tensors_in
from trainprep.core._walk import Tree

# Their real kernels refuse operands of two dtypes, and their shape rules do not.
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "convolution")}


class Faker(FakeTensorMode):
    """A fake mode that never writes to a real tensor, and that copies of a model share."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # imports SymPy

        super().__init__(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        self._memo = ShapeMemo(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Faker":
        return self

    def fake(self, tensor: Tensor) -> Tensor:
        """The stand-in for `tensor`. Lazy tensors and a cut's placeholders stand for themselves."""
        if isinstance(tensor, FakeTensor):
            return tensor if tensor.fake_mode is self else self.from_tensor(tensor)
        if dispatches(tensor) or nn.parameter.is_lazy(tensor):
            return tensor
        if type(tensor) in (Tensor, nn.Parameter):
            return self.from_tensor(tensor)
        with no_torch_function():
            plain = tensor.as_subclass(Tensor).detach()
        if isinstance(tensor, nn.Parameter):
            plain = nn.Parameter(plain, tensor.requires_grad)
        return self.from_tensor(plain)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_plain_operator(func) or func is torch.ops.prim.device.default:
            return super().dispatch(func, types, args, kwargs)
        if is_mutable(func):  # torch really runs `add_` when no argument is fake
            args, kwargs = map_tensors(self.fake, (args, kwargs))
            return super().dispatch(func, types, args, kwargs)
        if func is grouped_mm and args[0].dtype != torch.bfloat16:
            # Its shape rule knows only the GPU's kernel, which takes nothing but bfloat16.
            with self:
                left, right = (operand.bfloat16() for operand in args[:2])
                return func(left, right, *args[2:], **(kwargs or {})).to(args[0].dtype)
        if func in _PRODUCTS and len(dtypes := {str(t.dtype) for t in tensors_in(args)}) > 1:
            raise RuntimeError(f"{func} needs one dtype, but got {' and '.join(sorted(dtypes))}")
        compute = partial(super().dispatch, func, types, args, kwargs)
        return self._memo.result(func, args, kwargs or {}, compute)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def faker_of(tree: Tree) -> Faker:
    """The mode that the model's fake tensors belong to, or a new one."""
    modes = (node.value.fake_mode for node in tree.tensors if is_fake(node.value))
    return next((mode for mode in modes if isinstance(mode, Faker)), None) or Faker()


@contextmanager
def fake_forward(model: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """Let the block run `model` on fake tensors, reading no weight and leaving no trace.

    Yields the function that makes a tensor fake: `batch.map(fake).run(model)`. Inside the block
    the model holds stand-ins for its real tensors, and `fake(tensor)` gives the one for `tensor`.
    A forward that branches on values raises an error for which `needs_values` is true.
    """
    tree = Tree(model)
    mode = faker_of(tree)
    with torch.inference_mode(False):
        stand_ins = {id(node.value): mode.fake(node.value) for node in tree.tensors}
    for node in tree.tensors:
        copy_attributes(node.value, stand_ins[id(node.value)])

    def fake(tensor: Tensor) -> Tensor:
        return stand_ins[id(tensor)] if id(tensor) in stand_ins else mode.fake(tensor)

    with ExitStack() as undo:
        undo.enter_context(kept_attributes(node.value for node in tree.modules))
        for node in tree.modules:
            _lend_lazy_tensors(node.value)
        for tensor in stand_ins.values():
            if is_fake(tensor) and tensor.is_leaf:
                undo.callback(_restore, tensor, tensor.requires_grad)
        substitute(tree, stand_ins)
        undo.enter_context(isolated_rng(0))
        for logger in map(logging.getLogger, FAKE_LOGGERS):
            undo.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(masks_unread())
        undo.enter_context(mode)
        yield fake


def needs_values(error: BaseException | None) -> bool:
    """Whether a fake forward failed for want of values, and not for a mistake in the batch."""
    return error is not None and (lacked_values(error) or needs_values(error.__cause__))


def substitute(tree: Tree, stand_ins: dict[int, Tensor]) -> None:
    """Put stand-ins, given by the id of the tensor they replace, wherever the modules hold it."""

    def swapped(value: Any, trail: tuple[int, ...]) -> Any:
        if isinstance(value, Tensor):
            return stand_ins.get(id(value), value)
        if type(value) not in (dict, OrderedDict, list, tuple) or not value or id(value) in trail:
            return value
        items = value.items() if isinstance(value, dict) else enumerate(value)
        inner = (*trail, id(value))
        changed = {key: new for key, old in items if (new := swapped(old, inner)) is not old}
        if not changed:
            return value
        if isinstance(value, dict):
            return type(value)({**value, **changed})
        return type(value)(changed.get(index, old) for index, old in enumerate(value))

    for node in tree.modules:
        attributes = node.value.__dict__
        attributes.update({name: swapped(value, ()) for name, value in attributes.items()})


def copy_attributes(tensor: Tensor, stand_in: Tensor) -> None:
    if not is_fake(tensor):
        for name, value in tensor.__dict__.items():
            stand_in.__dict__.setdefault(name, value)


def _lend_lazy_tensors(module: nn.Module) -> None:
    """Give a lazy layer other lazy tensors to spend, as materialising cannot be taken back."""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        for table in (parameter_table(module), buffer_table(module)):
            table.update({name: _spare(t) for name, t in table.items() if nn.parameter.is_lazy(t)})


def _spare(lazy: Any) -> Any:
    """A lazy tensor that takes real memory, as it cannot turn fake. Nothing writes to that."""
    spare = type(lazy)(lazy.requires_grad, lazy.device, lazy.dtype)

    def materialize(*args: Any, **kwargs: Any) -> None:
        del spare.materialize
        with no_dispatch():
            spare.materialize(*args, **kwargs)

    spare.materialize = materialize
    return spare


def _restore(tensor: Tensor, requires_grad: bool) -> None:
    tensor.grad = None
    if tensor.requires_grad != requires_grad:
        tensor.detach_().requires_grad_(requires_grad)
