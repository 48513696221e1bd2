"""Making a cut, from its plan alone. Pickled models hold these classes, under these names."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import buffer_table, load_pre_hooks, parameter_table
from trainprep.core._cut.arguments import Spec, contiguous
from trainprep.core._cut.placeholder import Placeholder, running
from trainprep.core._cut.runtime import CutForward, SkippedForward, cuts_of, refuse_replicas
from trainprep.core._cut.shapes import shape_of
from trainprep.core._walk import DROPPED, Node, Tree


class IgnoreKeys:
    """Takes what was dropped out of a checkpoint that is being loaded."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __call__(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        keys = {prefix + name for name in self.names}
        for key in keys:
            state.pop(key, None)
        # The older spectral_norm has a hook of its own that asks for its tensors.
        missing, asked = rest[2], keys | {key.removesuffix("_orig") for key in keys}
        missing[:] = [key for key in missing if key not in asked]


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
        return type(self.module)._apply(self.module, fn, *args, **kwargs)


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


def ignore_keys(module: nn.Module, hook: IgnoreKeys) -> None:
    hooks: Any = load_pre_hooks(module)
    hooks[f"trainprep {len(hooks)}"] = hook


def make_cut(model: nn.Module, cut: Spec) -> None:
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
    vars(root)["_replicate_for_data_parallel"] = refuse_replicas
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
            saved = name in parameter_table(module) or name in buffer_table(module)
            saved &= name not in module._non_persistent_buffers_set
            keys.setdefault(module, []).extend([name] if saved else [])
            delattr(module, name)
            setattr(module, name, stand_in)
    for module, names in keys.items():
        vars(module).setdefault("_apply", ApplyToPlaceholders(module))
        ignore_keys(module, IgnoreKeys(names))


def needs_runtime(model: nn.Module) -> bool:
    """Whether a cut has made `model` depend on trainprep's code to run."""
    return any(any(cuts_of(node.value)) for node in Tree(model, tensors=False).modules)


def rearm(model: nn.Module) -> None:
    """Hook the layers that were swapped in at a cut's paths. An eager call does this itself."""
    for node in Tree(model, tensors=False).modules:
        for cut in cuts_of(node.value):
            cut.arm()
