"""Writing a sharded model's state as one safetensors file, a tensor at a time."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import save
from torch import Tensor

from trainprep._run.ranks import Ranks
from trainprep._storage.atomic import replacing
from trainprep._storage.weights import State, check_storable, stored_once
from trainprep.core._shards import gathered, is_dtensor


def write_gathered(path: Callable[[], Path], state: State, ranks: Ranks) -> None:
    """The file that `write_state` would write of the whole tensors. All ranks must call it.

    Args:
        path: gives the file's place. Only rank 0 calls it, and writes.
    """
    file: Any = None
    with ranks.together(), ExitStack() as stack:

        def begin() -> list[str]:
            nonlocal file
            check_storable(state)
            keys, header = _header(*stored_once(state))
            scratch = stack.enter_context(replacing(path()))
            file = stack.enter_context(scratch.open("wb"))
            file.write(len(header).to_bytes(8, "little") + header)
            return keys

        for key in ranks.from_first(begin):
            if is_dtensor(state[key]):
                ranks.exchange()  # after a write that has failed, rank 0 joins no gathering
            _append(file, state[key])


def _append(file: IO[bytes] | None, value: Any) -> None:
    value = gathered(value) if is_dtensor(value) else value
    if file is not None and value.numel():
        flat = value.detach().to_dense().cpu().resolve_conj().contiguous().reshape(-1)
        file.write(flat.view(torch.uint8).numpy().data)


def _header(tensors: dict[str, Tensor], metadata: dict[str, str]) -> tuple[list[str], bytes]:
    """safetensors takes all tensors at once, so it only gives the order and the types' names."""
    sample = save({key: torch.empty(1, dtype=value.dtype) for key, value in tensors.items()})
    entries, start = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")]), 0
    for key, entry in entries.items():
        end = start + tensors[key].numel() * tensors[key].itemsize
        entry.update(shape=list(tensors[key].shape), data_offsets=[start, end])
        start = end
    header = {"__metadata__": metadata, **entries}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    return list(entries), text + b" " * (-len(text) % 8)
