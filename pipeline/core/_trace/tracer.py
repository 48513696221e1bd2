"""The tracer: it tells listeners of each module, function and operator that a forward calls."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from trainprep._compat.torch import EagerDispatchMode, eager
from trainprep.core._errors import listener_errors
from trainprep.core._walk import Node, Tree


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One call of one of the model's modules. To keep it is to keep its tensors alive."""

    node: Node
    #: Which call of this module it is within the trace, from 0.
    number: int
    #: The call that this one was made in. None for the outermost.
    parent: "ModuleCall | None"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    #: False while the call runs, and if an exception ended it.
    returned: bool = False

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.node.value
        return module

    @property
    def path(self) -> str:
        return self.node.path


@dataclass(eq=False, slots=True)
class FunctionCall:
    """One call of a function, such as `F.linear`, or of an operator, such as `aten.addmm`."""

    function: Any
    #: The innermost module call. None outside the model.
    parent: ModuleCall | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None

    @property
    def name(self) -> str:
        """As in `linear`, `__add__` or `addmm.default`."""
        return getattr(self.function, "__name__", "")


class Listener:
    """Receives the events of a `trace`. Override those that you need: the others cost nothing.

    An event's `call` is the same object on entering and on leaving. Assign to `call.output` on
    leaving to replace the result. A trace does not report what its own listeners run.
    """

    def enter_module(self, call: ModuleCall) -> None:
        """A module is called. Its own pre-hooks have yet to run."""

    def enter_forward(self, call: ModuleCall) -> None:
        """The module's pre-hooks have run, and `call` has the arguments that its forward gets."""

    def leave_module(self, call: ModuleCall) -> None:
        """The module and its hooks are done. If one of them raised, `call.returned` is false."""

    def enter_function(self, call: FunctionCall) -> None:
        """Python code calls a torch function or a tensor's method. Those inside it are not seen."""

    def leave_function(self, call: FunctionCall) -> None:
        """The function has returned."""

    def enter_operator(self, call: FunctionCall) -> None:
        """An operator is about to run. A listener may replace `call.args` and `call.kwargs`."""

    def leave_operator(self, call: FunctionCall) -> None:
        """The operator has returned."""


@contextmanager
def trace(model: nn.Module, *listeners: Listener) -> Iterator[Tree]:
    """Tell `listeners`, in their order, of all that the block runs. Yields the model's tree.

    Compiled modules run eagerly, and no hook outlives the block. It undoes nothing else: to leave
    buffers and the random state as they were, trace inside `probe`.
    """
    tree, tracer = Tree(model), _Tracer(listeners)
    with ExitStack() as undo:
        undo.enter_context(eager())
        for node in tree.modules:
            tracer.hook(node, undo)
        if operators := tracer.handler("enter_operator", "leave_operator"):
            undo.enter_context(_Operators(operators))
        if functions := tracer.handler("enter_function", "leave_function"):
            undo.enter_context(_Functions(functions))
        yield tree


_Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_Events = list[Callable[[Any], None]]


class _Hook(partial[Any]):
    """A hook that does nothing in a copy of its module, from which no trace would remove it."""

    def __reduce__(self) -> Any:
        return partial, (_ignore,)


def _ignore(*arguments: Any) -> None:
    pass


class _Thread(threading.local):
    """Where one thread is. A forward may run its branches side by side."""

    def __init__(self) -> None:
        #: The open calls, each with the exception that was being handled when it began.
        self.stack: list[tuple[ModuleCall, BaseException | None]] = []
        self.in_listener = False


class _Tracer:
    def __init__(self, listeners: tuple[Listener, ...]) -> None:
        self._listeners = listeners
        self._enters, self._leaves = self._events("enter_module"), self._events("leave_module")
        self._forwards = self._events("enter_forward")
        self._counts: Counter[Node] = Counter()
        self._thread = _Thread()
        self._first_stack = self._thread.stack

    def _events(self, name: str) -> _Events:
        methods = (getattr(listener, name) for listener in self._listeners)
        return [m for m in methods if getattr(m, "__func__", None) is not getattr(Listener, name)]

    def _tell(self, events: _Events, call: ModuleCall | FunctionCall) -> None:
        self._thread.in_listener = True
        try:
            for event in events:
                event(call)
        except Exception as error:
            listener_errors.get([]).append(error)
            raise
        finally:
            self._thread.in_listener = False

    @property
    def _innermost(self) -> ModuleCall | None:
        """Another thread's outermost call counts as made in the tracing thread's innermost."""
        stack = self._thread.stack or self._first_stack[-1:]
        return stack[-1][0] if stack else None

    def hook(self, node: Node, undo: ExitStack) -> None:
        # Through the class, since a scripted module refuses what its Python call does support.
        before = partial(nn.Module.register_forward_pre_hook, node.value, with_kwargs=True)
        after = partial(nn.Module.register_forward_hook, node.value, always_call=True)
        undo.callback(before(_Hook(self._enter, node), prepend=True).remove)
        if self._forwards:
            undo.callback(before(_Hook(self._start_forward)).remove)
        undo.callback(after(_Hook(self._leave, node)).remove)

    def _enter(self, node: Node, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._thread.in_listener:
            call = ModuleCall(node, self._counts[node], self._innermost, args, kwargs)
            self._counts[node] += 1
            self._thread.stack.append((call, sys.exception()))
            self._tell(self._enters, call)

    def _start_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._thread.in_listener and (call := self._innermost) is not None:
            call.args, call.kwargs = args, kwargs
            self._tell(self._forwards, call)

    def _leave(self, node: Node, module: nn.Module, args: Any, output: Any) -> Any:
        stack = self._thread.stack
        if self._thread.in_listener or not stack or stack[-1][0].node is not node:
            return None
        call, handled = stack.pop()
        # After an error, torch calls this hook from its `except` block.
        call.returned = handled is sys.exception()
        call.output = output
        self._tell(self._leaves, call)
        return call.output

    def handler(self, enter: str, leave: str) -> _Handler | None:
        """What runs a function or an operator between two events. None if nobody listens."""
        enters, leaves = self._events(enter), self._events(leave)

        def handle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self._thread.in_listener:
                return function(*args, **kwargs)
            call = FunctionCall(function, self._innermost, args, kwargs)
            self._tell(enters, call)
            call.output = function(*call.args, **call.kwargs)
            self._tell(leaves, call)
            return call.output

        return handle if enters or leaves else None


class _Functions(TorchFunctionMode):
    def __init__(self, handle: _Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class _Operators(EagerDispatchMode):
    def __init__(self, handle: _Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})
