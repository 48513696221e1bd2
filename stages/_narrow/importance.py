"""How much each unit matters. Every measure is a sum by label, so batches take no memory."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import base_of
from trainprep._protocol import Context
from trainprep.core import Batch, FunctionCall, Listener, ModuleCall, RecipeError, trace
from trainprep.core._errors import problem
from trainprep.core._layers.products import PRODUCTS
from trainprep.stages._narrow.experts import Stack
from trainprep.stages._narrow.follower import Follower
from trainprep.stages._narrow.forwards import Forwards
from trainprep.stages._narrow.groups import Coupling, Group
from trainprep.stages._narrow.labels import Axis
from trainprep.stages._narrow.products import Reading, reading_of
from trainprep.stages._narrow.recurrent import cells_of, floats_in, row_of
from trainprep.stages._narrow.step import Step, is_dense


class _Energy(Listener):
    """For each column of a weight, the sum of the squares of its inputs."""

    def __init__(self, follower: Follower, of_experts: dict[Axis, slice]) -> None:
        self._follower, self.sums = follower, torch.zeros(0)
        self._stacked = {id(axis.node.value): (axis, span) for axis, span in of_experts.items()}

    def _add(self, columns: Tensor, signal: Tensor, dim: int) -> None:
        if is_dense(signal) and signal.shape[dim] == len(columns):
            self.sums.index_add_(0, columns, _squares(signal, dim))

    def enter_operator(self, call: FunctionCall) -> None:
        reading = reading_of(step) if (step := self._follower.step) else None
        if reading is not None and reading.columns is not None:
            self._add(reading.columns, call.args[reading.position], reading.dim)
            if self._stacked and step is not None and step.name in PRODUCTS:
                self._add_to_experts(step, reading)

    def _add_to_experts(self, step: Step, reading: Reading) -> None:
        """The product is with one expert's matrix, or with all of them."""
        signal = step.args[reading.position]
        weight = step.args[2 * PRODUCTS[step.name] + 1 - reading.position]
        stack = weight if (base := base_of(weight)) is None else base
        axis, span = self._stacked.get(id(stack), (None, None))
        if axis is None or reading.columns is None or int(reading.columns[0]) != axis.start:
            return
        first = (weight.storage_offset() - stack.storage_offset()) // max(stack.stride(0), 1)
        parts = [signal] if weight.ndim == 2 else signal
        if weight.ndim > signal.ndim:  # the rows are sorted by expert, and these are their ends
            parts = signal.tensor_split(step.argument(2, "offs").tolist())[:-1]
        for sums, part in zip(self.sums[span].view(-1, axis.size)[first:], parts, strict=False):
            if part.numel():
                sums.index_add_(0, reading.columns - axis.start, _squares(part, reading.dim))

    def leave_module(self, call: ModuleCall) -> None:
        """Of an RNN's inner layers, only the last states can be seen."""
        if call.returned and isinstance(call.module, nn.RNNBase):
            maps, signal = self._follower.maps, floats_in((call.args, call.kwargs))[0]
            cells, outputs = list(cells_of(call.module)), floats_in(call.output)
            self._add(row_of(maps, cells[0]["weight_ih"], 1), signal, -1)
            for cell, state in zip(cells, outputs[1] if outputs[1:] else (), strict=False):
                self._add(row_of(maps, cell["weight_hh"], 1), state, -1)


def _sums(tensor: Tensor, dim: int) -> Tensor:
    """The outer dimensions first, which is several times faster than all at once."""
    if dim := dim % tensor.ndim:
        tensor = tensor.sum(list(range(dim)))
    return tensor.reshape(len(tensor), -1).sum(1).cpu().double()


def _squares(tensor: Tensor, dim: int) -> Tensor:
    """Summed over all but `dim`, a piece at a time, so that a large weight is not copied."""
    pieces = tensor.detach().chunk(1 + (tensor.numel() >> 18))
    sums = [_sums(piece.float().square(), dim) for piece in pieces]
    return torch.cat(sums) if dim % tensor.ndim == 0 else torch.stack(sums).sum(0)


class Importance:
    def __init__(
        self,
        coupling: Coupling,
        forwards: Forwards,
        context: Context,
        key: str,
        batches: int,
        stacks: dict[Group, Stack],
    ):
        """`stacks` are the groups in which each expert is measured too."""
        self._coupling, self._forwards, self._context = coupling, forwards, context
        self._key, self._batches = key, batches
        self._known: dict[tuple[Group, str], Tensor] = {}
        #: Whether the model refused a batch without its padding.
        self.counts_padding = False
        self.stacks = stacks
        #: Those of them whose unit 0 now stands for each expert's most important, and so on.
        self.ordered: set[Group] = set()
        #: How many of a stack's experts the batches told nothing of.
        self.unmeasured: dict[Group, int] = {}
        #: After the sums by label come those for each expert and column of the stacks' weights.
        self._of_experts: dict[Axis, slice] = {}
        self._length = len(coupling.root)
        for axis in (axis for group in stacks for axis in group.read):
            start, self._length = self._length, self._length + len(axis.node.value) * axis.size
            self._of_experts[axis] = slice(start, self._length)

    def of(self, group: Group, by: str) -> Tensor:
        """A number for each of the group's units. Without values, the first units matter most."""
        if (group, by) not in self._known:
            self._known[group, by] = self._measured(group, by)
        return self._known[group, by]

    def of_experts(self, group: Group, by: str) -> Tensor:
        """A row for each expert. One that no batch reached goes by its weights."""
        stack = self.stacks[group]
        scores = torch.zeros(stack.experts, group.size, dtype=torch.double, device="cpu")
        for axis in sorted(
            group.read | group.made if by == "magnitude" else group.read, key=_place
        ):
            if by == "gradient":
                values = self._slopes[self._of_experts[axis]].view(-1, axis.size)
            else:
                values = torch.stack([_squares(each, axis.axis - 1) for each in axis.node.value])
            if by == "activation":
                values *= self._energy[self._of_experts[axis]].view(-1, axis.size)
            scores += stack.by_unit(axis, values)
        scores = scores if by == "gradient" else scores.sqrt()
        if by == "magnitude" or (reached := scores.any(1, keepdim=True)).all():
            return scores
        self.unmeasured[group] = int((~reached).sum())
        return scores.where(reached, self.of_experts(group, "magnitude"))

    def _measured(self, group: Group, by: str) -> Tensor:
        if self._context.dry:
            return torch.zeros(group.units.shape, device="cpu")
        if by == "random":
            return torch.rand(group.units.shape, device="cpu")
        if group in self.ordered:
            scores = self.of_experts(group, by).sort(descending=True).values.mean(0, keepdim=True)
        elif by == "gradient":
            scores = self._slopes[group.units]
        else:
            scores = self._norms(group, by == "activation")
        if not scores.isfinite().all():
            text = f"the {by} of {group.path or 'the model'} is not finite, so it ranks no units."
            raise RecipeError(problem(self._key, text, "Run `verify` first to find the cause."))
        # Behind a gain of zero, or in a layer that only trains, all units look alike.
        return scores if scores.any() or by == "magnitude" else self.of(group, "magnitude")

    def _norms(self, group: Group, weighted: bool) -> Tensor:
        classes, order = group.units.flatten().sort()
        sums = torch.zeros(len(classes), dtype=torch.double, device="cpu")
        for axis in sorted(group.read if weighted else group.read | group.made, key=_place):
            squares = _squares(axis.node.value, axis.axis)
            if weighted:
                squares *= self._energy[axis.span]
            roots = self._coupling.root[axis.span]
            at = torch.searchsorted(classes, roots).clamp(max=len(classes) - 1)
            sums.index_add_(0, order[at], squares.where(classes[at] == roots, 0))
        return sums.sqrt().view(group.units.shape)

    def _zeros(self) -> Tensor:
        return torch.zeros(self._length, dtype=torch.double, device="cpu")

    def _summed(self, measure: Callable[[Batch], Tensor]) -> Tensor:
        model, sums = self._forwards.model, self._zeros()
        batches = self._context.batches(model, self._batches, self._key)
        for batch in self._context.progress(batches, "importance", self._batches):
            try:
                sums += sum(map(measure, batch.unpadded(model)), self._zeros())
            except RecipeError:
                sums += measure(batch)
                self.counts_padding = True
        return sums

    @cached_property
    def _energy(self) -> Tensor:
        model, follower = self._forwards.model, Follower(self._coupling.links)
        energy = _Energy(follower, self._of_experts)

        def measure(batch: Batch) -> Tensor:
            energy.sums = self._zeros()
            batch.run(model)
            return energy.sums

        with self._forwards.undone(), torch.no_grad(), trace(model, follower, energy):
            return self._summed(measure)

    @cached_property
    def _slopes(self) -> Tensor:
        """For each class, how far the loss would move without it, to the first order."""
        model, root = self._forwards.model, self._coupling.root
        groups = (group for group in self._coupling.groups if group.pin is None)
        axes = sorted({a for g in groups for a in g.read if a.node.value.is_leaf}, key=_place)

        def measure(batch: Batch) -> Tensor:
            slopes, loss = self._zeros(), self._loss(batch.run(model), batch)
            if not loss.isfinite():  # as of rows without labels
                return slopes
            gradients = torch.autograd.grad(loss, weights, allow_unused=True)
            for axis, weight, gradient in zip(axes, weights, gradients, strict=True):
                if gradient is not None:
                    product = gradient.to_dense().float() * weight.detach()
                    slopes.index_add_(0, root[axis.span], _sums(product, axis.axis))
                    if span := self._of_experts.get(axis):
                        slopes[span] = torch.cat([_sums(each, axis.axis - 1) for each in product])
            return slopes.abs()

        with self._forwards.undone(), torch.enable_grad():
            weights = [axis.node.value.requires_grad_() for axis in axes]
            return self._summed(measure)

    def _loss(self, output: Any, batch: Batch) -> Tensor:
        loss = self._context.loss(output, batch) if self._context.loss else None
        if loss is None:
            loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            hint = "Give `data` with targets and a `task`, or use `by: activation`."
            raise RecipeError(problem(self._key, "`by: gradient` needs a loss.", hint))
        return loss


def _place(axis: Axis) -> int:
    """Sums are taken in one order, so that they repeat to the bit."""
    return axis.start
