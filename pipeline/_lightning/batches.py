"""Example batches from the loader that a Trainer was given."""

import functools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainprep._compat.lightning import overrides
from trainprep._compat.torch import tree_map_only
from trainprep._run import batches
from trainprep._run.peek import _restore, _snapshot, peek
from trainprep._run.runner import Run
from trainprep.core._batch import Batch
from trainprep.core._errors import RecipeError, TrainprepError
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._trace.probe import placement, probe

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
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
        self._device = placement(self._module)[0] or torch.device("cpu")

    @functools.cached_property
    def loader(self) -> Any:
        owner = self._source.instance
        if self._source.is_module():
            with isolated_rng(derive_seed(self._seed, "loader")), _kept_position(owner):
                loader = self._source.dataloader()
            # What is read from a one-shot iterator must still reach training.
            for name in [name for name, value in vars(owner).items() if value is loader]:
                loader = vars(owner)[name] = batches.rewindable(loader)
        else:
            loader = self._source.instance = batches.rewindable(owner)
        if not self._trainer.training and isinstance(loader, (list, tuple)):
            return loader[0] if isinstance(loader[0], torch.utils.data.DataLoader) else loader
        return loader

    def __call__(self) -> Iterator[Batch]:
        for raw in peek(self.loader):
            yield batches.split_batch(self._transferred(raw), self._layout)

    def _transferred(self, raw: Any) -> Any:
        """These hooks often normalise a batch, or augment it on the device."""
        owners = (self._module, self._trainer.datamodule)
        if not any(overrides(owner, hook) for owner in owners for hook in _TRANSFER_HOOKS):
            return raw
        raw = self._module._on_before_batch_transfer(tree_map_only(Tensor, Tensor.clone, raw))
        return self._module._apply_batch_transfer_handler(raw, self._device)


@contextmanager
def _kept_position(owner: Any) -> Iterator[None]:
    """`train_dataloader` may count its calls, or draw a split from its owner's generator."""
    own = {
        name: value for name, value in vars(owner).items() if name not in ("_trainer", "trainer")
    }
    counters = {name: value for name, value in own.items() if type(value) is int}
    undo = _snapshot([value for value in own.values() if isinstance(value, _GENERATORS)])
    try:
        yield
    finally:
        _restore(undo)
        vars(owner).update(counters)


def use_host_batches(trainer: Any, run: Run) -> None:
    """Fill in, from the module and from the loader of this call, what the recipe does not give."""
    context, module = run.context, trainer.lightning_module
    example = module.example_input_array
    if context.inputs is None and example is not None and run.model is trainer.lightning_module:
        context.inputs = lambda: [batches.handed_batch(example)]
    source = getattr(trainer, f"{trainer.state.fn.value}_loop")._data_source
    if context.data is not None or not source.is_defined():
        return
    host, inputs, network = HostBatches(trainer, source, run), context.inputs, run.model
    assert network is not None
    if trainer.world_size > 1 and trainer.training:
        _ = host.loader  # on every rank, as making it may hold a barrier
    if inputs is None:
        context.data = host
    else:
        chosen = functools.cache(lambda: host if _fits(network, host) else inputs)
        context.data = lambda: chosen()()


def _fits(network: nn.Module, batches: HostBatches) -> bool:
    """Whether the network takes the loader's batches as they are. A step may convert them first."""
    try:
        with probe(network), torch.no_grad():
            for batch in batches():
                batch.to(*placement(network)).run(network)
                return True
    except TrainprepError:
        pass
    return False


def explain(error: RecipeError, run: Run, root: str) -> None:
    """Add the remedies that a LightningModule has, where a batch did not fit its network."""
    text = str(error)
    if not root and 'missing the required "forward"' in text:
        hint = "Give the LightningModule a `forward`, and let its steps call that."
        if run.context.handed_in:
            hint = "Name the network inside the LightningModule: root='net'."
    elif not run.context.handed_in:
        return
    elif text.startswith(("data:", "data.")) and run.recipe.settings.data is None:
        hint = (
            "The batch is from the Trainer's loader. If your step converts it first, pass an "
            "example as `inputs=`; to pick its parts, set `batch.inputs` in the recipe."
        )
    else:
        return
    error.args = (*error.args[:-1], error.problems[-1].with_hints(hint))
