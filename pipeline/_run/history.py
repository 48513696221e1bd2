"""What a network, or a checkpoint, remembers of the stages that prepared it."""

from collections.abc import Iterable
from itertools import count
from typing import Any

from torch import nn

from trainprep._recipe import Recipe, Step
from trainprep._run.manifest import FORMAT, Manifest, Record
from trainprep.core._walk import Node, Tree, unwrap

#: `format`, `recipe` and `manifest`, as plain data.
Saved = dict[str, Any]

_RUN, _UNTRAINED = "_trainprep_run", "_trainprep_untrained"


def remembered(model: nn.Module) -> Saved | None:
    saved: Saved | None = unwrap(model).__dict__.get(_RUN)
    return saved


def remember(model: nn.Module, saved: Saved, *, trained: bool, loaded: Iterable[str] = ()) -> None:
    """`loaded` has the paths of an untrained model's tensors that hold loaded weights."""
    attributes = unwrap(model).__dict__
    attributes[_RUN] = {key: saved[key] for key in ("format", "recipe", "manifest")}
    # The flag's absence means trained, which is the safe reading.
    attributes.pop(_UNTRAINED, None)
    if not trained:
        attributes[_UNTRAINED] = sorted(loaded)


def loaded_paths(model: nn.Module) -> set[str]:
    return set(unwrap(model).__dict__.get(_UNTRAINED, ()))


def mark_trained(model: nn.Module) -> None:
    unwrap(model).__dict__.pop(_UNTRAINED, None)


def trained_tensors(model: nn.Module) -> list[Node]:
    """The tensors in those parts of `model` that are trained, such as a backbone from `load`."""
    tree = Tree(model)
    parts = {node for node in tree.modules if is_trained(node.value)}
    return [node for node in tree.tensors if parts and not parts.isdisjoint(node.ancestors())]


def is_trained(model: nn.Module) -> bool:
    """Whether trainprep has seen `model` train, or has restored its weights."""
    attributes = unwrap(model).__dict__
    return _RUN in attributes and _UNTRAINED not in attributes


def options_of(entry: dict[str, Any]) -> dict[str, Any]:
    """A stage's entry in a stored recipe, without what does not change its meaning."""
    return {key: _without_nulls(v) for key, v in entry.items() if key != "kind" and v is not None}


def _without_nulls(value: Any) -> Any:
    """Rules that are switched off are no rules. Deeper down, null may be a value to set."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class Past:
    """The stages of a saved run. Each stands for one equal stage of a recipe, whatever its name."""

    def __init__(self, saved: Saved | None) -> None:
        self._entries = saved["recipe"]["stages"] if saved else {}
        records = saved["manifest"]["stages"] if saved else []
        #: The records that no step has taken.
        self.left: list[Record] = [each for each in records if each["effect"] != "check"]

    def options(self, record: Record) -> dict[str, Any]:
        return options_of(self._entries[record["name"]])

    def take(self, step: Step, recipe: Recipe) -> Record | None:
        wanted = (step.kind, options_of(recipe.stored["stages"][step.name]))
        equal = (r for r in self.left if (r["kind"], self.options(r)) == wanted)
        found = next(equal, None)
        self.left = [record for record in self.left if record is not found]
        return found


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
    stages = [build if build[0]["status"] == "passed" else old_build]
    stages += [(r, entry) for r, entry in old if r["status"] == "passed" and r["effect"] != "check"]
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
