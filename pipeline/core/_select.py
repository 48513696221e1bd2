"""The selector that every rule shares."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from trainprep.core._errors import Problems, RecipeError, counted, did_you_mean, nearest, problem
from trainprep.core._families import families_of, family_names, family_test, has_class
from trainprep.core._globs import Matcher, name_matcher, path_matcher
from trainprep.core._walk import Node, Tree, join

_KEYS = ("type", "path", "param", "exclude", "optional")
_OPTIONAL = "Add `optional: true` if the rule may match nothing."
_Class = type


@dataclass(frozen=True)
class Selector:
    """Keys combine with AND, the entries of one key with OR. No key selects everything."""

    type: tuple[str | _Class, ...] = ()
    path: tuple[str, ...] = ()
    param: tuple[str, ...] = ()
    exclude: tuple["Selector", ...] = ()
    optional: bool = False

    @classmethod
    def of(cls, spec: "str | Mapping[str, Any] | Selector") -> "Selector":
        """Read a selector as people write it: a bare string is a path, a scalar a list of one."""
        if isinstance(spec, Selector):
            return spec
        if isinstance(spec, str):
            return cls(path=(spec,))
        if not isinstance(spec, Mapping):
            raise RecipeError(f"a selector is a path or a mapping, got {spec!r}.")
        for key in spec:
            if key not in _KEYS:
                raise RecipeError(problem(key, "is no selector key.", did_you_mean(key, _KEYS)))
        return cls(
            type=_entries(spec, "type", (str, _Class)),
            path=_entries(spec, "path", (str,)),
            param=_entries(spec, "param", (str,)),
            exclude=tuple(map(cls.of, _entries(spec, "exclude", (object,)))),
            optional=bool(spec.get("optional")),
        )


def _entries(spec: Mapping[str, Any], key: str, allowed: tuple[_Class, ...]) -> tuple[Any, ...]:
    value = spec.get(key)
    if value is None:
        return ()
    entries = (
        tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
    )
    if not entries and key != "exclude":
        raise RecipeError(problem(key, "is an empty list.", "Leave it out to select everything."))
    for entry in entries:
        if not isinstance(entry, allowed):
            raise RecipeError(problem(key, f"expected a string, got {entry!r}."))
    return entries


class Site(NamedTuple):
    """A tensor as one layer holds it. A tied tensor has a site in each of its layers.

    The tensors behind a parametrization count as their layer's, under the name they compute.
    """

    tensor: Node
    layer: Node
    name: str
    #: Whether `param` or the tensor's own path picked it, rather than its layer being picked.
    named: bool = False

    @property
    def path(self) -> str:
        return join(self.layer.path, self.name)

    @property
    def dropped(self) -> str | None:
        return self.tensor.dropped


# A site before it is chosen, as a bare tuple: large models have many.
_Holding = tuple[Node, Node, str]
ItemT = TypeVar("ItemT", Node, Site)


def _imported_class(dotted: str) -> _Class | None:
    """Resolve a dotted path without importing: a class that a model uses is imported already."""
    parts = dotted.split(".")
    for split in range(len(parts) - 1, 0, -1):
        if (found := sys.modules.get(".".join(parts[:split]))) is not None:
            for part in parts[split:]:
                found = getattr(found, part, None)
            return found if isinstance(found, _Class) else None
    return None


class _Search:
    """One selector's pass over one tree, gathering every entry that matches nothing."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.model = type(tree.root.value).__name__
        self.problems = Problems()

    @cached_property
    def holdings(self) -> list[_Holding]:
        holdings: list[Any] = []
        for tensor in self.tree.tensors:
            holdings.append((tensor, tensor.owner, tensor.name))
            if tensor._links:
                holdings += [(tensor, *link) for link in tensor._links]
        lists = {n for n in self.tree.modules if type(n.value) is ParametrizationList and n.owner}
        if not lists:
            return holdings
        return [
            (tensor, list(layer.ancestors())[1], layer.name)
            if layer in lists
            else (tensor, layer, name)
            for tensor, layer, name in holdings
        ]

    def layers(self, selector: Selector, key: str, optional: bool) -> list[Node]:
        if selector.param:
            text = "names tensors, but this rule acts on layers."
            self.problems.add(join(key, "param"), text, "Select the layers by `type` or `path`.")
        found = self.tree.modules
        if selector.type:
            found = self._by_type(selector, key, optional)
        if selector.path:
            hits = [self._layers_at(entry, join(key, "path")) for entry in selector.path]
            for entry, hit in zip(selector.path, hits, strict=True):
                self._require(hit, join(key, "path"), entry, optional, "layer", self._path_hint)
            found = _among(found, hits)
        for inner in selector.exclude:
            excluded = set(self._excluded(self.layers, inner, key, optional))
            found = [node for node in found if node not in excluded]
        return found

    def tensors(
        self, selector: Selector, key: str, optional: bool, blocks: bool = False
    ) -> list[Site]:
        """With `blocks`, `type` also takes the tensors of the layers inside its matches."""
        found, named = self.holdings, set[_Holding]()
        if selector.type:
            typed = self._by_type(selector, key, optional)
            layers = with_insides(self.tree, typed) if blocks else set(typed)
            found = [held for held in found if held[1] in layers]
        if selector.path:
            layers = set()
            for entry in selector.path:
                whole, direct = self._tensors_at(entry, join(key, "path"), optional)
                layers |= whole
                named.update(direct)
            found = [held for held in found if held[1] in layers or held in named]
        if selector.param:
            names = {
                n for e in selector.param for n in self._names(e, join(key, "param"), optional)
            }
            found = [held for held in found if held[2] in names or held[0].name in names]
        # Most blocks own no tensor, so to exclude only their own would spare nothing.
        within = partial(self.tensors, blocks=True)
        for inner in selector.exclude:
            excluded = {site.tensor for site in self._excluded(within, inner, key, optional)}
            found = [held for held in found if held[0] not in excluded]
        return [Site(*held, bool(selector.param) or held in named) for held in found]

    def _excluded(
        self,
        search: Callable[[Selector, str, bool], list[ItemT]],
        inner: Selector,
        key: str,
        optional: bool,
    ) -> list[ItemT]:
        key, optional, before = (
            join(key, "exclude"),
            optional or inner.optional,
            len(self.problems.found),
        )
        found = search(inner, key, optional)
        several_keys = sum(map(bool, (inner.type, inner.path, inner.param, inner.exclude))) > 1
        if several_keys and not found and not optional and len(self.problems.found) == before:
            self.problems.add(key, f"nothing in {self.model} meets all of its keys.", _OPTIONAL)
        return found

    def _compile(self, compiler: Callable[[str], Matcher], entry: str, key: str) -> Matcher:
        try:
            return compiler(entry)
        except re.error as error:
            self.problems.add(key, f"{entry!r} is not a valid pattern: {error}.")
            raise RecipeError(*self.problems.found) from None

    def _layers_at(self, entry: str, key: str) -> list[Node]:
        matches = self._compile(path_matcher, entry, key)
        return [
            node
            for node in self.tree.modules
            if matches(node.path) or (node._aliases and any(map(matches, node._aliases)))
        ]

    def _tensors_at(self, entry: str, key: str, optional: bool) -> tuple[set[Node], list[_Holding]]:
        """The layers that a path takes whole, and the tensors that it takes by their own path."""
        layers, matches = set(self._layers_at(entry, key)), path_matcher(entry)
        direct = [
            held for held in self.holdings if held[1] not in layers and _held_at(held, matches)
        ]
        hit = [*layers, *(tensor for tensor, _, _ in direct)]
        self._require(hit, key, entry, optional, "path", self._path_hint)
        return layers, direct

    def _names(self, entry: str, key: str, optional: bool) -> set[str]:
        matches = self._compile(name_matcher, entry, key)
        known = {held[2] for held in self.holdings} | {node.name for node in self.tree.tensors}
        names = {name for name in known if matches(name) or matches(name.rpartition(".")[2])}
        hit = [tensor for tensor, _, name in self.holdings if name in names or tensor.name in names]
        self._require(hit, key, entry, optional, "tensor", self._name_hint)
        return names

    def _by_type(self, selector: Selector, key: str, optional: bool) -> list[Node]:
        hits = []
        for entry in selector.type:
            test = self._type_test(entry)
            hits.append([node for node in self.tree.modules if test(node.value)])
            name = entry if isinstance(entry, str) else entry.__name__
            self._require(hits[-1], join(key, "type"), name, optional, "layer", self._type_hint)
        return hits[0] if len(hits) == 1 else _among(self.tree.modules, hits)

    def _type_test(self, entry: str | _Class) -> Callable[[nn.Module], bool]:
        if isinstance(entry, str) and entry in family_names():
            return family_test(entry)
        cls = _imported_class(entry) if isinstance(entry, str) else entry
        samples = {type(node.value): node.value for node in self.tree.modules}
        if cls is not None:
            classes = {each for each in samples if issubclass(each, cls)}
        else:
            classes = {each for each, sample in samples.items() if has_class(sample, str(entry))}
        # `Linear` is a class where the model has one; any other spelling of a family is the family.
        if not classes and str(entry).lower() in family_names():
            return family_test(str(entry).lower())
        return lambda module: type(module) in classes

    def _require(
        self,
        hit: list[ItemT],
        key: str,
        entry: str,
        optional: bool,
        noun: str,
        hint: Callable[[str], str],
    ) -> None:
        if optional or any(not item.dropped for item in hit):
            return
        if hit:
            self.problems.add(key, f"{entry!r} {_only_dropped(hit)}", _OPTIONAL)
        else:
            text = f"{entry!r} matches no {noun} of {self.model}."
            self.problems.add(key, text, hint(entry), _OPTIONAL, code="no_match")

    def _type_hint(self, entry: str) -> str:
        live = [node.value for node in self.tree.modules if not node.dropped]
        counts = Counter(type(module).__name__ for module in live)
        samples = {type(module).__name__: module for module in live}
        families = list(dict.fromkeys(f for each in samples.values() for f in families_of(each)))
        word = entry.rpartition(".")[2]
        classes = nearest(word, counts, 2)
        related = nearest(word, families, 1) or (
            families_of(samples[classes[0]]) if classes else []
        )
        options = [f"{name!r} ({counted(counts[name], 'layer')})" for name in classes]
        options += [f"the family {family!r}" for family in related[:1]]
        if options:
            return f"Did you mean {' or '.join(options)}?"
        return did_you_mean(word, [*families, *counts])

    def _path_hint(self, entry: str) -> str:
        tree = Tree(self.tree.root.value)
        if (node := tree.get(entry)) is not None and node.kind != "module":
            return "That is a tensor, and this rule acts on layers."
        paths = [alias for node in self.tree.nodes if not node.dropped for alias in node.aliases]
        if not entry.startswith("re:") and any(map(path_matcher(f"**.{entry}"), paths)):
            return f"Did you mean {'**.' + entry.removeprefix('*.')!r}? Paths start at the root."
        return did_you_mean(entry.removeprefix("re:"), filter(None, paths))

    def _name_hint(self, entry: str) -> str:
        if "." in entry:
            return "`param` takes a tensor's own name, such as 'weight'; give a path in `path`."
        return did_you_mean(entry, (name for _, _, name in self.holdings))

    def finish(self, found: list[ItemT], selector: Selector, key: str, noun: str) -> list[ItemT]:
        self.problems.raise_any()
        live = [item for item in found if not item.dropped]
        if live or selector.optional:
            return live
        text = f"selects nothing: no {noun} of {self.model} meets all of its keys together."
        text = _only_dropped(found) if found else text
        hint = self._block_hint(selector) if noun == "tensor" and not found else ""
        raise RecipeError(problem(key or "selector", text, hint, _OPTIONAL, code="selects_nothing"))

    def _block_hint(self, selector: Selector) -> str:
        keys = Selector(selector.type, selector.path)
        layers = self.layers(keys, "", optional=True)
        if not layers or self.tensors(keys, "", optional=True):
            return ""
        if not any(Tree(node.value).tensors for node in layers):
            return ""
        return (
            f"Blocks such as {layers[0].path or self.model!r} hold their tensors in inner layers. "
            "A plain `path` takes those too; `type` and `re:` do not."
        )


def with_insides(tree: Tree, layers: Iterable[Node]) -> set[Node]:
    """The layers, and all the layers below them."""
    found: set[Node] = set()
    for layer in layers:
        if layer not in found:
            found.update(tree.node_of(n.value) for n in Tree(layer.value, tensors=False).modules)
    return found


def _only_dropped(hit: Iterable[Node | Site]) -> str:
    cuts = " and ".join(sorted({repr(item.dropped) for item in hit}))
    return f"matches only what the cut {cuts} dropped."


def _among(items: list[ItemT], hits: list[list[ItemT]]) -> list[ItemT]:
    allowed = set().union(*hits)
    return [item for item in items if item in allowed]


def _held_at(held: _Holding, matches: Matcher) -> bool:
    tensor, layer, name = held
    paths = [join(alias, name) for alias in layer.aliases]
    if tensor.owner is not layer and not tensor._links:  # behind a parametrization
        paths += tensor.aliases
    return any(map(matches, paths))


def select_layers(tree: Tree, selector: Selector, key: str = "") -> list[Node]:
    """The modules that `selector` takes, in walk order. Errors start with the rule's `key`."""
    search = _Search(tree)
    return search.finish(search.layers(selector, key, selector.optional), selector, key, "layer")


def select_tensors(tree: Tree, selector: Selector, key: str = "") -> list[Site]:
    """The tensors that `selector` takes, once for each layer through which it reaches them."""
    search = _Search(tree)
    return search.finish(search.tensors(selector, key, selector.optional), selector, key, "tensor")


def select(
    model: nn.Module,
    type: str | _Class | Sequence[str | _Class] | None = None,
    path: str | Sequence[str] | None = None,
    param: str | Sequence[str] | None = None,
    exclude: Any = None,
    optional: bool = False,
) -> list[Node]:
    """The module nodes that the selector takes; with `param`, the tensor nodes. Each comes once.

    Raises RecipeError, with the nearest names, for an entry that matches nothing, unless
    `optional`.
    """
    selector = Selector.of(
        {"type": type, "path": path, "param": param, "exclude": exclude, "optional": optional}
    )
    if not selector.param:
        return select_layers(Tree(model, tensors=False), selector)
    return list(dict.fromkeys(site.tensor for site in select_tensors(Tree(model), selector)))
