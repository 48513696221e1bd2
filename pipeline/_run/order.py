"""Advice for a stage that fails because it runs too early."""

from trainprep._recipe import Step
from trainprep.core._errors import RecipeError


def suggest_reordering(error: BaseException, step: Step, steps: list[Step]) -> None:
    """If the model failed on the batch, name the later stages that may make it fit."""
    if not isinstance(error, RecipeError) or step.kind == "build":
        return
    later = steps[steps.index(step) + 1 :]
    # A head or a cut runs the forward itself, and would fail in the same way.
    swaps = [s for s in later if s.effect == "structure" and s.kind not in ("head", "prune")]
    hints = [
        f"The stage {step.name!r} runs the model before {swap.name!r} has changed it. If that "
        f"makes the model fit the batch, reorder them: `stages.{swap.name}.before: {step.name}`."
        for swap in swaps
    ]
    if hints and error.has("forward_failed"):
        error.args = tuple(
            each.with_hints(*hints) if each.code == "forward_failed" else each
            for each in error.problems
        )
