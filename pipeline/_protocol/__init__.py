"""The Stage protocol: all that a stage needs besides the core."""

from trainprep._protocol.context import Context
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
