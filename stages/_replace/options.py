"""The replace stage's keys."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from trainprep._protocol import Options, Rule, Rules, Target
from trainprep.core._errors import listing


def _layer(value: Any) -> Any:
    if isinstance(value, dict):  # Hydra's users mark what is called later as partial
        return {key: item for key, item in value.items() if key != "_partial_"}
    return {"_target_": value} if isinstance(value, str) else value


def _same_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return {name: name for name in names}
    return value


_Layer = Annotated[Target, BeforeValidator(_layer, json_schema_input_type=dict[str, Any] | str)]
_Arguments = Annotated[
    dict[str, str],
    BeforeValidator(_same_names, json_schema_input_type=dict[str, str] | list[str] | str),
]


def _resize_or_flag(value: Any) -> Any:
    if value == "resize":
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"should be true, false or resize, got {value!r}.") from None


_Carry = Annotated[bool | Literal["resize"], BeforeValidator(_resize_or_flag)]


class ReplaceRule(Rule):
    with_: _Layer = Field(alias="with")
    """The new layer: a `_target_` and its arguments, or just the class's dotted path."""
    from_old: _Arguments = {}  # noqa: RUF012 - pydantic copies defaults
    """Arguments to fill from the old layer, as `{argument: attribute}`. `self` is the layer."""
    carry_weights: _Carry = False
    """Whether to take over the old tensors of the same name and shape. `resize` adapts others."""

    @model_validator(mode="after")
    def _one_source(self) -> "ReplaceRule":
        if twice := [name for name in self.from_old if name in self.with_]:
            raise ValueError(f"{listing(twice)} is in both `with` and `from_old`.\nKeep one.")
        return self


class ReplaceOptions(Options):
    rules: Rules[ReplaceRule] = {}  # noqa: RUF012 - pydantic copies defaults
    """What to swap, by the rule's name. Where rules select the same layer, the later wins."""
