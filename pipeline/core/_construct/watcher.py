"""What the modes that watch a constructor have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from trainprep._compat.torch import (
    EagerDispatchMode,
    dispatches,
    is_plain_operator,
    no_dispatch,
    no_torch_function,
)
from trainprep.core._values import tensors_in

aten = torch.ops.aten
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Factory(NamedTuple):
    """An op that makes a tensor, as an allocation and then a fill."""

    allocate: Any
    #: How many leading arguments go to `allocate`. The rest go to `fill`.
    taken: int
    fill: Any = None
    values: Args = ()


def _factories() -> dict[Any, Factory]:
    table = {
        aten.empty_strided.default: Factory(aten.empty_strided.default, 2),
        aten.new_empty_strided.default: Factory(aten.new_empty_strided.default, 3),
    }
    fills: dict[str, tuple[Any, Args]] = {
        "empty": (None, ()),
        "zeros": (aten.fill_.Scalar, (0,)),
        "ones": (aten.fill_.Scalar, (1,)),
        "full": (aten.fill_.Scalar, ()),
        "rand": (aten.uniform_.default, ()),
        "randn": (aten.normal_.default, ()),
    }
    for name, fill in fills.items():
        plain = aten.empty.memory_format if name == "empty" else getattr(aten, name).default
        table[plain] = Factory(aten.empty.memory_format, 1, *fill)
        table[getattr(aten, f"{name}_like").default] = Factory(aten.empty_like.default, 1, *fill)
        if not name.startswith("rand"):
            table[getattr(aten, f"new_{name}").default] = Factory(aten.new_empty.default, 2, *fill)
    return table


#: These read no values, also where they take a tensor.
FACTORIES = _factories()
RANDOM_FILLS = frozenset({aten.normal_.default, aten.uniform_.default})
#: These write every element of their first argument, and read none.
FILLS = RANDOM_FILLS | {aten.fill_.Scalar, aten.zero_.default}
#: These write their first argument without reading it.
OVERWRITES = FILLS | {aten.copy_.default, aten.fill_.Tensor}


def factory_of(func: Any, args: Args, kwargs: Kwargs) -> Factory | None:
    """How to take `func` apart, if it is a factory whose allocation has the right dtype."""
    infers_dtype = func is aten.full.default and kwargs.get("dtype") is None
    return None if infers_dtype and not isinstance(args[1], float) else FACTORIES.get(func)


class Watcher(EagerDispatchMode):
    """A dispatch mode that watches a constructor."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with no_torch_function():
            if not is_plain_operator(func):
                self.lose_sight()
                return func(*args, **(kwargs or {}))
            return self.handle(func, args, kwargs or {})

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def lose_sight(self) -> None:
        """React to an op that runs other ops, which the mode will not see."""


class Sharing(TorchFunctionMode):
    """Reports the memory that is handed to NumPy or its like, which may write to it unseen."""

    def __init__(self, report: Callable[[UntypedStorage], object]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        shares = getattr(func, "__name__", "") in ("numpy", "__array__", "__dlpack__")
        if shares and (storage := storage_of(args[0])) is not None:
            self._report(storage)
        return func(*args, **(kwargs or {}))


@contextmanager
def unwatched() -> Iterator[None]:
    """Run ops past every mode, and past autograd."""
    with no_torch_function(), no_dispatch(), torch.no_grad():
        yield


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """The memory behind an ordinary tensor. Sparse, fake and wrapper tensors have none."""
    with no_torch_function():
        if dispatches(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return None
        return tensor.untyped_storage()


def on_meta(tensor: Tensor) -> Tensor:
    """A tensor of the same shape, dtype and strides, without memory."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def memory_of(tensor: Tensor) -> object:
    """What stands for a tensor and its views: their storage, if it has one."""
    storage = storage_of(tensor)
    return tensor if storage is None else storage


def covers(tensor: Tensor) -> bool:
    """Whether writing every element of `tensor` writes every byte of its storage."""
    storage, span = storage_of(tensor), 1
    if storage is None or tensor.numel() * tensor.element_size() != storage.nbytes():
        return False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != span:
            return False
        span *= size
    return True


def tensors_read(func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The operands whose values an operator reads: not those that it only measures or fills."""
    if func in FACTORIES:
        return []
    return tensors_in((args[1:] if func in OVERWRITES and covers(args[0]) else args, kwargs))
