"""The size of the inputs that each weight is multiplied by, for Wanda (Sun et al., 2023).

Sums are kept for each view of a weight that enters a product, so a slice of a fused projection, or
one expert of a stack, gets its own inputs. They take no more memory as the batches go on.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainprep._protocol import Context
from trainprep.core import Batch, FunctionCall, Listener, Node, RecipeError, probe, trace
from trainprep.core._layers.products import PRODUCTS
from trainprep.stages._sparsify.plan import Region

#: A weight, and the shape, strides and offset of a view of it.
_View = tuple[Node, tuple[int, ...], tuple[int, ...], int]


@dataclass
class _Sum:
    squares: Tensor
    count: Tensor

    def mean(self) -> Tensor:
        """An expert that got no token counts as an average one."""
        seen = self.count.expand_as(self.squares) > 0
        mean = self.squares / self.count.clamp(min=1)
        return mean.where(seen, mean[seen].mean())


def _add_to(sums: dict[_View, _Sum], view: _View, new: _Sum) -> None:
    old = sums.get(view)
    sums[view] = new if old is None else _Sum(old.squares + new.squares, old.count + new.count)


class _Inputs(Listener):
    def __init__(self, weights: list[Node]) -> None:
        self.sums: dict[_View, _Sum] = {}
        #: For a weight's views and casts: the weight, and where it starts in their memory.
        self._origins = WeakIdKeyDictionary()
        for node in weights:
            self._origins[node.value] = node, node.value.storage_offset()

    def enter_function(self, call: FunctionCall) -> None:
        """While functions are watched, torch's attention layers leave their fused kernels."""

    def leave_operator(self, call: FunctionCall) -> None:
        name, args = call.name.partition(".")[0].strip("_"), call.args
        if name.startswith("grouped_mm") and args[0].ndim == 2 and args[1].ndim == 3:
            self._grouped(args[0], args[1], args[2] if args[2:] else call.kwargs["offs"])
        elif name in PRODUCTS:
            self._product(*args[PRODUCTS[name] :][:2])
        elif name == "convolution":
            self._convolution(args[0], args[1], transposed=args[6], groups=args[8])
        elif args and isinstance(args[0], Tensor) and args[0] in self._origins:
            self._follow(name, call)

    def _follow(self, name: str, call: FunctionCall) -> None:
        source, result = call.args[0], call.output
        node, start = self._origins[source]
        if getattr(call.function, "is_view", False) or name == "unsafe_view":
            for view in result if isinstance(result, (list, tuple)) else [result]:
                self._origins[view] = node, start
        elif name in ("to_copy", "clone") and result.stride() == source.stride():
            self._origins[result] = node, start - source.storage_offset()

    def _product(self, left: Tensor, right: Tensor) -> None:
        if (left in self._origins) == (right in self._origins):
            return
        if right in self._origins:
            squares = _squares(left, [-2])
            self._add(right, squares.mT if right.ndim > 1 else squares[0], left.shape[-2])
        else:
            right = right if right.ndim > 1 else right[:, None]
            self._add(left, _squares(right, [-1]).mT, right.shape[-1])

    def _grouped(self, rows: Tensor, stack: Tensor, ends: Tensor) -> None:
        if stack in self._origins:
            counts = ends.cpu().diff(prepend=ends.new_zeros(1).cpu())
            parts = rows[: int(ends[-1])].split(counts.tolist())
            squares = torch.stack([_squares(part, [0]).mT for part in parts])
            self._add(stack, squares, counts[:, None, None])

    def _convolution(self, signal: Tensor, kernel: Tensor, transposed: bool, groups: int) -> None:
        if kernel in self._origins:
            squares = _squares(signal, [0, *range(2, signal.ndim)]).flatten()
            if transposed:
                squares = squares[:, None]
            else:
                squares = squares.view(groups, -1)
                squares = squares.repeat_interleave(len(kernel) // groups if groups > 1 else 1, 0)
            squares = squares.view(*squares.shape, *[1] * (kernel.ndim - 2))
            self._add(kernel, squares, signal.numel() // signal.shape[1])

    def _add(self, view: Tensor, squares: Tensor, count: Any) -> None:
        node, start = self._origins[view]
        for axis in range(view.ndim):
            if view.stride(axis) == 0 and squares.shape[axis] > 1:  # broadcast over a batch
                count, squares = count * squares.shape[axis], squares.sum(axis, keepdim=True)
        shape = tuple(n if step else 1 for n, step in zip(view.shape, view.stride(), strict=True))
        place = node, shape, view.stride(), view.storage_offset() - start
        _add_to(self.sums, place, _Sum(squares, torch.as_tensor(count, device="cpu").long()))


def _squares(signal: Tensor, axes: list[int]) -> Tensor:
    return signal.float().square().sum(axes, keepdim=True).cpu().double()


@contextmanager
def _unfused(weights: list[Node]) -> Iterator[None]:
    """These libraries run a whole recurrent layer as one operator, which hides its products."""
    is_recurrent = any(isinstance(node.parent, nn.RNNBase) for node in weights)
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn] if is_recurrent else []
    with ExitStack() as undo:
        for backend in backends:
            undo.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


def measure_inputs(
    model: nn.Module, weights: list[Node], context: Context, batches: int, key: str
) -> tuple[dict[Node, list[Region]], bool]:
    """The regions of the weights that were used, and whether padding had to be counted."""
    totals: dict[_View, _Sum] = {}
    with_padding = False

    def run(parts: list[Batch]) -> None:
        inputs.sums = {}
        for part in parts:
            part.run(model)
        for view, each in inputs.sums.items():
            _add_to(totals, view, each)

    drawn = context.batches(model, batches, key)
    with probe(model, training=False), torch.no_grad(), _unfused(weights):
        inputs = _Inputs(weights)
        for batch in context.progress(drawn, "inputs", batches):
            parts = list(batch.unpadded(model))
            with trace(model, inputs):
                try:
                    run(parts)
                except RecipeError:
                    run([batch])
                    with_padding = True
    regions: dict[Node, list[Region]] = {}
    for (node, shape, stride, offset), each in totals.items():
        if each.count.any():
            mean = each.mean()
            region = Region(
                shape=list(shape),
                stride=list(stride),
                offset=offset,
                squares=mean.flatten().tolist(),
                squares_shape=list(mean.shape),
            )
            regions.setdefault(node, []).append(region)
    return regions, with_padding
