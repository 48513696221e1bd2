"""Constructing a model without its weights.

The constructor runs on ordinary tensors, so ties, `.item()` and NumPy behave as they do in a real
run. Small tensors are exact, and their fills are postponed. Large and loaded ones are hollow: they
share one stretch of untouched address space, and ops on them work out shapes only. At the end the
parameters are exchanged for fake tensors.
"""

import mmap
import sys
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from trainprep._compat.torch import FakeTensor, is_mutable, written_arguments
from trainprep.core._construct.deferred import Deferred
from trainprep.core._construct.postpone import postponing
from trainprep.core._construct.programs import Place
from trainprep.core._construct.provenance import Provenance
from trainprep.core._construct.watcher import (
    Args,
    Kwargs,
    Watcher,
    factory_of,
    on_meta,
    storage_of,
    unwatched,
)
from trainprep.core._trace.fake import Faker, copy_attributes, faker_of, substitute
from trainprep.core._values import map_tensors, tensors_in
from trainprep.core._walk import Node, Tree

T = TypeVar("T")

#: From this many elements on, a new tensor is hollow.
_HOLLOW = 1 << 21
#: Up to this many elements, a computed buffer keeps its values.
_KEPT = 1 << 16
# Hollow tensors start this many bytes apart, so that their addresses tell them apart.
_STEP, _SLACK = 64, 1 << 26
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def weightless(make: Callable[[], T], provenance: Provenance | None = None) -> tuple[T, set[str]]:
    """The module that `make` builds, with fake parameters, and the paths of its loaded tensors."""
    provenance = provenance or Provenance()
    hollow = _Hollow(provenance)
    with postponing() as deferred, hollow, provenance:
        model = make()
    loaded = set()
    if isinstance(model, nn.Module):
        loaded = provenance.loaded_paths(model)
        _exchange(Tree(model), hollow, deferred)
    deferred.flush()  # for what outlives the constructor outside the model, such as a cache
    return model, loaded


def exchange_for_fakes(model: nn.Module, provenance: Provenance, deferred: Deferred) -> None:
    """Make a model whose fills are pending like one that `weightless` built."""
    _exchange(Tree(model), _Hollow(provenance), deferred)
    for node in Tree(model).tensors:
        deferred.resolve(node.value)


def _exchange(tree: Tree, hollow: "_Hollow", deferred: Deferred) -> None:
    mode, stand_ins = faker_of(tree), dict[int, Tensor]()
    for node in tree.tensors:
        known = not hollow.is_unknown(node.value)
        if nn.parameter.is_lazy(node.value) or storage_of(node.value) is None:
            continue
        if known and node.kind != "parameter" and node.value.numel() <= _KEPT:
            continue
        stand_in = stand_ins[id(node.value)] = _stand_in(node, mode)
        if known and node.value.numel() == 1 and node.value.is_cpu:  # so that `.item()` works
            deferred.resolve(node.value)
            stand_in.constant = node.value.detach()
    substitute(tree, stand_ins)


def _stand_in(node: Node, mode: Faker) -> Any:
    tensor = node.value
    fake: Any = FakeTensor(mode, on_meta(tensor), tensor.device)
    if node.kind == "parameter":
        fake = nn.Parameter(fake, tensor.requires_grad)
    copy_attributes(tensor, fake)
    return fake


class _Hollow(Watcher):
    """Makes large tensors hollow, and so all that is computed from hollow or loaded ones."""

    def __init__(self, provenance: Provenance) -> None:
        super().__init__()
        self._provenance = provenance
        self._unknown: WeakSet[UntypedStorage] = WeakSet()
        self._space: mmap.mmap | None = None
        self._made = 0

    def is_unknown(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        return storage is not None and (
            storage in self._unknown or self._provenance.is_loaded(tensor)
        )

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        device = kwargs.get("device")
        if device is not None and device.type != "cpu":
            if device.type == "meta":
                return func(*args, **kwargs)
            kwargs = {**kwargs, "device": torch.device("cpu")}
        tensors = tensors_in((args, kwargs))
        if device is None and any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if factory := factory_of(func, args, kwargs):
            shape = self._shapes(factory.allocate, args[: factory.taken], kwargs, placed=True)
            if shape is not None and shape.numel() >= _HOLLOW:
                return self._hollow(shape)
        elif not func.is_view and torch.Tag.inplace_view not in func.tags:
            unknown = any(map(self.is_unknown, tensors))
            if unknown and (result := self._without_values(func, args, kwargs)) is not None:
                return result
        return func(*args, **kwargs)

    def _without_values(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if 0 in dict(written_arguments(func)) and isinstance(args[0], Tensor):
            if (storage := storage_of(args[0])) is not None:
                self._unknown.add(storage)
            return args[0]
        if is_mutable(func):
            return kwargs.get("out")
        shapes = self._shapes(func, args, kwargs, placed="device" in kwargs)
        return map_tensors(self._hollow, shapes) if tensors_in(shapes) else None

    def _shapes(self, func: Any, args: Args, kwargs: Kwargs, *, placed: bool) -> Any:
        """The op's results on the meta device. None if they depend on values, as `item`'s does."""
        if kwargs.get("layout") not in (None, torch.strided):
            return None
        try:
            with unwatched():
                args, kwargs = map_tensors(on_meta, (args, kwargs))
                if placed:
                    kwargs = {**kwargs, "device": torch.device("meta"), "pin_memory": None}
                return func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):
            return None

    def _hollow(self, like: Tensor) -> Tensor:
        size = max(like.untyped_storage().nbytes(), 1)
        if self._space is None or len(self._space) < size + _SLACK:
            self._space = _address_space(size + _SLACK)
        self._made += 1
        with unwatched():
            offset = self._made * _STEP % _SLACK
            memory = torch.frombuffer(self._space, dtype=torch.uint8, count=size, offset=offset)
            self._unknown.add(memory.untyped_storage())
            return Place.of(like).on(memory.untyped_storage())


def _address_space(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
