"""One thread at a time prepares a model: stages seed the global generators and patch torch."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    """Hold the process's lock, for a block or as a decorator. The holder may take it again."""
    with _lock:
        yield


def _renew() -> None:
    """A fork copies the lock, but not the thread that would release it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
