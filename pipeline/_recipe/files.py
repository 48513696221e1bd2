"""Reading a recipe file, as people save them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from trainprep._compat.hydra import yaml_loader
from trainprep._recipe import typed
from trainprep.core._errors import Problem, RecipeError, did_you_mean, problem
from trainprep.core._paths import join

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000

_FREE_TEXT = r"""'[^']*'|"[^"]*"|#.*"""
#: The step in a key path that `<<: *base` or `<<: [*a, *b]` adds.
_MERGE = re.compile(r"<<\.(\d+\.)?")


@dataclass(frozen=True)
class Document:
    """A recipe before composition."""

    data: dict[str, Any]
    path: Path | None = None
    text: str = ""
    #: The line of each key path.
    lines: dict[str, int] = field(default_factory=dict)
    #: The file's folder, as an absolute path: a job may run in another directory.
    folder: Path | None = None
    #: The key paths with nothing after their colon.
    blanks: frozenset[str] = frozenset()

    def located(self, mistake: Problem) -> Problem:
        """Add the file and line to a mistake whose key is in this file."""
        line = self.lines.get(mistake.key)
        return mistake.with_hints(f"At {self.path}, line {line}.") if line else mistake

    def as_composed(self, composed: Any) -> "Document":
        """This document without the lines whose values an override or a group has replaced."""
        replaced = tuple(f"{key}." for key in _replaced(self.data, composed, ""))
        lines = {k: line for k, line in self.lines.items() if not f"{k}.".startswith(replaced)}
        return replace(self, lines=lines)


def _replaced(written: Any, composed: Any, key: str) -> Iterator[str]:
    if isinstance(written, dict) and isinstance(composed, dict):
        for name in written.keys() & composed.keys():
            yield from _replaced(written[name], composed[name], join(key, str(name)))
    elif repr(written) != repr(composed):  # nan differs from itself
        yield key


def read_document(path: Path, *, by_hand: bool = True) -> Document:
    """Read a recipe. Slips of typing are looked for in one that may be written `by_hand`."""
    raw = _read_bytes(path)
    try:
        loader = yaml_loader()(raw)  # reads 1e-3 as a number, and dates as text
    except yaml.reader.ReaderError as error:
        raise _unreadable(path, raw, error) from None
    text = raw.decode(loader.encoding).removeprefix("\ufeff")
    try:
        _check_size(path, text)
        root, lines = loader.get_single_node(), dict[str, int]()
        # A pasted space comes first: in an indentation, it also leaves the key above it blank.
        scalars = list(_scalars(path, root, "", lines))
        for key, scalar in sorted(scalars, key=lambda each: not typed.odd_space(each[1].value)):
            if by_hand and (slip := typed.slip_in(scalar, key)):
                raise _refusal(path, scalar.start_mark.line + 1, *slip)
        data = None if root is None else loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except RecipeError:
        raise
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise _refusal(path, 1, f"is not valid YAML: {str(error).splitlines()[0]}.") from None
    if data is not None and not isinstance(data, dict):
        found = "a list" if isinstance(data, list) else "a single value"
        raise _refusal(path, 1, f"holds {found}, but a recipe is a mapping, as in `model: ...`.")
    lines = {_MERGE.sub("", key): line for key, line in lines.items() if "<<." in key} | lines
    blanks = frozenset(_MERGE.sub("", key) for key, scalar in scalars if typed.is_blank(scalar))
    return Document(data or {}, path, text, lines, path.absolute().parent, blanks)


def _refusal(path: Path, line: int, text: str, *hints: str) -> RecipeError:
    return RecipeError(problem(f"{path}, line {line}", text, *hints))


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        others = [other.name for other in path.parent.glob("*.y*ml")]
        hint = did_you_mean(path.name, sorted(others))
        raise RecipeError(problem(str(path), "there is no such file.", hint)) from None
    except OSError as error:
        raise RecipeError(problem(str(path), f"cannot be read: {error.strerror}.")) from None
    if len(raw) > MAX_BYTES:
        raise RecipeError(problem(str(path), "is larger than 1 MiB, the limit for a recipe."))
    return raw


def _unreadable(path: Path, raw: bytes, error: yaml.reader.ReaderError) -> RecipeError:
    """PyYAML names a byte that it cannot decode, or a decoded character that YAML forbids."""
    forbidden = error.encoding == "unicode"
    offset = raw.find(chr(error.character).encode()) if forbidden else error.position
    line = raw.count(b"\n", 0, max(offset, 0)) + 1
    if forbidden and error.character:  # zeros come from UTF-16 without its byte-order mark
        return _refusal(path, line, f"has the control character U+{error.character:04X}.")
    return _refusal(path, line, "is not UTF-8 text.", "Save the file as UTF-8.")


def _check_size(path: Path, text: str) -> None:
    """Count values as aliases would expand them, before anything is built or recursed into."""
    total = 0
    anchors: dict[str, tuple[int, int]] = {}  # values, and levels below
    opened: list[list[Any]] = []  # anchor, total at the start, deepest level
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark is not None
        line, size, depth = event.start_mark.line + 1, 0, len(opened)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, total, depth])
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, depth = opened.pop()
            anchors[anchor] = (total - start, depth - len(opened))
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise _refusal(path, line, f"the alias *{event.anchor} contains itself.")
            size, below = anchors.get(str(event.anchor), (1, 0))
            depth += below
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100
            anchors[str(event.anchor)] = (size, 0)
        total += size
        if opened:
            opened[-1][2] = max(opened[-1][2], depth)
        if depth > MAX_DEPTH:
            raise _refusal(path, line, f"nests deeper than {MAX_DEPTH} levels, the limit.")
        if total > MAX_VALUES:
            text = f"holds more than {MAX_VALUES:,} values, the limit, once aliases are expanded."
            raise _refusal(path, line, text)


def _scalars(
    path: Path, node: yaml.Node | None, key: str, lines: dict[str, int]
) -> Iterator[tuple[str, yaml.ScalarNode]]:
    """Each key and value, set to be read as written. Adds the line of each key path to `lines`."""
    if isinstance(node, yaml.ScalarNode):
        typed.keep_value(node, key)
        yield key, node
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            lines[join(key, str(index))] = item.start_mark.line + 1
            yield from _scalars(path, item, join(key, str(index)), lines)
    if not isinstance(node, yaml.MappingNode):
        return
    seen: dict[str, int] = {}
    for name, value in node.value:
        line = name.start_mark.line + 1
        if not isinstance(name, yaml.ScalarNode):
            hint = "Quote an interpolation inside braces or brackets: '${...}'."
            raise _refusal(path, line, "has a key that is not plain text.", hint)
        inner = join(key, name.value)
        if name.value in seen:
            text = f"duplicate key {inner!r}, first written on line {seen[name.value]}."
            raise _refusal(path, line, text, "Merge the two, or rename one.")
        typed.keep_name(name)
        seen[name.value] = lines[inner] = line
        yield inner, name
        yield from _scalars(path, value, inner, lines)


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> RecipeError:
    mark = error.problem_mark or error.context_mark
    number = mark.line + 1 if mark else 1
    line = "".join(text.splitlines()[number - 1 : number])
    cause = " ".join(filter(None, (error.context, error.problem)))
    hint = ""
    spaces = (typed.odd_space(re.sub(_FREE_TEXT, "", each)) for each in text.split("\n"))
    odd = [(abs(at - number), at, space) for at, space in enumerate(spaces, 1) if space]
    if "'\\t'" in cause:
        cause, hint = "it has a tab", "YAML indents and separates with spaces only."
    elif "alias" in cause and (glob := re.search(r"\*[^\s,\]}]*", line)):
        cause = f"an unquoted {glob[0]} reads as a YAML alias"
        hint = f"Quote the pattern: '{glob[0]}'."
    elif "flow" in cause and "${" in line:
        hint = "Quote an interpolation inside braces or brackets: '${...}'."
    elif "escape" in cause:
        hint = "Put text with backslashes in single quotes."
    elif error.context_mark and error.context_mark.line + 1 != number:
        hint = f"That part starts on line {error.context_mark.line + 1}."
    pasted = "Line {1} has {2}; replace it with a plain one.".format(*min(odd)) if odd else ""
    return _refusal(path, number, f"is not valid YAML: {cause}.", line.strip()[:120], pasted, hint)
