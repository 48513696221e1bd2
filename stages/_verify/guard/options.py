"""The keys of a guard stage."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from trainprep._protocol import Finding, Number, Options, Rules, finding, listed, one_of
from trainprep._protocol.plan import Severity
from trainprep.core._errors import listing
from trainprep.stages._verify.options import BOUNDS, VerifyRule

CHECKS = ("finite", "spike", "range", *BOUNDS, "unobserved", "unwatched")

_Check = Annotated[str, one_of(*CHECKS)]
_Checks = Annotated[list[_Check], listed(_Check)]


class GuardOptions(Options):
    every: Annotated[int, Field(ge=1)] = 50
    """Measure the layers' outputs, and check the rules, at every so many steps."""
    spike: Annotated[Number, Field(gt=1)] = 10
    """A loss or a gradient norm of so many times its usual size is a spike."""
    on_fail: Annotated[str, one_of("error", "warn", "skip", warning="warn")] = "error"
    """`error` ends the fit; `warn` reports and takes the step; `skip` reports and drops it."""
    max_skips: Annotated[int, Field(ge=1)] = 10
    """With `skip`, the most steps to drop in a row. One more ends the fit."""
    rules: Rules[VerifyRule] = Field(default_factory=dict)
    """Bounds by name, as verify's."""
    ignore: _Checks = Field(default_factory=list)
    """The checks to leave out."""
    fail_on: _Checks = Field(default_factory=list)
    """The checks that end the fit, whatever `on_fail` says."""
    replay: str | None = None
    """A batch that a guard saved. The fit shows its fault again, and trains nothing."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if both := [check for check in self.ignore if check in self.fail_on]:
            raise ValueError(f"`ignore` and `fail_on` both name {listing(both)}.\nKeep one.")
        return self

    def notice(
        self, message: str, check: str = "unwatched", path: str = "", **more: Any
    ) -> list[Finding]:
        """The finding, unless it is ignored, for something that the guard could not watch."""
        severity: Severity = "error" if check in self.fail_on else "warning"
        return [] if check in self.ignore else [finding(check, severity, path, message, **more)]
