"""Distributed checkpoints, which are folders: written whole, and restored on any number of ranks.

Lightning's own restore unpickles without restriction, cannot change the optimizer's parameters, and
opens a folder only in a sharded fit. Here a checkpoint of either form is opened as a plain one
whose tensors stay on disk, and each rank reads its own parts, with no collective.
"""

import pickle
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat import lightning
from trainprep._lightning.optimizer_state import NAMES
from trainprep._run.ranks import Ranks, current_ranks
from trainprep._storage.atomic import replacing, reporting, scratch_beside
from trainprep._storage.contents import is_folder
from trainprep._storage.loading import open_for_restore
from trainprep._storage.weights import for_model, own_part
from trainprep.core._errors import RecipeError, TrainprepError, listing, problem
from trainprep.core._shard_folder import KEYS, in_memory, lost_keys
from trainprep.core._shard_names import INDEX, is_shard_folder
from trainprep.core._shards import gathered, is_dtensor
from trainprep.core._values import map_tensors, tensors_in
from trainprep.core._walk import Tree

_OPTIMIZERS = "optimizer_states"


def manage(strategy: Any) -> None:
    """Take over a ModelParallelStrategy's checkpoints. Call it before wrapping its methods."""
    if not lightning.is_model_parallel(strategy) or "remove_checkpoint" in vars(strategy):
        return
    strategy.save_checkpoint = partial(_save, strategy, strategy.save_checkpoint)
    strategy.remove_checkpoint = partial(_remove, strategy, strategy.remove_checkpoint)
    strategy.load_checkpoint = partial(_load, strategy)
    strategy.load_model_state_dict = partial(_load_weights, strategy)
    strategy.load_optimizer_state_dict = partial(_load_optimizers, strategy)


def _save(
    strategy: Any, save: Any, checkpoint: dict[str, Any], filepath: Any, **options: Any
) -> None:
    from torch.distributed.checkpoint.api import CheckpointException

    ranks, path = current_ranks(), Path(filepath)
    _take_first_ranks_buffers(strategy, checkpoint["state_dict"])
    parts = {f"optimizer_{n}": each for n, each in enumerate(checkpoint.get(_OPTIMIZERS, ()))}
    keys = list(lost_keys({"state_dict": checkpoint["state_dict"], **parts}))
    with ranks.together(), ExitStack() as stack:
        _gather_other_shards(checkpoint, ranks)

        def begin() -> Path:
            scratch = stack.enter_context(replacing(path))
            scratch.parent.mkdir(parents=True, exist_ok=True)
            return scratch

        scratch = ranks.from_first(begin)
        with reporting(path):
            try:
                save(checkpoint, scratch, **options)
            except CheckpointException as error:  # no Exception, and with each rank's traceback
                raise next(iter(error.failures.values()))[0] from None
        ranks.exchange()
        if ranks.rank == 0 and scratch.is_dir():
            _finish(scratch, path, keys)


def _take_first_ranks_buffers(strategy: Any, state: dict[str, Any]) -> None:
    """Ranks differ in BatchNorm's statistics, and torch would save each from any of them."""
    nodes = (node for node in Tree(strategy.lightning_module).tensors if node.kind == "buffer")
    keys = [key for node in nodes if not is_dtensor(node.value) for key in node.aliases]
    buffers = strategy.broadcast({key: state[key] for key in keys if key in state})
    state.update({key: value for key, value in buffers.items() if key in state})


def _gather_other_shards(checkpoint: dict[str, Any], ranks: Ranks) -> None:
    """Of a callback's state, say, Lightning would save rank 0's shards, and give them to all."""

    def whole(tensor: Any) -> Any:
        if not is_dtensor(tensor):
            return tensor
        values = gathered(tensor)
        return values.cpu() if ranks.rank == 0 else None

    others = {k: part for k, part in checkpoint.items() if k not in ("state_dict", _OPTIMIZERS)}
    found = {k: [t.shape for t in tensors_in(part) if is_dtensor(t)] for k, part in others.items()}
    found = {key: shapes for key, shapes in found.items() if shapes}
    everywhere = ranks.exchange(found)
    if any(each != found for each in everywhere):
        names = listing(sorted({str(key) for each in everywhere for key in each}))
        text = f"only some ranks have put sharded tensors under {names}."
        raise TrainprepError(problem("checkpoint", text, "Add them on every rank."))
    checkpoint.update({key: map_tensors(whole, others[key]) for key in found})
    if found and ranks.rank == 0:
        warnings.warn(
            f"trainprep: the sharded tensors under the checkpoint's {listing(map(repr, found))} "
            "are gathered on rank 0, and a resume gives each rank the whole of them. To keep them "
            "in shards, make them part of the module's state_dict.",
            stacklevel=1,
        )


def _finish(scratch: Path, path: Path, keys: list[Any]) -> None:
    index = pickle.loads((scratch / INDEX).read_bytes())  # this process has just written it
    if not all((scratch / each.relative_path).exists() for each in index.storage_data.values()):
        text = "lacks the shards of other ranks, whose file system is not that of rank 0."
        raise TrainprepError(problem(str(path), text, "Choose a folder that all nodes share."))
    index.storage_meta = None  # it has the folder's path, which may hold a secret
    setattr(index, KEYS, keys)
    (scratch / INDEX).write_bytes(pickle.dumps(index))


def _remove(strategy: Any, remove: Callable[[Any], None], filepath: Any) -> None:
    """A kill must not leave half of it under its name."""
    if strategy.is_global_zero and is_folder(path := Path(filepath)):
        with scratch_beside(path) as scratch:
            path.rename(scratch)
    else:
        remove(filepath)


def _load(strategy: Any, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
    path = Path(strategy.broadcast(checkpoint_path))
    with current_ranks().together():
        return _opened(path, weights_only)


def _opened(path: Path, weights_only: bool | None) -> dict[str, Any]:
    checkpoint = open_for_restore(path, trust=weights_only is False)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        hint = "To start from its weights, name it in `stages.build.weights`."
        raise RecipeError(problem("ckpt_path", f"{path} is no Lightning checkpoint.", hint))
    for index in count():
        if (saved := checkpoint.pop(f"optimizer_{index}", None)) is None:
            break
        names = [group["params"] for group in saved["param_groups"]]
        checkpoint.setdefault(NAMES, []).append(names)
        checkpoint.setdefault(_OPTIMIZERS, []).append(_numbered(saved))
    return dict(checkpoint)


def _numbered(saved: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state as torch.optim has it. In a folder, parameters have names."""
    names = (name for group in saved["param_groups"] for name in group["params"])
    numbers = {name: number for number, name in enumerate(names)}
    return {
        "state": {numbers.get(name, name): own for name, own in saved.get("state", {}).items()},
        "param_groups": [
            {**group, "params": [numbers[name] for name in group["params"]]}
            for group in saved["param_groups"]
        ],
    }


def _load_weights(strategy: Any, checkpoint: dict[str, Any], strict: bool = True) -> None:
    module = strategy.lightning_module
    with current_ranks().together():
        module.load_state_dict(for_model(module, checkpoint["state_dict"]), strict=strict)


def _load_optimizers(strategy: Any, checkpoint: dict[str, Any]) -> None:
    with current_ranks().together():
        for optimizer, saved in zip(strategy.optimizers, checkpoint[_OPTIMIZERS], strict=False):
            pairs = zip(optimizer.param_groups, saved["param_groups"], strict=False)
            held = {n: p for a, b in pairs for p, n in zip(a["params"], b["params"], strict=False)}
            state = {
                number: _own_state(held[number], values) if number in held else in_memory(values)
                for number, values in saved["state"].items()
            }
            optimizer.load_state_dict({**in_memory({**saved, "state": {}}), "state": state})


def _own_state(parameter: nn.Parameter, values: dict[str, Any]) -> dict[str, Any]:
    """Laid out as the optimizer would make it. A count of steps stays a plain tensor."""

    def own(value: Tensor) -> Tensor:
        if not is_dtensor(parameter) or not value.ndim:
            return value.clone()
        if value.shape == parameter.shape:
            return own_part(value, into=torch.empty_like(parameter, dtype=value.dtype))
        return own_part(value, into=parameter.detach().new_empty(value.shape, dtype=value.dtype))

    return dict(map_tensors(own, values))


def read_whole(strategy: Any, load: Callable[..., Any], path: Any, **options: Any) -> Any:
    """`load(path)` for a strategy that does not shard, but it also opens a folder."""
    if not is_shard_folder(Path(path)):
        return load(path, **options)
    checkpoint = _opened(Path(path), options.get("weights_only"))
    lightning.intercept(strategy, "load_model_state_dict", partial(_load_renamed, strategy))
    return in_memory(checkpoint)


def _load_renamed(strategy: Any, load: Any, checkpoint: dict[str, Any], **options: Any) -> None:
    state = for_model(strategy.lightning_module, checkpoint["state_dict"])
    load({**checkpoint, "state_dict": state}, **options)
