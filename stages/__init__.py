"""The built-in stages. A recipe names them by kind."""

import importlib

from trainprep._protocol import Stage

_KINDS = {
    "build": "Build",
    "init": "Init",
    "setattr": "SetAttr",
    "replace": "Replace",
    "prune": "Prune",
    "head": "Head",
    "verify": "Verify",
}


def kinds() -> list[str]:
    return list(_KINDS)


def stage_class(kind: str) -> type[Stage]:
    """The class of a kind. Kind `x` lives in the module `_x`, imported on first use."""
    cls: type[Stage] = getattr(importlib.import_module(f"{__name__}._{kind}"), _KINDS[kind])
    return cls
