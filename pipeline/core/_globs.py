"""Path patterns: globs over dotted paths, and `re:` expressions."""

import re
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property

from trainprep.core._errors import nearest
from trainprep.core._regex import full_matcher

Matcher = Callable[[str], object]

#: With no more than these, a glob cannot make `re` backtrack for long.
_FEW_STARS = 4
_TOKEN = re.compile(r"\*+|\?|\[!?[^\]\[.]+\]|.", re.DOTALL)
_FROM_WILDCARD = re.compile(r"(^|\.)[^.]*[*?\[].*", re.DOTALL)


def _token_regex(token: str) -> str:
    if token.startswith("*"):
        return r"[^.]*" if token == "*" else r".*"
    if token == "?":
        return r"[^.]"
    if len(token) == 1:
        return re.escape(token)
    negated = token.startswith("[!")
    members = re.escape(token[1 + negated : -1]).replace(r"\-", "-")
    return f"[^.{members}]" if negated else f"[{members}]"


def _segment_regex(segment: str) -> str:
    return "".join(map(_token_regex, _TOKEN.findall(segment)))


def path_matcher(pattern: str, *, below: bool = True) -> Matcher:
    """A test for paths. A glob also takes what is `below` its matches; a regex never does.

    Raises re.error for a pattern that does not compile.
    """
    if pattern.startswith("re:"):
        return full_matcher(pattern[3:])
    # Each segment owns the dot before it, which lets `**` stand for no segment at all.
    segments = pattern.split(".") if pattern else []
    parts = [r"(?:\.[^.]+)*" if s == "**" else r"\." + _segment_regex(s) for s in segments]
    match = _glob_matcher(pattern, "".join(parts) + (r"(?:\..*)?" if below else ""))
    return lambda path: match(f".{path}" if path else "")


def name_matcher(pattern: str) -> Matcher:
    """A test for a tensor's own name."""
    if pattern.startswith("re:"):
        return full_matcher(pattern[3:])
    return _glob_matcher(pattern, _segment_regex(pattern))


def _glob_matcher(pattern: str, regex: str) -> Matcher:
    if len(re.findall(r"\*+", pattern)) > _FEW_STARS:
        return full_matcher(f"(?s){regex}")
    return re.compile(regex, re.DOTALL).fullmatch


def mended_globs(pattern: str, paths: list[str]) -> list[str]:
    """The globs that match a path, and differ from this one in one name that no path has."""
    if pattern.startswith("re:") or not _FROM_WILDCARD.search(pattern):
        return []
    names = dict.fromkeys(name for path in paths for name in path.split("."))
    segments, mended = pattern.split("."), []
    for at, segment in enumerate(segments):
        if any(map(name_matcher(segment), names)):
            continue
        word = segment.strip("*")
        swapped = [name for name in names if sorted(name) == sorted(word)]
        for name in swapped or nearest(word, names):
            glob = ".".join([*segments[:at], segment.replace(word, name), *segments[at + 1 :]])
            if any(map(path_matcher(glob), paths)):
                mended.append(glob)
    return mended


class PathIndex:
    """Numbered paths. A glob that starts with plain names is tried only on those below them."""

    def __init__(self, paths: list[tuple[str, int]]) -> None:
        self._paths = paths

    @cached_property
    def _sorted(self) -> list[tuple[str, int]]:
        return sorted(self._paths)

    def matching(self, pattern: str) -> set[int]:
        matches, paths = path_matcher(pattern), self._paths
        start = "" if pattern.startswith("re:") else _FROM_WILDCARD.sub("", pattern)
        if start:  # "/" is the character after "."
            first, end = (bisect_left(self._sorted, (path,)) for path in (start, f"{start}/"))
            paths = self._sorted[first:end]
        return {number for path, number in paths if matches(path)}
