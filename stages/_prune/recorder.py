"""Recording a forward: which values came from which tensors, inputs, feeds and module calls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import buffer_table, in_autograd_function, written_tensors
from trainprep.core import Batch, FunctionCall, ModuleCall, Tree, trace
from trainprep.core._cut import is_placeholder, shapes
from trainprep.core._errors import RecipeError, TrainprepError
from trainprep.core._trace.flops import flops_of
from trainprep.core._values import copied, map_tensors, tensors_in, with_first
from trainprep.stages._prune.calls import NO_OUTLINE, Key, RecordedCall, Reseeder, is_cuttable
from trainprep.stages._prune.lineage import Lineage, memory_of
from trainprep.stages._prune.recording import (
    Recording,
    Request,
    Use,
    named_inputs,
    size_of,
    union,
)
from trainprep.stages._prune.scratch import graph_only, scratch, wants_saved_tensors

#: They hand values to Python without passing through an operator.
_READS = frozenset(
    {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
)


def record(
    model: nn.Module, batch: Batch, request: Request, training: bool, dry: bool, seed: int = 0
) -> Recording:
    """Run `model` on `batch` in one mode. A failure of the forward is a RecipeError."""

    def attempt(seen: Recording) -> Recording:
        with scratch(model, batch, training, dry) as copy:
            return _Recorder(Tree(model), request, seen).run(copy, training and not dry)

    try:
        return attempt(Recording(training, seed, graph_only=True))
    except TrainprepError as error:
        if not wants_saved_tensors(error):
            raise
    return attempt(Recording(training, seed, graph_only=False))


class _Recorder(Reseeder):
    """Fills a `Recording`. Each tensor is labelled with the bits that its values came from."""

    def __init__(self, tree: Tree, request: Request, seen: Recording) -> None:
        super().__init__(seen.seed)
        self.tree, self.request, self.sources, self.seen = tree, request, request.sources, seen
        self.lineage = Lineage()
        #: The fetched values' autograd nodes.
        self.roots: list[Any] = []
        self.uses: dict[Any, Use] = {}
        self.examples: dict[Any, Any] = {}
        #: The attributes that the module of each open call had when it began.
        self.attributes: dict[RecordedCall, dict[str, Any]] = {}
        #: The bits of the running operator's operands; None if its result is not followed.
        self.operand_bits: int | None = None
        self.tensors = [node for node in tree.tensors if node.path in self.sources.tensors]
        self.buffers = [node for node in self.tensors if node.kind == "buffer"]

    @property
    def time(self) -> int:
        """The number of fetched and kept calls that have returned."""
        return len(self.seen.awaited)

    def run(self, batch: Batch, may_fail_late: bool) -> Recording:
        seen, model = self.seen, self.tree.root.value
        self._add_sources(batch)
        try:
            with graph_only(seen.graph_only), trace(model, self):
                output = batch.run(model)
            if not self.request.fetches:
                self._fetch(None, output)
            self._note_rebound_buffers()
        except RecipeError as error:
            # What only the part after the cut objects to, as BatchNorm does to a batch of one.
            reached = self.request.fetches and self.request.fetches <= seen.fetched.keys()
            if not (may_fail_late and reached) or self.request.keep or wants_saved_tensors(error):
                raise
        finally:
            self.lineage.clear()
        seen.stop = self.time - 1 if self.request.fetches and seen.fetched else self.time
        self.calls[0].end = len(self.calls)
        seen.calls, seen.uses = self.calls, list(self.uses.values())
        seen.differentiated |= {n.path for t in _leaves(self.roots) if (n := self.tree.find(t))}
        return seen

    def _add_sources(self, batch: Batch) -> None:
        for node in self.tensors:
            self.lineage.add_source(node.value, self.sources.tensors[node.path])
            self.seen.shapes[node.path] = size_of(node.value)
        for name, value in named_inputs(self.tree.root.value, batch).items():
            for tensor in tensors_in(value):
                self.lineage.add_source(tensor, self.sources.inputs[name])
        for node in self.tree.modules:
            if not isinstance(node.value, torch.jit.ScriptModule):
                lister = partial(_listed, self.seen.listed, node.path, node.value.parameters)
                vars(node.value)["parameters"] = lister

    def enter_function(self, call: FunctionCall) -> None:
        if call.function in _READS:
            self._note_read(f"{call.name}()", call.args[0])

    def enter_operator(self, call: FunctionCall) -> None:
        super().enter_operator(call)
        op, self.operand_bits = call.function, None
        if op.namespace == "prim" or "::sym_" in op.name():
            return
        operands = shapes.operands(call.args, call.kwargs)
        each = list(map(self.lineage.of, operands))
        bits = union(each)
        self.seen.touched |= bits & self.sources.all
        if op in shapes.FACTORIES:
            self.operand_bits = 0
        elif not any(map(is_placeholder, operands)):  # else an earlier cut has dropped this
            self.operand_bits = bits
            self._note_operator(call, operands, bits)
            if bits & (feeds := self.sources.any_feed):
                from_inputs = (part for part in each if part & self.sources.any_input)
                self.seen.joins += [(self.current, b) for b in from_inputs if not b & feeds]

    def leave_operator(self, call: FunctionCall) -> None:
        if (bits := self.operand_bits) is None:
            return
        if flops := flops_of(call.function, call.args, call.kwargs, call.output):
            self.seen.flops.append((self.time, bits, flops))
        bits |= self.sources.bit_of(self.current)
        shared = list(map(memory_of, shapes.operands(call.args, call.kwargs)))
        for tensor in shapes.operands([call.output], {}):
            if not any(memory_of(tensor) is memory for memory in shared):
                self.lineage.add(tensor, bits)
        for tensor in written_tensors(call.function, call.args, call.kwargs):
            self.lineage.add(tensor, bits)
            self._note_write(self.lineage.sources_at(tensor), bits)

    def _note_operator(self, call: FunctionCall, operands: list[Tensor], bits: int) -> None:
        op, masks = call.function, shapes.masks_of(call.function, call.args)
        for mask in masks:
            self._note_read("indexing by a mask", mask)
        key = (op, *(tensor.dtype for tensor in operands), *(t.layout for t in operands))
        if key not in self.examples:
            dense = all(t.layout == torch.strided and not t.is_nested for t in operands)
            self.examples[key] = shapes.signature(call.args, call.kwargs) if dense else None
        self._note_use(key, op, shapes.HARMLESS if masks else self.examples[key], bits)

    def _note_read(self, how: str, tensor: Tensor) -> None:
        bits = self.lineage.of(tensor)
        self.seen.touched |= bits & self.sources.all
        self._note_use(how, how, None, bits)

    def _note_use(self, key: Any, op: Any, example: Any, bits: int) -> None:
        place = (key, self.current, self.time)
        if place not in self.uses:
            self.uses[place] = Use(op, self.current, self.time, example)
        self.uses[place].bits |= bits

    def _note_write(self, target: int, bits: int) -> None:
        if target:
            writes, place = self.seen.writes, (self.time, target)
            writes[place] = writes.get(place, 0) | bits

    def _note_rebound_buffers(self) -> None:
        """`self.mean = 0.9 * self.mean + ...` writes to a buffer without touching its memory."""
        for node in self.buffers:
            now = buffer_table(node.parent).get(node.name)  # type: ignore[arg-type]
            if now is not None and now is not node.value:
                self._note_write(self.sources.tensors[node.path], self.lineage.of(now))
                node.value = now

    def enter_module(self, call: ModuleCall) -> None:
        super().enter_module(call)
        if is_cuttable(call):
            self.current.reentrant = in_autograd_function()
            if self.sources.feeds:
                self.attributes[self.current] = dict(vars(call.module))

    def enter_forward(self, call: ModuleCall) -> None:
        """To listen is enough: `call` then has the arguments that a stand-in would get."""

    def leave_module(self, call: ModuleCall) -> None:
        if is_cuttable(call) and call.returned:
            self._note_output(call, self.current)
        super().leave_module(call)

    def _note_output(self, call: ModuleCall, recorded: RecordedCall) -> None:
        key, tensors = recorded.key, tensors_in(call.output)
        fed = key in self.sources.feeds and bool(tensors)
        # A module that leaves something on itself for others to read cannot be skipped.
        before = self.attributes.pop(recorded, None)
        if before and all(before.get(name) is value for name, value in vars(call.module).items()):
            given = tensors_in((call.args, call.kwargs))
            recorded.outline = _outline(call.output, given, tensors[0] if fed else None)
        recorded.returns_tensors = bool(tensors)
        for tensor in tensors:
            self.lineage.add(tensor, self.sources.bit_of(recorded))
        value = call.output
        if fed:
            value = self._feed(key, tensors[0])
            call.output = with_first(call.output, value)
        if key in self.request.fetches:
            self._fetch(key, value)
        if key in self.request.fetches or call.path in self.request.keep:
            self._note_rebound_buffers()
            self.seen.awaited.append(recorded)

    def _feed(self, key: Key, value: Tensor) -> Tensor:
        """A copy of `value` that comes from the feed alone."""
        self.seen.replaced |= self.lineage.of(value)
        self.seen.fed[key], fed = value.detach().clone(), value.detach().clone()
        self.lineage.add(fed, self.sources.feeds[key])
        return fed

    def _fetch(self, key: Key | None, value: Any) -> None:
        for tensor in tensors_in(value):
            self.seen.wanted |= self.lineage.of(tensor)
            self.roots.append(tensor.grad_fn or tensor)
        self.seen.touched |= self.seen.wanted & self.sources.all
        # Nothing runs after the model's own output, so nothing can overwrite it.
        detached = map_tensors(lambda tensor: tensor.detach(), value)
        self.seen.fetched[key] = detached if key is None else copied(detached)


def _listed(paths: set[str], path: str, parameters: Any, recurse: bool = True) -> Any:
    paths.add(path)
    return parameters(recurse)


def _outline(value: Any, given: list[Tensor], fed: Tensor | None) -> Any:
    """How a `SkippedForward` makes a stand-in for `value` from the tensors `given`."""
    if type(value) is tuple:
        items = [_outline(item, given, fed) for item in value]
        return NO_OUTLINE if NO_OUTLINE in items else items
    if not isinstance(value, Tensor):
        return None if value is None else NO_OUTLINE
    for number, tensor in enumerate(given):
        known = all(type(size) is int for size in (*value.shape, *tensor.shape))
        if known and tensor.shape == value.shape and tensor.dtype == value.dtype:
            return number
    return "fed" if value is fed and given else NO_OUTLINE


def _leaves(roots: list[Any]) -> list[Tensor]:
    """The tensors that a backward from these autograd nodes would give a gradient."""
    found = [root for root in roots if isinstance(root, Tensor)]
    pending = [root for root in roots if not isinstance(root, Tensor)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            found.append(node.variable)
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
    return found
