"""What a sweep says of itself while its jobs run."""

import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

from trainprep._report.terminal import printable, shown_path
from trainprep.core._errors import counted, listing

_BAR_WIDTH = 20


class SweepProgress:
    """A line whenever jobs have ended. A bar that is redrawn would fight with the jobs' output."""

    def __init__(self, total: int) -> None:
        #: Jobs whose results were there already.
        self.kept = 0
        self.is_silent = False
        self._total, self._launched, self._ended = total, 0, 0
        self._start: float | None = None

    def expect(self, jobs: int) -> None:
        self._launched += jobs
        self._start = self._start or time.monotonic()

    def show(self, ended: int) -> None:
        if ended <= self._ended or self._start is None or self.is_silent:
            return
        self._ended = ended
        done, total = self.kept + ended, max(self._total, self.kept + self._launched)
        text = f"{done:,} of {counted(total, 'job')} done"
        if done < total:
            seconds = (time.monotonic() - self._start) / ended * (total - done)
            text += f", about {_duration(seconds)} left"
        if sys.stderr.isatty():
            filled = _BAR_WIDTH * done // total
            text = f"[{'#' * filled:-<{_BAR_WIDTH}}] {text}"
        _say(text)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def show_resumed(kept: int, others: int, outdated: list[int]) -> None:
    _say(f"Resumed: {counted(kept, 'job')} had finished before.")
    if others:
        _say(f"The summary also has {counted(others, 'earlier job')} with other values.")
    if outdated:
        jobs = f"job{'s' if len(outdated) > 1 else ''} {listing(map(str, outdated))}"
        _say(f"The recipe, or a file that it names, has changed since {jobs}: kept, but left out.")


def show_how_to_resume(directory: Path) -> None:
    _say(f"To go on, repeat the command with --resume {shlex.quote(shown_path(directory))}")


def _say(text: str) -> None:
    # One write, and no library's lock: jobs are forked while a thread is in here.
    with suppress(OSError):
        print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)
