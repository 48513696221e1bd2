"""Where each tensor's values came from, as a set of bits. It keeps no tensor alive."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import is_vmapped
from trainprep.core._cut.placeholder import is_placeholder


def memory_of(tensor: Tensor) -> Any:
    """What a tensor shares with its views: its storage, or itself where it has none."""
    plain = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    wrapped = is_vmapped(tensor)
    return tensor.untyped_storage() if plain and not wrapped else tensor


def _span(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (first + reach + 1) * tensor.itemsize


def _forget(bits: dict[int, Any], key: int, _: object) -> None:
    bits.pop(key, None)


class Lineage:
    def __init__(self) -> None:
        self._bits: dict[int, tuple[int, Any]] = {}
        #: The sources in each storage. Flattened and memory-mapped weights share one.
        self._sources: dict[int, list[tuple[Any, Tensor, int]]] = {}
        self._by_identity: dict[int, int] = {}

    def add_source(self, tensor: Tensor, bit: int) -> None:
        memory = memory_of(tensor)
        self._sources.setdefault(id(memory), []).append((memory, tensor, bit))
        self._by_identity[id(tensor)] = self._by_identity.get(id(tensor), 0) | bit

    def sources_at(self, tensor: Tensor) -> int:
        """The sources whose own memory `tensor` is, or is a view of."""
        if id(tensor) in self._by_identity:
            return self._by_identity[id(tensor)]
        sources = self._sources.get(id(memory_of(tensor)), ())
        if len(sources) < 2:
            return sources[0][2] if sources else 0
        low, high = _span(tensor)
        spans = ((*_span(source), bit) for _, source, bit in sources)
        return sum({bit for start, end, bit in spans if start < high and low < end})

    def of(self, tensor: Tensor) -> int:
        if is_placeholder(tensor):
            return 0
        return self.sources_at(tensor) | self._bits.get(id(memory_of(tensor)), (0,))[0]

    def add(self, tensor: Tensor, bits: int) -> None:
        if is_placeholder(tensor):
            return
        memory = memory_of(tensor)
        key = id(memory)
        known = self._bits.get(key) or (0, weakref.ref(memory, partial(_forget, self._bits, key)))
        self._bits[key] = (known[0] | bits, known[1])

    def clear(self) -> None:
        for table in (self._bits, self._sources, self._by_identity):
            table.clear()
