"""A model's state in safetensors files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor, nn

from trainprep._compat.torch import versions_of, with_versions, without_wrapper_names
from trainprep._protocol.plain import decoded, encoded, plain
from trainprep._storage.atomic import replacing
from trainprep.core._errors import RecipeError, TrainprepError, listing, problem
from trainprep.core._shard_folder import in_memory
from trainprep.core._shards import is_dtensor, local, region_of
from trainprep.core._torch_file import why_unreadable
from trainprep.core._trace.lazy import materialise_shapes
from trainprep.core._walk import Tree, unwrap

State = dict[str, Any]
_METADATA = "trainprep"


def state_of(model: nn.Module) -> State:
    return without_wrappers(unwrap(model).state_dict())


def without_wrappers(state: State) -> State:
    """Keys as paths: torch.compile on a part of a model adds a segment to them."""
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def unregistered_state(model: nn.Module, written: Iterable[str], state: State) -> State:
    """What `state_dict` misses and a constructor would not repeat.

    These are the tensors of layers in plain containers, and other tensors that a stage wrote.
    """
    written = set(written)
    return {
        node.path: node.value
        for node in Tree(model).tensors
        if node.path not in state
        and not node.dropped
        and node.value.is_leaf
        and (node.path in written or not (node.registered or node.kind == "tensor"))
    }


def check_storable(state: State) -> None:
    """Refuse what `write_state` would fail on. A lazy tensor may yet get its values."""
    trials: dict[Any, str] = {}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            _extra_state(key, value)
        elif not nn.parameter.is_lazy(value):
            # A sparse one is stored dense, for which there may be no memory.
            is_plain = value.layout == torch.strided and not value.is_nested
            trials.setdefault((type(value), value.dtype) if is_plain else key, key)
    for key in trials.values():
        value = state[key]
        try:
            save({key: local(value).to_dense().flatten()[:1].clone()})
        except Exception as error:
            text = f"safetensors cannot store {key}, of {value.dtype} and {value.layout}."
            hint = "Convert it, keep it out of the state_dict, or set save.weights=false."
            raise RecipeError(problem("save.weights", text, hint)) from error


def stored_once(state: State) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and metadata. A tied one has its first name, and the metadata the others."""
    tensors: dict[str, Tensor] = {}
    ties, other, first_names = {}, {}, dict[Any, str]()
    for key, value in state.items():
        if not isinstance(value, Tensor):
            other[key] = _extra_state(key, value)
            continue
        if nn.parameter.is_lazy(value):
            hint = "Add `inputs`, from which a lazy layer takes its shape."
            raise RecipeError(problem("save.weights", f"{key} has no values yet.", hint))
        value = value.detach() if is_dtensor(value) else value.detach().to_dense()
        held = local(value)
        view = (_storage(held), held.storage_offset(), value.shape, held.stride(), value.dtype)
        if held.numel() and first_names.setdefault(view, key) != key:
            ties[key] = first_names[view]
        else:
            tensors[key] = value
    metadata = {"format": "pt"}  # transformers 4 refuses a file that has other metadata only
    if ties or other:
        metadata[_METADATA] = json.dumps({"ties": ties, "other": other})
    return tensors, metadata


def _storage(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def write_state(path: Path, state: State) -> None:
    (found, metadata), tensors, storages = stored_once(state), {}, set()
    for key, value in found.items():
        tensors[key] = (value.clone() if _storage(value) in storages else value).contiguous()
        storages.add(_storage(value))
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave the file unreadable to others
        save_file(tensors, scratch, metadata)
        _order_metadata(scratch, metadata)
        scratch.chmod(mode)


def _order_metadata(path: Path, metadata: dict[str, str]) -> None:
    """safetensors writes these keys in random order, and equal runs should give equal bytes."""
    with path.open("rb+") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size)) | {"__metadata__": metadata}
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))


def _extra_state(key: str, value: Any) -> Any:
    try:
        return encoded(plain(value))
    except TypeError as error:
        hint = "Return a tensor or plain data from get_extra_state, or set save.weights=false."
        raise TrainprepError(
            problem("save.weights", f"cannot store {key}: {error}.", hint)
        ) from None


def read_state(path: Path) -> State:
    try:
        with safe_open(path, "pt") as file:
            state: State = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            metadata = json.loads((file.metadata() or {}).get(_METADATA, "{}"))
    except FileNotFoundError:
        raise RecipeError(problem(str(path), "is missing from the run directory.")) from None
    except (OSError, SafetensorError, ValueError) as error:
        raise damaged(path, error) from error
    ties = {alias: state[first] for alias, first in metadata.get("ties", {}).items()}
    return {**state, **ties, **decoded(metadata.get("other", {}))}


def damaged(path: Path, error: object) -> RecipeError:
    return RecipeError(problem(str(path), *why_unreadable(path, error)))


def restore_state(model: nn.Module, state: State, unregistered: State, source: Path) -> None:
    """Give `model` exactly this state, in the dtypes that it was saved in."""
    model, state = unwrap(model), without_wrappers(state)
    materialise_shapes(model, {k: v.shape for k, v in state.items() if isinstance(v, Tensor)})
    own, tree = model.state_dict(keep_vars=True), Tree(model)
    own_keys = dict(zip(without_wrappers(own), own, strict=True))
    targets = without_wrappers(own)
    targets |= {key: node.value for key in unregistered if (node := tree.get(key))}
    saved = state | unregistered
    _check_fit(targets, saved, source, type(model).__name__)
    for key, value in saved.items():
        target = targets[key]
        if is_dtensor(target):  # its dtype is the one that it was sharded in
            saved[key] = own_part(value, into=target.detach())
            continue
        saved[key] = value = in_memory(value)
        if isinstance(value, Tensor) and target.dtype != value.dtype:
            target.data = target.data.to(value.dtype)
        if isinstance(value, Tensor) and target.layout != torch.strided:
            saved[key] = _sparse_like(target, value)
    # Without version numbers, a layer would convert its state as that of an old file.
    named = {own_keys[key]: saved[key] for key in state}
    model.load_state_dict(with_versions(named, versions_of(own)))
    with torch.no_grad():
        for key in unregistered:
            targets[key].copy_(saved[key])


def own_part(whole: Tensor, into: Tensor) -> Tensor:
    """Give a DTensor the values that belong to this rank. No others are read."""
    if (part := local(into)).numel():
        part.copy_(in_memory(whole[region_of(into)]))
    return into


def for_model(model: nn.Module, state: State) -> State:
    """A checkpoint's state as `model.load_state_dict` takes it. Shards are written at once."""
    own = model.state_dict()
    keys, fitted = {without_wrapper_names(key): key for key in own}, {}
    for name, value in state.items():
        key = keys.get(without_wrapper_names(name), name)
        fits = is_dtensor(own.get(key)) and own[key].shape == getattr(value, "shape", None)
        fitted[key] = own_part(value, into=own[key]) if fits else in_memory(value)
    return with_versions(fitted, versions_of(state) or versions_of(own))


def _sparse_like(target: Tensor, value: Tensor) -> Tensor:
    """safetensors holds a sparse tensor as a dense one. `target` gets room for its entries."""
    if value.layout == torch.strided:
        blocked = target.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocks = target.values().shape[1:3] if blocked else None
        dense_dim = target.dense_dim()
        value = value.to_sparse(layout=target.layout, blocksize=blocks, dense_dim=dense_dim)
    if not target.is_sparse:  # a compressed layout is copied only into as many entries
        with torch.no_grad():
            target.resize_as_sparse_(value)
    return value


def _check_fit(targets: State, saved: State, source: Path, name: str) -> None:
    def misshapen(key: str) -> bool:
        target = targets[key]
        sized = isinstance(target, Tensor) and not nn.parameter.is_lazy(target)
        return sized and target.shape != getattr(saved[key], "shape", None)

    differences = {
        "Not in the file": [key for key in targets if key not in saved],
        "Not in the model": [key for key in saved if key not in targets],
        "Of another shape": [key for key in saved if key in targets and misshapen(key)],
    }
    lines = [f"{title}: {listing(keys)}." for title, keys in differences.items() if keys]
    if lines:
        hint = "Pass a freshly constructed original, with the arguments of the saved run."
        raise RecipeError(problem(str(source), f"does not fit this {name}.", *lines, hint))


def below(state: State, root: str) -> State:
    """The part of a state dict that belongs to the module at `root`."""
    stem = f"{root}." if root else ""
    return {
        k.removeprefix(stem): v for k, v in without_wrappers(state).items() if k.startswith(stem)
    }
