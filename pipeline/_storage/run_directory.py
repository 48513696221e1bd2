"""Writing a run's model."""

import errno
import os
import shutil
from functools import partial

import torch
from torch import Tensor

from trainprep._recipe import Recipe
from trainprep._recipe.calls import checkpoint_file
from trainprep._run.runner import Run
from trainprep._run.shards import is_flattened, is_sharded
from trainprep._storage import exports
from trainprep._storage.atomic import unwritable
from trainprep._storage.claim import Claim
from trainprep._storage.contents import (
    DRY_MODES,
    EXPORTS,
    LOGS,
    UNREGISTERED,
    WEIGHTS,
    contents_of,
)
from trainprep._storage.gathering import write_gathered
from trainprep._storage.weights import (
    State,
    check_storable,
    state_of,
    stored_once,
    unregistered_state,
    write_state,
)
from trainprep.core._errors import RecipeError
from trainprep.core._shards import is_dtensor
from trainprep.core._walk import Tree


def check_can_save(recipe: Recipe, claim: Claim) -> None:
    """Refuse, before any work is done, a result that could not be saved as asked."""
    settings = recipe.settings
    if settings.save.format in EXPORTS:
        exports.check_recipe(recipe)
    if settings.mode in DRY_MODES:
        return
    claim.check([WEIGHTS, UNREGISTERED] if settings.save.weights else [])
    claim.check([settings.save.format] if settings.save.format in EXPORTS else [])


def continue_if_resumed(recipe: Recipe, claim: Claim) -> None:
    """A run that resumes from its own folder goes on with the checkpoints and logs there."""
    if recipe.settings.ckpt_path:
        name = claim.name_of(checkpoint_file(recipe.settings.ckpt_path))
        ours = contents_of(claim.directory, "run").names
        if name and any(each == name or each.startswith(f"{name}/") for each in ours):
            claim.continued = (f"{LOGS}/", *(each for each in ours if ".ckpt" in each), name)


def rehearse_saving(run: Run, claim: Claim) -> None:
    """Fail as `save_model` would after training, as far as that can be known before."""
    if is_flattened(Tree(run.network)):  # its state_dict is a collective
        return
    save = run.recipe.settings.save
    run.context.settle()
    sharded = is_sharded(run.network)
    if sharded and save.format in EXPORTS:  # it is exported from these files
        claim.check([WEIGHTS, UNREGISTERED])
    if save.weights or (sharded and save.format in EXPORTS):
        state = {key: value for part in _states(run).values() for key, value in part.items()}
        check_storable(state)
        disk = shutil.disk_usage(claim.directory)
        if disk.total and _size(state) > disk.free:  # a mounted bucket may report no size
            full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            raise unwritable(claim.directory / WEIGHTS, full)
    if save.format in EXPORTS and not sharded:
        exports.rehearse(run, claim.directory / save.format, trains=True)


def _size(state: State) -> int:
    """In bytes, and never too high: a tied tensor counts once."""
    plain = {k: v for k, v in state.items() if type(v) is Tensor or is_dtensor(v)}
    tensors = stored_once({k: v for k, v in plain.items() if v.layout == torch.strided})[0]
    return sum(value.numel() * value.itemsize for value in tensors.values())


def _states(run: Run) -> dict[str, State]:
    state = state_of(run.network)
    stages = [record for record in run.context.records if record["effect"] == "values"]
    written = (change.get("path") for record in stages for change in record["changes"])
    unregistered = unregistered_state(run.network, written, state)
    return {UNREGISTERED: unregistered, WEIGHTS: state} if unregistered else {WEIGHTS: state}


def save_model(run: Run, claim: Claim, files: list[str]) -> None:
    """Write the model as the recipe's `save` asks, adding each name to `files` once it is whole.

    Rank 0 calls it. For a sharded model, all ranks do.
    """
    save = run.recipe.settings.save
    if is_sharded(run.network):
        _save_sharded(run, claim, files)
        return
    states = _states(run) if save.weights else {}
    for state in states.values():
        check_storable(state)
    if save.format in EXPORTS and claim.guards_result:
        exports.rehearse(run, claim.directory / save.format, trains=False)
    _write_states(states, claim, files)
    if save.format in EXPORTS:
        _export(run, claim, files)


def _save_sharded(run: Run, claim: Claim, files: list[str]) -> None:
    save = run.recipe.settings.save
    if not save.weights and save.format not in EXPORTS:
        return
    states = _states(run)
    for name, state in states.items():
        write_gathered(partial(claim.path_for, name), state, run.ranks)
        files.append(name)
    if run.ranks.rank or save.format not in EXPORTS:
        return
    _export(run, claim, files)
    for name in () if save.weights else states:
        files.remove(name)
        (claim.directory / name).unlink()


def _export(run: Run, claim: Claim, files: list[str]) -> None:
    save = run.recipe.settings.save
    try:
        exports.export(run, claim.path_for(save.format))
    except Exception as error:
        if run.recipe.settings.mode != "fit":
            raise
        if WEIGHTS not in files:  # the export was to be the only copy of what the fit learnt
            _write_states(_states(run), claim, files)
        if isinstance(error, RecipeError):
            kept = f"The trained weights are in {WEIGHTS}."
            error.args = tuple(each.with_hints(kept) for each in error.problems)
        raise
    files.append(save.format)


def _write_states(states: dict[str, State], claim: Claim, files: list[str]) -> None:
    for name, state in states.items():
        write_state(claim.path_for(name), state)
        files.append(name)
