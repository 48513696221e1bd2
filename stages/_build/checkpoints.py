"""Opening a weights file. Tensors are mapped, so their data is read only when it is used."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainprep.core._torch_file import NotPlain, Unreadable, read_torch_file
from trainprep.core._errors import RecipeError, did_you_mean, listing, problem

_FORMATS = "safetensors, a torch state dict, a Lightning checkpoint, or an index of shards"
_FOLDER_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
#: Where training scripts keep the weights, beside the optimizer's state.
_CONTAINERS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
_MAX_DEPTH = 8


def locate(name: str | Path) -> Path:
    """The file that `name` stands for. Raises ValueError, with hints on further lines."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        found = [path / each for each in _FOLDER_FILES if (path / each).is_file()]
        if found := found[:1] or sorted(path.glob("*.index.json")) or [*path.glob("*.safetensors")]:
            if len(found) == 1:
                return found[0]
            hint = f"Name one of them: {listing(sorted(each.name for each in found))}."
            raise ValueError(f"the folder {name} holds several weights files.\n{hint}")
        raise ValueError(f"the folder {name} holds no model.safetensors.\nName the file itself.")
    beside = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, beside)
    hint = hint if hint.startswith("Did") else f"A relative path starts at {Path.cwd()}."
    raise ValueError(f"there is no file {name}.\n{hint}")


class Checkpoint:
    """A file's tensors by dotted key, with nested mappings flattened."""

    def __init__(self, path: Path, key: str) -> None:
        self._key = key
        try:
            self.path = locate(path)
        except ValueError as error:
            raise RecipeError(problem(key, *str(error).splitlines())) from None
        content = self._shards() if self.path.suffix.lower() == ".json" else self._read(self.path)
        self.entries: dict[str, Any] = dict(_flattened(content, "", _MAX_DEPTH))
        if not any(isinstance(value, Tensor) for value in self.entries.values()):
            self._refuse(self.path, "holds no named tensors.", f"Give {_FORMATS}.")
        held = (name for name in _CONTAINERS if isinstance(content.get(name), Mapping))
        #: The start of the keys that are weights: `state_dict.` in a Lightning checkpoint.
        self.root = next((f"{name}." for name in held if self.below(f"{name}.")), "")

    def below(self, start: str) -> list[str]:
        """The rest of each key that has this start."""
        return [key[len(start) :] for key in self.entries if key.startswith(start)]

    def _shards(self) -> dict[str, Any]:
        try:
            places = json.loads(self.path.read_bytes())["weight_map"]
            files = {name: self.path.parent / name for name in places.values()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            self._refuse(self.path, "is not an index of shards: it has no readable `weight_map`.")
        if absent := [name for name, file in files.items() if not file.is_file()]:
            self._refuse(self.path, f"lists shards that are not beside it: {listing(absent)}.")
        shards = {name: self._read(file) for name, file in files.items()}
        for key, name in places.items():
            if key not in shards[name]:
                self._refuse(files[name], f"lacks {key!r}, which the index places there.")
        return {key: shards[name][key] for key, name in places.items()}

    def _read(self, path: Path) -> Mapping[str, Any]:
        try:
            with path.open("rb") as file:
                start = file.read(9)
            if start[8:] == b"{" or path.suffix == ".safetensors":
                return load_file(path)
            if not start.startswith((b"PK", b"\x80")):
                self._refuse(path, "is not a weights file.", f"Give {_FORMATS}.")
            content = read_torch_file(path, "skip_settings")
        except NotPlain as error:
            named = f" ({error.name})" if error.name else ""
            hint = "If you trust the file, open it yourself and save only its state_dict."
            self._refuse(path, f"holds pickled code{named}, which is never run.", hint)
        except (SafetensorError, OSError, Unreadable) as error:
            reason = str(error).partition("\n")[0][:200]
            self._refuse(path, "cannot be read: it may be truncated or damaged.", reason)
        return content if isinstance(content, Mapping) else {}

    def _refuse(self, path: Path, text: str, *hints: str) -> NoReturn:
        raise RecipeError(problem(self._key, f"{path} {text}", *hints)) from None


def _flattened(content: Mapping[Any, Any], start: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, Tensor) or str(name).endswith("_extra_state"):
            yield f"{start}{name}", value
        elif isinstance(value, Mapping) and depth:
            yield from _flattened(value, f"{start}{name}.", depth - 1)
