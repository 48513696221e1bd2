"""The build stage's keys."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from trainprep._protocol import Options, PathName, Selectors, one_of
from trainprep.core._regex import replacer
from trainprep.stages._build.location import locate

_NAMES = ("float32", "float64", "float16", "bfloat16")
_SPELLINGS = {"fp32": "float32", "fp64": "float64", "fp16": "float16", "bf16": "bfloat16"}
_SPELLINGS |= {"float": "float32", "double": "float64", "half": "float16"}
_SPELLINGS |= {f"torch.{name}": name for name in _NAMES}
DtypeName = Annotated[str, one_of(*_NAMES, **_SPELLINGS)]

_FORMS = (
    "In a file, write `rename: {'^trunk\\.': 'backbone.'}`.\n"
    "On the command line, write pairs: \"+stages.build.rename=[['^trunk\\.','backbone.']]\"."
)


def _pairs(value: Any) -> Any:
    """The command line takes no pattern as a mapping's key, so a list of pairs does too."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    is_list = isinstance(pairs, (list, tuple))
    if not is_list or not all(isinstance(p, (list, tuple)) and len(p) == 2 for p in pairs):
        raise ValueError(f"should give a replacement for each pattern.\n{_FORMS}")
    for pattern, new in pairs:
        if not all(type(each) in (str, int) for each in (pattern, new)):
            hint = "Quote both; to remove what matches, write ''."
            raise ValueError(f"{pattern}: {new!r} is not a pattern and a text.\n{hint}\n{_FORMS}")
    return [(str(pattern), str(new)) for pattern, new in pairs]


def _compiled(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    for pattern, new in pairs:
        if re.search(r"\$\d", new):
            raise ValueError(f"'{new}' names a group with `$`.\nWrite \\1 for the first group.")
        try:
            replacer(pattern, new)
        except re.error as error:
            raise ValueError(f"'{pattern}': '{new}' is not a valid rule: {error}.") from None
    return pairs


_Written = dict[str, str] | list[list[str]]
Renames = Annotated[
    list[tuple[str, str]],
    BeforeValidator(_pairs, json_schema_input_type=_Written),
    AfterValidator(_compiled),
]


def _existing(path: str) -> str:
    locate(path)
    return path


def _all_or_none(value: Any) -> Any:
    return ([{}] if value else []) if isinstance(value, bool) else value


_Tensors = Annotated[Selectors, BeforeValidator(_all_or_none)]


def _auto_or_tensors(value: Any, tensors: ValidatorFunctionWrapHandler) -> Any:
    return value if value == "auto" else tensors(value)


class BuildOptions(Options):
    weights: Annotated[str, AfterValidator(_existing)] | None = None
    """A safetensors file or index, a torch state dict, a Lightning checkpoint, or their folder."""
    prefix: PathName | None = None
    """The part of the file that is the model, such as `net`. By default, the part that fits."""
    into: PathName = ""
    """The layer that the file's weights are for, such as `backbone`. By default, the model."""
    strict: bool = False
    """Whether missing, unexpected and misshapen keys are errors instead of warnings."""
    rename: Renames = Field(default=[])
    """Regular expressions on the file's keys, each with its replacement. They apply in order."""
    resize: _Tensors = Field(default=[])
    """The vocabularies, input channels and position tables to adapt. `true` means all."""
    dtype: DtypeName | None = None
    """The model's floating-point type. By default, the one that it is constructed with."""
    loaded: Annotated[_Tensors, WrapValidator(_auto_or_tensors)] = Field(default=[])
    """Further tensors with trained values, which init must keep. `true` is all; `auto` measures."""
    defer: bool = True
    """Whether to skip the constructor's draws for tensors that init or `weights` overwrite."""

    @model_validator(mode="after")
    def _needs_weights(self) -> Self:
        if self.weights is None and (self.prefix or self.into):
            raise ValueError("has `prefix` or `into`, but no `weights`.\nName the file to load.")
        if self.weights is None and (self.rename or self.resize):
            raise ValueError("has `rename` or `resize`, but no `weights`.\nName the file to load.")
        return self
