"""Where a postponed random fill gets its numbers."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from trainprep._compat.torch import label_generator, label_or_state
from trainprep.core._construct.programs import Write
from trainprep.core._construct.watcher import unwatched
from trainprep.core._random import drawn_from


class Fill(Protocol):
    def __call__(self, tensor: Tensor, /, *, generator: torch.Generator | None) -> object: ...


class OwnSeeds:
    """Each fill takes one number from the global generator as its seed.

    Its values do not depend on when it runs, or on which other fills run at all.
    """

    def reserve(self, fill: Fill, like: Tensor) -> Write:
        """The write for a fill that the constructor asks for now. It always gives the same."""
        seed = int(torch.randint(1 << 32, (), device="cpu"))
        return lambda tensor: fill(tensor, generator=torch.Generator().manual_seed(seed))

    def catch_up(self) -> None:
        """Call it before anything else may draw from the global generator."""


@dataclass
class _Turn:
    fill: Fill
    #: A tensor without memory, of the layout that decides how many numbers the fill takes.
    like: Tensor
    #: The generator's state before it, or the turn that leaves it.
    before: "Tensor | _Turn"
    after: Tensor | None = None

    def __call__(self, tensor: Tensor) -> None:
        state = _state_after(self.before)
        self.after = drawn_from(state, lambda generator: self.fill(tensor, generator=generator))


def _state_after(last: Tensor | _Turn) -> Tensor:
    """Only drawing moves a generator on, so the turns that have not run do so on scratch memory."""
    waiting = []
    while isinstance(last, _Turn):
        waiting += [last] if last.after is None else []
        last = last.before if last.after is None else last.after
    if not waiting:
        return last
    with unwatched():
        size = max(turn.like.untyped_storage().nbytes() for turn in waiting)
        scratch = torch.UntypedStorage(size, device="cpu")
        for turn in reversed(waiting):
            like = turn.like
            turn(like.new_empty(0, device="cpu").set_(scratch, 0, like.shape, like.stride()))
    return _state_after(waiting[0])


class PlainStream(OwnSeeds):
    """Each fill gets the numbers that it gets in a plain constructor. Those before it run first.

    Meanwhile the global generator's state is a label for the last fill. So a constructor may seed
    the generator, or save and restore it.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def _last(self) -> Tensor | _Turn:
        found = label_or_state()
        return self._turns[found] if isinstance(found, int) else found

    def reserve(self, fill: Fill, like: Tensor) -> Write:
        like = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        turn = _Turn(fill, like, self._last())
        label_generator(len(self._turns))
        self._turns.append(turn)
        return turn

    def catch_up(self) -> None:
        with unwatched():
            torch.default_generator.set_state(_state_after(self._last()))
