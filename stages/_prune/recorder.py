"""Recording a forward: which values came from which tensors, inputs, feeds and module calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainprep._compat.torch import buffer_table, in_autograd_function
from trainprep.core._batch import Batch
from trainprep.core._cut import shapes
from trainprep.core._cut.placeholder import is_placeholder
from trainprep.core._errors import RecipeError
from trainprep.core._values import map_tensors, tensors_in, with_first
from trainprep.core._walk import Tree
from trainprep.stages._prune.flops import flops_of
from trainprep.stages._prune.lineage import Lineage, memory_of
from trainprep.stages._prune.recording import Recording, Request, Sources, Use, named_inputs
from trainprep.stages._prune.session import Repeatable, graph_only, session, wants_saved_tensors

#: They hand values to Python without passing through an operator.
_READS = frozenset(
    {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
)


def record(
    model: nn.Module,
    batch: Batch,
    request: Request,
    sources: Sources,
    training: bool,
    *,
    dry: bool = False,
    seed: int = 0,
    light: bool = True,
) -> Recording:
    """Run `model` on `batch` in one mode. A failure of the forward is a RecipeError."""
    try:
        with session(model, batch, training, dry) as copy:
            recorder = _Recorder(Tree(model), request, sources, Recording(training, seed, light))
            return recorder.run(copy, tolerant=training and not dry)
    except RecipeError as error:
        if not light or not wants_saved_tensors(error):
            raise
    return record(model, batch, request, sources, training, dry=dry, seed=seed, light=False)


class _Reads(TorchFunctionMode):
    def __init__(self, read: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self.read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS:
            self.read(f"{func.__name__}()", args[0])
        return func(*args, **(kwargs or {}))


class _Recorder(Repeatable):
    def __init__(self, tree: Tree, request: Request, sources: Sources, seen: Recording) -> None:
        super().__init__(tree, seen.seed)
        self.request, self.sources, self.seen = request, sources, seen
        self.lineage = Lineage()
        self.time = 0
        self.paused = False
        self.roots: list[Any] = []
        self.uses: dict[Any, Use] = {}
        self.examples: dict[Any, Any] = {}
        self.tensors = [node for node in tree.tensors if node.path in sources.tensors]
        self.buffers = [node for node in self.tensors if node.kind == "buffer"]

    def run(self, batch: Batch, tolerant: bool) -> Recording:
        seen, model = self.seen, self.tree.root.value
        self._add_sources(batch)
        try:
            with graph_only(seen.light), self.following(), _Reads(self._read):
                output = batch.run(model)
                if not self.request.fetches:
                    self._fetch(None, output)
                self._note_rebound_buffers()
        except RecipeError as error:
            # What only the part after the cut objects to, as BatchNorm does to a batch of one.
            reached = self.request.fetches and self.request.fetches <= seen.fetched.keys()
            if not (tolerant and reached) or self.request.keep or wants_saved_tensors(error):
                raise
        finally:
            self.lineage.clear()
        stops = self.request.fetches and seen.fetched
        seen.stop = len(seen.awaited) - 1 if stops else self.time
        seen.calls, seen.uses = self.calls, list(self.uses.values())
        seen.differentiated |= {n.path for t in _leaves(self.roots) if (n := self.tree.find(t))}
        return seen

    def _add_sources(self, batch: Batch) -> None:
        for node in self.tensors:
            self.lineage.add_source(node.value, self.sources.tensors[node.path])
            lazy = nn.parameter.is_lazy(node.value)
            self.seen.shapes[node.path] = [0] if lazy else list(node.value.shape)
        for name, value in named_inputs(self.tree.root.value, batch).items():
            for tensor in tensors_in(value):
                self.lineage.add_source(tensor, self.sources.inputs[name])
        for node in self.tree.modules:
            if not isinstance(node.value, torch.jit.ScriptModule):
                lister = partial(_listed, self.seen.listed, node.path, node.value.parameters)
                vars(node.value)["parameters"] = lister

    def operate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.paused or op.namespace == "prim" or "::sym_" in op.name():
            return op(*args, **kwargs)
        lineage, seen = self.lineage, self.seen
        operands = shapes.operands(args, kwargs)
        each = [lineage.of(tensor) for tensor in operands]
        bits = 0
        for part in each:
            bits |= part
        seen.touched |= bits & self.sources.all
        if op in shapes.FACTORIES:
            bits = 0
        elif any(map(is_placeholder, operands)):  # an earlier cut has dropped this
            return super().operate(op, args, kwargs)
        else:
            self._note_use(op, args, kwargs, operands, bits)
            self._note_join(each, bits)
        output = super().operate(op, args, kwargs)
        if flops := flops_of(op, args, kwargs, output):
            seen.flops.append((self.time, bits, flops))
        bits |= self.sources.bit_of(self.call)
        shared = [memory_of(tensor) for tensor in operands]
        for tensor in shapes.operands([output], {}):
            if not any(memory_of(tensor) is memory for memory in shared):
                lineage.add(tensor, bits)
        for tensor in shapes.written(op, args, kwargs):
            lineage.add(tensor, bits)
            self._note_write(lineage.sources_at(tensor), bits)
        return output

    def _note_use(self, op: Any, args: Any, kwargs: Any, operands: list[Tensor], bits: int) -> None:
        if masks := shapes.masks_of(op, args):
            for mask in masks:
                self._read("indexing by a mask", mask)
        key = (op, *(tensor.dtype for tensor in operands), *(t.layout for t in operands))
        if key not in self.examples:
            dense = all(t.layout == torch.strided and not t.is_nested for t in operands)
            self.examples[key] = shapes.signature(args, kwargs) if dense else None
        self._use(key, op, shapes.HARMLESS if masks else self.examples[key], bits)

    def _read(self, how: str, tensor: Tensor) -> None:
        if not self.paused:
            bits = self.lineage.of(tensor)
            self.seen.touched |= bits & self.sources.all
            self._use(how, how, None, bits)

    def _use(self, key: Any, op: Any, example: Any, bits: int) -> None:
        place = (key, self.call, self.time)
        if place not in self.uses:
            self.uses[place] = Use(op, self.call, self.time, example)
        self.uses[place].bits |= bits

    def _note_join(self, each: list[int], bits: int) -> None:
        if bits & self.sources.any_feed:
            around = (
                b for b in each if b & self.sources.any_input and not b & self.sources.any_feed
            )
            self.seen.joins += [(self.call, part) for part in around]

    def _note_write(self, target: int, bits: int) -> None:
        if target:
            writes, place = self.seen.writes, (self.time, target)
            writes[place] = writes.get(place, 0) | bits

    def _note_rebound_buffers(self) -> None:
        """`self.mean = 0.9 * self.mean + ...` writes to a buffer without touching its memory."""
        for node in self.buffers:
            now = buffer_table(node.parent).get(node.name)  # type: ignore[union-attr]
            if now is not None and now is not node.value:
                self._note_write(self.sources.tensors[node.path], self.lineage.of(now))
                node.value = now

    def entered(self, module: nn.Module) -> None:
        super().entered(module)
        if self.request.feeds:
            self.call.notes["attributes"] = dict(vars(module))
        if in_autograd_function():  # its graph appears only during the backward
            self.call.notes["reentrant"] = True

    def returning(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        call, fed = self.call, self.call.key in self.request.feeds
        self.paused = True
        try:
            # A module that leaves something on itself for others to read cannot be skipped.
            before = call.notes.pop("attributes", None)
            if before and all(before.get(name) is value for name, value in vars(module).items()):
                call.notes["outline"] = _outline(output, tensors_in(arguments), fed)
            tensors = tensors_in(output)
            call.notes["tensors"] = len(tensors)
            for tensor in tensors:
                self.lineage.add(tensor, self.sources.bit_of(call))
            if fed and tensors:
                output = with_first(output, self._feed(tensors[0]))
            if call.key in self.request.fetches:
                self._fetch(call.key, tensors_in(output)[0] if fed and tensors else output)
            if call.key in self.request.fetches or call.path in self.request.keep:
                self._note_rebound_buffers()
                self.seen.awaited.append(call)
                self.time += 1
        finally:
            self.paused = False
        return output if fed else None

    def _feed(self, value: Tensor) -> Tensor:
        self.seen.replaced |= self.lineage.of(value)
        self.seen.fed[self.call.key] = value.detach().clone()
        fed = value.detach().clone()
        self.lineage.add(fed, self.sources.feeds[self.call.key])
        return fed

    def _fetch(self, key: Any, value: Any) -> None:
        paused, self.paused = self.paused, True
        for tensor in tensors_in(value):
            self.seen.wanted |= self.lineage.of(tensor)
            self.roots.append(tensor.grad_fn or tensor)
        self.seen.touched |= self.seen.wanted & self.sources.all
        # Nothing runs after the model's own output, so nothing can overwrite it.
        self.seen.fetched[key] = map_tensors(
            lambda t: t.detach().clone() if key else t.detach(), value
        )
        self.paused = paused


def _listed(paths: set[str], path: str, parameters: Any, recurse: bool = True) -> Any:
    paths.add(path)
    return parameters(recurse)


def _outline(output: Any, given: list[Tensor], fed: bool) -> Any:
    """How to make a stand-in for `output` from the tensors `given`; "" if there is no way."""
    first = tensors_in(output)[:1] if fed else []

    def outlined(value: Any) -> Any:
        if type(value) is tuple:
            items = list(map(outlined, value))
            return "" if "" in items else items
        if not isinstance(value, Tensor):
            return None if value is None else ""
        if all(type(size) is int for size in value.shape):
            for number, tensor in enumerate(given):
                known = all(type(size) is int for size in tensor.shape)
                if known and tensor.shape == value.shape and tensor.dtype == value.dtype:
                    return number
        return "fed" if first and value is first[0] and given else ""

    return outlined(output)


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
