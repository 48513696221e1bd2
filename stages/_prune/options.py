"""The prune stage's keys."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator, model_validator

from trainprep._protocol import Options, PathName, Rule, Selectors, listed, one_of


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


def _count(value: Any) -> int | float:
    forms = "Give a whole number of blocks, or a share below 1 such as 0.25."
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError(f"{value!r} is no number of blocks.\n{forms}")
    if value > 1 and value != int(value):
        raise ValueError(f"{value!r} is neither a share nor a whole number.\nTry {round(value)}.")
    return int(value) if value > 1 else value


_Count = Annotated[int | float, BeforeValidator(_count)]
_Batches = Annotated[int, Field(ge=1, strict=True)]


class RemoveRule(Rule):
    count: _Count | None = None
    """How many of the selected blocks go: a whole number, or a share. Left out, all of them do."""
    by: Annotated[str, one_of("influence", "span", "even", "last")] = "influence"
    """Which ones: those of least `influence`, the `span` of neighbours with the least, blocks at
    `even` distances, or the `last`."""
    batches: _Batches | None = None
    """The stage's `batches`, for this rule alone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.count is None and (given := sorted({"by", "batches"} & self.model_fields_set)):
            hint = "Say how many of the selected blocks go, as in `count: 2` or `count: 0.25`."
            raise ValueError(f"has `{given[-1]}`, but no `count`.\n{hint}")
        return self


def _as_rule(value: Any) -> Any:
    if isinstance(value, Rule):
        return value.model_dump(exclude_unset=True)
    return value if isinstance(value, Mapping) else {"path": value}


_Remove = Annotated[
    RemoveRule, BeforeValidator(_as_rule, json_schema_input_type=RemoveRule | str | int)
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
    remove: Annotated[list[_Remove], listed(_Remove)] = []  # noqa: RUF012
    """Entries of a ModuleList or Sequential to take out altogether, or to choose `count` from."""
    batches: _Batches = 8
    """The most batches over which the blocks' influence is summed."""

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
