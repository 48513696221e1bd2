"""The recipes' JSON Schema, generated from the options that validate them."""

import copy
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from trainprep import stages
from trainprep._compat.lightning import trainer_arguments
from trainprep._recipe.inputs import TensorSpec
from trainprep._recipe.settings import Settings

Schema = dict[str, Any]
# OmegaConf's interpolations and its `???` may stand for any value, and null unsets any key.
_UNRESOLVED: list[Schema] = [{"type": "string", "pattern": r"\$\{|^\?\?\?$"}, {"type": "null"}]


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def tagged_union_schema(self, schema: Any) -> Schema:
        """A string may fit two choices, as numbers can be quoted, which `oneOf` would refuse."""
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}


def json_schema() -> Schema:
    options = {kind: stages.options_of(kind) for kind in stages.kinds()}
    models: list[type[BaseModel]] = [Settings, TensorSpec, *options.values()]
    references, schema = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_Generator
    )
    definitions = schema["$defs"]

    def definition(model: type[BaseModel]) -> Schema:
        found: Schema = definitions[references[model, "validation"]["$ref"].rpartition("/")[2]]
        return found

    for kind, model in options.items():
        own = copy.deepcopy(definition(model))  # `_admit_unresolved` changes each definition
        common = {
            "kind": {"const": kind},
            "before": {"type": "string", "description": "The stage that this one runs before."},
            "after": {"type": "string", "description": "The stage that this one runs after."},
        }
        definitions[f"{kind}_stage"] = {**own, "properties": {**common, **own["properties"]}}
    keys = definition(Settings)["properties"]
    keys["stages"] |= {
        "properties": {kind: _stage(kind) for kind in options},
        "additionalProperties": _stage(None),
    }
    tensor = {
        "if": {"required": ["shape"], "type": "object"},
        "then": references[TensorSpec, "validation"],
    }
    keys["inputs"]["additionalProperties"] = tensor
    keys["trainer"] |= {
        "properties": {name: {} for name in trainer_arguments()},
        "additionalProperties": False,
    }
    keys["defaults"] = {"type": "array", "description": "Hydra's defaults list."}
    keys["hydra"] = {"type": "object", "description": "Hydra's own settings."}
    for each in definitions.values():
        _admit_unresolved(each)
    root = definition(Settings)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "title": "trainprep recipe",
        "$defs": definitions,
    }


def _stage(default_kind: str | None) -> Schema:
    """A stage's keys follow its `kind`, which defaults to its name. A user's stage has its own."""
    cases: list[Schema] = [
        {
            "if": {"required": ["kind"], "properties": {"kind": {"const": kind}}},
            "then": {"$ref": f"#/$defs/{kind}_stage"},
        }
        for kind in stages.kinds()
    ]
    if default_kind:
        named = {"anyOf": [{"required": ["kind"]}, {"required": ["_target_"]}]}
        cases.append({"if": named, "else": {"$ref": f"#/$defs/{default_kind}_stage"}})
    own = {"kind": {"enum": stages.kinds()}, "_target_": {"type": "string"}}
    return {"anyOf": [{"type": "object", "properties": own, "allOf": cases}, *_UNRESOLVED]}


def _admit_unresolved(schema: Schema) -> None:
    """Let each key be null, an interpolation, or absent: a file may be one layer of several."""
    schema.pop("required", None)
    for name, value in schema.get("properties", {}).items():
        notes = {key: value.pop(key) for key in ("description", "default") if key in value}
        value.pop("title", None)
        schema["properties"][name] = {**notes, **_or_unresolved(value)}


def _or_unresolved(schema: Schema) -> Schema:
    for form in (schema, *schema.get("anyOf", [])):
        for key in ("additionalProperties", "items"):
            if isinstance(form.get(key), dict):
                form[key] = _or_unresolved(form[key])
    return {"anyOf": [schema, *_UNRESOLVED]}
