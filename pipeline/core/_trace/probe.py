"""A forward, or a backward, that leaves no trace on the model or the process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from trainprep._compat.torch import copy_on_write, eager, has_values, step_hooks
from trainprep.core._random import isolated_rng
from trainprep.core._shards import is_dtensor, local
from trainprep.core._trace.sharded import resharded
from trainprep.core._trace.snapshot import kept_attributes
from trainprep.core._walk import Node, Tree

# A parameter that cannot be copied lazily is copied outright up to this size. Larger ones are
# mapped checkpoints, where a copy would double the model's memory.
_COPY_LIMIT = ContextVar("copy_limit", default=1 << 22)
#: Converts a tensor to a probe's device and dtype.
_Place = Callable[[Tensor], Tensor]
#: A probe's lazy copies, one for each storage and dtype.
_Copies = dict[tuple[torch.UntypedStorage, torch.dtype], Tensor | None]


@contextmanager
def probe(
    model: nn.Module,
    *,
    seed: int = 0,
    training: bool | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    stay_lazy: bool = False,
) -> Iterator[Tree]:
    """Let the block run `model` freely, then undo it all, also after an error.

    Undone are writes to parameters, buffers and `.grad`, attributes and hooks set on modules,
    modes, and the random state, with that of generators which modules hold. Tensors keep their
    identity but get other storage inside the block. Compiled modules run eagerly, so that hooks
    fire and nothing is compiled. Neither SyncBatchNorm nor a DDP wrapper waits for another rank.
    A sharded model's forward does, and its shards keep their storage.

    Args:
        seed: the random state that the block starts from.
        training: the mode to call `model.train` with; None keeps each module's own.
        device, dtype: where the tensors are, and the floats' type, inside the block.
        stay_lazy: also undo the first forward of lazy layers, which otherwise constructs them.
    """

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    with resharded(Tree(model)) as tree, ExitStack() as undo:
        # Autocast keeps its casts of the weights for as long as a caller's own block is open.
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        modules = [node.value for node in tree.modules]
        free: set[Any] = {m for m in modules if isinstance(m, LazyModuleMixin) and not stay_lazy}
        undo.enter_context(kept_attributes(m for m in modules if m not in free))
        for module in free:
            undo.callback(setattr, module, "training", module.training)
        copies: _Copies = {}
        with torch.inference_mode(False):
            for node in tree.tensors:
                if node.dropped:
                    _move_placeholder(node, place)
                elif is_lazy(node.value):
                    if stay_lazy:
                        undo.enter_context(kept_lazy(node.value, place))
                elif is_dtensor(node.value) and node.value.is_leaf:
                    undo.enter_context(_scratch_gradient(node.value))
                    if node.kind != "parameter" or _is_renormed(node):
                        shard = local(node.value).data
                        undo.callback(shard.copy_, shard.clone())
                elif has_values(node.value) and node.value.is_leaf:
                    # An inference tensor has no version counter, which other data would need.
                    with torch.inference_mode(node.value.is_inference()):
                        undo.enter_context(_scratch_data(node, _scratch(node, place, copies)))
        copies.clear()  # a forward that gives tensors new memory must be able to free the old
        # After the move, which may be what starts CUDA and its generators.
        undo.enter_context(isolated_rng(seed))
        undo.enter_context(eager())
        if training is not None:
            tree.root.value.train(training)
        for node in tree.modules:
            _run_alone(node.value)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            for wrapper in model.modules():
                if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                    # Its own forward broadcasts buffers, and then waits for a backward.
                    undo.enter_context(kept_attributes([wrapper]))
                    vars(wrapper)["forward"] = wrapper.module
        yield tree


def _move_placeholder(node: Node, place: _Place) -> None:
    """A placeholder is a plain attribute, so the old one comes back with its module's others."""
    moved = place(node.value)
    vars(moved).update({**vars(node.value), **vars(moved)})
    for owner, name in node.links:
        if name in vars(owner.value):
            vars(owner.value)[name] = moved


def _run_alone(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        weights = filter(has_values, module.parameters(recurse=False))
        if len({weight.untyped_storage() for weight in weights}) > 1:
            module.flatten_parameters()  # cuDNN wants the scratch weights in one block again
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and isinstance(module, nn.SyncBatchNorm) and module.training:
        # Without running statistics, eval mode uses the batch's, but gathers none from others.
        module.training, module.running_mean, module.running_var = False, None, None


@contextmanager
def kept_lazy(tensor: Tensor, place: _Place = lambda data: data) -> Iterator[None]:
    """After the block, make a lazy tensor lazy again."""
    cls, data = type(tensor), tensor.data
    tensor.data = place(data)
    try:
        yield
    finally:
        if not is_lazy(tensor):
            tensor.grad = None
        tensor.data, tensor.__class__ = data, cls


def _scratch(node: Node, place: _Place, copies: _Copies) -> Tensor:
    """Data with the tensor's values that the block may write to, unless it is large and mapped."""
    data: Tensor = node.value.data
    if node.registered and (moved := place(data)) is not data:
        return moved
    # A lazy copy is completed by copying bytes, which only these two devices are known to do.
    if node.kind != "parameter" or not (data.is_cpu or data.is_cuda):
        return data.clone()
    if (lazy := _lazy_copy(data, copies)) is not None:
        return lazy
    return data.clone() if _is_renormed(node) or data.numel() <= _COPY_LIMIT.get() else data


@contextmanager
def copying_at_most(values: int) -> Iterator[None]:
    """For the block, probes leave larger mapped parameters in place, and undo no write to them."""
    token = _COPY_LIMIT.set(values)
    try:
        yield
    finally:
        _COPY_LIMIT.reset(token)


def _is_renormed(node: Node) -> bool:
    """Whether it is an embedding's table, which the forward writes to."""
    return any(getattr(owner.value, "max_norm", None) for owner, _ in node.links)


def _lazy_copy(data: Tensor, copies: _Copies) -> Tensor | None:
    """Views of one storage, as a cuDNN RNN's weights are, would otherwise each copy all of it."""
    if data.layout != torch.strided or data.is_nested:
        return copy_on_write(data)
    key = data.untyped_storage(), data.dtype
    if key not in copies:
        copies[key] = copy_on_write(data)
        return copies[key]
    first = copies[key]
    place = data.shape, data.stride(), data.storage_offset()
    return None if first is None else first.as_strided(*place)


@contextmanager
def _scratch_data(node: Node, scratch: Tensor) -> Iterator[None]:
    tensor, data = node.value, node.value.data
    with _scratch_gradient(tensor):
        tensor.data = scratch
        del scratch  # this frame lasts as long as the probe
        try:
            yield
        finally:
            tensor.grad = None
            tensor.data = data


@contextmanager
def _scratch_gradient(tensor: Tensor) -> Iterator[None]:
    grad, requires_grad = tensor.grad, tensor.requires_grad
    # These hooks step an optimizer during the backward, whose state no probe could put back.
    hooks = step_hooks(tensor)
    steps = dict(hooks)
    tensor.grad = None
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(steps)
        tensor.grad = grad
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)


def placement(model: nn.Module) -> tuple[torch.device | None, torch.dtype | None]:
    """The device of the model's first tensor, and the dtype of its first float."""
    tree = Tree(model)
    tensors = [node.value for node in tree.parameters or tree.tensors]
    device = tensors[0].device if tensors else None
    return device, next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
