"""The built-in stages. A recipe names them by kind."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from trainprep._protocol import Options

if TYPE_CHECKING:
    from trainprep._protocol import Stage

_KINDS = {
    "build": "Build",
    "init": "Init",
    "setattr": "SetAttr",
    "replace": "Replace",
    "prune": "Prune",
    "narrow": "Narrow",
    "sparsify": "Sparsify",
    "head": "Head",
    "lora": "Lora",
    "mup": "Mup",
    "verify": "Verify",
    "guard": "Guard",
}
#: The guard measures with verify's listeners and rules, so it lives in that folder.
_HOMES = {"guard": "_verify.guard"}


def kinds() -> list[str]:
    return list(_KINDS)


def stage_class(kind: str) -> "type[Stage]":
    """The class of a kind. Kind `x` lives in the package `_x`, imported on first use."""
    cls: type[Stage] = getattr(importlib.import_module(_home(kind)), _KINDS[kind])
    return cls


def options_of(kind: str) -> type[Options]:
    """The keys of a kind. Those of the class `X` are `XOptions`, in its package's `options`.

    That file needs no torch, but the package does. So a process that is still without torch, as
    the command is while it checks a recipe, imports the file alone.
    """
    if "torch" in sys.modules:
        return stage_class(kind).Options
    with _hollow(_home(kind)):
        module = importlib.import_module(f"{_home(kind)}.options")
    options: type[Options] = getattr(module, f"{_KINDS[kind]}Options")
    return options


def _home(kind: str) -> str:
    return f"{__name__}.{_HOMES.get(kind, f'_{kind}')}"


@contextmanager
def _hollow(package: str) -> Iterator[None]:
    """In the block, a package's files can be imported without running its `__init__`."""
    with ExitStack() as undo:
        if package not in sys.modules:
            undo.enter_context(_hollow(package.rpartition(".")[0]))
            spec = importlib.util.find_spec(package)
            assert spec is not None
            sys.modules[package] = importlib.util.module_from_spec(spec)
            undo.callback(sys.modules.pop, package)
        yield
