"""Which groups the rules take, and how many units each keeps."""

import math
from dataclasses import dataclass, replace

from trainprep._protocol import Rule
from trainprep.core import Node, Tree
from trainprep.core._errors import Problems, listing
from trainprep.core._select import with_insides
from trainprep.stages._narrow.groups import Group
from trainprep.stages._narrow.options import NarrowRule


@dataclass(frozen=True, eq=False)
class Request:
    group: Group
    #: The rule's name, and the rule.
    name: str
    rule: NarrowRule
    #: How many units stay in each of the group's rows.
    count: int

    @property
    def shrinks(self) -> bool:
        return self.group.pin is None and self.count < self.group.size


class Choice:
    """Make it before any forward, so that a mistake in a selector costs none."""

    def __init__(self, tree: Tree, rules: dict[str, NarrowRule], key: str) -> None:
        self._rules, self._key = rules, key
        #: By rule, the layers that it selects and those that it excludes.
        self.selected: dict[str, set[Node]] = {}
        self._excluded: dict[str, set[Node]] = {}
        problems = Problems()
        for name, rule in rules.items():
            with problems.collect():
                key = f"{self._key}.rules.{name}"
                self.selected[name] = with_insides(tree, rule.layers(tree, key))
                spared = (n for inner in rule.exclude for n in _layers(tree, inner, key))
                self._excluded[name] = with_insides(tree, spared)
                self.selected[name] -= self._excluded[name]
        problems.raise_any()

    def requests(self, groups: list[Group]) -> list[Request]:
        problems = Problems()
        taken: dict[Group, str] = {}
        for name, rule in self._rules.items():
            reached = [group for group in groups if group.layers & self.selected[name]]
            own = [g for g in reached if g.kind in rule.units and not self.excludes(name, g)]
            taken |= dict.fromkeys(own, name)
            if not own and not rule.optional:
                problems.add(
                    f"{self._key}.rules.{name}", *_no_group(rule, reached), code="no_match"
                )
        requests, refused = [], set()
        for group in filter(taken.__contains__, groups):
            name = taken[group]
            rule = self._rules[name]
            step = _step(group, rule)
            count = group.size if group.pin else _count(group, rule.keep, step)
            if count is not None:
                requests.append(Request(group, name, rule, count))
            elif name not in refused:
                refused.add(name)
                problems.add(f"{self._key}.rules.{name}.keep", *_impossible(group, rule, step))
        problems.raise_any()
        return requests

    def excludes(self, name: str, group: Group) -> bool:
        """Whether an excluded layer's outputs, also a norm's, would shrink with the group."""
        carried = group.axes.keys() - group.read - group.made
        holders = {owner for axis in carried for owner, _ in axis.node.links}
        return not self._excluded[name].isdisjoint(group.layers | holders)

    def with_its_heads(self, stream: Request, heads: list[Group]) -> list[Request] | None:
        """The stream and the heads of its width, at the nearest width that all can have."""
        group = stream.group
        if not heads or any(h.pin or self.excludes(stream.name, h) for h in heads):
            return None
        width = math.lcm(_step(group, stream.rule) * group.channels, *(h.channels for h in heads))
        count = _count(group, stream.rule.keep, width // group.channels)
        if count is None:
            problems = Problems()
            text = _impossible(group, stream.rule, width // group.channels)
            hint = "The attention of this model needs heads that fill the stream's width."
            problems.add(f"{self._key}.rules.{stream.name}.keep", *text, hint)
            problems.raise_any()
        if count is None or count == group.size:
            return None
        kept = count * group.channels
        along = [replace(stream, group=h, count=kept // h.channels) for h in heads]
        return [replace(stream, count=count), *along]


def heads_as_wide_as(stream: Group, groups: list[Group]) -> list[Group]:
    """The heads that read or write the stream, and fill its width. A forward may count on that."""
    readers, writers = ({axis.node for axis in axes} for axes in (stream.read, stream.made))
    return [
        group
        for group in groups
        if group.kind == "heads"
        and group.size * group.channels == stream.size * stream.channels
        and (
            any(axis.node in readers for axis in group.made)
            or any(axis.node in writers for axis in group.read)
        )
    ]


def _layers(tree: Tree, rule: Rule, key: str) -> list[Node]:
    return rule.model_copy(update={"optional": True}).layers(tree, key)


def _step(group: Group, rule: NarrowRule) -> int:
    return math.lcm(rule.round_to, group.multiple, group.channels) // group.channels


def _count(group: Group, keep: float, step: int) -> int | None:
    """A share goes to the nearest that works, and the smaller of two. A whole number is exact."""
    if isinstance(keep, float):
        steps = max(math.ceil(keep * group.size / step - 0.5 - 1e-9), 1)
        return group.size if keep == 1 else min(steps * step, group.size)
    count, rest = divmod(keep, group.counted)
    works = not rest and (count == group.size or (count < group.size and count % step == 0))
    return count if works else None


def _impossible(group: Group, rule: NarrowRule, step: int) -> tuple[str, str]:
    noun, total = "heads" if group.kind == "heads" else "channels", group.size * group.counted
    each = step * group.counted
    below = int(rule.keep) // each * each
    nearest = sorted({min(n, total) for n in (below, below + each) if n > 0})
    why = "has only" if rule.keep > total else f"keeps a multiple of {each} of its"
    text = f"cannot be {rule.keep}, as {group.path or 'the model'} {why} {total} {noun}."
    return text, f"The nearest that works is {' or '.join(f'`keep: {n}`' for n in nearest)}."


def _no_group(rule: NarrowRule, reached: list[Group]) -> tuple[str, ...]:
    wanted = " or ".join(f"`{units}`" for units in rule.units)
    optional = "Add `optional: true` if the rule may match nothing."
    if any(group.kind in rule.units for group in reached):
        return f"its layers share all their {wanted} units with excluded ones.", optional
    text = f"its layers make no {wanted} units on the example batch."
    if kinds := sorted({f"`units: {group.kind}`" for group in reached if group.pin is None}):
        return text, f"They have {listing(kinds)}.", optional
    return text, "Select the layers whose outputs should get narrower.", optional
