"""The containers that `remove` shortens, and the paths that their entries have afterwards."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from trainprep._compat.torch import child_table
from trainprep.core import Tree
from trainprep.core._walk import join

#: An entry of a container: the container's path, and the entry's name in it.
Entry = tuple[str, str]


@dataclass(frozen=True)
class Stack:
    """A ModuleList or Sequential, with the names of its entries and of those that go."""

    path: str
    names: tuple[str, ...]
    gone: frozenset[str]

    @cached_property
    def kept(self) -> list[int]:
        return [index for index, name in enumerate(self.names) if name not in self.gone]

    @cached_property
    def new_names(self) -> dict[str, str]:
        """Those of the entries that stay. Names of the user's own choice are kept."""
        numbered = self.names == tuple(map(str, range(len(self.names))))
        staying = (self.names[index] for index in self.kept)
        return {name: str(new) if numbered else name for new, name in enumerate(staying)}

    @property
    def shifts(self) -> bool:
        """Whether an entry that stays comes after one that goes."""
        return self.kept != list(range(len(self.kept)))

    def kept_below(self, index: int) -> int:
        return sum(each < index for each in self.kept)


class Stacks(dict[str, Stack]):
    """By their paths before the removal."""

    @classmethod
    def of(cls, tree: Tree, entries: Iterable[Entry]) -> "Stacks":
        gone: dict[str, set[str]] = {}
        for path, name in entries:
            gone.setdefault(path, set()).add(name)
        stacks = cls(
            (path, Stack(path, tuple(child_table(tree[path].value)), frozenset(names)))
            for path, names in gone.items()
        )
        return cls(item for item in stacks.items() if stacks.moved(item[0]) is not None)

    @property
    def entries(self) -> dict[str, list[str]]:
        return {path: [n for n in s.names if n in s.gone] for path, s in self.items()}

    @property
    def removed(self) -> list[str]:
        return [join(path, name) for path, names in self.entries.items() for name in names]

    def moved(self, path: str) -> str | None:
        """The path after the removal. None for what is in a removed entry."""
        old = new = ""
        for name in path.split(".") if path else ():
            stack = self.get(old)
            if stack is not None and name in stack.gone:
                return None
            old, new = (
                join(old, name),
                join(new, stack.new_names.get(name, name) if stack else name),
            )
        return new

    def hold(self, path: str) -> bool:
        """Whether the path is inside one of the containers."""
        return any(is_inside(path, stack) for stack in self)


def is_inside(path: str, above: str) -> bool:
    return path != above and (not above or path.startswith(f"{above}."))
