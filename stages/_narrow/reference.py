"""The masked original, and the comparison of a narrowed model with it.

Outputs alone would miss a mistake in a branch with a tiny gain. So the input of every weight and of
every softmax is compared too, on a sample, and the first that differs tells where the mistake is.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainprep.core import FunctionCall, Listener, ModuleCall, tensors_in
from trainprep.core._layers.products import PRODUCTS
from trainprep.core._trace.compare import difference
from trainprep.stages._narrow.follower import Follower
from trainprep.stages._narrow.labels import along, varying
from trainprep.stages._narrow.pointwise import REDUCTIONS, SHARES, statistic_dims
from trainprep.stages._narrow.products import is_attention, reading_of
from trainprep.stages._narrow.recurrent import cells_of, is_inside_rnn, row_of
from trainprep.stages._narrow.step import Step, is_dense, operator_name

_SAMPLE, _PRIME = 1024, 2_654_435_761
#: Scores beyond this are a mask's.
_MASKED = 1e4


class Sample(NamedTuple):
    #: Which operand it is of, counted from an operator's first factor.
    operand: int
    numel: int
    values: Tensor


class Differs(Exception):
    """The narrowed model has left the masked original."""


def differs(got: Any, expected: Any) -> str | None:
    """Sums in another order, through many layers, leave more than one rounding's error."""
    on_cpu = all(tensor.is_cpu for tensor in tensors_in(expected))
    return difference(got, expected, tolerance=5e-4 if on_cpu else 1e-2)


def _is_compared(name: str) -> bool:
    return name in PRODUCTS or name == "convolution" or name in SHARES or is_attention(name)


def _sample(call: FunctionCall, operand: int, tensor: Tensor) -> Sample:
    count, name = tensor.numel(), operator_name(call)
    places = torch.arange(min(count, _SAMPLE), device=tensor.device)
    values = tensor.take(places * _PRIME % max(count, 1))
    if name in SHARES:
        values = values.masked_fill(values.abs() >= _MASKED, 0)
    elif is_attention(name):
        values = values * (call.kwargs.get("scale") or call.args[0].shape[-1] ** -0.5)
    return Sample(operand, count, values)


class Masked(Listener):
    """No weight reads the channels that go, and norms take their statistics without them."""

    def __init__(self, follower: Follower, gone: Tensor) -> None:
        self._follower, self._gone = follower, gone
        self.samples: list[Sample | None] = []
        #: Whether the inputs of weights that lose columns could show a mistake, until one can.
        self.telling: list[bool] = []

    def enter_operator(self, call: FunctionCall) -> None:
        if (step := self._follower.step) is None:
            return
        if _is_compared(step.name):
            self._mask_and_sample(step)
        elif step.name in REDUCTIONS:
            call.args = (self._kept(step.args[0], self._statistic(step)), *step.args[1:])

    def _mask_and_sample(self, step: Step) -> None:
        reading = reading_of(step)
        at = 0 if reading is None else reading.position
        signal = step.args[at]
        if (reading is None and step.name in PRODUCTS) or not is_dense(signal):
            self.samples.append(None)
            return
        maps = step.maps(signal)
        if reading is not None and reading.columns is not None:
            columns = along(reading.columns, reading.dim, signal.ndim)
            maps = (*(labels for labels in maps if labels.shape[reading.dim] == 1), columns)
            if (gone := self._gone[columns]).any():
                if signal.numel() and not any(self.telling):
                    values = _sample(step.call, at, signal).values
                    self.telling.append(bool(values.nan_to_num(0, 0, 0).any()))
                masked = signal.masked_fill(gone.to(signal.device), 0)
                step.call.args = (*step.args[:at], masked, *step.args[at + 1 :])
        operand = at - PRODUCTS.get(step.name, 0)
        self.samples.append(_sample(step.call, operand, self._kept(signal, maps)))

    def _kept(self, tensor: Tensor, maps: Iterable[Tensor]) -> Tensor:
        """The values that the narrowed model has too. It is flat if they form no block."""
        masks = [gone for labels in maps if (gone := self._gone[labels]).any()]
        dims = [dim for gone in masks for dim in varying(gone)]
        if len(masks) == len(dims) == len(set(dims)):
            for gone, dim in zip(masks, dims, strict=True):
                tensor = tensor.index_select(dim, _indices(gone, tensor))
            return tensor
        gone = torch.stack(torch.broadcast_tensors(*masks)).any(0)
        return tensor.masked_select(~gone.to(tensor.device))

    def _statistic(self, step: Step) -> list[Tensor]:
        """The maps of the channels that go and that the operator takes a statistic over."""
        dims = statistic_dims(step)
        rows = (labels for labels in step.maps(step.args[0]) if len(varying(labels)) == 1)
        return [row for row in rows if varying(row)[0] in dims and self._gone[row].any()]

    def leave_operator(self, call: FunctionCall) -> None:
        step = self._follower.step
        if step is None or "norm" not in step.name or step.name in REDUCTIONS:
            return
        if rows := self._statistic(step):
            row = torch.stack(torch.broadcast_tensors(*rows))
            self._normalise_again(step, varying(rows[0])[0], self._gone[row].any(0))

    def _normalise_again(self, step: Step, dim: int, gone: Tensor) -> None:
        args = list(step.call.args)
        kept, ndim = _indices(gone, args[0]), args[0].ndim
        args[0] = args[0].index_select(dim, kept)
        if step.name == "native_group_norm":
            args[1:3] = [None if gain is None else gain[kept] for gain in args[1:3]]
            args[4] = len(kept)
        elif isinstance(args[1], (list, tuple)):  # the normalised shape, which the gains have too
            args[1] = args[0].shape[-len(args[1]) :]
            for at in (at for at in (2, 3) if at < len(args) and isinstance(args[at], Tensor)):
                args[at] = args[at].index_select(dim - ndim, kept)
        again = step.call.function(*args, **step.kwargs)[0]
        step.output.index_copy_(dim, kept, again)

    def enter_forward(self, call: ModuleCall) -> None:
        if isinstance(call.module, nn.RNNBase):
            for weight in (
                w for cell in cells_of(call.module) for w in cell.values() if w.ndim > 1
            ):
                gone = self._gone[row_of(self._follower.maps, weight, 1)]
                weight.data = weight.data.masked_fill(gone.to(weight.device), 0)  # a probe's data


def _indices(gone: Tensor, like: Tensor) -> Tensor:
    return (~gone.flatten()).nonzero()[:, 0].to(like.device)


class Comparison(Listener):
    """Ends a forward at the first value that differs. Without samples it only notes the place."""

    def __init__(self, samples: list[Sample | None] | None) -> None:
        self._samples = samples
        #: How many operators agreed.
        self.passed = 0
        #: The modules that ran since the last of them, the last operator, and its module.
        self.suspects: dict[nn.Module, None] = {}
        self.operator: str | None = None
        self.place = ""

    def enter_module(self, call: ModuleCall) -> None:
        self._reach(call)

    def leave_module(self, call: ModuleCall) -> None:
        if call.returned and call.parent is not None:
            self._reach(call.parent)

    def _reach(self, call: ModuleCall) -> None:
        self.suspects[call.module], self.place, self.operator = None, call.path, None

    def enter_operator(self, call: FunctionCall) -> None:
        name = self.operator = operator_name(call)
        if not _is_compared(name) or is_inside_rnn(call):
            return
        if self._samples is not None:
            if self.passed == len(self._samples):
                raise Differs("runs other operators")
            if (expected := self._samples[self.passed]) is not None:
                self._compare(call, expected)
        self.passed += 1
        self.suspects = {} if call.parent is None else {call.parent.module: None}

    def _compare(self, call: FunctionCall, expected: Sample) -> None:
        tensor = call.args[PRODUCTS.get(operator_name(call), 0) + expected.operand]
        if not isinstance(tensor, Tensor) or tensor.numel() != expected.numel:
            raise Differs("gets an input of another size")
        if found := differs(_sample(call, expected.operand, tensor).values, expected.values):
            raise Differs(f"gets an input that {found}")

    def leave_operator(self, call: FunctionCall) -> None:
        self.operator = None
