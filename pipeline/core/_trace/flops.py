"""Floating-point operations of matrix products, convolutions, attention and recurrences."""

import math
from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import flop_registry


def _attention(query: Any, key: Any, value: Any, *_: Any) -> Any:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrence(steps: Any, *weights: Any) -> Any:
    return 2 * math.prod(steps.shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2)


#: Kernels that torch's own table leaves out.
_MORE: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mkldnn_rnn_layer": lambda steps, ih, hh, *_: _recurrence(steps, ih, hh),
    "_cudnn_rnn": lambda steps, weights, *_: _recurrence(steps, *weights),
    "_grouped_mm": lambda left, right, *_: 2 * left.numel() * right.shape[-1],
}


def flops_of(op: Any, args: Any, kwargs: dict[str, Any], output: Any) -> int:
    packet = getattr(op, "overloadpacket", None)
    if packet in flop_registry:
        count = flop_registry[packet](*args, **kwargs, out_val=output)
    elif (formula := _MORE.get(getattr(packet, "__name__", ""))) is not None:
        count = formula(*args)
    else:
        return 0
    return count if type(count) is int else 0  # on fake tensors a size may be unknown
