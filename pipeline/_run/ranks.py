"""Keeping the processes of one run in step."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from trainprep._compat.torch import default_store
from trainprep.core._errors import RecipeError, problem
from trainprep.core._lockstep import has_other_ranks, note_rank, portable

SEED_WAIT_SECONDS = 20.0
_seeds_asked: Counter[str] = Counter()


class Ranks:
    """One process alone."""

    @property
    def rank(self) -> int:
        return 0

    def exchange(self, value: Any = None) -> list[Any]:
        """Every rank's `value`. Raises the error of any rank that failed since the last call."""
        return [value]

    def abort(self, error: BaseException) -> None:
        """Make the other ranks raise `error` at their next exchange."""

    def from_first(self, compute: Callable[[], Any]) -> Any:
        """What `compute` gives on rank 0, the only rank that calls it."""
        return self.exchange(compute() if self.rank == 0 else None)[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank, all raise its error."""
        try:
            yield
        except Exception as error:
            self.abort(error)
            raise
        self.exchange()


class Group(Ranks):
    """The default process group. Each rank must make the same exchanges, or abort."""

    def __init__(self) -> None:
        self._ended = False

    @property
    def rank(self) -> int:
        return dist.get_rank() if is_distributed() else 0

    def exchange(self, value: Any = None) -> list[Any]:
        if not is_distributed():  # the Trainer has yet to form the group
            return [value]
        outcomes = self._gather(value, None)
        for rank, (_, error) in enumerate(outcomes):
            if error is not None:
                self._ended = True
                note_rank(error, rank)
                raise error
        return [value for value, _ in outcomes]

    def abort(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not self._ended:
            with suppress(RuntimeError):  # the others have gone already, and `error` is the news
                self._gather(None, portable(error))
            self._ended = True

    def _gather(self, value: Any, error: Exception | None) -> list[Any]:
        outcomes: list[Any] = [None] * dist.get_world_size()
        self._ended = True  # a collective that fails cannot be followed by another
        dist.all_gather_object(outcomes, (value, error))
        self._ended = False
        return outcomes


class Supervised(Group):
    """A group whose supervisor ends all ranks when one fails, without waiting for an exchange."""

    def abort(self, error: BaseException) -> None:
        pass


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def current_ranks() -> Ranks:
    """In torch's fake process group there is nobody to exchange with."""
    has_others = has_other_ranks() and dist.get_backend() != "fake"
    return Group() if has_others else Ranks()


def agreed_seed(ranks: Ranks, seed: int | None, stages: str) -> int:
    """The recipe's seed or else rank 0's, once all ranks turn out to have the same recipe."""
    first, *others = ranks.exchange((seed, stages, torch.initial_seed()))
    for rank, other in enumerate(others, 1):
        for index, key in enumerate(("seed", "stages")):
            if other[index] != first[index]:
                text = f"rank {rank} has another value than rank 0, and they make one model."
                raise RecipeError(problem(key, text, "Give every rank the same recipe."))
    return int(first[2] if seed is None else seed)


def first_ranks_seed(purpose: str) -> int | None:
    """Rank 0's `torch.initial_seed()` at its matching call; None if that call does not come.

    It goes through the group's store, not a collective, so that any rank may call it alone.
    """
    if not is_distributed() or dist.get_world_size() == 1:
        return torch.initial_seed()
    digest = hashlib.blake2b(purpose.encode(errors="replace"), digest_size=8).hexdigest()
    _seeds_asked[digest] += 1
    store, key = default_store(), f"trainprep/seed/{digest}/{_seeds_asked[digest]}"
    if dist.get_rank() == 0:
        store.set(key, str(torch.initial_seed()))
        return torch.initial_seed()
    deadline = time.monotonic() + SEED_WAIT_SECONDS
    with suppress(RuntimeError):  # the store ends with rank 0's process
        while time.monotonic() < deadline:
            if store.check([key]):
                return int(store.get(key))
            time.sleep(0.02)
    return None
