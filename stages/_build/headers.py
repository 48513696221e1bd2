"""Keeping the libraries' own loaders from fetching weights while a run is only planned.

A safetensors file on the Hugging Face hub becomes a sparse local file with just its header, so
each loader sees the true keys and shapes. Whatever cannot be replaced loads as usual.
"""

import inspect
import json
import os
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainprep._compat.torch import patched
from trainprep.core._construct.provenance import Provenance
from trainprep.core._walk import Tree
from trainprep.stages._build.reads import load_mapped, loading_on_one_thread

_Function = Callable[..., Any]
_FSCTL_SET_SPARSE = 0x900C4


@contextmanager
def headers_only(provenance: Provenance) -> Iterator[None]:
    """In the block, torch, torchvision, timm and transformers load keys and shapes only."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.enter_context(loading_on_one_thread())
        hub = _Hub(Path(folder))
        weights_enum = getattr(sys.modules.get("torchvision.models"), "WeightsEnum", None)
        replacements: list[tuple[Any, str, _Function]] = [
            (torch, "load", load_mapped),
            (sys.modules.get("timm.models._hub"), "hf_hub_download", hub.for_timm),
            (sys.modules.get("transformers.utils.hub"), "cached_files", hub.for_transformers),
            (weights_enum, "get_state_dict", lambda *args, **kwargs: _Everything()),
            (nn.Module, "load_state_dict", partial(_load_everything, provenance)),
        ]
        for owner, name, wrapper in replacements:
            if hasattr(owner, name):
                stack.enter_context(patched(owner, name, wrapper))
        yield


class _Everything(dict[str, Any]):
    """Stands for torchvision's weights, which always fill the whole module that loads them."""

    def __missing__(self, key: str) -> Any:
        hint = "mode=plan does not download torchvision's weights, so it cannot pick keys from them"
        raise KeyError(f"{key} ({hint})")


def _load_everything(
    seen: Provenance, load: _Function, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(state_dict, _Everything):
        state_dict = module.state_dict(keep_vars=True)
        for node in Tree(module).tensors:
            if node.path in state_dict:
                seen.mark_loaded(node.value)
    return load(module, state_dict, *args, **kwargs)


class _Hub:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def for_timm(self, download: _Function, repo_id: str, filename: str, **options: Any) -> Any:
        header = self._header(repo_id, filename, options)
        return header or download(repo_id, filename=filename, **options)

    def for_transformers(self, fetch: _Function, *args: Any, **kwargs: Any) -> Any:
        options = inspect.signature(fetch).bind(*args, **kwargs).arguments
        repo, inner = str(options["path_or_repo_id"]), options.get("subfolder") or ""
        names = [f"{inner}/{name}".lstrip("/") for name in options["filenames"]]
        headers = [self._header(repo, name, options) for name in names]
        return headers if headers and all(headers) else fetch(*args, **kwargs)

    def _header(self, repo: str, name: str, options: dict[str, Any]) -> str | None:
        """A file with the header of one on the hub. None leaves the file to the library."""
        hub = sys.modules.get("huggingface_hub")
        if hub is None or not name.endswith(".safetensors") or Path(repo).is_dir():
            return None
        revision = options.get("revision")
        try:
            cached = hub.try_to_load_from_cache(repo, name, options.get("cache_dir"), revision)
            if isinstance(cached, str):
                return cached
            if options.get("local_files_only"):
                return None
            metadata = hub.parse_safetensors_file_metadata(
                repo, name, revision=revision, token=options.get("token")
            )
        except Exception:  # the library's own request fails next, with its own explanation
            return None
        return self._sparse_file(metadata)

    def _sparse_file(self, metadata: Any) -> str:
        header = {
            key: {"dtype": info.dtype, "shape": info.shape, "data_offsets": info.data_offsets}
            for key, info in metadata.tensors.items()
        }
        size = max((info.data_offsets[1] for info in metadata.tensors.values()), default=0)
        text = json.dumps({"__metadata__": metadata.metadata, **header}).encode()
        text += b" " * (-len(text) % 8)
        handle, path = tempfile.mkstemp(".safetensors", dir=self._folder)
        with os.fdopen(handle, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            if size:
                _allow_holes(handle)
                file.seek(size - 1, os.SEEK_CUR)  # on Windows, `truncate` would write every zero
                file.write(b"\0")
        return path


def _allow_holes(descriptor: int) -> None:
    """Windows stores the zeros that a seek skips, unless the file is marked as sparse."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt
        from ctypes import wintypes

        handle, returned = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor)), wintypes.DWORD()
        ctypes.windll.kernel32.DeviceIoControl(
            handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None
        )
