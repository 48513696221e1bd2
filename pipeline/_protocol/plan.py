"""Plans: what a stage has decided to do, in a form that can be shown, sent and stored."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

Severity = Literal["error", "warning"]
#: A plan's key for what only the first `apply` needs. Every rank gets it, and nothing keeps it.
UNSTORED = "$unstored"


@with_config(ConfigDict(extra="allow"))
class Finding(TypedDict):
    """Something that a check found. It may have further keys."""

    check: str
    severity: Severity
    path: str
    message: str


def finding(check: str, severity: Severity, path: str, message: str, **more: Any) -> Finding:
    """One entry of a plan's `findings`."""
    return {"check": check, "severity": severity, "path": path, "message": message, **more}  # type: ignore[typeddict-item]


class PlanPart(BaseModel):
    """A typed part of a plan. Its stored form leaves out the fields that were left alone."""

    model_config = ConfigDict(extra="forbid", defer_build=True, populate_by_name=True)

    def stored(self) -> dict[str, Any]:
        """The fields by their stored names. The values may hold further parts."""
        fields, given = type(self).model_fields, self.model_fields_set
        return {
            (fields[name].alias or name) if name in fields else name: value
            for name, value in self
            if name in given or value != fields[name].get_default(call_default_factory=True)
        }


class Change(PlanPart):
    """One thing that `apply` changes. A stage may add fields."""

    model_config = ConfigDict(extra="allow")

    path: str
    rule: str | None = None


class Plan(PlanPart):
    """The fields that the runner reads. Those that a subclass adds go to the record's `details`."""

    changes: list[Change] = Field(default_factory=list)
    #: An error among them fails the run before `apply`.
    findings: list[Finding] = Field(default_factory=list)
    #: Short lines for the terminal.
    summary: list[str] = Field(default_factory=list)
    #: Numbers by name, for loggers and for a sweep's table.
    metrics: dict[str, int | float] = Field(default_factory=dict)
    #: A sentence on what cannot be known without a batch, or in `mode=plan` without values.
    unknown: str | None = None
    #: The new path of each layer or tensor that `apply` moves, by its old path.
    renames: dict[str, str] = Field(default_factory=dict)
