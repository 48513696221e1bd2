"""Cutting a model between feeds and fetches, while it keeps its own forward."""

from trainprep.core._cut.placeholder import CutError, is_placeholder
from trainprep.core._cut.surgery import follow_moves, needs_runtime

__all__ = ["CutError", "follow_moves", "is_placeholder", "needs_runtime"]
