"""The built-in stages. A recipe names them by kind."""

import importlib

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
    "verify": "Verify",
    "guard": "Guard",
}
#: The guard measures with verify's listeners and rules, so it lives in that folder.
_HOMES = {"guard": "_verify.guard"}


def kinds() -> list[str]:
    return list(_KINDS)


def stage_class(kind: str) -> type[Stage]:
    """The class of a kind. Kind `x` lives in the module `_x`, imported on first use."""
    home = _HOMES.get(kind, f"_{kind}")
    cls: type[Stage] = getattr(importlib.import_module(f"{__name__}.{home}"), _KINDS[kind])
    return cls
