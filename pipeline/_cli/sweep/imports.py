"""Importing libraries once, in the process that a sweep's jobs are forked from."""

import importlib.util
import pkgutil
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress

from trainprep._cli.collector import INSTALLED


def import_libraries(names: Iterable[str]) -> None:
    """Import the dotted names of trainprep and of installed packages. The user's own are left."""
    from trainprep.core._random import isolated_rng

    with warnings.catch_warnings(), isolated_rng():
        warnings.simplefilter("ignore")
        for name in names:
            with suppress(Exception):  # the job that needs it will say what is wrong
                if name not in sys.modules and _is_library(name.partition(".")[0]):
                    pkgutil.resolve_name(name)


def _is_library(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return package == "trainprep" or bool(spec and str(spec.origin).startswith(INSTALLED))
