"""The traversal core that every stage works through. It needs only torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainprep.core._batch import Batch
    from trainprep.core._errors import CheckFailed, RecipeError, TrainprepError
    from trainprep.core._families import families_of, in_family, register_family
    from trainprep.core._layers.ranges import output_range
    from trainprep.core._select import Selector, Site, select, select_layers, select_tensors
    from trainprep.core._trace.probe import probe
    from trainprep.core._trace.tracer import FunctionCall, Listener, ModuleCall, trace
    from trainprep.core._values import map_tensors, tensors_in
    from trainprep.core._walk import Node, Tree, apply, parent_of, path_of, walk

__all__ = [
    "Batch",
    "CheckFailed",
    "FunctionCall",
    "Listener",
    "ModuleCall",
    "Node",
    "RecipeError",
    "Selector",
    "Site",
    "TrainprepError",
    "Tree",
    "apply",
    "families_of",
    "in_family",
    "map_tensors",
    "output_range",
    "parent_of",
    "path_of",
    "probe",
    "register_family",
    "select",
    "select_layers",
    "select_tensors",
    "tensors_in",
    "trace",
    "walk",
]

# Names load on first use, so that a recipe's check can import the files that need no torch.
_HOMES = {
    "_batch": ("Batch",),
    "_errors": ("CheckFailed", "RecipeError", "TrainprepError"),
    "_families": ("families_of", "in_family", "register_family"),
    "_layers.ranges": ("output_range",),
    "_select": ("Selector", "Site", "select", "select_layers", "select_tensors"),
    "_trace.probe": ("probe",),
    "_trace.tracer": ("FunctionCall", "Listener", "ModuleCall", "trace"),
    "_values": ("map_tensors", "tensors_in"),
    "_walk": ("Node", "Tree", "apply", "parent_of", "path_of", "walk"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
