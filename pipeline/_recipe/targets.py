"""Finding and calling what a `_target_` names."""

import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from hydra.errors import InstantiationException

from trainprep._compat import hydra as compat
from trainprep._compat.python import globals_along
from trainprep._protocol.plain import entries_of, escaped, map_leaves
from trainprep.core._errors import RecipeError, TrainprepError, did_you_mean, problem
from trainprep.core._paths import join

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXTRAS = {
    "torchvision": "torchvision",
    "timm": "timm",
    "transformers": "transformers",
    "sklearn": "digits",
    "datasets": "datasets",
}
_LIBRARIES = {"trainprep", "torch", "pytorch_lightning", "lightning", *_EXTRAS}


def targets_in(data: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each `_target_` at any depth of plain data, as (key path, dotted name)."""
    if isinstance(data, dict) and data.get("_target_") is not None:
        yield join(key, "_target_"), data["_target_"]
    # The short form of a replace rule. As a keyword of Python, `with` is nobody's argument.
    if isinstance(data, dict) and isinstance(data.get("with"), str):
        yield join(key, "with"), data["with"]
    if isinstance(data, (dict, list)):
        for name, value in entries_of(data):
            yield from targets_in(value, join(key, str(name)))


def locate(target: str, key: str) -> Any:
    """Import a dotted name. A failure is a RecipeError that starts with `key`."""
    if not _is_dotted(target):
        hint = "Name a class or function at the top level of a module, such as torch.nn.Linear."
        raise RecipeError(problem(key, f"{target!r} is not a dotted path.", hint))
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise RecipeError(problem(key, f"cannot find {target!r}.", *_why(target, error))) from error


def is_users(target: str) -> bool:
    """Whether it is in none of the libraries that we know, so that its import may do anything."""
    return str(target).partition(".")[0] not in _LIBRARIES


def check_package(target: str, key: str) -> None:
    """Raise those of `locate`'s mistakes that show without importing anything."""
    package = str(target).partition(".")[0]
    is_there = package.isidentifier() and (package in sys.modules or find_spec(package))
    if not (is_there and _is_dotted(target)):
        locate(target, key)


def _is_dotted(target: Any) -> bool:
    return isinstance(target, str) and all(part.isidentifier() for part in target.split("."))


def _why(target: str, error: Exception) -> list[str]:
    if isinstance(error, AttributeError) and error.name in target.split("."):
        # resolve_name takes a submodule that fails to import for a missing attribute.
        if inspect.ismodule(error.obj) and hasattr(error.obj, "__path__"):
            module = f"{error.obj.__name__}.{error.name}"
            try:
                __import__(module)
            except Exception as inner:
                if getattr(inner, "name", None) != module:
                    return _why(target, inner)
        public = [name for name in dir(error.obj) if not name.startswith("_")]
        return [did_you_mean(str(error.name), public)]
    if isinstance(error, ModuleNotFoundError):
        return [f"There is no module {error.name!r}.", _install_hint(error)]
    return [f"{type(error).__name__}: {error}"]


def _install_hint(error: ModuleNotFoundError) -> str:
    if extra := _EXTRAS.get(str(error.name).partition(".")[0]):
        return f"Install it, or trainprep's extra [{extra}]."
    return "Install it, or put it in the working directory or beside the recipe."


def instantiate(config: dict[str, Any], key: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call `config`'s `_target_` as Hydra does, with plain containers as arguments.

    `args` and `kwargs` reach the target as they are, and `kwargs` win over the config's.
    """
    try:
        written = map_leaves(_with_flags(config), compat.not_missing)
        for _ in range(compat.RESOLUTIONS):
            written = escaped(written)
        make = compat.instantiate(written, _convert_="all", _partial_=True)
        if config.get("_partial_"):
            return functools.partial(make, *args, **kwargs)
        return make(*args, **kwargs)
    except (TrainprepError, MemoryError):
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) else None
        raise _refusal(config, key, cause or error) from error


def _with_flags(data: Any) -> Any:
    if isinstance(data, list):
        return [_with_flags(item) for item in data]
    if not isinstance(data, dict):
        return data
    data = {name: _with_flags(value) for name, value in data.items()}
    with suppress(KeyError, RecipeError):  # no target, or one that Hydra will say it cannot find
        data |= flags_spelled_out(locate(data["_target_"], ""), data)
    return data


def flags_spelled_out(function: Any, arguments: dict[str, Any]) -> dict[str, bool]:
    """The command line and the environment leave `no` as text, which a flag would take for true."""
    words = {k: v.lower() for k, v in arguments.items() if isinstance(v, str)}
    flags = {name: _FLAGS[word] for name, word in words.items() if word in _FLAGS}
    try:
        parameters = dict(inspect.signature(function).parameters) if flags else {}
    except ValueError:
        return {}
    return {k: flag for k, flag in flags.items() if k in parameters and _is_flag(parameters[k])}


def _is_flag(parameter: inspect.Parameter) -> bool:
    """Whether it takes a bool, and gives text no meaning of its own."""
    types = set(re.findall(r"\w+", str(parameter.annotation)))
    takes_text = "str" in types or bool(types & _FLAGS.keys())
    return not takes_text and ("bool" in types or isinstance(parameter.default, bool))


def _refusal(config: dict[str, Any], key: str, error: BaseException) -> RecipeError:
    target, hint = config["_target_"], ""
    if isinstance(error, ModuleNotFoundError):
        hint = _install_hint(error)
    elif unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
        key = join(key, unknown[1]) if unknown[1] in config else key
        hint = did_you_mean(unknown[1], _argument_names(error, target))
    elif quoted := [name for name, value in config.items() if _spells_a_number(value)]:
        hint = (
            f"`{quoted[0]}` is text. For a number, leave out the quotes and leading zeros; "
            "from the environment, write ${oc.decode:${oc.env:NAME}}."
        )
    return RecipeError(problem(key, f"{target} raised {type(error).__name__}: {error}", hint))


def _spells_a_number(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", value))


def _argument_names(error: BaseException, target: str) -> list[str]:
    """The arguments of the callable that refused one. A factory passes them on to a class."""
    refusing = str(error).partition(".__init__")[0]
    callables = [
        pkgutil.resolve_name(target),
        *(each.get(refusing) for each in globals_along(error)),
    ]
    try:
        signature = inspect.signature([each for each in callables if callable(each)][-1])
    except ValueError:
        return []
    return [p.name for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
