"""`remove`: shortening a ModuleList or a Sequential. What is left is an ordinary model."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainprep._compat.torch import child_table, load_pre_hooks
from trainprep.core import Node, Tree
from trainprep.core._cut.runtime import add_hook, cuts_of
from trainprep.core._cut.surgery import IgnoreKeys, follow_moves
from trainprep.core._settings import own_configs, set_dotted
from trainprep.core._trace.snapshot import Snapshot, kept_attributes
from trainprep.core._walk import join
from trainprep.stages._prune.plan import CountEdit, Removal, Rows
from trainprep.stages._prune.stacks import Stack, Stacks, is_inside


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
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        IgnoreEntries.__init__(twin, copy.deepcopy(self.module, memo), self.names)
        return twin

    def __reduce__(self) -> Any:
        # A pickle of the shortened model must open without trainprep: it gets a hook that takes
        # any arguments and does nothing.
        return getattr, ("", "format")


class RenumberEntries(IgnoreEntries):
    """Gives a full checkpoint the new numbers. It is known by a number that the list has lost."""

    def __init__(self, module: nn.Module, keys: list[str], moves: dict[str, str | None]) -> None:
        super().__init__(module, [])
        self._moves = moves
        self._lost = _entries(keys) - _entries(_moved(key, moves) or "" for key in keys)

    def __call__(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        own = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        found = {key for key in own if key.partition(".")[0] in self._lost}
        if found and self.module is not None and found - self.module.state_dict().keys():
            moved = [(_moved(key, self._moves), state.pop(prefix + key)) for key in own]
            state.update({prefix + key: value for key, value in moved if key})


def _entries(keys: Iterable[str]) -> set[str]:
    return {key.partition(".")[0] for key in keys}


def _moved(key: str, moves: dict[str, str | None]) -> str | None:
    """By the first of `moves` that the key is in. None if that is removed."""
    for old, new in moves.items():
        if key == old or is_inside(key, old):
            return new and new + key.removeprefix(old)
    return key


@contextmanager
def undone(tree: Tree) -> Iterator[None]:
    """After the block, the model is as it was before any `rehearse` in it."""
    modules = [node.value for node in tree.modules]
    with kept_attributes(modules), Snapshot(vars(cut) for m in modules for cut in cuts_of(m)):
        yield


def rehearse(model: nn.Module, removal: Removal) -> None:
    """Remove while planning. After `apply` it is the runner that makes earlier cuts follow."""
    remove(model, removal)
    follow_moves(model, {})


def remove(model: nn.Module, removal: Removal) -> None:
    tree = Tree(model)
    entries = [(path, name) for path, names in removal.entries.items() for name in names]
    named = [*(join(*entry) for entry in entries), *removal.handed_on]
    for path in (*named, *(rows.path for rows in removal.rows)):
        tree[path]  # a plan for another model must fail before it changes any
    stacks = Stacks.of(tree, entries)
    # From the outside in, so that each container sees all the keys of a full checkpoint.
    for stack in sorted(stacks.values(), key=lambda stack: len(stack.path)):
        _shorten(tree, stack, removal.handed_on)
    for rows in removal.rows:
        _keep_rows(tree[rows.path], rows)
    _set_counts(Tree(model, tensors=False), removal.counts)


def _shorten(tree: Tree, stack: Stack, handed_on: dict[str, str]) -> None:
    container, stem = tree[stack.path].value, f"{stack.path}." if stack.path else ""
    keys, moves = list(container.state_dict(keep_vars=True)), dict[str, str | None]()
    entries = {name: stack.new_names.get(name) for name in stack.names}
    for old, new in handed_on.items():
        if old.startswith(stem) and _moved(old.removeprefix(stem), entries) is None:
            owner, _, name = new.rpartition(".")
            setattr(tree[owner].value, name, tree[old].value)
            moves[old.removeprefix(stem)] = _moved(new.removeprefix(stem), entries)
    moves |= entries
    table = child_table(container)
    staying = {new: table[old] for old, new in stack.new_names.items()}
    table.clear()
    table.update(staying)
    if all(_moved(key, moves) in (key, None) for key in keys):
        hook = IgnoreEntries(container, [key for key in keys if _moved(key, moves) is None])
    else:
        hook = RenumberEntries(container, keys, moves)
    add_hook(load_pre_hooks(container), hook)


def _keep_rows(node: Node, rows: Rows) -> None:
    old = node.value
    new = old.detach().index_select(rows.axis, torch.tensor(rows.kept, device=old.device))
    if node.kind == "parameter":
        new = nn.Parameter(new, old.requires_grad)
    for owner, name in node.links:
        setattr(owner.value, name, new)


def _set_counts(tree: Tree, edits: list[CountEdit]) -> None:
    own_configs(tree, ((edit.module, edit.attribute) for edit in edits))
    for edit in edits:
        set_dotted(tree[edit.module].value, edit.attribute, copy.deepcopy(edit.new))
