"""The errors that trainprep raises, and the wording they share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class TrainprepError(Exception):
    """Base of every error that trainprep raises.

    `manifest` describes the run up to the error. It is None if no run had started.
    """

    manifest: dict[str, Any] | None = None


class RecipeError(TrainprepError, ValueError):
    """The recipe, or a file that it names, is wrong. Each argument is one mistake."""

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class CheckFailed(TrainprepError):
    """A stage found an error in the model. `manifest` holds the findings."""

    manifest: dict[str, Any]


def problem(key: str, text: str, *hints: str) -> str:
    """Word one mistake: the key path and what is wrong, then a line for each hint."""
    head = f"{key}: {text}" if key else text
    return "\n  ".join([head, *filter(None, hints)])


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


class Problems:
    """Collects mistakes, so that they can be reported together."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, key: str, text: str, *hints: str) -> None:
        self.found.append(problem(key, text, *hints))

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
