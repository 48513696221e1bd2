"""The keys of a verify stage, and those that the guard shares with it."""

from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field, model_validator

from trainprep._protocol import Finding, Number, Options, Rule, Rules, listed, one_of
from trainprep.core._errors import listing

_Spread = Annotated[Number, Field(ge=0)]
_Share = Annotated[Number, Field(ge=0, le=1)]

BOUNDS = ("min", "max", "min_std", "max_std", "max_dead", "max_saturated")
#: These read the loss or the gradients, or take passes of their own.
WITH_BACKWARD = (
    *("backward", "no_gradient", "gradient_finite", "gradient_vanishing", "gradient_exploding"),
    *("never_trains", "first_loss", "probabilities_as_logits", "target_shape"),
    *("future_leak", "batch_mixing", "pad_token"),
)
_SHARED = ("finite", "range", *BOUNDS, "unobserved")
GUARD_CHECKS = (*_SHARED, "spike", "unwatched")
VERIFY_CHECKS = (
    *_SHARED,
    *("dead", "saturated", "vanishing", "exploding", "headroom", "gain", "bias", "identical"),
    *("uninitialised", "frozen_random", "lost_updates", "input_scale"),
    *("constant_input", "stale_verify", *WITH_BACKWARD),
)

_Check = Annotated[str, one_of(*dict.fromkeys(VERIFY_CHECKS + GUARD_CHECKS))]
_Checks = Annotated[list[_Check], listed(_Check)]


class VerifyRule(Rule):
    """Bounds on the outputs of the selected layers."""

    min: Number | None = None
    """No value may be below this."""
    max: Number | None = None
    """No value may be above this."""
    min_std: _Spread | None = None
    """The least standard deviation."""
    max_std: _Spread | None = None
    """The greatest standard deviation."""
    max_dead: _Share | None = None
    """The greatest share, from 0 to 1, of channels or features that are zero in every batch."""
    max_saturated: _Share | None = None
    """The greatest share, from 0 to 1, of values at a flat end of the layer's own range."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.param:
            raise ValueError(
                "`param` names tensors, but bounds are on the outputs of layers.\n"
                "Select the layers by `type` or `path`."
            )
        for low, high in (("min", "max"), ("min_std", "max_std")):
            if {low, high} <= self.bounds.keys() and self.bounds[low] > self.bounds[high]:
                raise ValueError(f"`{low}` is above `{high}`, so no output can meet both.")
        return self

    @property
    def bounds(self) -> dict[str, float]:
        return {name: bound for name in BOUNDS if (bound := getattr(self, name)) is not None}


class CheckOptions(Options):
    """Both stages take the names of both, so that a recipe can give them one list."""

    ignore: _Checks = Field(default_factory=list)
    """The checks to leave out."""
    fail_on: _Checks = Field(default_factory=list)
    """The checks that end the run, whatever `on_fail` says."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if both := [check for check in self.ignore if check in self.fail_on]:
            raise ValueError(f"`ignore` and `fail_on` both name {listing(both)}.\nKeep one.")
        return self

    def judged(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings that are not ignored, with those of `fail_on` as errors. Errors lead."""
        kept = [found.copy() for found in findings if found["check"] not in self.ignore]
        for found in kept:
            if found["check"] in self.fail_on:
                found.update(severity="error", failed=True)  # type: ignore[call-arg]
        return sorted(kept, key=lambda found: found["severity"] != "error")

    def idle(self, own: Iterable[str]) -> list[str]:
        """A line for the summary, if `fail_on` names checks besides a stage's `own`."""
        others = [check for check in self.fail_on if check not in own]
        return [f"does not check {listing(others)}, which `fail_on` names"] if others else []


class VerifyOptions(CheckOptions):
    batches: Annotated[int, Field(ge=1)] = 2
    """How many batches to measure, if the data has as many."""
    on_fail: Annotated[str, one_of("error", "warn", warning="warn")] = "error"
    """`error` ends the run at a failed check; `warn` reports it and goes on."""
    backward: bool = True
    """Whether to check the loss, gradients and leaks, with further passes of the first batch."""
    fixes: bool = True
    """Whether to try overrides against the findings, and offer those that work."""
    rules: Rules[VerifyRule] = Field(default_factory=dict)
    """Bounds by name. Where rules overlap, the later one wins for each bound."""

    @property
    def checks(self) -> set[str]:
        """Those that the stage makes."""
        return set(VERIFY_CHECKS).difference(self.ignore, () if self.backward else WITH_BACKWARD)
