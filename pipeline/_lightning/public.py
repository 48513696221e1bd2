"""The callbacks for a user's own Trainer."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf
from torch import nn

from trainprep._lightning.hooks import StageCallback
from trainprep._lightning.session import Session
from trainprep._recipe import RecipeLike, load_recipe
from trainprep._run.lock import exclusive
from trainprep._run.manifest import Manifest
from trainprep.core._errors import RecipeError, problem
from trainprep.core._random import isolated_rng

if not TYPE_CHECKING and importlib.util.find_spec("lightning"):
    from lightning.pytorch import Callback as _Unified
else:

    class _Unified:
        """Stands in for the base class of the `lightning` package."""


class Callback(StageCallback, _Unified):
    """Runs a recipe's stages on the network of a LightningModule, before training starts.

    Args:
        recipe: a path, a dict or a DictConfig. Its `model` is not used.
        root: the path of the network inside the LightningModule. By default, the module itself.
        inputs: an example batch, in place of the loader's: a tensor, a tuple of positional
            arguments, or a dict of keyword arguments.
        overrides: as on the command line, such as `["stages.prune=null"]`.
        loss: `loss(output, target)`, for verify's backward probe.
    """

    def __init__(
        self,
        recipe: str | dict[str, Any] | DictConfig | os.PathLike,  # type: ignore[type-arg]
        root: str | None = None,
        inputs: Any = None,
        overrides: Sequence[str] = (),
        loss: Callable[..., Any] | None = None,
    ) -> None:
        if root is not None and not isinstance(root, str):
            text = f"should be the network's path, such as 'net', got a {type(root).__name__}."
            raise RecipeError(problem("root", text))
        if isinstance(recipe, (dict, DictConfig)) and (built := _built_module(recipe)) is not None:
            text = (
                f"holds a {type(built).__name__} that is constructed already, not its `_target_`."
            )
            hint = "Under Hydra, add `_recursive_: false` beside `_target_: trainprep.Callback`."
            raise RecipeError(problem("recipe", text, hint))
        with exclusive(), isolated_rng():  # importing a `_target_` may draw or seed
            loaded = load_recipe(recipe, overrides, handed_in=True)
        if loaded.settings.mode in ("plan", "inspect"):
            text = f"`{loaded.settings.mode}` is for the command, and callbacks change the model."
            raise RecipeError(problem("mode", text, "Leave `mode` out."))
        session = Session(loaded, root or "", inputs, loss)
        StageCallback.__init__(self, session, [step.name for step in loaded.steps])

    @property
    def manifest(self) -> Manifest | None:
        """The manifest of the last fit, or of an evaluation before any. None until then."""
        return self.session.manifest


def _built_module(recipe: dict[str, Any] | DictConfig) -> nn.Module | None:
    """A module among the recipe's values, as Hydra leaves where it instantiates recursively."""
    pending = [OmegaConf.to_container(recipe) if OmegaConf.is_config(recipe) else recipe]
    seen = set()
    while pending:
        if isinstance(value := pending.pop(), nn.Module):
            return value
        if isinstance(value, (dict, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
    return None


def callbacks(
    recipe: RecipeLike,
    root: str | None = None,
    inputs: Any = None,
    overrides: Sequence[str] = (),
    loss: Callable[..., Any] | None = None,
) -> list[Callback]:
    """One callback for each stage of the recipe. The arguments are those of `Callback`."""
    whole = Callback(recipe, root, inputs, overrides, loss)  # type: ignore[arg-type]
    parts = [Callback.__new__(Callback) for _ in whole.stages]
    for part, name in zip(parts, whole.stages, strict=True):
        StageCallback.__init__(part, whole.session, [name])
    return parts
