"""The errors that trainprep raises, and the wording they share."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

#: While `Batch.run` calls a model, the list that takes the exceptions of the tracer's listeners.
listener_errors: ContextVar[list[Exception]] = ContextVar("listener_errors")


class TrainprepError(Exception):
    """Base of every error that trainprep raises.

    `manifest` describes the run up to the error. It is None if no run had started.
    """

    manifest: dict[str, Any] | None = None


class Problem(str):
    """One mistake in a recipe. It reads as its message, and code asks for its parts."""

    #: The key path that is to blame; empty if there is none.
    key: str
    #: The kind of mistake, such as `no_match`. `invalid` is any that no caller tells apart.
    code: str
    text: str
    hints: tuple[str, ...]

    def with_hints(self, *hints: str) -> "Problem":
        return problem(self.key, self.text, *self.hints, *hints, code=self.code)


class RecipeError(TrainprepError, ValueError):
    """The recipe, or a file that it names, is wrong. Each argument is one mistake."""

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(map(_as_problem, self.args))

    def has(self, code: str) -> bool:
        return any(each.code == code for each in self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class CheckFailed(TrainprepError):
    """A stage found an error in the model. `manifest` holds the findings."""

    manifest: dict[str, Any]


def problem(key: str, text: str, *hints: str, code: str = "invalid") -> Problem:
    """One mistake. Its message is the key path and what is wrong, then a line for each hint."""
    hints = tuple(filter(None, hints))
    made = Problem("\n  ".join([f"{key}: {text}" if key else text, *hints]))
    made.key, made.code, made.text, made.hints = key, code, text, hints
    return made


def _as_problem(mistake: object) -> Problem:
    """A user's stage raises plain text, which starts with its key."""
    if isinstance(mistake, Problem):
        return mistake
    key, colon, text = str(mistake).partition(": ")
    return problem(key, text) if colon and key else problem("", str(mistake))


def nearest(word: str, names: Iterable[str], count: int = 3) -> list[str]:
    """The names most like `word`, whatever their letter case, best first."""
    folded = {name.casefold(): name for name in names}
    if word.casefold() in folded:
        return [folded[word.casefold()]]
    return [folded[name] for name in difflib.get_close_matches(word.casefold(), folded, count)]


def did_you_mean(word: str, names: Iterable[str]) -> str:
    """A hint with the nearest names; failing those, with the first few that there are."""
    names = list(dict.fromkeys(names))
    if close := nearest(word, names):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"Choose from: {listing(names, 20)}." if names else ""


def listing(names: Iterable[str], limit: int = 5) -> str:
    """`a, b, c and 4 more`."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def counted(count: int, noun: str) -> str:
    """`1 layer`, `1,024 layers`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float, digits: int = 3) -> str:
    """`12,000`, `0.0123`, `1e-7`. An integer keeps all of its digits."""
    if isinstance(value, int):
        return f"{value:,}"
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


class Problems:
    """Collects mistakes, so that they can be reported together."""

    def __init__(self) -> None:
        self.found: list[Problem] = []

    def add(self, key: str, text: str, *hints: str, code: str = "invalid") -> None:
        self.found.append(problem(key, text, *hints, code=code))

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Keep the mistakes of a RecipeError that ends the block, and go on."""
        try:
            yield
        except RecipeError as error:
            self.found.extend(error.problems)

    def raise_any(self) -> None:
        if self.found:
            raise RecipeError(*dict.fromkeys(self.found))
