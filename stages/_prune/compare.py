"""Trying a cut on the model itself, and taking it back."""

from typing import Any

import torch
from torch import nn

from trainprep.core import Batch, map_tensors, trace
from trainprep.core._cut.arguments import positional_names
from trainprep.core._cut.spec import Cut
from trainprep.core._cut.surgery import make_cut
from trainprep.core._trace.compare import difference
from trainprep.stages._prune.calls import Reseeder
from trainprep.stages._prune.recording import Recording
from trainprep.stages._prune.scratch import graph_only, scratch


def disagreement(
    model: nn.Module, batch: Batch, cut: Cut, needed: list[str], seen: Recording
) -> str | None:
    """How the cut model differs from the recorded original, given only the `needed` inputs."""
    with scratch(model, batch, seen.training) as copy:
        args, kwargs = _arguments(model, copy, cut, needed, seen)
        make_cut(model, cut)
        try:
            with graph_only(seen.graph_only), trace(model, Reseeder(seen.seed)):
                output = model(*args, **kwargs)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if not cut["fetches"]:
        found = difference(output, seen.fetched[None])
        return found and f"its output {found}"
    for spec in cut["fetches"]:
        if (key := (spec["path"], spec["call"])) in seen.fetched:
            got = output if cut["single"] else output.get(spec["name"])
            if found := difference(got, seen.fetched[key]):
                return f"{spec['name']!r} {found}"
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
