"""A cut as plain data: what a plan stores, and what a cut model holds."""

from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12


class Point(TypedDict):
    """The output of one call of a module, counted from 0, and the name that it goes by."""

    name: str
    path: str
    call: int


class Fetch(Point):
    #: The name of the feed at the same point, if there is one.
    fed: str | None


class Feed(Point, total=False):
    #: The example's value, with the arguments of `Drawn` that give random ones like it.
    shape: list[int]
    dtype: str
    like: dict[str, float]
    #: With `feed_only`, by axis: its size if that is fixed, and the input's axis that it follows.
    sizes: list[int | None]
    follows: list[Any]


class Cut(TypedDict):
    name: str
    fetches: list[Fetch]
    feeds: list[Feed]
    #: Whether the one fetch is returned bare.
    single: bool
    #: By mode, the `[path, call]` pairs after all of which the forward ends.
    stops: dict[str, list[list[Any]]]
    #: With `feed_only`, the original arguments in outline, and the names of the positional ones.
    call: dict[str, Any] | None
    arguments: NotRequired[list[str]]
    #: The feeds of earlier cuts, and whether this one still needs each.
    earlier: dict[str, bool]
    #: Inputs that the forward writes to, though their values are not needed.
    overwritten: list[str]
    #: The dropped tensors with their shapes, and the modules that compute nothing any more.
    tensors: dict[str, list[int]]
    modules: list[str]
    #: The outputs, in outline, of the modules that get a `SkippedForward`: always, or if need be.
    skipped: dict[str, Any]
    skippable: dict[str, Any]
    #: The modules whose `parameters()` the forward reads, and that have none left.
    listed: list[str]
