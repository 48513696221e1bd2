"""A caller's constructor whose fills are being held, and which `prepare` takes by surprise."""

from collections.abc import Callable
from contextvars import ContextVar

#: Ends the recording that is under way, and gives all tensors their values.
give_up: ContextVar[Callable[[], None] | None] = ContextVar("give_up", default=None)


def stop_recording() -> None:
    if (stop := give_up.get()) is not None:
        stop()
