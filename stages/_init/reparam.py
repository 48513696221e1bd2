"""Tensors that a layer computes from others: weight norm, spectral norm, and their like."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from trainprep._compat.torch import (
    PARAMETRIZATIONS,
    buffer_table,
    child_table,
    forward_pre_hooks,
    parameter_table,
    pruned_name,
    singular_vectors,
    weight_norm,
)

_POWER_ITERATIONS = 15  # as torch's constructor


class Reparam(NamedTuple):
    """How one tensor of a layer is computed."""

    #: `weight_norm`, `spectral_norm`, or the class names of anything else.
    kind: str
    #: What it is computed from. For the two norms, the last has the computed tensor's shape.
    stored: tuple[Tensor, ...]
    #: The hook or the parametrization.
    source: Any


def reparams_of(module: nn.Module) -> dict[str, Reparam]:
    """By name, the tensors that `module` computes, under either of torch's interfaces."""
    found = {}
    if "parametrizations" in child_table(module) and parametrize.is_parametrized(module):
        lists: Any = module.parametrizations
        for name, steps in lists.items():
            classes = " and ".join(type(step).__name__ for step in steps)
            stored = (*parameter_table(steps).values(), *buffer_table(steps).values())
            kind = PARAMETRIZATIONS.get(classes, classes.lstrip("_"))
            found[name] = Reparam(kind, stored, steps[0])
    for hook in forward_pre_hooks(module).values():
        if isinstance(hook, WeightNorm):
            name, kind, suffixes = hook.name, "weight_norm", ["_g", "_v"]
        elif isinstance(hook, SpectralNorm):
            name, kind, suffixes = hook.name, "spectral_norm", ["_orig"]
        elif isinstance(hook, prune.BasePruningMethod):
            name, kind, suffixes = pruned_name(hook), "torch.nn.utils.prune", ["_orig"]
        else:
            continue
        found[name] = Reparam(kind, tuple(getattr(module, name + s) for s in suffixes), hook)
    return found


def vectors_of(module: nn.Module, name: str, reparam: Reparam) -> tuple[Tensor, Tensor]:
    """The singular vectors that a spectral norm keeps."""
    if isinstance(reparam.source, SpectralNorm):
        return getattr(module, f"{name}_u"), getattr(module, f"{name}_v")
    return singular_vectors(reparam.source)


@torch.no_grad()
def expose(reparam: Reparam) -> None:
    """Make a weight norm's direction equal the computed weight, to be edited in its place."""
    if reparam.kind == "weight_norm":
        length, direction = reparam.stored
        direction.copy_(weight_norm(direction, length, reparam.source.dim))


@torch.no_grad()
def adopt(module: nn.Module, name: str, reparam: Reparam, generator: torch.Generator) -> None:
    """The last stored tensor holds a new weight: bring the others in line with it.

    The work is done on the CPU, so that its result is the same for every device.
    """
    weight = reparam.stored[-1]
    wide = torch.promote_types(weight.dtype, torch.float32)
    values = weight.detach().to("cpu", wide).contiguous()
    if reparam.kind == "weight_norm":
        lengths = torch.norm_except_dim(values, 2, reparam.source.dim)
        reparam.stored[0].copy_(lengths)
        if (lengths == 0).any():  # a zero direction gives NaN; a zero length gives zero
            spare = torch.empty_like(values).normal_(generator=generator)
            weight.copy_(torch.where(lengths == 0, spare, values))
    elif weight.ndim > 1:
        matrix = values.movedim(reparam.source.dim, 0).flatten(1)
        right = matrix.new_empty(matrix.shape[1]).normal_(generator=generator)
        for _ in range(_POWER_ITERATIONS):
            left = F.normalize(matrix @ right, dim=0)
            right = F.normalize(left @ matrix, dim=0)
        for kept, vector in zip(vectors_of(module, name, reparam), (left, right), strict=True):
            kept.copy_(vector)
    refresh(module, name, reparam)


@torch.no_grad()
def refresh(module: nn.Module, name: str, reparam: Reparam) -> None:
    """Recompute the copy of the weight that the older interface keeps between forwards."""
    if isinstance(reparam.source, WeightNorm):
        setattr(module, name, reparam.source.compute_weight(module))
    elif isinstance(reparam.source, SpectralNorm):
        setattr(module, name, reparam.stored[0].data)
