"""The keys of the init stage."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from trainprep._protocol import Number, Options, Rule, Rules, Target, one_of
from trainprep.core._errors import did_you_mean
from trainprep.core._layers.traits import ACTIVATIONS, SPELLINGS, traits_of

_GAIN = ("activation", "negative_slope", "gain")
_BY_FAN = (*_GAIN, "fan_mode", "splits", "scale")
#: Each scheme, with the options that it reads. It tolerates the others.
SCHEMES: dict[str, tuple[str, ...]] = {
    "uniform": ("low", "high", "scale"),
    "normal": ("mean", "std", "scale"),
    "trunc_normal": ("mean", "std", "low", "high", "scale"),
    "xavier_uniform": (*_GAIN, "splits", "scale"),
    "xavier_normal": (*_GAIN, "splits", "scale"),
    "kaiming_uniform": _BY_FAN,
    "kaiming_normal": _BY_FAN,
    "lecun_uniform": _BY_FAN,
    "lecun_normal": _BY_FAN,
    "orthogonal": (*_GAIN, "splits", "scale"),
    "lsuv": ("splits", "scale"),
    "sparse": ("sparsity", "std", "splits", "scale"),
    "eye": ("splits", "scale"),
    "dirac": ("splits", "scale"),
    "constant": ("value", "scale"),
    "zeros": (),
    "ones": ("scale",),
    "keep": (),
}
_SCHEME_SPELLINGS = {
    **{f"he_{kind}": f"kaiming_{kind}" for kind in ("normal", "uniform")},
    **{f"glorot_{kind}": f"xavier_{kind}" for kind in ("normal", "uniform")},
    "truncated_normal": "trunc_normal",
    "identity": "eye",
    "zero": "zeros",
    "one": "ones",
}
#: torch.nn.init's names for our keys.
_TORCH_KEYS = {"nonlinearity": "activation", "mode": "fan_mode", "val": "value", "b": "high"}
# Further out, a normal's tail has no mass that float64 can tell from zero.
_FURTHEST_BOUND = 30


def _squeezed(word: object) -> str:
    return re.sub(r"[\s_-]", "", re.sub(r"^(torch\.)?nn\.(init\.)?", "", str(word).lower()))


def _named(names: tuple[str, ...], spellings: dict[str, str], hint: str = "") -> BeforeValidator:
    """Takes these names whatever their letter case and underscores."""
    words = (*names, *spellings)
    known = {_squeezed(word): spellings.get(word, word) for word in words}

    def validate(value: Any) -> str:
        if _squeezed(value) not in known:
            advice = hint if hint and "." in str(value) else did_you_mean(str(value), names)
            raise ValueError(f"{value!r} is not known here.\n{advice}")
        return known[_squeezed(value)]

    # A schema cannot fold case, so an editor judges only the words in plain lower case.
    unjudged = Annotated[str, Field(pattern=r"[^a-z0-9_]|_$")]
    return BeforeValidator(validate, json_schema_input_type=Literal[words] | unjudged)


def _finite(value: float) -> float:
    if math.isinf(value):
        raise ValueError(f"should be a finite number, got {value}.")
    return value


def _form(value: Any) -> str:
    """Tells a union's members apart, so that a mistake is reported once."""
    if isinstance(value, (Mapping, Options)):
        return "<mapping>"
    return "<list>" if isinstance(value, (list, tuple)) else "<one>"


def _scale_form(value: Any) -> str:
    return "<word>" if re.fullmatch(r"[a-zA-Z_ ]+", str(value)) else "<one>"


Finite = Annotated[Number, AfterValidator(_finite)]
_Count = Annotated[int, Field(ge=1)]
_SchemeName = Annotated[
    str,
    _named(tuple(SCHEMES), _SCHEME_SPELLINGS, "For a function, write `scheme: {_target_: ...}`."),
]


def _forms(message: str) -> Discriminator:
    return Discriminator(_form, custom_error_type="form", custom_error_message=message)


class Prior(Options):
    """A bias that makes a fresh classifier predict the classes' frequencies."""

    prior: Annotated[
        Annotated[Finite, Tag("<one>")] | Annotated[list[Finite], Tag("<list>")],
        _forms("should be a probability, or a list with one for each class"),
    ]
    """One probability for all outputs, or each class's frequency or count."""
    link: Annotated[str, one_of("softmax", "sigmoid")] = "softmax"
    """What turns the outputs into probabilities. A single `prior` is always for a sigmoid."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        shares = self.prior if isinstance(self.prior, list) else [self.prior]
        if not shares or min(shares) <= 0:
            raise ValueError("each `prior` should be above 0, or its bias would be infinite.")
        if self._independent and max(shares) >= 1:
            raise ValueError(f"a sigmoid's `prior` should be below 1, got {max(shares):g}.")
        return self

    @property
    def _independent(self) -> bool:
        return self.link == "sigmoid" or not isinstance(self.prior, list) or len(self.prior) == 1

    def logits(self) -> float | list[float]:
        if not isinstance(self.prior, list):
            return math.log(self.prior / (1 - self.prior))
        total = sum(self.prior)
        return [math.log(p / (1 - p if self._independent else total)) for p in self.prior]


class Settings(Options):
    """How one tensor is drawn."""

    scheme: (
        Annotated[
            Annotated[_SchemeName, Tag("<one>")] | Annotated[Target, Tag("<mapping>")],
            _forms("should be a scheme's name, or a mapping with a `_target_`"),
        ]
        | None
    ) = None
    """A scheme's name, or the `_target_` of a function that fills the tensor it is given."""
    activation: Annotated[str, _named(("auto", "linear", *ACTIVATIONS), SPELLINGS)] | None = Field(
        None, validation_alias=AliasChoices("activation", "nonlinearity")
    )
    """What the gain is for; `auto` traces the model. Default: relu for kaiming, else linear."""
    fan_mode: Annotated[str, _named(("fan_in", "fan_out", "fan_avg"), {})] = Field(
        "fan_in", validation_alias=AliasChoices("fan_mode", "mode")
    )
    """The fan that kaiming and lecun divide by."""
    negative_slope: Finite | None = None
    """A leaky ReLU's slope. Under kaiming it makes leaky_relu the default activation."""
    gain: Annotated[Finite, Field(ge=0)] | None = None
    """A gain to use in place of the activation's."""
    low: Number | None = None
    """The lower bound: 0 for uniform, two `std` below the mean for trunc_normal."""
    high: Number | None = Field(None, validation_alias=AliasChoices("high", "b"))
    """The upper bound: 1 for uniform, two `std` above the mean for trunc_normal."""
    mean: Finite = 0.0
    """The mean of normal and trunc_normal."""
    std: Annotated[Finite, Field(ge=0)] | None = None
    """The standard deviation, before any truncation: 1 by default, 0.01 for sparse."""
    value: Number | None = Field(None, validation_alias=AliasChoices("value", "val"))
    """What constant writes."""
    sparsity: Annotated[Number, Field(ge=0, le=1)] = 0.1
    """The share of each input's weights that sparse sets to zero."""
    splits: (
        Annotated[
            Annotated[_Count, Tag("<one>")]
            | Annotated[list[_Count], Field(min_length=1), Tag("<list>")],
            _forms("should be a count or a list of sizes"),
        ]
        | None
    ) = None
    """The blocks that a fused weight has along its outputs: a count, or their sizes."""
    scale: Annotated[
        Annotated[Finite, Tag("<one>")] | Annotated[str, one_of("residual"), Tag("<word>")],
        Discriminator(_scale_form),
    ] = 1.0
    """Multiplies the draw. `residual` is 1 / sqrt(the number of weights that the rule selects)."""

    @model_validator(mode="before")
    @classmethod
    def _torch_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        bounded = _squeezed(data.get("scheme")) in ("uniform", "truncnormal", "truncatednormal")
        data = dict(data)
        for theirs, ours in {**_TORCH_KEYS, "a": "low" if bounded else "negative_slope"}.items():
            if data.get(theirs) in (None, "None"):
                data.pop(theirs, None)
            elif data.get(ours) not in (None, "None"):
                raise ValueError(f"has both `{ours}` and `{theirs}`, its name in torch.\nKeep one.")
            elif theirs == "a":
                data[ours] = data.pop("a")
        return data

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.scheme == "constant" and self.value is None:
            raise ValueError("the scheme 'constant' needs a `value`.")
        if self.scheme == "lsuv" and isinstance(self.scale, float) and self.scale <= 0:
            raise ValueError("under lsuv `scale` is the outputs' std, and should be above 0.")
        if self.scheme in ("uniform", "trunc_normal"):
            self._check_bounds(self.resolved())
        return self

    def _check_bounds(self, used: dict[str, Any]) -> None:
        low, high = used["low"], used["high"]
        if low > high:
            raise ValueError(f"`low` ({low:g}) is above `high` ({high:g}).\nGive both bounds.")
        if self.scheme == "uniform":
            if math.isinf(low) or math.isinf(high):
                raise ValueError("the bounds of 'uniform' should be finite.")
        elif max(low - self.mean, self.mean - high) > _FURTHEST_BOUND * used["std"]:
            raise ValueError(
                f"no value of a normal with mean {self.mean:g} and std {used['std']:g} lies "
                f"between {low:g} and {high:g}.\n`low` and `high` are values, not multiples of std."
            )

    def resolved(self) -> dict[str, Any]:
        """The scheme and the options that it reads, defaults filled in. Equal ones draw alike."""
        if not isinstance(self.scheme, str):
            return {"scheme": self.scheme, "scale": self.scale} if self.scheme else {}
        used = {key: getattr(self, key) for key in SCHEMES[self.scheme]}
        if "std" in used and self.std is None:
            used["std"] = 0.01 if self.scheme == "sparse" else 1.0
        if "low" in used:
            reach = 2 * used.get("std", 0)
            ends = (
                (0.0, 1.0) if self.scheme == "uniform" else (self.mean - reach, self.mean + reach)
            )
            used["low"] = ends[0] if self.low is None else self.low
            used["high"] = ends[1] if self.high is None else self.high
        if "gain" in used:
            used = {k: v for k, v in used.items() if k not in _GAIN} | self._gain_settings()
        return {"scheme": self.scheme, **{k: v for k, v in used.items() if v is not None}}

    def _gain_settings(self) -> dict[str, Any]:
        if self.gain is not None:
            return {"gain": self.gain}
        activation, slope = self.activation, self.negative_slope
        if activation is None and str(self.scheme).startswith("kaiming"):
            activation = "leaky_relu" if slope else "relu"
        if (default := traits_of(activation).slope) is not None:
            slope = default if slope is None else slope
            return {"activation": activation, "negative_slope": slope}
        return {"activation": activation or "linear"}


class InitRule(Settings, Rule):
    """A selector, and what to write into the weights that it selects."""

    bias: (
        Annotated[
            Annotated[Finite, Tag("<one>")]
            | Annotated[list[Finite], Field(min_length=1), Tag("<list>")]
            | Annotated[Prior, Tag("<mapping>")],
            Discriminator(_form),
        ]
        | None
    ) = None
    """The layers' biases: a number, one for each output, or `{prior: ...}`. Default: untouched."""
    forget_bias: Finite | None = None
    """What the two biases of an LSTM's forget gate sum to."""
    only_last: bool = False
    """Of the selected layers that share a parent, take only the last: a block's last norm."""
    overwrite: bool = False
    """Whether to write tensors that hold loaded weights."""

    @model_validator(mode="before")
    @classmethod
    def _own_target(cls, data: Any) -> Any:
        """A `_target_` in place of `scheme` takes the keys that are not the rule's own."""
        if not isinstance(data, Mapping) or data.get("_target_") is None:
            return data
        if data.get("scheme") is not None:
            raise ValueError("has both `scheme` and `_target_`.\nKeep one of them.")
        own = (cls.model_fields.keys() - Settings.model_fields.keys()) | {"scale"}
        function = {k: v for k, v in data.items() if k not in own and k != "scheme"}
        return {k: v for k, v in data.items() if k in own} | {"scheme": function}

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        given = self.model_fields_set & Settings.model_fields.keys()
        if self.scheme is None and (given or (self.bias is None and self.forget_bias is None)):
            raise ValueError(f"needs a `scheme`.\nChoose from: {', '.join(SCHEMES)}.")
        return self


class InitOptions(Options):
    rules: Rules[InitRule] = {}  # noqa: RUF012 - pydantic copies defaults
    """Rules by name. Where two write the same tensor, the later wins."""
    strict: bool = False
    """Whether a parameter that no rule covers is an error."""
