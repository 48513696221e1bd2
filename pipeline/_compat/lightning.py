"""Lightning's private names, stack frames and patches. Importing it imports no Lightning."""

import ast
import functools
import importlib.util
from pathlib import Path

#: Where `save_hyperparameters` keeps a module's arguments, and a deep copy of them.
SAVED_HYPERPARAMETERS = frozenset({"_hparams", "_hparams_initial"})

_CORES = ("pytorch_lightning.core", "lightning.pytorch.core")


def is_default_hook(owner: object, hook: str) -> bool:
    """Whether a class's or an object's `hook` is the one that Lightning's base classes define."""
    method = getattr(owner, hook, None)
    home = getattr(method, "__module__", None) or ""
    # `LightningDataModule.from_datasets` makes real hooks inside Lightning's own module.
    return home.startswith(_CORES) and "<locals>" not in getattr(method, "__qualname__", "")


def overrides(owner: object, hook: str) -> bool:
    """Whether a class or an object has `hook`, and not just Lightning's default for it."""
    return getattr(owner, hook, None) is not None and not is_default_hook(owner, hook)


@functools.cache
def trainer_arguments() -> list[str]:
    """The Trainer's argument names, read from its source: importing it takes seconds."""
    spec = importlib.util.find_spec("pytorch_lightning")
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).parent.joinpath("trainer", "trainer.py").read_bytes()
    trainer = next(n for n in ast.parse(source).body if getattr(n, "name", "") == "Trainer")
    init = next(
        n for n in ast.walk(trainer) if isinstance(n, ast.FunctionDef) and n.name == "__init__"
    )
    return [argument.arg for argument in init.args.kwonlyargs]
