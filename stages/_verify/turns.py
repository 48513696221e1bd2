"""The batches on which a sharded model is verified.

All ranks run the same ones, so they measure what one process would, and take the same further
passes. Where their own batches differ, a first look tells whose those are to be.
"""

import hashlib
import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainprep._protocol import Context
from trainprep.core._batch import Batch
from trainprep.core._errors import TrainprepError
from trainprep.core._lockstep import OutOfStep, gathered, one_pass
from trainprep.core._random import derive_seed, reseed
from trainprep.core._trace.probe import placement
from trainprep.core._trace.tracer import trace
from trainprep.core._walk import Tree
from trainprep.stages._verify.backward import Backward, loss_of
from trainprep.stages._verify.bounds import MatchedRules
from trainprep.stages._verify.calls import count_units
from trainprep.stages._verify.findings import Tier
from trainprep.stages._verify.flow import Flow
from trainprep.stages._verify.layers import Layers
from trainprep.stages._verify.options import VerifyOptions
from trainprep.stages._verify.statistics import dense
from trainprep.stages._verify.survey import Survey, probing
from trainprep.stages._verify.watch import Watch

_SOUND, _OUT_OF_BOUNDS, _NOT_FINITE, _RAISES = range(4)


class Shared(NamedTuple):
    batches: list[Batch]
    #: Whose they are. None if each rank keeps its own.
    rank: int | None = None
    #: Where the ranks' own batches took them to different collectives.
    parting: OutOfStep | None = None


def shared_batches(
    tree: Tree, context: Context, rules: MatchedRules, options: VerifyOptions, key: str
) -> Shared:
    """Those of the first rank that fares worst."""
    with probing(tree, context):
        own = list(context.batches(tree.root.value, options.batches, key))
    digests = gathered([_digest(batch) for batch in own])
    count = min(map(len, digests))
    if any(None in each for each in digests) or all(each == digests[0] for each in digests):
        return Shared(own[:count])
    worst, parting = _SOUND, None
    for at in range(count):
        try:
            worst = max(worst, _look(tree, context, rules, own[at], at, options.backward))
        except OutOfStep as error:
            parting = parting or error
    verdicts = gathered(worst)
    source = verdicts.index(max(verdicts))
    sent = [[batch.to(torch.device("cpu")) for batch in own] if dist.get_rank() == source else []]
    dist.broadcast_object_list(sent, source)
    return Shared([batch.to(placement(tree.root.value)[0]) for batch in sent[0]], source, parting)


class _Digest(pickle.Pickler):
    """Hashes what would be sent. A tensor counts by its values, as its pickle holds an address."""

    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        super().__init__(SimpleNamespace(write=self.hash.update))

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, Tensor):
            return None
        if (values := dense(value)) is not None:
            self.hash.update(repr(values.shape).encode() + values.float().cpu().numpy().tobytes())
        return "tensor"


def _digest(batch: Batch) -> bytes | None:
    """None if the batch cannot be sent."""
    digest = _Digest()
    try:
        digest.dump((batch.args, batch.kwargs, batch.target))
    except Exception:  # an object may refuse in any way
        return None
    return digest.hash.digest()


@contextmanager
def _cut_short() -> Iterator[None]:
    try:
        yield
    except OutOfStep:
        raise
    except TrainprepError:
        pass


def _look(
    tree: Tree, context: Context, rules: MatchedRules, batch: Batch, at: int, with_loss: bool
) -> int:
    """How one forward of this rank's own batch goes. Another rank's error cuts it short."""
    verdict, model = _SOUND, tree.root.value
    with probing(tree, context), torch.no_grad(), _cut_short():
        layers = Layers(tree)
        watch, backward = Watch(layers, flow := Flow(layers), None), Backward()
        reseed(derive_seed(context.seed, "verify", at))
        with one_pass(), context.autocast(), trace(model, flow, watch):
            try:
                output = batch.to().run(model)
            except TrainprepError:
                verdict = _RAISES
                raise
        loss = loss_of(backward, output, batch, context) if with_loss and not at else None
        watch.finish()
        count_units(watch.calls)
        survey = Survey(tree, layers, {}, flow, watch.calls, batches=1)
        if watch.first_invalid or not math.isfinite(0 if loss is None else float(loss.mean())):
            verdict = _NOT_FINITE
        elif backward.loss_failure or any(f.tier <= Tier.ERROR for f in rules.check(survey)):
            verdict = _OUT_OF_BOUNDS
    return verdict
