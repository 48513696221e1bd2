"""Python's garbage collector, in a process that is the command's own.

The libraries make a million objects as they are imported, and all of them last. At its usual pace
the collector would spend a fifth of the start-up on looking at them again and again.
"""

import atexit
import gc

_usual: list[tuple[int, int, int]] = []


def slow_down() -> None:
    _usual.append(gc.get_threshold())
    gc.set_threshold(200_000)


def catch_up() -> None:
    """Call it after the imports: from here on, garbage may hold tensors. What exists is let be."""
    if _usual:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or a file that a user's module left open is not flushed
        gc.set_threshold(*_usual[0])
        _usual.clear()
