"""Resolving interpolations, while keeping what came from the environment out of saved files."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainprep import _resolvers
from trainprep._compat.hydra import resolution_failure, watching_resolver
from trainprep._protocol.plain import entries_of, escaped, map_leaves
from trainprep._recipe.files import MAX_VALUES
from trainprep.core._errors import Problems, RecipeError, problem
from trainprep.core._paths import join

_Path = tuple[str, ...]
_REFERENCE = re.compile(r"\$\{\s*(\.*)([^${}:\s]+)\s*\}")


@dataclass
class Resolved:
    data: dict[str, Any] = field(default_factory=dict)
    #: `data` as it may be saved: values that the environment went into stay interpolations.
    stored: dict[str, Any] = field(default_factory=dict)
    #: The environment variables that were read, with their values.
    environment: dict[str, str] = field(default_factory=dict)


def as_data(config: Container, **options: Any) -> Any:
    """As dicts and lists. OmegaConf keeps a tuple from 2.4 on, and made a list of it before."""
    return map_leaves(OmegaConf.to_container(config, **options), lambda value: value)


def resolve(config: DictConfig, problems: Problems) -> Resolved:
    """Resolve every value. One that fails is added to `problems` and left out."""
    _resolvers.register()
    check_expansion(config)
    resolved, reads = Resolved(), list[str]()

    def note_read(arguments: tuple[Any, ...], value: Any) -> None:
        name, *default = map(str, arguments)
        reads.append(name)
        # A host's own resolver may have its values from elsewhere.
        if name in os.environ or str(value) not in default:
            resolved.environment[name] = str(value)

    def visit(node: Any, raw: Any, key: str) -> tuple[Any, Any]:
        data, stored = {}, {}
        for name, written in entries_of(raw):
            inner, before = join(key, str(name)), len(reads)
            try:
                value = node[name]
                if isinstance(written, (dict, list)):
                    data[name], stored[name] = visit(value, written, inner)
                    continue
                if isinstance(value, Container):
                    value = as_data(value, resolve=True, throw_on_missing=True)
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
        resolved.data, resolved.stored = visit(config, as_data(config), "")
    return resolved


def check_expansion(config: DictConfig) -> None:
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
            leads_to[path] = [index(item, (*path, str(name))) for name, item in entries_of(value)]
        return path

    def size(path: _Path) -> int:
        if path not in sizes:
            sizes[path] = 1  # a cycle is OmegaConf's to report
            sizes[path] += sum(map(size, leads_to.get(path, ())))
        return sizes[path]

    try:
        too_large = size(index(as_data(config), ())) > MAX_VALUES
    except RecursionError:
        too_large = True
    if too_large:
        text = f"expands to more than {MAX_VALUES:,} values, the limit, through its `${{...}}`."
        raise RecipeError(problem("recipe", text))
