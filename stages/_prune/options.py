"""The prune stage's keys."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, WrapValidator, model_validator

from trainprep._protocol import Options, PathName, Selectors, one_of


class Values(dict[str, str]):
    """Values by the name they are fed or returned under."""

    #: Whether the recipe gave one bare path.
    single = False


def parsed(value: str) -> tuple[str, int | None]:
    """The path in `path` or `path:N`, and the call's number if there is one."""
    path, colon, call = value.rpartition(":")
    return (path, int(call)) if colon and call.isdecimal() else (value, None)


def _exact(value: str) -> str:
    if (value.startswith("re:") and not value[3:].isdecimal()) or re.search(r"[*?]", value):
        raise ValueError(
            f"{value!r} is a pattern, but a cut names values by exact path.\n"
            "List them one by one. `mode=inspect` shows them all."
        )
    path, _ = parsed(value)
    if not path:
        raise ValueError("is empty.\nLeave `fetch` out for the model's own outputs.")
    if ":" in path:
        raise ValueError(f"{value!r} names no call.\nWrite `path:N`, with N counted from 0.")
    return value


_Value = Annotated[PathName, AfterValidator(_exact)]


def _named(given: Any, handler: Any) -> Values:
    if isinstance(given, Mapping):
        return Values(handler({str(name): v for name, v in given.items() if v is not None}))
    entries = given if isinstance(given, (list, tuple)) else [given]
    paths = list(handler({str(place): entry for place, entry in enumerate(entries)}).values())
    if repeated := [path for path in paths if paths.count(path) > 1]:
        raise ValueError(f"lists {repeated[0]!r} twice.")
    values = Values(zip(paths, paths, strict=True))
    values.single = entries is not given
    return values


_Values = Annotated[
    dict[str, _Value],
    Field(min_length=1),
    WrapValidator(_named, json_schema_input_type=_Value | list[_Value] | dict[str, _Value | None]),
]


class PruneOptions(Options):
    fetch: _Values = Values()
    """What the model returns: a module's path (`path:N` for call N), a list of them, or
    `{alias: path}`. Left out, the model keeps its own outputs and loses only its dead weight."""
    feed: _Values = Values()
    """Values that the caller supplies, as in `model(x, feed={"layer2": h})`. Written as `fetch`."""
    feed_only: bool = False
    """Whether the feeds are the model's only arguments: `model(h)`."""
    keep: Selectors = []  # noqa: RUF012 - pydantic copies defaults
    """Modules that stay and still run, though no fetch needs them."""
    unseen: Annotated[str, one_of("keep", "drop")] = "keep"
    """What becomes of modules that never ran while recording: `keep` or `drop`."""
    remove: Selectors = []  # noqa: RUF012
    """The last entries of a ModuleList or Sequential, to take out altogether."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.feed_only and not self.feed:
            hint = "Name the value to feed: `feed: layer2`."
            raise ValueError(f"has `feed_only`, but no `feed`.\n{hint}")
        return self

    @property
    def cuts(self) -> bool:
        """Whether anything but `remove` is asked for."""
        return not self.remove or any((self.fetch, self.feed, self.keep, self.unseen == "drop"))
