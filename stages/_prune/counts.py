"""Finding the numbers, in configs and on modules, that count a shortened container's entries."""

import copy
import re
import warnings
from collections.abc import Iterator
from functools import reduce
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from trainprep._protocol import Finding, finding
from trainprep.core import Node, Tree
from trainprep.stages._prune.plan import CountEdit

_COUNT = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|(^|_)(layers|depths?)$")
#: New values by dotted attribute of a config.
Settings = dict[str, Any]


def is_config(value: Any) -> bool:
    """Whether this is a transformers config."""
    return hasattr(value, "to_dict") and hasattr(value, "model_type")


def count_edits(tree: Tree, lengths: dict[str, int]) -> tuple[list[CountEdit], list[Finding]]:
    """The edits for containers that had these `lengths`, and warnings where none will do."""
    edits, findings = [], []
    holders: dict[Node, dict[str, int]] = {}
    for path, old in lengths.items():
        node, covered = tree[path], set[int]()
        if node.owner is not None and _alone(tree, node.owner, old):
            equal = (name for name, v in vars(node.parent).items() if type(v) is int and v == old)
            edits += [_edit(node.owner, n, len(node.value)) for n in equal if _COUNT.search(n)]
        for above in reversed(list(node.ancestors())):
            config = vars(above.value).get("config")
            if is_config(config) and id(config) not in covered:
                covered.update(id(inner) for _, inner in _configs_in(config))
                holders.setdefault(above, {})[path] = old
    for holder, own in holders.items():
        settings, failed = _settings(tree, holder, own)
        edits += [_edit(holder, f"config.{name}", new) for name, new in settings.items()]
        for path in failed:
            message = (
                f"no layer count in the config builds {path!r} with {len(tree[path].value)} "
                "entries and the rest as it is, so transformers would reload another model."
            )
            findings.append(finding("layer_count", "warning", path, message))
    return edits, findings


def _alone(tree: Tree, module: Node, length: int) -> bool:
    """Whether no container of the module still has this length."""
    others = (node.value for node in tree.children(module))
    return not any(isinstance(other, nn.ModuleList) and len(other) == length for other in others)


def _edit(module: Node, attribute: str, new: Any) -> CountEdit:
    old = attrgetter(attribute)(module.value)
    return CountEdit(module=module.path, attribute=attribute, old=old, new=new)


def set_dotted(start: Any, attribute: str, value: Any) -> None:
    """Set a dotted attribute. A tuple stays one, though a plan stores it as a list."""
    *steps, name = attribute.split(".")
    holder = reduce(getattr, steps, start)
    setattr(holder, name, tuple(value) if isinstance(getattr(holder, name), tuple) else value)


def _configs_in(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for name, value in vars(config).items():
        if is_config(value):
            yield from _configs_in(value, f"{prefix}{name}.")


def _settings(tree: Tree, holder: Node, lengths: dict[str, int]) -> tuple[Settings, list[str]]:
    """The config's new values, and the containers for which there are none.

    Names cannot tell an encoder's count from a decoder's, so the constructor tries each.
    """
    settings: Settings = {}
    failed: list[str] = []
    wanted = {n.path: len(n.value) for n in tree.modules if isinstance(n.value, nn.ModuleList)}
    wanted |= {path: len(tree[path].value) for path in lengths}
    waiting = set(lengths)
    for path, old in lengths.items():
        waiting.remove(path)
        config = _with(holder.value.config, settings)
        candidates = list(_candidates(config, old, wanted[path]))
        if settings:  # one count may serve several containers
            candidates.insert(0, {})
        for candidate in candidates:
            built = _lengths(holder, _with(config, candidate))
            if built is None:  # its constructor takes more than a config
                fits = len(candidates) == 1 and isinstance(tree[path].value, nn.ModuleList)
            else:
                checked = built.keys() & wanted.keys() - waiting - set(failed)
                fits = path in checked and all(built[each] == wanted[each] for each in checked)
            if fits:
                settings |= candidate
                break
        else:
            failed.append(path)
    return settings, failed


def _candidates(config: Any, old: int, new: int) -> Iterator[Settings]:
    for prefix, inner in _configs_in(config):
        lists = {k: v for k, v in vars(inner).items() if isinstance(v, (list, tuple))}
        per_layer = {
            prefix + name: list(value[:new])
            for name, value in lists.items()
            if len(value) == old and "layer" in name
        }
        for name, value in vars(inner).items():
            if not _COUNT.search(name):
                continue
            if type(value) is int and value == old:
                yield {prefix + name: new, **per_layer}
            for place, entry in enumerate(lists.get(name, ())):
                if type(entry) is int and entry == old:
                    yield {prefix + name: [*value[:place], new, *value[place + 1 :]]}


def _with(config: Any, settings: Settings) -> Any:
    config = copy.deepcopy(config)
    for attribute, value in settings.items():
        set_dotted(config, attribute, value)
    return config


def _lengths(holder: Node, config: Any) -> dict[str, int] | None:
    """The containers' lengths in a module like `holder`, built from `config` without weights."""
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            built = Tree(type(holder.value)(config), prefix=holder.path, tensors=False)
    except Exception:
        return None
    containers = (nn.ModuleList, nn.Sequential)
    return {
        node.path: len(node.value) for node in built.modules if isinstance(node.value, containers)
    }
