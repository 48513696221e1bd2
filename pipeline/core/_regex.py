"""Regular expressions that cannot hang.

`re` backtracks, which for `(\\w+\\.?)+x` takes longer than anyone waits, and it has no time limit.
A pattern with that many choices is matched here, by following all of them at once.
"""

import re
from collections.abc import Callable

from trainprep.core._errors import RecipeError, problem

MAX_STEPS, STEPS_PER_NAME = 1_000_000, 5_000

#: A part of a pattern. From the places in a text where it may start, it gives those where it ends.
_Part = Callable[[str, set[int]], set[int]]

_REPEAT = r"[*+?]|\{\d+\}|\{\d*,\d*\}"
_TOKEN = re.compile(
    r"\(\?[a-zA-Z]+\)|\(\?#[^)]*\)"  # flags and comments
    r"|\(\?(?:P<\w+>|<?[=!]|.)"  # the start of a special group
    r"|\[\^?\]?(?:\\.|[^\]\\])*\]"  # a set of characters
    r"|\\(?:x..|u.{4}|U.{8}|N\{[^}]*\}|0[0-7]{0,2}|.)"
    rf"|(?:{_REPEAT})[?+]?|.",
    re.DOTALL,
)


def full_matcher(pattern: str) -> Callable[[str], object]:
    """A test for whole texts, as `re.fullmatch` is. Raises re.error for a wrong pattern."""
    try:
        compiled = re.compile(pattern)
        tokens = _TOKEN.findall(pattern)
        if compiled.flags & re.VERBOSE:
            if _may_explode(_TOKEN.findall("".join(pattern.split()))):
                raise _unsupported("(?x)")
        elif _may_explode(tokens):
            return _AllChoices(tokens, compiled).matches
    except (OverflowError, RecursionError):
        raise re.error("it repeats or nests too much") from None
    return compiled.fullmatch


def _may_explode(tokens: list[str]) -> bool:
    """Whether a group repeats, or the choices in a row multiply to more than is tried quickly."""
    choices = 0
    for before, token in zip(["", *tokens], tokens, strict=False):
        if token[0] in "?|":
            choices += 1
        elif re.match(_REPEAT, token):
            if before == ")":
                return True
            choices += 4
    return choices >= 16


def _unsupported(token: str) -> re.error:
    return re.error(f"{token} beside a repeated group, or so many repeats, may never finish")


class _AllChoices:
    """Reads groups, alternatives and repeats. Each character's test is left to `re`."""

    def __init__(self, tokens: list[str], compiled: re.Pattern[str]) -> None:
        self._compiled, self._steps_left = compiled, MAX_STEPS
        self._unread = [t for t in reversed(tokens) if not (t.startswith("(?") and t[-1] == ")")]
        self._whole = self._alternatives()

    def matches(self, text: str) -> bool:
        self._steps_left += STEPS_PER_NAME
        return len(text) in self._whole(text, {0})

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            limit = f"{MAX_STEPS:,} steps and {STEPS_PER_NAME:,} for each name, the limit"
            text = f"The pattern {self._compiled.pattern!r} takes more than {limit}."
            raise RecipeError(problem("", text, "Write it without repeats inside repeats."))

    def _alternatives(self) -> _Part:
        """Read up to the end of the group, or of the pattern."""
        branches: list[list[_Part]] = [[]]
        while self._unread and (token := self._unread.pop()) != ")":
            if token == "|":
                branches.append([])
            elif re.match(_REPEAT, token):
                branches[-1].append(self._repeated(branches[-1].pop(), token))
            else:
                branches[-1].append(self._group(token) if token[0] == "(" else self._single(token))

        def ends(text: str, starts: set[int]) -> set[int]:
            self._spend(len(branches))
            found = set[int]()
            for branch in branches:
                places = starts
                for part in branch:
                    if not (places := part(text, places)):
                        break
                found |= places
            return found

        return ends

    def _single(self, token: str) -> _Part:
        if re.fullmatch(r"\\[1-9]", token):
            raise _unsupported(token)
        match = re.compile(token, self._compiled.flags).match

        def ends(text: str, starts: set[int]) -> set[int]:
            self._spend(len(starts))
            return {found.end() for start in starts if (found := match(text, start))}

        return ends

    def _group(self, opening: str) -> _Part:
        if opening in ("(", "(?:") or opening.startswith("(?P<"):
            return self._alternatives()
        if opening[-1] not in "=!":
            raise _unsupported(opening)
        inner, wanted = self._alternatives(), opening[-1] == "="

        def holds(text: str, place: int) -> bool:
            if "<" in opening:
                return place in inner(text, set(range(place + 1)))
            return bool(inner(text, {place}))

        return lambda text, starts: {start for start in starts if holds(text, start) == wanted}

    def _repeated(self, part: _Part, token: str) -> _Part:
        if token[1:].endswith("+"):
            raise _unsupported(token)
        bounds = {"*": ",", "+": "1,", "?": ",1"}.get(token[0]) or token.strip("{}?")
        least, most = int(bounds.partition(",")[0] or 0), bounds.rpartition(",")[2]

        def ends(text: str, places: set[int]) -> set[int]:
            for _ in range(min(least, len(text) + 1)):  # any further round would match nothing new
                places = part(text, places)
            found = set(places)
            for _ in range(int(most) - least if most else len(text)):
                if not (places := part(text, places) - found):
                    break
                found |= places
            return found

        return ends
