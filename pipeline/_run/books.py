"""What the runner keeps true of a model while a stage changes it.

Layers and tensors are followed by identity. A new tensor stands for an old one if it was computed
from it, or if the plan's `renames` says so.
"""

from collections import Counter
from typing import Any

from torch import nn

from trainprep._protocol import Context
from trainprep._run.lineage import Lineage
from trainprep._run.losses import Loss, size_of
from trainprep._run.manifest import Record
from trainprep._run.optimizer import OptimizerBooks
from trainprep.core._adapters import follow_adapters
from trainprep.core._cut import follow_moves
from trainprep.core._modes import guard_pins, is_pinned, pin
from trainprep.core._sparse import held_weights, hold_zeros
from trainprep.core._timed import follow_timed
from trainprep.core._walk import Node, Tree, join


class Books:
    """Make it before a stage's `apply`, run that inside `lineage`, and then call `update`."""

    def __init__(self, model: nn.Module, context: Context) -> None:
        self._context, self._before = context, Tree(model)
        self._loaded_paths = set(context.loaded)
        tensors = self._before.tensors
        self._loaded = {node for node in tensors if not context.loaded.isdisjoint(node.aliases)}
        self._held = held_weights(self._before)
        optimizer = context.optimizer
        self._optimizer = None if optimizer is None else OptimizerBooks(optimizer, self._before)
        self.lineage = Lineage(tensors, self._loaded)
        self._sizes = {n: size_of(n) for n in tensors if n in self._loaded and not n.dropped}
        #: The loaded values that the stage dropped or overwrote. `update` counts them.
        self.losses: list[Loss] = []
        #: The paths of the parameters that the stage made from no old one, if `lineage` ran.
        self.drawn: list[str] = []

    @property
    def before(self) -> Tree:
        return self._before

    def update(self, renames: dict[str, Any]) -> list[str]:
        """Follow the stage's edits. Returns the old paths of the `renames` that did not happen."""
        model = self._before.root.value
        after = Tree(model)
        named = {
            node: new
            for old, new in renames.items()
            if isinstance(new, str) and after.get(new) and (node := self._before.get(old))
        }
        paths, heirs = self._new_paths(after, named)
        new = [node for node in after.tensors if self._before.find(node.value) is None]
        sources = {node: heirs.get(node.path) or self.lineage.source_of(node.value) for node in new}
        self.drawn = [n.path for n in new if n.kind == "parameter" and sources[n] is None]
        self._count_losses(after, sources)
        self._follow_loaded(after, sources)
        self._follow_pins(after, paths)
        self._follow_zeros(after, sources)
        follow_timed(self._before, after, paths)
        guard_pins(after)
        if self._optimizer is not None:
            self._optimizer.update(after, paths, sources)
        if moved := {node.path: path for node, path in paths.items() if path != node.path}:
            self._context.records[:] = [_moved(record, moved) for record in self._context.records]
        follow_moves(model, moved)
        follow_adapters(self._before, after)
        return [old for old in renames if self._before.get(old) not in named]

    def _new_paths(
        self, after: Tree, renames: dict[Node, str]
    ) -> tuple[dict[Node, str], dict[str, Node]]:
        """Each old node's path, or that of its place if it left; and by path, those built anew."""
        paths: dict[Node, str] = {}
        rebuilt: set[Node] = set()
        for node in self._before.nodes:
            place = "" if node.owner is None else join(paths[node.owner], node.name)
            place, found = renames.get(node, place), after.find(node.value)
            if found is not None and node not in renames and place not in found.aliases:
                place = found.path
            paths[node] = place
            if found is None and (node in renames or node.owner in rebuilt):
                rebuilt.add(node)
        return paths, {paths[node]: node for node in rebuilt}

    def _count_losses(self, after: Tree, sources: dict[Node, Node | None]) -> None:
        inherited: Counter[Node | None] = Counter()
        for node, source in sources.items():
            inherited[source] += 0 if node.dropped else size_of(node)
        staying = (node.value for node in after.tensors if self._sizes and not node.dropped)
        merged = set[Node]().union(*map(self.lineage.ingredients_of, staying))
        condensed, self._context.condensed = self._context.condensed, set()
        for node, size in self._sizes.items():
            if not condensed.isdisjoint(node.aliases):
                continue
            left = after.find(node.value) is None or bool(node.dropped)
            if left:
                is_merged = node in merged and not node.dropped and not inherited[node]
                lost = 0 if is_merged else size - inherited[node]
            elif self._context.loaded.isdisjoint(node.aliases):
                lost = size
            elif size_of(node) < size:
                lost, left = size - size_of(node), True
            else:
                lost = self.lineage.overwritten(node)
            if lost > 0:
                self.losses.append(Loss(node, lost, dropped=left))

    def _follow_loaded(self, after: Tree, sources: dict[Node, Node | None]) -> None:
        """The stage itself may have added paths to `context.loaded`, or taken some out."""
        context = self._context
        kept = {node for node in self._loaded if not context.loaded.isdisjoint(node.aliases)}
        added = (context.loaded - self._loaded_paths) | context.carried
        context.carried = set()
        context.loaded = {
            alias
            for node in after.tensors
            if (sources.get(node) or self._before.find(node.value)) in kept
            or not added.isdisjoint(node.aliases)
            for alias in node.aliases
        }

    def _follow_zeros(self, after: Tree, sources: dict[Node, Node | None]) -> None:
        """A weight that stands for a sparse one, or takes its place, has its zeros held."""
        if not self._held:
            return
        held = held_weights(after)
        for node in after.parameters:
            old = self._before.find(node.value) or sources[node] or self._before.get(node.path)
            if old in self._held and not nn.parameter.is_lazy(node.value) and node.value.ndim > 1:
                hold_zeros(node, held.get(node, self._held[old]))

    def _follow_pins(self, after: Tree, paths: dict[Node, str]) -> None:
        """New layers that take the place of a pinned one are pinned."""
        for old in self._before.modules:
            if not is_pinned(old.value) or after.find(old.value) is not None:
                continue
            if (heir := after.get(paths[old])) is not None and heir.kind == "module":
                for node in Tree(heir.value, tensors=False).modules:
                    if self._before.find(node.value) is None:
                        pin(node.value)


def _moved(record: Record, moved: dict[str, str]) -> Record:
    """A copy for later stages, with today's paths in each `path` and in each list of strings."""

    def follow(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: follow(name, member) for name, member in value.items()}
        if isinstance(value, list):
            return [follow("path", member) for member in value]
        return moved.get(value, value) if key == "path" else value

    return {**record, **{key: follow(key, record[key]) for key in ("changes", "details")}}
