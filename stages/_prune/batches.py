"""Batches for the stages that follow a cut with feeds.

What produced the fed values is gone, so a batch that lacks them gets random ones, with the
statistics that the example's had.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from trainprep._protocol import Context
from trainprep.core import Batch
from trainprep.core._cut.arguments import Drawn, argument_name, fits
from trainprep.core._cut.spec import Cut, Feed
from trainprep.core._random import derive_seed
from trainprep.core._values import tensors_in


def feed_batches(context: Context, cut: Cut) -> None:
    """Make the context's batches ones that the cut model accepts."""
    if context.inputs is not None:
        context.inputs = partial(_fed, context.inputs, cut, context.seed)
    if context.data is not None:
        context.data = partial(_fed, context.data, cut, context.seed)


def _fed(source: Callable[[], Iterable[Batch]], cut: Cut, seed: int) -> Iterator[Batch]:
    for index, batch in enumerate(source()):
        drawn = {
            spec["name"]: Drawn(derive_seed(seed, spec["name"], index), **spec.get("like", {}))
            for spec in cut["feeds"]
        }
        if cut["call"] is None:
            feed = {**drawn, **batch.kwargs.get("feed", {})}
            yield replace(batch, kwargs={**batch.kwargs, "feed": feed})
        else:
            features = _cached(batch, cut["feeds"]) or _drawn(batch, cut, drawn)
            yield replace(batch, args=tuple(features), kwargs={})


def _cached(batch: Batch, feeds: list[Feed]) -> list[torch.Tensor] | None:
    """The features in a batch that holds them already."""
    given = {**batch.kwargs, **batch.kwargs.get("feed", {})}
    named = [given.get(s["name"], given.get(argument_name(s["name"]))) for s in feeds]
    tensors = tensors_in(named) or batch.tensors()
    fitting = (fits(t.shape, spec["sizes"]) for t, spec in zip(tensors, feeds, strict=True))
    return tensors if len(tensors) == len(feeds) and all(fitting) else None


def _drawn(batch: Batch, cut: Cut, drawn: dict[str, Drawn]) -> list[torch.Tensor]:
    inputs = {**dict(zip(cut["arguments"], batch.args, strict=False)), **batch.kwargs}

    def size(example: int, follows: list[str | int] | None) -> int:
        try:
            name, place, axis = follows  # type: ignore[misc]
            return int(tensors_in(inputs[name])[place].shape[axis])  # type: ignore[index]
        except (TypeError, LookupError):
            return example

    return [
        drawn[spec["name"]].draw(
            list(map(size, spec["shape"], spec["follows"])), getattr(torch, spec["dtype"]), "cpu"
        )
        for spec in cut["feeds"]
    ]
