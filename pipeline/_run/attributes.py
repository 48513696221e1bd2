"""Finding the attributes that a stage changed, and whether a forward reads them."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from trainprep._compat.transformers import READ_BY_TRAINER
from trainprep._protocol import Finding, Stage, finding
from trainprep._run.batches import TARGET_NAMES
from trainprep._run.losses import size_of
from trainprep._run.manifest import Record
from trainprep.core._errors import RecipeError, listing
from trainprep.core._families import in_family
from trainprep.core._forwards import FAST_PATH_SWITCHES
from trainprep.core._layers.code import reads_of
from trainprep.core._trace.probe import probe
from trainprep.core._trace.reads import Holder, Read, attribute_reads, holders_of
from trainprep.core._walk import Node, Tree, join

_PLAIN = (bool, int, float, str, type(None))
_MAX_ITEMS = 256
_MODULES_OWN = frozenset(vars(nn.Module()))
#: The methods that construct or describe a layer.
_NOT_TRAINING = re.compile(r"^__|init|reset|repr")


class _Change(NamedTuple):
    holder: Holder
    name: str
    old: Any
    new: Any

    @property
    def attribute(self) -> str:
        return ".".join((*self.holder.way, self.name))

    @property
    def path(self) -> str:
        return self.holder.layers[0].path

    @property
    def readers(self) -> set[Node]:
        """The layers whose code may reach the attribute."""
        return {node for layer in self.holder.layers for node in (layer, *layer.ancestors())}


def _settings(holder: Holder) -> dict[str, Any]:
    own = vars(holder.value).items()
    return {name: _frozen(value) for name, value in own if name not in _MODULES_OWN}


def _frozen(value: Any, depth: int = 2) -> Any:
    """A value in a form that `==` compares, and that later edits do not reach."""
    if isinstance(value, _PLAIN):
        return value
    content = vars(value) if type(value) is SimpleNamespace else value
    if depth and isinstance(content, (list, tuple, dict)) and len(content) <= _MAX_ITEMS:
        if isinstance(content, dict):
            return {key: _frozen(item, depth - 1) for key, item in content.items()}
        return [_frozen(item, depth - 1) for item in content]
    if isinstance(value, (torch.Tensor, nn.Module)):
        return nn.Module  # the books follow these
    return SimpleNamespace(id=id(value))


class Attributes:
    """Make it before a stage's `apply`, and call `report` after it."""

    def __init__(self, stage: Stage, before: Tree) -> None:
        model: nn.Module = before.root.value
        self._stage, self._model = stage, model
        holders = holders_of(Tree(model, tensors=False))
        self._before = {id(holder.value): (holder, _settings(holder)) for holder in holders}
        self._sizes = list(map(size_of, before.parameters))

    def report(self, record: Record) -> dict[str, Any]:
        """What to add to the stage's record."""
        self._holders = holders_of(Tree(self._model, tensors=False))
        self._changes = list(self._changed())
        told = {found.get("attribute") for found in record["findings"]}
        left = [c for c in self._changes if self._is_setting(c) and c.attribute not in told]
        context, obstacle = self._stage.context, None
        if context.dry:
            obstacle = "mode=plan runs none"
        elif context.awaits_shards:
            obstacle = "none runs before sharding"
        elif not context.has_batches:
            obstacle = "there is no batch in `inputs` or `data`"
        else:
            self._read: Read = set()
            left, obstacle = self._unread(left)
        if left and obstacle:
            return _unknown(left, obstacle)
        beyond = [change for change in left if self._is_beyond_the_batch(change)]
        groups: dict[str, list[_Change]] = {}
        for change in left:
            if not any(change is other for other in beyond):
                groups.setdefault(change.attribute, []).append(change)
        findings = list(filter(None, map(self._warning, groups.values())))
        outcome = _unknown(beyond, "the example batch does not run the code that may")
        return outcome | ({"findings": findings} if findings else {})

    def _changed(self) -> Iterator[_Change]:
        """An attribute that the stage adds is a label, for code of the user's own."""
        for holder in self._holders:
            _, before = self._before.get(id(holder.value), (None, {}))
            for name, new in _settings(holder).items():
                if name in before and new is not before[name] and new != before[name]:
                    yield _Change(holder, name, before[name], new)

    def _is_setting(self, change: _Change) -> bool:
        if change.name.startswith("_") or change.name in ("forward", "train", *FAST_PATH_SWITCHES):
            return False
        # A stage that rebuilds layers keeps these true, whether a forward reads them or not.
        is_size = type(change.old) not in (bool, float, str)
        return not ((is_size or change.name in READ_BY_TRAINER) and self._rebuilds)

    @cached_property
    def _rebuilds(self) -> bool:
        if self._stage.effect == "structure":
            return True
        return self._sizes != list(map(size_of, Tree(self._model).parameters))

    def _unread(self, left: list[_Change]) -> tuple[list[_Change], str | None]:
        """Eval mode is tried only if a layer that could read what is left asked for its mode."""
        obstacle = None
        for training in (True, False):
            if not left:
                break
            outcome = self._stage.context.try_forward(partial(self._forward, training))
            if not isinstance(outcome, RecipeError):
                self._read |= outcome
            else:
                mode = "train" if training else "eval"
                obstacle = f"the example batch does not run in {mode} mode"
            read = [change for change in self._changes if self._was_read(change)]
            effects = {_effect(change) for change in read}
            # A private attribute that changed along is the form in which the layer uses the value.
            derived = {id(change.holder.value) for change in read if change.name.startswith("_")}
            left = [c for c in left if _effect(c) not in effects]
            left = [c for c in left if id(c.holder.value) not in derived]
            readers = {node for change in left for node in change.readers}
            if not obstacle and not any((id(n.value), "training") in self._read for n in readers):
                break
        return left, obstacle

    def _forward(self, training: bool) -> Read | RecipeError:
        model, context = self._model, self._stage.context
        if training and context.read is not None:
            return context.read
        try:
            batch = context.example(model, self._stage.key)
            with probe(model, stay_lazy=True), torch.no_grad(), attribute_reads(model) as read:
                batch.run(model.train(training))
        except RecipeError as error:
            return error
        return read

    def _was_read(self, change: _Change) -> bool:
        return (id(change.holder.value), change.name) in self._read

    def _is_beyond_the_batch(self, change: _Change) -> bool:
        """Whether its layer did not run, or it is for a loss, an optimizer or other code."""
        if not any((id(layer.value), "forward") in self._read for layer in change.holder.layers):
            return True
        return any(change.name in _other_names(layer.value) for layer in change.readers)

    def _warning(self, changes: list[_Change]) -> Finding | None:
        first = changes[0]
        copies = self._copies(changes)
        if not copies and first.new == 0 and "drop" in first.name:
            return None  # a rate that nothing reads or copies is off, as was asked
        advice = "It counts only as the model is constructed: give it under `model`, if at all."
        if copies:
            tree = Tree(self._model, tensors=False)
            # Other layers may have the same value by chance, and be more.
            proven = {
                key: [path for path in paths if _is_made_from(tree[path], first.name)]
                for key, paths in copies.items()
            }
            kind, name = max(copies, key=lambda key: (len(proven[key]), len(copies[key])))
            paths = copies[kind, name]
            made = proven[kind, name] or paths
            kept = listing((join(path, name) for path in made), 3)
            value = _as_copied(first, vars(tree[made[0]].value)[name])
            where = f"type: {kind}"
            if made != paths:
                patterns = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", p) for p in made)
                where += f", path: {list(patterns)}"
            advice = (
                f"The forward reads {kept}, which kept the old value. A setattr rule reaches "
                f"that with `{{{where}, set: {{{name}: {value}}}}}`; `path` narrows it."
            )
        elif activation := self._class_named(first.old):
            advice = f"The model made its {activation} layers from it: swap them with `replace`."
        message = (
            f"`{first.attribute}` was changed, but no forward on the example batch reads it, so "
            f"the model computes what it did. {advice}"
        )
        paths = [change.path for change in changes]
        return finding(
            "unread", "warning", first.path, message, attribute=first.attribute, paths=paths
        )

    def _class_named(self, old: Any) -> str | None:
        """The class of an activation that a setting such as `gelu` stood for."""
        layers = (h.value for h in self._holders if isinstance(old, str) and old and not h.way)
        named = (each for each in layers if old.lower() in type(each).__name__.lower())
        return next((type(each).__name__ for each in named if in_family(each, "activation")), None)

    def _copies(self, changes: list[_Change]) -> dict[tuple[str, str], list[str]]:
        """By class and name, the layers with an attribute that is read and has the old value."""
        first = changes[0]
        scope = {layer for change in changes for layer in change.holder.layers}
        words = [word for word in first.name.lower().split("_") if len(word) > 2]
        related: dict[tuple[str, str], list[str]] = {}
        others: dict[tuple[str, str], list[str]] = {}
        for holder in self._holders:
            layer, kind = holder.layers[0], type(holder.value).__name__
            if holder.way or scope.isdisjoint((layer, *layer.ancestors())):
                continue
            for name, value in vars(holder.value).items():
                if (id(holder.value), name) not in self._read or not _is_copy(value, first.old):
                    continue
                if any(word in f"{kind} {name}".lower() for word in words):
                    related.setdefault((kind, name), []).append(layer.path)
                elif isinstance(value, str) or (value is first.old and isinstance(value, float)):
                    others.setdefault((kind, name), []).append(layer.path)
        return related or others


def _effect(change: _Change) -> tuple[str, str]:
    """Equal for a value and its copies, which a stage may set together while one is read."""
    is_telling = type(change.new) in (float, str)
    return "" if is_telling else change.name, repr(change.new)


def _is_copy(value: Any, old: Any) -> bool:
    if isinstance(value, str) and isinstance(old, str):
        return old.lower() in (value.lower(), *value.lower().split("_"))
    return type(value) is type(old) and isinstance(old, (int, float)) and value == old


def _is_made_from(layer: Node, name: str) -> bool:
    """Whether the constructor of the layer, or of its parent, names this attribute."""
    classes: list[type] = [type(node.value) for node in (layer, layer.owner) if node is not None]
    return any(name in _names_by_method(cls).get("__init__", ()) for cls in classes)


def _as_copied(change: _Change, copy: Any) -> Any:
    """The new value in the spelling of its copy: an RNN's `relu` is the mode `RNN_RELU`."""
    if not isinstance(copy, str) or copy == change.old:
        return str(change.new).lower() if isinstance(change.new, bool) else change.new
    spelled = copy.lower().replace(change.old.lower(), str(change.new))
    return spelled.upper() if copy.isupper() else spelled


def _other_names(layer: nn.Module) -> set[str]:
    """What the layer's code names outside its constructor and the forward that was measured."""
    cls: type = type(layer)
    names = _names_by_method(cls)
    measured = {"forward", *reads_of(layer).attributes}
    if "forward" in names and names["forward"].intersection(TARGET_NAMES):
        measured = set()  # given targets, it also computes a loss
    skipped = measured | names.get("__init__", set())
    training = (m for m in names if m not in skipped and not _NOT_TRAINING.search(m))
    return {name for method in training for name in names[method]}


@lru_cache(maxsize=1024)
def _names_by_method(cls: type) -> dict[str, set[str]]:
    names: dict[str, set[str]] = {}
    for base in cls.__mro__:
        if base.__module__.startswith("torch.nn."):
            continue
        for method, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and inspect.isfunction(
                inner := inspect.unwrap(function)
            ):
                code = inner.__code__
                arguments = code.co_varnames[: code.co_argcount] if method == "forward" else ()
                names.setdefault(method, set()).update(code.co_names, arguments)
    return names


def _unknown(changes: list[_Change], reason: str) -> dict[str, Any]:
    names = listing(dict.fromkeys(f"`{change.attribute}`" for change in changes))
    return {"unknown": f"Whether a forward reads {names}: {reason}."} if changes else {}
