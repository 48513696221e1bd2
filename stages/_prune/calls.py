"""Following the module calls of one forward."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from trainprep.core._batch import Batch
from trainprep.core._random import derive_seed, reseed
from trainprep.core._values import tensors_in
from trainprep.core._walk import Node, Tree


@dataclass(eq=False)
class Call:
    path: str
    #: Which call of this module it is, from 0.
    number: int
    #: Its place among all calls, by start. The calls inside it are those up to `end`.
    index: int
    parent: "Call | None"
    end: int = 0
    returned: bool = False
    #: How many times it has drawn random numbers or called a module.
    steps: int = 0
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, int]:
        return self.path, self.number

    def __str__(self) -> str:
        return repr(self.path) if self.path else "the model's own forward"

    def outward(self) -> Iterator["Call"]:
        """This call, then those around it."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


class CallLog:
    """Numbers the calls of a forward. The root's call is there from the start."""

    def __init__(self, tree: Tree, seed: int = 0) -> None:
        self.tree, self.seed = tree, seed
        self.call = Call("", 0, 0, None)
        self.calls = [self.call]
        self._counts: Counter[str] = Counter()

    def entered(self, module: nn.Module) -> None:
        """`self.call` has just begun."""

    def returning(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        """`self.call` is about to return `output`. Anything but None is returned instead."""

    def resumed(self) -> None:
        """`self.call` goes on, after a call that it made."""

    def reseed(self) -> None:
        """Make what is drawn next independent of the draws that a cut skips."""
        self.call.steps += 1
        reseed(derive_seed(self.seed, self.call.key, self.call.steps))

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for node in self.tree.modules[1:]:
                if not isinstance(module := node.value, torch.jit.ScriptModule):
                    before, after = partial(self._before, node), partial(self._after, node)
                    hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
                    hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
            try:
                yield
            finally:
                self._leave_to("")
                self.call.end = len(self.calls)

    def _before(self, node: Node, module: nn.Module, args: Any) -> None:
        self.call = Call(node.path, self._counts[node.path], len(self.calls), self.call)
        self._counts[node.path] += 1
        self.calls.append(self.call)
        self.entered(module)

    def _after(self, node: Node, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        self._leave_to(node.path)
        call = self.call
        call.end, call.returned = len(self.calls), True
        output = self.returning(module, (args, kwargs), output)
        self.call = call.parent or call
        self.resumed()
        return output

    def _leave_to(self, path: str) -> None:
        """Close the calls that an exception ended."""
        while self.call.path != path and self.call.parent is not None:
            self.call.end, self.call = len(self.calls), self.call.parent


@contextmanager
def without_fused_attention() -> Iterator[None]:
    """In eval mode torch's attention layers may run one fused kernel, and call no module."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class _Shapes(CallLog):
    def returning(self, module: nn.Module, arguments: Any, output: Any) -> None:
        sizes = [tensor.shape for tensor in tensors_in(output)]
        self.call.notes["shapes"] = [[n if type(n) is int else None for n in s] for s in sizes]


def module_calls(model: nn.Module, batch: Batch) -> dict[str, list[list[list[int | None]]]]:
    """The values that a cut can name: by path, each call's output shapes (None is unknown).

    This runs the model, so call it inside `probe` or `fake_forward`.
    """
    log = _Shapes(Tree(model, tensors=False))
    with log.following(), without_fused_attention(), torch.no_grad():
        batch.run(model)
    found: dict[str, list[Any]] = {}
    for call in log.calls:
        if call.returned:
            found.setdefault(call.path, []).append(call.notes["shapes"])
    return found
