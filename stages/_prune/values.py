"""From the values that a recipe names to calls of modules."""

from dataclasses import dataclass

from trainprep.core import Tree
from trainprep.core._cut.runtime import cuts_of
from trainprep.core._errors import Problems, counted, did_you_mean, listing
from trainprep.stages._prune.calls import Key
from trainprep.stages._prune.options import parsed
from trainprep.stages._prune.recording import Recording


@dataclass(frozen=True)
class Value:
    """A module's output that the recipe names."""

    #: The name it is fed or returned under, and the recipe's key and words for it.
    name: str
    where: str
    written: str
    path: str
    #: None if the recipe did not say which call.
    number: int | None

    @property
    def key(self) -> Key:
        return self.path, self.number or 0


def resolved(tree: Tree, values: dict[str, str], key: str, problems: Problems) -> list[Value]:
    found, model = [], type(tree.root.value).__name__
    for name, written in values.items():
        where = key if name == written else f"{key}.{name}"
        path, number = parsed(written)
        node = tree.get(path)
        if node is None:
            paths = [alias for n in tree.modules[1:] if not n.dropped for alias in n.aliases]
            longer = [alias for alias in paths if alias.endswith(f".{path}")]
            hint = did_you_mean(path, paths)
            if longer:
                hint = f"Did you mean {longer[0]!r}? Paths start at the root."
            problems.add(where, f"{model} has no layer {path!r}.", hint)
        elif node.kind != "module":
            hint = f"Did you mean {node.owner.path!r}?" if node.owner and node.owner.path else ""
            problems.add(where, f"{path!r} is a tensor, and a cut names a module's output.", hint)
        elif node.dropped and not _is_fed(tree, node.path):
            problems.add(where, f"{path!r} is part of what the cut {node.dropped!r} dropped.")
        else:
            found.append(Value(name, where, written, node.path, number))
    return found


def _is_fed(tree: Tree, path: str) -> bool:
    return any(spec["path"] == path for cut in cuts_of(tree.root.value) for spec in cut.feeds)


def check_calls(tree: Tree, value: Value, seen: list[Recording], problems: Problems) -> None:
    """Report a value that names no call, or more than one."""
    calls = [[c for c in each.calls if c.path == value.path and c.returned] for each in seen]
    count, path = max(map(len, calls)), parsed(value.written)[0]
    choices = listing([f"{path}:{number}" for number in range(count)], 12)
    if not count:
        text = f"{path!r} never returned a value while the example batch ran, in either mode."
        problems.add(value.where, text, _never_called(tree, value.path, seen))
    elif value.number is None and count > 1:
        text = f"{path!r} is called {count} times in one forward."
        problems.add(value.where, text, f"Say which call: {choices}.")
    elif value.key[1] >= count:
        text = f"{value.written!r} does not exist: {path!r} has {counted(count, 'call')}."
        problems.add(value.where, text, f"Choose from: {choices}.")
    elif not any(c.returns_tensors for each in calls for c in each if c.key == value.key):
        problems.add(value.where, f"{value.written!r} returns no tensor.")


def _never_called(tree: Tree, path: str, seen: list[Recording]) -> str:
    returned = [call for each in seen for call in each.calls if call.returned]
    if inside := [call for call in returned if call.path.startswith(f"{path}.")]:
        last = max(inside, key=lambda call: (call.end, -call.index))
        return f"It is not called itself, but its parts are. Did you mean {last.path!r}?"
    ran = {call.path for call in returned}
    if above := next((node.path for node in tree[path].ancestors() if node.path in ran), None):
        return f"Give an example that runs it, or cut at {above!r}, which does run."
    return "Give an example that runs it. A module whose `forward` is called directly is not seen."
