"""The keys of a guard stage."""

from typing import Annotated, Any

from pydantic import Field

from trainprep._protocol import Finding, Number, Rules, finding, one_of
from trainprep.stages._verify.options import CheckOptions, VerifyRule


class GuardOptions(CheckOptions):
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
    replay: str | None = None
    """A batch that a guard saved. The fit shows its fault again, and trains nothing."""

    def notice(
        self, message: str, check: str = "unwatched", path: str = "", **more: Any
    ) -> list[Finding]:
        """The finding, unless it is ignored, for something that the guard could not watch."""
        return self.judged([finding(check, "warning", path, message, **more)])
