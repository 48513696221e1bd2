"""The network inside a LightningModule."""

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
