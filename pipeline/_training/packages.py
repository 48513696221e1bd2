"""Lightning comes as two packages, whose classes do not mix. A run uses the one its parts use."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from trainprep._recipe.targets import locate, targets_in
from trainprep.core._walk import unwrap

STANDALONE, UNIFIED = "pytorch_lightning", "lightning.pytorch"

# Bases for our own classes. `bound` adds the real one of the same name, from the run's package.
if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
    from pytorch_lightning import LightningDataModule as LightningDataModule
    from pytorch_lightning import LightningModule as LightningModule
    from pytorch_lightning.callbacks import Checkpoint as Checkpoint
else:
    Callback = type("Callback", (), {})
    Checkpoint = type("Checkpoint", (), {})
    LightningDataModule = type("LightningDataModule", (), {})
    LightningModule = type("LightningModule", (), {})


def package_of(value: object) -> str | None:
    """The package that a class, or an object's class, derives from."""
    bases = (value if isinstance(value, type) else type(value)).__mro__
    homes = {cls.__module__.partition(".")[0] for cls in bases}
    return STANDALONE if STANDALONE in homes else UNIFIED if "lightning" in homes else None


def package_for(module: Any, data: Any, trainer: dict[str, Any]) -> str:
    """The package of the user's LightningModule; else of the Trainer's parts; else of the data."""
    if module is not None:
        return package_of(unwrap(module)) or STANDALONE
    for key, target in targets_in(trainer, "trainer"):
        if package := package_of(locate(target, key)):
            return package
    return package_of(data) or STANDALONE


@functools.cache
def bound(mixin: Any, package: str) -> Any:
    """`mixin` as a subclass of the class in `package` that its base stands for."""
    home, name = importlib.import_module(package), mixin.__base__.__name__
    base = getattr(home.callbacks if mixin.__base__ is Checkpoint else home, name)
    reduce = {"__reduce_ex__": lambda self, _: (_blank, (mixin, package), self.__getstate__())}
    return type(mixin.__name__, (mixin, base), {"__module__": mixin.__module__, **reduce})


def _blank(mixin: Any, package: str) -> Any:
    """Pickle cannot find a class that `bound` made by its name, so it makes it again."""
    return object.__new__(bound(mixin, package))
