"""Traversal: every module and tensor of a model, once, under all of its names."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from trainprep._compat.lightning import SAVED_HYPERPARAMETERS
from trainprep._compat.torch import (
    RNN_WEIGHT_LISTS,
    WRAPPERS,
    buffer_table,
    child_table,
    parameter_table,
)
from trainprep.core._errors import TrainprepError, did_you_mean, problem
from trainprep.core._paths import join as join
from trainprep.core._values import ATOMS

Kind = Literal["module", "parameter", "buffer", "tensor"]
ModuleT = TypeVar("ModuleT", bound=nn.Module)

#: Attributes with this prefix hold trainprep's own state, and are no part of the model's tree.
OWN_PREFIX = "_trainprep"
#: The attribute, on a module or a placeholder tensor, that names the cut which dropped it.
DROPPED = "_trainprep_dropped"

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_BASE_COUNT = len(_BASE_ATTRIBUTES)
_BOOKKEEPING = _BASE_ATTRIBUTES | RNN_WEIGHT_LISTS
# Sharing at every level doubles the names at every level; this bounds the work.
_MAX_DESCENTS = 1024


class Node:
    """One module or tensor of a model.

    `path` is the first registered name, and `aliases` all of them, `path` first. `parent` is the
    module that owns the value under `path`. `registered` is false for what PyTorch does not see:
    plain tensor attributes, and whatever only a plain list, tuple or dict holds.
    """

    __slots__ = ("_aliases", "_links", "kind", "name", "owner", "path", "registered", "value")

    def __init__(
        self, path: str, name: str, value: Any, kind: Kind, owner: "Node | None", registered: bool
    ) -> None:
        self.path = path
        #: The path from the parent: `weight`, or `a.1.y` through plain containers.
        self.name = name
        self.value = value
        self.kind = kind
        #: The parent's node.
        self.owner = owner
        self.registered = registered
        self._aliases: list[str] | None = None
        self._links: list[tuple[Node, str]] | None = None

    @property
    def parent(self) -> nn.Module | None:
        return None if self.owner is None else self.owner.value

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.path,) if self._aliases is None else (self.path, *self._aliases)

    @property
    def links(self) -> list[tuple["Node", str]]:
        """Each module that holds the value, with the name that it holds it under."""
        first = [] if self.owner is None else [(self.owner, self.name)]
        return first + self._links if self._links else first

    @property
    def dropped(self) -> str | None:
        """The name of the cut that dropped this, if one did."""
        cut: str | None = self.value.__dict__.get(DROPPED)
        return cut

    def ancestors(self) -> Iterator["Node"]:
        """The modules above this node, nearest first."""
        node = self.owner
        while node is not None:
            yield node
            node = node.owner

    def __repr__(self) -> str:
        return f"Node({self.path!r}, {type(self.value).__name__})"


class _WrappedAttribute(dict[type, str | None]):
    """By class, where a wrapper keeps its model; None for any other class."""

    def __missing__(self, cls: type) -> str | None:
        names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
        self[cls] = next((WRAPPERS[name] for name in names if name in WRAPPERS), None)
        return self[cls]


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any torch.compile, DDP and DataParallel wrappers."""
    wrapped = _WrappedAttribute()
    while attribute := wrapped[type(module)]:
        module = getattr(module, attribute)
    return module


def _loose_members(module: nn.Module, skipped: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """Modules and tensors held by plain attributes, directly or in nested containers."""
    for attribute, held in module.__dict__.items():
        if attribute in skipped or type(held) in ATOMS or attribute.startswith(OWN_PREFIX):
            continue
        if type(held) is tuple and ATOMS.issuperset(map(type, held)):
            continue
        pending, opened = [(attribute, held)], set()
        while pending:
            name, value = pending.pop()
            if isinstance(value, nn.Module):
                yield name, unwrap(value)
            elif isinstance(value, Tensor):
                yield name, value
            elif isinstance(value, (list, tuple, dict)) and id(value) not in opened:
                opened.add(id(value))
                items = value.items() if isinstance(value, dict) else enumerate(value)
                inner = [(f"{name}.{key}", item) for key, item in items if type(item) not in ATOMS]
                pending.extend(reversed(inner))


class Tree:
    """The result of one walk, with constant-time look-ups. It does not follow later edits.

    `tensors=False` leaves tensors out, which is faster. A LightningModule's saved hyperparameters
    may hold a copy of its network, and are no part of the model.
    """

    def __init__(
        self, model: nn.Module, *, prefix: str = "", recursive: bool = True, tensors: bool = True
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
        self._with_tensors, self._recursive = tensors, recursive
        #: What the first selection from this tree leaves for later ones.
        self.selection_index: Any = None
        self._by_id: dict[int, Node] = {}
        self._loose: list[tuple[Node, str, Any]] = []
        self._repeats: list[tuple[Node, str, Node, bool]] = []
        self._scan(None, prefix, unwrap(model), registered=True)
        self.root = next(iter(self._by_id.values()))
        registered_count = len(self._by_id)
        # Plain containers come last, so that a registered name is always the canonical one.
        for owner, name, value in self._loose:
            if id(value) in self._by_id:
                self._repeats.append((owner, name, self._by_id[id(value)], False))
            elif isinstance(value, nn.Module):
                self._scan(owner, name, value, registered=False)
            elif tensors:
                kind: Kind = "parameter" if isinstance(value, nn.Parameter) else "tensor"
                path = join(owner.path, name)
                self._by_id[id(value)] = Node(path, name, value, kind, owner, False)
        #: Every node, parents first, in registration order.
        self.nodes = list(self._by_id.values())
        if len(self.nodes) > registered_count:
            self.nodes = list(self.ordered())
        if self._repeats:
            self._add_aliases()

    def _skipped(self) -> frozenset[str]:
        """The attributes that are not searched for modules and tensors."""
        return _BOOKKEEPING | SAVED_HYPERPARAMETERS

    def _scan(self, top: Node | None, top_name: str, start: nn.Module, registered: bool) -> None:
        by_id, with_tensors, wrapped = self._by_id, self._with_tensors, _WrappedAttribute()
        only_atoms, skipped = ATOMS.issuperset, self._skipped()
        stack: list[tuple[Node | None, Iterator[tuple[str, Any]]]]
        stack = [(top, iter([(top_name, start)]))]
        while stack:
            owner, children = stack[-1]
            stem = f"{owner.path}." if owner is not None and owner.path else ""
            for name, module in children:
                if module is None:
                    continue
                if wrapped[type(module)]:
                    module = unwrap(module)
                key = id(module)
                if key in by_id:
                    assert owner is not None
                    self._repeats.append((owner, name, by_id[key], registered))
                    continue
                node = by_id[key] = Node(stem + name, name, module, "module", owner, registered)
                if owner is not None and not self._recursive:
                    continue
                if with_tensors:
                    self._scan_tensors(node)
                # nn.Module's own attributes end with a dict, so this test cannot miss one that
                # a constructor set before calling super().__init__().
                if not only_atoms(map(type, islice(module.__dict__.values(), _BASE_COUNT, None))):
                    self._loose += [(node, *each) for each in _loose_members(module, skipped)]
                if child_table(module):
                    stack.append((node, iter(child_table(module).items())))
                    break
            else:
                stack.pop()

    def _scan_tensors(self, owner: Node) -> None:
        by_id, stem = self._by_id, f"{owner.path}." if owner.path else ""
        kind: Kind = "parameter"
        for table in (parameter_table(owner.value), buffer_table(owner.value)):
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if id(tensor) in by_id:
                    self._repeats.append((owner, name, by_id[id(tensor)], owner.registered))
                else:
                    node = Node(stem + name, name, tensor, kind, owner, owner.registered)
                    by_id[id(tensor)] = node
            kind = "buffer"

    def _add_aliases(self) -> None:
        """Name everything again below each repeated link. A link back up the path is no alias."""
        shared: dict[Node, list[tuple[str, Node]]] = {}
        for owner, name, node, registered in self._repeats:
            if registered:
                shared.setdefault(owner, []).append((name, node))
        descents: dict[Node, int] = {}
        for owner, name, start, _ in self._repeats:
            trail = {owner, *owner.ancestors()} if start.kind == "module" else set()
            if start in trail:
                continue
            start._links = [*(start._links or []), (owner, name)]
            pending: list[tuple[str | None, Node]] = [(join(owner.path, name), start)]
            while pending:
                path, node = pending.pop()
                if path is None:
                    trail.remove(node)
                    continue
                if node in trail:
                    continue
                if node._aliases is None:
                    node._aliases = []
                node._aliases.append(path)
                descents[node] = descents.get(node, 0) + 1
                if node.kind == "module" and descents[node] <= _MAX_DESCENTS:
                    trail.add(node)
                    below = [(child.name, child) for child in self.children(node)]
                    below += shared.get(node, [])
                    pending.append((None, node))
                    pending.extend((f"{path}.{name}", child) for name, child in reversed(below))

    @cached_property
    def _children(self) -> dict[Node | None, list[Node]]:
        children: dict[Node | None, list[Node]] = {}
        for node in self._by_id.values():
            children.setdefault(node.owner, []).append(node)
        return children

    @cached_property
    def _by_path(self) -> dict[str, Node]:
        return {alias: node for node in self.nodes for alias in node.aliases}

    @cached_property
    def modules(self) -> list[Node]:
        if not self._with_tensors:
            return self.nodes
        return [node for node in self.nodes if node.kind == "module"]

    @cached_property
    def tensors(self) -> list[Node]:
        """Parameters, buffers and plain tensors."""
        return [node for node in self.nodes if node.kind != "module"]

    @cached_property
    def parameters(self) -> list[Node]:
        """The registered parameters: what `model.parameters()` gives an optimizer."""
        return [node for node in self.tensors if node.kind == "parameter" and node.registered]

    def children(self, node: Node) -> list[Node]:
        """The modules and tensors whose canonical path is directly below `node`."""
        return self._children.get(node, [])

    def ordered(self, order: str = "pre", sort: bool = False) -> Iterator[Node]:
        pending = [(self.root, False)]
        while pending:
            node, opened = pending.pop()
            if opened or order == "pre":
                yield node
            if opened:
                continue
            if order == "post":
                pending.append((node, True))
            children = self.children(node)
            if sort and not isinstance(node.value, nn.Sequential):
                children = sorted(children, key=_name_order)
            pending.extend((child, False) for child in reversed(children))

    def get(self, path: str) -> Node | None:
        """The node that has `path` among its aliases."""
        node = self._by_path.get(path)
        if node is None and not SAVED_HYPERPARAMETERS.isdisjoint(path.split(".")):
            return self._with_hyperparameters.get(path)
        return node

    @cached_property
    def _with_hyperparameters(self) -> dict[str, Node]:
        """The plans and weights that release 0.1.0 stored name the copies in hyperparameters."""
        return _TreeWithHyperparameters(self.root.value)._by_path

    def __getitem__(self, path: str) -> Node:
        if (node := self.get(path)) is None:
            text = f"{type(self.root.value).__name__} has nothing at {path!r}."
            raise TrainprepError(problem("", text, did_you_mean(path, self._by_path)))
        return node

    def find(self, value: nn.Module | Tensor) -> Node | None:
        """The node of this very module or tensor."""
        node = self._by_id.get(id(value))
        if node is None and isinstance(value, nn.Module):
            return self._by_id.get(id(unwrap(value)))
        return node

    def node_of(self, value: nn.Module | Tensor) -> Node:
        if (node := self.find(value)) is None:
            model = type(self.root.value).__name__
            raise NotInModel(f"this {type(value).__name__} is not part of {model}.")
        return node

    def parent_of(self, value: nn.Module | Tensor) -> nn.Module | None:
        return self.node_of(value).parent

    def path_of(self, value: nn.Module | Tensor) -> str:
        return self.node_of(value).path


class _TreeWithHyperparameters(Tree):
    def _skipped(self) -> frozenset[str]:
        return _BOOKKEEPING


class NotInModel(TrainprepError, ValueError):
    """A module or tensor was looked up in a model that does not hold it."""


def _name_order(node: Node) -> list[tuple[int, int, str]]:
    return [(0, int(s), "") if s.isdecimal() else (1, 0, s) for s in node.name.split(".")]


def walk(
    model: nn.Module,
    recursive: bool = True,
    order: Literal["pre", "post"] = "pre",
    sort: bool = False,
    prefix: str = "",
    predicate: Callable[[Node], object] | None = None,
) -> Iterator[Node]:
    """Yield each module, parameter, buffer and plain tensor attribute of `model` once.

    The model is read before the first node is yielded, so the caller may edit it on the way.

    Args:
        recursive: False stops at the root's own tensors and direct children.
        order: "pre" yields a module before its members, "post" after them.
        sort: order siblings by name, not by registration. Sequences stay in index order.
        prefix: the root's path.
        predicate: yield only the nodes that it accepts. It does not stop the descent.
    """
    if order not in ("pre", "post"):
        raise ValueError(f"order must be 'pre' or 'post', got {order!r}")
    tree = Tree(model, prefix=prefix.removesuffix("."), recursive=recursive)
    nodes = iter(tree.nodes) if order == "pre" and not sort else tree.ordered(order, sort)
    return nodes if predicate is None else filter(predicate, nodes)


def apply(model: ModuleT, fn: Callable[[nn.Module], object]) -> ModuleT:
    """Call `fn` once on each module, children first, and return `model`."""
    for node in Tree(model, tensors=False).ordered("post"):
        fn(node.value)
    return model


def parent_of(model: nn.Module, module: nn.Module | Tensor) -> nn.Module | None:
    """The module that owns `module`; None for the root. For many look-ups, keep a `Tree`."""
    return Tree(model).parent_of(module)


def path_of(model: nn.Module, module: nn.Module | Tensor) -> str:
    """The canonical path of `module`. For many look-ups, keep a `Tree`."""
    return Tree(model).path_of(module)
