"""What a training step needs under ModelParallelStrategy, and neither it nor FSDP2 provides."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainprep._compat.lightning import synced_batchnorm, wrapped
from trainprep._compat.shards import adjust_fsdp
from trainprep._compat.torch import is_saved
from trainprep._lightning.same_blocks import SameBlocks
from trainprep._lightning.same_gradients import SameGradients
from trainprep.core._errors import RecipeError, problem
from trainprep.core._shards import is_dtensor, local
from trainprep.core._trace.sharded import fsdp_units
from trainprep.core._walk import Tree


class ShardSteps:
    """Make it once the module is sharded and on its device.

    Args:
        by_recipe: whether `shard.blocks` sharded it. A module that shards itself sees to it that
            all ranks reduce the same gradients.
    """

    def __init__(self, trainer: Any, by_recipe: bool) -> None:
        self._trainer, self._by_recipe = trainer, by_recipe
        self._group = trainer.strategy.device_mesh["data_parallel"].get_group()
        tree = Tree(trainer.lightning_module)
        self._units = [node.value for node in fsdp_units(tree)]
        self._buffers: list[tuple[nn.Module, str]] = [
            (node.owner.value, node.name)
            for node in tree.tensors
            if node.kind == "buffer" and node.owner and is_saved(node.owner.value, node.name)
            if not (node.dropped or is_dtensor(node.value)) and node.value.layout == torch.strided
        ]

    @contextmanager
    def installed(self) -> Iterator[None]:
        module, strategy = self._trainer.lightning_module, self._trainer.strategy
        plugin = strategy.precision_plugin
        adjust_fsdp(module)  # also what lies outside the recipe's network
        with ExitStack() as undo:
            undo.enter_context(wrapped(plugin, "clip_grad_by_norm", _clip_by_norm))
            undo.enter_context(wrapped(plugin, "clip_grad_by_value", _clip_by_value))
            if self._trainer.state.fn == "fit":
                undo.enter_context(synced_batchnorm(strategy, module))
                for optimizer in strategy.optimizers:
                    _refuse_adafactor(optimizer)
                    _step_mixed_groups_singly(optimizer)
                    # A checkpoint brings the options of its own run, which may have had no shards.
                    after_resume = optimizer.register_load_state_dict_post_hook
                    undo.enter_context(after_resume(_step_mixed_groups_singly))
            if self._by_recipe and self._group.size() > 1:
                blocks = SameBlocks(self._trainer)
                undo.enter_context(wrapped(strategy, "training_step", blocks.step))
                undo.enter_context(wrapped(plugin, "backward", blocks.backward))
                gradients = SameGradients(self._trainer, self._group)
                undo.enter_context(wrapped(plugin, "backward", gradients.backward))
                for optimizer in () if module.automatic_optimization else strategy.optimizers:
                    undo.enter_context(optimizer.register_step_pre_hook(gradients.before_step))
            undo.callback(self.end_evaluation)
            yield

    @torch.no_grad()
    def end_batch(self) -> None:
        """Give all ranks the first one's buffers, as DDP does. Only one copy of them is saved."""
        kinds = defaultdict(list)
        for layer, name in self._buffers if self._group.size() > 1 else ():
            if (buffer := getattr(layer, name)) is not None:
                kinds[buffer.dtype].append(buffer)
        for buffers in kinds.values():
            flat = torch.cat([each.reshape(-1) for each in buffers])
            dist.broadcast(flat.view(torch.uint8), group=self._group, group_src=0)
            parts = flat.split([each.numel() for each in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.copy_(part.view_as(buffer))

    def end_evaluation(self) -> None:
        """The outermost unit keeps its gathered weights for a backward, which does not come."""
        for unit in self._units:
            unit.reshard()


def _refuse_adafactor(optimizer: torch.optim.Optimizer) -> None:
    """On torch 2.8 it takes other steps than on whole weights, without an error."""
    parameters: list[Any] = [each for group in optimizer.param_groups for each in group["params"]]
    is_split = any(is_dtensor(each) and each.device_mesh.size() > 1 for each in parameters)
    if is_split and isinstance(optimizer, torch.optim.Adafactor):
        raise RecipeError(unsuited_optimizer(type(optimizer).__name__))


def unsuited_optimizer(name: str, *reasons: str) -> str:
    hint = "Take one that works element by element, such as AdamW or SGD."
    return problem("optimizer", f"{name} cannot step on sharded weights.", *reasons, hint)


def _step_mixed_groups_singly(optimizer: torch.optim.Optimizer) -> None:
    """The kernels for many tensors, which a GPU takes by default, want them all on one mesh."""
    for group in optimizer.param_groups:
        if len({getattr(each, "device_mesh", None) for each in group["params"]}) > 1:
            group.update({name: False for name in ("foreach", "fused") if name in group})


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return [each.grad for each in parameters if each.grad is not None]


@torch.no_grad()
def _clip_by_norm(original: Any, optimizer: torch.optim.Optimizer, limit: float) -> None:
    """torch's own cannot add the norms of tensors on different meshes, or on none."""
    gradients, kinds = _gradients(optimizer), defaultdict(list)
    for each in gradients:
        layout = getattr(each, "device_mesh", None), getattr(each, "placements", None)
        kinds[layout, each.dtype].append(each)
    norms: list[Any] = [nn.utils.get_total_norm(kind) for kind in kinds.values()]
    if norms := [(each.full_tensor() if is_dtensor(each) else each).float() for each in norms]:
        factor = (limit / (torch.stack(norms).norm() + 1e-6)).clamp(max=1.0)
        for each in gradients:
            local(each).mul_(factor)


@torch.no_grad()
def _clip_by_value(original: Any, optimizer: torch.optim.Optimizer, limit: float) -> None:
    for each in _gradients(optimizer):
        local(each).clamp_(-limit, limit)
