"""Making and applying one stage's plan. In between it is plain data, as it is stored and sent."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from trainprep._compat.torch import eager
from trainprep._protocol import Context, Plan, Stage, finding
from trainprep._protocol.plain import decoded, plain
from trainprep._protocol.plan import UNSTORED
from trainprep._recipe.secrets import unredacted
from trainprep._run.books import Books
from trainprep._run.manifest import Record
from trainprep._run.unscaled import scaled_by
from trainprep.core._errors import TrainprepError, listing, problem
from trainprep.core._timed import count_later_stage

REPLAYED = ("structure", "attributes")


def plain_plan(stage: Stage, model: nn.Module, context: Context) -> Any:
    plan = stage.plan(model, context)
    try:
        return plain(plan)
    except TypeError as error:
        hint = "Refer to layers and tensors by path, so that the plan can be stored."
        raise TrainprepError(problem(stage.key, f"in its plan, {error}.", hint)) from None


def lasting(plan: Any) -> Any:
    """The part of a plan that is recorded and stored."""
    return {k: v for k, v in plan.items() if k != UNSTORED} if isinstance(plan, dict) else plan


def typed_plan(stage: Stage, plan: Any) -> Any:
    is_typed = isinstance(stage.Plan, type) and issubclass(stage.Plan, Plan)
    return stage.Plan.model_validate(plan) if stage.Plan and is_typed else plan


def stored_plan(stage: Stage, record: Record) -> Any:
    return decoded(unredacted(record["plan"], stage.key))


def apply_plan(stage: Stage, books: Books, plan: Any, record: Record) -> object:
    """Apply a plan, given as plain data, and keep the books."""
    context, model = stage.context, books.before.root.value
    # A stage that copes with postponed fills writes in place, and must see its own operators.
    follows = context.loaded or context.optimizer or scaled_by(context.records)
    watches = follows and not stage.handles_deferred
    with ExitStack() as watching:
        watching.enter_context(context.computing())
        if watches:
            watching.enter_context(eager())  # or torch.compile would compile the watcher
            watching.enter_context(books.lineage)
        outcome: object = stage.apply(model, typed_plan(stage, plan))
    if isinstance(outcome, nn.Module) and outcome is not model:
        hint = "A stage changes the model in place."
        raise TrainprepError(problem(stage.key, "its apply returned another module.", hint))
    if stage.effect in REPLAYED:
        count_later_stage(model)
    renames = plan.get("renames") if isinstance(plan, dict) else None
    if unmet := books.update(renames if isinstance(renames, dict) else {}):
        message = f"its plan renames {listing(unmet)}, but the old or the new path does not exist."
        record["findings"] = [*record["findings"], finding("renames", "warning", "", message)]
    return outcome
