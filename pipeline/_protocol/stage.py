"""What a stage is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from torch import nn

from trainprep._protocol import options as _options
from trainprep._protocol import plan as _plan
from trainprep._protocol.context import Context

Effect = Literal["structure", "attributes", "values", "check"]


class _NoOptions(_options.Options):
    """For a stage without keys. Validating with `Options` itself would change its signature."""


class Stage(ABC):
    """One step of a recipe: `plan` only reads, then `apply` writes, in place.

    A plan is an instance of the class's `Plan`, or else plain data with that model's keys.

    The plans of `structure` and `attributes` stages are stored. `load` and a resume apply them to
    a fresh model, so their `apply` must need nothing but the plan, and must run no forward.

    The recipe's keys arrive as `self.options`, checked against the class's `Options`. A subclass
    may take them in an `__init__` of its own instead.
    """

    effect: ClassVar[Effect] = "values"
    Options: ClassVar[type[_options.Options]] = _NoOptions
    #: The type of the stage's plans. With None, `apply` gets its plan as plain data.
    Plan: ClassVar[type[_plan.Plan] | None] = None
    #: Whether the stage copes with `context.deferred`. For any other, pending fills run first.
    handles_deferred: ClassVar[bool] = False
    #: Whether the recipe plainly asks for the loaded values that the stage drops or overwrites.
    discards_loaded: ClassVar[bool] = False
    #: If not, the advice with which the warning about them ends.
    keeping_loaded: ClassVar[str] = "If the stage is meant to, give it `discards_loaded = True`."

    options: Any
    #: The stage's name in the recipe.
    name: str = ""
    #: The run's context. It is set before `plan` and `apply`.
    context: Context

    def __init__(self, **options: Any) -> None:
        self.options = _options.validated(self.Options, options, self.key if self.name else "")

    @property
    def key(self) -> str:
        """The stage's key path, with which its error messages start."""
        return f"stages.{self.name}"

    @abstractmethod
    def plan(self, model: nn.Module, context: Context) -> Any:
        """Decide what to do, and raise RecipeError for any mistake. Leave `model` as it is."""

    def apply(self, model: nn.Module, plan: Any) -> Any:
        """Carry out `plan`. A plan or a mapping that it returns is added to the stage's record."""
        if self.effect != "check":
            raise NotImplementedError(f"{type(self).__name__} must define apply(model, plan)")
        return None

    def adapt_context(self, plan: Any) -> None:  # noqa: B027
        """Change `self.context` as `apply` would, for a model that has had this stored plan.

        It is called in place of `apply`, as in a second fit. A stage after which the model takes
        other arguments adapts the context's batches here, and calls this from its `apply` too.
        """
