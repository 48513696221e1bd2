"""Sharding a network by the recipe's `shard`, for a module that does not shard it itself."""

from typing import Any

import torch

from trainprep._recipe.shard import check_divides
from trainprep._run.runner import Run
from trainprep._run.units import KEY, Units, units_of
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._walk import Node, Tree, unwrap

# Below this many values in a unit, gathering them at once is no concern.
_LARGE = 100_000_000


def shard_blocks(trainer: Any, run: Run, bypassed: set[str]) -> None:
    """Call it on every rank, inside `run.sharding`."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    tree, mesh = Tree(unwrap(run.network)), _mesh(trainer, run)
    units = units_of(tree, run.recipe.settings.shard.blocks, bypassed)
    describe(run, units, list(mesh.shape))
    # Gradients of 16 bits would lose the small terms of a sum over many ranks.
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    whole = {node.value for node in units.whole}
    for unit in units.held:
        fully_shard(unit.value, mesh=mesh, mp_policy=policy, ignored_params=whole)


def _mesh(trainer: Any, run: Run) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    mesh, replicas = trainer.strategy.device_mesh, run.recipe.settings.shard.replicas
    check_mesh(run, trainer.world_size, mesh["tensor_parallel"].size())
    if replicas == 1:
        return mesh["data_parallel"]
    shape = (replicas, trainer.world_size // replicas)
    return init_device_mesh(mesh.device_type, shape, mesh_dim_names=("replicate", "shard"))


def check_mesh(run: Run, ranks: int, tensor_parallel: int) -> None:
    if tensor_parallel > 1:
        text = f"has a tensor-parallel axis of {tensor_parallel}, which no `configure_model` uses."
        hint = "Set `shard.tensor_parallel`, or the strategy's `tensor_parallel_size`, to 1."
        raise RecipeError(problem("trainer.strategy", text, hint))
    check_divides(run.recipe.settings.shard, "replicas", ranks)


def describe(run: Run, units: Units, mesh: list[int]) -> None:
    def size(nodes: list[Node]) -> int:
        return sum(node.value.numel() for node in nodes)

    sizes = {unit.path: size(nodes) for unit, nodes in reversed(units.held.items())}
    whole = [node.path for node in units.whole]
    described = {"mesh": mesh, "units": sizes, "whole": whole, "merged": units.merged}
    run.annotate("sharding", described)
    largest = max(size(units.whole), *sizes.values(), 0)
    if largest > max(_LARGE, (sum(sizes.values()) + size(units.whole)) / 2) and max(mesh) > 1:
        causes = [f"{listing(paths, 3)} {why}." for why, paths in units.merged.items()]
        text = f"each rank gathers {largest:,} values at once, which is most of the model."
        run.warn(run.recipe.steps[0], "shard", " ".join([text, *causes, f"Set `{KEY}`."]))
