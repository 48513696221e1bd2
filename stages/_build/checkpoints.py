"""Opening a weights file. Tensors are mapped, so their data is read only when it is used."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from trainprep._compat.torch import versions_of
from trainprep._protocol.plain import decoded
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._shard_folder import in_memory, read_shard_folder
from trainprep.core._torch_file import Unreadable, other_content, read_torch_file, why_unreadable
from trainprep.core._unpickler import StandIn, stand_ins
from trainprep.stages._build.location import locate
from trainprep.stages._build.slices import OLD_FORMAT, Slices

_FORMATS = "safetensors, a torch state dict, a Lightning checkpoint, or an index of shards"
#: Where training scripts keep the weights, beside the optimizer's state.
_CONTAINERS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
_MAX_DEPTH = 8


class Checkpoint:
    """A file's tensors by dotted key, with nested mappings flattened."""

    def __init__(self, path: Path, key: str, slices: Slices | None = None) -> None:
        self._key = key
        #: Set if the model is going to be sharded.
        self.slices = slices
        try:
            self.path = locate(path)
        except ValueError as error:
            raise RecipeError(problem(key, *str(error).splitlines())) from None
        #: Those that were opened: an index has several.
        self.files: list[Path] = []
        with slices.reads.following() if slices else nullcontext():
            is_index = self.path.suffix.lower() == ".json"
            content = self._shards() if is_index else self._read(self.path)
        #: Tensors and extra state.
        self.entries: dict[str, Any] = {}
        #: Other values, which only a layer's own loader can use.
        self.plain: dict[str, Any] = {}
        #: By key, the class of each object, whose stand-in no loader is given.
        self.objects: dict[str, str] = {}
        #: The version numbers of the saved layers, by the start of their keys.
        self.versions: dict[str, Any] = {}
        self._flatten(content, "", _MAX_DEPTH)
        self._refuse_a_pickled_model(content)
        if not any(isinstance(value, Tensor) for value in self.entries.values()):
            self._refuse(self.path, "holds no named tensors.", f"Give {_FORMATS}.")
        held = (name for name in _CONTAINERS if isinstance(content.get(name), Mapping))
        #: The start of the keys that are weights: `state_dict.` in a Lightning checkpoint.
        self.root = next((f"{name}." for name in held if self.below(f"{name}.")), "")

    def below(self, start: str) -> list[str]:
        """The rest of each key that has this start."""
        return [key[len(start) :] for key in self.entries if key.startswith(start)]

    def names(self) -> list[str]:
        """The keys of all that the file holds."""
        return [*self.entries, *self.plain, *self.objects, *self.versions]

    def rename(self, names: Mapping[str, str]) -> None:
        self.entries, self.plain, self.objects, self.versions = (
            {names.get(key, key): value for key, value in table.items()}
            for table in (self.entries, self.plain, self.objects, self.versions)
        )

    def make_writable(self) -> None:
        """For loaders that may change the weights in place, as a folder of shards cannot be."""
        convert = self.slices.reads.ordinary if self.slices else in_memory
        for key in self.below(self.root):
            if isinstance(value := self.entries[self.root + key], Tensor):
                self.entries[self.root + key] = convert(value)

    def names_in(self, layer: str) -> list[str]:
        """The last part of each key that has nothing else after this start."""
        return self._names.get(layer.removesuffix("."), [])

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for key in self.entries:
            layer, _, name = key.rpartition(".")
            names.setdefault(layer, []).append(name)
        return names

    def _flatten(self, content: Mapping[Any, Any], start: str, depth: int) -> None:
        for path, version in versions_of(content).items():
            self.versions[f"{start}{path}." if path else start] = version
        for name, value in content.items():
            if isinstance(value, Tensor) or str(name).endswith("_extra_state"):
                self.entries[f"{start}{name}"] = value
                continue
            if isinstance(value, Mapping) and depth:
                self._flatten(value, f"{start}{name}.", depth - 1)
            if isinstance(value, StandIn):
                self.objects[f"{start}{name}"] = value.name
            elif not any(stand_ins(value)):
                self.plain[f"{start}{name}"] = value

    def _refuse_a_pickled_model(self, content: Mapping[str, Any]) -> None:
        """Refuse a file whose weights are all inside objects, as after `torch.save(model)`."""
        candidates = [content, *(content.get(name) for name in _CONTAINERS)]
        objects = [each.name for each in candidates if isinstance(each, StandIn) and not each]
        has_weights = any(self.below(f"{name}.") for name in _CONTAINERS)
        if not self.entries:
            objects += [name for _, name in stand_ins(content)]
            if not objects and any(hasattr(each, "__array__") for each in self.plain.values()):
                hint = "Convert them with `torch.from_numpy`."
                self._refuse(self.path, "holds NumPy arrays in place of tensors.", hint)
        if objects and not has_weights:
            text = (
                f"holds pickled code ({objects[0]}) in place of a state dict, which is never run."
            )
            hint = "If you trust the file, open it yourself and save only its state_dict."
            self._refuse(self.path, text, hint)

    def _shards(self) -> dict[str, Any]:
        try:
            places = json.loads(self.path.read_bytes())["weight_map"]
            files = {name: self.path.parent / name for name in places.values()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            text = "is not an index of shards: it has no readable `weight_map`."
            self._refuse(self.path, *(other_content(self.path) or [text]))
        if absent := [name for name, file in files.items() if not file.is_file()]:
            self._refuse(self.path, f"lists shards that are not beside it: {listing(absent)}.")
        shards = {name: self._read(file) for name, file in files.items()}
        for key, name in places.items():
            if key not in shards[name]:
                self._refuse(files[name], f"lacks {key!r}, which the index places there.")
        return {key: shards[name][key] for key, name in places.items()}

    def _read(self, path: Path) -> Mapping[str, Any]:
        self.files.append(path)
        try:
            if path.is_dir():
                return read_shard_folder(path)
            with path.open("rb") as file:
                start = file.read(9)
            if start[8:] == b"{" or path.suffix == ".safetensors":
                return _read_safetensors(path)
            if not start.startswith((b"PK", b"\x80")):
                unknown = "is not a weights file.", f"Give {_FORMATS}."
                self._refuse(path, *(other_content(path) or unknown))
            if self.slices and not start.startswith(b"PK"):
                self._refuse(path, *OLD_FORMAT)
            content = read_torch_file(path)
        except (SafetensorError, OSError, Unreadable, json.JSONDecodeError) as error:
            self._refuse(path, *why_unreadable(path, error))
        return content if isinstance(content, Mapping) else {}

    def _refuse(self, path: Path, text: str, *hints: str) -> NoReturn:
        raise RecipeError(problem(self._key, f"{path} {text}", *hints)) from None


def _read_safetensors(path: Path) -> dict[str, Any]:
    """With the extra state that a run of trainprep stores in the metadata."""
    with safe_open(path, "pt") as file:
        own = json.loads((file.metadata() or {}).get("trainprep", "{}"))
    return {**load_file(path), **decoded(own.get("other", {}))}
