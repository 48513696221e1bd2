"""`remove`: shortening a ModuleList or a Sequential. What is left is an ordinary model."""

import copy
import weakref
from typing import Any

from torch import nn

from trainprep._compat.torch import child_table, load_pre_hooks
from trainprep._protocol import Rule
from trainprep.core import Node, Tree, select_layers
from trainprep.core._cut.runtime import add_hook
from trainprep.core._cut.surgery import IgnoreKeys
from trainprep.core._errors import Problems, listing
from trainprep.core._walk import join
from trainprep.stages._prune.counts import count_edits, is_config, set_dotted
from trainprep.stages._prune.plan import CountEdit, PruneChange, PrunePlan, Removal
from trainprep.stages._prune.report import change


class IgnoreEntries(IgnoreKeys):
    """Takes the removed entries' tensors out of a checkpoint that is being loaded."""

    def __init__(self, module: nn.Module | None, names: list[str]) -> None:
        # A strong reference would keep a deleted model's blocks in memory until a collection.
        self._container = None if module is None else weakref.ref(module)
        self.names = names

    @property
    def module(self) -> nn.Module | None:  # type: ignore[override]
        return None if self._container is None else self._container()

    def __deepcopy__(self, memo: dict[int, Any]) -> "IgnoreEntries":
        return IgnoreEntries(copy.deepcopy(self.module, memo), self.names)

    def __reduce__(self) -> Any:
        # A pickle of the shortened model must open without trainprep: it gets a hook that takes
        # any arguments and does nothing.
        return getattr, ("", "format")


def plan_removal(plan: PrunePlan, model: nn.Module, rules: list[Rule], key: str) -> None:
    """Shorten `model`, which the caller will undo, and add to `plan` how to do so again."""
    tree = Tree(model)
    entries = _entries(tree, rules, key)
    lengths = {path: len(tree[path].value) for path in entries}
    _shorten(tree, entries)
    after = Tree(model)
    gone = [node for node in tree.tensors if node.registered and after.find(node.value) is None]
    holders = {above for node in gone for above in node.ancestors()}
    removed = (tree[join(path, name)] for path, names in entries.items() for name in names)
    weightless = (node for node in removed if node not in holders)
    plan.changes += [change(node, "remove") for node in (*gone, *weightless)]
    edits, plan.findings = count_edits(after, lengths)
    _set_counts(after, edits)
    for edit in edits:
        path = join(edit.module, edit.attribute)
        plan.changes.append(PruneChange(path=path, rule="remove", old=edit.old, new=edit.new))
    for path, count in lengths.items():
        plan.summary.append(f"{path or 'the model'}: {count} entries -> {len(tree[path].value)}")
    plan.removal = Removal(entries=entries, counts=edits)


def remove(model: nn.Module, removal: Removal) -> None:
    _shorten(Tree(model, tensors=False), removal.entries)
    _set_counts(Tree(model, tensors=False), removal.counts)


def _shorten(tree: Tree, entries: dict[str, list[str]]) -> None:
    for path, names in entries.items():
        for name in names:
            tree[join(path, name)]  # a plan for another model must fail before it changes any
    for path, names in entries.items():
        container, keys = tree[path].value, list[str]()
        for name in names:
            keys += child_table(container)[name].state_dict(prefix=f"{name}.")
            delattr(container, name)
        add_hook(load_pre_hooks(container), IgnoreEntries(container, keys))


def _set_counts(tree: Tree, edits: list[CountEdit]) -> None:
    if not edits:
        return
    copies: dict[int, Any] = {}
    for node in tree.modules:  # another model may have been built from the same configs
        if is_config(config := vars(node.value).get("config")):
            vars(node.value)["config"] = copy.deepcopy(config, copies)
    for edit in edits:
        set_dotted(tree[edit.module].value, edit.attribute, edit.new)


def _entries(tree: Tree, rules: list[Rule], key: str) -> dict[str, list[str]]:
    """By container, the names of the entries to take out."""
    problems, selected = Problems(), set[Node]()
    for rule in rules:
        with problems.collect():
            selected.update(select_layers(tree, rule.selector, key))
    chosen: dict[Node, set[str]] = {}
    for node in tree.modules:
        if node not in selected or not selected.isdisjoint(node.ancestors()):
            continue
        if node.owner is None or not isinstance(node.parent, (nn.ModuleList, nn.Sequential)):
            text = f"{node.path or 'the model'!r} is no entry of a ModuleList or Sequential."
            hint = "To end the model earlier, use `fetch`; to swap a layer, `replace`."
            problems.add(key, text, hint)
        elif len(node.links) > 1:
            text = f"{node.path!r} is shared: it is also {listing(map(repr, node.aliases[1:]))}."
            problems.add(key, text, "Cut at one of its calls with `fetch`.")
        else:
            chosen.setdefault(node.owner, set()).add(node.name)
    entries = {}
    for container, names in chosen.items():
        order = list(child_table(container.value))
        entries[container.path] = order[len(order) - len(names) :]
        if staying := [name for name in entries[container.path] if name not in names]:
            first = join(container.path, next(name for name in order if name in names))
            text = f"{first!r} is followed by {join(container.path, staying[0])!r}, which stays."
            hint = "Only the last entries can go, or the others' keys would change."
            problems.add(key, text, hint)
    problems.raise_any()
    return entries
