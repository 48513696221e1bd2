"""Whether a claim can be carried out on its tensor."""

import torch
from torch import nn

from trainprep._protocol import Context
from trainprep.stages._init.claims import Claim
from trainprep.stages._init.draws import is_drawable
from trainprep.stages._init.schemes import CONSTANTS, Misfit, Part, needs_matrix, parts_of

_NARROW = "Narrow the rule with `type` or `exclude`."


def misfit(claim: Claim, context: Context) -> str | None:
    """Why the claim cannot be carried out, then a line for each hint."""
    slot, scheme = claim.slot, claim.settings["scheme"]
    if slot.reparam and slot.reparam.kind not in ("weight_norm", "spectral_norm"):
        return (
            f"The layer computes it through {slot.reparam.kind}, and would not use a draw as it "
            f"is.\nExclude it, or name the stored tensor: `param: {slot.node.name}`."
        )
    if reason := _unwritable(slot.tensor, context):
        return reason
    if not isinstance(scheme, str) or scheme == "keep":
        return None
    if scheme not in CONSTANTS and not is_drawable(slot.tensor):
        return f"{scheme!r} needs floating-point values, not {slot.tensor.dtype}.\n{_NARROW}"
    try:
        _check_constant(claim)
        zeros = makes_zeros(claim)
    except Misfit as reason:
        return f"{reason}\n{_NARROW}" if needs_matrix(scheme) else str(reason)
    if zeros and slot.reparam and slot.reparam.kind == "spectral_norm":
        return f"Under spectral_norm, zeros would be divided by their norm and give NaN.\n{_NARROW}"
    return None


def _unwritable(tensor: torch.Tensor, context: Context) -> str | None:
    if nn.parameter.is_lazy(tensor):
        if context.has_batches:
            return "The layer is lazy, and the example batch in `inputs` never reaches it."
        return (
            "The layer is lazy, and has no shape until it sees a batch.\n"
            "Add `inputs`, such as `inputs: {x: {shape: [8, 3, 64, 64]}}`, or `data`."
        )
    if tensor.is_meta and not context.dry:
        return "It is on the meta device, and holds no values.\nConstruct the model on a real one."
    if hasattr(tensor, "device_mesh"):
        return "It is sharded.\nPrepare the model before sharding it."
    if tensor.layout != torch.strided:
        return f"Its layout is {tensor.layout}, and only dense tensors can be drawn.\n{_NARROW}"
    return None


def _check_constant(claim: Claim) -> None:
    value, tensor = claim.settings.get("value"), claim.slot.tensor
    if isinstance(value, list) and len(value) != tensor.numel():
        raise Misfit(f"`bias` gives {len(value)} values for {tensor.numel()} outputs.")
    if not isinstance(value, float) or tensor.is_complex():
        return
    value *= claim.settings["scale"]
    if tensor.is_floating_point():
        fits = not torch.finfo(tensor.dtype).max < abs(value) < float("inf")
    else:
        limits = None if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype)
        low, high = (limits.min, limits.max) if limits else (0, 1)
        fits = value.is_integer() and low <= value <= high
    if not fits:
        raise Misfit(f"{tensor.dtype} cannot hold {value:g}.")


def makes_zeros(claim: Claim) -> bool:
    """Raises Misfit."""
    parts = _parts(claim)
    return bool(parts) and all(part.draw.is_zero for part in parts)


def _parts(claim: Claim) -> list[Part]:
    settings = claim.settings
    scheme = settings["scheme"]
    if not isinstance(scheme, str) or scheme == "keep" or isinstance(settings.get("value"), list):
        return []
    if settings.get("activation") == "auto":
        settings = settings | {"activation": "linear"}
    return parts_of(settings, claim.slot.layout)
