"""The Stage protocol: all that a stage needs besides the core."""

import importlib
from typing import TYPE_CHECKING, Any

from trainprep._protocol.options import (
    Number,
    Options,
    PathName,
    Rule,
    Rules,
    Selection,
    Selectors,
    Target,
    listed,
    one_of,
    validated,
)
from trainprep._protocol.plan import Change, Finding, Plan, PlanPart, finding

if TYPE_CHECKING:
    from trainprep._protocol.context import Context
    from trainprep._protocol.stage import Effect, Stage

__all__ = [
    "Change",
    "Context",
    "Effect",
    "Finding",
    "Number",
    "Options",
    "PathName",
    "Plan",
    "PlanPart",
    "Rule",
    "Rules",
    "Selection",
    "Selectors",
    "Stage",
    "Target",
    "finding",
    "listed",
    "one_of",
    "validated",
]

# These need torch, and a stage's options must not.
_HOMES = {"Context": "context", "Effect": "stage", "Stage": "stage"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
