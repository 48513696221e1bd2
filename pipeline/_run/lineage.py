"""Which of a model's tensors a new tensor was computed from."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainprep.core._construct.programs import Place
from trainprep.core._construct.watcher import (
    OVERWRITES,
    Watcher,
    aten,
    covers,
    memory_of,
    tensors_read,
)
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node

#: The operators that write over chosen elements, and the position of the values that they write.
_PICKING = {
    **dict.fromkeys((aten.masked_fill_, aten.masked_scatter_, aten.index_put_), 2),
    **dict.fromkeys((aten.index_fill_, aten.index_copy_, aten.scatter_), 3),
}


class Lineage(Watcher):
    """Follows values through the operators of a block. Of several sources, a loaded one counts."""

    def __init__(self, tensors: list[Node], loaded: set[Node]) -> None:
        super().__init__()
        self._loaded = loaded
        self._sources: Any = WeakIdKeyDictionary()
        #: By memory, the size of each part in which loaded values gave way to others.
        self._parts: Any = WeakIdKeyDictionary()
        self._ingredients: Any = WeakIdKeyDictionary()
        for node in (*tensors, *loaded):
            self._sources[memory_of(node.value)] = node
        for node in loaded:
            self._ingredients[memory_of(node.value)] = frozenset([node])

    def ingredients_of(self, tensor: Tensor) -> frozenset[Node]:
        """The loaded tensors that went into this one as a whole."""
        found: frozenset[Node] = self._ingredients.get(memory_of(tensor), frozenset())
        return found

    def source_of(self, tensor: Tensor) -> Node | None:
        source: Node | None = self._sources.get(memory_of(tensor))
        return source

    def overwritten(self, node: Node) -> int:
        """How many values of a loaded tensor gave way to others that were not loaded."""
        size: int = node.value.numel()
        if self.source_of(node.value) not in self._loaded:
            return size
        return min(size, sum(self._parts.get(memory_of(node.value), {}).values()))

    def _note_part(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Count what an operator writes over in a loaded tensor, if that is not all of it."""
        position = _PICKING.get(func.overloadpacket)
        if position is None and func not in OVERWRITES:
            return
        part, memory = args[0], memory_of(args[0])
        if self.source_of(part) not in self._loaded or memory is part:
            return
        if position is None and covers(part):  # an edited copy may be coming back
            edited = self._parts.get(memory_of(args[1]), {}) if func is aten.copy_.default else {}
            self._parts[memory] = dict(edited)
            return
        if not self._loaded.isdisjoint(map(self.source_of, tensors_in(args[position or 1 :]))):
            return
        if position is None:
            self._parts.setdefault(memory, {})[Place.of(part)] = part.numel()
        elif not (part.is_meta or kwargs or any(args[position + 1 :])):  # those accumulate
            self._parts.setdefault(memory, {})[object()] = _picked(func, args[: position + 1])

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_zeroing = func is aten.mul_.Tensor and not isinstance(args[1], Tensor) and args[1] == 0
        acts_as = aten.zero_.default if is_zeroing else func
        self._note_part(acts_as, args, kwargs)
        given = {k: v for k, v in kwargs.items() if k != "out" or not _is_whole(v)}
        read = tensors_read(acts_as, args, given)
        # A draw that is scaled by a weight's norm holds none of that weight's values.
        read = [tensor for tensor in read if tensor.numel() > 1] or read
        sources = filter(None, map(self.source_of, read))
        source = max(sources, key=self._loaded.__contains__, default=None)
        result = func(*args, **kwargs)
        if func.overloadpacket is not aten.set_:  # there, the storage brings its own source
            for tensor in tensors_in(result):
                self._sources[memory_of(tensor)] = source
                if self._loaded:
                    self._note_ingredients(tensor, read)
        return result

    def _note_ingredients(self, result: Tensor, read: list[Tensor]) -> None:
        whole = (tensor for tensor in read if covers(tensor) and tensor.numel() <= result.numel())
        found = frozenset[Node]().union(*map(self.ingredients_of, whole))
        rest = frozenset() if covers(result) else self.ingredients_of(result)
        self._ingredients[memory_of(result)] = found | rest


def _picked(func: Any, args: tuple[Any, ...]) -> int:
    """How many elements one of the picking operators writes, found by letting it write marks."""
    target, *choice, values = args
    mark = torch.ones_like(values, dtype=torch.bool) if isinstance(values, Tensor) else True
    return int(func(torch.zeros_like(target, dtype=torch.bool), *choice, mark).count_nonzero())


def _is_whole(out: Any) -> bool:
    return all(map(covers, tensors_in(out)))
