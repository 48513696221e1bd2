"""Carrying out a plan's changes."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainprep._protocol import Context, finding
from trainprep.core._errors import RecipeError, TrainprepError, counted, listing, problem
from trainprep.core._layers.fans import Layout
from trainprep.core._random import derive_seed
from trainprep.core._threads import single_threaded, workers
from trainprep.core._walk import Tree
from trainprep.stages._init.draws import stream
from trainprep.stages._init.functions import fill_with
from trainprep.stages._init.lsuv import Goal, fitted_factors
from trainprep.stages._init.plan import InitChange, InitPlan
from trainprep.stages._init.pool import jobs_for
from trainprep.stages._init.regions import draw_later
from trainprep.stages._init.reparam import adopt, expose, refresh, reparams_of, vectors_of
from trainprep.stages._init.schemes import parts_of
from trainprep.stages._init.slots import Slot, Slots

_SHOWN = 20


class _Write(NamedTuple):
    slot: Slot
    change: InitChange

    @property
    def is_function(self) -> bool:
        return "." in self.change.scheme

    @property
    def is_drawn(self) -> bool:
        """Whether a scheme replaces the whole tensor."""
        listed = isinstance(self.change.settings.get("value"), list)
        return not (self.is_function or listed or self.change.scheme == "keep")


class Writer:
    """Built-in schemes come first, then users' functions, then lsuv, which measures them all."""

    def __init__(
        self, model: nn.Module, functions: dict[str, Callable[..., Any]], context: Context, key: str
    ) -> None:
        self.model, self.functions, self.context, self.key = model, functions, context, key
        self.slots = Slots(Tree(model))
        self._started: dict[str, None] = {}
        self._written: dict[str, None] = {}
        self._current: _Write | None = None
        #: By memory, the last jobs that were started on it.
        self._last_on: dict[Any, list[Future[object]]] = {}

    def write(self, changes: list[InitChange]) -> InitPlan:
        writes = [_Write(self._slot_of(change), change) for change in changes]
        try:
            draw = self._draw_later if self.context.awaits_shards else self._draw
            draw([write for write in writes if write.is_drawn])
            for write in sorted((w for w in writes if not w.is_drawn), key=lambda w: w.is_function):
                self._edit(write)
            self._current = None
            return self._rescale([write for write in writes if write.change.scheme == "lsuv"])
        except Exception as error:
            raise self._failure(error, writes) from error
        except BaseException as error:
            error.add_note("\n".join(self._progress(writes)))
            raise

    def _slot_of(self, change: InitChange) -> Slot:
        slot = self.slots.at(change.through or change.path)
        if change.layout is None:
            return slot
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in change.layout.items()}
        return replace(slot, measured=Layout(**fields))

    def _draw(self, writes: list[_Write]) -> None:
        pending: list[tuple[_Write, list[Future[object]], ExitStack]] = []
        last_on = self._last_on
        _synchronise(writes)
        try:
            with ExitStack() as unfinished, workers(w.slot.tensor for w in writes) as pool:
                for write in writes:
                    self._current, slot = write, write.slot
                    # Tensors on one storage may overlap, so they are written in turn.
                    wait(last_on.get(_memory(slot.tensor), ()))
                    overwriting = unfinished.enter_context(self._overwriting(slot))
                    parts = parts_of(write.change.settings, slot.layout)
                    target = slot.layout.arranged(slot.tensor.detach())
                    jobs = jobs_for(target, parts, self.context.seed, slot.path)
                    last_on[_memory(slot.tensor)] = futures = [pool.submit(job) for job in jobs]
                    pending.append((write, futures, overwriting))
                for write, futures, overwriting in self.context.progress(
                    pending, "init", len(pending)
                ):
                    self._current = write
                    for future in futures:
                        future.result()
                    self._finish(write)
                    overwriting.close()
        finally:
            touched = (w for w, futures, _ in pending if not all(f.cancelled() for f in futures))
            self._started |= dict.fromkeys(write.slot.path for write in touched)
        _synchronise(writes)

    def _draw_later(self, writes: list[_Write]) -> None:
        deferred, seed = self.context.deferred, self.context.seed
        assert deferred is not None
        for write in writes:
            self._current, slot = write, write.slot
            parts = parts_of(write.change.settings, slot.layout)
            draw_later(deferred, slot.tensor, slot.layout, parts, seed, slot.path)
            self._finish(write)

    def _overwriting(self, slot: Slot) -> ExitStack:
        """Cancels the constructor's fills. They come back if the stack is left by an error."""
        stack = ExitStack()
        if self.context.deferred is not None:
            for node in slot.stored:
                stack.enter_context(self.context.deferred.overwriting(node.value))
        return stack

    def _edit(self, write: _Write) -> None:
        """A change that may read the tensor, or leave part of it."""
        self._current, slot, settings = write, write.slot, write.change.settings
        if write.is_function and not self.context.awaits_shards:
            self.context.settle()
        self._resolve(*(node.value for node in slot.stored))
        self._started[slot.path] = None
        with _writable(slot.tensor):
            if slot.reparam:
                expose(slot.reparam)
            if write.is_function:
                fill_with(self.functions[write.change.rule], slot, self.context.seed)
                if settings["scale"] != 1:
                    slot.tensor.mul_(settings["scale"])
            elif "value" in settings:
                values = torch.tensor(settings["value"], dtype=torch.float64, device="cpu")
                slot.tensor.copy_(values.view(slot.tensor.shape))
        self._finish(write)

    def _resolve(self, *tensors: Tensor) -> None:
        """Give the tensors their values. A fill must not run while a thread draws over it."""
        for tensor in () if self.context.awaits_shards else tensors:
            wait(self._last_on.get(_memory(tensor), ()))
            if self.context.deferred is not None:
                self.context.deferred.resolve(tensor)

    def _finish(self, write: _Write) -> None:
        """What the layer needs of its tensor, whatever the scheme."""
        slot, tensor = write.slot, write.slot.tensor
        with _writable(tensor):
            if (forget_bias := write.change.settings.get("forget_bias")) is not None:
                tensor.chunk(4)[1].fill_(forget_bias)
            for holder in self.slots.by_tensor.get(slot.node, ()):
                layer = holder.layer.value
                is_table = isinstance(layer, (nn.Embedding, nn.EmbeddingBag))
                if is_table and holder.name == "weight" and layer.padding_idx is not None:
                    tensor[layer.padding_idx].zero_()
            if slot.reparam is not None:
                self._adopt(slot)
            else:
                for name, reparam in reparams_of(slot.layer.value).items():
                    self._resolve(*(each for each in reparam.stored if each is not tensor))
                    refresh(slot.layer.value, name, reparam)
        for node in slot.stored:
            self.context.loaded.difference_update(node.aliases)
        self._written[slot.path] = None

    def _adopt(self, slot: Slot) -> None:
        layer, reparam = slot.layer.value, slot.reparam
        assert reparam is not None
        if reparam.kind == "spectral_norm" and slot.tensor.ndim > 1:
            self._resolve(*vectors_of(layer, slot.name, reparam))
        with single_threaded():
            adopt(layer, slot.name, reparam, stream(self.context.seed, slot.path, reparam.kind))

    def _rescale(self, writes: list[_Write]) -> InitPlan:
        if not writes:
            return InitPlan()
        self.context.settle()
        goals = {write.slot.path: goal for write in writes if (goal := _goal(write))}
        batch = next(self.context.batches(self.model, 1, self.key))
        seed = derive_seed(self.context.seed, "lsuv")
        factors = fitted_factors(self.model, batch, list(goals.values()), seed)
        fitted = {path: f for path, f in zip(goals, factors, strict=True) if f is not None}
        for slot in (write.slot for write in writes if write.slot.path in fitted):
            with _writable(slot.tensor):
                goals[slot.path].tensor.mul_(fitted[slot.path])
                if slot.reparam:
                    refresh(slot.layer.value, slot.name, slot.reparam)
        missed = [write.slot.path for write in writes if write.slot.path not in fitted]
        text = (
            f"lsuv could not rescale {counted(len(missed), 'weight')}, and left them orthogonal: "
            f"{listing(missed)}. The layer did not run, or no factor gives its output that std."
        )
        findings = [finding("lsuv", "warning", missed[0], text, paths=missed)] if missed else []
        return InitPlan(lsuv_factors=fitted, findings=findings)

    def _progress(self, writes: list[_Write]) -> list[str]:
        partly = [path for path in self._started if path not in self._written]
        lines = [f"Already written: {listing(self._written, _SHOWN) or 'nothing'}."]
        if partly:
            lines.append(f"Perhaps partly written: {listing(partly, _SHOWN)}.")
        if left := len(writes) - len(self._written) - len(partly):
            lines.append(f"Not reached: {counted(left, 'tensor')}.")
        return lines

    def _failure(self, error: Exception, writes: list[_Write]) -> TrainprepError:
        key, doing = self.key, "rescaling for lsuv"
        if self._current is not None:
            key, doing = (
                f"{key}.rules.{self._current.change.rule}",
                f"writing {self._current.slot.path}",
            )
        cause = "" if isinstance(error, TrainprepError) else f"{type(error).__name__}: "
        kind = RecipeError if isinstance(error, RecipeError) else TrainprepError
        failure = kind(
            problem(key, f"failed while {doing}.", f"{cause}{error}", *self._progress(writes))
        )
        if len(self._written) > _SHOWN:  # the manifest keeps notes too
            failure.add_note(f"All that was written: {', '.join(self._written)}.")
        return failure


def _writable(tensor: Tensor) -> Any:
    return torch.inference_mode() if tensor.is_inference() else torch.no_grad()


def _memory(tensor: Tensor) -> Any:
    if type(tensor) not in (Tensor, nn.Parameter):
        return id(tensor)
    return tensor.device, tensor.untyped_storage().data_ptr()


def _synchronise(writes: list[_Write]) -> None:
    """The threads copy on their own default streams, which the caller's may not wait for."""
    for device in {write.slot.tensor.device for write in writes if write.slot.tensor.is_cuda}:
        torch.cuda.synchronize(device)


def _goal(write: _Write) -> Goal | None:
    """None for weights inside a layer that hides their output."""
    slot, layer = write.slot, write.slot.layer.value
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)):
        return None
    if slot.reparam and slot.reparam.kind == "spectral_norm":
        return None
    if isinstance(slot.layer.parent, nn.MultiheadAttention):  # it never calls its out_proj
        layer = slot.layer.parent
    return Goal(layer, slot.stored[0].value, write.change.settings["scale"])
