"""The numbers and lists, in configs and on modules, that must follow the renumbered blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from trainprep._protocol import Finding, finding
from trainprep.core import Node, Tree
from trainprep.core._configs import configs_in, is_config, is_pretrained
from trainprep.core._settings import Settings, get_dotted
from trainprep.stages._prune import fields
from trainprep.stages._prune.counts import Search
from trainprep.stages._prune.plan import CountEdit, Removal
from trainprep.stages._prune.runs import Runs
from trainprep.stages._prune.stacks import Stack, Stacks, is_inside
from trainprep.stages._prune.twins import Difference, Twin, is_plain

_INDEX = re.compile(r"^_?((layer|block)_?(idx|id|index|ind|num|number|no|i)|idx|index)$")
_OF_REACH = re.compile(r"slid|local|global|window|chunk|sparse|causal|topk|full_att")
_OWN_COUNT = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|(^|_)(layers|depths?)$")


@dataclass
class Draft:
    """One way to shorten the model."""

    removal: Removal
    findings: list[Finding] = field(default_factory=list)
    #: The settings of layers that a model constructed from the new config would not have.
    drift: list[Difference] = field(default_factory=list)


class Drafts:
    """The ways to make a model agree with its shortened containers, the likeliest first."""

    def __init__(self, tree: Tree, stacks: Stacks, runs: Runs, *, is_checked: bool) -> None:
        """`is_checked` tells whether a draft that changes the blocks' outputs would be noticed."""
        self._tree, self._stacks, self._runs = tree, stacks, runs
        self._tries_flags = is_checked or runs.context.weightless
        self._searches: dict[tuple[Node, bool], Search] = {}

    def __iter__(self) -> Iterator[Draft]:
        seen: list[Removal] = []
        for doubt in (None, "flags", "config lists", "module lists", "gifts", "indices"):
            draft = self._draft(doubt)
            if draft.removal not in seen:
                seen.append(draft.removal)
                yield draft

    def _draft(self, doubt: str | None) -> Draft:
        draft = Draft(Removal(entries=self._stacks.entries, counts=[]))
        edits: dict[tuple[str, str], Any] = {}
        unexplained = dict(self._stacks)
        for holder, (old, own) in self._holders.items():
            if old is None:
                edits |= _guessed(holder, own, draft)
                continue
            key = holder, doubt == "config lists"
            search = self._searches.get(key) or Search(holder, old, own, wary=key[1])
            self._searches[key] = search
            edits |= self._adopted(holder, old, search, draft, doubt)
            draft.findings += [_uncounted(own[path], why) for path, why in search.failed.items()]
            for path in own.keys() - search.failed.keys():
                del unexplained[path]
        for stack in unexplained.values():
            edits |= self._own_counts(stack, lists=doubt == "module lists")
            indices = self._indices(stack)
            if doubt != "indices":
                edits |= indices
            elif indices:
                draft.findings.append(_unnumbered(stack, next(iter(indices))[1]))
        for (path, attribute), new in edits.items():
            old, new = _listed(get_dotted(self._tree[path].value, attribute)), _listed(new)
            if old != new and (moved := self._stacks.moved(path)) is not None:
                edit = CountEdit(module=moved, attribute=attribute, old=old, new=new)
                draft.removal.counts.append(edit)
        return draft

    @cached_property
    def _holders(self) -> dict[Node, tuple[Twin | None, Stacks]]:
        """The outermost modules with a config, each with its twin and the containers in it."""
        holders: dict[Node, tuple[Twin | None, Stacks]] = {}
        twins: dict[Node, Twin | None] = {}
        for path, stack in self._stacks.items():
            above = list(self._tree[path].ancestors())[::-1]
            above = [node for node in above if is_config(vars(node.value).get("config"))]
            for node in (node for node in above if is_pretrained(node.value)):
                twins[node] = twins[node] if node in twins else _twin(node)
                if twins[node] is not None:
                    above = [node]
                    break
            if above:
                holders.setdefault(above[0], (twins.get(above[0]), Stacks()))[1][path] = stack
        return holders

    def _adopted(
        self, holder: Node, old: Twin, search: Search, draft: Draft, doubt: str | None
    ) -> dict[tuple[str, str], Any]:
        """What the model takes over from its new twin, where it still agrees with the old one."""
        settings, new, found = search.best
        assert new is not None and found is not None
        edits = {(holder.path, f"config.{name}"): value for name, value in settings.items()}
        edits |= self._inner_configs(holder, old, new)
        adopted = [d for d in found.numbering if type(d.new) is not bool or self._is_read(d)]
        gifts = doubt != "gifts" and all(
            map(self._tree.get, [*found.handed_on, *(r.path for r in found.rows)])
        )
        if gifts and (found.handed_on or found.rows):
            draft.removal.handed_on |= found.handed_on
            draft.removal.rows += found.rows
            adopted = [*adopted, *found.along]
        drift = found.settings
        if doubt == "indices":  # a number made from the index may be a factor in the forward
            inside = (d for d in adopted if self._stacks.hold(d.module))
            derived = [d for d in inside if not _INDEX.search(d.name)]
            adopted, drift = [d for d in adopted if d not in derived], [*drift, *derived]
        drift = [d for d in drift if self._is_as_constructed(d) and self._is_read(d)]
        if self._tries_flags and doubt is None and not found.misfits and all(map(_is_flag, drift)):
            adopted = [*adopted, *drift]
        else:
            draft.drift += drift
        return edits | {(d.module, d.name): d.new for d in adopted if self._is_as_constructed(d)}

    def _is_read(self, difference: Difference) -> bool:
        node = self._tree.get(difference.module)
        return node is not None and self._runs.may_read(node.value, difference.name)

    def _is_as_constructed(self, difference: Difference) -> bool:
        node = self._tree.get(difference.module)
        value = vars(node.value).get(difference.name, ...) if node else ...
        return is_plain(value) and bool(value == difference.old)

    def _inner_configs(self, holder: Node, old: Twin, new: Twin) -> dict[tuple[str, str], Any]:
        """A constructor may give its parts copies of the config, as T5's does."""
        edits, covered = {}, {id(each) for _, each in configs_in(holder.value.config)}
        for node in old.tree.modules:
            moved = self._stacks.moved(node.path)
            nodes = self._tree.get(node.path), node, None if moved is None else new.tree.get(moved)
            own, before, after = (vars(n.value).get("config") if n else None for n in nodes)
            if all(map(is_config, (own, before, after))) and id(own) not in covered:
                covered.add(id(own))
                was = fields.fields_of(before)
                for name, value in fields.fields_of(after).items():
                    if name in was and is_plain(value) and value != was[name]:
                        edits[node.path, f"config.{name}"] = value
        return edits

    def _own_counts(self, stack: Stack, *, lists: bool) -> dict[tuple[str, str], Any]:
        """Those of the module that has the container, unless another list is just as long."""
        owner, old = self._tree[stack.path].owner, len(stack.names)
        if owner is None:
            return {}
        others = (n for n in self._tree.children(owner) if n.path not in self._stacks)
        if any(isinstance(n.value, nn.ModuleList) and len(n.value) == old for n in others):
            return {}
        edits: dict[tuple[str, str], Any] = {}
        for name, value in vars(owner.value).items():
            if type(value) is int and value == old and _OWN_COUNT.search(name):
                edits[owner.path, name] = len(stack.kept)
            fits = type(value) in (list, tuple) and len(value) == old and is_plain(value)
            if fits and (lists or fields.PER_LAYER.search(name)):
                edits[owner.path, name] = [value[index] for index in stack.kept]
        return edits

    def _indices(self, stack: Stack) -> dict[tuple[str, str], int]:
        """An attribute such as `layer_idx` that goes up by one from block to block."""
        found: dict[tuple[str, str], dict[int, tuple[str, int]]] = {}
        for node in (node for node in self._tree.modules if is_inside(node.path, stack.path)):
            entry, _, way = node.path.removeprefix(stack.path).lstrip(".").partition(".")
            for name, value in vars(node.value).items():
                if type(value) is int and _INDEX.search(name) and entry in stack.names:
                    found.setdefault((way, name), {})[stack.names.index(entry)] = node.path, value
        return {
            (path, name): value - index + stack.kept_below(index)
            for (_, name), held in found.items()
            for offsets in [{value - index for index, (_, value) in held.items()}]
            if len(offsets) == 1 and (len(held) > 1 or offsets == {0})
            for index, (path, value) in held.items()
        }


def _is_flag(setting: Difference) -> bool:
    """A switch, such as "the last of its kind", whose effect a short example would show."""
    return type(setting.old) is type(setting.new) is bool and not _OF_REACH.search(setting.name)


def _twin(holder: Node) -> Twin | None:
    try:
        return Twin(holder, holder.value.config)
    except Exception:  # its constructor takes more than a config
        return None


def _guessed(holder: Node, stacks: Stacks, draft: Draft) -> dict[tuple[str, str], Any]:
    """Without a constructor to ask, a count is taken only if no other could be meant."""
    config, settings = holder.value.config, Settings()
    for stack in stacks.values():
        counts = list(fields.counts(config, stack))
        if len(counts) != 1:
            draft.findings.append(_uncounted(stack, ""))
            continue
        options = fields.readings(config, counts[0], stack).items()
        settings |= counts[0].settings
        settings |= {name: values[0] for name, values in options if fields.PER_LAYER.search(name)}
    return {(holder.path, f"config.{name}"): value for name, value in settings.items()}


def _uncounted(stack: Stack, reason: str) -> Finding:
    message = (
        f"no layer count in the config builds {stack.path!r} with {len(stack.kept)} entries and "
        f"the rest as it is, so transformers would reload another model. {reason}"
    )
    return finding("layer_count", "warning", stack.path, message.rstrip())


def _unnumbered(stack: Stack, name: str) -> Finding:
    message = (
        f"the blocks keep their old `{name}`, as their outputs depend on it. A cache that is "
        "indexed by it needs as many places as before."
    )
    return finding("renumbered", "warning", stack.path, message)


def _listed(value: Any) -> Any:
    """A value as a plan stores it."""
    if isinstance(value, (list, tuple, set)):
        return list(map(_listed, sorted(value, key=repr) if isinstance(value, set) else value))
    return {str(k): _listed(v) for k, v in value.items()} if isinstance(value, dict) else value
