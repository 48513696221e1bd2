"""Making a cut, from its plan alone. Pickled models hold these classes, under these names."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat import torch as compat
from trainprep.core._cut.placeholder import Placeholder, is_placeholder, running
from trainprep.core._cut.runtime import (
    CutForward,
    SkippedForward,
    add_hook,
    cuts_of,
    refuse_replicas,
)
from trainprep.core._cut.shapes import contiguous, shape_of
from trainprep.core._cut.spec import Cut
from trainprep.core._values import tensors_in
from trainprep.core._walk import DROPPED, Node, Tree


class IgnoreKeys:
    """Takes what `module` has lost out of a checkpoint that is being loaded."""

    #: None in the pickles of release 0.1.0.
    module: nn.Module | None = None

    def __init__(self, module: nn.Module | None, names: list[str]) -> None:
        self.module, self.names = module, names

    @property
    def absent(self) -> list[str]:
        """The names under which the module has not been given a new tensor or layer since."""
        if self.module is None:
            return self.names
        tables = (compat.child_table, compat.parameter_table, compat.buffer_table)
        held = {name for table in tables for name in table(self.module)}
        return [name for name in self.names if name.partition(".")[0] not in held]

    def __call__(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        keys = {prefix + name for name in self.absent}
        for key in keys:
            state.pop(key, None)
        # The older spectral_norm has a hook of its own that asks for its tensors.
        self.excused = keys | {key.removesuffix("_orig") for key in keys}
        self.excuse(self.module, rest[2:])

    def excuse(self, module: nn.Module | None, outcome: Any) -> None:
        """Take the ignored keys off the list of missing ones, with which `outcome` starts."""
        outcome[0][:] = [key for key in outcome[0] if key not in self.excused]


def omit_placeholders(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Take placeholders out of a state dict. The module's own entries are the last so far."""
    for key in list(itertools.takewhile(lambda key: key.startswith(prefix), reversed(state))):
        if any(map(is_placeholder, tensors_in(state[key]))):
            del state[key]


class ApplyToPlaceholders:
    """Stands in for one module's `_apply`, so that its placeholders follow `.to()`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            for name, held in list(vars(self.module).items()):
                if isinstance(held, Placeholder) and (moved := fn(held)) is not held:
                    vars(moved).update(vars(held))
                    vars(self.module)[name] = moved
        return getattr(type(self.module), compat.CONVERT)(self.module, fn, *args, **kwargs)


class ParametersOrPlaceholders:
    """Stands in for `parameters` where a forward reads a dtype or a device off the first one."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, recurse: bool = True) -> Iterator[Tensor]:
        own = type(self.module).parameters(self.module, recurse)
        if getattr(running, "frame", None) is None:
            return own
        modules = self.module.modules() if recurse else [self.module]
        held = (value for module in modules for value in vars(module).values())
        return itertools.chain(own, (value for value in held if isinstance(value, Placeholder)))


def make_cut(model: nn.Module, cut: Cut) -> None:
    """Drop what `cut` lists, and make the model's forward run between its feeds and fetches."""
    tree = Tree(model)
    root = tree.root.value
    # Everything is looked up first, so that a plan for another model changes nothing.
    tensors = [(tree[path], shape) for path, shape in cut["tensors"].items()]
    idle = [tree[path].value for path in cut["modules"]]
    skipped = {tree[path]: outputs for path, outputs in (cut["skippable"] | cut["skipped"]).items()}
    listed = [tree[path].value for path in cut["listed"]]
    cut_at = [tree[spec["path"]] for spec in (*cut["fetches"], *cut["feeds"])]
    cut_at += [tree[path] for stops in cut["stops"].values() for path, _ in stops]
    _drop(tensors, cut["name"])
    if tensors:
        _hide_saved_placeholders(tree)
    for module in idle:
        vars(module).setdefault(DROPPED, cut["name"])
    if not tensors and not cut_at:
        return
    for node, outputs in skipped.items():
        origin, always = _origin(node, cut["name"]), node.path in cut["skipped"]
        vars(node.value)["forward"] = SkippedForward(node.value, outputs, origin, always)
    for module in listed:
        vars(module)["parameters"] = ParametersOrPlaceholders(module)
    for node in {above for below in (*cut_at, *dict(tensors)) for above in below.ancestors()}:
        if isinstance(node.value, nn.TransformerEncoder):
            node.value.use_nested_tensor = False  # or its layers get nested tensors in eval mode
    forward = vars(root)["forward"] = CutForward(root, cut)
    vars(root)[compat.REPLICATE] = refuse_replicas
    forward.arm()


def _origin(node: Node, cut: str) -> str:
    return f"{node.path!r}, which the cut {cut!r} dropped"


def _drop(tensors: list[tuple[Node, list[int]]], cut: str) -> None:
    keys: dict[nn.Module, list[str]] = {}
    for node, size in tensors:
        tensor = node.value
        strided = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
        shape = shape_of(tensor) if strided else contiguous(size, tensor.dtype)
        with torch.inference_mode(False):
            stand_in = Placeholder(shape, tensor.device, _origin(node, cut))
        vars(stand_in)[DROPPED] = cut
        for owner, name in node.links:
            module = owner.value
            if "." in name:  # held in a plain container, which is the model's own business
                continue
            keys.setdefault(module, []).extend([name] if compat.is_saved(module, name) else [])
            delattr(module, name)
            setattr(module, name, stand_in)
    for module, names in keys.items():
        vars(module).setdefault(compat.CONVERT, ApplyToPlaceholders(module))
        add_hook(compat.load_pre_hooks(module), IgnoreKeys(module, names))


def _hide_saved_placeholders(tree: Tree) -> None:
    """A layer may add entries of its own to a state dict, as FakeQuantize does its scale."""
    state, leaked = {}, dict[Node, list[str]]()
    with suppress(Exception):  # a model that cannot be saved may still be used
        state = tree.root.value.state_dict(keep_vars=True)
    for key, value in state.items():
        if any(map(is_placeholder, tensors_in(value))):
            path = key.rpartition(".")[0]
            while (node := tree.get(path)) is None or node.kind != "module":
                path = path.rpartition(".")[0]
            leaked.setdefault(node, []).append(key.removeprefix(f"{path}."))
    for node, names in leaked.items():
        add_hook(compat.load_pre_hooks(node.value), hook := IgnoreKeys(node.value, names))
        add_hook(compat.load_post_hooks(node.value), hook.excuse)
    # It may be a hook of a module further up that adds the entry.
    for node in {above for owner in leaked for above in (owner, *owner.ancestors())}:
        add_hook(compat.state_dict_hooks(node.value), omit_placeholders)


def needs_runtime(model: nn.Module) -> bool:
    """Whether a cut has made `model` depend on trainprep's code to run."""
    return any(any(cuts_of(node.value)) for node in Tree(model, tensors=False).modules)


def follow_moves(model: nn.Module, moved: Mapping[str, str]) -> None:
    """Keep the model's cuts working after layers were moved, wrapped or swapped.

    `moved` has new paths by old ones. Raises CutError if a fetched or fed layer is gone.
    """
    modules = Tree(model, tensors=False).modules
    cuts = {cut: node.path for node in modules for cut in cuts_of(node.value)}
    for cut, path in cuts.items():
        stem = f"{path}." if path else ""
        inside = (pair for pair in moved.items() if all(p.startswith(stem) for p in pair))
        cut.follow({old.removeprefix(stem): new.removeprefix(stem) for old, new in inside})
    for cut in cuts:
        cut.arm()
