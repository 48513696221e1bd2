"""Which of a model's tensors a new tensor was computed from."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainprep.core._construct.watcher import FACTORIES, FILLS, Watcher, aten, covers, storage_of
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node

_OVERWRITES = FILLS | {aten.copy_.default, aten.fill_.Tensor}


class Lineage(Watcher):
    """Follows values through the operators of a block. Of several sources, a loaded one counts."""

    def __init__(self, tensors: list[Node], loaded: set[Node]) -> None:
        super().__init__()
        self._loaded = loaded
        self._sources: Any = WeakIdKeyDictionary()
        for node in (*tensors, *loaded):
            self._sources[_memory(node.value)] = node

    def source_of(self, tensor: Tensor) -> Node | None:
        source: Node | None = self._sources.get(_memory(tensor))
        return source

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        overwrites = func in _OVERWRITES and covers(args[0])
        read = [] if func in FACTORIES else tensors_in((args[overwrites:], kwargs))
        # A draw that is scaled by a weight's norm holds none of that weight's values.
        read = [tensor for tensor in read if tensor.numel() > 1] or read
        sources = filter(None, map(self.source_of, read))
        source = max(sources, key=self._loaded.__contains__, default=None)
        result = func(*args, **kwargs)
        if func.overloadpacket is not aten.set_:  # there, the storage brings its own source
            for tensor in tensors_in(result):
                self._sources[_memory(tensor)] = source
        return result


def _memory(tensor: Tensor) -> object:
    storage = storage_of(tensor)
    return tensor if storage is None else storage
