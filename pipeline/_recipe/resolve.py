"""Resolving interpolations, while keeping what came from the environment out of saved files."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainprep import _resolvers
from trainprep._compat.hydra import resolution_failure, watching_resolver
from trainprep._protocol.plain import escaped, map_leaves
from trainprep._recipe.files import MAX_VALUES
from trainprep.core._errors import Problem, Problems, RecipeError, problem
from trainprep.core._values import members_of
from trainprep.core._walk import join

_Path = tuple[str, ...]
_REFERENCE = re.compile(r"\$\{\s*(\.*)([^${}:\s]+)\s*\}")
_ENV = re.compile(r"\$\{oc\.env:(\w+)\}")
# These hold trainprep's own words and the model's paths, which a short value may equal by chance.
_NEVER_SECRET = {"path", "name", "kind", "effect", "status", "rule", "check", "severity", "mode"}


@dataclass
class Resolved:
    data: dict[str, Any] = field(default_factory=dict)
    #: `data` as it may be saved: values that the environment went into stay interpolations.
    stored: dict[str, Any] = field(default_factory=dict)
    #: The environment variables that were read, with their values.
    environment: dict[str, str] = field(default_factory=dict)


def resolve(config: DictConfig, problems: Problems) -> Resolved:
    """Resolve every value. One that fails is added to `problems` and left out."""
    _resolvers.register()
    _check_expansion(config)
    resolved, reads = Resolved(), list[str]()

    def note_read(arguments: tuple[Any, ...], value: Any) -> None:
        name, *default = map(str, arguments)
        reads.append(name)
        # A host's own resolver may have its values from elsewhere.
        if name in os.environ or str(value) not in default:
            resolved.environment[name] = str(value)

    def visit(node: Any, raw: Any, key: str) -> tuple[Any, Any]:
        data, stored = {}, {}
        for name, written in members_of(raw):
            inner, before = join(key, str(name)), len(reads)
            try:
                value = node[name]
                if isinstance(written, (dict, list)):
                    data[name], stored[name] = visit(value, written, inner)
                    continue
                if isinstance(value, Container):
                    value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
                data[name] = value
                stored[name] = written if len(reads) > before else escaped(value)
            except MissingMandatoryValue:
                problems.add(inner, "has no value yet (`???`).", f"Set it: {inner}=...")
            except (OmegaConfBaseException, RecursionError) as error:
                problems.add(inner, f"cannot resolve {written!r}.", resolution_failure(error))
        if isinstance(raw, dict):
            return data, stored
        return list(data.values()), list(stored.values())

    with watching_resolver("oc.env", note_read):
        resolved.data, resolved.stored = visit(config, OmegaConf.to_container(config), "")
    return resolved


def _check_expansion(config: DictConfig) -> None:
    """Refuse references that multiply at each step: OmegaConf would follow every one."""
    leads_to: dict[_Path, list[_Path]] = {}  # a container's members, or a text's references
    sizes: dict[_Path, int] = {}

    def index(value: Any, path: _Path) -> _Path:
        if isinstance(value, str):
            leads_to[path] = [
                (*(path[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name))
                for dots, name in _REFERENCE.findall(value)
            ]
        elif isinstance(value, (dict, list)):
            leads_to[path] = [index(item, (*path, str(name))) for name, item in members_of(value)]
        return path

    def size(path: _Path) -> int:
        if path not in sizes:
            sizes[path] = 1  # a cycle is OmegaConf's to report
            sizes[path] += sum(map(size, leads_to.get(path, ())))
        return sizes[path]

    try:
        too_large = size(index(OmegaConf.to_container(config), ())) > MAX_VALUES
    except RecursionError:
        too_large = True
    if too_large:
        text = f"expands to more than {MAX_VALUES:,} values, the limit, through its `${{...}}`."
        raise RecipeError(problem("recipe", text))


def redacted(data: Any, environment: dict[str, str]) -> Any:
    """`data` with the environment's values turned back into `${oc.env:NAME}`.

    A value is found inside longer text from 8 characters on, and as a whole string from 4.
    """
    if not environment:
        return data
    if isinstance(data, Problem):
        text, *hints = redacted([data.text, *data.hints], environment)
        return problem(redacted(data.key, environment), text, *hints, code=data.code)
    if isinstance(data, dict):
        return {
            k: v if k in _NEVER_SECRET and isinstance(v, str) else redacted(v, environment)
            for k, v in data.items()
        }
    if isinstance(data, list):
        return [redacted(item, environment) for item in data]
    for name, value in environment.items():
        if isinstance(data, str) and (len(value) >= 8 or (len(value) >= 4 and data == value)):
            data = data.replace(value, f"${{oc.env:{name}}}")
            if len(value) > 64:  # messages cut long values short
                data = re.sub(re.escape(value[:64]) + r"\S*", f"${{oc.env:{name}}}", data)
    return data


def unredacted(data: Any, key: str) -> Any:
    """Undo `redacted`, from this process's environment."""

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            text = f"was saved with a value from the environment variable {match[1]}."
            raise RecipeError(problem(key, text, "Set that variable."))
        return os.environ[match[1]]

    return map_leaves(data, lambda v: _ENV.sub(value_of, v) if isinstance(v, str) else v)
