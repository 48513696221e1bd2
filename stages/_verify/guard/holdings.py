"""The helper objects that a training step may change: a pool of images, an average, a schedule."""

import io
import operator
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from trainprep._compat.torch import copy_on_write, has_values
from trainprep.core._trace.snapshot import Snapshot
from trainprep.core._values import ATOMS
from trainprep.core._walk import OWN_PREFIX, Tree

#: Larger containers and arrays are data, which a step reads or adds to, and too slow to copy.
_MEMBERS, _BYTES = 10_000, 1 << 24
_NOT_HELPERS = {*sys.stdlib_module_names, "pytorch_lightning", "lightning_fabric", "lightning"}
_PLAIN_BASES = {"object", "ABC", "Generic", "Protocol", "SimpleNamespace", "Namespace"}


class _NoDraws:
    """Stands in for an iterator, since what is taken from one cannot be put back."""

    def __iter__(self) -> "_NoDraws":
        return self

    def __next__(self) -> NoReturn:
        raise RuntimeError("it draws from an iterator, which cannot be wound back")


@contextmanager
def kept_holdings(tree: Tree) -> Iterator[None]:
    """After the block, put back what the modules hold besides the tensors that a probe keeps."""
    held = _holdings(tree)
    with Snapshot(held), ExitStack() as undo:
        for value in held:
            if isinstance(value, Tensor):
                if value.is_leaf and not is_lazy(value) and has_values(value):
                    data, lazy = value.data, copy_on_write(value.data)
                    undo.callback(setattr, value, "data", data)
                    value.data = data.clone() if lazy is None else lazy
            elif type(value).__name__ == "ndarray":
                if value.flags.writeable and value.nbytes <= _BYTES:
                    undo.callback(operator.setitem, value, ..., value.copy())
            elif type(value) in (dict, list) and len(value) <= _MEMBERS:
                for key, member in list(value.items() if type(value) is dict else enumerate(value)):
                    if _is_iterator(member):
                        value[key] = _NoDraws()
        yield


def _holdings(tree: Tree) -> list[Any]:
    pending: list[Any] = [vars(node.value) for node in tree.modules]
    seen, found = {id(node.value) for node in tree.nodes}, []
    while pending:
        if id(value := pending.pop()) in seen or _is_iterator(value):
            continue
        seen.add(id(value))
        found.append(value)
        if isinstance(value, (dict, list, tuple, deque)):
            if len(value) <= _MEMBERS:
                pending += (m for m in _members(value) if type(m) not in ATOMS)
        elif _is_helper(value):
            pending.append(vars(value))
    return found


def _members(container: Any) -> Any:
    if not isinstance(container, dict):
        return container
    named = container.items()
    return (m for key, m in named if not (isinstance(key, str) and key.startswith(OWN_PREFIX)))


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, (io.IOBase, nn.Module))


def _is_helper(value: Any) -> bool:
    """Not the Trainer's parts, not the data, and nothing that another thread may be changing."""
    if isinstance(value, (Tensor, Dataset, DataLoader)) or not type(value).__dictoffset__:
        return False
    bases = (cls for cls in type(value).__mro__ if cls.__name__ not in _PLAIN_BASES)
    homes = [cls.__module__ for cls in bases]
    if any(home.partition(".")[0] in _NOT_HELPERS for home in homes):
        return False
    if any(home.startswith("torch.distributed") for home in homes):  # a probe keeps FSDP's state
        return False
    return not any(type(m).__module__ in ("_thread", "threading") for m in vars(value).values())
