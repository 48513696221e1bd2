"""The public interface as plain data: Python names, recipe keys and the command's flags."""

import dataclasses
import importlib
import inspect
import io
import json
import re
from contextlib import redirect_stdout
from functools import cached_property

import trainprep
from trainprep._cli import main

MODULES = ["", ".core", ".data", ".models", ".schedules", ".tasks"]


class Shown(str):
    """A default as source code, without its address or its private home."""

    __repr__ = str.__str__


def shown(value):
    if inspect.isclass(value) or inspect.isroutine(value):
        return Shown("..." if value.__name__.startswith(("_", "<")) else value.__name__)
    return Shown("..." if "<" in repr(value) else repr(value))


def signature(function, bound=False):
    if getattr(function, "model_fields", None) == {}:
        # pydantic shows `(**data)` until the class is first used and `()` after, in 0.1.0 too.
        function, bound = function.__init__, True
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    plain = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else shown(p.default))
        for p in parameters
    ]
    return str(inspect.Signature(plain))


def is_ours(cls):
    return cls.__module__.split(".")[0] == "trainprep"


def members(cls, inherited):
    """With `inherited`, also what the class has from other libraries' classes."""
    bases = [base for base in cls.__mro__ if inherited or is_ours(base)]
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    special = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__"}
    found = {}
    for name in sorted(n for n in names if n in special or not n.startswith("_")):
        if name.startswith("model_") and hasattr(cls, "model_fields"):  # pydantic's own
            continue
        value = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(value) and not isinstance(value, cached_property):
            found[name] = signature(value, bound=True)
        elif isinstance(value, (classmethod, staticmethod)) and inspect.isfunction(value.__func__):
            found[name] = signature(getattr(cls, name))
        else:  # a property and a field may stand in for each other
            found[name] = "attribute"
    if dataclasses.is_dataclass(cls):
        public = (f.name for f in dataclasses.fields(cls) if not f.name.startswith("_"))
        found |= dict.fromkeys(public, "attribute")
    return found


def python_names(inherited=False):
    """A signature, or else a word, for each dotted name."""
    stages = importlib.import_module("trainprep.stages")
    exported = {f"trainprep.stages.{n}": getattr(stages, n) for n in ("kinds", "stage_class")}
    for suffix in MODULES:
        module = importlib.import_module(f"trainprep{suffix}")
        exported |= {f"{module.__name__}.{n}": getattr(module, n) for n in module.__all__}
    found = {}
    for name, value in exported.items():
        if inspect.isclass(value) and issubclass(value, Exception):
            found[name] = "exception"
        else:
            found[name] = signature(value) if callable(value) else "attribute"
        if inspect.isclass(value):
            found |= {f"{name}.{k}": v for k, v in members(value, inherited).items()}
    return found


def printed(*arguments):
    with redirect_stdout(io.StringIO()) as text:
        assert main(arguments) == 0
    return text.getvalue()


def recipe_keys():
    """Each dotted key, with its `default` and `choices`. The schema's own names do not count."""
    schema, found = json.loads(printed("--schema")), {}

    def visit(node, path, seen):
        if not isinstance(node, dict):
            return
        if kind := node.get("if", {}).get("properties", {}).get("kind", {}).get("const"):
            path = ("stages", kind)
        if path:
            entry = found.setdefault(".".join(path), {})
            if "default" in node:
                entry["default"] = node["default"]
            if choices := node.get("enum", [node["const"]] if "const" in node else []):
                entry["choices"] = sorted({*entry.get("choices", []), *choices}, key=str)
        if path == ("trainer",):  # its keys are those of the installed Lightning
            return
        if (reference := node.get("$ref")) and reference not in seen:
            visit(schema["$defs"][reference.rpartition("/")[2]], path, {*seen, reference})
        forms = [form for key in ("anyOf", "oneOf", "allOf") for form in node.get(key, [])]
        for form in (*forms, node.get("then"), node.get("else"), node.get("items")):
            visit(form, path, seen)
        for name, value in node.get("properties", {}).items():
            visit(value, (*path, name), seen)
        visit(node.get("additionalProperties"), (*path, "*"), seen)

    visit(schema, (), set())
    for kind in trainprep.stages.kinds():  # the schema omits the defaults of a stage's own keys
        for name, field in trainprep.stages.stage_class(kind).Options.model_fields.items():
            if isinstance(field.default, (type(None), int, float, str, list)):
                found[f"stages.{kind}.{field.alias or name}"]["default"] = field.default
    return dict(sorted(found.items()))


def flags():
    options = re.findall(r"^  (-\S+(?: \S+)*)", printed("--help"), re.MULTILINE)
    return sorted({flag for line in options for flag in re.findall(r"(?<!\S)--?[\w-]+", line)})
