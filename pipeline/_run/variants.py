"""Building the model anew, with further overrides, through the stages before the running one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf
from torch.optim import Optimizer

from trainprep._compat.hydra import is_composition_error
from trainprep._protocol.variant import Values, Variant
from trainprep._recipe import Recipe, Step
from trainprep._recipe.amend import amended
from trainprep._recipe.links import linked
from trainprep._recipe.recipe import with_key
from trainprep._recipe.targets import instantiate
from trainprep._recipe.training import OptimizerKeys, unquoted
from trainprep._run.network import network_as_forward
from trainprep.core._errors import RecipeError, TrainprepError, problem
from trainprep.core._walk import unwrap

#: What build keeps of its options. The others are about weights that fit the run's model alone.
_BUILD_KEYS = ("kind", "dtype", "defer")


class Variants:
    """Gives the stages of one run their `context.variant`, while they plan."""

    def __init__(self) -> None:
        #: The run's `inputs` and `data`, before a stage such as a cut adapts them.
        self._sources: tuple[Any, Any] | None = None

    @contextmanager
    def offered(self, run: Any, step: Step) -> Iterator[None]:
        self._sources = self._sources or (run.context.inputs, run.context.data)
        with ExitStack() as undo:
            run.context.variant = _Builder(run, step, self._sources, undo)
            undo.callback(setattr, run.context, "variant", None)
            yield


class _Builder:
    def __init__(self, run: Any, step: Step, sources: tuple[Any, Any], undo: ExitStack) -> None:
        self._run, self._step, self._sources, self._undo = run, step, sources, undo

    def __call__(self, overrides: Sequence[str], key: str, values: Values, seed: int) -> Variant:
        own: Recipe = self._run.recipe
        if own.data.get("model") is None:
            hint = "Name the model in the recipe's `model` too, with its width as an argument."
            raise RecipeError(problem(key, "needs to build the model at another width.", hint))
        try:
            recipe = with_key(self._amended(own, overrides), "seed", seed, seed)
            run = self._built(recipe, values)
        except TrainprepError as error:
            text = f"cannot build the model with {' '.join(overrides)}."
            raise RecipeError(problem(key, text, *str(error).splitlines())) from error
        model, keys = unwrap(run.network), recipe.settings.optimizer
        self._undo.enter_context(network_as_forward(model))

        def optimizer(groups: list[dict[str, Any]]) -> Optimizer:
            given = keys or OptimizerKeys.model_validate({})
            config = {"_target_": given.target, **unquoted(given.arguments)}
            made: Optimizer = instantiate(config, "optimizer", groups)
            return made

        return Variant(
            model,
            run.context.deferred,
            _differs(own, recipe, overrides),
            lambda: next(run.context.batches(model, 1, key)),
            optimizer,
        )

    def _amended(self, own: Recipe, overrides: Sequence[str]) -> Recipe:
        composed = linked(own.composed or {}, self._step.options.get("links") or {})
        stages, build = composed.setdefault("stages", {}), own.steps[0]
        if build.options:
            stages[build.name] = {k: v for k, v in stages[build.name].items() if k in _BUILD_KEYS}
        try:
            return amended(replace(own, composed=composed), overrides)
        except Exception as error:
            if not is_composition_error(error):
                raise
            text, hint = (
                str(error).partition("\n")[0],
                "Each is `key=value`, for a key that is there.",
            )
            raise RecipeError(problem("", text, hint)) from error

    def _built(self, recipe: Recipe, values: Values) -> Any:
        parent, run = self._run, type(self._run)(recipe, dry=values == "none")
        run.context.sharded, run.context.loss = values == "pending", parent.context.loss
        if recipe.data.get("inputs") == parent.recipe.data.get("inputs"):
            run.context.inputs = self._sources[0]
        if recipe.data.get("data") == parent.recipe.data.get("data"):
            run.context.data = self._sources[1]
            vars(run).update({key: value for key, value in vars(parent).items() if key == "data"})
        for step in recipe.steps:
            if step.name == self._step.name:
                break
            if step.effect != "check":
                run.execute(step)
        if values == "drawn":
            run.context.settle()
        return run


def _differs(own: Recipe, other: Recipe, overrides: Sequence[str]) -> bool:
    def at(recipe: Recipe, key: str) -> Any:
        return OmegaConf.select(OmegaConf.create(recipe.stored), key)

    keys = (override.partition("=")[0].lstrip("+~") for override in overrides)
    return any(at(own, key) != at(other, key) for key in keys)
