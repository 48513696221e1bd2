"""A forward, or a backward, that leaves no trace on the model or the process."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core._random import isolated_rng
from trainprep.core._torch import copy_on_write
from trainprep.core._walk import Node, Tree

# A parameter that cannot be copied lazily is copied outright up to this size. Larger ones are
# mapped checkpoints, where a copy would double the model's memory.
_COPY_LIMIT = 1 << 22


@contextmanager
def probe(
    model: nn.Module,
    *,
    seed: int = 0,
    training: bool | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Iterator[Tree]:
    """Let the block run `model` freely, then undo it all, also after an error.

    Undone are writes to parameters, buffers and `.grad`, attributes and hooks set on modules,
    modes, and the random state. Tensors keep their identity but get other storage inside the
    block. Compiled modules run eagerly, so that hooks fire and nothing is compiled.

    Args:
        seed: the random state that the block starts from.
        training: the mode to call `model.train` with; None keeps each module's own.
        device, dtype: where the tensors are, and the floats' type, inside the block.
    """
    tree = Tree(model)
    with ExitStack() as undo:
        for node in tree.modules:
            undo.enter_context(_kept_attributes(node.value))
        with torch.inference_mode(False):
            for node in tree.tensors:
                if type(node.value) in (Tensor, nn.Parameter) and node.value.is_leaf:
                    undo.enter_context(_scratch_data(node, device, dtype))
        # After the move, which may be what starts CUDA and its generators.
        undo.enter_context(isolated_rng(seed))
        if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        if training is not None:
            tree.root.value.train(training)
        yield tree


@contextmanager
def _kept_attributes(module: nn.Module) -> Iterator[None]:
    # The first forward of a lazy layer is its construction, which cannot be taken back.
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        training = module.training
        try:
            yield
        finally:
            module.training = training
        return
    attributes = dict(module.__dict__)
    contents: list[tuple[Any, Any]] = [
        (held, copy.copy(held) if held else ())
        for held in attributes.values()
        if isinstance(held, (dict, list, set))
        and type(held).__module__ in ("builtins", "collections")
    ]
    try:
        yield
    finally:
        module.__dict__.clear()
        module.__dict__.update(attributes)
        for held, content in contents:
            held.clear()
            (held.extend if isinstance(held, list) else held.update)(content)


@contextmanager
def _scratch_data(
    node: Node, device: torch.device | None, dtype: torch.dtype | None
) -> Iterator[None]:
    tensor = node.value
    data, grad, requires_grad = tensor.data, tensor.grad, tensor.requires_grad
    scratch = data
    if node.registered and not data.is_meta:  # as Module.to would
        scratch = data.to(device, dtype if data.is_floating_point() else None)
    if scratch is data and not data.is_meta:
        lazy = copy_on_write(data) if node.kind == "parameter" else None
        if lazy is not None:
            scratch = lazy
        elif node.kind != "parameter" or data.numel() <= _COPY_LIMIT:
            scratch = data.clone()
        del lazy
    tensor.grad, tensor.data = None, scratch
    del scratch
    try:
        yield
    finally:
        tensor.grad = None
        tensor.data = data
        tensor.grad = grad
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)


def placement(model: nn.Module) -> tuple[torch.device | None, torch.dtype | None]:
    """The device of the model's first tensor, and the dtype of its first float."""
    tree = Tree(model)
    tensors = [node.value for node in tree.parameters or tree.tensors]
    device = tensors[0].device if tensors else None
    return device, next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
