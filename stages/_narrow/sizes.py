"""The numbers that modules keep of their widths, and what they should become.

Those of torch's layers follow from the weights. Any other is a guess from its value and its name,
which the check then corrects by trial.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from trainprep.core import Node
from trainprep.core._configs import pretrained_parts
from trainprep.core._layers.code import reads_of
from trainprep.core._settings import holds_settings
from trainprep.stages._narrow.choice import Request
from trainprep.stages._narrow.groups import Coupling
from trainprep.stages._narrow.labels import OUTPUT
from trainprep.stages._narrow.layers import known_sizes
from trainprep.stages._narrow.plan import SizeEdit, Slice

_HEAD_WIDTH = re.compile(
    r"(?<!all_)head_?(dim|size|width)|(dim|size|d)_(per_)?head|d_kv|kv_channels"
)
_HEADS = re.compile(r"heads?($|_)|^(nh|h)$")
_WIDTH = re.compile(
    r"dim|feat|chan|chs|planes|width|hidden|embd|embed|inner|intermediate|units|filters|ffn"
    r"|^d_|^normalized_shape$|^(num_|n_)?groups$"
    r"|(^|_)(split|all_head|in|input|out|output|proj|model|mlp|ff|emb|q|kv|unflattened)_size$"
)
_NO_WIDTH = re.compile(
    r"max|min|window|kernel|patch|im(a?ge?)_|vocab|chunk|block|pos|seq|len|grid|pool|batch|layers?$|_id$"
    r"|stride|bucket|expert.?$|cache|state|rot|rope|conv_size|group_size|codebook|sample|frame"
)
_INNER = re.compile(r"inner|inter|all_head|split|attn|attention|kv|qk|key|val|query|mid|ff|mlp")
_KERNEL = ("kernel_size", "stride", "padding", "dilation", "output_padding", "num_layers")
_MOST_TRIALS = 12

#: A class, or None for a config, with an attribute's name.
Knob = tuple[type | None, str]
#: What each knob takes in place of its first option: 0 for the old value, n for the nth new one.
Settings = dict[Knob, int]


class Guess(NamedTuple):
    node: Node
    attribute: str
    old: Any
    #: The values that it may have to take, the likeliest first. The old one is among them.
    options: list[Any]
    #: What a config's would be. Its options start with the old value, which the forward had.
    likeliest: Any = None

    @property
    def knob(self) -> Knob:
        return (None if "." in self.attribute else type(self.node.value)), self.attribute

    @property
    def may_be_width(self) -> bool:
        return not _NO_WIDTH.search(self.attribute.rpartition(".")[2].lower())

    def edit(self, new: Any) -> SizeEdit:
        return SizeEdit(module=self.node.path, attribute=self.attribute, old=self.old, new=new)


class Sizes:
    """Make it of the model as it is before the `slices`."""

    def __init__(self, coupling: Coupling, requests: list[Request], slices: list[Slice]) -> None:
        tree, self._groups = coupling.links.tree, coupling.groups
        self._new = {(tree[each.path], each.axis): each.new for each in slices}
        self._tensors: dict[Node, list[Node]] = defaultdict(list)
        self._requests: dict[Node, list[Request]] = defaultdict(list)
        for node in tree.tensors:
            if not nn.parameter.is_lazy(node.value):
                for module in _above(owner for owner, _ in node.links):
                    self._tensors[module].append(node)
        for request in requests:
            for module in _above(request.group.seen):
                self._requests[module].append(request)
        self._outputs: dict[Node, set[int]] = defaultdict(set)
        for group in (g for g in self._groups if g.pin == OUTPUT and g.kind == "inner"):
            for module in _above(group.layers):
                self._outputs[module].add(group.size * group.counted)
        self.guesses: list[Guess] = []
        #: The same for configs, which keep their values unless the forward needs others.
        self.config_guesses: list[Guess] = []
        configs: set[int] = set()
        self._holders: dict[int, list[Node]] = defaultdict(list)
        for node in tree.modules:
            self._holders[id(vars(node.value).get("config"))].append(node)
        reached = [node for node in tree.modules if self._requests[node]]
        # First, as a wrapper may hold the config too, but cannot be constructed from it.
        parts = [node for node in pretrained_parts(tree) if self._requests[node]]
        for node in reached:
            self.guesses += self._of_module(node)
        for node in (*parts, *reached):
            self.config_guesses += self._of_config(node, "config", vars(node.value), configs)
        #: The modules that a config should describe, even if it has no number for what shrinks.
        self.configured = list(dict.fromkeys((*parts, *(g.node for g in self.config_guesses))))

    def edits(self, settings: Settings) -> list[SizeEdit]:
        chosen = ((g, _option(g, settings)) for g in (*self.guesses, *self.config_guesses))
        return [guess.edit(new) for guess, new in chosen if new != guess.old]

    def alternatives(self, settings: Settings, suspects: Collection[Node]) -> Iterator[Settings]:
        """Other settings of the numbers that the code of `suspects` reads, fewest changes first."""
        near = _above(suspects)
        read = {name for node in near for name in reads_of(node.value).attributes}
        guesses = [g for g in self.guesses if g.node in near or g.node.owner in suspects]
        # A function outside the class may read a number too, as transformers' attention does.
        guesses = [g for g in guesses if g.attribute in read or g.node in suspects]
        guesses = [g for g in guesses if g.attribute in read or g.may_be_width]
        guesses.sort(key=lambda guess: (guess.attribute not in read, -len(guess.node.path)))
        for guess in self.config_guesses:
            if guess.node in near and f"config.{guess.attribute.rpartition('.')[2]}" in read:
                guesses.append(guess)
        choices: dict[Knob, list[int]] = {}
        for guess in (guess for guess in guesses if guess.old in guess.options):
            ranks, now = range(len(guess.options)), _option(guess, settings)
            choices.setdefault(
                guess.knob, [n for n in ranks if _option(guess, {guess.knob: n}) != now]
            )
        changes = (
            dict(zip(knobs, options, strict=True))
            for size in (1, 2, 3)
            for knobs in itertools.combinations(choices, size)
            for options in itertools.product(*(choices[knob] for knob in knobs))
        )
        return (settings | change for change in itertools.islice(changes, _MOST_TRIALS))

    def _of_module(self, node: Node) -> Iterator[Guess]:
        known = known_sizes(node, self._tensors[node], self._new)
        for name, old in vars(node.value).items():
            if name in known:
                yield Guess(node, name, _plain(old), [known[name]])
            elif (
                not (known and name in _KERNEL)
                and len(options := self._options(node, name, old)) > 1
            ):
                yield Guess(node, name, _plain(old), options)

    def _of_config(
        self, node: Node, way: str, own: dict[str, Any], seen: set[int]
    ) -> Iterator[Guess]:
        config = own.get(way.rpartition(".")[2])
        if not holds_settings(config) or id(config) in seen:
            return
        seen.add(id(config))
        holder = self._holder_of(config, node)
        for name, old in vars(config).items():
            yield from self._of_config(node, f"{way}.{name}", vars(config), seen)
            is_unset = old is None and _INNER.search(name) and _WIDTH.search(name)
            if is_unset and (sizes := self._inner_widths(holder)):  # a multiple of the stream's
                yield Guess(node, f"{way}.{name}", None, [None, *sizes[:3]])
            if len(options := self._options(holder, name, old)) > 1:
                others = [option for option in options if option != _plain(old)]
                yield Guess(node, f"{way}.{name}", _plain(old), [_plain(old), *others], options[0])
        if vars(config).get("head_dim") is None and (widths := self._head_widths(holder, config)):
            # Unset, it is the stream's width over the number of heads, which may no longer hold.
            yield Guess(node, f"{way}.head_dim", None, [None, *sorted(widths)])

    def _inner_widths(self, holder: Node) -> list[int]:
        """Those of the MLPs in the module, narrowed or not, the most common first."""
        counts = {request.group: request.count for request in self._requests[holder]}
        groups = (g for g in self._groups if g.kind == "inner" and holder in _above(g.layers))
        widths = Counter(counts.get(group, group.size) * group.counted for group in groups)
        return [width for width, _ in widths.most_common()]

    def _head_widths(self, holder: Node, config: Any) -> set[int]:
        heads = (r.group for r in self._requests[holder] if r.group.kind == "heads")
        if widths := {group.channels // group.counted for group in heads}:
            return widths
        width, count = (vars(config).get(n) for n in ("hidden_size", "num_attention_heads"))
        return {width // count} if type(width) is int and type(count) is int and count else set()

    def _holder_of(self, config: object, top: Node) -> Node:
        """The module that all holders of an inner config lie in, such as a vision tower."""
        holders = self._holders[id(config)] or [top]
        common = set.intersection(*(_above([holder]) for holder in holders))
        return max(common, key=lambda node: len(node.path))

    def _options(self, node: Node, name: str, old: Any) -> list[Any]:
        if type(old) is int:
            return self._numbers(node, name, old)
        if (
            isinstance(old, (list, tuple))
            and 0 < len(old) <= 256
            and all(type(n) is int for n in old)
        ):
            each = [self._numbers(node, name, number) for number in old]
            ranks = range(max(map(len, each)))
            rows = [[own[min(rank, len(own) - 1)] for own in each] for rank in ranks]
            for at, own in enumerate(
                each if len(old) <= 5 else ()
            ):  # a shape, with one width in it
                rows += [[*old[:at], number, *old[at + 1 :]] for number in own]
            return [list(row) for row in dict.fromkeys(map(tuple, [*rows, old]))]
        return []

    def _numbers(self, node: Node, name: str, old: int) -> list[int]:
        if old < 2:
            return [old]
        name = name.lower()
        is_count = bool(_HEADS.search(name)) and not _WIDTH.search(name)
        inner: list[int] = []
        outer: list[int] = []
        is_within_a_head = False
        for request in self._requests[node]:
            group = request.group
            each, rest = divmod(old, group.size)
            widths = (group.counted, group.channels, *group.axes.values())
            if group.kind == "heads" and not is_count and old <= group.channels:
                is_within_a_head = True
            if not rest and any(width % each == 0 for width in widths):
                is_inner = group.kind == "heads" if is_count else group.kind != "stream"
                if is_inner or not is_count:
                    (inner if is_inner else outer).append(request.count * each)
        axes = [] if is_count else self._axes_of_size(node, old, is_output="out" in name)
        found = [*inner, *axes, *outer] if _INNER.search(name) else [*axes, *inner, *outer]
        is_width = (is_count or _WIDTH.search(name)) and not _NO_WIDTH.search(name)
        is_within_a_head = (is_within_a_head and not axes) or bool(_HEAD_WIDTH.search(name))
        is_width = is_width and not self._may_count_outputs(node, name, old)
        if not is_width or is_within_a_head or (name in ("dim", "dims") and old < 5):
            found.insert(0, old)
        return list(dict.fromkeys([*found, old]))[:5]

    def _may_count_outputs(self, node: Node, name: str, size: int) -> bool:
        """Such as an `action_dim` that happens to equal a hidden width."""
        if size not in self._outputs[node]:
            return False
        return not (_INNER.search(name) or _HEADS.search(name) or "hid" in name)

    def _axes_of_size(self, node: Node, size: int, is_output: bool) -> list[int]:
        """What becomes of such axes below the module: first that of its input, or of its output."""
        found = [
            self._new.get((tensor, axis), size)
            for tensor in self._tensors[node]
            for axis in reversed(range(tensor.value.ndim))
            if tensor.value.shape[axis] == size
        ]
        return found[::-1] if is_output else found


def _above(modules: Iterable[Node]) -> set[Node]:
    return {above for module in modules for above in (module, *module.ancestors())}


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _option(guess: Guess, settings: Settings) -> Any:
    if guess.knob not in settings or guess.old not in guess.options:
        return guess.options[0]
    options = [guess.old, *(option for option in guess.options if option != guess.old)]
    return options[min(settings[guess.knob], len(options) - 1)]
