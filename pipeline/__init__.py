"""Build, initialise, cut and verify a PyTorch model from one recipe."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainprep._lightning.checkpoints import replay
    from trainprep._lightning.public import Callback, callbacks
    from trainprep._prepare import Result, prepare
    from trainprep._protocol import Change, Context, Options, Plan, Rule, Rules, Stage, finding
    from trainprep._run.mup import mup_groups
    from trainprep._storage.loading import load
    from trainprep.core import (
        CheckFailed,
        Node,
        RecipeError,
        TrainprepError,
        Tree,
        apply,
        output_range,
        parent_of,
        path_of,
        register_family,
        select,
        walk,
    )
    from trainprep.stages._init import init_tensor

__version__ = "0.2.0"

__all__ = [
    "Callback",
    "Change",
    "CheckFailed",
    "Context",
    "Node",
    "Options",
    "Plan",
    "RecipeError",
    "Result",
    "Rule",
    "Rules",
    "Stage",
    "TrainprepError",
    "Tree",
    "apply",
    "callbacks",
    "finding",
    "init_tensor",
    "load",
    "mup_groups",
    "output_range",
    "parent_of",
    "path_of",
    "prepare",
    "register_family",
    "replay",
    "select",
    "walk",
]

# Names load on first use: `--help` needs no torch, and `prepare` no Lightning. The rest are core's.
_HOMES = {
    "_lightning.public": ("Callback", "callbacks"),
    "_lightning.checkpoints": ("replay",),
    "_prepare": ("Result", "prepare"),
    "_protocol": ("Change", "Context", "Options", "Plan", "Rule", "Rules", "Stage", "finding"),
    "_storage.loading": ("load",),
    "_run.mup": ("mup_groups",),
    "stages._init": ("init_tensor",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("core", "stages"):
            return importlib.import_module(f"trainprep.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'trainprep' has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names), "core")
        value = globals()[name] = getattr(importlib.import_module(f"trainprep.{home}"), name)
        return value


def __dir__() -> list[str]:
    return sorted(__all__)


# A host's Hydra app resolves `${trainprep.calc:...}` before it instantiates anything of ours.
if "omegaconf" in sys.modules:
    importlib.import_module("trainprep._resolvers").register()
