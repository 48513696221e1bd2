"""The conditions under which a model is recorded and compared. They leave no trace."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from trainprep._compat.torch import refused_saved_tensor_hooks
from trainprep.core import Batch, TrainprepError, Tree, probe
from trainprep.core._trace.fake import fake_forward
from trainprep.core._trace.lazy import lazy_layers


@contextmanager
def scratch(model: nn.Module, batch: Batch, training: bool, dry: bool = False) -> Iterator[Batch]:
    """Put `model` in a mode, and yield a copy of `batch` for it. Afterwards all is undone."""
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        # In eval mode torch's attention layers may run one fused kernel, and call no module.
        attention = torch.backends.mha
        undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the model will give them itself, when it is really run
        if dry:
            batch = batch.map(undo.enter_context(fake_forward(model)))
            tree = Tree(model)
            model.train(training)
        else:
            tree = undo.enter_context(probe(model, training=training, stay_lazy=True))
        if lazy_layers(tree):
            with torch.no_grad():
                batch.to().run(model)
        undo.enter_context(torch.enable_grad())
        yield batch.to()


class SavedTensorNeeded(TrainprepError, RuntimeError):
    """The forward differentiates something itself, and must be run with its saved tensors."""


def _unpack(_: None) -> Tensor:
    raise SavedTensorNeeded("saved tensor hooks have discarded this tensor")


def graph_only(enabled: bool) -> AbstractContextManager[object]:
    """Build the autograd graph, but keep none of the activations that a backward would need."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: None, _unpack)
    return hooks if enabled else nullcontext()


def wants_saved_tensors(error: BaseException) -> bool:
    """Whether `graph_only` caused this error. A batch's failure has the forward's as its cause."""
    return isinstance(error, SavedTensorNeeded) or refused_saved_tensor_hooks(error.__cause__)
