"""What stands where a tensor was dropped. Pickled models hold `restored`, under this name."""

import math
import threading
from functools import cache
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from trainprep._compat.torch import (
    base_of,
    composite_kernel,
    disabled_torch_function,
    no_subclass_function,
    running_node_number,
    storage_free,
    without_dynamo,
    written_tensors,
)
from trainprep.core._cut import shapes
from trainprep.core._cut.shapes import Same, Shape, shape_of
from trainprep.core._errors import TrainprepError, problem
from trainprep.core._values import map_tensors

#: `running.frame` is this thread's innermost call of a cut model.
running = threading.local()


class CutError(TrainprepError, RuntimeError):
    """A cut model was used in a way that the cut cannot serve."""


class ValueNeeded(CutError):
    """A call needs the values of something that has none."""


def value_needed(what: str, origin: str) -> ValueNeeded:
    return ValueNeeded(
        problem(
            "",
            f"{what} needs the values of {origin}.",
            "Give real values for the inputs that the manifest lists as `needed_inputs`.",
            "If this call takes a path that the example batch did not, name its layers in the "
            "cut's `keep`, or cut with an example that takes it.",
        )
    )


def _dispatch(cls: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if op in shapes.FACTORIES:
        return _made_like(op, args, kwargs)
    if kernel := _composite(op):  # inference mode hands these over whole
        return kernel(*args, **kwargs)
    tensors = shapes.operands(args, kwargs)
    source = next(tensor for tensor in tensors if isinstance(tensor, Placeholder))
    if (masks := shapes.masks_of(op, args)) and not any(map(is_placeholder, masks)):
        args = (args[0], [part for index in args[1] for part in _positions(index)])
    try:
        outcome = shapes.outcome(op, shapes.signature(args, kwargs))
    except Exception as error:
        if not shapes.is_about_values(op, error):  # the real operator would have refused too
            raise
        raise value_needed(f"the operator {op}", source.origin) from error
    for target in written_tensors(op, args, kwargs):
        if not isinstance(target, Placeholder):
            _spoil(target, source.origin)
    device = kwargs.get("device") or next((t for t in tensors if t.ndim), source).device
    if op.is_view and source.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(source.is_inference()):  # a view is of its base's kind
            return _built(outcome, tensors, device, source.origin)
    return _built(outcome, tensors, device, source.origin)


class Placeholder(Tensor):
    """A shape, a dtype and a device, without values. Whatever is computed from one is one too."""

    #: Where the values went, as the end of a sentence.
    origin: str

    def __new__(cls, shape: Shape, device: torch.device, origin: str) -> Self:
        self: Self = storage_free(cls, shape.size, shape.stride, shape.dtype, device)
        self.origin = origin
        return self

    def __init__(self, shape: Shape, device: torch.device, origin: str) -> None:
        pass

    __torch_function__ = disabled_torch_function
    __torch_dispatch__: Any = classmethod(without_dynamo(_dispatch))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder({list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # An empty tensor carries the device, so that `map_location` reaches it.
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        return restored, (like, tuple(self.shape), self.stride(), dict(vars(self)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placeholder":
        return restored(self, tuple(self.shape), self.stride(), vars(self))

    def share_memory_(self) -> Self:
        return self

    def tolist(self) -> NoReturn:
        raise value_needed("tolist()", self.origin)

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise value_needed("numpy()", self.origin)


def restored(like: Tensor, size: Any, stride: Any, attributes: dict[str, Any]) -> Placeholder:
    placeholder = Placeholder(Shape(size, stride, like.dtype), like.device, "")
    vars(placeholder).update(attributes)
    return placeholder


@without_dynamo
def placeholder_of(shape: Shape, device: torch.device, origin: str) -> Placeholder:
    """A new placeholder, also inside compiled code."""
    return Placeholder(shape, device, origin)


def placeholder_like(tensor: Tensor, origin: str, device: Any = None) -> Placeholder:
    return placeholder_of(shape_of(tensor), device or tensor.device, origin)


class Spoiled(Tensor):
    """A real temporary that a placeholder was written into. From then on it acts as one."""

    origin: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def stand_in(tensor: Tensor) -> Tensor:
            return placeholder_like(tensor, tensor.origin) if type(tensor) is Spoiled else tensor

        with no_subclass_function():
            args, kwargs = map_tensors(stand_in, (args, kwargs or {}))
        return func(*args, **kwargs)


def is_placeholder(tensor: object) -> bool:
    """Whether `tensor` was dropped by a cut, or computed from one that was. It has no values."""
    return isinstance(tensor, (Placeholder, Spoiled))


_composite = cache(composite_kernel)


def _positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    is_mask = index is not None and index.dtype == torch.bool
    return index.nonzero(as_tuple=True) if is_mask else (index,)  # type: ignore[union-attr]


def _made_like(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    like = args[0]
    size = like.shape if "like" in op.name() else ()
    return op(torch.empty(size, dtype=like.dtype, device=like.device), *args[1:], **kwargs)


def _built(outcome: Any, tensors: list[Tensor], device: torch.device, origin: str) -> Any:
    if isinstance(outcome, Shape):
        return Placeholder(outcome, device, origin)
    if isinstance(outcome, Same):
        target = tensors[outcome.number]
        if isinstance(target, Placeholder) and shape_of(target) != outcome.shape:
            target.data = Placeholder(outcome.shape, target.device, origin)
        return target
    if isinstance(outcome, (list, tuple)):
        return type(outcome)(_built(item, tensors, device, origin) for item in outcome)
    return outcome


def _spoil(target: Tensor, origin: str) -> None:
    """Give up a temporary, such as a loop's output buffer. State and inputs must stay real."""
    base = base_of(target)
    base = target if base is None else base
    if isinstance(base, Spoiled):
        return
    frame = getattr(running, "frame", None)
    lasting = running_node_number() is None if frame is None else frame.owns(target)
    if lasting or isinstance(base, nn.Parameter):
        raise value_needed("a write into a real tensor", origin)
    if target.is_floating_point():  # views made earlier keep their class
        target.fill_(math.nan)
    for tensor in (target, base):
        if type(tensor) is Tensor:
            vars(tensor)["origin"] = origin
            tensor.__class__ = Spoiled
