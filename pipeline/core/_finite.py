"""Finding the weights and buffers that training has made non-finite."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainprep._compat.shards import waited_for
from trainprep._compat.torch import has_values
from trainprep.core._families import in_family
from trainprep.core._shards import is_dtensor, local
from trainprep.core._walk import Node, Tree


def local_floats(tensor: Tensor | None) -> Tensor | None:
    """The real numbers that this process holds of a tensor. None if it holds none."""
    if tensor is None or is_lazy(tensor):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    tensor = waited_for(local(tensor))
    if not has_values(tensor) or tensor.is_nested or tensor.element_size() == 1:
        return None
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def widest_float(device: torch.device) -> torch.dtype:
    """MPS has no float64, and nor have some of Intel's GPUs."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def fetched(scalars: Sequence[Tensor]) -> list[float]:
    """The values of scalars on any devices, after one wait."""
    if not scalars:
        return []
    device = scalars[0].device
    return torch.stack([each.to(device) for each in scalars]).tolist()


def squared_norms(gradients: Iterable[Tensor | None]) -> list[Tensor]:
    """Scalars whose sum is the square of the gradients' norm, as far as this rank holds them."""
    squares, together = [], []
    for values in map(local_floats, gradients):
        if values is None or not values.numel():
            continue
        if values.element_size() < 4:  # a norm in 16 bits is coarse, and may overflow
            squares.append(torch.linalg.vector_norm(values, dtype=torch.float32).square())
        elif values.is_cpu and values.is_contiguous():
            flat = values.view(-1)
            squares.append(flat.dot(flat))
        else:
            together.append(values)
    if together:
        squares.append(torch.nn.utils.get_total_norm(together).square())
    return squares


def without_partial_sums(tensor: Any) -> Tensor:
    """Under sequence parallelism, each rank may hold only a term of a gradient."""
    result: Tensor = tensor
    if is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):
        from torch.distributed.tensor import Replicate

        whole = [Replicate() if each.is_partial() else each for each in tensor.placements]
        result = tensor.detach().redistribute(placements=whole)
    return result


def share_of(tensor: Any) -> float:
    """In a sharded model, one over the number of ranks that hold the same part of a tensor."""
    cuts = enumerate(tensor.placements) if is_dtensor(tensor) else ()
    parts = math.prod(tensor.device_mesh.size(at) for at, each in cuts if hasattr(each, "dim"))
    return float(parts / torch.distributed.get_world_size())


def shared_squares(gradients: Iterable[Tensor | None]) -> list[Tensor]:
    """As `squared_norms`, for a sharded model: their sum over the ranks counts each value once."""
    by_share: dict[float, list[Tensor]] = {}
    for each in (each for each in gradients if each is not None):
        by_share.setdefault(share_of(each), []).append(without_partial_sums(each))
    return [square * share for share, alike in by_share.items() for square in squared_norms(alike)]


def non_finite(tensors: Iterable[Tensor | None]) -> dict[int, str]:
    """By their positions, the tensors that hold `NaN`, or else `inf`."""
    held = {at: v for at, each in enumerate(tensors) if (v := local_floats(each)) is not None}
    # A sum is the cheapest pass that shows both, but it may also overflow.
    sums = fetched([values.sum() for values in held.values()])
    suspects = (at for at, total in zip(held, sums, strict=True) if not math.isfinite(total))
    broken = (at for at in suspects if not held[at].isfinite().all())
    return {at: "NaN" if held[at].isnan().any() else "inf" for at in broken}


def registered(module: nn.Module) -> list[Node]:
    return [node for node in Tree(module).tensors if node.registered and not node.dropped]


class Soundness:
    """Knows which of a module's tensors hold NaN or inf on purpose, from how they start.

    A mask or an observer's extreme starts infinite, and a buffer may start as NaN to say "unset".
    A parameter that nothing uses may hold whatever `torch.empty` left in it.
    """

    def __init__(self, module: nn.Module) -> None:
        nodes = registered(module)
        self._shapes = {node.path: node.value.shape for node in nodes if not is_lazy(node.value)}
        at_start = non_finite(node.value for node in nodes)
        self._at_start = {nodes[at].path: what for at, what in at_start.items()}
        self._counts = {nodes[at].path: _count(nodes[at].value) for at in at_start}

    def spoiled(self, nodes: Sequence[Node]) -> list[tuple[Node, str]]:
        """Those of the module's tensors that are non-finite by accident, and what they hold."""
        # A forward may have assigned another tensor since the nodes were listed.
        now = [current(node) for node in nodes]
        found = ((nodes[at], now[at], what) for at, what in non_finite(now).items())
        return [(node, what) for node, held, what in found if not self._is_meant(node, held, what)]

    def _is_meant(self, node: Node, tensor: Tensor, what: str) -> bool:
        at_start = self._at_start.get(node.path)
        if node.kind == "parameter":
            return what == at_start and _count(tensor) <= self._counts[node.path]
        if node.parent is not None and in_family(node.parent, "norm"):
            return False
        if what == "NaN":
            return at_start == "NaN"
        is_rebuilt = self._shapes.get(node.path) != tensor.shape  # as a cached mask is
        return at_start is not None or is_rebuilt


def _count(tensor: Tensor) -> int:
    values = local_floats(tensor)
    return 0 if values is None else int((~values.isfinite()).sum())


def current(node: Node) -> Tensor:
    """The tensor that is at a node's place now."""
    owner, name = node.links[0]
    held = getattr(owner.value, name, None) if node.kind == "buffer" else None
    return held if isinstance(held, Tensor) else node.value
