"""transformers' configs, and the models that they construct. It imports no transformers."""

import copy
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainprep._compat.transformers import float32_patterns
from trainprep.core._batch import Batch
from trainprep.core._random import isolated_rng
from trainprep.core._trace.probe import placement
from trainprep.core._walk import Node, Tree


def is_config(value: Any) -> bool:
    """Whether this is a transformers config."""
    return hasattr(value, "to_dict") and hasattr(value, "model_type")


def configs_in(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config and those inside it, each with the dotted way to it, such as `text_config.`."""
    yield prefix, config
    for name, value in vars(config).items():
        if is_config(value):
            yield from configs_in(value, f"{prefix}{name}.")


def is_pretrained(module: nn.Module) -> bool:
    """Whether transformers saves this module as a config and weights."""
    return is_config(vars(module).get("config")) and hasattr(type(module), "from_pretrained")


def pretrained_parts(tree: Tree) -> list[Node]:
    """The outermost of transformers' models in a tree."""
    parts = {node: None for node in tree.modules if is_pretrained(node.value)}
    return [node for node in parts if parts.keys().isdisjoint(node.ancestors())]


def kept_in_float32(tree: Tree, dtype: torch.dtype) -> set[Node]:
    """The tensors that transformers would not load in this half type."""
    kept: set[Node] = set()
    for part in filter(lambda node: is_pretrained(node.value), tree.modules):
        if patterns := float32_patterns(part.value, str(dtype)):
            named = re.compile("|".join(patterns).replace("*", ".*"))
            inside = (node for node in tree.tensors if part in node.ancestors())
            kept.update(node for node in inside if named.search(node.path[len(part.path) :]))
    return kept


def dummy_batch(model: Any) -> Batch | None:
    """The few tokens that a text model of transformers brings along."""
    if not is_pretrained(model) or getattr(model, "main_input_name", None) != "input_ids":
        return None
    return Batch(kwargs=dict(model.dummy_inputs)).to(*placement(model))


def constructed(cls: type, config: Any, *, buffers: bool = False) -> nn.Module:
    """`cls(config)` on the meta device. With `buffers`, only its parameters are there."""
    config = copy.deepcopy(config)  # constructors write to it
    place = _parameters_on_meta() if buffers else torch.device("meta")
    with isolated_rng(0), warnings.catch_warnings(), place:
        warnings.simplefilter("ignore")
        model: nn.Module = cls(config)
    return model


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()

    def move(module: nn.Module, name: str, parameter: Any) -> Any:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def transformer_in(model: nn.Module) -> Any:
    """The outermost model of transformers in `model`, or None."""
    layers = (node.value for node in Tree(model, tensors=False).modules)
    found = (each for each in layers if hasattr(type(each), "resize_token_embeddings"))
    return next(found, None)


def first_line(error: BaseException) -> str:
    """A library's error in one line. A failed validation has its reason as its cause."""
    error = error.__cause__ or error
    return " ".join(f"{type(error).__name__}: {error}".split())[:200].rstrip(".")
