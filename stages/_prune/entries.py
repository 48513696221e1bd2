"""Taking the last entries out of a container. What is left is an ordinary model."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from trainprep._compat.torch import child_table, load_pre_hooks
from trainprep.core._cut.runtime import add_hook
from trainprep.core._cut.surgery import IgnoreKeys
from trainprep.core._trace.snapshot import kept_attributes
from trainprep.core._walk import Tree


class IgnoreEntries(IgnoreKeys):
    """Takes the removed entries' tensors out of a checkpoint that is being loaded."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "IgnoreEntries":
        return IgnoreEntries(copy.deepcopy(self.module, memo), self.names)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        # A pickle of the shortened model must open without trainprep: it gets a hook that takes
        # any arguments and does nothing.
        return getattr, ("", "format")


def entry_names(container: nn.Module) -> list[str]:
    return list(child_table(container))


def remove_entries(container: nn.Module, names: list[str]) -> None:
    saved = (child_table(container)[name].state_dict(prefix=f"{name}.") for name in names)  # type: ignore[union-attr]
    keys = [key for state in saved for key in state]
    for name in names:
        delattr(container, name)
    add_hook(load_pre_hooks(container), IgnoreEntries(container, keys))


def own_configs(tree: Tree) -> None:
    """Give the model copies of its configs: another model may have been built from the same."""
    copies: dict[int, Any] = {}
    for node in tree.modules:
        if is_config(config := vars(node.value).get("config")):
            vars(node.value)["config"] = copy.deepcopy(config, copies)


def is_config(value: Any) -> bool:
    """Whether this is a transformers config."""
    return hasattr(value, "to_dict") and hasattr(value, "model_type")


@contextmanager
def edits_undone(model: nn.Module) -> Iterator[None]:
    """Put back every module's children and attributes after the block."""
    with ExitStack() as undo:
        for node in Tree(model, tensors=False).modules:
            undo.enter_context(kept_attributes([node.value]))
        yield
