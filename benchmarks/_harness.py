"""Paired timing, and the table that every benchmark prints."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One measured ratio. A row without a bound is there for comparison."""

    work: str
    ratio: float
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def missed(self) -> bool:
        too_high = self.at_most is not None and self.ratio > self.at_most
        return too_high or (self.at_least is not None and self.ratio < self.at_least)

    def __str__(self) -> str:
        bounds = (("<=", self.at_most), (">=", self.at_least))
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        verdict = "" if not target else "MISSED" if self.missed else "met"
        return f"{self.work:<64} {self.ratio:>7.2f} {target:>8} {verdict:<6} {self.detail}"


def median_seconds(
    *works: Callable[[], object],
    rounds: int,
    warmup: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """The median time of each work. They take turns, so that drift reaches all alike."""
    times: list[list[float]] = [[] for _ in works]
    for turn in range(warmup + rounds):
        for step in range(len(works)):
            index = (turn + step) % len(works)
            gc.collect()
            start = clock()
            works[index]()
            times[index].append(clock() - start)
    return [statistics.median(each[warmup:]) for each in times]
