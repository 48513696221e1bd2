"""Held zeros: weights whose zeros stay zero through training.

The weight itself says where its zeros are, so no mask is saved and no forward is touched. A mask is
taken from it at its first gradient, after any checkpoint has been restored and DDP has broadcast.
It is then applied to each gradient, so that clipping and an optimizer's statistics see only what
trains, and to the weight after each step, for the optimizers that mix a matrix's entries.
"""

import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainprep._compat.torch import has_values, parameter_table, without_dynamo
from trainprep.core._walk import OWN_PREFIX, Node, Tree

_HELD = f"{OWN_PREFIX}_zeros"
# The CPU converts a mask to the weight's dtype first. A piece of this size stays in the cache.
_PIECE = 1 << 18
#: Adam's second moments at the zeros are set to this, once in so many steps.
_TINY, _EVERY = 1e-20, 64


class Sparsity(NamedTuple):
    """The zeros that a weight was given. Pickled models have it, under this name."""

    #: About how many.
    share: float
    #: The N and M of their pattern.
    block: tuple[int, int] | None = None


def has_pattern(weight: Tensor, block: tuple[int, int]) -> bool:
    """Whether, along one of its axes, at most N of every M values are not zero."""
    kept, size = block
    rows = (weight.detach().movedim(axis, -1) for axis in reversed(range(weight.ndim)))
    groups = (each.ne(0).reshape(-1, size) for each in rows if not each.shape[-1] % size)
    return any(bool((each.sum(1, dtype=torch.int16) <= kept).all()) for each in groups)


def has_filled_in(weight: Tensor, share: float) -> bool:
    """Whether most of the zeros are gone from a weight that had this share of them."""
    return 1 - int(weight.count_nonzero()) / max(weight.numel(), 1) < share / 2


class _Mask:
    """One weight's mask, and the hook on its gradient."""

    def __init__(self, share: float) -> None:
        self.reset(share)

    def reset(self, share: float) -> None:
        self._share, self._is_taken, self._steps = share, False, 0
        self._kept: Tensor | None = None

    def release(self) -> None:
        self._is_taken, self._kept = True, None

    def take(self, weight: Tensor) -> None:
        if self._is_taken:
            return
        kept, self._is_taken = weight.detach() != 0, True
        if has_values(weight) and has_filled_in(weight, self._share):
            text = "trainprep: dense values were written over sparse weights, whose zeros are lost."
            warnings.warn(text, stacklevel=1)
        elif not has_values(weight) or (kept.any() and not kept.all()):  # all zeros are an init
            self._kept = kept.to(torch.uint8)

    def apply(self, tensor: Tensor | None) -> None:
        if self._kept is None or tensor is None or tensor.is_sparse:
            return
        kept = self._kept = self._kept.to(tensor.device)
        if tensor.is_cpu and tensor.numel() > _PIECE and has_values(tensor):
            rows = max(_PIECE * len(tensor) // tensor.numel(), 1)
            for start in range(0, len(tensor), rows):
                tensor[start : start + rows].mul_(kept[start : start + rows])
        else:
            tensor.mul_(kept)

    def lift(self, moments: Tensor | None) -> None:
        """The CPU's square root is several times slower on exact zeros. No update changes."""
        if self._kept is None or moments is None or not (moments.is_cpu and has_values(moments)):
            return
        if self._steps % _EVERY == 0:
            moments.masked_fill_(self._kept == 0, _TINY)
        self._steps += 1

    def __call__(self, weight: Tensor) -> None:
        if self._kept is not None and self._kept.shape != weight.shape:
            self.reset(self._share)
        self.take(weight)
        self.apply(weight.grad)


class HeldZeros:
    """The weights of one layer whose zeros are held. Pickled models have it, under this name."""

    def __init__(self, layer: nn.Module) -> None:
        # A cycle would keep the whole model in memory until the garbage collector runs.
        self._layer = weakref.ref(layer)
        #: By the weight's name.
        self.given: dict[str, Sparsity] = {}
        self.masks: dict[str, tuple[Tensor, _Mask]] = {}
        _holders().add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self._layer(), "given": self.given, "weights": dict(self._weights())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The layer is still empty at this point, which is why the state has its weights."""
        HeldZeros.__init__(self, state["layer"])
        self.given = state["given"]
        for name, weight in state["weights"].items():
            self._hook(name, weight)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        layer = self._layer()
        table = {} if layer is None else parameter_table(layer)
        return ((name, weight) for name in self.given if (weight := table.get(name)) is not None)

    def refresh(self) -> Iterator[tuple[Tensor, _Mask]]:
        """Hook the weights that are new, as after sharding. Yields those, with their masks."""
        for name, weight in self._weights():
            if name not in self.masks or self.masks[name][0] is not weight:
                yield weight, self._hook(name, weight)

    def _hook(self, name: str, weight: Tensor) -> _Mask:
        mask, trains = _Mask(self.given[name].share), weight.requires_grad
        self.masks[name] = weight, mask
        if weight.is_floating_point() and not weight.is_inference():
            # The hook of a frozen weight waits for it to thaw.
            weight.requires_grad_().register_post_accumulate_grad_hook(mask)
            weight.requires_grad_(trains)
        return mask

    def restart(self) -> None:
        """The weights may have other values, or be other tensors."""
        list(self.refresh())
        for name, (_, mask) in self.masks.items():
            mask.reset(self.given[name].share)


@functools.cache
def _holders() -> "weakref.WeakSet[HeldZeros]":
    """The first call hooks all optimizers: a plain loop makes its own, which we never see."""
    register_optimizer_step_pre_hook(without_dynamo(_before_step))
    register_optimizer_step_post_hook(without_dynamo(_after_step))
    return weakref.WeakSet()


def _stepped(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Tensor, _Mask]]:
    if holders := list(_holders()):
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        masks = (pair for holder in holders for pair in holder.masks.values())
        yield from (pair for pair in masks if id(pair[0]) in own and pair[0].requires_grad)


@torch.no_grad()
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for holder in list(_holders()):
        for weight, mask in holder.refresh():
            if weight.grad is not None:
                mask(weight)
    for weight, mask in _stepped(optimizer):
        mask.take(weight)


@torch.no_grad()
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for weight, mask in _stepped(optimizer):
        mask.apply(weight)
        if isinstance(optimizer, torch.optim.Adam):
            mask.lift(optimizer.state.get(weight, {}).get("exp_avg_sq"))


def after_loading(layer: nn.Module, *_: Any) -> None:
    """A hook of `load_state_dict`. Pickled models have it, under this name."""
    vars(layer)[_HELD].restart()


def hold_zeros(weight: Node, given: Sparsity) -> None:
    """Keep the zeros that this parameter has when it starts to train."""
    assert weight.parent is not None
    if _HELD not in vars(weight.parent):
        vars(weight.parent)[_HELD] = HeldZeros(weight.parent)
        nn.Module.register_load_state_dict_post_hook(weight.parent, after_loading)
    holder: HeldZeros = vars(weight.parent)[_HELD]
    holder.given[weight.name] = given
    holder.restart()


def release_zeros(weight: Node) -> None:
    """Let all the values of a held parameter train."""
    for layer, name in weight.links:
        holder: HeldZeros | None = vars(layer.value).get(_HELD)
        if holder is not None and holder.given.pop(name, None) is not None:
            holder.masks.pop(name)[1].release()


def held_weights(tree: Tree) -> dict[Node, Sparsity]:
    """The parameters whose zeros are held."""
    return {
        node: given
        for layer in tree.modules
        if _HELD in vars(layer.value)
        for name, given in vars(layer.value)[_HELD].given.items()
        if (weight := parameter_table(layer.value).get(name)) is not None
        if (node := tree.find(weight)) is not None
    }
