"""Declaring a stage's keys, and wording what is wrong with them."""

import re
import typing
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails

from trainprep.core._errors import RecipeError, did_you_mean, problem
from trainprep.core._globs import path_matcher

if TYPE_CHECKING:
    from trainprep.core._select import Selector, Site
    from trainprep.core._walk import Node, Tree

T = TypeVar("T")
OptionsT = TypeVar("OptionsT", bound=BaseModel)

LIST_FOR_MAPPING = (
    "is a list, not a mapping.",
    "Write `name: ...` for each entry, without dashes, so that each can be overridden.",
)


class Options(BaseModel):
    """A group of recipe keys. Unknown keys are mistakes; a field's docstring describes it."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, data: Any) -> Any:
        """`key=null` on the command line unsets a key, and Python's `None` means the same."""
        if not isinstance(data, Mapping):
            return data
        known = _keys_of(cls)
        return {k: v for k, v in data.items() if k not in known or not (v is None or v == "None")}


def _path_name(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError(
            f"was read as the number {value!r}, which may have lost digits (1.10 reads as 1.1).\n"
            "Quote the path: '1.10' in a file, \"key='1.10'\" on the command line."
        )
    return str(value) if type(value) is int else value


def _compiles(pattern: str) -> str:
    try:
        path_matcher(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a valid pattern: {error}.") from None
    return pattern


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}.")
    return (
        re.sub(r"^([+-]?)\.(?=inf|nan)", r"\1", value.lower()) if isinstance(value, str) else value
    )


def _not_nan(value: float) -> float:
    if value != value:
        raise ValueError("expected a number, got nan.")
    return value


def _has_target(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("_target_"), str):
        raise ValueError(
            "needs a `_target_`: the dotted path of a class or function.\n"
            "For example `{_target_: torch.nn.Linear, in_features: 8, out_features: 2}`."
        )
    return config


def _enabled(rules: Any) -> Any:
    if isinstance(rules, list):
        raise ValueError(
            "is a list, but rules are named, so that each can be overridden.\n"
            "Write `rules: {convs: {type: conv, ...}}`."
        )
    if not isinstance(rules, Mapping):
        return rules
    names = [str(name) for name in rules]
    if len(set(names)) < len(names):
        twice = max(names, key=names.count)
        raise ValueError(f"has both {twice} and '{twice}', as a number and as text.\nRename one.")
    return {str(name): rule for name, rule in rules.items() if rule not in (None, "None")}


#: A dotted path. An integer is the index that it spells; a float is refused.
PathName = Annotated[str, BeforeValidator(_path_name, json_schema_input_type=str | int)]
#: A float, also as `inf`, `-.5` or in quotes. Never NaN or a boolean.
Number = Annotated[
    float, BeforeValidator(_number, json_schema_input_type=float | str), AfterValidator(_not_nan)
]
#: A mapping with a `_target_`, for `Context.instantiate`. The recipe checks that it imports.
Target = Annotated[dict[str, Any], AfterValidator(_has_target)]
#: `Rules[MyRule]`: rules by name, in written order, without those set to null.
Rules = Annotated[dict[str, T], BeforeValidator(_enabled)]
_Pattern = Annotated[PathName, AfterValidator(_compiles)]


def listed(item: Any) -> WrapValidator:
    """`Annotated[list[X], listed(X)]` also takes a single X."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return handler(value if isinstance(value, (list, tuple)) else [value])

    return WrapValidator(validate, json_schema_input_type=item | list[item])


def one_of(*names: str, **spellings: str) -> BeforeValidator:
    """`Annotated[str, one_of(...)]` takes these names in any letter case, and other `spellings`."""

    def validate(value: Any) -> str:
        word = str(value).strip().lower()
        word = spellings.get(word, word)
        if word not in names:
            raise ValueError(f"{value!r} is not known here.\n{did_you_mean(word, names)}")
        return word

    return BeforeValidator(validate, json_schema_input_type=typing.Literal[(*names, *spellings)])


def _bare_path(value: Any) -> Any:
    return value if isinstance(value, (Mapping, BaseModel)) else {"path": value}


class Rule(Options):
    """The selector's keys. A stage subclasses it to add what its rules do."""

    type: Annotated[list[str], listed(str), Field(min_length=1)] = []
    """Layer families, class names or dotted class paths."""
    path: Annotated[list[_Pattern], listed(_Pattern), Field(min_length=1)] = []
    """Globs on the dotted path, each with all below it; or `re:` and a regex for whole paths."""
    param: Annotated[list[_Pattern], listed(_Pattern), Field(min_length=1)] = []
    """Globs on a tensor's own name."""
    exclude: "Selectors" = []
    """Selectors, or paths, to leave out."""
    optional: bool = False
    """Whether the rule may match nothing."""

    def layers(self, tree: "Tree", key: str) -> "list[Node]":
        """The modules that the rule selects. `key` is the rule's key path, for errors."""
        from trainprep.core._select import select_layers

        return select_layers(tree, self.selector, key)

    def tensors(self, tree: "Tree", key: str) -> "list[Site]":
        """The tensors that the rule selects, once for each layer through which it reaches them."""
        from trainprep.core._select import select_tensors

        return select_tensors(tree, self.selector, key)

    @property
    def selector(self) -> "Selector":
        from trainprep.core._select import Selector

        excluded = tuple(rule.selector for rule in self.exclude)
        return Selector(
            tuple(self.type), tuple(self.path), tuple(self.param), excluded, self.optional
        )


#: A selector, where a bare string is a path.
Selection = Annotated[Rule, BeforeValidator(_bare_path, json_schema_input_type=Rule | str | int)]
#: One selector or several.
Selectors = Annotated[list[Selection], listed(Selection)]
Rule.model_rebuild()


def validated(schema: type[OptionsT], data: Any, key: str) -> OptionsT:
    """Check `data`, which stands at `key` in the recipe. All mistakes come in one RecipeError."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        worded = (_worded(details, schema, data, key) for details in error.errors())
        raise RecipeError(*dict.fromkeys(worded)) from None


def _keys_of(schema: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in schema.model_fields.items()}


def schemas_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from schemas_in(inner)


def _known_keys(schema: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    """The keys of the innermost group of options on the way to `location`."""
    named_entry = False
    for step in location:
        annotation = None if named_entry else _keys_of(schema).get(str(step))
        schema = next(schemas_in(annotation), schema)
        named_entry = typing.get_origin(annotation) is dict
    return list(_keys_of(schema))


def _written_key(details: ErrorDetails, data: Any, key: str) -> str:
    """The key path as the user wrote it, without the steps that validation added."""
    steps = [key] if key else []
    for position, step in enumerate(details["loc"], 1):
        if isinstance(data, Mapping) and step not in data:
            data = {str(name): value for name, value in data.items()}
        if (isinstance(data, Mapping) and step in data) or (
            isinstance(data, list) and isinstance(step, int)
        ):
            data = data[step]  # type: ignore[index]
            steps.append(str(step))
        elif details["type"] == "missing" and position == len(details["loc"]):
            steps.append(str(step))
    return ".".join(steps)


def _worded(details: ErrorDetails, schema: type[BaseModel], data: Any, key: str) -> str:
    key, kind, given = _written_key(details, data, key), details["type"], details["input"]
    if kind == "extra_forbidden":
        *parents, name = details["loc"]
        known = _known_keys(schema, tuple(parents))
        return problem(key, "is not a known key.", did_you_mean(str(name), known))
    if kind == "missing":
        return problem(key, "is required.")
    if kind == "value_error":
        return problem(key, *str(details["ctx"]["error"]).splitlines())
    if kind == "too_short" and not given:
        return problem(key, "is empty.", "Give at least one entry, or leave the key out.")
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", details["ctx"]["expected"])
        return problem(key, f"{given!r} is not known here.", did_you_mean(str(given), choices))
    if kind in ("model_type", "dict_type") and isinstance(given, list):
        return problem(key, *LIST_FOR_MAPPING)
    expected = "should be a mapping" if kind in ("model_type", "dict_type") else details["msg"]
    expected = expected.removeprefix("Input ").partition(", unable to")[0]
    return problem(key, f"{expected}, got {given!r:.80}.")
