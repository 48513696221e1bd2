"""The width of a classifier's head, and the override that changes it."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Context
from trainprep._recipe import Recipe
from trainprep._recipe.targets import locate
from trainprep.core._errors import TrainprepError
from trainprep.core._trace.fake import fake_forward
from trainprep.core._trace.probe import probe
from trainprep.core._walk import Tree
from trainprep.tasks import Task

_WIDTHS = ("num_classes", "num_labels", "n_classes", "out_features", "classes", "outputs")


def width_of(model: nn.Module, context: Context, output: Any, has_classes: bool) -> int | None:
    """How many scores the model gives for each label, or else row. None if that does not show."""
    with suppress(TrainprepError), ExitStack() as stack, torch.no_grad():
        if context.awaits_shards:
            batch = next(context.batches(model, 1, "data"))
            batch = batch.map(stack.enter_context(fake_forward(model)))
            model.eval()
        else:
            stack.enter_context(probe(model, training=False))
            batch = next(context.batches(model, 1, "data"))
        inputs = {name: value for name, value in batch.kwargs.items() if name != "labels"}
        scores = Task(output).prediction(replace(batch, kwargs=inputs).run(model))
        shape = batch.target.shape if isinstance(batch.target, torch.Tensor) else None
        if shape and scores.shape[:-1] == (shape if has_classes else shape[:1]):
            return scores.shape[-1]
    return None  # verify, or the first step, says why the forward fails


def mend(recipe: Recipe, model: nn.Module, width: int, wanted: int, handed_in: bool) -> str:
    """A sentence that ends in the overrides for a head of `wanted` outputs."""
    found = [*_keys_of(recipe.data["stages"], "stages", width)][-1:]
    config = {} if handed_in else recipe.data["model"]
    words = [f"{key}={wanted}" for key in found] or _constructor(config, width, wanted)
    words = words or _replacement(recipe, model, width, wanted)
    return f"Write: {' '.join(words)}" if words else f"Give its last layer {wanted} outputs."


def _keys_of(config: Any, key: str, width: int) -> Iterator[str]:
    """The keys that look like a head's width, and have its value."""
    for name, value in config.items() if isinstance(config, dict) else ():
        if name in _WIDTHS and value == width:
            yield f"{key}.{name}"
        yield from _keys_of(value, f"{key}.{name}", width)


def _constructor(config: dict[str, Any], width: int, wanted: int) -> list[str]:
    def setting(name: str, value: object = wanted, at: str = "") -> str:
        exists = name in (config[at] if at else config)
        return f"{'' if exists else '+'}model.{f'{at}.' if at else ''}{name}={value}"

    target = str(config.get("_target_", ""))
    library = target.partition(".")[0]
    if not target or (library == "torchvision" and config.get("weights")):
        return []  # torchvision's weights come with their head
    if library == "transformers" and "Classification" not in target:
        return []
    if library == "transformers" and target.endswith(".from_pretrained"):
        resized = config.get("ignore_mismatched_sizes")
        return [
            setting("num_labels"),
            *([] if resized else [setting("ignore_mismatched_sizes", "true")]),
        ]
    if found := [*_keys_of(config, "model", width)]:
        return [f"{found[0]}={wanted}"]
    if library == "transformers" and isinstance(config.get("config"), dict):
        return [setting("num_labels", at="config")]
    if library in ("timm", "torchvision"):
        return [setting("num_classes")]
    with suppress(ValueError):
        parameters = inspect.signature(locate(target, "model")).parameters
        return [setting(n) for n, p in parameters.items() if n in _WIDTHS and p.default == width][
            :1
        ]
    return []


def _replacement(recipe: Recipe, model: nn.Module, width: int, wanted: int) -> list[str]:
    layers = Tree(model, tensors=False).modules
    heads = [n for n in layers if isinstance(n.value, nn.Linear) and n.value.out_features == width]
    if not heads or not heads[-1].path:
        return []
    new = (
        f"_target_:torch.nn.Linear,in_features:{heads[-1].value.in_features},out_features:{wanted}"
    )
    earlier = [step.name for step in recipe.steps if step.effect != "check"][-1]
    stage = f"kind:replace,after:{earlier},rules:{{head:{{path:{heads[-1].path},with:{{{new}}}}}}}"
    return [f"'+stages.new_head={{{stage}}}'"]
