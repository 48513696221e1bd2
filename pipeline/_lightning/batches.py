"""Example batches from the loader that a Trainer was given."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trainprep._compat.lightning import loader_source, overrides, transferred
from trainprep._lightning.loaders import early_loader
from trainprep._run import batches
from trainprep._run.peek import peek, rewindable
from trainprep._run.runner import Run
from trainprep._run.shards import is_sharded
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError, TrainprepError
from trainprep.core._lockstep import one_pass
from trainprep.core._random import derive_seed
from trainprep.core._trace.probe import placement, probe
from trainprep.core._values import copied

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


class HostBatches:
    """A source of batches, as the module's step would get them. Reading it moves no loader."""

    def __init__(self, trainer: Any, source: Any, run: Run) -> None:
        self._trainer, self._source = trainer, source
        self._layout, self._seed = run.recipe.settings.batch, run.context.seed
        self._module = trainer.lightning_module

    @functools.cached_property
    def loader(self) -> Any:
        owner = self._source.instance
        if self._source.is_module():
            loader = early_loader(owner, self._source.name, derive_seed(self._seed, "loader"))
        else:
            loader = self._source.instance = rewindable(owner)
        if not self._trainer.training and isinstance(loader, (list, tuple)):
            return loader[0] if isinstance(loader[0], torch.utils.data.DataLoader) else loader
        return loader

    def __call__(self) -> Iterator[Batch]:
        for raw in peek(self.loader):
            batch = batches.split_batch(self._transferred(raw), self._layout)
            yield batches.sized(batch, self.loader)

    def _transferred(self, raw: Any) -> Any:
        """These hooks often normalise a batch, or augment it on the device."""
        owners = (self._module, self._trainer.datamodule)
        if not any(overrides(owner, hook) for owner in owners for hook in _TRANSFER_HOOKS):
            return raw
        return transferred(self._module, copied(raw), self._module.device)


def use_host_batches(trainer: Any, run: Run) -> None:
    """Fill in, from the module and from the loader of this call, what the recipe does not give."""
    context, module = run.context, trainer.lightning_module
    example = module.example_input_array
    if context.inputs is None and example is not None and run.model is trainer.lightning_module:
        context.inputs = lambda: [batches.handed_batch(example)]
    source = loader_source(trainer)
    if context.data is not None or not source.is_defined():
        return
    host, inputs, network = HostBatches(trainer, source, run), context.inputs, run.network
    if trainer.world_size > 1 and trainer.training:
        _ = host.loader  # on every rank, as making it may hold a barrier
    if inputs is None:
        context.data = host
    else:
        # Rank 0 may have tried alone. On shards, all must.
        chosen = functools.cache(lambda in_shards: host if _fits(network, host) else inputs)
        context.data = lambda: chosen(is_sharded(network))()


def _fits(network: nn.Module, batches: HostBatches) -> bool:
    """Whether the network takes the loader's batches as they are. A step may convert them first."""
    try:
        with one_pass(), probe(network), torch.no_grad():
            for batch in batches():
                batch.to(*placement(network)).run(network)
                return True
    except TrainprepError:
        pass
    return False


def explain(error: RecipeError, run: Run, root: str) -> None:
    """Add the remedies that a LightningModule has, where a batch did not fit its network."""
    if not root and error.has("no_forward"):
        hint = "Give the LightningModule a `forward`, and let its steps call that."
        if run.context.handed_in:
            hint = "Name the network inside the LightningModule: root='net'."
    elif not run.context.handed_in:
        return
    elif error.problems[0].key.partition(".")[0] == "data" and run.recipe.settings.data is None:
        hint = (
            "The batch is from the Trainer's loader. If your step converts it first, pass an "
            "example as `inputs=`; to pick its parts, set `batch.inputs` in the recipe."
        )
    else:
        return
    error.args = (*error.args[:-1], error.problems[-1].with_hints(hint))
