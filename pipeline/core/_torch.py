"""Every use of torch's semi-private interfaces, so that an upgrade has one file to check."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "copy_on_write",
    "tree_leaves",
    "tree_map_only",
]


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A copy that takes memory only once it is written; None if the storage does not allow it."""
    # Memory that NumPy or a mapped file owns is not resizable, and must keep its address.
    if tensor.layout != torch.strided or not tensor.untyped_storage().resizable():
        return None
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:
        return None


def default_store() -> "torch.distributed.Store":
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


@contextmanager
def unobserved() -> Iterator[None]:
    """Run a recorder's own operations without function modes and without autocast."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def has_values(tensor: Tensor) -> bool:
    """False for meta tensors, for dispatching subclasses (placeholders, shards) and under vmap."""
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (dispatches or wrapped or tensor.is_meta)


def write_count(tensor: Tensor) -> int:
    """Goes up with every in-place write to the tensor, or to a view of it."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def step_hooks(tensor: Tensor) -> dict[int, object]:
    """The live table of `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks or {}
