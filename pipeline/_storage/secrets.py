"""Secrets in the files that Hydra, transformers and a user's code write into a run's folder."""

import json
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from trainprep._protocol.plain import map_leaves
from trainprep._protocol.plan import Finding, finding
from trainprep._recipe.secrets import Environment, hidden, secrets_of
from trainprep._storage.atomic import write_text


def hide_in_files(files: Iterable[Path], environment: Environment) -> None:
    """Rewrite those text files that hold a secret."""
    if not (secrets := secrets_of(environment)):
        return
    for file in filter(Path.is_file, files):
        text = file.read_bytes().decode("utf-8", "backslashreplace")
        if (edited := hidden(text, secrets)) == text:
            continue
        if file.suffix == ".json":  # a number may have the digits of a secret
            data = json.loads(text)
            data = map_leaves(data, lambda v: hidden(v, secrets) if isinstance(v, str) else v)
            edited = json.dumps(data, indent=2) + "\n"
        write_text(file, edited)


def stored_secrets(directory: Path, environment: Environment, since: float) -> list[Finding]:
    """A warning for each secret that is in a file written from the time `since` on."""
    if not (secrets := secrets_of(environment)):
        return []
    holders: dict[str, list[str]] = {}
    for file in sorted(directory.rglob("*")):
        with suppress(OSError, ValueError):  # an empty file cannot be mapped
            if not file.is_file() or file.stat().st_mtime < since:
                continue
            with file.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as data:
                for name, value in secrets.items():
                    if any(data.find(form) >= 0 for form in _forms(value)):
                        holders.setdefault(name, []).append(file.relative_to(directory).as_posix())
    hint = "If it is a secret, keep your code from storing it, and do not share these files."
    texts = (f"The value of {name} is in {', '.join(files)}." for name, files in holders.items())
    return [
        finding("secret_stored", "warning", "", hidden(f"{text} {hint}", secrets)) for text in texts
    ]


def _forms(value: str) -> set[bytes]:
    if len(value) < 8:  # weights would hold it by chance
        return set()
    escaped = (repr(value)[1:-1], json.dumps(value)[1:-1], quote(os.fsencode(value), safe=""))
    return set(map(os.fsencode, (value, value.lower(), value.upper(), *escaped)))
