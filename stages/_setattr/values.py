"""Which attributes may be set, and reading a recipe's value in the light of the one it replaces."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core._families import in_family
from trainprep.core._trace.fake import is_fake
from trainprep.core._walk import Tree
from trainprep.stages._setattr.words import Refusal, flag, scalar

MISSING: Any = object()
USE_REPLACE = "Use a `replace` stage to build the layer anew."

# Layers read these only to make their tensors.
_SIZES = re.compile(
    r"(in|out|num)_(features|channels)|num_(embeddings|classes|parameters|layers|heads)|n[fx]"
    r"|(embed|embedding|head)_dim|(input|hidden|proj|vocab|intermediate|kernel)_size|[kv]dim"
    r"|normalized_shape|groups|bidirectional|bias|(elementwise_)?affine"
)
_LISTED = 16


def is_target(value: Any) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def current(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping) and name in holder:
        return holder[name]
    if isinstance(holder, (list, tuple)) and name.isdecimal():
        return holder[int(name)] if int(name) < len(holder) else MISSING
    return MISSING if type(holder) is dict else getattr(holder, name, MISSING)


def shown(value: Any) -> Any:
    """A value as the manifest records it."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        if is_fake(value) or value.is_meta or value.is_complex() or value.numel() > _LISTED:
            return f"tensor{list(value.shape)}"
        return value.tolist()
    if isinstance(value, (list, tuple)):
        return [shown(item) for item in value]
    if type(value) is dict:
        return {str(key): shown(item) for key, item in value.items()}
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, (int, float)):
        return float(value)
    return str(getattr(value, "__name__", type(value).__name__))


def coerced(value: Any, old: Any) -> Any:
    """`value` in the form of `old`: a float for a float, a tuple for a tuple, and so on."""
    if isinstance(old, str) or is_target(value):
        return value
    if old is MISSING:
        return None if value == "None" else value
    value = scalar(value)
    if value is None or old is None:
        return value
    if isinstance(old, bool):
        return flag(value)
    if isinstance(old, torch.dtype):
        if not isinstance(dtype := getattr(torch, str(value), None), torch.dtype):
            raise Refusal(f"should be a dtype such as float32, got {value!r}.")
        return dtype
    if isinstance(old, tuple) and isinstance(value, (int, float)):
        return (value,) * len(old)
    if isinstance(old, (tuple, int)) and isinstance(value, list):  # pooling takes 2 or (2, 2)
        return tuple(value)
    if isinstance(old, (int, float)):
        if not isinstance(value, (int, float)) or (isinstance(value, bool) and old not in (0, 1)):
            raise Refusal(f"is the number {old!r}, and cannot become {value!r}.")
        return float(value) if isinstance(old, float) else value
    if callable(old) and not isinstance(old, Tensor) and not inspect.ismethod(old):
        hint = "Name a function as `{_target_: torch.nn.functional.gelu, _partial_: true}`."
        raise Refusal(f"is a function, and cannot become {value!r}.", hint)
    return value


def as_tensor(value: Any, old: Tensor) -> Tensor:
    """The numbers that fill `old`."""
    if value is None or is_target(value):
        raise Refusal("is a tensor, which cannot be removed or swapped.", USE_REPLACE)
    if nn.parameter.is_lazy(old):
        raise Refusal("is a lazy tensor, without a shape yet.", "Run an `init` stage first.")
    try:
        numbers = torch.tensor(value, dtype=torch.float64)
        numbers.expand(old.shape)
    except (TypeError, ValueError, RuntimeError):
        text = f"is a tensor of shape {list(old.shape)}, which {value!r:.60} does not fill."
        raise Refusal(text, "Give one number, or a list of that shape.") from None
    if isinstance(value, bool) and old.dtype != torch.bool:
        raise Refusal("is a tensor, not a switch.", USE_REPLACE)
    if not (old.is_floating_point() or old.is_complex()) and numbers.frac().ne(0).any():
        raise Refusal(f"is a tensor of {shown(old.dtype)}, which cannot hold {value!r:.60}.")
    return numbers if old.is_floating_point() else torch.tensor(value)


def check(layer: nn.Module, holder: Any, name: str, old: Any, new: Any) -> None:
    """Raise Refusal where setting the attribute would fail, or would silently do nothing."""
    declared = inspect.getattr_static(type(holder), name, None)
    if isinstance(declared, property) and (declared.fset is None or isinstance(old, Tensor)):
        raise Refusal("is computed from other attributes, and cannot be set.")
    if inspect.isfunction(declared):
        hint = "Write `training: false` for eval mode." if name in ("eval", "train") else ""
        raise Refusal("is a method.", hint)
    if isinstance(old, Tensor):
        as_tensor(new, old)
        return
    if isinstance(holder, tuple):
        raise Refusal("is part of a tuple.", "Set the whole tuple, as a list.")
    if old is not MISSING and new != old and _SIZES.fullmatch(name) and _has_weights(layer):
        raise Refusal("sizes the layer's tensors, which setting it would not change.", USE_REPLACE)
    if name == "track_running_stats" and new and current(holder, "running_mean") is None:
        raise Refusal("has no effect, as the layer was built without statistics.", USE_REPLACE)
    is_rate = name == "p" and isinstance(holder, nn.Module) and in_family(holder, "dropout")
    if is_rate and not (isinstance(new, (int, float)) and 0 <= new <= 1):
        raise Refusal(f"is a probability, and cannot become {new!r}.")


def _has_weights(layer: nn.Module) -> bool:
    return bool(Tree(layer).tensors) or hasattr(layer, "affine") or in_family(layer, "norm")
