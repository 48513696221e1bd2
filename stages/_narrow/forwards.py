"""Forwards that can be compared with each other, and that leave the model as it was."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import BatchNormBase, is_mutable, is_plain_operator
from trainprep.core import (
    Batch,
    FunctionCall,
    Listener,
    Tree,
    map_tensors,
    probe,
    tensors_in,
    trace,
)
from trainprep.core._layers.code import reads_of
from trainprep.core._trace.fake import fake_forward
from trainprep.stages._narrow.follower import Follower
from trainprep.stages._narrow.labels import Orders, picked
from trainprep.stages._narrow.step import operator_name

_HALVES = (torch.float16, torch.bfloat16)
_DRAWS = dict.fromkeys(("uniform", "rand", "rand_like", "normal", "randn", "randn_like"), 0.5)
_DRAWS["bernoulli"] = 1


class _Steady(Listener):
    """Makes noise constant, since a narrower tensor would draw other numbers."""

    def enter_operator(self, call: FunctionCall) -> None:
        if call.name.startswith("native_dropout"):
            call.args = (call.args[0], 0.0, False)

    def leave_operator(self, call: FunctionCall) -> None:
        if (value := _DRAWS.get(operator_name(call))) is not None:
            call.output.fill_(value)


class _Widened(Listener):
    """Computes in float32, a weight at a time. A copy of them all would take twice their memory."""

    def enter_operator(self, call: FunctionCall) -> None:
        if getattr(call.function, "is_view", False) or not is_plain_operator(call.function):
            return
        written = int(is_mutable(call.function))
        call.args = (*call.args[:written], *map_tensors(_wide, call.args[written:]))
        call.kwargs = {
            k: v if k == "out" else map_tensors(_wide, v) for k, v in call.kwargs.items()
        }
        if call.kwargs.get("dtype") in _HALVES:
            call.kwargs["dtype"] = torch.float32


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


class Forwards:
    def __init__(self, model: nn.Module, tree: Tree, batch: Batch, dry: bool) -> None:
        self.model, self.batch, self.dry = model, batch, dry
        self.is_half = any(node.value.dtype in _HALVES for node in tree.parameters)
        #: Whether half weights are converted all at once, for code that insists on one dtype.
        self.converts_all = False
        self._zeros = [] if dry else [n.path for n in tree.parameters if _is_zero(n.value)]
        #: Whether code other than that of torch's layers asks for the mode.
        self.has_train_mode = any(
            "training" in reads_of(node.value).attributes
            for node in tree.modules
            if not type(node.value).__module__.startswith("torch.nn.")
        )

    def run(
        self,
        *listeners: Listener,
        training: bool = False,
        exact: bool = True,
        orders: Orders | None = None,
    ) -> list[Tensor]:
        """The results of the example batch, with the units of stacked experts in these `orders`.

        With `exact`, half precision gives way to float32, and weights that are all zero to others,
        so that no mistake can hide in rounding or behind a zero.
        """
        dtype = torch.float32 if exact and self.is_half and not self.dry else None
        if dtype is not None and not self.converts_all:
            listeners = (*listeners, _Widened())
        with (
            self.undone(training, dtype if self.converts_all else None) as tree,
            ExitStack() as stack,
        ):
            batch = self.batch.to(dtype=dtype)
            if self.dry:
                batch = batch.map(fake := stack.enter_context(fake_forward(self.model)))
                for follower in (each for each in listeners if isinstance(each, Follower)):
                    follower.know_stand_ins(fake)
            for path in self._zeros if exact else ():
                tree[path].value.data = torch.full_like(tree[path].value, 0.02)
            for axis, order in (orders or {}).items():
                axis.node.value.data = picked(axis.node.value.data, axis.axis, order)
            with torch.no_grad(), trace(self.model, _Steady(), *listeners):
                return results_in(batch.run(self.model))

    @contextmanager
    def undone(self, training: bool = False, dtype: torch.dtype | None = None) -> Iterator[Tree]:
        was_fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # it runs a whole block as one operator
        try:
            with probe(self.model, training=training, dtype=dtype, stay_lazy=True) as tree:
                for node in tree.modules:
                    if isinstance(node.value, BatchNormBase):
                        node.value.training = False  # a small batch's statistics blow up rounding
                yield tree
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)


def _is_zero(tensor: Tensor) -> bool:
    if type(tensor) is not nn.Parameter or tensor.layout != torch.strided or tensor.is_meta:
        return False
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    return not tensor[(0,) * tensor.ndim] and not tensor.any()


def results_in(output: Any) -> list[Tensor]:
    """The tensors that must keep their shapes. Hidden states beside logits may get narrower."""
    if isinstance(output, Mapping):
        inner: tuple[str, ...] = ("past_key_values", "attentions")
        if "logits" in output:
            inner += ("hidden_state", "hidden_states")
        output = [value for name, value in output.items() if not str(name).endswith(inner)]
    return tensors_in(output)
