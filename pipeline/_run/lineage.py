"""Which of a model's tensors a new tensor was computed from."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainprep.core._construct.deferred import Place
from trainprep.core._construct.watcher import (
    OVERWRITES,
    Watcher,
    aten,
    covers,
    memory_of,
    storage_of,
    tensors_read,
)
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node


class Lineage(Watcher):
    """Follows values through the operators of a block. Of several sources, a loaded one counts."""

    def __init__(self, tensors: list[Node], loaded: set[Node]) -> None:
        super().__init__()
        self._loaded = loaded
        self._sources: Any = WeakIdKeyDictionary()
        self._parts: dict[Node, dict[Place, int]] = {}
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
        return min(size, sum(self._parts.get(node, {}).values()))

    def _note_part(self, part: Tensor, written: Any) -> None:
        node = self.source_of(part)
        if node in self._loaded and self._loaded.isdisjoint(
            map(self.source_of, tensors_in(written))
        ):
            self._parts.setdefault(node, {})[Place.of(part)] = part.numel()

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in OVERWRITES and not covers(args[0]) and storage_of(args[0]) is not None:
            self._note_part(args[0], args[1:])
        given = {k: v for k, v in kwargs.items() if k != "out" or not _is_whole(v)}
        read = tensors_read(func, args, given)
        # A draw that is scaled by a weight's norm holds none of that weight's values.
        read = [tensor for tensor in read if tensor.numel() > 1] or read
        sources = filter(None, map(self.source_of, read))
        source = max(sources, key=self._loaded.__contains__, default=None)
        result = func(*args, **kwargs)
        if func.overloadpacket is not aten.set_:  # there, the storage brings its own source
            for tensor in tensors_in(result):
                self._sources[memory_of(tensor)] = source
                if self._loaded and covers(tensor):
                    self._note_ingredients(tensor, read)
        return result

    def _note_ingredients(self, result: Tensor, read: list[Tensor]) -> None:
        whole = (tensor for tensor in read if covers(tensor) and tensor.numel() <= result.numel())
        found = frozenset[Node]().union(*map(self.ingredients_of, whole))
        self._ingredients[memory_of(result)] = found


def _is_whole(out: Any) -> bool:
    return all(map(covers, tensors_in(out)))
