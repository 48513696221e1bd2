"""The keys of the lora stage."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from trainprep._protocol import Number, Options, Rule, Rules, Selectors, one_of

_Rank = Annotated[int, Field(gt=0, strict=True)]
_Alpha = Annotated[Number, Field(gt=0, lt=float("inf"))]
_Dropout = Annotated[Number, Field(ge=0, lt=1)]
_Init = Annotated[str, one_of("kaiming", "gaussian", normal="gaussian")]
#: A LoraConfig holds one value of these for all layers.
_SHARED = ("rslora", "dora", "init")


class LoraRule(Rule):
    r: _Rank | None = None
    """The rank of the adapters. This key and those below default to the stage's."""
    alpha: _Alpha | None = None
    """An adapter's output is scaled by `alpha / r`."""
    dropout: _Dropout | None = None
    """The dropout rate on an adapter's input."""
    rslora: bool | None = None
    """Whether to scale by `alpha / sqrt(r)`. All rules must agree on it."""
    dora: bool | None = None
    """Whether each output also learns a magnitude. All rules must agree on it."""
    init: _Init | None = None
    """How the first factor is drawn. All rules must agree on it."""


class LoraOptions(Options):
    rules: Rules[LoraRule]
    """Rules by name. Where two take the same layer, the later one counts."""
    r: _Rank = 8
    """The rank of the adapters."""
    alpha: _Alpha | None = None
    """An adapter's output is scaled by `alpha / r`. By default it is `r`."""
    dropout: _Dropout = 0.0
    """The dropout rate on an adapter's input."""
    rslora: bool = False
    """Whether to scale by `alpha / sqrt(r)`, as rank-stabilised LoRA does."""
    dora: bool = False
    """Whether each output also learns a magnitude, as in DoRA."""
    init: _Init = "kaiming"
    """How the first factor is drawn: `kaiming` or `gaussian`. The second starts at zero."""
    train: Selectors = Field(default=[])
    """Further layers or tensors that train in full, beside the adapters and the new layers."""

    @model_validator(mode="after")
    def _rules_agree(self) -> Self:
        if not self.rules:
            raise ValueError("has no rule.\nWrite `rules: {all: {type: linear, r: 8}}`.")
        for key in _SHARED:
            if len({self.setting(rule, key) for rule in self.rules.values()}) > 1:
                raise ValueError(
                    f"has rules that differ in `{key}`, but PEFT keeps one value for all layers.\n"
                    f"Write `{key}` once, beside `rules`."
                )
        return self

    def setting(self, rule: LoraRule, key: str) -> Any:
        own = getattr(rule, key)
        return getattr(self, key) if own is None else own

    def shared(self) -> dict[str, Any]:
        return {key: self.setting(next(iter(self.rules.values())), key) for key in _SHARED}
