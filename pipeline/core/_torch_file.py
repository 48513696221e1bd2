"""Opening a file that `torch.save` wrote, without running the code that a pickle may name."""

import io
import pickle
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainprep._compat.torch import forbade_other_unpicklers, was_denied_memory
from trainprep.core import _unpickler

#: In a folder of shards, the file where Lightning keeps all but the weights and the optimizers.
PLAIN_PART = "meta.pt"


class Unreadable(Exception):
    """The file is missing, truncated or damaged. The message is torch's."""


def read_torch_file(source: Path | bytes, *, trust: bool = False, mapped: bool = True) -> Any:
    """The file's content, on the CPU, with stand-ins for its objects. Raises Unreadable.

    Args:
        trust: make the objects themselves if that is possible, which runs their code.
        mapped: map the tensors where the format allows it, so that unused data is never read.
    """
    mapped = mapped and not isinstance(source, bytes) and zipfile.is_zipfile(source)

    def load(*unpickler: Any, weights_only: bool) -> Any:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        return torch.load(file, "cpu", *unpickler, weights_only=weights_only, mmap=mapped)

    try:
        if trust:
            with suppress(ImportError, AttributeError):  # a class of the script that saved it
                return load(weights_only=False)
        with warnings.catch_warnings(action="ignore"):
            try:
                return load(weights_only=True)
            except pickle.UnpicklingError:
                # Never first: torch would open TorchScript and tar archives, which it just refused.
                content = load(_unpickler, weights_only=False)
        return _unpickler.with_arrays(content, {})
    except Exception as error:  # a damaged pickle can raise anything
        raise Unreadable(str(error)) from error


def read_checkpoint(path: Path) -> Any:
    """A Lightning checkpoint, or of a folder of shards all but its tensors. Raises Unreadable."""
    return read_torch_file(path / PLAIN_PART if path.is_dir() else path)


def why_unreadable(path: Path, error: object) -> tuple[str, str]:
    """What is wrong with a file that could not be read, as the rest of a sentence, and the fix."""
    reason = str(error).partition("\n")[0][:160]
    if forbade_other_unpicklers(reason):
        text = "holds objects, and TORCH_FORCE_WEIGHTS_ONLY_LOAD forbids opening such a file."
        return text, "Unset that variable: the objects are passed over, and their code is not run."
    if was_denied_memory(error):
        return f"does not fit into this process's memory ({reason}).", "Raise its limit on memory."
    damaged = f"is truncated or damaged ({reason}).", "Copy it again, or save it again."
    return damaged if path.is_dir() else other_content(path) or damaged


def other_content(path: Path) -> tuple[str, str] | None:
    """`why_unreadable`, if the file is something that is often taken for a saved one."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as refusal:
        return f"cannot be opened: {refusal.strerror}.", ""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty: its download or its saving did not finish.", "Fetch or save it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a git-lfs pointer, not the file itself.", "Run `git lfs pull` in its repository."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        hint = "Download it again, from the file's direct link and with any login that it needs."
        return "is a web page (HTML or XML), which a server sent in place of the file.", hint
    if zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                hint = "If you trust it, save `torch.jit.load(path).state_dict()`."
                return "is a TorchScript archive, whose code is never run.", hint
    return None
