"""Opening a run directory or a checkpoint."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from trainprep._compat.hydra import only_resolvers
from trainprep._data.tokenizers import restore
from trainprep._protocol.plain import escaped
from trainprep._recipe import Recipe, load_recipe
from trainprep._recipe.compose import as_config
from trainprep._recipe.files import Document, read_document
from trainprep._recipe.resolve import resolve
from trainprep._recipe.secrets import unredacted
from trainprep._recipe.targets import targets_in
from trainprep._resolvers import HARMLESS
from trainprep._run import history
from trainprep._run.history import Past
from trainprep._run.lock import exclusive
from trainprep._run.manifest import FORMAT, Record, passed
from trainprep._run.network import network_at
from trainprep._run.plans import REPLAYED
from trainprep._run.runner import Run
from trainprep._run.timed import catch_up, make_reached
from trainprep._storage.contents import EXPORTS, MANIFEST, RECIPE, UNREGISTERED, WEIGHTS
from trainprep._storage.structures import is_same, require_same
from trainprep._storage.weights import State, below, damaged, read_state, restore_state
from trainprep.core._errors import Problems, RecipeError, problem
from trainprep.core._random import isolated_rng
from trainprep.core._shard_folder import read_shard_folder
from trainprep.core._shard_names import is_shard_folder
from trainprep.core._torch_file import Unreadable, read_torch_file, why_unreadable
from trainprep.core._unpickler import stand_ins
from trainprep.core._walk import Tree, unwrap

KEY = "trainprep"
#: Inside it, the runs of further networks of one LightningModule.
OTHERS = "others"
#: What Lightning saves and a resume does not restore, so that stand-ins will do.
_SETTINGS = ("hyper_parameters", "hparams_type")


def runs_in(
    checkpoint: Mapping[str, Any], source: object = "the checkpoint"
) -> dict[str, history.Saved]:
    """The checkpoint's runs, by the path of their network."""
    if KEY not in checkpoint:
        return {}
    check_format(checkpoint[KEY], source)
    first = {key: value for key, value in checkpoint[KEY].items() if key != OTHERS}
    return {run.get("root") or "": run for run in (first, *checkpoint[KEY].get(OTHERS, []))}


@dataclass(frozen=True)
class _Stored:
    #: By the path of their network.
    runs: dict[str, history.Saved]
    state: State
    unregistered: State = field(default_factory=dict)


@exclusive()
def load(
    run_dir_or_ckpt: str | os.PathLike[str], model: nn.Module | None = None, trust: bool = False
) -> nn.Module:
    """The model that a run directory or a Lightning checkpoint holds, as it was prepared.

    Args:
        model: a freshly constructed original, on which the saved structure and attributes are
            replayed. For a checkpoint it may be the network or the whole LightningModule.
        trust: allow running the saved recipe's `_target_`s and resolvers, and unpickling the
            objects in a checkpoint, which a layer's extra state may need. Each can run any code.
    """
    path = Path(run_dir_or_ckpt).expanduser()
    is_export = path.name in EXPORTS and not (path / MANIFEST).exists()
    if path.name in (MANIFEST, WEIGHTS, RECIPE) or (
        is_export and path.with_name(MANIFEST).exists()
    ):
        path = path.parent
    is_run = path.is_dir() and not is_shard_folder(path)
    stored = read_directory(path) if is_run else _read_checkpoint(path, trust)
    if model is not None:
        _build_layers(unwrap(model), filter(None, stored.runs))
    root, run = next(iter(stored.runs.items()))
    if model is not None and any(stored.runs) and hasattr(unwrap(model), "training_step"):
        hint = "If its `setup` builds the network, call that first. Or pass the network alone."
        networks = {root: network_at(unwrap(model), root, "model", hint) for root in stored.runs}
        for root, network in networks.items():
            replay(stored.runs[root], network, trust=trust)
        restore_state(model, stored.state, {}, path)
        return model
    model = replay(run, model, trust=trust)
    restore_state(model, below(stored.state, root), stored.unregistered, path)
    return model


def _build_layers(module: Any, roots: Iterable[str] = ()) -> None:
    """Let a LightningModule build its network, as `load_from_checkpoint` does."""
    if not hasattr(module, "configure_model"):
        return
    tree = Tree(module)
    if not tree.parameters or any(tree.get(root) is None for root in roots):
        module.configure_model()
    if not Tree(module).parameters:
        hint = "If its `setup` builds the network, call that first, and pass it as `model=`."
        raise RecipeError(problem("model", f"{type(module).__name__} has no layers yet.", hint))


@exclusive()
def replay(saved: dict[str, Any], model: nn.Module | None, *, trust: bool = True) -> nn.Module:
    """Give a model the saved structure and attributes that it lacks. None constructs one."""
    records = {record["name"]: record for record in _lacking(saved, model)}
    with isolated_rng():
        recipe = _replayed_recipe(saved["recipe"], records, model is not None, trust)
    run = Run(recipe, model)
    if model is None:
        # Whether build defers its fills, and so the bits of what is not saved, depends on these.
        run.context.recipe = {**run.context.recipe, "stages": saved["recipe"]["stages"]}
        run.construct()
        with isolated_rng(run.context.seed):
            _build_layers(run.model)
    if "processor" in saved["manifest"] or "data" in saved["manifest"]:
        run.context.settle()
        with isolated_rng(run.context.seed):
            restore(unwrap(run.network), saved["manifest"])
    for index, step in enumerate(recipe.steps[1:], 1):
        make_reached(run.network, saved, stages_left=len(recipe.steps) - index)
        run.replay(step, records[step.name])
    run.context.settle()
    catch_up(run.network, saved)
    history.remember(run.network, saved, history.paths_of(Tree(run.network).tensors))
    history.mark_trained(run.network)
    return run.network


def _lacking(saved: history.Saved, model: nn.Module | None) -> list[Record]:
    """The saved records, less those of stages that the model has been through."""
    stored, past = Past(saved), Past(None if model is None else history.remembered(model))
    have = past.structure()
    wanted = stored.structure()[: len(have)]
    if not is_same(wanted, have) and saved["recipe"].get("model") is not None:
        past = Past(None)  # its `model` may have given a prepared one, as `load` does
    else:
        require_same(wanted, have, "model", "this model", "Pass a freshly constructed original.")
    return [record for stage, record in stored.left if not passed(past.take(stage))]


def _replayed_recipe(
    saved: dict[str, Any], records: dict[str, Any], handed_in: bool, trust: bool
) -> Recipe:
    """The part of a saved recipe that gives a model its shape."""
    plans = {n: r["plan"] for n, r in records.items() if r["effect"] in REPLAYED and "plan" in r}
    if not handed_in and saved.get("model") is None:
        hint = "Pass a freshly constructed one: trainprep.load(path, model=...)."
        raise RecipeError(problem("model", "was handed to the saved run, not constructed.", hint))
    build = next(iter(saved["stages"]))
    wanted = ["seed", *([] if handed_in else ["model"]), *(f"stages.{name}" for name in plans)]
    # Only these are resolved: the other keys may need variables that are not set here.
    problems = Problems()
    with ExitStack() as stack:
        withheld = [] if trust else stack.enter_context(only_resolvers(HARMLESS))
        resolved = resolve(as_config(Document(saved)), problems).data
    stems = tuple(f"{key}." for key in wanted)
    problems.found = [each for each in problems.found if f"{each.key}.".startswith(stems)]
    if problems.found and withheld:
        raise _untrusted("evaluate what the saved recipe holds", withheld, handed_in)
    problems.raise_any()
    built = {k: v for k, v in resolved["stages"][build].items() if k in ("defer", "dtype")}
    data: dict[str, Any] = {key: resolved.get(key) for key in wanted if "." not in key}
    data["stages"] = {name: resolved["stages"][name] for name in plans}
    planned = {"stages": {name: unredacted(plan, f"stages.{name}") for name, plan in plans.items()}}
    targets = {str(target): key for key, target in [*targets_in(planned), *targets_in(data)]}
    if targets and not trust:
        named = [f"{key}: {target}" for target, key in targets.items()]
        raise _untrusted("run code that the saved recipe names", named, handed_in)
    data["stages"] = {"build": {} if handed_in else {**built, "kind": "build"}, **data["stages"]}
    return load_recipe(escaped(data), handed_in=handed_in)


def _untrusted(action: str, lines: list[str], handed_in: bool) -> RecipeError:
    hint = "Pass trust=True if you trust where it came from"
    hint += "." if handed_in else ", or model=, a freshly constructed original."
    return RecipeError(problem("", f"Loading would {action}:", *lines, hint))


def check_format(data: Any, source: object) -> None:
    number = data.get("format") if isinstance(data, dict) else None
    if not isinstance(number, int):
        raise RecipeError(problem(str(source), "has no `format`, so trainprep did not write it."))
    if number > FORMAT:
        text = f"has format {number}, and this trainprep reads up to format {FORMAT}."
        raise RecipeError(problem(str(source), text, "Upgrade trainprep to open this newer file."))


def read_directory(directory: Path) -> _Stored:
    file = directory / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except FileNotFoundError:
        hint = "Name one run's directory (in a sweep, a job's), or a checkpoint file."
        raise RecipeError(problem(str(directory), f"has no {MANIFEST}.", hint)) from None
    except (OSError, ValueError) as error:
        raise _damaged_manifest(file, error) from None
    check_format(manifest, file)
    if flaw := _flaw_in(manifest):
        raise _damaged_manifest(file, flaw)
    files = manifest.get("files", [])
    if WEIGHTS not in files:
        failed = manifest.get("status") != "passed"
        why = "did not pass" if failed else "had save.weights=false, or only planned"
        hints = (
            f"Open its {name}/ with the library that it is for."
            for name in EXPORTS
            if name in files
        )
        raise RecipeError(problem(str(directory), f"holds no {WEIGHTS}: that run {why}.", *hints))
    recipe = read_document(directory / RECIPE, by_hand=False).data
    stages = recipe.get("stages")
    if not isinstance(stages, dict) or [*map(str, stages)] != [
        r["name"] for r in manifest["stages"]
    ]:
        raise damaged(directory / RECIPE, f"its stages are not those of {MANIFEST}")
    return _Stored(
        {"": {"format": manifest["format"], "recipe": recipe, "manifest": manifest}},
        read_state(directory / WEIGHTS),
        read_state(directory / UNREGISTERED) if UNREGISTERED in files else {},
    )


def _flaw_in(manifest: dict[str, Any]) -> str:
    """What a manifest lacks of the parts that `load` reads."""
    if not isinstance(manifest.get("files", []), list):
        return "`files` is not a list"
    if not isinstance(manifest.get("stages"), list):
        return "it has no list of `stages`"
    for at, record in enumerate(manifest["stages"]):
        for key in ("name", "kind", "effect", "status"):
            if not isinstance(record, dict) or not isinstance(record.get(key), str):
                return f"stage {at} has no `{key}`"
        if passed(record) and record["effect"] in REPLAYED and "plan" not in record:
            return f"the stage {record['name']!r} has no `plan`"
    return ""


def _damaged_manifest(file: Path, error: object) -> RecipeError:
    hint = "The weights alone need no manifest: name the directory in `stages.build.weights`."
    return RecipeError(damaged(file, error).problems[0].with_hints(hint))


def _read_checkpoint(path: Path, trust: bool) -> _Stored:
    if not path.exists():
        raise RecipeError(problem(str(path), "there is no such run directory or checkpoint."))
    try:
        checkpoint = _read(path, trust, mapped=False)
    except Unreadable as error:
        raise damaged(path, error) from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        hint = "To start from its weights, name it in `stages.build.weights`."
        raise RecipeError(problem(str(path), "was not saved with trainprep's callbacks.", hint))
    for place, name in stand_ins(checkpoint["state_dict"]):
        text = f"holds a pickled {name} as {place}, and opening that can run code."
        hint = "Pass trust=True if you trust where it came from, with that class importable."
        raise RecipeError(problem(str(path), text, hint))
    return _Stored(runs_in(checkpoint, path), checkpoint["state_dict"])


def _read(path: Path, trust: bool, mapped: bool) -> Any:
    if path.is_dir():
        return read_shard_folder(path, trust=trust)
    return read_torch_file(path, trust=trust, mapped=mapped)


def open_for_restore(path: Path, *, trust: bool = False, mapped: bool = True) -> Any:
    """A checkpoint for a Trainer. It is refused if stand-ins would be restored."""
    try:
        checkpoint = _read(path, trust, mapped)
    except Unreadable as error:
        text, hint = why_unreadable(path, error)
        raise RecipeError(problem("ckpt_path", f"{path} {text}", hint)) from error
    restored = checkpoint
    if type(checkpoint) is dict:
        restored = {k: part for k, part in checkpoint.items() if not str(k).endswith(_SETTINGS)}
    for place, name in stand_ins(restored):
        text = f"{path} holds a pickled {name} as {place or 'its content'}, which is never run."
        hint = "Save that state as plain data. Or start from `stages.build.weights`."
        raise RecipeError(problem("ckpt_path", text, hint))
    return checkpoint
