"""Stages as Lightning callbacks."""

from typing import TYPE_CHECKING, Any

from trainprep._lightning.checkpoints import replay
from trainprep._lightning.hooks import stage_callbacks

if TYPE_CHECKING:
    from trainprep._lightning.public import Callback, callbacks

__all__ = ["Callback", "callbacks", "replay", "stage_callbacks"]

if not TYPE_CHECKING:
    # The public classes import both Lightning packages, and the command needs only one.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from trainprep._lightning import public

        return getattr(public, name)
