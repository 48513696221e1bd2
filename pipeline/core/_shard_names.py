"""Telling the folder of a distributed checkpoint by the names in it. It imports no torch."""

from pathlib import Path

INDEX = ".metadata"
#: Ends the name of a folder for the moment in which another takes its place.
ASIDE = ".previous"


def is_shard_folder(path: Path) -> bool:
    return path.is_dir() and ((path / INDEX).is_file() or any(path.glob("*.distcp")))
