"""Parameters that nothing gave values, and those that training will not change."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainprep._protocol import Context
from trainprep.core._construct.blank import is_blank
from trainprep.core._construct.provenance import has_loaders_mark, loaded_layers
from trainprep.core._construct.watcher import storage_of
from trainprep.core._errors import counted, listing, number
from trainprep.core._shards import is_dtensor
from trainprep.core._walk import Node
from trainprep.stages._verify.findings import Fault, Tier, holder
from trainprep.stages._verify.shards import values_at
from trainprep.stages._verify.statistics import numbers, to_cpu
from trainprep.stages._verify.survey import Survey

MOSTLY_LOST = 0.5
# These step by about the learning rate, whatever the size of the gradient.
_ADAPTIVE = frozenset({"Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SparseAdam"})
_RATES = ("lr", "momentum")
_HEAD, _SAMPLE = 64, 1024
_TINY, _WILD = torch.finfo(torch.float32).tiny, 1e6


def check(survey: Survey, context: Context) -> Iterator[Fault]:
    plain = [n for n in survey.weights if n.kind == "parameter" and _is_dense(n.value)]
    excerpts = _Excerpts(plain)
    plain.sort(key=survey.depth_order)
    new = [n for n in plain if n.path not in context.loaded and not has_loaders_mark(n.value)]
    blank = _blank(plain, new if context.handed_in else [], excerpts)
    for node in blank:
        yield _uninitialised(survey, node)
    drawn = _known_to_be_new(survey, new, context, has_loaded=len(new) < len(plain))
    yield from _frozen_random(survey, [node for node in drawn if node not in blank], excerpts)
    yield from _lost_updates(survey, [n for n in plain if n.value.requires_grad], context, excerpts)


def _is_dense(tensor: Tensor) -> bool:
    return is_dtensor(tensor) or storage_of(tensor) is not None


class _Excerpts:
    """A few values of each parameter. Those of all shards are fetched at once."""

    def __init__(self, nodes: list[Node]) -> None:
        places = {}
        for node in (node for node in nodes if is_dtensor(node.value)):
            size = node.value.numel()
            ends = sorted({*range(min(size, _HEAD)), size - 1})
            places[node, "ends"] = node.value, torch.tensor(ends, device="cpu")
            places[node, "sample"] = node.value, torch.arange(0, size, _step(size), device="cpu")
        self._fetched = dict(zip(places, values_at(list(places.values())), strict=True))

    def ends(self, node: Node) -> Tensor:
        """A tensor that starts with the parameter's first values, and ends with its last."""
        return self._fetched.get((node, "ends"), node.value.detach())

    def sample(self, node: Node) -> Tensor:
        if is_dtensor(node.value):
            return self._fetched[node, "sample"]
        flat: Tensor = node.value.detach().reshape(-1)
        return flat[:: _step(len(flat))]


def _step(size: int) -> int:
    return size // _SAMPLE | 1


def _fault(survey: Survey, check: str, nodes: list[Node], text: str, cause: str) -> Fault:
    first, more = nodes[0], {"tensor": nodes[0].path, "paths": [node.path for node in nodes]}
    place = survey.place(first) - 0.75
    return Fault(check, Tier.CAUSE, holder(first), place, text, cause, weights=first, more=more)


def _blank(nodes: list[Node], unseen: list[Node], excerpts: _Excerpts) -> list[Node]:
    """Those with the mark of `torch.empty`. The `unseen` were made where nothing marks them."""
    marked = numbers([is_blank(excerpts.ends(node)) for node in nodes])
    heads = to_cpu([excerpts.ends(node).reshape(-1)[:_HEAD].float() for node in unseen])
    stale = {node for node, head in zip(unseen, heads, strict=True) if _is_stale(head.tolist())}
    return [node for node, mark in zip(nodes, marked, strict=True) if mark or node in stale]


def _is_stale(values: list[float]) -> bool:
    """Read as floats, freed memory has pointers and counts: denormals, among zeros or wild values.

    Decayed weights may be denormal too, but have no such neighbours.
    """
    if not any(0 < size < _TINY for size in map(abs, values)):
        return False
    return not all(abs(value) < _WILD for value in values) or values.count(0) >= len(values) / 4


def _uninitialised(survey: Survey, node: Node) -> Fault:
    text = f"nothing wrote the parameter {node.path}: it holds whatever its memory held before"
    cause = (
        "a `torch.empty` that the constructor does not fill. Fill it there, or with an init rule"
    )
    fault, seen = _fault(survey, "uninitialised", [node], text, cause), survey.weights[node]
    if seen.non_finite or seen.rms > _WILD:
        fault.tier, fault.place = Tier.NON_FINITE, -1
    return fault


def _known_to_be_new(
    survey: Survey, unloaded: list[Node], context: Context, has_loaded: bool
) -> list[Node]:
    """A handed-in model may be pretrained without a sign of it. A `head` on it is new for sure."""
    if not has_loaded:
        heads = [r for r in context.records if r["kind"] == "head" and context.handed_in]
        paths = {change["path"] for record in heads for change in record["changes"]}
        return [n for n in unloaded if any(above.path in paths for above in n.ancestors())]
    # A copy of a layer loses its tensors' marks, and so does a resized vocabulary's last layer.
    kept = []
    for node in survey.tree.modules if context.handed_in else ():
        if layers := loaded_layers(node.value):
            kept += [*layers, node.value.get_output_embeddings()]
    ids = set(map(id, kept))
    return [node for node in unloaded if id(node.parent) not in ids]


def _frozen_random(survey: Survey, new: list[Node], excerpts: _Excerpts) -> Iterator[Fault]:
    frozen = [node for node in new if not node.value.requires_grad and node.value.ndim > 1]
    used = filter(survey.use_of, frozen)
    if nodes := [node for node in used if _looks_drawn(survey, node, excerpts.sample(node))]:
        text = f"{counted(len(nodes), 'frozen weight')} will stay random: "
        text += listing((node.path for node in nodes), 3)
        cause = "a new layer that was frozen with the loaded ones. Exclude it from the freeze or "
        cause += "load it; if it does hold trained values, name it in `build.loaded`"
        yield _fault(survey, "frozen_random", nodes, text, cause)


def _looks_drawn(survey: Survey, node: Node, sample: Tensor) -> bool:
    """A fixed filter has few values, and a table of sines has the size of a sine."""
    values, seen = sample.float().cpu(), survey.weights[node]
    is_sines = abs(seen.rms - math.sqrt(0.5)) < 0.05 and float(values.abs().max()) <= 1
    return not is_sines and len(values.unique()) > min(len(values) * 0.75, 100)


def _lost_updates(
    survey: Survey, nodes: list[Node], context: Context, excerpts: _Excerpts
) -> Iterator[Fault]:
    steps, lost = _steps(survey, nodes, context), {}
    dtypes = {n: (None if context.placed else context.dtype) or n.value.dtype for n in steps}
    for node, step in steps.items():
        if 0 < step < 4 * torch.finfo(dtypes[node]).eps * survey.weights[node].rms:
            sizes = excerpts.sample(node).to(dtypes[node]).abs().cpu()
            stays = (sizes.double() + step).to(sizes.dtype) == sizes
            lost[node] = float(stays.float().mean()) * node.value.numel()
    share = sum(lost.values()) / max(sum(node.value.numel() for node in steps), 1)
    if share > MOSTLY_LOST:
        nodes = sorted(lost, key=lambda node: -lost[node])
        dtype = str(dtypes[nodes[0]]).removeprefix("torch.")
        text = f"{share:.0%} of the trainable values will not change: a step of "
        text += f"{number(steps[nodes[0]])} is lost in the rounding of {dtype}"
        cause = "a learning rate that is too low for the weights' precision. Raise it"
        if dtypes[nodes[0]].itemsize < 4:
            cause += ", or keep the weights in float32, as `trainer.precision=bf16-mixed` does"
        fault = _fault(survey, "lost_updates", nodes, text, cause)
        fault.value, fault.bound = share, MOSTLY_LOST
        yield fault


def _steps(survey: Survey, nodes: list[Node], context: Context) -> dict[Node, float]:
    """How far one step moves a value, at the schedule's highest rate."""
    settings, steps = _settings(nodes, context), {}
    backward = survey.backward
    sizes = backward.sizes if backward and backward.kind != "surrogate" else {}
    for node in nodes:
        kind, group = settings.get(id(node.value), ("", {}))
        rate = max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))
        if rate and kind in _ADAPTIVE:
            steps[node] = rate
        elif rate and kind == "SGD" and (size := sizes.get(node)):
            speed = 1 / max(1 - float(group.get("momentum") or 0), 0.01)
            steps[node] = rate * speed * size / math.sqrt(node.value.numel())
    return steps


def _settings(nodes: list[Node], context: Context) -> dict[int, tuple[str, dict[str, Any]]]:
    """By a parameter's id, its optimizer's name and its group.

    Only torch's own are known: others may keep a copy in float32, or round at random.
    """
    found: dict[int, tuple[str, dict[str, Any]]] = {}
    for optimizer in filter(None, (context.optimizer, *context.optimizers)):
        cls = type(optimizer)
        name = cls.__name__ if cls.__module__.startswith("torch.optim.") else ""
        for group in optimizer.param_groups:
            found |= {id(parameter): (name, group) for parameter in group["params"]}
    keys = context.recipe.get("optimizer")
    if any(id(node.value) in found for node in nodes) or not isinstance(keys, dict):
        return found
    # Before there is an optimizer, the recipe tells the rate, unless its groups have their own.
    name = str(keys.get("_target_", "AdamW")).removeprefix("torch.optim.")
    if keys.get("groups") or not all(isinstance(keys.get(k, 0), (int, float)) for k in _RATES):
        return {}
    return {id(node.value): (name, keys) for node in nodes}
