"""What a network, or a checkpoint, remembers of the stages that prepared it."""

from collections.abc import Iterable
from itertools import count
from typing import Any, NamedTuple

from torch import nn

from trainprep._run.manifest import FORMAT, Manifest, Record, passed
from trainprep.core._walk import Node, Tree, join, unwrap

#: `format`, `recipe` and `manifest`, as plain data.
Saved = dict[str, Any]

_RUN = "_trainprep_run"
# Its absence means trained, which is the safe reading. In pickles of 0.1.0 it lists loaded paths.
_UNTRAINED = "_trainprep_untrained"
# Each layer has the names of its own loaded tensors, so that they go where the user takes the
# layer. They are the lines of one string, as a walk would have to open a list.
_LOADED = "_trainprep_loaded"
# Where torch's weight norm, spectral norm, pruning and parametrizations move a tensor's values.
_STORED_AS = ["{}", "{}_g", "{}_v", "{}_orig"]
_STORED_AS += [f"parametrizations.{{}}.original{number}" for number in ("", 0, 1)]


def remembered(model: nn.Module) -> Saved | None:
    saved: Saved | None = vars(unwrap(model)).get(_RUN)
    return saved


def remember(model: nn.Module, saved: Saved, loaded: set[str]) -> None:
    """Leave a run on the model, and note which of its tensors hold loaded weights."""
    tree = Tree(model)
    if not is_trained(model):
        vars(tree.root.value)[_UNTRAINED] = []
    vars(tree.root.value)[_RUN] = {key: saved[key] for key in ("format", "recipe", "manifest")}
    names: dict[Node, list[str]] = {}
    for node in tree.tensors:
        if not loaded.isdisjoint(node.aliases):
            for layer, name in node.links:
                names.setdefault(layer, []).append(name)
    for layer in tree.modules:
        vars(layer.value).pop(_LOADED, None)
        if layer in names:
            vars(layer.value)[_LOADED] = "\n".join(names[layer])


def loaded_paths(tree: Tree) -> set[str]:
    """Every path of the tensors that an earlier run left as loaded, in any part of the model."""
    paths = list(vars(tree.root.value).get(_UNTRAINED, ()))
    for layer in tree.modules:
        for name in vars(layer.value).get(_LOADED, "").splitlines():
            node = tree.get(join(layer.path, name))
            forms = ["{}"] if node is not None and node.registered else _STORED_AS
            paths += [join(layer.path, form.format(name)) for form in forms]
    return paths_of(filter(None, map(tree.get, paths)))


def trained_paths(tree: Tree) -> set[str]:
    """Every path of the tensors in those parts of the model that are trained."""
    parts = {node for node in tree.modules if _RUN in vars(node.value) and is_trained(node.value)}
    return paths_of(n for n in tree.tensors if parts and not parts.isdisjoint(n.ancestors()))


def paths_of(nodes: Iterable[Node]) -> set[str]:
    return {alias for node in nodes for alias in node.aliases}


def mark_trained(model: nn.Module) -> None:
    vars(unwrap(model)).pop(_UNTRAINED, None)


def is_trained(model: nn.Module) -> bool:
    """Whether trainprep has seen `model` train, or has restored its weights."""
    attributes = vars(unwrap(model))
    return _RUN in attributes and _UNTRAINED not in attributes


class Applied(NamedTuple):
    """What a stage does, whatever its name: its kind and the options that carry meaning."""

    kind: str
    options: dict[str, Any]


def applied(recipe: dict[str, Any], name: str, kind: str) -> Applied:
    """The stage `name` of a stored recipe."""
    entry = recipe["stages"][name].items()
    return Applied(kind, {k: _without_nulls(v) for k, v in entry if k != "kind" and v is not None})


def _without_nulls(value: Any) -> Any:
    """Rules that are switched off are no rules. Deeper down, null may be a value to set."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class Past:
    """The stages of a saved run. Each stands for one equal stage of a recipe, whatever its name."""

    def __init__(self, saved: Saved | None) -> None:
        records = saved["manifest"]["stages"] if saved else []
        #: The stages other than checks, less those that were taken.
        self.left = [
            (applied(saved["recipe"], record["name"], record["kind"]), record)
            for record in records
            if saved and record["effect"] != "check"
        ]

    def take(self, stage: Applied) -> Record | None:
        """The record of the first equal stage that is left."""
        index = next((i for i, (each, _) in enumerate(self.left) if each == stage), None)
        return None if index is None else self.left.pop(index)[1]

    def structure(self) -> list[tuple[str, Applied]]:
        """The structure stages that passed, each with its name."""
        done = ((stage, record) for stage, record in self.left if passed(record))
        return [(r["name"], stage) for stage, r in done if r["effect"] == "structure"]


def saved_run(
    recipe: dict[str, Any], manifest: Manifest, earlier: Saved | None, repeated: set[str]
) -> Saved:
    """One recipe and manifest for a run and for the `earlier` one on the same network.

    `repeated` names the run's stages that the earlier one had applied already.
    """
    if earlier is None:
        return {"format": FORMAT, "recipe": recipe, "manifest": manifest}
    old_build, *old = _stages(earlier["recipe"], earlier["manifest"])
    build, *new = _stages(recipe, manifest)
    stages = [build if passed(build[0]) else old_build]
    stages += [(r, entry) for r, entry in old if passed(r) and r["effect"] != "check"]
    stages += [(record, entry) for record, entry in new if record["name"] not in repeated]
    entries, records = dict[str, Any](), []
    for record, entry in stages:
        name = record["name"]
        if name in entries:
            name = next(other for n in count(2) if (other := f"{name}_{n}") not in entries)
            entry = entry if "_target_" in entry else {**entry, "kind": record["kind"]}
        entries[name] = entry
        records.append({**record, "name": name})
    # The earlier recipe's `model` constructs the network, and its `vars` may be referred to.
    merged = {**earlier["recipe"], **recipe, "stages": entries}
    if "model" in earlier["recipe"]:
        merged |= {key: earlier["recipe"][key] for key in ("model", "seed")}
    else:
        merged.pop("model", None)
    return {"format": FORMAT, "recipe": merged, "manifest": {**manifest, "stages": records}}


def _stages(recipe: dict[str, Any], manifest: Manifest) -> list[tuple[Record, dict[str, Any]]]:
    return [(record, recipe["stages"][record["name"]]) for record in manifest["stages"]]
