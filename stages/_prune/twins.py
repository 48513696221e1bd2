"""Comparing the model that the old config constructs with the one that a new config does.

What differs between these twins, other than the removed blocks, is what depends on a block's place.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainprep.core import Node, Tree
from trainprep.core._configs import constructed
from trainprep.core._walk import join
from trainprep.stages._prune.plan import Rows
from trainprep.stages._prune.stacks import Stack, Stacks, is_inside

_MODULES_OWN = frozenset(vars(nn.Module()))
_NUMBERING = re.compile(r"layer|block|stage|depth|(^|_)(idx|index|indices|id)$")


class Twin:
    """A model like `holder`, constructed from a config without weights."""

    def __init__(self, holder: Node, config: Any) -> None:
        built = constructed(type(holder.value), config)
        self.tree = Tree(built, prefix=holder.path)
        state = built.state_dict(keep_vars=True).items()
        self.shapes = {join(holder.path, k): v.shape for k, v in state if isinstance(v, Tensor)}

    def length(self, path: str | None) -> int | None:
        module = getattr(None if path is None else self.tree.get(path), "value", None)
        return len(module) if isinstance(module, (nn.ModuleList, nn.Sequential)) else None


class Difference(NamedTuple):
    """An attribute of a module, by the module's path before the removal."""

    module: str
    name: str
    old: Any
    new: Any


@dataclass
class Comparison:
    #: The containers whose lengths are wrong, and the other modules and tensors that do not fit.
    lengths: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    #: Indices and counts, which the model takes over, and settings, which it must keep.
    numbering: list[Difference] = field(default_factory=list)
    settings: list[Difference] = field(default_factory=list)
    handed_on: dict[str, str] = field(default_factory=dict)
    rows: list[Rows] = field(default_factory=list)
    #: The attributes of the modules that get what is handed on, or that lose rows.
    along: list[Difference] = field(default_factory=list)

    @property
    def faults(self) -> tuple[int, int, int]:
        return len(self.lengths), len(self.misfits) + len(self.settings), len(self.rows)


def compare(old: Twin, new: Twin, stacks: Stacks, waiting: list[str]) -> Comparison:
    """The containers in `waiting` are left out: their turn comes later."""
    found = Comparison()
    skipped = [*waiting, *filter(None, map(stacks.moved, waiting))]

    def counts(path: str) -> bool:
        return not any(path == each or is_inside(path, each) for each in skipped)

    _compare_tensors(old, new, stacks, found)
    found.misfits = list(filter(counts, found.misfits))
    touched = {path.rpartition(".")[0] for path in found.handed_on.values()}
    touched |= {rows.path.rpartition(".")[0] for rows in found.rows}
    for node in old.tree.modules:
        if (path := stacks.moved(node.path)) is None or not counts(node.path):
            continue
        length = len(stacks[node.path].kept) if node.path in stacks else old.length(node.path)
        if length != new.length(path):
            is_own = node.path in stacks or not stacks.hold(node.path)
            (found.lengths if is_own else found.misfits).append(node.path)
        elif (twin := new.tree.get(path)) is None or type(twin.value) is not type(node.value):
            found.misfits.append(node.path)
        else:
            is_above = any(is_inside(each, node.path) for each in stacks)
            for each in _differences(node, twin.value):
                if _is_numbering(each, is_above):
                    found.numbering.append(each)
                else:
                    (found.along if node.path in touched else found.settings).append(each)
    return found


def _compare_tensors(old: Twin, new: Twin, stacks: Stacks, found: Comparison) -> None:
    staying = {moved: path for path in old.shapes if (moved := stacks.moved(path))}
    for moved, path in staying.items():
        if moved not in new.shapes:
            found.misfits.append(path)
        elif new.shapes[moved] != old.shapes[path]:
            rows = (_rows(path, old.shapes[path], new.shapes[moved], s) for s in stacks.values())
            if not stacks.hold(path) and (cut := next(filter(None, rows), None)):
                found.rows.append(cut)
            else:
                found.misfits.append(path)
    for path in (path for path in new.shapes if path not in staying):
        gifts = (_gift(path, old, new, stack) for stack in stacks.values())
        if gift := next(filter(None, gifts), None):
            found.handed_on |= gift
        else:
            found.misfits.append(path)
    if found.misfits:  # the first blocks are of two kinds
        found.misfits += found.handed_on
        found.handed_on = {}


def _rows(path: str, old: tuple[int, ...], new: tuple[int, ...], stack: Stack) -> Rows | None:
    """Equal parts for each block; one more, for the embeddings; or one between each two blocks."""
    axes = [axis for axis, (a, b) in enumerate(zip(old, new, strict=False)) if a != b]
    if len(old) != len(new) or len(axes) != 1:
        return None
    before, after, blocks = old[axes[0]], new[axes[0]], len(stack.names)
    if before % blocks == 0 and after == (size := before // blocks) * len(stack.kept):
        kept = [index * size + offset for index in stack.kept for offset in range(size)]
    elif (before, after) == (blocks + 1, len(stack.kept) + 1):
        kept = [0, *(index + 1 for index in stack.kept)]
    elif (before, after) == (blocks - 1, len(stack.kept) - 1):
        kept = stack.kept[:-1]
    else:
        return None
    return Rows(path=path, axis=axes[0], kept=kept)


def _gift(path: str, old: Twin, new: Twin, stack: Stack) -> dict[str, str]:
    """Where a tensor that only the first block has must go, as T5's position bias."""
    first = join(stack.path, stack.names[0])
    if not stack.kept or not is_inside(path, first) or old.shapes.get(path) != new.shapes[path]:
        return {}
    source, target = first, join(stack.path, stack.names[stack.kept[0]])
    for name in path.removeprefix(f"{first}.").split("."):
        source, target = join(source, name), join(target, name)
        if old.tree.get(target) is None:
            return {source: target}
    return {}


def _differences(node: Node, twin: nn.Module) -> list[Difference]:
    """Rates of dropout and drop-path do not count: each block keeps its own."""
    ours, theirs = vars(node.value), vars(twin)
    names = (n for n in ours if n in theirs and n not in _MODULES_OWN and not n.startswith("_"))
    pairs = ((n, ours[n], theirs[n]) for n in names if is_plain(ours[n]) and is_plain(theirs[n]))
    kind = type(twin).__name__.lower()
    return [
        Difference(node.path, name, one, other)
        for name, one, other in pairs
        if not _equal(one, other) and not ("drop" in kind + name and isinstance(one, float))
    ]


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(type(key) in (int, str) and is_plain(each) for key, each in value.items())
    return value is None or type(value) in (bool, int, float, str)


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-12) or (one != one and other != other)
    if isinstance(one, dict) and isinstance(other, dict):  # a kind of block may be gone
        return all(key in one and _equal(one[key], value) for key, value in other.items())
    return bool(one == other)


def _is_numbering(difference: Difference, is_above: bool) -> bool:
    """A module around the blocks keeps counts and lists of them under any name."""
    kinds = {type(difference.old), type(difference.new)}
    if kinds & {float, str} or (bool in kinds and not is_above):
        return False
    return is_above or bool(_NUMBERING.search(difference.name))
