"""Changes that wait for an epoch or a step of training. The network itself holds them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainprep.core._walk import OWN_PREFIX, Node, Tree

_TIMED = f"{OWN_PREFIX}_timed"


@dataclass
class Timed:
    """The changes of one setattr stage with `at`. Pickled models have it, under this name."""

    #: The stage's `details.key`, which stays the same under another name and in a checkpoint.
    key: str
    #: `epoch` or `step`, and how many of them come before the changes.
    unit: str
    count: int
    #: As a plan stores them, with the paths that they have now.
    changes: list[dict[str, Any]]
    #: The `epoch` and `step` at which the changes were made, their `order` among such, and the
    #: number of later runs' stages that have `followed` them, if any has.
    reached: dict[str, int] | None = None
    #: The paths of the parameters that trained until then, and no longer.
    froze: list[str] = field(default_factory=list)
    #: Takes the changes back. A copy of the model has none.
    undo: ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "undo": None}

    def __str__(self) -> str:
        return f"{self.unit} {self.count}"

    @property
    def is_for_training(self) -> bool:
        """Whether it only freezes and thaws, which no evaluation sees."""
        return all(each["attribute"] in ("requires_grad", "training") for each in self.changes)

    @property
    def gradients(self) -> dict[str, bool]:
        """The new `requires_grad`, by the parameter's path."""
        return {c["path"]: c["new"] for c in self.changes if c["attribute"] == "requires_grad"}


def timetable(model: nn.Module) -> dict[str, Timed]:
    """By key, in the order of the stages."""
    return dict(vars(model).get(_TIMED, {}))


def add_timed(model: nn.Module, timed: Timed) -> None:
    vars(model)[_TIMED] = {**timetable(model), timed.key: timed}


def ever_trainable(tree: Tree) -> list[Node]:
    """The parameters that train at any time of the run: now, after a thaw, or before a freeze."""
    others: set[int] = set()
    for owner in tree.modules:
        if table := timetable(owner.value):
            below = tree if owner is tree.root else Tree(owner.value)
            for timed in table.values():
                thaws = [path for path, new in timed.gradients.items() if new]
                paths = timed.froze if timed.reached else thaws
                others.update(id(node.value) for node in map(below.get, paths) if node)
    return [n for n in tree.parameters if n.value.requires_grad or id(n.value) in others]


@contextmanager
def all_thawed(tree: Tree) -> Iterator[list[Node]]:
    """For the block, all that ever trains requires a gradient. Yields what did not before."""
    frozen = [node for node in ever_trainable(tree) if not node.value.requires_grad]
    with ExitStack() as undo:
        for node in frozen:
            node.value.requires_grad = True
            undo.callback(setattr, node.value, "requires_grad", False)
        yield frozen


def count_later_stage(model: nn.Module) -> None:
    """Note that a stage came after the changes that were made, whose training is then over."""
    for timed in timetable(model).values():
        if timed.reached is not None:
            timed.reached["followed"] = timed.reached.get("followed", 0) + 1
            timed.froze = []


def follow_timed(before: Tree, after: Tree, paths: dict[Node, str]) -> None:
    """Keep the changes with their layers and tensors, or with new ones in the same place."""

    def moved(path: str, attribute: str = "requires_grad") -> str | None:
        old = before.get(path)
        new = after.get(paths[old]) if old else None
        if old is None or new is None or new.dropped:
            return None
        is_heir = not before.find(new.value) and hasattr(new.value, attribute.partition(".")[0])
        return new.path if new.value is old.value or is_heir else None

    def sharing_mode(path: str) -> Iterator[str]:
        """The new layers in a layer's place, such as its adapter. They were given its pin."""
        old = before.get(path)
        for place in dict.fromkeys([path, paths[old]] if old else []):
            if (top := after.get(place)) and top.kind == "module" and not before.find(top.value):
                for part in Tree(top.value, tensors=False).modules:
                    new = after.node_of(part.value)
                    if not before.find(new.value) and (new is top or not before.get(new.path)):
                        yield new.path

    def followed(change: dict[str, Any]) -> Iterator[dict[str, Any]]:
        places = [moved(change["path"], change["attribute"])]
        places += sharing_mode(change["path"]) if change["attribute"] == "training" else []
        return ({**change, "path": path} for path in dict.fromkeys(places) if path is not None)

    for timed in timetable(after.root.value).values():
        timed.froze = list(filter(None, map(moved, timed.froze)))
        timed.changes = [each for change in timed.changes for each in followed(change)]
