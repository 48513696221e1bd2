"""`remove`: shortening a ModuleList or a Sequential."""

from functools import reduce
from typing import Any

from torch import nn

from trainprep._protocol import Rule
from trainprep.core import Node, Tree, select_layers
from trainprep.core._errors import Problems, listing
from trainprep.core._walk import join
from trainprep.stages._prune.counts import count_edits
from trainprep.stages._prune.entries import entry_names, own_configs, remove_entries
from trainprep.stages._prune.report import change


def plan_removal(model: nn.Module, rules: list[Rule], key: str) -> dict[str, Any]:
    """Shorten `model`, which the caller will undo, and return the plan that does so again."""
    tree = Tree(model)
    entries = _entries(tree, rules, key)
    lengths = {path: len(tree[path].value) for path in entries}
    _shorten(tree, entries)
    after = Tree(model)
    gone = [node for node in tree.tensors if node.registered and after.find(node.value) is None]
    holders = {above for node in gone for above in node.ancestors()}
    removed = (tree[join(path, name)] for path, names in entries.items() for name in names)
    changes = [
        change(node, "remove") for node in (*gone, *(n for n in removed if n not in holders))
    ]
    edits, findings = count_edits(after, lengths)
    _set_counts(after, edits)
    for edit in edits:
        path = join(edit["module"], edit["attribute"])
        changes.append({"path": path, "rule": "remove", "old": edit["old"], "new": edit["new"]})
    summary = [
        f"{path or 'the model'}: {count} entries -> {count - len(entries[path])}"
        for path, count in lengths.items()
    ]
    removal = {"entries": entries, "counts": edits}
    return {"removal": removal, "changes": changes, "findings": findings, "summary": summary}


def remove(model: nn.Module, removal: dict[str, Any]) -> None:
    tree = Tree(model, tensors=False)
    _shorten(tree, removal["entries"])
    _set_counts(Tree(model, tensors=False), removal["counts"])


def _shorten(tree: Tree, entries: dict[str, list[str]]) -> None:
    for path, names in entries.items():
        for name in names:
            tree[join(path, name)]  # a plan for another model must fail before it changes any
    for path, names in entries.items():
        remove_entries(tree[path].value, names)


def _set_counts(tree: Tree, edits: list[dict[str, Any]]) -> None:
    if edits:
        own_configs(tree)
    for edit in edits:
        *steps, name = edit["attribute"].split(".")
        holder = reduce(getattr, steps, tree[edit["module"]].value)
        is_tuple = isinstance(getattr(holder, name), tuple)
        setattr(holder, name, tuple(edit["new"]) if is_tuple else edit["new"])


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
            problems.add(
                key, text, "To end the model earlier, use `fetch`; to swap a layer, `replace`."
            )
        elif len(node.links) > 1:
            text = f"{node.path!r} is shared: it is also {listing(map(repr, node.aliases[1:]))}."
            problems.add(key, text, "Cut at one of its calls with `fetch`.")
        else:
            chosen.setdefault(node.owner, set()).add(node.name)
    entries = {}
    for container, names in chosen.items():
        order = entry_names(container.value)
        entries[container.path] = order[len(order) - len(names) :]
        if staying := [name for name in entries[container.path] if name not in names]:
            first = join(container.path, next(name for name in order if name in names))
            text = f"{first!r} is followed by {join(container.path, staying[0])!r}, which stays."
            problems.add(
                key, text, "Only the last entries can go, or the others' keys would change."
            )
    problems.raise_any()
    return entries
