"""Progress of a long loop, on stderr: a bar on a terminal, and elsewhere a line now and then."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")
_QUIET_SECONDS = 0.5
#: Between two lines in a log.
LINE_SECONDS = 15.0


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    total = len(items) if total is None and isinstance(items, Sized) else total
    return (_as_bar if sys.stderr.isatty() else _as_lines)(items, label, total)


def time_left(seconds: float, done: int, to_do: int) -> str:
    """`0:01:30 left`, if `done` items took `seconds`."""
    return f"{timedelta(seconds=round(seconds * to_do / done))} left"


def _as_bar(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    task, start = bar.add_task(label, total=total), time.monotonic()
    try:
        for item in items:
            if time.monotonic() - start > _QUIET_SECONDS:
                bar.start()
            yield item
            bar.advance(task)
    finally:
        if bar.live.is_started:
            bar.stop()


def _as_lines(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    start = shown = time.monotonic()
    for done, item in enumerate(items):
        if done and (now := time.monotonic()) - shown >= LINE_SECONDS:
            text, shown = f"{label}: {done:,}", now
            if total is not None and total > done:
                text += f" of {total:,}, {time_left(now - start, done, total - done)}"
            print(text, file=sys.stderr, flush=True)
        yield item
