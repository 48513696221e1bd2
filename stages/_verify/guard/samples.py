"""What it takes to run a batch again: its arguments, the random state, and the model's buffers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._finite import current, registered
from trainprep.core._random import random_state
from trainprep.core._torch_file import Unreadable, read_torch_file
from trainprep.core._values import map_tensors, tensors_in
from trainprep.core._walk import Node

_FORMAT = "trainprep guard 1"


def copy_of(value: Any) -> Any:
    """A copy that a step may write to."""
    return map_tensors(
        lambda t: t.detach().clone().requires_grad_(t.requires_grad), value, whole=True
    )


class Buffers:
    """The values that a model's buffers have now."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        held = ((node, current(node)) for node in nodes)
        self._kept = [(node, t, t.detach().clone()) for node, t in held if not is_lazy(t)]

    def restore(self) -> None:
        for node, tensor, values in self._kept:
            # Through `data`, which a graph that is still to be used does not notice.
            if tensor.shape == values.shape:
                tensor.data.copy_(values)
            else:
                tensor.data = values.clone()
            if current(node) is not tensor:
                owner, name = node.links[0]
                setattr(owner.value, name, tensor)


@dataclass
class Sample:
    """One batch, as it was before the training step got it."""

    #: The step's arguments. None if it draws its batches itself, from an iterator.
    arguments: tuple[Any, ...] | None
    random: dict[str, Any]
    #: The losses that were not yet judged.
    losses: list[Tensor] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The number of values in the batch's largest tensor."""
        return max([1, *(each.numel() for each in tensors_in(self.arguments))])

    @classmethod
    def of(cls, arguments: tuple[Any, ...]) -> "Sample":
        draws = isinstance(arguments[0], Iterator)
        return cls(None if draws else copy_of(arguments), random_state())


def to_save(sample: Sample) -> dict[str, Any]:
    """A file's content, which opens without running code. A batch of objects gives its tensors."""
    assert sample.arguments is not None
    batch, *rest = map_tensors(lambda tensor: tensor.detach().cpu(), sample.arguments)
    numpy = sample.random["numpy"]
    if numpy is not None:
        inner = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in numpy["state"].items()}
        numpy = {**numpy, "state": inner}
    return {
        "format": _FORMAT,
        **({"batch": batch} if _is_plain(batch) else {"tensors": tensors_in(batch)}),
        "arguments": rest,
        "random": {**sample.random, "numpy": numpy},
    }


def weights_to_save(module: nn.Module) -> dict[str, Tensor]:
    held = (node for node in registered(module) if not is_lazy(node.value))
    return {node.path: node.value.detach().cpu().clone() for node in held}


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (Tensor, int, float, bool, str, type(None))


def read_saved(file: str, key: str) -> dict[str, Any]:
    try:
        saved = read_torch_file(Path(file))
    except Unreadable as error:
        raise RecipeError(problem(key, f"cannot read {file}.", str(error)[:300])) from error
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        hint = "Name the `batch` of a guard's finding, such as guard/step_12.pt."
        raise RecipeError(problem(key, f"{file} is no batch that a guard saved.", hint))
    if "weights" not in saved:
        hint = "`torch.load` gives its `batch`, to run on the weights of a checkpoint."
        raise RecipeError(problem(key, f"{file} has no weights, as they were in shards.", hint))
    return saved


def saved_sample(saved: dict[str, Any], live: tuple[Any, ...], key: str) -> Sample:
    """`live` are a step's arguments. They give the device, and a batch of objects its form."""
    present = tensors_in(live[0])
    device = next((each.device for each in present if not each.is_cpu), torch.device("cpu"))
    if "batch" in saved:
        batch = map_tensors(lambda tensor: tensor.to(device), saved["batch"])
    elif len(present) == len(saved["tensors"]):
        tensors = iter(saved["tensors"])
        batch = map_tensors(lambda tensor: next(tensors).to(tensor.device), live[0])
    else:
        text = f"its batch has {len(saved['tensors'])} tensors, and this run's have {len(present)}."
        raise RecipeError(problem(key, text, "Replay it with the recipe that saved it."))
    return Sample((batch, *saved["arguments"]), saved["random"])


def load_weights(saved: dict[str, Any], module: nn.Module, key: str) -> None:
    """Give the module the saved tensors. Call it inside `probe`."""
    weights, nodes = saved["weights"], registered(module)
    shapes = {path: tensor.shape for path, tensor in weights.items()}
    parameters = (node for node in nodes if node.kind == "parameter")
    if unfit := [node.path for node in parameters if shapes.get(node.path) != node.value.shape]:
        text = f"was saved from another model: it has nothing that fits {listing(unfit)}."
        raise RecipeError(problem(key, text, "Replay it with the recipe that saved it."))
    for node in nodes:
        if node.path in weights:
            node.value.data = weights[node.path].to(node.value.device, node.value.dtype, copy=True)
