"""Keys with nothing after their colon. YAML reads null there, which leaves a key at its default."""

from collections.abc import Iterator, Sequence
from typing import Any, get_origin

from pydantic import BaseModel

from trainprep import stages
from trainprep._protocol.options import schemas_in
from trainprep._recipe.files import Document
from trainprep._recipe.settings import Settings
from trainprep._recipe.steps import Step, kind_of
from trainprep.core._errors import Problem, problem
from trainprep.core._paths import join

#: Our options whose default is empty, yet stands for a value: a std of 1, or every layer.
_FILLED_IN = {"std", "low", "high", "fetch", "lr", "weight_decay", "type", "path", "param"}


def blanks_in(document: Document, steps: Sequence[Step] = ()) -> Iterator[Problem]:
    """The blanks that would stand for a value that nobody chose. The others mean "none"."""
    blanks = document.blanks & document.lines.keys()  # an override may have filled one in
    if not blanks:
        return
    data = {name: value for name, value in document.data.items() if name != "inspect"}
    keys = list(_defaulted(data, Settings, ""))
    classes = {step.name: step.cls.Options for step in steps}
    entries = data.get("stages")
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        if name not in classes and (kind := kind_of(str(name), entry)) in stages.kinds():
            classes[name] = stages.options_of(kind)
        if name in classes:
            keys += _defaulted(entry, classes[name], f"stages.{name}")
    for key in keys:
        if key in blanks:
            yield problem(key, "has no value.", "Give it one, or leave it out for the default.")


def _defaulted(data: Any, schema: type[BaseModel], key: str) -> Iterator[str]:
    """The keys in `data` whose null means something other than none, off or `auto`."""
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from _defaulted(item, schema, join(key, str(index)))
    if not isinstance(data, dict):
        return
    for attribute, field in schema.model_fields.items():
        if (name := field.alias or attribute) not in data:
            continue
        value, inner = data[name], next(schemas_in(field.annotation), None)
        if value is None:
            default = field.default
            is_value = type(default) in (int, float) or default is True
            is_word = isinstance(default, str) and default not in ("", "auto")
            is_ours = schema.__module__.startswith("trainprep.")
            if is_value or is_word or (is_ours and name in _FILLED_IN):
                yield join(key, name)
        elif inner and get_origin(field.annotation) is dict and isinstance(value, dict):
            for rule, entry in value.items():
                yield from _defaulted(entry, inner, join(key, f"{name}.{rule}"))
        elif inner:
            yield from _defaulted(value, inner, join(key, name))
