"""A user's own function as a scheme."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainprep._protocol import Context
from trainprep.core._errors import RecipeError, did_you_mean, problem
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.stages._init.slots import Slot

#: What a function gets besides the tensor, if it has an argument of that name.
_OFFERED = ("module", "path", "fan_in", "fan_out")


def function_of(config: dict[str, Any], context: Context, key: str) -> Callable[..., Any]:
    """The function with its arguments bound, checked as far as its signature allows."""
    target = config["_target_"]
    function: Callable[..., Any] = context.instantiate({**config, "_partial_": True}, key)
    if isinstance(_unbound(function)[0], type):
        function = context.instantiate({**config, "_partial_": False}, key)
        if not callable(function):
            raise RecipeError(problem(key, f"a {target} cannot be called on a tensor."))
    inner, args, keywords = _unbound(function)
    if signature := _signature(inner):
        try:
            signature.bind(*args, None, **dict.fromkeys(_wanted(function)), **keywords)
        except TypeError as error:
            unknown = [name for name in keywords if name not in signature.parameters]
            hint = did_you_mean(unknown[0], list(signature.parameters)[1:]) if unknown else ""
            text = f"{target} cannot be called with a tensor and these keys: {error}."
            raise RecipeError(problem(key, text, hint)) from None
    return function


def _unbound(function: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """What nested partials call, and with which arguments."""
    if not isinstance(function, functools.partial):
        return function, (), {}
    inner, args, keywords = _unbound(function.func)
    return inner, (*args, *function.args), keywords | function.keywords


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return None


def _wanted(function: Callable[..., Any]) -> list[str]:
    inner, args, keywords = _unbound(function)
    signature = _signature(inner)
    names = list(signature.parameters)[len(args) + 1 :] if signature else []
    return [name for name in names if name in _OFFERED and name not in keywords]


def fill_with(function: Callable[..., Any], slot: Slot, seed: int) -> None:
    """Call `function` on the tensor. It writes in place, or returns the values."""
    tensor, layout = slot.tensor, slot.layout
    fans = layout.fans() if len(layout.single) > 1 else (None, None)
    offered = dict(zip(_OFFERED, (slot.layer.value, slot.path, *fans), strict=True))
    with isolated_rng(derive_seed(seed, "init", slot.path)):
        result = function(tensor, **{name: offered[name] for name in _wanted(function)})
    if not isinstance(result, Tensor) or result is tensor:
        return
    if not _same_memory(result, tensor):  # a view is what an in-place call happened to return
        if result.shape != tensor.shape:
            raise ValueError(f"it returned shape {list(result.shape)}, not {list(tensor.shape)}")
        tensor.copy_(result)


def _same_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
