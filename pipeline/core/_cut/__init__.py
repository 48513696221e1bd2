"""Cutting a model between feeds and fetches, while it keeps its own forward."""

from trainprep.core._cut.placeholder import CutError, is_placeholder
from trainprep.core._cut.surgery import needs_runtime, rearm

__all__ = [
    "CutError",
    "is_placeholder",
    "needs_runtime",
    "rearm",
]
