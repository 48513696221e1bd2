"""One call of a cut model: what it was fed, and what it has fetched so far."""

import weakref
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainprep._compat.torch import (
    in_autograd_function,
    next_node_number,
    running_node_number,
    saved_tensors_are_hooked,
)
from trainprep.core._cut.arguments import Drawn
from trainprep.core._cut.placeholder import CutError, is_placeholder, running, value_needed
from trainprep.core._cut.spec import Cut, Feed, Point
from trainprep.core._errors import problem
from trainprep.core._forwards import WrappedForward
from trainprep.core._values import copied, tensors_in, with_first
from trainprep.core._walk import Tree

#: Finished calls whose feeds a gradient checkpoint will ask for again, during the backward.
_REPLAYABLE: "weakref.WeakSet[Frame]" = weakref.WeakSet()


class Finished(Exception):
    """Ends the model's forward once everything has been fetched."""


class CutState(WrappedForward):
    """The parts of a `Cut` that a call needs. Pickled models hold them under these names."""

    def __init__(self, module: nn.Module, cut: Cut) -> None:
        super().__init__(module)
        self.name, self.fetches, self.feeds = cut["name"], cut["fetches"], cut["feeds"]
        self.single, self.stops, self.call = cut["single"], cut["stops"], cut["call"]
        self.overwritten, self.earlier = cut["overwritten"], cut["earlier"]


class Frame:
    def __init__(self, cut: CutState, feeds: dict[str, Any], arguments: Any) -> None:
        self.cut, self.feeds, self.arguments = cut, feeds, arguments
        self.outer: Frame | None = getattr(running, "frame", None)
        self.fetched: dict[str, Any] = {}
        self.injected: dict[str, Any] = {}
        self.feed_calls: dict[str, int] = {}
        self.fetch_calls: dict[str, int] = {}
        self.stops = cut.stops["train" if cut.module.training else "eval"]
        self.awaited = len(self.stops)
        self.grad_enabled = torch.is_grad_enabled()
        self.checkpointed = False
        self.first_node = self.last_node = 0
        if feeds and not torch.compiler.is_compiling():
            self.first_node = next_node_number()
        self._storages: set[int] | None = None

    def feed(self, path: str, output: Any) -> Any:
        """What the module at `path` returns in this call, in place of `output`."""
        call = self.feed_calls.get(path, 0)
        self.feed_calls[path] = call + 1
        for spec in self.cut.feeds:
            if spec["path"] == path and spec["call"] == call:
                self._refuse_reentrant(spec)
                if not torch.compiler.is_compiling() and saved_tensors_are_hooked():
                    self.checkpointed = self.grad_enabled
                return self.inject(spec, output)
        return output

    def inject(self, spec: Feed, output: Any) -> Any:
        value = self.injected[spec["name"]] = self.feeds[spec["name"]]
        if value is None:  # a later cut has no use for it
            return output
        own = tensors_in(output)[0]
        shapeless = is_placeholder(own) and not own.ndim  # from a module that was skipped
        if isinstance(value, Drawn):
            size = spec["shape"] if shapeless else own.shape
            value = self.injected[spec["name"]] = value.draw(size, own.dtype, own.device)
        elif not tensors_in(value):
            raise CutError(f"the feed {spec['name']!r} is a {type(value).__name__}, not a tensor.")
        elif self.cut.call is None and not shapeless:
            _check_shape(spec["name"], tensors_in(value)[0], own)
        return with_first(output, value.clone()) if isinstance(value, Tensor) else copied(value)

    def watch(self, path: str, output: Any) -> None:
        """Take what is fetched from this call of the module at `path`; stop after the last."""
        call = self.fetch_calls.get(path, 0)
        self.fetch_calls[path] = call + 1
        is_stop = any(stop[0] == path and stop[1] == call for stop in self.stops)
        self.awaited -= is_stop
        finished = is_stop and not self.awaited
        for spec in self.cut.fetches:
            if spec["path"] == path and spec["call"] == call:
                self._refuse_reentrant(spec)
                if spec["fed"] is not None and self.injected.get(spec["fed"]) is not None:
                    self.fetched[spec["name"]] = self.injected[spec["fed"]]
                else:
                    self.fetched[spec["name"]] = output if finished else copied(output)
        if finished:
            raise Finished(self.cut.name)

    def missing(self) -> list[str]:
        """The fetches that this mode computes, and this call has not."""
        expected = [s for s in self.cut.fetches if [s["path"], s["call"]] in self.stops]
        return [s["name"] for s in expected or self.cut.fetches if s["name"] not in self.fetched]

    def result(self, output: Any) -> Any:
        """What the cut model returns, given what its own forward did."""
        cut = self.cut
        unfed = [spec["name"] for spec in cut.feeds if spec["name"] not in self.injected]
        if absent := self.missing() + unfed:
            mode = "train" if cut.module.training else "eval"
            text = f"the cut is at {absent[0]!r}, which this call (in {mode} mode) never ran."
            raise CutError(problem("", text, "Cut at a layer that every call runs."))
        if not cut.fetches:
            _require_values("the model's output", output)
        else:
            for name, value in self.fetched.items():
                _require_values(f"the fetch {name!r}", value)
            names = [spec["name"] for spec in cut.fetches if spec["name"] in self.fetched]
            output = self.fetched[names[0]] if cut.single else {n: self.fetched[n] for n in names}
        if self.checkpointed:
            self._outlive(output)
        return output

    def owns(self, tensor: Tensor) -> bool:
        """Whether `tensor` is memory of the model or of its caller, and so outlives this call."""
        if self._storages is None:
            held = [node.value for node in Tree(self.cut.module).tensors]
            strided = [t for t in held + tensors_in(self.arguments) if t.layout == torch.strided]
            self._storages = {
                id(t.untyped_storage()) for t in strided if not torch.nn.parameter.is_lazy(t)
            }
        return id(tensor.untyped_storage()) in self._storages

    def _outlive(self, output: Any) -> None:
        """Keep the feeds as long as the output's graph lives: its backward will ask for them."""
        self.last_node, self.fetched, self.arguments, self.outer = next_node_number(), {}, (), None
        self.feeds = self.injected
        _REPLAYABLE.add(self)
        for tensor in tensors_in(output):
            if (node := tensor.grad_fn) is not None:
                cast(Any, node).metadata[f"trainprep {id(self)}"] = self

    def _refuse_reentrant(self, spec: Point) -> None:
        lost = self.grad_enabled and not torch.is_grad_enabled()
        if lost and not torch.compiler.is_compiling() and in_autograd_function():
            text = (
                f"{spec['name']!r} runs inside a reentrant gradient checkpoint, "
                "where a cut would lose the gradients."
            )
            raise CutError(problem("", text, "Checkpoint with `use_reentrant=False`."))


def current(cut: CutState) -> Frame | None:
    """The call of `cut` that this thread is in."""
    frame: Frame | None = getattr(running, "frame", None)
    while frame is not None and frame.cut is not cut:
        frame = frame.outer
    return frame


def feed_again(cut: CutState, path: str, output: Any) -> Any:
    """Feed a module that a gradient checkpoint runs a second time, as the first time."""
    node = running_node_number()
    if node is None:
        return output
    for frame in list(_REPLAYABLE):
        if frame.cut is cut and frame.first_node <= node < frame.last_node:
            spec = next(spec for spec in cut.feeds if spec["path"] == path)
            if frame.feed_calls[path] > 1:
                text = f"the feed {spec['name']!r} is one of several calls in a gradient checkpoint"
                raise CutError(problem("", f"{text}.", "Feed a value outside the checkpoint."))
            return frame.inject(spec, output)
    return output


def _check_shape(name: str, fed: Tensor, own: Tensor) -> None:
    if fed.shape != own.shape:
        raise CutError(
            f"the feed {name!r} has the shape {list(fed.shape)}, but for these inputs the layer "
            f"returns {list(own.shape)}."
        )


def _require_values(what: str, value: Any) -> None:
    for tensor in tensors_in(value):
        if is_placeholder(tensor):
            raise value_needed(what, tensor.origin)  # type: ignore[attr-defined]
