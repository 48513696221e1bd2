"""What a function of each value alone computes, found by running it on a grid of values."""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainprep._compat.torch import (
    buffer_table,
    child_table,
    no_dispatch_modes,
    parameter_table,
    unobserved,
)
from trainprep.core._layers.activations import (
    ACTIVATIONS,
    FORMULAS,
    Activation,
    has_library_forward,
    named_activation,
)
from trainprep.core._layers.code import only_computes
from trainprep.core._trace.tracer import FunctionCall, Listener, trace
from trainprep.core._values import ATOMS
from trainprep.core._walk import Tree

#: GELU's approximation by tanh is within 5e-4 of it.
_TOLERANCE = 2e-3
#: Operators without torch's `pointwise` tag that do not mix values either.
_HARMLESS = {"to_copy", "scalar_tensor", "lift_fresh", "detach", "alias", "empty_like"}
_HARMLESS |= {"zeros_like", "ones_like", "full_like", "log_sigmoid_forward", *ACTIVATIONS}
_BARE = frozenset(vars(nn.Module())) - {"training"}


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Compute with real tensors on the CPU, unseen by any trace or fake mode around the block."""
    with unobserved(), no_dispatch_modes(), torch.no_grad():
        yield


def grid() -> Tensor:
    return torch.linspace(-8, 8, 1601, dtype=torch.float64, device="cpu")


def is_line(curve: Tensor) -> bool:
    first, last = float(curve[0]), float(curve[-1])
    line = (first + last) / 2 + grid() * (last - first) / 16
    return bool((curve.double() - line).abs().max() <= 1e-5 * max(abs(first), abs(last)))


def activation_of(curve: Tensor) -> Activation | None:
    """The activation that gives `curve` on the grid. None for a line, or values not finite."""
    x = grid()
    if curve.shape != x.shape or not curve.is_floating_point() or not curve.isfinite().all():
        return None
    if is_line(curve):
        return None

    def is_near(other: Tensor) -> bool:
        return bool((curve - other).abs().max() < _TOLERANCE)

    for name, formula in FORMULAS.items():
        if is_near(formula(x)):
            return Activation(name)
    slope = round(float(curve[0] / x[0]), 6)
    if is_near(F.leaky_relu(x, slope)):
        return Activation("leaky_relu", slope)
    density = torch.softmax(-x.square() / 2, 0)
    gain = float((density * curve.square()).sum().rsqrt())
    return Activation("measured", measured_gain=round(gain, 4)) if gain < torch.inf else None


def module_activation(module: nn.Module) -> Activation | None:
    """The activation that a module is: by name if a library wrote it, or else by what it does."""
    named = named_activation(module)
    if named and has_library_forward(module):
        return named
    return measured_activation(module) or named


def measured_activation(module: nn.Module) -> Activation | None:
    """What a layer without tensors or sublayers computes, if that is a curve of its one input."""
    cls: type = type(module)
    if not _takes_one_input(cls) or parameter_table(module) or buffer_table(module):
        return None
    if child_table(module):
        return None
    state = tuple(item for item in vars(module).items() if item[0] not in _BARE)
    if all(type(value) in ATOMS for _, value in state):
        return _measured_once(cls, state)
    return _measured(module)


@functools.lru_cache(maxsize=1024)
def _takes_one_input(cls: Any) -> bool:
    forward = inspect.getattr_static(cls, "forward")
    if not isinstance(forward, types.FunctionType) or cls.__module__.startswith("torch."):
        return False
    arguments = list(inspect.signature(forward).parameters.values())[1:]
    return sum(argument.default is argument.empty for argument in arguments) == 1


@functools.lru_cache(maxsize=1024)
def _measured_once(cls: Any, state: tuple[tuple[str, Any], ...]) -> Activation | None:
    module = object.__new__(cls)
    vars(module).update(vars(nn.Module()), **dict(state))
    return _measured(module)


class _OnlyPointwise(Listener):
    """Stops a forward before it draws, mixes values or talks to other ranks."""

    def enter_operator(self, call: FunctionCall) -> None:
        tags, name = call.function.tags, call.name.partition(".")[0].strip("_")
        is_pointwise = torch.Tag.pointwise in tags or name in _HARMLESS
        if not is_pointwise or torch.Tag.nondeterministic_seeded in tags:
            raise NotImplementedError


def _measured(module: nn.Module) -> Activation | None:
    def run() -> Activation | None:
        x = grid()
        with trace(nn.Identity(), _OnlyPointwise()):
            curve = type(module).forward(module, x)
        return activation_of(curve)

    if len(Tree(module).nodes) > 1 or not only_computes(module):
        return None
    # Whatever fails on a plain row of numbers is no activation.
    with aside(), contextlib.suppress(Exception):
        return contextvars.Context().run(run)  # a forward around this one must not see the error
    return None
