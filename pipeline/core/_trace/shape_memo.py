"""Remembering what ops give on fake tensors, as a deep model repeats one block many times.

torch has such a cache, but it covers every case and so takes several times longer for each hit.
This one knows only the commonest: plain tensors of known shape in, and one out.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from trainprep._compat.torch import (
    FakeTensor,
    FakeTensorMode,
    has_symbolic_shape,
    no_dispatch,
    no_torch_function,
)
from trainprep.core._construct.programs import Place
from trainprep.core._construct.watcher import Args, Kwargs
from trainprep.core._values import ATOMS


class _Unusual(Exception):
    """Raised for a value that the memo leaves to torch."""


class _Result(NamedTuple):
    place: Place
    device: torch.device
    #: The size of its own storage. None for a view of the first argument.
    nbytes: int | None


class ShapeMemo:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._results: dict[Hashable, _Result] = {}

    def result(self, func: Any, args: Args, kwargs: Kwargs, compute: Callable[[], Any]) -> Any:
        """What `compute` gives for an op that writes to no argument."""
        if not args or type(args[0]) is not FakeTensor or func.namespace != "aten":
            return compute()
        try:
            with no_torch_function():
                key = (func, torch.get_default_dtype(), *map(self._key, (args, [*kwargs.items()])))
        except _Unusual:
            return compute()
        if known := self._results.get(key):
            return self._rebuilt(known, args[0])
        result = compute()
        if type(result) is FakeTensor and self._is_plain(result) and result is not args[0]:
            storage = result.untyped_storage()
            shared = storage is args[0].untyped_storage()
            if shared == func.is_view:
                size = None if shared else storage.nbytes()
                self._results[key] = _Result(Place.of(result), result.fake_device, size)
        return result

    def _rebuilt(self, known: _Result, first: FakeTensor) -> FakeTensor:
        with no_torch_function(), no_dispatch():
            if known.nbytes is None:
                storage = first.untyped_storage()
            else:
                storage = torch.UntypedStorage(known.nbytes, device="meta")
            return FakeTensor(self._mode, known.place.on(storage), known.device)

    def _key(self, value: Any) -> tuple[Any, ...]:
        if type(value) in ATOMS:
            return type(value), value
        if isinstance(value, (list, tuple)):
            return tuple(map(self._key, value))
        if type(value) is not FakeTensor or not self._is_plain(value):
            raise _Unusual
        return value.dtype, value.shape, value.stride(), value.storage_offset(), value.fake_device

    def _is_plain(self, tensor: FakeTensor) -> bool:
        return (
            tensor.fake_mode is self._mode
            and tensor.constant is None
            and not has_symbolic_shape(tensor)
            and not (tensor.is_nested or tensor.dtype.is_complex or tensor.is_neg())
            and tensor.layout == torch.strided
        )
