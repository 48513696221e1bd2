"""What counts as a spike in a series of losses or of gradient norms."""

import statistics
from dataclasses import dataclass, field

_WINDOW, _WARM_UP = 50, 5
# A value that has come near zero moves by large factors for no bad reason: one hard sample is
# enough. So its usual size is never below this share of the largest that it has had, nor below
# `_TINY`.
_SHARE_OF_PEAK = {"loss": 0.25, "gradient norm": 0.5}
_TINY = 1e-3


@dataclass
class Series:
    """The recent values of one quantity. It holds plain data, for a checkpoint."""

    name: str
    recent: list[float] = field(default_factory=list)
    #: The greatest magnitude that the median has had.
    peak: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.recent)

    def add(self, value: float) -> None:
        self.recent = [*self.recent[1 - _WINDOW :], value]
        if len(self.recent) >= _WARM_UP:
            self.peak = max(self.peak, abs(self.median))

    def limit(self, factor: float) -> float | None:
        """The greatest value that is no spike. None until there is a history."""
        if len(self.recent) < _WARM_UP:
            return None
        median, floor = self.median, max(self.peak * _SHARE_OF_PEAK[self.name], _TINY)
        size = max(abs(median), max(self.recent) - median, floor)
        return median + (factor - 1) * size
