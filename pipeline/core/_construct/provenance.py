"""Finding out which tensors a constructor took from a checkpoint.

Values count as loaded if they lie in memory that a file reader handed over, were copied in by
`load_state_dict`, or were computed from such values. Overwriting a whole tensor ends that.
"""

from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from trainprep._compat.torch import call_depth, is_loading
from trainprep.core._construct.blank import mark_if_blank
from trainprep.core._construct.watcher import (
    Args,
    Kwargs,
    Watcher,
    aten,
    storage_of,
    tensors_read,
)
from trainprep.core._values import tensors_in
from trainprep.core._walk import Tree


class _Origin(IntEnum):
    MADE = 0
    #: Made before the constructor ran, or on another thread.
    UNSEEN = 1
    LOADED = 2


def has_loaders_mark(tensor: Tensor) -> bool:
    """Whether transformers' `from_pretrained` has marked the tensor as one that it loaded."""
    return bool(tensor.__dict__.get("_is_hf_initialized"))


def loaded_layers(model: nn.Module) -> list[nn.Module]:
    """The base model's own layers, if `from_pretrained` of transformers 5 made the model.

    These marks survive a `deepcopy`, unlike those on the tensors.
    """
    if "_weight_conversions" not in vars(model):
        return []
    base: nn.Module = getattr(model, "base_model", model)
    return [layer for layer in base.modules() if vars(layer).get("_is_hf_initialized")]


class Provenance(Watcher):
    """Follows where each storage's values came from. It changes no value that an op defines.

    Args:
        marks_blanks: whether to mark what `torch.empty` gives, which must be real memory then.
    """

    def __init__(self, marks_blanks: bool = False) -> None:
        super().__init__()
        self._marks_blanks = marks_blanks
        self._origins: WeakKeyDictionary[UntypedStorage, _Origin] = WeakKeyDictionary()
        #: A loader among the calls that are open already, as in a resume, loads nothing here.
        self._depth = call_depth()

    def is_loaded(self, tensor: Tensor) -> bool:
        return self._origin(tensor) is _Origin.LOADED

    def mark_loaded(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._origins[storage] = _Origin.LOADED

    def loaded_paths(self, model: nn.Module) -> set[str]:
        """Every alias of the model's loaded tensors."""
        loaded = [n for n in Tree(model).tensors if not n.dropped and self.is_loaded(n.value)]
        return {alias for node in loaded for alias in node.aliases}

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        read = tensors_read(func, args, kwargs)
        if func is aten.lift_fresh.default:  # Python's or NumPy's numbers, or a file's raw bytes
            read = [args[0]] if (args[0].dtype, args[0].ndim) == (torch.uint8, 1) else []
        origin = max(map(self._origin, read), default=_Origin.MADE)
        # Updating a model's own state_dict and loading it copies the new head onto itself.
        is_copy = func is aten.copy_.default and isinstance(args[1], Tensor)
        onto_itself = is_copy and storage_of(args[0]) is storage_of(args[1])
        if not onto_itself and is_loading(func, self._depth):
            origin = _Origin.LOADED
        elif func.overloadpacket is aten.set_:  # the storage keeps its own history
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if self._marks_blanks:
            mark_if_blank(func, result)
        for tensor in tensors_in(result):
            if (storage := storage_of(tensor)) is not None:
                self._origins[storage] = origin
        return result

    def _origin(self, tensor: Tensor) -> _Origin:
        storage = storage_of(tensor)
        if storage is None or storage.device.type == "meta" or not storage.nbytes():
            return _Origin.MADE
        # torch.load and safetensors give memory that torch cannot resize. transformers converts
        # dtypes on threads of its own, but marks what it loaded.
        origin = self._origins.get(storage, _Origin.UNSEEN)
        if origin is _Origin.UNSEEN and (not storage.resizable() or has_loaders_mark(tensor)):
            origin = self._origins[storage] = _Origin.LOADED
        return origin
