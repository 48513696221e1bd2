"""Opening a file that `torch.save` wrote, without running the code that a pickle may name."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, Literal

import torch

from trainprep._compat.torch import refused_global


class Unreadable(Exception):
    """The file is missing, truncated or damaged. The message is torch's."""


class NotPlain(Unreadable):
    """The file's pickle holds more than tensors and plain data."""

    #: The class or function that it names. None if torch did not get that far.
    name: str | None = None


class _Skipped:
    """Stands in for a settings object, so that none of its code runs."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


# What hyperparameters and metrics are commonly saved as.
_SETTINGS = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "typing": "Any",
    "builtins": "bool dict float int list str",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
}
_STAND_INS: list[Any] = [
    (lambda *args: {}, "collections.defaultdict"),
    *((_Skipped, f"{at}.{name}") for at, names in _SETTINGS.items() for name in names.split()),
]


def read_torch_file(
    path: Path, objects: Literal["refuse", "skip_settings", "trust"], *, mapped: bool = True
) -> Any:
    """The file's content, on the CPU. Raises Unreadable.

    Args:
        objects: what to do with pickled objects. `skip_settings` puts empty stand-ins in the place
            of the common settings objects, and refuses others. Only `trust` runs their code.
        mapped: map the tensors where the format allows it, so that unused data is never read.
    """
    mapped = mapped and zipfile.is_zipfile(path)
    try:
        with torch.serialization.safe_globals(_STAND_INS if objects == "skip_settings" else []):
            return torch.load(path, "cpu", weights_only=objects != "trust", mmap=mapped)
    except pickle.UnpicklingError as error:
        refusal = NotPlain(str(error))
        refusal.name = refused_global(error)
        raise refusal from error
    except Exception as error:  # a damaged pickle can raise anything
        raise Unreadable(str(error)) from error
