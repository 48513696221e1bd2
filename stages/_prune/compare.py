"""Trying a cut on the model itself, and taking it back."""

from typing import Any

import torch
from torch import Tensor, nn

from trainprep.core._batch import Batch
from trainprep.core._cut.arguments import positional_names
from trainprep.core._cut.spec import Cut
from trainprep.core._cut.surgery import make_cut
from trainprep.core._values import map_tensors, tensors_in
from trainprep.core._walk import Tree
from trainprep.stages._prune.recording import Recording
from trainprep.stages._prune.session import Repeatable, graph_only, session


def disagreement(
    model: nn.Module, batch: Batch, cut: Cut, needed: list[str], seen: Recording
) -> str | None:
    """How the cut model differs from the recorded original, given only the `needed` inputs."""
    with session(model, batch, seen.training) as copy:
        args, kwargs = _arguments(model, copy, cut, needed, seen)
        make_cut(model, cut)
        try:
            with (
                graph_only(seen.light),
                Repeatable(Tree(model, tensors=False), seen.seed).following(),
            ):
                output = model(*args, **kwargs)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if not cut["fetches"]:
        return difference("its output", output, seen.fetched[None])
    for spec in cut["fetches"]:
        if (key := (spec["path"], spec["call"])) in seen.fetched:
            got = output if cut["single"] else output.get(spec["name"])
            if found := difference(repr(spec["name"]), got, seen.fetched[key]):
                return found
    return None


def _arguments(
    model: nn.Module, batch: Batch, cut: Cut, needed: list[str], seen: Recording
) -> tuple[Any, dict[str, Any]]:
    feeds = {spec["name"]: seen.fed[spec["path"], spec["call"]] for spec in cut["feeds"]}
    if cut["call"] is not None:
        return list(feeds.values()), {}

    def given(name: str, value: Any) -> Any:
        keeps_values = name in needed or name == "feed"
        return value if keeps_values else map_tensors(lambda tensor: tensor.to("meta"), value)

    args = list(map(given, positional_names(model.forward, len(batch.args)), batch.args))
    kwargs = {name: given(name, value) for name, value in batch.kwargs.items()}
    if feeds:
        kwargs["feed"] = {**kwargs.get("feed", {}), **feeds}
    return args, kwargs


def difference(what: str, got: Any, expected: Any) -> str | None:
    ours, theirs = tensors_in(got), tensors_in(expected)
    if len(ours) != len(theirs):
        return f"{what} has {len(ours)} tensors, not {len(theirs)}"
    for one, other in zip(ours, theirs, strict=True):
        if one.shape != other.shape or one.dtype != other.dtype:
            return f"{what} is {one.dtype}{list(one.shape)}, not {other.dtype}{list(other.shape)}"
        if gap := _gap(one.detach(), other):
            return f"{what} is off by {gap:.3g} of its largest value"
    return None


def _gap(got: Tensor, expected: Tensor) -> float:
    """The largest error, relative to the largest value; 0 if rounding can explain it."""
    if got.layout != torch.strided:
        got, expected = got.to_dense(), expected.to_dense()
    if torch.equal(got, expected):
        return 0.0
    inexact = got.is_floating_point() or got.is_complex()
    # Kernels that add in no fixed order differ between runs. A fresh network's values may be tiny.
    allowed = min(torch.finfo(got.dtype).eps * 1024, 0.03) if inexact else 0.0
    wide = torch.promote_types(got.dtype, torch.float32)
    got, expected = got.to(wide), expected.to(wide)
    same = (got == expected) | (got.isnan() & expected.isnan())
    error = (got - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max()
    gap = float(error / expected.abs().nan_to_num(0, 0).max().clamp(min=1e-30))
    return gap if gap > allowed else 0.0
