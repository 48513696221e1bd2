"""Changing what one module computes, while it keeps its class and its forward's signature."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


class WrappedForward:
    """Stands in for one module's `forward`, around whatever was there. Pickled models hold it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        #: The instance's earlier forward; None for its class's.
        self.inner: Callable[..., Any] | None = module.__dict__.get("forward")

    def run_inner(self, *args: Any, **kwargs: Any) -> Any:
        if self.inner is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.inner(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What `inspect.signature` reads."""
        return self.inner or type(self.module).forward.__get__(self.module)

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __code__(self) -> Any:
        """torch.export and transformers read argument names from it."""
        return inspect.unwrap(type(self.module).forward).__code__


class EvalForward(WrappedForward):
    """Runs a module's own code as in eval mode: the only way to stop a hard-coded dropout rate."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.module.training:
            return self.run_inner(*args, **kwargs)
        self.module.training = False
        try:
            return self.run_inner(*args, **kwargs)
        finally:
            self.module.training = True


def is_wrapped_by(module: nn.Module, kind: type[WrappedForward]) -> bool:
    forward = module.__dict__.get("forward")
    while forward is not None and not isinstance(forward, kind):
        forward = getattr(forward, "inner", None)
    return forward is not None


def leave_fast_path(model: nn.Module, edited: nn.Module) -> None:
    """Make torch's encoder layer call its parts: in eval mode it may run a fused copy of them."""
    if not isinstance(edited, nn.TransformerEncoderLayer):
        return
    edited.activation_relu_or_gelu = 0
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and edited in module.layers:
            module.use_nested_tensor = False
