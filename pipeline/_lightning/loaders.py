"""Calling a module's `train_dataloader` ahead of the Trainer, without the module noticing."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from trainprep._compat.lightning import intercept
from trainprep._run.peek import rewindable
from trainprep.core._random import isolated_rng, reseed
from trainprep.core._trace.snapshot import Snapshot

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_ABSENT = ...  # a marker that survives pickling


def early_loader(owner: Any, hook: str, seed: int) -> Any:
    """What the hook gives now. Its next call starts from the state that this one started from.

    A hook may count its calls, draw a split, or cache its loader. Counters are put back. A cache is
    kept, unless the call drew random numbers: training must draw those itself.
    """
    attributes = vars(owner)
    before = dict(attributes)
    generators = [value for value in before.values() if isinstance(value, _GENERATORS)]
    containers = [(v, len(v), Snapshot([v])) for v in before.values() if type(v) in (list, dict)]
    with isolated_rng(seed), Snapshot(generators):
        loader = getattr(owner, hook)()
        draws = _next_draws()
        reseed(seed)
        drew = bool(generators) or draws != _next_draws()
    changes = {
        name: (before.get(name, _ABSENT), value)
        for name, value in attributes.items()
        if value is not before.get(name, _ABSENT) and (drew or type(value) in (int, float))
    }
    grown = [snapshot for value, size, snapshot in containers if drew and len(value) != size]
    if changes or grown:
        intercept(owner, hook, partial(_call_afresh, owner, changes, grown))
    # What is read from a one-shot iterator must still reach training.
    for name in [name for name, value in attributes.items() if value is loader]:
        loader = attributes[name] = rewindable(loader)
    return loader


def _next_draws() -> tuple[float, ...]:
    return torch.rand(()).item(), random.random(), np.random.random()


def _call_afresh(
    owner: Any, changes: dict[str, tuple[Any, Any]], grown: list[Snapshot], hook: Callable[[], Any]
) -> Any:
    attributes = vars(owner)
    undone = {name: pair for name, pair in changes.items() if attributes.get(name) is pair[1]}
    for name, (old, _) in undone.items():
        attributes[name] = old
        if old is _ABSENT:
            del attributes[name]
    for snapshot in grown:
        snapshot.restore()
    loader = hook()
    # A call that a cache answered has not set them again.
    for name, (old, new) in undone.items():
        if attributes.get(name, _ABSENT) is old:
            attributes[name] = new
    return loader
