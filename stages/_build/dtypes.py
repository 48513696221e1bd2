"""Build's `dtype`: giving a model its floating-point type, one tensor at a time."""

import re
from typing import Any

import torch
from torch import nn

from trainprep._compat.torch import dispatches
from trainprep.core._configs import configs_in, kept_in_float32, pretrained_parts
from trainprep.core._errors import listing
from trainprep.core._trace.fake import is_fake
from trainprep.core._walk import Node, Tree
from trainprep.stages._build.adapters import Adapters

_FREQUENCIES = re.compile(r"freq|^bands$|^periods$")


def told_to_transformers(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any] | None:
    """The recipe's `model` with the dtype, if `from_pretrained` can convert as it reads."""
    if not re.fullmatch(r"transformers\..*\.from_pretrained", str(config.get("_target_"))):
        return None
    others = {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
    return others | {"dtype": str(dtype).removeprefix("torch.")}


def dtypes_for(tree: Tree, dtype: torch.dtype) -> dict[Node, torch.dtype]:
    """The type of each parameter and buffer that has a plain floating-point one."""
    nodes = [node for node in tree.tensors if node.kind != "tensor" and _is_plain_float(node)]
    if dtype.itemsize >= 4:
        return dict.fromkeys(nodes, dtype)
    exact = kept_in_float32(tree, dtype)
    adapters = Adapters(dict.fromkeys(node.path for node in nodes)).layers
    exact |= {node for node in nodes if node.path in adapters or _holds_frequencies(node)}
    return {node: torch.float32 if node in exact else dtype for node in nodes}


def _is_plain_float(node: Node) -> bool:
    tensor = node.value
    is_quantised = tensor.dtype.itemsize == 1 or (dispatches(tensor) and not is_fake(tensor))
    return bool(tensor.dtype.is_floating_point and not is_quantised and not node.dropped)


def _holds_frequencies(node: Node) -> bool:
    """A position multiplies them, and their rounding error with them."""
    is_named = node.kind == "buffer" and _FREQUENCIES.search(node.name)
    return bool(is_named and not nn.parameter.is_lazy(node.value) and node.value.ndim == 1)


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Each tensor stays the same object, so ties and optimizers hold."""
    tree = Tree(model)
    for node, wanted in dtypes_for(tree, dtype).items():
        tensor = node.value
        if tensor.dtype != wanted:
            gradient, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.to(wanted)
            tensor.grad = None if gradient is None else gradient.to(wanted)
    for part in pretrained_parts(tree):
        for _, config in configs_in(part.value.config):
            config.dtype = dtype


def described(tree: Tree, name: str, handed_in: bool) -> str:
    """A line for the summary."""
    dtype = getattr(torch, name)
    planned = dtypes_for(tree, dtype)
    dtypes = planned if handed_in else {node: node.value.dtype for node in planned}
    others = [node.path for node, each in dtypes.items() if each != dtype]
    return f"dtype {name}" + (f"; kept in float32: {listing(others, 3)}" if others else "")
