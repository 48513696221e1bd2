"""The network inside a LightningModule."""

from typing import Any

from torch import nn

from trainprep.core._errors import RecipeError, did_you_mean, problem
from trainprep.core._walk import Tree


def find_network(module: nn.Module, root: str) -> nn.Module | None:
    if not root:
        return module
    node = Tree(module, tensors=False).get(root)
    return None if node is None else node.value


def network_at(module: nn.Module, root: str) -> nn.Module:
    if (network := find_network(module, root)) is None:
        paths = [node.path for node in Tree(module, tensors=False).modules if node.path]
        near = did_you_mean(root, [path for path in paths if path.count(".") <= root.count(".")])
        hint = "It must exist by the end of the module's `setup` and `configure_model`."
        text = f"{type(module).__name__} has no module at {root!r}."
        raise RecipeError(problem("root", text, near, hint))
    return network


def overrides(owner: Any, hook: str) -> bool:
    """Whether a user's class defines one of Lightning's hooks, in either package."""
    method = getattr(owner, hook, None)
    home = getattr(method, "__module__", None) or ""
    return method is not None and not home.startswith(
        ("pytorch_lightning.core", "lightning.pytorch.core")
    )
