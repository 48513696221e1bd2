"""What a job is known by: a digest of its resolved recipe, and of the files that this names."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from trainprep._compat.hydra import only_resolvers
from trainprep._protocol.plain import map_leaves
from trainprep._recipe.files import Document
from trainprep._recipe.resolve import check_expansion
from trainprep._recipe.secrets import named_in
from trainprep._recipe.steps import ordered
from trainprep._resolvers import HARMLESS
from trainprep.core._errors import Problems, RecipeError

#: The keys of `${hydra:...}` that do not depend on a job's number or its sweep's folder.
_STEADY = ("runtime.cwd", "runtime.choices", "job.name")
#: The parts of a recipe whose paths are read. Those in `trainer` are written to.
_READING = ("model", "data", "processor", "task", "stages", "ckpt_path")
#: A variable that only grants access, as `NAME=value`. `PAD_TOKEN=<pad>` is a setting.
_ACCESS = re.compile(
    r"\w*(PASSWORD|PASSWD|SECRET|(API|ACCESS|SECRET)_?KEY(_ID)?)=.+|\w*TOKEN=[\w+/=.~-]{20,}", re.I
)
_MAX_READ_BYTES, _MAX_READ_FILES, _MAX_LISTED_FILES = 16 << 20, 100, 10_000


def key_of(config: DictConfig, hydra: Any, document: Document, cwd: Path, sweep: Path) -> str:
    """The digest of a job's config, whose `hydra` node is given apart."""
    written: Any = OmegaConf.to_container(config)
    recipe = written
    with suppress(RecipeError):  # the job will say what is wrong
        if "${" in str(written):
            check_expansion(config)
            with only_resolvers({**HARMLESS, "oc.env": _setting, "hydra": partial(_steady, hydra)}):
                recipe = _resolved(config, written)
    recipe.pop("objective", None)  # it only ranks
    if isinstance(stages := recipe.get("stages"), dict):
        own = document.data.get("stages")
        names = [str(name) for name in own] if isinstance(own, dict) else []
        recipe["stages"] = ordered({str(k): v for k, v in stages.items()}, names, Problems())

    paths = sorted(set(_texts_in([recipe.get(key) for key in _READING])))
    files = [mark for text in paths if (mark := _mark_of(text, cwd, sweep))]

    variables: Any = OmegaConf.to_container(hydra.job.env_set)
    recipe["hydra"] = {k: v for k, v in variables.items() if k not in hydra.job.env_copy}
    private = [value for value in named_in(str(written)).values() if len(value) >= 4]
    recipe = map_leaves(recipe, lambda value: _stretched(value, private))
    text = json.dumps([_in_order(recipe, ()), files], default=repr)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _steady(hydra: Any, key: str) -> Any:
    if not key.startswith(_STEADY):
        raise KeyError(key)
    return OmegaConf.select(hydra, key)


def _setting(name: str, *default: Any) -> Any:
    """A credential counts by its name, as a new one changes no result."""
    is_access = _ACCESS.fullmatch(f"{name}={os.environ.get(name, '')}")
    return f"${name}" if is_access else oc.env(name, *default)


def _resolved(node: Any, written: Any) -> Any:
    """A value that differs from launch to launch, as `${now:}` does, counts as it is written."""

    def member(name: Any) -> Any:
        value = written[name]
        if "${" not in str(value):
            return value
        if not isinstance(value, str):
            return _resolved(node[name], value)
        try:
            found = node[name]
            is_container = isinstance(found, Container)
            return OmegaConf.to_container(found, resolve=True) if is_container else found
        except (OmegaConfBaseException, RecursionError):
            return [value, *map(_setting, named_in(value))]

    if isinstance(written, dict):
        return {name: member(name) for name in written}
    return [member(index) for index in range(len(written))]


def _stretched(value: Any, private: list[str]) -> Any:
    """The digest is saved, and must be no quick test for guesses at a password."""
    is_private = isinstance(value, str) and any(each in value for each in private)
    return _slow_digest(value) if is_private else value


@lru_cache(maxsize=256)
def _slow_digest(text: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(text), b"trainprep", 50_000).hex()


def _in_order(value: Any, path: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_in_order(item, (*path, "")) for item in value]
    if not isinstance(value, dict):
        return value
    members = [(repr(k), _in_order(item, (*path, str(k)))) for k, item in value.items()]
    return dict(members if _order_counts(value, path) else sorted(members))


def _order_counts(mapping: dict[Any, Any], path: tuple[str, ...]) -> bool:
    """Of named entries, such as rules, and of what the user's code gets as a dict."""
    if not path or path[0] == "vars" or "_target_" in mapping:
        return False
    if path[0] in ("model", "data", "inputs") and len(path) > 1:
        return path[0] != "inputs"
    if path[-1] in ("fetch", "feed", "rename"):
        return True
    is_entry = path[0] == "stages" and len(path) == 2
    return not is_entry and all(isinstance(item, dict | None) for item in mapping.values())


def _texts_in(value: Any) -> Iterator[str]:
    """Those that may name an input. A cache's folder grows as the jobs run."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        yield from _texts_in([item for name, item in value.items() if name != "cache_dir"])


def _mark_of(text: str, cwd: Path, sweep: Path) -> object:
    """The state of the file or folder that `text` names, if it names one."""
    with suppress(OSError, ValueError, RuntimeError):  # such as a text that is too long for a path
        path = cwd / Path(text).expanduser()
        if path.is_file():
            return _content_of(path)
        if path.is_dir() and not any(
            p.resolve().is_relative_to(path.resolve()) for p in (cwd, sweep)
        ):
            files = enumerate(itertools.islice(_files_in(path), _MAX_LISTED_FILES))
            return [
                (
                    str(file.relative_to(path)),
                    _content_of(file) if index < _MAX_READ_FILES else file.stat().st_size,
                )
                for index, file in files
            ]
    return None


def _files_in(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        files = (Path(root, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)


def _content_of(file: Path) -> str:
    status = file.stat()
    if status.st_size > _MAX_READ_BYTES:
        return f"{status.st_size} bytes at {int(status.st_mtime)}"
    return _digest(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _digest(file: Path, *state: int) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
