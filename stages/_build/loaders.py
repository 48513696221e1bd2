"""Loading through the model's own `load_state_dict`, whose hooks may rename or convert keys.

A hook of ours runs last in each layer. It sees what torch is about to copy, and can withhold it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainprep._compat.torch import (
    buffer_table,
    is_saved,
    load_pre_hooks,
    loads_in_its_own_way,
    parameter_table,
    versions_of,
    with_versions,
)
from trainprep.core._random import isolated_rng
from trainprep.core._trace.fake import copy_attributes, is_fake, substitute
from trainprep.core._trace.snapshot import kept_attributes
from trainprep.core._walk import Tree
from trainprep.stages._build.adapters import Adapters
from trainprep.stages._build.checkpoints import Checkpoint
from trainprep.stages._build.prefixes import uncompiled
from trainprep.stages._build.slices import Slices

EXTRA_STATE = "_extra_state"
#: Up to this many elements, a rehearsal's tensor has the model's values: a loader may read a flag.
_SMALL = 4096
#: What a larger one starts with, so that a write to it shows.
_MARK = 113

#: From a key, the layer's tensor and the value that is about to be copied, the value to copy. The
#: tensor is None for extra state. To return it is to copy nothing.
Gate = Callable[[str, Tensor | None, Any], Any]


class Source:
    """A part of a file, under the names that a layer knows: `start` is exchanged for `added`."""

    def __init__(
        self, checkpoint: Checkpoint, adapters: Adapters, start: str, added: str, old: bool = False
    ) -> None:
        self.adapters = adapters
        #: Whether a layer with an absent key is given no version number of the model's own.
        self.old = old
        self.checkpoint, self.start, self.added = checkpoint, start, added
        #: The file's key for each name.
        self.keys = {name: key for key, name in self._named(checkpoint.entries)}

    def _named(self, keys: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for key in keys:
            if key.startswith(self.start):
                name = self.added + uncompiled(key[len(self.start) :])
                yield from ((key, each) for each in self.adapters.names_for(name))

    def state_for(self, own: dict[str, Any]) -> dict[str, Any]:
        """The state dict to give to the layer whose state dict is `own`."""
        checkpoint, own_versions = self.checkpoint, versions_of(own)
        wrappers = [path for path in own_versions if f".{path}".endswith("._orig_mod")]

        def compiled(name: str) -> str:
            for wrapper in wrappers:  # outer ones come first
                if name.startswith(outside := wrapper.removesuffix("_orig_mod")):
                    name = f"{wrapper}.{name.removeprefix(outside)}"
            return name

        values = checkpoint.plain | checkpoint.entries
        state = {compiled(name): values[key] for key, name in self._named(values)}
        absent = [key.split(".") for key in own if self.old and key not in state]
        lacking = {".".join(parts[:at]) for parts in absent for at in range(len(parts))}
        versions = {path: dict(each) for path, each in own_versions.items() if path not in lacking}
        for key, name in self._named(checkpoint.versions):
            versions[compiled(name).removesuffix(".")] = dict(checkpoint.versions[key])
        return with_versions(state, versions)


@dataclass
class Arrivals:
    """What loading a source would do. All names are relative to the layer that loads."""

    #: By name, the value that would be copied.
    values: dict[str, Any] = field(default_factory=dict)
    #: The shapes of the layer's tensors by then, as a loader may resize them.
    shapes: dict[str, list[int]] = field(default_factory=dict)
    #: The names that a layer's own code fills, without torch's copy.
    written: set[str] = field(default_factory=set)
    #: What `load_state_dict` reports. None if it was not asked, or does not say.
    missing: set[str] | None = None
    unexpected: set[str] | None = None


def has_own_loaders(layer: nn.Module) -> bool:
    return any(loads_in_its_own_way(node.value) for node in Tree(layer, tensors=False).modules)


def by_name(source: Source, own: Mapping[str, Any]) -> Arrivals:
    """The arrivals in a layer that torch alone loads."""
    entries = source.checkpoint.entries
    return Arrivals({name: entries[key] for name, key in source.keys.items() if name in own})


def rehearse(layer: nn.Module, source: Source) -> Arrivals:
    """Let the layer's loaders read the source into scratch tensors. The layer stays as it is."""
    tree, found = Tree(layer), Arrivals()
    state = source.state_for(layer.state_dict(keep_vars=True))
    nodes = [node for node in tree.tensors if node.registered and not node.dropped]
    slices = source.checkpoint.slices
    scratch = {id(node.value): _scratch(node.value, slices) for node in nodes}
    starts = {number: _start(tensor) for number, tensor in scratch.items()}

    def note(key: str, own: Tensor | None, value: Any) -> Any:
        if value is not own:
            found.values[key] = value
        if own is not None and not is_lazy(own):
            found.shapes[key] = list(own.shape)
        return own

    with kept_attributes(node.value for node in tree.modules), isolated_rng():
        substitute(tree, scratch)
        with _gated(layer, note), slices.loading() if slices else nullcontext():
            report = layer.load_state_dict(state, strict=False)
        after = Tree(layer)
        for node in nodes:
            now, before = after.get(node.path), starts[id(node.value)]
            if now is None or before is None:
                continue
            if (slices and slices.deferred.is_pending(now.value)) or _start(now.value) != before:
                found.written.add(node.path)
    if isinstance(report, tuple):
        found.missing, found.unexpected = ({*map(uncompiled, keys)} for keys in report)
    return found


def load(layer: nn.Module, source: Source, names: set[str], gate: Gate) -> None:
    """Load the planned `names`. A layer's own loaders are shown the rest of the source too."""
    state = source.state_for(layer.state_dict(keep_vars=True))
    if not has_own_loaders(layer):
        for key in [key for key in state if uncompiled(key) not in names]:
            del state[key]
    with _gated(layer, gate):
        layer.load_state_dict(state, strict=False)


@contextmanager
def _gated(layer: nn.Module, gate: Gate) -> Iterator[None]:
    def hook(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in (*parameter_table(module).items(), *buffer_table(module).items()):
            if own is not None and (key := prefix + name) in state and is_saved(module, name):
                state[key] = gate(uncompiled(key), own, state[key])
        takes_extra = type(module).set_extra_state is not nn.Module.set_extra_state
        if takes_extra and (key := prefix + EXTRA_STATE) in state:
            value = state.pop(key)
            if gate(uncompiled(key), None, value if value is not None else ()) is not None:
                state[key] = value

    with ExitStack() as hooks:
        for node in Tree(layer, tensors=False).modules:
            table = load_pre_hooks(node.value)  # a scripted layer refuses to register a hook
            table[_gated] = partial(hook, node.value)
            hooks.callback(table.pop, _gated, None)
        yield


def _scratch(tensor: Any, slices: Slices | None) -> Tensor:
    """A tensor like this one. A large one takes no memory until it is written to."""
    if is_lazy(tensor):
        cls: Callable[..., Tensor] = type(tensor)
        return cls(tensor.requires_grad, tensor.device, tensor.dtype)
    if not is_fake(tensor) and (tensor.numel() <= _SMALL or tensor.layout != torch.strided):
        made = (slices.whole(tensor) if slices else tensor).detach().clone()
    else:
        made = torch.empty(tensor.shape, dtype=tensor.dtype)
        made.view(-1)[:_SMALL] = _MARK
        if slices:  # so that a write to it can wait
            slices.deferred.unwritten.add(made.untyped_storage())
    if isinstance(tensor, nn.Parameter):
        made = nn.Parameter(made, tensor.requires_grad)
    copy_attributes(tensor, made)
    return made


def _start(tensor: Tensor) -> str | None:
    """The tensor's first values, in a form in which NaN equals NaN."""
    if is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        return None
    return str(tensor.detach().reshape(-1)[:64].tolist())
