"""The listener that finds the first layer through which a change gets where it should not."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainprep._compat.torch import has_values, unobserved
from trainprep.core._trace.compare import difference
from trainprep.core._trace.tracer import FunctionCall, Listener, ModuleCall
from trainprep.core._values import tensors_in
from trainprep.core._walk import Tree
from trainprep.stages._verify.layers import Layers
from trainprep.stages._verify.shards import held

_SAMPLE = 4096
_PAIRINGS = frozenset({"matmul", "mm", "einsum", "cdist", "cosine_similarity"})
_Call = tuple[str, int]


@dataclass
class _Event:
    """A layer's input or output, in which the change shows."""

    culprit: str
    around: list[_Call]


class Spread(Listener):
    """Samples each layer's input and output in one pass, and compares those of the next.

    It does not know their layout. A tensor is untouched if it is so along any axis of `size`.
    """

    def __init__(self, layers: Layers, size: int, indices: list[int]) -> None:
        self._layers, self._size, self._indices = layers, size, indices
        self._samples: dict[tuple[_Call, bool], list[Tensor]] = {}
        self._events: list[_Event] = []
        self._untouched: set[_Call] = set()
        self._buffers: dict[str, Tensor] = {}
        #: The paths of the layers whose buffers a forward changes.
        self.keep_statistics: set[str] = set()
        #: Whether a matrix paired each row with each, before the change reached any weights.
        self.pairs_rows = self.reaches_weights = False
        #: By path, the number of axes of a layer's first input.
        self.ranks: dict[str, int] = {}

    @property
    def culprit(self) -> str | None:
        """Inside a layer whose output is untouched, an axis only happened to have that size."""
        real = (each for each in self._events if self._untouched.isdisjoint(each.around))
        return next((each.culprit for each in real), None)

    @unobserved()
    def enter_forward(self, call: ModuleCall) -> None:
        if call.parent is None:
            self._buffers = {path: each.clone() for path, each in _buffers(call).items()}
        elif self._shows(call, (call.args, call.kwargs), leaving=False):
            self._events.append(_Event(call.parent.path, _around(call)))
            if (layer := self._layers.of(call)) and layer.has_parameters:
                self.reaches_weights = True

    @unobserved()
    def leave_module(self, call: ModuleCall) -> None:
        if call.parent is None:
            for path, now in _buffers(call).items():
                if path in self._buffers and not torch.equal(now, self._buffers[path]):
                    self.keep_statistics.add(path.rpartition(".")[0])
        elif shows := self._shows(call, call.output, leaving=True):
            self._events.append(_Event(call.path, _around(call)))
        elif shows is not None:
            self._untouched.add((call.path, call.number))

    def leave_function(self, call: FunctionCall) -> None:
        if call.name.strip("_") in _PAIRINGS and not self.reaches_weights:
            with unobserved():
                shapes = [(self._size * views,) * 2 for views in (1, 2)]
                self.pairs_rows |= not call.output.is_nested and call.output.shape in shapes

    def _shows(self, call: ModuleCall, value: object, leaving: bool) -> bool | None:
        """None in the first pass, and for a tensor without such an axis."""
        tensor = next((each for each in tensors_in(value) if each.ndim), None)
        if tensor is None or not _is_plain(tensor := held(tensor)):
            return None
        self.ranks.setdefault(call.path, tensor.ndim)
        axes = [axis for axis, size in enumerate(tensor.shape) if size == self._size]
        parts = [tensor.detach().movedim(axis, 0)[self._indices].reshape(-1) for axis in axes]
        samples = [part[:: len(part) // _SAMPLE | 1].clone() for part in parts]
        before = self._samples.setdefault(((call.path, call.number), leaving), samples)
        if before is samples or not samples or len(before) != len(samples):
            return None
        return all(map(difference, samples, before))


def _is_plain(tensor: Tensor) -> bool:
    return has_values(tensor) and not tensor.is_nested and tensor.layout == torch.strided


def _around(call: ModuleCall) -> list[_Call]:
    return (
        []
        if call.parent is None
        else [(call.parent.path, call.parent.number), *_around(call.parent)]
    )


def _buffers(call: ModuleCall) -> dict[str, Tensor]:
    kept = (node for node in Tree(call.module).tensors if node.kind == "buffer")
    return {n.path: n.value for n in kept if _is_plain(n.value) and n.value.is_floating_point()}
