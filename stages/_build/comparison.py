"""Comparing what a file brings with what a layer holds."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainprep._protocol import Change, Context
from trainprep.core._construct.watcher import storage_of, unwatched
from trainprep.core._errors import listing
from trainprep.core._resize import Resize
from trainprep.core._walk import Node, Tree
from trainprep.stages._build import values
from trainprep.stages._build.loaders import EXTRA_STATE, Arrivals, Source
from trainprep.stages._build.pages import Pages
from trainprep.stages._build.resizing import Resizing, methods_for

# torch adds and drops this counter itself when a file is older or a norm is frozen.
OPTIONAL = "num_batches_tracked"


class Load(Change):
    #: The file's key for the tensor. Empty if a layer's loader computes it.
    key: str
    #: The file's key for the factors that it is multiplied by.
    scale: str | None = None
    #: The name that it arrives under, if that is not `path`.
    name: str | None = None
    #: How the file's values are fitted to another shape.
    resize: str | None = None


@dataclass
class Comparison:
    """The tensors that a source fills in the layer at `scope`, and each mismatch."""

    tree: Tree
    scope: str
    #: The layer's state dict, by names that are relative to it.
    state: dict[str, Any]
    source: Source
    arrivals: Arrivals
    pages: Pages
    #: The dtypes that tensors are about to get.
    dtypes: dict[Node, torch.dtype]
    #: The names whose absence from the file is no mismatch.
    not_expected: set[str]
    changes: list[Load] = field(default_factory=list)
    #: By kind of mismatch, the description of each path or key.
    mismatches: dict[str, dict[str, str]] = field(default_factory=dict)
    #: By path, what arrives for each tensor that differs from it in shape alone.
    others: dict[str, tuple[Load, Tensor]] = field(default_factory=dict)

    def add(self, kind: str, path: str, detail: str = "") -> None:
        self.mismatches.setdefault(kind, {})[path] = f"{path} ({detail})" if detail else path

    def compare(self, lazy_shapes: dict[str, list[int]], context: Context) -> None:
        arrivals, entries = self.arrivals, self.source.checkpoint.entries
        keys = {id(entries[key]): key for key in reversed(self.source.keys.values())}
        for holder, names in self._names_by_holder().items():
            node = holder if isinstance(holder, Node) else None
            path = node.path if node else self.scope + str(holder)
            arrived = [name for name in names if name in arrivals.values]
            if not arrived:
                self._without_a_copy(path, names, node)
                continue
            name, given = arrived[0], arrivals.values[arrived[0]]
            own = node.value if node else None if name.endswith(EXTRA_STATE) else self.state[name]
            shape = lazy_shapes.get(path)
            if isinstance(own, Tensor) and not is_lazy(own):
                shape = arrivals.shapes.get(name, list(own.shape))
            key = self.source.keys.get(name, "")
            key = key if own is None or entries.get(key) is given else keys.get(id(given), "")
            change = Load(path=path, rule="weights", key=key)
            if self.scope + name != path:
                change.name = self.scope + name
            if misfit := values.misfit(own, given, shape) or self._scale(change, own, given):
                self.add("misshapen", path, misfit)
                is_plain = node and not is_lazy(node.value) and not values.is_fp8(given)
                if is_plain and not values.misfit(own, given, None):
                    self.others[path] = change, given
                continue
            self.changes.append(change)
            if context.dry or own is None:
                continue
            if not all(_same(given, arrivals.values[other], self.pages) for other in arrived[1:]):
                others = (self.scope + each for each in names if self.scope + each != path)
                self.add("tied", path, f"also {listing(others)}")
            if key:
                self._check(change, own, given, context)
        if not context.dry:
            self._check_converted()

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {path: list(given.shape) for path, (_, given) in self.others.items()}

    def resize(self, allowed: Resizing, context: Context) -> tuple[dict[str, Resize], int | None]:
        """Take the misshapen tensors that may be adapted.

        Returns the method of each that has one, and the rows to which the model must grow first.
        """
        methods, rows = methods_for(self.tree, self.shapes), None
        sizes = allowed.token_rows(self.tree, self.shapes)
        for path, method in methods.items():
            (change, given), node = self.others[path], self.tree[path]
            differing = set(zip(given.shape, node.value.shape, strict=False))
            is_for_tokens = method.kind == "vocabulary" and sizes in differing
            if not is_for_tokens and not allowed.takes(node):
                continue
            del self.mismatches["misshapen"][path]
            if method.write is None:
                continue
            if is_for_tokens and sizes is not None and method.drops:
                rows = sizes[0]
            else:
                change.resize = method.how
            self.changes.append(change)
            if change.key and not context.dry:
                self._check(change, node.value, given, context)
        self.mismatches = {kind: found for kind, found in self.mismatches.items() if found}
        return methods, rows

    def _names_by_holder(self) -> dict[Node | str, list[str]]:
        """A state dict's hook may show a tensor under another name than the one that it loads."""
        groups: dict[Node | str, list[str]] = {}
        for name in dict.fromkeys([*self.state, *self.arrivals.values]):
            node, own = self.tree.get(self.scope + name), self.state.get(name)
            if node is None and isinstance(own, Tensor):
                node = self.tree.find(own)
            groups.setdefault(node if node and node.kind != "module" else name, []).append(name)
        return groups

    def _without_a_copy(self, path: str, names: list[str], node: Node | None) -> None:
        arrivals, keys = self.arrivals, self.source.keys
        key = next((keys[name] for name in names if name in keys), "")
        aliases = {*names, *(a.removeprefix(self.scope) for a in (node.aliases if node else ()))}
        # A key without a tensor is one that a layer's own code saves and reads.
        if aliases & arrivals.written or (key and node is None):
            self.changes.append(Load(path=path, rule="weights", key=key))
            return
        if aliases & self.not_expected:
            return
        reported = aliases if arrivals.missing is None else arrivals.missing
        if (reported & aliases if node else reported) and not path.endswith(OPTIONAL):
            self.add("missing", path)

    def _scale(self, change: Load, own: Any, given: Any) -> str:
        """Find the scale of an fp8 tensor that a wider one takes. Returns why it cannot be used."""
        if own is None or not change.key or not values.is_fp8(given) or values.is_fp8(own):
            return ""
        checkpoint = self.source.checkpoint
        layer = change.key.removesuffix(change.key.rpartition(".")[2])
        beside = checkpoint.names_in(layer)
        known, doubtful = values.scale_keys(change.key, beside)
        own_layer = change.path.removeprefix(self.scope).removesuffix(change.path.split(".")[-1])
        if any(own_layer + name in self.state for name in known + doubtful):
            return ""  # the layer applies it
        if not known and not doubtful:
            self.add("unscaled", change.path, str(given.dtype))
            return ""
        first = layer + [*known, *doubtful][0]
        scale = checkpoint.entries[first]
        if len(known) != 1 or doubtful or values.scale_blocks(given, scale) is None:
            return (
                f"{given.dtype} with the scale {first} of shape {list(scale.shape)}, whose use is "
                "not known: dequantise it with the library that wrote it"
            )
        change.scale = first
        return ""

    def _check(self, change: Load, own: Tensor, given: Tensor, context: Context) -> None:
        def constructed() -> Tensor | None:
            if not context.awaits_shards:
                context.settle()
            return None if is_lazy(own) else self.pages.whole(own)

        if change.scale is not None:
            scale = self.source.checkpoint.entries[change.scale]
            given = values.scaled(self.pages.whole(given), self.pages.whole(scale))
        node = self.tree.get(change.path)
        dtype = self.dtypes.get(node, own.dtype) if node else own.dtype
        if context.dtype is not None and own.is_floating_point():
            dtype = min(dtype, context.dtype, key=lambda each: torch.finfo(each).max)
        is_buffer = not isinstance(own, nn.Parameter)
        if flaw := values.flaw(given, dtype, is_buffer, constructed, self.pages):
            self.add(flaw[0], change.path, flaw[1])

    def _check_converted(self) -> None:
        """Check the entries that a loader computes from, as its results rest on scratch tensors."""
        computed = [change for change in self.changes if not change.key]
        nodes = [node for change in computed if (node := self.tree.get(change.path))]
        dtypes = [node.value.dtype for node in nodes if node.kind == "parameter"]
        if not dtypes:
            return
        used = {change.key for change in self.changes}
        for name, key in self.source.keys.items():
            value = self.source.checkpoint.entries[key]
            unused = key in used or name in (self.arrivals.unexpected or ())
            if not isinstance(value, Tensor) or unused or value.is_meta:
                continue
            if flaw := values.flaw(value, dtypes[0], True, lambda: None, self.pages):
                self.add(flaw[0], key, flaw[1])


def _same(first: Tensor, second: Any, pages: Pages) -> bool:
    if not isinstance(second, Tensor) or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = first.to_dense(), second.to_dense()
    with unwatched():
        if not first.numel() or (storage_of(first) is not None and first.is_set_to(second)):
            return True
    return all(map(torch.equal, pages.pieces(first), pages.pieces(second)))
