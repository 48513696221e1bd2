"""Blocks that all ranks run together, where one that raises would leave the others waiting.

Before each of the block's collectives, and at its end, the ranks compare where they are. So no rank
starts a collective that another will not join, and no backend's timeout has to end it.
"""

import pickle
import textwrap
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from trainprep._compat.shards import BeforeCollectives
from trainprep.core._errors import TrainprepError


class OutOfStep(TrainprepError):
    """No rank has failed, but they came to different collectives."""


class _Interrupt(BaseException):
    """Takes a rank out of the block, past whatever handles errors in a forward."""


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def exchange_device() -> torch.device:
    """Where the default group takes its tensors."""
    accelerator = torch.accelerator.current_accelerator()
    takes_cpu = any(name in dist.get_backend() for name in ("gloo", "cpu", "fake"))
    if takes_cpu or accelerator is None or not torch.accelerator.is_available():
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def gathered(value: Any, group: Any = None) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def portable(error: Exception) -> Exception:
    """The error, or its text if it does not survive pickling."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return TrainprepError(f"{type(error).__name__}: {error}")
    return copy


def note_rank(error: BaseException, rank: int) -> None:
    """Say where an error was raised, unless it came from another rank."""
    if not any(note.startswith("Raised on rank") for note in getattr(error, "__notes__", ())):
        error.add_note(f"Raised on rank {rank}.")


class _RollCall:
    def __init__(self) -> None:
        self.same_passes, self.collectives = False, 0
        self._depth, self._is_meeting = 0, False
        #: Once the ranks have parted: the depth of the block that they were all in, and why.
        self._parted: tuple[int, Exception] | None = None

    def announce(self, operator: str) -> None:
        if not self._is_meeting:
            self.collectives += 1
            if not self._meet(operator):
                raise _Interrupt

    def _meet(self, place: str, error: Exception | None = None) -> bool:
        """Whether all ranks are at this place. Ranks that have parted do not wait again."""
        if self._parted is not None:
            return False
        self._is_meeting = True
        try:
            mark = zlib.crc32(f"{self._depth} {place}".encode())
            ends = torch.tensor([mark, -mark], device=exchange_device())
            dist.all_reduce(ends, dist.ReduceOp.MAX)
            if ends.tolist() == [mark, -mark]:
                return True
            depths, places, errors = zip(
                *gathered((self._depth, place, error and portable(error))), strict=True
            )
        finally:
            self._is_meeting = False
        self._parted = min(depths), _reason(places, errors)
        return False

    @contextmanager
    def block(self, always_meets: bool) -> Iterator[None]:
        before, own = self.collectives, None
        self._depth += 1
        try:
            try:
                yield
            except _Interrupt:
                pass
            except Exception as error:
                own = error
            if always_meets or self.collectives > before:
                # After a failed assertion a GPU joins nothing more, and `own` is the news.
                with suppress(RuntimeError) if own else nullcontext():
                    self._meet(f"raised {type(own).__name__}" if own else "the end", own)
            if self._parted is not None:
                depth, reason = self._parted
                if depth < self._depth:
                    raise _Interrupt
                self._parted, own = None, own or reason
            if own is not None:
                raise own
        finally:
            self._depth -= 1


def _reason(places: tuple[str, ...], errors: tuple[Exception | None, ...]) -> Exception:
    for rank, error in enumerate(errors):
        if error is not None:
            note_rank(error, rank)
            return error
    rank = next((rank for rank, place in enumerate(places) if place != places[0]), 1)
    first, other = (textwrap.shorten(places[at], 160, placeholder=" ...") for at in (0, rank))
    return OutOfStep(
        f"the ranks went different ways: rank 0 came to {first}, and rank {rank} to {other}. "
        "All ranks must call the same layers, where those hold collectives."
    )


_running: ContextVar[_RollCall | None] = ContextVar("roll_call", default=None)


@contextmanager
def lockstep(*, same_passes: bool = False) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. Every rank must enter it.

    Args:
        same_passes: whether all ranks also enter each `one_pass`, even one without collectives.
    """
    if not has_other_ranks():
        yield
        return
    with ExitStack() as undo:
        outer = _running.get()
        roll_call = outer or _RollCall()
        undo.callback(_running.reset, _running.set(roll_call))
        undo.callback(setattr, roll_call, "same_passes", roll_call.same_passes)
        roll_call.same_passes = same_passes
        undo.enter_context(roll_call.block(always_meets=True))
        if outer is None:
            undo.enter_context(BeforeCollectives(roll_call.announce))
        yield


@contextmanager
def one_pass() -> Iterator[None]:
    """Inside `lockstep`: a forward or a backward, whose error the caller may catch and go on."""
    if (roll_call := _running.get()) is None:
        yield
        return
    with roll_call.block(always_meets=roll_call.same_passes):
        yield
