"""What a stage is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from torch import nn

from trainprep._protocol import options as _options
from trainprep._protocol.context import Context

Effect = Literal["structure", "attributes", "values", "check"]
Plan = dict[str, Any]


class Stage(ABC):
    """One step of a recipe: `plan` only reads, then `apply` writes, in place.

    A plan is plain data, as JSON can hold it. Where it is a mapping, these keys go to the
    manifest, and the others to its `details`:

    - `changes`: mappings with a `path` and a `rule`, one for each thing that `apply` changes;
    - `findings`: mappings made by `finding`. An error fails the run before `apply`;
    - `summary`: short lines for the terminal;
    - `metrics`: numbers by name, for loggers and for a sweep's table;
    - `unknown`: in `mode=plan`, a sentence on what cannot be known without data.

    The plans of `structure` and `attributes` stages are stored. `load` and a resume apply them to
    a fresh model, so their `apply` must need nothing but the plan, and must run no forward.

    The recipe's keys arrive as `self.options`, checked against the class's `Options`. A subclass
    may take them in an `__init__` of its own instead.
    """

    effect: ClassVar[Effect] = "values"
    Options: ClassVar[type[_options.Options]] = _options.Options
    #: Whether the stage copes with `context.deferred`. For any other, pending fills run first.
    handles_deferred: ClassVar[bool] = False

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

    def apply(self, model: nn.Module, plan: Any) -> Plan | None:
        """Carry out `plan`. A mapping that it returns is added to the stage's record."""
        if self.effect != "check":
            raise NotImplementedError(f"{type(self).__name__} must define apply(model, plan)")
        return None

    def adapt_context(self, plan: Any) -> None:  # noqa: B027
        """Change `self.context` as `apply` would, for a model that has had this stored plan.

        It is called in place of `apply`, as in a second fit. A stage after which the model takes
        other arguments adapts the context's batches here, and calls this from its `apply` too.
        """


def finding(
    check: str, severity: Literal["error", "warning"], path: str, message: str, **more: Any
) -> dict[str, Any]:
    """One entry of a plan's `findings`."""
    return {"check": check, "severity": severity, "path": path, "message": message, **more}
