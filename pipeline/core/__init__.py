"""The traversal core that every stage works through. Importing it needs only torch."""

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
