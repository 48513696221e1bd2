"""The selector that every rule shares."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from trainprep._compat.torch import forward_pre_hooks
from trainprep.core._adapters import adapted_layers, adapter_parts, plain_paths, set_aside
from trainprep.core._errors import Problems, RecipeError, counted, did_you_mean, nearest, problem
from trainprep.core._families import families_of, family_names, family_test, has_class
from trainprep.core._globs import PathIndex, mended_globs, name_matcher, path_matcher
from trainprep.core._walk import Node, Tree, join

_KEYS = ("type", "path", "param", "exclude", "optional")
_OPTIONAL = "Add `optional: true` if the rule may match nothing."
#: How torch's pruning, and its older weight norm and spectral norm, name what they store.
_STORED = ("_orig", "_g", "_v")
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

    The tensors behind a parametrization count as their layer's, under the name they compute. So do
    those behind one of torch's hooks, such as the `weight_orig` of a pruned layer.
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


T = TypeVar("T")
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


def _is_computed(layer: Node, name: str) -> bool:
    """Whether a hook sets this plain attribute before each forward."""
    return bool(forward_pre_hooks(layer.value)) and isinstance(vars(layer.value).get(name), Tensor)


class _Index:
    """What all selections from one tree share, so that a rule costs what it selects."""

    def __init__(self, tree: Tree) -> None:
        self._modules, self._tensors = tree.modules, tree.tensors
        self._plain = plain_paths(tree)
        self.adapted = set(adapted_layers(tree))
        self.adapters, self.set_aside = adapter_parts(tree), set_aside(tree)

    def paths_of(self, layer: Node) -> tuple[str, ...]:
        """A layer inside PEFT's wrappers also goes by the path that it has without them."""
        return (*layer.aliases, self._plain[layer]) if layer in self._plain else layer.aliases

    @cached_property
    def layer_paths(self) -> PathIndex:
        layers = enumerate(self._modules)
        return PathIndex([(path, at) for at, layer in layers for path in self.paths_of(layer)])

    @cached_property
    def layer_numbers(self) -> dict[Node, int]:
        return {layer: at for at, layer in enumerate(self._modules)}

    @cached_property
    def sites(self) -> list[tuple[Node, Node, str]]:
        """Each site's tensor, layer and name, in walk order. Sites go by their position here."""
        sites = []
        for tensor in self._tensors:
            for layer, name in tensor.links:
                if type(layer.value) is ParametrizationList and layer.owner:
                    layer, name = list(layer.ancestors())[1], layer.name
                elif name.endswith(_STORED) and _is_computed(layer, name.rpartition("_")[0]):
                    name = name.rpartition("_")[0]
                sites.append((tensor, layer, name))
        return sites

    @cached_property
    def names(self) -> set[str]:
        return {name for _, _, name in self.sites} | {tensor.name for tensor in self._tensors}

    @cached_property
    def site_paths(self) -> PathIndex:
        paths = []
        for at, (tensor, layer, name) in enumerate(self.sites):
            paths += [(join(alias, name), at) for alias in self.paths_of(layer)]
            is_behind = tensor.owner is not layer or tensor.name != name  # a computed weight
            if is_behind and len(tensor.links) == 1:
                paths += [(alias, at) for alias in tensor.aliases]
        return PathIndex(paths)

    @cached_property
    def _by_layer(self) -> dict[Node, list[int]]:
        by_layer: dict[Node, list[int]] = {}
        for at, (_, layer, _) in enumerate(self.sites):
            by_layer.setdefault(layer, []).append(at)
        return by_layer

    def sites_of(self, layers: Iterable[Node]) -> set[int]:
        return {at for layer in layers for at in self._by_layer.get(layer, ())}


def _index_of(tree: Tree) -> _Index:
    index: _Index = tree.selection_index or _Index(tree)
    tree.selection_index = index
    return index


class _Search:
    """One selector's pass over one tree, gathering every entry that matches nothing."""

    def __init__(self, tree: Tree, blocks: bool = False) -> None:
        self.index = _index_of(tree)
        self.tree, self.blocks = tree, blocks
        self.model = type(tree.root.value).__name__
        self.problems = Problems()

    def layers(self, selector: Selector, key: str, optional: bool) -> list[Node]:
        if selector.param:
            text = "names tensors, but this rule acts on layers."
            self.problems.add(join(key, "param"), text, "Select the layers by `type` or `path`.")
        found = self.tree.modules
        hits = [self._layers_at(entry, key) for entry in selector.path]
        if hits:
            found = hits[0] if len(hits) == 1 else self._in_order(chain(*hits))
        if selector.type:
            found = self._of_type(found, selector, key, optional)
            if self.blocks:
                found = self._in_order(with_insides(self.tree, found))
        for entry, hit in zip(selector.path, hits, strict=True):
            self._require(hit, join(key, "path"), entry, optional, "layer", self._path_hint)
        for inner in selector.exclude:
            excluded = set(self._excluded(self.layers, inner, key, optional))
            found = [node for node in found if node not in excluded]
        return found

    def tensors(
        self, selector: Selector, key: str, optional: bool, excluding: bool = False
    ) -> list[Site]:
        index, sites = self.index, self.index.sites
        hits = [self._sites_at(entry, key) for entry in selector.path]
        layers = [layer for whole, _ in hits for layer in whole] if hits else self.tree.modules
        named = set[int]().union(*(direct for _, direct in hits))
        taken = index.sites_of(layers) | named if hits else set(range(len(sites)))
        if selector.type and excluding and not self.blocks:
            # Most blocks own no tensor, so to exclude only their own would spare nothing.
            typed = self._of_type(self.tree.modules, selector, key, optional)
            taken &= index.sites_of(with_insides(self.tree, typed))
        elif selector.type:
            holders = [sites[at][1] for at in named]
            typed = self._of_type([*layers, *holders], selector, key, optional)
            taken &= index.sites_of(typed)
            if self.blocks:
                taken |= index.sites_of(with_insides(self.tree, set(typed).intersection(layers)))
        for entry, (whole, direct) in zip(selector.path, hits, strict=True):
            hit = chain(whole, (sites[at][0] for at in direct))
            self._require(hit, join(key, "path"), entry, optional, "path", self._path_hint)
        if selector.param:
            taken = named = self._with_name(taken, selector, join(key, "param"), optional)
        spared = self.spared(selector, key, optional)
        return [Site(*sites[at], at in named) for at in sorted(taken) if sites[at][0] not in spared]

    def spared(self, selector: Selector, key: str, optional: bool) -> set[Node]:
        search = partial(self.tensors, excluding=True)
        found = (self._excluded(search, inner, key, optional) for inner in selector.exclude)
        return {site.tensor for sites in found for site in sites}

    def _excluded(
        self,
        search: Callable[[Selector, str, bool], list[ItemT]],
        inner: Selector,
        key: str,
        optional: bool,
    ) -> list[ItemT]:
        key, optional = join(key, "exclude"), optional or inner.optional
        before = len(self.problems.found)
        found = search(inner, key, optional)
        several_keys = sum(map(bool, (inner.type, inner.path, inner.param, inner.exclude))) > 1
        if several_keys and not found and not optional and len(self.problems.found) == before:
            self.problems.add(key, f"nothing in {self.model} meets all of its keys.", _OPTIONAL)
        return found

    def _in_order(self, layers: Iterable[Node]) -> list[Node]:
        return sorted(set(layers), key=self.index.layer_numbers.__getitem__)

    def _parsed(self, parse: Callable[[str], T], pattern: str, key: str) -> T:
        try:
            return parse(pattern)
        except re.error as error:
            self.problems.add(key, f"{pattern!r} is not a valid pattern: {error}.")
            raise RecipeError(*self.problems.found) from None

    def _layers_at(self, entry: str, key: str) -> list[Node]:
        numbers = self._parsed(self.index.layer_paths.matching, entry, join(key, "path"))
        return [self.tree.modules[at] for at in sorted(numbers)]

    def _sites_at(self, entry: str, key: str) -> tuple[list[Node], set[int]]:
        """The layers that a path takes whole, and the sites that it takes by their own path."""
        layers = self._layers_at(entry, key)
        if entry.startswith("re:"):  # an adapter belongs to its layer
            adapted = self.index.adapted.intersection(layers)
            layers = self._in_order([*layers, *with_insides(self.tree, adapted)])
        return layers, self.index.site_paths.matching(entry) - self.index.sites_of(layers)

    def _with_name(self, among: set[int], selector: Selector, key: str, optional: bool) -> set[int]:
        sites, found = self.index.sites, set[int]()
        for entry in selector.param:
            matches = self._parsed(name_matcher, entry, key)
            # In a plain container, the last part of a name is enough.
            names = {n for n in self.index.names if matches(n) or matches(n.rpartition(".")[2])}
            own = {at for at in among if sites[at][2] in names or sites[at][0].name in names}
            anywhere = (tensor for tensor, _, name in sites if {name, tensor.name} & names)
            hit = chain((sites[at][0] for at in own), anywhere)
            self._require(hit, key, entry, optional, "tensor", self._name_hint)
            found |= own
        return found

    def _of_type(
        self, layers: list[Node], selector: Selector, key: str, optional: bool
    ) -> list[Node]:
        hits = []
        for entry in selector.type:
            test = self._type_test(entry, layers)
            hits.append([node for node in layers if test(node.value)])
            hit = chain(hits[-1], (node for node in self.tree.modules if test(node.value)))
            name = entry if isinstance(entry, str) else entry.__name__
            self._require(hit, join(key, "type"), name, optional, "layer", self._type_hint)
        return hits[0] if len(hits) == 1 else self._in_order(chain(*hits))

    def _type_test(self, entry: str | _Class, likely: list[Node]) -> Callable[[nn.Module], bool]:
        if isinstance(entry, str) and entry in family_names():
            return family_test(entry)
        cls = _imported_class(entry) if isinstance(entry, str) else entry
        known: dict[_Class, bool] = {}

        def test(module: nn.Module) -> bool:
            if (own := type(module)) not in known:
                known[own] = issubclass(own, cls) if cls else has_class(module, str(entry))
            return known[own]

        # `Linear` is a class where the model has one; any other spelling of a family is the family.
        family, layers = str(entry).lower(), chain(likely, self.tree.modules)
        if family in family_names() and not any(test(node.value) for node in layers):
            return family_test(family)
        return test

    def _require(
        self,
        hit: Iterable[Node],
        key: str,
        entry: str,
        optional: bool,
        noun: str,
        hint: Callable[[str], str],
    ) -> None:
        """Note a problem unless the entry hit something live. It reads `hit` only that far."""
        if optional:
            return
        dropped = []
        for item in hit:
            if not item.dropped:
                return
            dropped.append(item)
        if dropped:
            self.problems.add(key, f"{entry!r} {_only_dropped(dropped)}", _OPTIONAL)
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
        if advice := _other_notation(entry, paths):
            return advice
        if mended := mended_globs(entry, paths):
            return f"Did you mean {' or '.join(map(repr, mended))}?"
        return did_you_mean(entry.removeprefix("re:"), filter(None, paths))

    def _name_hint(self, entry: str) -> str:
        if "." in entry:
            return "`param` takes a tensor's own name, such as 'weight'; give a path in `path`."
        return did_you_mean(entry, (name for _, _, name in self.index.sites))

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


def select_layers(
    tree: Tree, selector: Selector, key: str = "", *, blocks: bool = False
) -> list[Node]:
    """The modules that `selector` takes, in walk order. Errors start with the rule's `key`.

    With `blocks`, a block that `type` names takes the layers inside it along, in `exclude` too.
    """
    search = _Search(tree, blocks)
    return search.finish(search.layers(selector, key, selector.optional), selector, key, "layer")


def select_tensors(
    tree: Tree, selector: Selector, key: str = "", *, blocks: bool = False
) -> list[Site]:
    """The tensors that `selector` takes, once for each layer through which it reaches them.

    `type` takes a block's own tensors, and with `blocks` also those of the layers inside it. In
    `exclude` it always spares both.
    """
    search = _Search(tree, blocks)
    return search.finish(search.tensors(selector, key, selector.optional), selector, key, "tensor")


def excluded_tensors(tree: Tree, selector: Selector) -> set[Node]:
    """The tensors that the selector's `exclude` spares, whether its other keys take them or not."""
    return _Search(tree).spared(selector, "", optional=True)


def spared_adapters(tree: Tree, selector: Selector) -> set[Node]:
    """The parts of PEFT's adapters, which a rule that rewrites the model takes only by name."""
    written, index = " ".join((*selector.path, *selector.param)), _index_of(tree)
    adapters = set() if "lora_" in written or "trainable_tokens" in written else index.adapters
    return adapters if "original_module" in written else adapters | index.set_aside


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


def _other_notation(entry: str, paths: list[str]) -> str:
    """Advice for a path that would match if it were read as Python, peft or `re.search` read it."""
    guesses = {
        re.sub(r"\[(\d+)\]", r".\1", entry): "An index is a step of the path.",
        f"re:{entry}": "A regex starts with `re:`.",
    }
    if entry.startswith("re:"):
        guesses = {
            f"re:{start}{entry[3:].lstrip('^')}{end}": "A regex must match the whole path."
            for start, end in ((".*", ""), ("", ".*"), (".*", ".*"))
        }
    for guess, reason in guesses.items():
        with suppress(re.error, RecipeError):
            if any(map(path_matcher(guess), paths)):
                return f"Did you mean {guess!r}? {reason}"
    if "," in entry and not entry.startswith("re:"):
        return "A comma does not part paths. Write a list: [first, second]."
    return ""
