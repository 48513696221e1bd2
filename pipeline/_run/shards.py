"""Telling whether a model holds its tensors whole, as stages need them."""

from torch import nn

from trainprep._compat.shards import is_flat_shard
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._walk import Tree

_SHARDED = ("DTensor", "ShardedTensor", "FSDPModule", "FullyShardedDataParallel")


def is_flattened(tree: Tree) -> bool:
    return any(is_flat_shard(node.value) for node in tree.parameters)


def is_sharded(model: nn.Module) -> bool:
    return _has_shards(Tree(model))


def _has_shards(tree: Tree) -> bool:
    classes = {type(node.value) for node in tree.nodes}
    names = {base.__name__ for cls in classes for base in cls.__mro__}
    return is_flattened(tree) or not names.isdisjoint(_SHARDED)


def refuse_without_values(model: nn.Module) -> None:
    name, tree = type(model).__name__, Tree(model)
    if _has_shards(tree):
        text = f"{name} is already sharded, and stages need whole tensors."
        hint = (
            "Call `trainprep.prepare(recipe, model=network)` before `fully_shard`, or with `shard`."
        )
        other = "With callbacks, have all of it at `root` before `configure_model` shards anything."
        raise RecipeError(problem("model", text, hint, other))
    if empty := [n.path for n in tree.tensors if n.registered and n.value.is_meta]:
        text = f"{name} has tensors on the meta device, which holds no values: {listing(empty)}."
        hint = "Construct it on the CPU. To see what a recipe would do without weights: mode=plan."
        other = (
            "If it is too large for that, name it in the recipe's `model` and shard it, or "
            "construct it in the `configure_model` that shards it."
        )
        raise RecipeError(problem("model", text, hint, other))
