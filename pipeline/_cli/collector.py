"""Python's garbage collector, in a process that is the command's own.

The libraries make a million objects as they are imported, and all of them last. At its usual pace
the collector would spend a fifth of the start-up on looking at them again and again, and as
much on taking them apart at the exit.
"""

import atexit
import gc
import inspect
import os
import sys
import sysconfig
from importlib.machinery import ModuleSpec

#: The folders of Python's own and of installed packages.
INSTALLED = tuple(
    sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")
)
_usual: list[tuple[int, int, int]] = []


def slow_down() -> None:
    _usual.append(gc.get_threshold())
    gc.set_threshold(200_000)


def catch_up(names_own_code: bool) -> None:
    """Call it after the imports: from here on, garbage may hold tensors. What exists is let be."""
    if _usual:
        gc.freeze()
        atexit.register(gc.unfreeze if names_own_code else _release_for_own_code)
        gc.set_threshold(*_usual[0])
        _usual.clear()


def _release_for_own_code() -> None:
    """A user's module may count on the last collection, as for a file that it has left open."""
    for module in list(sys.modules.values()):
        # Not `getattr`, which makes a lazy module load.
        spec = inspect.getattr_static(module, "__spec__", None)
        if not (isinstance(spec, ModuleSpec) and spec.has_location):
            continue
        if not (str(spec.origin).startswith(INSTALLED) or spec.name.split(".")[0] == "trainprep"):
            gc.unfreeze()
            return
