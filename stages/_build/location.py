"""Finding the weights file that a recipe names."""

from pathlib import Path

from trainprep.core._errors import did_you_mean, listing
from trainprep.core._shard_names import is_shard_folder

_FOLDER_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def locate(name: str | Path) -> Path:
    """The file that `name` stands for. Raises ValueError, with hints on further lines."""
    path = Path(name).expanduser()
    if path.is_file() or is_shard_folder(path):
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
