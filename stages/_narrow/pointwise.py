"""How labels pass through elementwise operators, pooling, reductions and norms."""

import re

import torch
from torch import nn

from trainprep.core import tensors_in
from trainprep.core._layers.activations import ACTIVATIONS
from trainprep.stages._narrow.labels import Maps, aligned, along, varying
from trainprep.stages._narrow.moves import Rule
from trainprep.stages._narrow.step import Step

_SAME = "clone to_copy detach alias lift_fresh copy fill zero where masked_fill tril triu"
_SAME += " bernoulli uniform normal native_dropout prelu_kernel log_sigmoid_forward"
_SAME += " rrelu_with_noise floor_divide polar complex"
_REDUCTIONS = "mean sum nansum prod amax amin max min any all logsumexp var std var_mean std_mean"
_REDUCTIONS += " argmax argmin"
#: By name, the position of the argument `dim`.
REDUCTIONS = {**dict.fromkeys(_REDUCTIONS.split(), 1), "linalg_vector_norm": 2, "norm": 2}
SHARES = [name for name, traits in ACTIVATIONS.items() if traits.normalises] + ["safe_softmax"]
_ALONG = {**dict.fromkeys((*SHARES, "cumsum", "cumprod", "sort"), 1), "topk": 2}
_SPATIAL = re.compile(r"(pool|upsample_[a-z_]+|(reflection|replication)_pad|sampler_)(?P<dims>\d)d")
_BATCH_NORM = re.compile(r"batch_norm(_legit)?(_no_training|_with_update|_no_update)?$")


def rule_for(step: Step) -> Rule | None:
    name = step.name
    if name in _RULES and (name not in ("max", "min") or len(step.tensors) == 1):
        return _RULES[name]
    is_pointwise = torch.Tag.pointwise in getattr(step.call.function, "tags", ())
    if is_pointwise or name in ACTIVATIONS or name.endswith("_like"):
        return _elementwise
    if _BATCH_NORM.search(name):
        return _batch_norm
    return _spatial if _SPATIAL.search(name) else None


def _elementwise(step: Step) -> list[Maps]:
    outputs = tensors_in(step.call.output)
    if len(step.tensors) == 1:
        maps = step.maps(step.tensors[0])
    else:
        operands = step.tensors
        if step.name == "copy" and not step.maps(operands[0]):
            operands = operands[1:]  # what an empty tensor happens to hold says nothing
        maps = step.elementwise(operands, outputs[0].ndim)
        if step.name == "add" and not step.links.closed:
            _note_stream(step)
    return [maps if output.shape == outputs[0].shape else () for output in outputs]


def _note_stream(step: Step) -> None:
    """The sum of two layers' outputs is a residual stream, unless they are parts of one layer."""
    layer = None if step.layer is None else step.layer.value
    is_one_layer = isinstance(layer, nn.RNNCellBase) or hasattr(layer, "out_features")
    if is_one_layer or any(map(step.is_weight, step.tensors)):
        return
    ndim = step.output.ndim
    first, second = ([aligned(m, ndim) for m in step.maps(t)] for t in step.tensors[:2])
    for one in first:
        for other in second:
            if one.shape == other.shape:
                step.links.note("stream", one[one != other])
    for maps, other_maps, other in zip(
        (first, second), (second, first), step.tensors[1::-1], strict=True
    ):
        if not other_maps and other.shape == step.output.shape:  # such as the model's input
            for labels in maps:
                step.links.note("stream", labels)


def _spatial(step: Step) -> Maps:
    found = _SPATIAL.search(step.name)
    assert found is not None
    for other in step.tensors[1:]:
        step.without(step.maps(other), range(1, other.ndim))
    return step.folded(step.maps(step.args[0]), range(-int(found["dims"]), 0))


def statistic_dims(step: Step) -> list[int]:
    """The dimensions of the first argument over which the operator takes a statistic."""
    if not step.tensors or step.tensors[0] is not step.args[0]:
        return []
    ndim, name = step.args[0].ndim, step.name
    if name in REDUCTIONS and len(step.tensors) == 1:
        dims = step.argument(REDUCTIONS[name], "dim")
        dims = [dims] if type(dims) is int else dims if isinstance(dims, (list, tuple)) else []
        return [dim % max(ndim, 1) for dim in dims] or list(range(ndim))
    if name in ("native_layer_norm", "fused_rms_norm"):
        return list(range(ndim - len(step.args[1]), ndim))
    if name == "native_group_norm":
        return [1] if step.args[6] == 1 else []
    if name == "weight_norm_interface":
        return [dim for dim in range(ndim) if dim != step.argument(2, "dim", 0)]
    return [0, *range(2, ndim)] if _BATCH_NORM.search(name) else []


def _normalised(step: Step) -> Maps:
    """A statistic over all channels is taken over the kept ones. One per head needs whole heads."""
    dims = statistic_dims(step)
    maps = step.maps(step.args[0])
    return step.alive(m if len(varying(m)) == 1 else step.links.fold(m, dims) for m in maps)


def _reduction(step: Step) -> list[Maps]:
    dims = statistic_dims(step)
    given = _normalised(step)
    maps = [m for m in given if all(m.shape[dim] == 1 for dim in dims)]
    outputs = tensors_in(step.call.output)
    if outputs[-1].dtype == torch.long:  # it tells a position
        step.without(given, dims)
    if outputs[0].ndim < step.args[0].ndim:
        maps = [labels.squeeze(dims) for labels in maps]
    return [tuple(maps)] * len(outputs)


def _layer_norm(step: Step) -> Maps:
    gains = (labels for tensor in step.tensors[1:] for labels in step.maps(tensor))
    return step.merged((*_normalised(step), *gains), step.output.ndim)


def _per_channel(step: Step, maps: Maps) -> Maps:
    ndim = step.output.ndim
    own = [along(labels, 1, ndim) for tensor in step.tensors[1:] for labels in step.maps(tensor)]
    if all(labels.shape[1] == 1 for labels in maps):
        step.pin(own, "with an input or a constant of their size", expected=True)
        return maps
    return step.merged((*maps, *own), ndim)


def _batch_norm(step: Step) -> Maps:
    return _per_channel(step, _normalised(step))


def _group_norm(step: Step) -> Maps:
    """Of several groups, whole ones go."""
    groups, ndim = step.args[6], step.output.ndim
    maps = step.folded(step.maps(step.args[0]), range(2, ndim))
    for labels in maps:
        if groups > 1 and labels.shape[1] > 1:
            step.links.fold(labels.reshape(len(labels), groups, -1), [2])
    return _per_channel(step, maps)


def _along(step: Step) -> list[Maps]:
    dim = step.argument(_ALONG[step.name], "dim", -1)
    return [step.folded(step.maps(step.args[0]), [dim])] * len(tensors_in(step.call.output))


def _glu(step: Step) -> Maps:
    dim = step.argument(1, "dim", -1)
    maps = step.maps(step.args[0])
    return tuple(step.links.join(*m.chunk(2, dim)) if m.shape[dim] > 1 else m for m in maps)


def _as_complex(step: Step) -> Maps:
    return tuple(labels.squeeze(-1) for labels in step.folded(step.maps(step.args[0]), [-1]))


def _as_real(step: Step) -> Maps:
    return tuple(labels.unsqueeze(-1) for labels in step.maps(step.args[0]))


def _fourier(step: Step) -> Maps:
    return step.without(step.maps(step.args[0]), step.args[1])


def _fresh(step: Step) -> Maps:
    return ()


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME.split(), _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(_ALONG, _along),
    **dict.fromkeys(("native_layer_norm", "fused_rms_norm", "weight_norm_interface"), _layer_norm),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_empty"), _fresh),
    **dict.fromkeys(("fft_r2c", "fft_c2r", "fft_c2c"), _fourier),
    "native_group_norm": _group_norm,
    "glu": _glu,
    "view_as_complex": _as_complex,
    "view_as_real": _as_real,
}
