"""The build stage: construct the model."""

from torch import nn

from trainprep._protocol import Context, Plan, Stage
from trainprep.core._errors import RecipeError, problem
from trainprep.core._random import isolated_rng


class Build(Stage):
    effect = "values"
    handles_deferred = True

    def construct(self, context: Context) -> nn.Module:
        """Make the model. The runner calls this before `plan`, unless one was handed in."""
        with isolated_rng(context.seed):
            model = context.instantiate(context.recipe["model"], "model")
        if not isinstance(model, nn.Module):
            text = f"gave a {type(model).__name__}, not a torch.nn.Module."
            raise RecipeError(problem("model._target_", text))
        return model.train()

    def plan(self, model: nn.Module, context: Context) -> Plan:
        return {}

    def apply(self, model: nn.Module, plan: Plan) -> None:
        pass
