"""The setattr stage's keys."""

from typing import Annotated, Any

from pydantic import AfterValidator, NonNegativeInt, model_validator

from trainprep._protocol import Options, Rule, Rules
from trainprep.core._errors import listing
from trainprep.stages._setattr.words import Refusal, flag, scalar

#: In `set`, this name stands for every dropout rate that a layer has.
ALL_RATES = "dropout_rates"
FLAGS = ("requires_grad", "training")


def _probability(value: Any) -> float:
    rate = scalar(value)
    if type(rate) not in (int, float) or not 0 <= rate <= 1:
        raise Refusal(f"is a probability, and cannot become {value!r}.")
    return float(rate)


def _checked(attributes: dict[str, Any]) -> dict[str, Any]:
    if not attributes:
        raise ValueError("is empty.\nName an attribute, as in `set: {requires_grad: false}`.")
    for name, value in attributes.items():
        if not all(step and not step.startswith("__") for step in name.split(".")):
            raise ValueError(f"{name!r} is not the name of an attribute.")
        try:
            if name in FLAGS:
                attributes[name] = flag(value)
            elif name == ALL_RATES:
                attributes[name] = _probability(value)
        except Refusal as refusal:
            raise ValueError(f"`{name}` {refusal.args[0]}") from None
    return attributes


class SetRule(Rule):
    set: Annotated[dict[str, Any], AfterValidator(_checked)]
    """New values by attribute name. Dots reach nested ones; `{path}` is the layer's own path."""
    always: bool = False
    """Whether to also set the attributes on selected layers that lack them."""
    last: bool = False
    """Whether to take only the last of the selected layers, such as a model's classifier."""

    @model_validator(mode="after")
    def _tensors_take_requires_grad(self) -> "SetRule":
        if self.param and (others := [name for name in self.set if name != "requires_grad"]):
            raise ValueError(
                f"`param` selects tensors, which take `requires_grad` but not {listing(others)}.\n"
                "Select layers by `type` or `path`, in a rule of their own."
            )
        return self


class Moment(Options):
    """A point of training, counted from 0."""

    epoch: NonNegativeInt | None = None
    """The changes are made before this epoch's first batch: 1 is after one whole epoch."""
    step: NonNegativeInt | None = None
    """The changes are made after so many optimizer steps."""

    @model_validator(mode="before")
    @classmethod
    def _has_one_unit(cls, data: Any) -> Any:
        example = "Write `at: {epoch: 1}` or `at: {step: 500}`."
        if not isinstance(data, dict):
            raise ValueError(f"should be a mapping, got {data!r:.80}.\n{example}")
        given = [name for name, value in data.items() if value is not None]
        if len(given) != 1 and set(given) <= {"epoch", "step"}:
            raise ValueError(f"takes exactly one of `epoch` and `step`.\n{example}")
        return data


class SetAttrOptions(Options):
    at: Moment | None = None
    """When in training the changes are made. By default, they are made before it."""
    rules: Rules[SetRule] = {}  # noqa: RUF012 - pydantic copies defaults
    """What to set, by the rule's name. Where rules overlap, the later wins per attribute."""
