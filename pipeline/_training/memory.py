"""`mode=plan` for a sharded run: the memory that each rank needs, from shapes alone."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.lightning import overrides
from trainprep._compat.torch import read_number
from trainprep._lightning.fsdp import check_mesh, describe
from trainprep._recipe.shard import check_divides, check_precision
from trainprep._recipe.targets import instantiate
from trainprep._recipe.training import OptimizerKeys, unquoted
from trainprep._run.bypassed import bypassed_in
from trainprep._run.runner import Run
from trainprep._run.sharding import refuse_lazy
from trainprep._run.units import Units, units_of
from trainprep._training.groups import parameter_groups
from trainprep.core._construct.watcher import Args, Kwargs, Watcher, memory_of
from trainprep.core._errors import RecipeError, problem
from trainprep.core._timed import ever_trainable
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node, Tree, unwrap

#: The values of `trainer.precision` under which Lightning casts the model.
_CASTS = {"16-true": torch.float16, "bf16-true": torch.bfloat16}


def plan_sharding(run: Run, ranks: int | None) -> None:
    """Refuse what sharding over so many ranks would, and add `memory` to the manifest."""
    keys, trainer = run.recipe.settings.shard, run.recipe.settings.trainer
    if ranks is None:
        text = f"is {trainer.get('devices')!r}, which gives no number of ranks to plan for."
        hint = "Write the number of devices on each node, as in trainer.devices=8."
        raise RecipeError(problem("trainer.devices", text, hint))
    check_precision(trainer.get("precision"))
    check_divides(keys, "tensor_parallel", ranks)
    tree = Tree(unwrap(run.network))
    shards_itself = overrides(run.network, "configure_model")
    check_mesh(run, ranks, 1 if shards_itself else keys.tensor_parallel)
    refuse_lazy(tree)
    if not tree.parameters:  # `configure_model` or `setup` is going to make them
        return
    bypassed = bypassed_in(tree.root.value, run.context)
    units, shards = units_of(tree, keys.blocks, bypassed), ranks // keys.replicas
    memory = _memory(run, tree, units, keys.replicas, shards)
    if shards_itself:
        memory["assumed"] = "`configure_model` divides the weights as `shard.blocks` would"
    else:
        describe(run, units, [keys.replicas, shards] if keys.replicas > 1 else [shards])
    run.annotate("memory", memory)


def _memory(run: Run, tree: Tree, units: Units, replicas: int, shards: int) -> dict[str, Any]:
    """In bytes, for the first rank: no other holds more."""
    cast = _CASTS.get(str(run.recipe.settings.trainer.get("precision")))
    split = {id(node.value) for nodes in units.held.values() for node in nodes}

    def share(tensor: Tensor) -> Tensor:
        """FSDP pads the first axis, so that all shards have one size."""
        shape = list(tensor.shape)
        if id(tensor) in split:
            shape[0] = -(-shape[0] // shards)
        dtype = cast if tensor.is_floating_point() and cast else tensor.dtype
        return torch.empty(shape, dtype=dtype, device="meta")

    def size(nodes: Iterable[Node]) -> int:
        return sum(share(node.value).nbytes for node in nodes)

    trained = set(ever_trainable(tree))
    held = [node for node in tree.tensors if node.registered and not node.dropped]
    memory: dict[str, Any] = {"ranks": replicas * shards, "replicas": replicas}
    memory["weights"] = size(node for node in held if node.kind == "parameter")
    memory["buffers"] = size(node for node in held if node.kind == "buffer")
    memory["gradients"] = size(trained)
    memory |= _optimizer(run, share) if trained else {"optimizer_state": 0}
    parts = ("weights", "buffers", "gradients", "optimizer_state")
    memory["total"] = sum(memory[name] or 0 for name in parts)

    # The units around a block stay gathered while it runs.
    def with_outer(unit: Node) -> list[Node]:
        return [node for each in (unit, *unit.ancestors()) for node in units.held.get(each, ())]

    if units.held:
        unit = max(reversed(units.held), key=lambda each: size(with_outer(each)))
        nodes = with_outer(unit)
        memory["gathered"] = {
            "path": unit.path,
            "weights": size(nodes) * shards,
            "gradients": size(trained.intersection(nodes)) * shards,
        }
    return memory


def _optimizer(run: Run, share: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Take a step on meta tensors: one for each shape in each group."""
    keys = run.recipe.settings.optimizer
    if keys is None and overrides(run.network, "configure_optimizers"):
        return _unknown("the module makes its optimizer only in a Trainer")
    keys = keys or OptimizerKeys.model_validate({})
    groups, _ = parameter_groups(run.network, "", keys)
    counts: dict[nn.Parameter, int] = {}
    for group in groups:
        forms = Counter((each.shape, each.dtype) for each in map(share, group["params"]))
        group["params"] = []
        for (shape, dtype), count in forms.items():
            parameter = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
            parameter.grad, counts[parameter] = torch.empty_like(parameter), count
            group["params"].append(parameter)
    config = {"_target_": keys.target, **unquoted(keys.arguments)}
    with run.recipe.imports():
        optimizer = instantiate(config, "optimizer", groups)
    try:
        for group in optimizer.param_groups:  # these choose kernels, which need a device
            group.update({name: False for name in ("fused", "capturable") if group.get(name)})
        with _AnyNumber():
            optimizer.step()
    except Exception as error:  # the optimizer's own code
        cause = str(error).partition("\n")[0]
        return _unknown(f"{keys.target} takes no step without values ({cause})")
    size = 0
    for parameter, count in counts.items():
        tensors = {memory_of(each): each for each in tensors_in(optimizer.state.get(parameter))}
        size += count * sum(each.nbytes for each in tensors.values())
    return {"optimizer_state": size, "optimizer": keys.target}


def _unknown(why: str) -> dict[str, Any]:
    return {"optimizer_state": None, "unknown": why}


class _AnyNumber(Watcher):
    """A step may read a norm or a count, which does not change the size of its state."""

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return 1 if func is read_number and args[0].is_meta else func(*args, **kwargs)
