"""The listener that carries channel labels through a forward."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainprep._compat.torch import base_of, no_dispatch_modes
from trainprep.core import FunctionCall, Listener, ModuleCall, tensors_in
from trainprep.stages._narrow import moves, pointwise, products
from trainprep.stages._narrow.labels import Links, Maps
from trainprep.stages._narrow.recurrent import follow_rnn, is_inside_rnn
from trainprep.stages._narrow.step import UNFORESEEN, Labelled, Step

_RULES = moves.RULES | products.RULES


class Follower(Listener):
    """It need not be right: a label that it loses or misplaces fails the check that follows."""

    def __init__(self, links: Links, dry: bool = False) -> None:
        self.links, self._dry = links, dry
        self._labelled: Any = WeakIdKeyDictionary()
        self._own = {id(node.value): node for node in links.axes}
        #: The running operator. None inside an RNN, which is followed as a whole.
        self.step: Step | None = None

    def know_stand_ins(self, fake: Callable[[Tensor], Tensor]) -> None:
        """A plan's buffers are real, so its forward has fake ones in their place."""
        self._own = {id(fake(node.value)): node for node in self.links.axes}

    def find(self, value: Any) -> Labelled | None:
        if not isinstance(value, Tensor):
            return None
        found: Labelled | None = self._labelled.get(value)
        if found is None and (node := self._own.get(id(value))) is not None:
            found = self._labelled[value] = Labelled(self.links.own_maps(node), value.shape, True)
            self.links.used.add(node)
        return found

    def maps(self, value: Any) -> Maps:
        found = self.find(value)
        return () if found is None else found.maps

    def real(self) -> AbstractContextManager[Any]:
        """Labels have values also where the model's tensors have none."""
        return no_dispatch_modes() if self._dry else nullcontext()

    def enter_operator(self, call: FunctionCall) -> None:
        self.step = None if is_inside_rnn(call) else Step(call, self.links, self.find)

    def leave_operator(self, call: FunctionCall) -> None:
        step = self.step
        if step is None or not (outputs := tensors_in(call.output)):
            return
        with self.real():
            operands = [self.find(tensor) for tensor in step.tensors]
            if not any(operands):
                return
            if any(tensor.is_nested for tensor in (*step.tensors, *outputs)):
                step.pin(labels for tensor in step.tensors for labels in self.maps(tensor))
                return
            sized = (f for f, t in zip(operands, step.tensors, strict=True) if t.ndim)
            is_weight = step.name not in products.RULES and all(f and f.is_weight for f in sized)
            is_weight = is_weight or moves.picks_matrices(step)
            for output, maps in zip(outputs, self._results(step, outputs), strict=True):
                if step.name != "as_strided" and any(output is t for t in step.tensors):
                    with suppress(*UNFORESEEN):
                        self._write_through(step, output, maps)
                self._labelled[output] = Labelled(maps, output.shape, is_weight)

    def _results(self, step: Step, outputs: list[Tensor]) -> list[Maps]:
        rule = _RULES.get(step.name) or pointwise.rule_for(step)
        if products.is_attention(step.name):
            rule = products.attention
        with suppress(*UNFORESEEN):  # it is then an unknown operator
            if rule is not None:
                result = rule(step)
                results = result if isinstance(result, list) else [result]
                results += [()] * (len(outputs) - len(results))
                if all(map(_fit, results, outputs)):
                    return results
        step.pin(labels for tensor in step.tensors for labels in self.maps(tensor))
        return [()] * len(outputs)

    def _write_through(self, step: Step, view: Tensor, maps: Maps) -> None:
        base = base_of(view)
        if base is None or id(base) in self._own or step.name in ("squeeze", "unsqueeze"):
            return
        before = self.maps(view)
        if len(maps) != len(before) or any(
            a.shape != b.shape for a, b in zip(maps, before, strict=True)
        ):
            maps = moves.written_through(step, view, base, maps)
            self._labelled[base] = Labelled(maps, base.shape, False)

    def leave_module(self, call: ModuleCall) -> None:
        if not call.returned:
            return
        with self.real():
            if isinstance(call.module, nn.RNNBase):
                with suppress(*UNFORESEEN):  # a subclass that takes or returns more
                    for tensor, maps in follow_rnn(call, self.links, self.maps):
                        self._labelled[tensor] = Labelled(maps, tensor.shape, False)
            if not self.links.closed:
                self._note_seen(call)

    def _note_seen(self, call: ModuleCall) -> None:
        passed = tensors_in((call.args, call.kwargs, call.output))
        maps = {id(labels): labels for tensor in passed for labels in self.maps(tensor)}
        for each in filter(None, (call, call.parent)):
            if (node := self.links.tree.find(each.module)) is not None:
                self.links.used.add(node)
                self.links.seen[node] |= maps


class Escapes(Listener):
    """Pins the channels whose values leave torch, where no operator shows what becomes of them."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    def leave_function(self, call: FunctionCall) -> None:
        if call.name in ("numpy", "tolist", "__array__"):
            step = Step(call, self._follower.links, self._follower.find)
            with self._follower.real():
                step.pin(step.maps(call.args[0]), "and so leave torch")


def _fit(maps: Maps, tensor: Tensor) -> bool:
    return all(
        labels.ndim == tensor.ndim
        and all(
            ours == 1 or ours == its for ours, its in zip(labels.shape, tensor.shape, strict=True)
        )
        for labels in maps
    )
