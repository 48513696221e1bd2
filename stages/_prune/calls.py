"""Following the module calls of one forward, with random draws that a cut cannot shift."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trainprep.core import FunctionCall, Listener, ModuleCall
from trainprep.core._random import derive_seed, reseed

#: A module's call: its canonical path, and its number from 0.
Key = tuple[str, int]
#: In place of an outline: no stand-in can be made for the output.
NO_OUTLINE = ""


@dataclass(eq=False)
class RecordedCall:
    """What is kept of a module's call. Unlike a `ModuleCall`, it holds no tensor."""

    path: str
    number: int
    #: Its place among all calls, by start. The calls inside it are those up to `end`.
    index: int
    parent: "RecordedCall | None"
    end: int = 0
    returned: bool = False
    #: How many times it has drawn random numbers or called a module.
    steps: int = 0
    returns_tensors: bool = False
    #: Its output as a `SkippedForward` would make it.
    outline: Any = NO_OUTLINE
    #: Whether it ran in a reentrant checkpoint, whose graph appears only during the backward.
    reentrant: bool = False

    @property
    def key(self) -> Key:
        return self.path, self.number

    def __str__(self) -> str:
        return repr(self.path) if self.path else "the model's own forward"

    def outward(self) -> Iterator["RecordedCall"]:
        """This call, then those around it."""
        call: RecordedCall | None = self
        while call is not None:
            yield call
            call = call.parent


class Reseeder(Listener):
    """Reseeds at every module call and every draw, so that a skipped dropout shifts no other."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        #: The innermost call. The model's own is there from the start.
        self.current = RecordedCall("", 0, 0, None)
        self.calls = [self.current]

    def enter_module(self, call: ModuleCall) -> None:
        if is_cuttable(call):
            self.current = RecordedCall(call.path, call.number, len(self.calls), self.current)
            self.calls.append(self.current)
        self._reseed()

    def leave_module(self, call: ModuleCall) -> None:
        if is_cuttable(call):
            self.current.end, self.current.returned = len(self.calls), call.returned
            self.current = self.current.parent or self.current
        self._reseed()

    def enter_operator(self, call: FunctionCall) -> None:
        if torch.Tag.nondeterministic_seeded in getattr(call.function, "tags", ()):
            self._reseed()
            if call.kwargs.get("generator") is not None:
                call.kwargs = {**call.kwargs, "generator": None}

    def _reseed(self) -> None:
        self.current.steps += 1
        reseed(derive_seed(self.seed, self.current.key, self.current.steps))


def is_cuttable(call: ModuleCall) -> bool:
    """False for the model itself, and for a scripted part, which counts as its caller's code."""
    return bool(call.path) and not isinstance(call.module, torch.jit.ScriptModule)
