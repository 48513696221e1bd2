"""What is known of PEFT's layers. They are known by name, so that PEFT is not imported."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from trainprep._compat.torch import child_table
from trainprep.core._walk import Node, Tree

#: PEFT's name for a model's first adapter.
ADAPTER = "default"
#: By the name of a base class of PEFT's wrappers, the children that lead to the model's own layer.
_WRAPPERS = {
    "BaseTunerLayer": ("base_layer",),
    "TrainableTokensWrapper": ("token_adapter",),
    "ModulesToSaveWrapper": ("original_module", "modules_to_save"),
    "PeftModel": ("base_model",),
    "BaseTuner": ("model",),
}


@functools.lru_cache(maxsize=4096)
def _wrapper_kind(cls: type) -> str | None:
    names = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("peft."))
    return next((name for name in names if name in _WRAPPERS), None)


def _kind_of(node: Node) -> str | None:
    cls: type = type(node.value)
    return _wrapper_kind(cls)


def peft_wrappers(tree: Tree) -> list[Node]:
    """The modules that PEFT has put around a model or around its layers."""
    return [node for node in tree.modules if _kind_of(node)] if "peft" in sys.modules else []


def adapted_layers(tree: Tree) -> list[Node]:
    """The wrappers that hold an adapter beside their `base_layer`."""
    return [node for node in peft_wrappers(tree) if _kind_of(node) == "BaseTunerLayer"]


def adapter_parts(tree: Tree) -> set[Node]:
    """The modules and tensors that adapters consist of, without the layers that they adapt."""
    return {
        tree.node_of(node.value)
        for layer in adapted_layers(tree)
        for name, child in child_table(layer.value).items()
        if name != "base_layer" and child is not None
        for node in Tree(child).nodes
        if tree.find(node.value) is not None
    }


def set_aside(tree: Tree) -> set[Node]:
    """The tensors of the layers that `modules_to_save` has copied. Only the copies run."""
    wrappers = (node for node in peft_wrappers(tree) if _kind_of(node) == "ModulesToSaveWrapper")
    layers = (node.value.original_module for node in wrappers)
    tensors = (tree.find(node.value) for layer in layers for node in Tree(layer).tensors)
    return {node for node in tensors if node is not None and len(node.links) == 1}


def plain_paths(tree: Tree) -> dict[Node, str]:
    """The paths that modules have without PEFT's wrappers, where those differ.

    A wrapper and the layer inside it both get that layer's path.
    """
    if not peft_wrappers(tree):
        return {}
    paths: dict[Node, str] = {}
    for node in tree.modules:
        if (owner := node.owner) is None:
            paths[node] = node.path
            continue
        is_copy = owner.name == "modules_to_save"
        is_step = is_copy or node.name in _WRAPPERS.get(_kind_of(owner) or "", ())
        paths[node] = paths[owner] if is_step else f"{paths[owner]}.{node.name}".lstrip(".")
    return {node: path for node, path in paths.items() if path != node.path}


def lora_targets(sizes: Mapping[str, tuple[int, float]], others: Collection[str]) -> dict[str, Any]:
    """The keys of a LoraConfig that give exactly these paths their r and alpha.

    PEFT takes a name in a list for a suffix, so a regex is needed if one of `others` ends in it.
    """
    (r, alpha), _ = Counter(sizes.values()).most_common(1)[0]
    endings = tuple(f".{path}" for path in sizes)
    is_exact = not any(path.endswith(endings) for path in others if path not in sizes)
    anchored = {f"^{re.escape(path)}": size for path, size in sizes.items()}
    return {
        "target_modules": set(sizes) if is_exact else "|".join(map(re.escape, sizes)),
        "r": r,
        "lora_alpha": alpha,
        "rank_pattern": {key: own for key, (own, _) in anchored.items() if own != r},
        "alpha_pattern": {key: own for key, (_, own) in anchored.items() if own != alpha},
    }


def follow_adapters(before: Tree, after: Tree) -> None:
    """Keep each LoraConfig true of its model, where a stage has moved or removed adapted layers."""
    old, new = ({n.value: n.path for n in adapted_layers(tree)} for tree in (before, after))
    if not old or old == new:
        return
    holders = (n.value for n in after.modules if "peft_config" in vars(n.value) and not _kind_of(n))
    for holder in holders:
        tree = Tree(holder, tensors=False)
        for name, config in holder.peft_config.items():
            layers = [n for n in adapted_layers(tree) if name in getattr(n.value, "lora_alpha", ())]
            if layers and config.peft_type == "LORA" and not config.target_parameters:
                sizes = {n.path: (n.value.r[name], n.value.lora_alpha[name]) for n in layers}
                vars(config).update(lora_targets(sizes, [node.path for node in tree.modules]))
                config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
