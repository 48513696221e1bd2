"""Regular expressions with a time limit, which `re` lacks."""

import math
import re
import time
from collections.abc import Callable
from typing import Any

from trainprep.core._errors import RecipeError, problem

SECONDS, SECONDS_PER_NAME = 2.0, 0.001
MAX_REPEATS = 100_000


def full_matcher(pattern: str) -> Callable[[str], object]:
    """A test for whole texts, as `re.fullmatch` is. Raises re.error for a wrong pattern."""
    return _timed(pattern, "fullmatch")


def replacer(pattern: str, new: str) -> Callable[[str], tuple[str, int]]:
    """Gives a text's replacement and the number of matches, as `re.subn` does. Raises re.error."""
    replace = _timed(pattern, "subn", new)
    try:
        re.sub(pattern, new, "")
    except IndexError as error:  # an unknown group's name
        raise re.error(str(error)) from None
    return replace


def _timed(pattern: str, method: str, *arguments: str) -> Callable[[str], Any]:
    import regex  # here, so that a prepared model's pickle opens with torch alone

    if _repeats(pattern) > MAX_REPEATS:
        raise re.error(f"it repeats too much, more than {MAX_REPEATS:,} times")
    try:
        re.compile(pattern)  # the syntax is Python's, without what `regex` adds
        compiled = regex.compile(pattern)
    except (OverflowError, RecursionError):
        raise re.error("it repeats or nests too much") from None
    except regex.error as error:
        raise re.error(str(error)) from None
    seconds_left, call = SECONDS, getattr(compiled, method)

    def matches(text: str) -> object:
        nonlocal seconds_left
        started = time.thread_time()
        try:
            found = call(*arguments, text, timeout=max(seconds_left, 0), concurrent=False)
        except TimeoutError:
            slow = f"The pattern {pattern!r} takes more than {SECONDS:g} s to match, the limit."
            hint = "Write it with fewer repeats, and none inside another."
            raise RecipeError(problem("", slow, hint)) from None
        seconds_left += SECONDS_PER_NAME - (time.thread_time() - started)
        return found

    return matches


def _repeats(pattern: str) -> int:
    """A bound on the copies that `regex` makes for counts such as `{80}`, before its clock runs."""
    counts = re.findall(r"(\)\s*)?\{(\d{1,20})[,}]", pattern)
    of_groups = math.prod(max(int(count), 1) for group, count in counts if group)
    return of_groups * max([1, *(int(count) for group, count in counts if not group)])
