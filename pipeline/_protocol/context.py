"""What a stage may know about the run."""

import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainprep._protocol.remedy import Remedy
from trainprep._protocol.variant import Variants
from trainprep.core._batch import Batch
from trainprep.core._construct.deferred import Deferred, no_values_yet
from trainprep.core._construct.holding import computing
from trainprep.core._errors import RecipeError, problem
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._trace.probe import placement
from trainprep.core._trace.reads import Read

Source = Callable[[], Iterable[Batch]]


class Instantiate(Protocol):
    def __call__(self, config: dict[str, Any], key: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call `config`'s `_target_`. A failure is a RecipeError that starts with `key`."""


def _silently(items: Iterable[Any], label: str, total: int | None = None) -> Iterable[Any]:
    return items


@dataclass
class Context:
    seed: int
    #: The resolved recipe, as plain data.
    recipe: dict[str, Any]
    instantiate: Instantiate
    #: Whether the caller constructed the model.
    handed_in: bool = False
    #: True in `mode=plan`: the model's tensors are fake, with shapes but no values.
    dry: bool = False
    #: The manifest's entries for the stages that have run.
    records: list[dict[str, Any]] = field(default_factory=list)
    #: Every path of the tensors that hold loaded weights.
    loaded: set[str] = field(default_factory=set)
    #: The paths of new tensors to which the running stage gives loaded values.
    carried: set[str] = field(default_factory=set, kw_only=True)
    #: The paths of old tensors whose values the running stage sums or interpolates into fewer.
    condensed: set[str] = field(default_factory=set, kw_only=True)
    #: The attributes that a train forward read, if the running stage tried its changes on one.
    read: Read | None = field(default=None, kw_only=True)
    #: The constructor's postponed fills, from build to the end of the init stages right after it.
    deferred: Deferred | None = None
    #: Whether the model is going to be sharded, or has been. The driver sets it before build.
    sharded: bool = field(default=False, kw_only=True)
    #: The caller's optimizer, which the runner keeps in step with the model.
    optimizer: torch.optim.Optimizer | None = None
    #: The Trainer's optimizers, for the checks that run just before training.
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list, kw_only=True)
    #: Example batches and real ones. A stage that changes the model's arguments replaces these.
    inputs: Source | None = None
    data: Source | None = None
    #: The task's loss, from the model's output and its batch; None from it means no loss.
    loss: Callable[[Any, Batch], Tensor | None] | None = None
    #: Where training will run, the weights' dtype there, and its autocast. None means as it is.
    device: torch.device | None = None
    dtype: torch.dtype | None = None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    #: Whether the Trainer has moved and cast the model already.
    placed: bool = field(default=False, kw_only=True)
    #: Calls a trial. If that returns the forward's RecipeError, again on the Trainer's device.
    try_forward: Callable[[Callable[[], Any]], Any] = field(default=operator.call, kw_only=True)
    #: Whether a Trainer is going to train the model after the stages.
    trains: bool = field(default=False, kw_only=True)
    #: Where the running check puts remedies for the runner to try. None if it is not asked for any.
    remedies: list[Remedy] | None = field(default=None, kw_only=True)
    #: Builds the model that the running stage would get in a run with further overrides.
    variant: Variants | None = field(default=None, kw_only=True)
    #: The model's tokenizer or image processor from transformers, once build has loaded one.
    processor: Any = field(default=None, kw_only=True)
    #: The ids of the tokens that `processor.add_tokens` added to the vocabulary.
    added_tokens: list[int] = field(default_factory=list, kw_only=True)
    #: Wraps a long loop, `(items, label, total)`, to show progress on a terminal.
    progress: Callable[..., Iterable[Any]] = _silently

    @property
    def has_batches(self) -> bool:
        return self.inputs is not None or self.data is not None

    @property
    def awaits_shards(self) -> bool:
        """Whether the weights get their values only once the model is sharded."""
        return self.deferred is not None and self.deferred.held

    @property
    def weightless(self) -> bool:
        """Whether the weights have no values to read, so that a forward takes fake tensors."""
        return self.dry or self.awaits_shards

    def example(self, model: nn.Module, key: str) -> Batch:
        """One batch for tracing, placed like `model`: from `inputs`, or else from `data`."""
        with closing(self._draw(self.inputs or self.data, 1, key)) as batches:
            return next(batches).to(*placement(model))

    def batches(self, model: nn.Module, count: int, key: str) -> Iterator[Batch]:
        """Up to `count` batches for measuring, placed like `model`: `data`, or else `inputs`."""
        device, dtype = placement(model)
        if self.placed:  # its first layer may be one that keeps a dtype of its own
            dtype = self.dtype or dtype
        drawn = self._draw(self.data or self.inputs, count, key)
        return (batch.to(device, dtype) for batch in drawn)

    def _draw(self, source: Source | None, count: int, key: str) -> Generator[Batch, None, None]:
        if source is None:
            hint = "Add `inputs`, such as `inputs: {x: {shape: [8, 3, 64, 64]}}`, or `data`."
            raise RecipeError(problem(key, "needs an example batch.", hint))
        with isolated_rng(derive_seed(self.seed, "batches")):
            batches = iter(source())
        for index in range(count):
            with isolated_rng(derive_seed(self.seed, "batch", index)):
                batch = next(batches, None)
            if batch is None and index == 0:
                raise RecipeError(problem("data", f"gave no batch, and {key} needs one."))
            if batch is None:
                return
            yield batch

    def settle(self) -> None:
        """Give every tensor its values. Call it before reading any while `deferred` is set."""
        if self.deferred is not None and self.deferred.held:
            self.deferred.refuse()
        deferred, self.deferred = self.deferred, None
        if deferred is not None:
            deferred.flush()

    def require_values(self, key: str, reason: str) -> None:
        """Raise RecipeError if the weights get no values before sharding; also in `mode=plan`."""
        if self.awaits_shards or (self.sharded and self.dry):
            raise no_values_yet(key, reason)

    def computing(self) -> AbstractContextManager[None]:
        """For a block that makes layers or computes with single weights, which may await shards."""
        deferred = self.deferred
        return computing(deferred) if deferred is not None and deferred.held else nullcontext()
