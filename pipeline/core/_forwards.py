"""Changing what one module computes, while it keeps its class and its forward's signature."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn

from trainprep.core._walk import Node

WrapperT = TypeVar("WrapperT", bound="WrappedForward")
#: The attributes that `leave_fast_path` sets.
FAST_PATH_SWITCHES = ("activation_relu_or_gelu", "use_nested_tensor")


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


def wrappers(forward: Any, kind: type[WrapperT]) -> Iterator[WrapperT]:
    """The wrappers of this kind that a module's `forward` is made of, outermost first."""
    while forward is not None:
        if isinstance(forward, kind):
            yield forward
        forward = getattr(forward, "inner", None)


def is_wrapped_by(module: nn.Module, kind: type[WrappedForward]) -> bool:
    return any(wrappers(vars(module).get("forward"), kind))


def leave_fast_path(edited: Node) -> None:
    """Make torch's encoder layer call its parts: in eval mode it may run a fused copy of them."""
    if not isinstance(edited.value, nn.TransformerEncoderLayer):
        return
    edited.value.activation_relu_or_gelu = 0
    for encoder in (node.value for layers, _ in edited.links for node, _ in layers.links):
        if isinstance(encoder, nn.TransformerEncoder):
            encoder.use_nested_tensor = False
