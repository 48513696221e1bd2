"""A recipe, checked as a whole before any model is built."""

import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf

from trainprep._compat.hydra import has_parent
from trainprep._compat.lightning import trainer_arguments
from trainprep._protocol import validated
from trainprep._protocol.plain import plain
from trainprep._recipe.blanks import blanks_in
from trainprep._recipe.compose import as_config, compose
from trainprep._recipe.files import MAX_DEPTH, MAX_VALUES, Document, read_document
from trainprep._recipe.inputs import parse_inputs
from trainprep._recipe.links import keep_links
from trainprep._recipe.resolve import as_data, resolve
from trainprep._recipe.secrets import redacted
from trainprep._recipe.settings import Settings
from trainprep._recipe.steps import PLACEMENT, Step, check_step, ordered, parse_step
from trainprep._recipe.targets import check_package, is_users, locate, targets_in
from trainprep._recipe.training import check_training
from trainprep.core._errors import Problems, RecipeError, did_you_mean, problem
from trainprep.core._paths import join

RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | DictConfig


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    steps: list[Step]
    #: `settings.inputs`, parsed.
    inputs: dict[str, Any]
    #: The resolved recipe, with its stages in running order.
    data: dict[str, Any]
    #: `data` as it is saved. It runs again as it is, and holds no value of the environment.
    stored: dict[str, Any]
    #: The environment variables that the recipe read.
    environment: dict[str, str]
    document: Document
    #: What a further override would change: composed, but not yet resolved or put in order.
    composed: dict[str, Any] | None = None

    def imports(self) -> AbstractContextManager[None]:
        """Let `_target_` find modules beside the recipe's file and in the working directory."""
        return importing_from(self.document.folder, Path.cwd())


@contextmanager
def importing_from(*folders: Path | None) -> Iterator[None]:
    added = [str(folder) for folder in folders if folder and str(folder) not in sys.path]
    sys.path[:0] = added
    try:
        yield
    finally:
        for folder in added:
            if folder in sys.path:
                sys.path.remove(folder)


def load_recipe(
    source: RecipeLike, overrides: Sequence[str] = (), *, handed_in: bool = False
) -> Recipe:
    """Read, compose and check a recipe. With a model `handed_in`, it needs no `model`."""
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if isinstance(source, DictConfig):
        if not overrides and "defaults" not in source:
            return check_recipe(source, Document({}), handed_in=handed_in)
        # Part of a larger config: its interpolations may point outside it, so they go first.
        problems = Problems()
        inner = has_parent(source)
        document = Document(resolve(source, problems).stored if inner else _from_python(source))
        problems.raise_any()
    elif isinstance(source, Mapping):
        document = Document(_from_python(source))
    elif isinstance(source, (str, os.PathLike)):
        document = read_recipe(Path(source))
    else:
        text = f"should be a path, a dict or a DictConfig, got {type(source).__name__}."
        raise RecipeError(problem("recipe", text))
    if overrides or "defaults" in document.data:
        config = compose(document, overrides)
    else:
        config = as_config(document)
        config.pop("hydra", None)
    return check_recipe(config, document, handed_in=handed_in)


def read_recipe(path: Path) -> Document:
    document = read_document(path.expanduser())
    if not document.data:
        hint = "A recipe has a `model` and `stages`; `trainprep --new` prints one to start from."
        raise RecipeError(problem(f"{path}, line 1", "the file is empty.", hint))
    return document


def _from_python(source: Any) -> Any:
    """Plain data from what Python callers write: tuples, paths, dtypes, and classes by name."""
    import torch

    budget = iter(range(MAX_VALUES))

    def convert(value: Any, key: str, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            text = f"is beyond a recipe's limits of {MAX_DEPTH} levels and {MAX_VALUES:,} values."
            raise RecipeError(problem(key, text))
        if isinstance(value, Container):
            value = OmegaConf.to_container(value)
        if isinstance(value, Mapping):
            return {k: convert(v, join(key, str(k)), depth + 1) for k, v in value.items()}
        if isinstance(value, (list, tuple)):
            return [convert(v, join(key, str(i)), depth + 1) for i, v in enumerate(value)]
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        if callable(value) and hasattr(value, "__qualname__"):
            return _dotted_name(value, key)
        try:
            return plain(value)
        except TypeError as error:
            hint = "Use a `_target_`, or hand the object over as `model=` or `inputs=`."
            raise RecipeError(problem(key, f"{error}.", hint)) from None

    return convert(source, "", 0)


def _dotted_name(value: Any, key: str) -> str:
    """The name that stands for a class or function in a recipe, and must lead back to it."""
    from trainprep.core._families import qualified_name

    owner = getattr(value, "__self__", None)
    if isinstance(owner, type):  # a classmethod's own name is that of the base that defines it
        return f"{qualified_name(owner)}.{value.__name__}"
    name = found = qualified_name(value)
    with suppress(ImportError, AttributeError, ValueError):  # a selector needs the name alone
        found = pkgutil.resolve_name(name)
    if not isinstance(value, type) and found not in (name, value):
        hint = "Call an object's method, or a wrapped function, from a top-level function."
        raise RecipeError(problem(key, f"is not what its name, {name}, imports.", hint))
    return name


def check_recipe(
    config: DictConfig, document: Document, *, handed_in: bool = False, imports: bool = True
) -> Recipe:
    """Resolve and check a composed recipe. One RecipeError holds all of its mistakes.

    Without `imports`, neither torch nor a `_target_` is imported, and the recipe gets no steps.
    """
    problems = Problems()
    resolved = resolve(config, problems)
    written = as_data(config)
    document = document.as_composed(written)
    # The interpolations in a part of a larger config may point outside it.
    written = dict(resolved.stored) if has_parent(config) else written
    unresolved = {mistake.key for mistake in problems.found}
    data, stored, checks = resolved.data, resolved.stored, Problems()
    settings, inputs, steps = None, {}, []
    with checks.collect():
        settings = validated(Settings, data, "")
    if data.get("model") is None and not handed_in:
        hint = "Add one, such as `model: {_target_: torchvision.models.resnet18}`."
        checks.add("model", "is missing.", hint)
    with checks.collect():
        inputs = parse_inputs(_mapping(data, "inputs"))
    for key in _mapping(data, "trainer"):
        if key not in trainer_arguments():
            hint = did_you_mean(key, trainer_arguments())
            checks.add(f"trainer.{key}", "is not an argument of Lightning's Trainer.", hint)
    entries = ordered(_mapping(data, "stages"), list(_mapping(document.data, "stages")), checks)
    with importing_from(document.folder, Path.cwd()):
        needed = {"model": None if handed_in else data.get("model"), "data": data.get("data")}
        for name, entry in entries.items():
            with checks.collect():
                if imports:
                    steps.append(parse_step(name, entry))
                else:
                    check_step(name, entry)
                needed[f"stages.{name}"] = entry
        for key, target in targets_in(needed):
            with checks.collect():
                (locate if imports else check_package)(target, key)
                if not imports and is_users(target):
                    break  # its import may put the next ones on the path
        if not handed_in:
            check_training(data, checks, imports)
    checks.found += blanks_in(document, steps)
    problems.found += [m for m in checks.found if m.key not in unresolved]
    if problems.found or settings is None:
        mistakes = (redacted(each, resolved.environment) for each in dict.fromkeys(problems.found))
        raise RecipeError(*map(document.located, mistakes))

    for form in (data, stored):
        composed = _mapping(form, "stages")
        form["stages"] = {name: _unplaced(composed.get(name)) for name in entries}
    keep_links(stored, written, steps)
    return Recipe(settings, steps, inputs, data, stored, resolved.environment, document, written)


def with_seed(recipe: Recipe, seed: int) -> Recipe:
    """The recipe with `seed`, unless it has one of its own."""
    return with_key(recipe, "seed", seed, seed) if recipe.settings.seed is None else recipe


def with_key(recipe: Recipe, key: str, written: Any, checked: Any) -> Recipe:
    """The recipe with another value for a top-level key, as it is written and as it is checked."""
    return replace(
        recipe,
        settings=recipe.settings.model_copy(update={key: checked}),
        data={**recipe.data, key: written},
        stored={**recipe.stored, key: written},
    )


def _mapping(data: dict[str, Any], key: str) -> dict[str, Any]:
    value = data.get(key)
    return {str(name): item for name, item in value.items()} if isinstance(value, dict) else {}


def _unplaced(entry: Any) -> Any:
    if isinstance(entry, dict):
        return {k: v for k, v in entry.items() if k not in PLACEMENT}
    return {} if entry in (None, "None") else entry
