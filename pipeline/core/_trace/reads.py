"""Which attributes of which objects a block of code reads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainprep.core._values import ATOMS
from trainprep.core._walk import Node, Tree

#: The id of an object and the name of an attribute, for each one that was read.
Read = set[tuple[int, str]]

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_MAX_DEPTH = 3


class Holder(NamedTuple):
    """A layer, or an object of a Python class that layers keep, such as a config."""

    value: Any
    #: The layers that have it. The first gives it its name.
    layers: list[Node]
    #: The dotted way to it from that layer.
    way: tuple[str, ...] = ()


def holders_of(tree: Tree) -> list[Holder]:
    found: dict[int, Holder] = {}
    for layer in tree.modules:
        found[id(layer.value)] = Holder(layer.value, [layer])
        pending: list[tuple[Any, tuple[str, ...]]] = [(layer.value, ())]
        while pending:
            outer, way = pending.pop()
            for name, value in vars(outer).items():
                if type(value) in ATOMS or name.startswith("_") or not _is_holder(value):
                    continue
                if id(value) not in found:
                    found[id(value)] = Holder(value, [], (*way, name))
                    if len(way) + 1 < _MAX_DEPTH:
                        pending.append((value, (*way, name)))
                found[id(value)].layers.append(layer)
    return list(found.values())


def _is_holder(value: Any) -> bool:
    if isinstance(value, (nn.Module, Tensor, dict, list, tuple, type)):
        return False
    cls = type(value)
    metaclass: Any = type(cls)
    # Neither a built-in class can be patched, nor one whose metaclass guards it, as pybind11's.
    is_open = not cls.__flags__ & _IMMUTABLE_TYPE and metaclass.__setattr__ is type.__setattr__
    return is_open and hasattr(value, "__dict__")


@contextmanager
def attribute_reads(model: nn.Module) -> Iterator[Read]:
    """Yields a set that gains each read of an attribute of the model's holders, by any code.

    Python asks an object's class for each attribute, so the classes are patched inside the block.
    """
    read: Read = set()
    classes = {type(holder.value) for holder in holders_of(Tree(model, tensors=False))}
    getters = {cls: cls.__getattribute__ for cls in classes}

    def noting(get: Callable[..., Any]) -> Callable[[Any, str], Any]:
        def get_and_note(self: Any, name: str) -> Any:
            read.add((id(self), name))
            return get(self, name)

        return get_and_note

    with ExitStack() as undo:
        for cls, get in getters.items():
            own = vars(cls).get("__getattribute__")
            type.__setattr__(cls, "__getattribute__", noting(get))
            if own is None:
                undo.callback(type.__delattr__, cls, "__getattribute__")
            else:
                undo.callback(type.__setattr__, cls, "__getattribute__", own)
        yield read
