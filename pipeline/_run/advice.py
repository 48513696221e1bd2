"""A finding's fix in words, for the terminal, the report, a log and an exception."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any

_Found = dict[str, Any]


def has_fix(found: _Found) -> bool:
    """A user's own stage may give a finding a `fix` that is anything."""
    return isinstance(found.get("fix"), list) and "fix_note" in found


def with_new_fix(findings: Iterable[_Found]) -> list[_Found]:
    """The first finding with each fix, as one fix often mends several."""
    first: dict[str, _Found] = {}
    for found in filter(has_fix, findings):
        first.setdefault(repr(found["fix"]), found)
    return list(first.values())


def introduction(found: _Found) -> str:
    return f"A fix that was tried {found['fix_note']}:"


def to_paste(found: _Found, command: Sequence[str] | None = None) -> str:
    """The run's `command` with the fix, for a POSIX shell; without one, the argument for Python."""
    return shlex.join([*command, *found["fix"]]) if command else f"overrides={found['fix']!r}"


def advice(found: _Found) -> str:
    return f"{introduction(found)} {to_paste(found)}"
